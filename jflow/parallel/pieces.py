"""Between a global value and its pieces, which are local values."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jflow.engine.binding import binder
from jflow.engine.forms import form_of
from jflow.engine.layouts import laid_out
from jflow.engine.placements import Sbps, placement
from jflow.engine.stages import Exchange
from jflow.engine.values import Spec, Value
from jflow.parallel.programs import settle


def array_of(value: Value, sbps: Sbps) -> Any:
    """The JAX array that holds a global value with this sbp."""
    value = laid_out(value, sbps)
    settle([value])
    if value.array is None and value.host is not None:
        value.array = form_of(value.spec.shape, value.spec.device, sbps).put(value.host)
    return value.array


def global_value(spec: Spec, sbps: Sbps, array: Any) -> Value:
    """On a rank outside the placement, `array` is None."""
    value = Value(spec)
    value.array, value.sbp, value.unseen = array, sbps, True
    return value


def _jax_device(where: placement, rank: int) -> Any:
    return where.mesh.devices.flat[where.members.index(rank)]


class _Piece(Exchange):
    def __init__(self, spec: Spec, sbps: Sbps, rank: int) -> None:
        self.form, self.rank = form_of(spec.shape, spec.device, sbps), rank
        where = self.form.placement
        super().__init__("to_local", where.device_of(rank), [spec], (), binder.settings)
        shape = self.form.piece_shape(rank) if rank in where.held else (0,)
        self.outputs = (Spec(shape, spec.dtype, self.device),)

    def perform(self, values: list[Value]) -> list[Value]:
        form, (spec,) = self.form, self.outputs
        array = array_of(values[0], form.sbps)
        if array is None:
            return [Value.from_host(np.empty(spec.shape, spec.dtype), self.device)]
        own = _jax_device(form.placement, self.rank)
        (piece,) = (shard.data for shard in array.addressable_shards if shard.device == own)
        if not form.is_plain:
            with jax.enable_x64(True):
                piece = piece[(0,) * len(form.stacked) + tuple(map(slice, spec.shape))]
        return [Value.from_jax(self.device.put(piece), self.device)]


_piece = lru_cache(maxsize=4096)(_Piece)


def piece_of(value: Value, sbps: Sbps, rank: int) -> Value:
    """A copy of that rank's piece. If `value` has this sbp already, no other rank takes part."""
    return _piece(value.spec, sbps, rank)([value])[0]


class _Assembly(Exchange):
    def __init__(self, spec: Spec, sbps: Sbps, pieces: tuple[Spec, ...]) -> None:
        super().__init__("to_global", spec.device, pieces, (), binder.settings)
        self.form, self.outputs, self.sbps = form_of(spec.shape, spec.device, sbps), (spec,), (sbps,)
        self.has_effects = spec.device.spans_processes

    def _shard(self, value: Value, rank: int) -> Any:
        form = self.form
        piece = np.array(value.snapshot().host) if value.array is None else value.array
        piece = jax.device_put(piece, _jax_device(form.placement, rank), may_alias=False)
        if form.is_plain:
            return piece
        widths = [(0, max(sizes) - size) for sizes, size in zip(form.sizes, piece.shape)]
        return jnp.expand_dims(jnp.pad(piece, widths) if widths else piece, tuple(range(len(form.stacked))))

    def perform(self, values: list[Value]) -> list[Value]:
        form, array = self.form, None
        settle(values)
        if values:
            with jax.enable_x64(True):
                shards = [*map(self._shard, values, form.placement.held)]
                array = jax.make_array_from_single_device_arrays(form.shape, form.sharding, shards)
        return [global_value(self.outputs[0], form.sbps, array)]


_assembly = lru_cache(maxsize=4096)(_Assembly)


def assemble(pieces: Sequence[Value], spec: Spec, sbps: Sbps) -> Value:
    """A global value from copies of the pieces that this process holds. No other rank takes part."""
    return _assembly(spec, sbps, tuple(piece.spec for piece in pieces))(list(pieces))[0]
