"""`to_global`, `to_local`, and their gradients."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jflow.core import dtypes
from jflow.core.derive import attach, method
from jflow.core.storage import ReadOnlyStorage
from jflow.core.tensor import Tensor, wrap
from jflow.engine import placements, ranks, schedule
from jflow.engine.forms import form_of
from jflow.engine.layouts import laid_out, sbp_of
from jflow.engine.levels import is_per_device
from jflow.engine.placements import Sbps, broadcast, first, partial_sum
from jflow.engine.scope import threads
from jflow.engine.tape import Edge, Node, Tracked, move_tracked
from jflow.engine.values import Spec, Value
from jflow.parallel import lockstep, network
from jflow.parallel.pieces import assemble, piece_of

Placement = placements.placement
Sbp = placements.sbp | Sequence[placements.sbp]
_MAX_DIMS = 64
_NOT_SHARED = (
    "a write to what to_local() gave would not reach the global tensor; write to that, "
    "or take to_local(copy=True)"
)

placements.placement.network = network


class _Step(Node):
    """Its gradient is `back(gradient, *details)`: one for each edge."""

    is_pure = True

    def __init__(
        self, label: str, edges: Sequence[Edge | None], back: Callable[..., Any], *details: Any
    ) -> None:
        super().__init__(edges)
        self.label, self.back, self.details = label, back, details

    def name(self) -> str:
        return f"{self.label}_backward"

    def traits(self) -> Any:
        return self.back, self.details

    def backward(self, grads: list[Any], create_graph: bool, retain: bool) -> Iterable[Any]:
        return [grad for grad, edge in zip(self.back(grads[0], *self.details), self.edges) if edge]


def _taped(value: Value, label: str, inputs: Sequence[Tracked], *back: Any) -> Tracked:
    edges = [edge for _, edge in inputs]
    return value, (_Step(label, edges, *back), 0) if any(edges) else None


def _tracked(tensor: Tensor) -> Tracked:
    edge = tensor._history() if threads.grad_enabled else None
    if edge is not None and threads.scope.after_backward and edge[0].is_leaf:
        schedule.begin_forward()
    return tensor._read(), edge


def _replacing(sbps: Sbps, **kinds: placements.sbp) -> Sbps:
    return tuple(kinds.get(each.kind, each) for each in sbps)


def _moved(tracked: Tracked, target: Any, sbps: Sbps | None, grad_sbps: Sbps | None = None) -> Tracked:
    value, source = tracked[0], tracked[0].spec.device
    if grad_sbps is None and sbps and source is not target and getattr(source, "shape", None) == target.shape:
        grad_sbps = _replacing(sbps, partial_sum=broadcast)  # so that it goes back piece by piece too
    return _taped(network.move(value, target, sbps), "to_global", [tracked], _move_back, source, grad_sbps)


def _move_back(grad: Tracked, source: Any, sbps: Sbps | None) -> list[Tracked]:
    if is_per_device():  # a backward pass inside shard_map, where each device keeps its own gradient
        return [move_tracked(grad, source)]
    if source is grad[0].spec.device and sbps is None:
        return [grad]
    return [_moved(grad, source, sbps or getattr(source, "everywhere", None))]


def _joined(pieces: Sequence[Tracked], spec: Spec, sbps: Sbps) -> Tracked:
    """Along a broadcast axis, the first rank's piece counts."""
    where: Any = spec.device
    values = [value for value, _ in pieces] if where.held else []
    whole = laid_out(assemble(values, spec, _replacing(sbps, broadcast=first)), sbps)
    specs = tuple(value.spec for value, _ in pieces)
    return _taped(whole, "to_global", pieces, _join_back, _public(sbps), specs)


def _join_back(grad: Tracked, joined: Sbps, specs: tuple[Spec, ...]) -> list[Tracked | None]:
    where: Any = grad[0].spec.device
    sbps = _replacing(joined, partial_sum=broadcast)
    grad = _moved(grad, where, sbps)
    if not where.held:
        return [None]
    dual = joined if where.spans_processes else _replacing(joined, broadcast=partial_sum)
    pieces = [_piece(grad, sbps, rank, dual) for rank in where.held]
    return [move_tracked(each, spec.device) for each, spec in zip(pieces, specs)]


def _piece(tracked: Tracked, sbps: Sbps, rank: int, grad_sbps: Sbps) -> Tracked:
    """`grad_sbps` says how the ranks' gradients make up one: where it is broadcast, they count once."""
    value = tracked[0]
    back = _piece_back, value.spec, grad_sbps, rank
    return _taped(piece_of(value, sbps, rank), "to_local", [tracked], *back)


def _piece_back(grad: Tracked, spec: Spec, sbps: Sbps, rank: int) -> list[Tracked]:
    where: Any = spec.device
    if where.spans_processes:
        copied = (axis for axis, each in enumerate(sbps) if each == broadcast and where.shape[axis] > 1)
        network.require_alike(grad[0], where, tuple(copied))
        return [_joined([grad], spec, sbps)]
    form = form_of(spec.shape, where, sbps)
    zeros = {each: np.zeros(form.piece_shape(each), spec.dtype) for each in where.held if each != rank}
    pieces = [(Value.from_host(zeros[each]), None) if each in zeros else grad for each in where.held]
    return [_joined(pieces, spec, sbps)]


def _whole_spec(pieces: Sequence[tuple[tuple[int, ...], np.dtype]], where: Placement, sbps: Sbps) -> Spec:
    """The tensor of which these shapes and dtypes, one for each rank, are the pieces."""
    (shape, dtype), shapes = pieces[0], [shape for shape, _ in pieces]
    if any(len(other) != len(shape) or kind != dtype for other, kind in pieces):
        shown = ", ".join(f"{kind}{list(other)}" for other, kind in pieces)
        raise RuntimeError(f"to_global: the pieces differ in dtype or in their number of dimensions: {shown}")
    sizes = np.array(shapes, int).reshape(*where.shape, len(shape))
    for each in sbps:
        sizes = np.where(
            np.arange(len(shape)) == (each.dim if each.kind == "split" else -1), sizes.sum(0), sizes[0]
        )
    whole = tuple(sizes.tolist())
    expected = [*map(form_of(whole, where, sbps).piece_shape, where.members)]
    if shapes != expected:
        raise RuntimeError(
            f"to_global: as {sbps}, a tensor of shape {whole} has pieces of shapes {expected}, not "
            f"{shapes}. Along a split, sizes differ by at most 1, and the earlier ranks have the larger"
        )
    return Spec(whole, dtype, where)


def _from_ranks(local: Tensor, where: Placement, given: Sbp) -> Tracked:
    """Every rank of the job takes part, since those outside the placement have to learn the shape too."""
    schedule.leave_capture("joins local tensors into a global one, whose shape depends on the other ranks'")
    world, deed = range(ranks.identity().size), f"to_global({where}, {given}) of a local tensor"
    lockstep.poll(world, deed, lockstep.digest(deed))
    own = np.array([dtypes.ALL.index(local.dtype), local.ndim, *local.shape, *[0] * (_MAX_DIMS - local.ndim)])
    told = lockstep.gather(own, world, deed)[list(where.members)].tolist()
    pieces = [(tuple(sizes[:ndim]), dtypes.ALL[kind].numpy) for kind, ndim, *sizes in told]
    sbps = where.sbps(given, len(pieces[0][0]))
    return _joined([_tracked(local)], _whole_spec(pieces, where, sbps), sbps)


def from_pieces(pieces: Sequence[Tensor], placement: Placement, sbp: Sbp) -> Tensor:
    """A global tensor from a local one for each device of `placement`, in a process that has them all."""
    if _checked(placement).spans_processes:
        raise RuntimeError("in a job, each rank gives its own piece: use piece.to_global(placement, sbp)")
    if len(pieces) != len(placement.members) or any(piece.is_global for piece in pieces):
        raise ValueError(f"{placement} takes {len(placement.members)} local tensors, one for each rank")
    sbps = placement.sbps(sbp, pieces[0].ndim)
    spec = _whole_spec([(piece._spec.shape, piece._spec.dtype) for piece in pieces], placement, sbps)
    return wrap(*_joined([*map(_tracked, pieces)], spec, sbps))


def _is_writable(tensor: Tensor) -> bool:
    storage = tensor._storage
    is_read_only = isinstance(storage, ReadOnlyStorage) or (
        storage.is_shared() and not tensor._fetch().flags.writeable
    )
    return not (is_read_only or tensor._geometry.repeats_elements())


def _checked(placement: Any) -> Placement:
    if not isinstance(placement, Placement):
        raise TypeError(f"expected a placement, such as jflow.placement('cpu', [0, 1]), not {placement!r}")
    return placement


@method
def to_global(
    self: Tensor,
    placement: Placement | None = None,
    sbp: Sbp | None = None,
    *,
    grad_sbp: Sbp | None = None,
    check_meta: bool = True,
    copy: bool = False,
) -> Tensor:
    """A global tensor's value with another placement or sbp. A local tensor is this process's part of one.

    As in OneFlow, a broadcast overwrites the other ranks' local tensors, unless `copy` is set. The result
    shares no memory, and the pieces' shapes are always checked.
    """
    if self.is_local:
        if placement is None or sbp is None or grad_sbp is not None:
            raise ValueError("to_global of a local tensor takes both placement and sbp, and no grad_sbp")
        if _checked(placement).spans_processes:
            joined = wrap(*_from_ranks(self, placement, sbp))
            if not copy and placement.held and broadcast in joined.sbp and _is_writable(self):
                self.detach().copy_(joined.detach().to_local())
            return joined
        return wrap(*_moved(_tracked(self), placement, placement.sbps(sbp, self.ndim)))
    tracked, source = _tracked(self), self.placement
    target = source if placement is None else _checked(placement)
    sbps = target.sbps(_public(sbp_of(tracked[0])) if sbp is None else sbp, self.ndim)
    if partial_sum in sbps and len(source.shape) == len(target.shape):
        # A split's slices become the terms, and terms stay as they are.
        sbps = tuple(
            placements.sbp(new.kind, old.dim) if new == partial_sum else new
            for old, new in zip(sbp_of(tracked[0]), sbps)
        )
    grad_sbps = None if grad_sbp is None else source.sbps(grad_sbp, self.ndim)
    return wrap(*_moved(tracked, target, sbps, grad_sbps))


@method
def to_local(
    self: Tensor, rank: int | None = None, *, grad_sbp: Sbp | None = None, copy: bool = False
) -> Tensor:
    """This process's part: in a job its rank's piece, and otherwise the whole, or the piece of `rank`.

    It shares no memory with the global tensor, so unless it is asked for as a `copy` it refuses writes.
    The ranks' copies of a broadcast tensor count once in its gradient, and must all get the same one.
    With `partial_sum` in `grad_sbp`, their gradients add up instead.
    """
    where = self.placement
    grad_sbps = None if grad_sbp is None else _piece_grad_sbps(self, where.sbps(grad_sbp, self.ndim))
    local = wrap(*_part(_tracked(self), where, rank, grad_sbps))
    if not copy:
        local._storage = ReadOnlyStorage(local._read(), _NOT_SHARED)
    return local


def _piece_grad_sbps(tensor: Tensor, given: Sbps) -> Sbps:
    usual = _replacing(tensor.sbp, partial_sum=broadcast)
    if any(new != old and (old, new) != (broadcast, partial_sum) for old, new in zip(usual, given)):
        raise ValueError(
            f"to_local: grad_sbp must be {usual}, with partial_sum for any broadcast at most, not {given}"
        )
    return given


def _part(tracked: Tracked, where: Placement, rank: int | None, grad_sbps: Sbps | None) -> Tracked:
    own = ranks.identity().rank if where.spans_processes else None
    if rank is None and own is None:
        return move_tracked(tracked, where.device_of(where.members[0]))
    if rank not in (None, own, *where.held):
        raise ValueError(
            f"this process holds the pieces of the ranks {list(where.held)}, and not of {rank!r}"
        )
    if threads.scope.capture is None:
        schedule.compute([tracked[0]])
    sbps = sbp_of(tracked[0])
    # In a process of its own, only the one copy that was asked for gets a gradient.
    copies = partial_sum if own is None else broadcast
    usual = _replacing(sbps, broadcast=copies, partial_sum=broadcast)
    if own is None:
        return _piece(tracked, sbps, rank, usual)  # type: ignore[arg-type]
    return _piece(tracked, sbps, own, grad_sbps or usual)


def _public(sbps: Sbps) -> Sbps:
    return _replacing(sbps, partial_sum=partial_sum)


def _placement(self: Tensor) -> Placement:
    """The devices of a global tensor."""
    where = self._storage.spec.device
    if not isinstance(where, Placement):
        raise RuntimeError(
            f"this tensor is local, on {where}, and has no placement, sbp or pieces; see Tensor.to_global"
        )
    return where


def _sbp(self: Tensor) -> Sbps:
    """How a global tensor lies along each axis of its placement."""
    _placement(self)
    return _public(sbp_of(self._read()))


attach("placement", property(_placement))
attach("sbp", property(_sbp))
