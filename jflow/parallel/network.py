"""Moving values to, from and between placements, and reading them."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import jax
import ml_dtypes
import numpy as np

from jflow.engine import launches, ranks, transfers
from jflow.engine.binding import binder
from jflow.engine.devices import CPU, SMALL_TRANSFER, device
from jflow.engine.forms import form_of
from jflow.engine.layouts import laid_out, relayout, sbp_of
from jflow.engine.placements import Sbps, placement
from jflow.engine.scope import threads
from jflow.engine.stages import Exchange
from jflow.engine.values import Spec, Value
from jflow.parallel import lockstep, messages
from jflow.parallel.pieces import array_of, assemble, global_value, piece_of
from jflow.parallel.programs import settle

launch = lockstep.launch


def move(value: Value, target: device, sbps: Sbps | None = None) -> Value:
    """A new value with the same elements. A local one is the whole value, and the same on every rank."""
    source = value.spec.device
    if not isinstance(target, placement):
        return _whole(value, target)
    if not isinstance(source, placement):
        return _spread(value, target, sbps or target.everywhere)
    sbps = sbps or (sbp_of(value) if len(source.shape) == len(target.shape) else target.everywhere)
    if source is target:
        return relayout(value, sbps)
    # Between meshes of one shape, each piece goes straight to its counterpart.
    leaving, arriving = (
        (sbps, sbps) if source.shape == target.shape else (source.everywhere, target.everywhere)
    )
    (moved,) = _transfer(value.spec, leaving, target, arriving)([laid_out(value, leaving)])
    return laid_out(moved, sbps)


def read(value: Value) -> Any:
    """The whole value. Unless every rank has it already, all ranks of the job must ask together."""
    where: Any = value.spec.device
    if where.spans_processes:
        value = _on_every_rank(value)
    launches.wait_for(value)
    value.check()
    array = value.array.addressable_data(0) if value.sbp == where.everywhere else value.array
    form = form_of(value.spec.shape, value.spec.device, value.sbp)
    return np.asarray(form.unpack(np.asarray(array)), order="C")


def _on_every_rank(value: Value) -> Value:
    where: Any = value.spec.device
    if len(where.members) == ranks.identity().size or not where.spans_processes:
        return laid_out(value, where.everywhere)
    world = placement.all(where.type)
    return move(value, world, world.everywhere)


def _whole(value: Value, target: device) -> Value:
    value = _on_every_rank(value)
    where: Any = value.spec.device
    piece = piece_of(value, where.everywhere, where.held[0])
    return piece if piece.spec.device is target else transfers.move(piece, target)


def _spread(value: Value, target: placement, sbps: Sbps) -> Value:
    target.mesh  # noqa: B018 - a missing device is an error at the user's line
    stays_on_host = value.spec.nbytes < SMALL_TRANSFER or threads.scope.capture is not None
    if stays_on_host and transfers.is_on_host(value) and not target.spans_processes:
        made = Value.from_host(value.host.copy(), target)
        made.sbp = sbps
        return made
    return _spreading(value.spec, target, sbps)([value])[0]


class _Crossing(Exchange):
    def __init__(self, spec: Spec, target: placement, sbps: Sbps) -> None:
        super().__init__("to_global", target, [spec], (), binder.settings)
        self.target, self.form, self.sbps = target, form_of(spec.shape, target, sbps), (sbps,)
        self.outputs = (Spec(spec.shape, spec.dtype, target),)
        self.has_effects = target.spans_processes
        self.deed = f"{spec} going to {target} as {sbps}"

    def result(self, array: Any) -> list[Value]:
        return [global_value(self.outputs[0], self.form.sbps, array)]


class _Spread(_Crossing):
    def perform(self, values: list[Value]) -> list[Value]:
        (value,), target = values, self.target
        if not target.held:
            return self.result(None)
        if value.spec.device is not CPU and self.form.is_plain and not target.spans_processes:
            settle(values)
            if value.array is not None:
                return self.result(_put(value.array, self.form.sharding))
        whole = transfers.peek(value)
        if target.spans_processes:
            notes = lockstep.poll(
                target.members, self.deed, lockstep.digest(self.deed), lockstep.digest(whole)
            )
            if (notes != notes[0]).any():
                raise RuntimeError(
                    f"the ranks have different data for {self.deed}, where each must have the whole. "
                    "To join pieces, or to take the first rank's, use local.to_global(placement, sbp)"
                )
        return self.result(self.form.put(whole))


class _Transfer(_Crossing):
    def __init__(self, spec: Spec, leaving: Sbps, target: placement, arriving: Sbps) -> None:
        super().__init__(spec, target, arriving)
        source: Any = spec.device
        self.source, self.leaving = source, leaving
        givers, is_whole = source.members, leaving == source.everywhere
        self.givers = {
            rank: rank if is_whole and rank in givers else givers[at % len(givers)]
            for at, rank in enumerate(target.members)
        }

    def perform(self, values: list[Value]) -> list[Value]:
        (value,), (spec,), target = values, self.outputs, self.target
        if not target.spans_processes:
            return self.result(_put(array_of(value, self.leaving), self.form.sharding))
        own, involved = ranks.identity().rank, sorted({*self.source.members, *target.members})
        if own in involved:
            subject = lockstep.digest(self.deed, self.source)
            notes = lockstep.poll(involved, self.deed, subject, lockstep.selection_of(value))
            if len({notes[involved.index(rank), 0] for rank in self.source.members}) > 1:
                raise lockstep.disagreement(self.deed)
        piece = piece_of(value, self.leaving, own)
        for taker, giver in self.givers.items():
            if giver == own != taker:
                messages.send(piece, taker)
        if self.givers.get(own, own) != own:
            piece = messages.recv(self.givers[own])
        if target.held and piece.spec.device is not target.device_of(own):
            piece = transfers.move(piece, target.device_of(own))
        return [assemble([piece] if target.held else [], spec, self.form.sbps)]


class _Alike(Exchange):
    """It checks that the ranks along `axes` have the same gradient, to within rounding, from two sums."""

    has_effects = True

    def __init__(self, spec: Spec, where: placement, axes: tuple[int, ...]) -> None:
        super().__init__("to_local_backward", spec.device, [spec], (), binder.settings)
        self.where, self.axes, self.outputs = where, axes, ()

    @np.errstate(all="ignore")
    def perform(self, values: list[Value]) -> list[Value]:
        members, deed = self.where.members, "the gradient of to_local()"
        flat = np.ravel(transfers.peek(values[0]))
        tolerance = float(ml_dtypes.finfo(flat.dtype).eps) ** 0.5
        flat = flat.astype(complex).view(float) if flat.dtype.kind == "c" else flat.astype(float)
        own = np.array([np.linalg.norm(flat), flat @ np.cos(np.arange(flat.size))])
        lockstep.poll(members, deed, lockstep.digest(deed))
        sums = lockstep.gather(own, members, deed)[[*map(sorted(members).index, members)]]
        sums = sums.reshape(*self.where.shape, 2)
        if (np.ptp(sums, self.axes) > tolerance * sums[..., :1].max(self.axes)).any():
            raise RuntimeError(
                "the ranks have different gradients for their to_local() copies of a broadcast tensor, which "
                "count as one. To add them up, take to_local(grad_sbp=...) with partial_sum for broadcast"
            )
        return []


def require_alike(grad: Value, where: placement, axes: tuple[int, ...]) -> None:
    """Raise unless the ranks along these axes of `where` have the same local `grad`."""
    if axes and where.held:
        _alike(grad.spec, where, axes)([grad])


_alike = lru_cache(maxsize=4096)(_Alike)
_spreading, _transfer = lru_cache(maxsize=4096)(_Spread), lru_cache(maxsize=4096)(_Transfer)


def _put(array: Any, sharding: Any) -> Any:
    with jax.enable_x64(True):
        moved = jax.device_put(array, sharding)
        # A shard that stays on its device keeps its buffer whatever `may_alias` says, and one may be donated.
        return moved if sharding.device_set.isdisjoint(array.devices()) else moved.copy()
