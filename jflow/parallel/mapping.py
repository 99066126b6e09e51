"""`shard_map` and `pmap`: one process runs a function on every device, as one program."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

from jflow.core import trees
from jflow.core.mutation import assign
from jflow.core.tensor import Tensor, wrap
from jflow.engine import devices, schedule
from jflow.engine.backward import run_backward
from jflow.engine.layouts import relayout
from jflow.engine.levels import suspended
from jflow.engine.placements import Sbps, broadcast, partial_sum, sbp, split
from jflow.engine.placements import placement as Placement
from jflow.engine.scope import threads
from jflow.engine.tape import Tracked
from jflow.parallel.crossing import Entrance, enter, leave, leave_gradients, moved, tracked
from jflow.parallel.each_device import EachDevice
from jflow.parallel.mapped import Tiling, tiling_of
from jflow.parallel.mesh_comm import Line
from jflow.parallel.redirection import redirectable

_DIVERGENT = ("error", "mean", "first")


class Cut:
    """How a tensor outside relates to its pieces. With `stacks`, they lack the dimension that is split."""

    def __init__(self, given: Any, *, stacks: bool = False) -> None:
        self.given, self.stacks = given, stacks

    def sbps(self, where: Placement, ndim: int) -> Sbps:
        return where.everywhere if self.given is None else where.sbps(self.given, ndim)


def _tiling(where: Placement, sbps: Sbps) -> Tiling:
    return tiling_of(where, tuple(broadcast if each == partial_sum else each for each in sbps))


def _terms(where: Placement, sbps: Sbps) -> Line:
    return Line(where, frozenset(axis for axis, each in enumerate(sbps) if each == partial_sum))


class _Argument:
    """A tensor that is cut into pieces, which the function may change in place or give a gradient."""

    def __init__(self, level: EachDevice, tensor: Tensor, cut: Cut, sbps: Sbps) -> None:
        where, home = level.placement, tensor._storage.spec.device
        tiling, terms = _tiling(where, sbps), _terms(where, sbps)
        for dim, size in enumerate(tensor.shape):
            if size % tiling.count(dim):
                raise ValueError(
                    f"every device runs one program, so {level.name} needs equal pieces, but dimension {dim} "
                    f"of {tensor._spec} does not divide by {tiling.count(dim)}; pad it"
                )
        label = where.device_of(where.members[0]) if home.is_global else home
        self.first = enter(level, self.outer(tensor), tiling, label, sbps[0].dim if cut.stacks else None)
        self.tensor, self.cut, self.entrance = tensor, cut, self.first._edge and self.first._leaf
        self.piece = terms.only_on(0, self.first) if terms.axes else self.first
        self.storage, self.value = self.piece._storage, self.piece._read()

    @staticmethod
    def outer(tensor: Tensor) -> Tracked:
        with suspended():
            return tracked(tensor)

    def change(self) -> Tensor | None:
        """Its new elements, with a history if the change was taped."""
        if self.storage.value is self.value:
            return None
        edge = self.piece._history() if self.piece._layout is None else None
        return wrap(self.storage.read(None), None if edge and edge[0] is self.entrance else edge)


def _departing(level: EachDevice, piece: Tensor, cut: Cut, role: str) -> tuple[Tensor, Sbps]:
    where = level.placement
    sbps = cut.sbps(where, piece.ndim + cut.stacks)
    if (terms := _terms(where, sbps)).axes:
        piece = terms.reduced(piece)
    piece = wrap(*tracked(piece.unsqueeze(sbps[0].dim or 0) if cut.stacks else piece))
    if differing := level.piece(piece._read()).tiling.axes & _tiling(where, sbps).shared:
        raise ValueError(
            f"{role}, {piece._spec}, is to be the same on the devices along axis {min(differing)} of the "
            "placement, but it may differ; reduce it with jflow.comm.all_reduce or broadcast, or split it"
        )
    return piece, sbps


def _run_inside(
    level: EachDevice,
    function: Callable[..., Any],
    inputs: Any,
    in_cuts: Any,
    out_cuts: Any,
    names: Sequence[str],
) -> tuple[Any, list[Any], list[tuple[Tensor, Tracked]], list[tuple[Any, Tracked]]]:
    """The shape and leaves of the result, the arguments' new elements, and the gradients that they got."""
    where, leaves = level.placement, list[Any]()
    shape = trees.flatten(inputs, leaves)
    arguments: dict[Any, _Argument] = {}
    for at, (leaf, cut) in enumerate(zip(leaves, trees.spread(in_cuts, shape, names[0]))):
        if isinstance(leaf, Tensor) and (sbps := cut.sbps(where, leaf.ndim)) != where.everywhere:
            if (id(leaf), sbps) not in arguments:
                arguments[id(leaf), sbps] = _Argument(level, leaf, cut, sbps)
            leaves[at] = arguments[id(leaf), sbps].piece
        elif hasattr(leaf, "__array__") and cut.sbps(where, leaf.ndim) != where.everywhere:
            raise TypeError(
                f"{level.name} can split only tensors, not {type(leaf).__name__}; use jflow.tensor"
            )
    results: list[Any] = []
    found = trees.flatten(function(*trees.unflatten(shape, iter(leaves))), results)

    cuts = trees.spread(out_cuts, found, names[1])
    positions = [at for at, result in enumerate(results) if isinstance(result, Tensor)]
    changes = [(each, new) for each in arguments.values() if (new := each.change()) is not None]
    departing = [_departing(level, results[at], cuts[at], "a result") for at in positions]
    departing += [
        _departing(level, new, each.cut, "an argument that was written to") for each, new in changes
    ]
    wholes = leave(level, [(piece, _tiling(where, sbps)) for piece, sbps in departing])
    with suspended():
        for at, (value, edge), (_, sbps) in zip(positions, wholes, departing):
            results[at] = wrap(relayout(value, sbps) if partial_sum in sbps else value, edge)
    graded = [
        (each.first._grad, each.entrance)
        for each in arguments.values()
        if isinstance(each.entrance, Entrance) and each.first._grad is not None
    ]
    grads = leave_gradients(level, [(grad.detach(), entrance.origin) for grad, entrance in graded])
    written = [(each.tensor, whole) for (each, _), whole in zip(changes, wholes[len(positions) :])]
    return found, results, written, [(entrance, grad) for (_, entrance), grad in zip(graded, grads)]


@contextmanager
def _as_one_step(owner: object) -> Iterator[None]:
    """The block counts as one outermost module, and an `optimizer.step()` in it launches at its end."""
    scope = threads.scope
    if not scope.in_module:
        schedule.enter_module(owner, training=True)
    outer = scope.in_module, scope.is_due
    scope.in_module, scope.is_due = True, False
    try:
        yield
    finally:
        is_due, (scope.in_module, scope.is_due) = scope.is_due, outer
    if is_due:
        schedule.run_pending()


def run_mapped(
    level: EachDevice,
    function: Callable[..., Any],
    inputs: tuple[Any, ...],
    in_cuts: Any,
    out_cuts: Any,
    names: Sequence[str] = ("in_sbp", "out_sbp"),
) -> Any:
    """`function(*inputs)` on each device. The cuts are trees that may stop short of the tensors."""
    with level:
        shape, results, written, grads = _run_inside(level, function, inputs, in_cuts, out_cuts, names)
    for tensor, whole in written:
        new = wrap(*moved(whole, tensor._storage.spec.device))
        assign(tensor if new.requires_grad else tensor.detach(), new)
    if grads:
        run_backward([(each.outer, moved(grad, each.origin.home)) for each, grad in grads], None, False, True)
    return trees.unflatten(shape, iter(results))


def _require_policy(divergent: str) -> None:
    if divergent not in _DIVERGENT:
        raise ValueError(f"divergent must be 'error', 'mean' or 'first', not {divergent!r}")


def _cuts(given: Any, where: Placement) -> Any:
    """`given` with a `Cut` for each tensor's sbp, which has an item for each axis of the placement."""
    if isinstance(given, dict):
        return {key: _cuts(each, where) for key, each in given.items()}
    is_listed = isinstance(given, list | tuple)
    if is_listed and not (len(given) == len(where.shape) and all(isinstance(each, sbp) for each in given)):
        return tuple(_cuts(each, where) for each in given)
    if given is not None:
        where.sbps(given, 2**31)
    return Cut(given)


def shard_map(
    fn: Callable[..., Any], placement: Placement, in_sbp: Any, out_sbp: Any, *, divergent: str = "error"
) -> Callable[..., Any]:
    """`fn` on each device's piece of its arguments. The pieces that it returns make up global tensors.

    `in_sbp` and `out_sbp` are one sbp for all tensors, or nest as the positional arguments and the results
    do. Keyword arguments, and tensors that `fn` captures, are whole on every device. A write that would make
    those differ is an error, unless `divergent` keeps their "mean", or the "first" device's. For a
    parameter it always is.
    """
    if not isinstance(placement, Placement):
        raise TypeError(f"shard_map takes a placement such as placement('cuda', [0, 1]), not {placement!r}")
    _require_policy(divergent)
    in_cuts, out_cuts = _cuts(in_sbp, placement), _cuts(out_sbp, placement)

    @wraps(fn, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        with _as_one_step(fn):
            level = EachDevice("shard_map", placement, divergent)
            return run_mapped(level, partial(fn, **kwargs), args, in_cuts, out_cuts)

    return mapped


def pmap(
    fn: Callable[..., Any],
    in_dims: Any = 0,
    out_dims: Any = 0,
    *,
    placement: Placement | None = None,
    divergent: str = "error",
) -> Callable[..., Any]:
    """`fn` on one device for each slice of its arguments along `in_dims`, stacked along `out_dims`.

    A dimension of None is not mapped: the tensor is the same on every device. The rest is as in `shard_map`.
    """
    _require_policy(divergent)

    @wraps(fn, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        where = _placement_for(args, in_dims, placement)

        def cut(dim: int | None) -> Cut:
            return Cut(None) if dim is None else Cut((split(dim),) * len(where.shape), stacks=True)

        with _as_one_step(fn):
            cuts = trees.map_leaves(cut, in_dims), trees.map_leaves(cut, out_dims)
            level = EachDevice("pmap", where, divergent)
            return run_mapped(level, partial(fn, **kwargs), args, *cuts, ("in_dims", "out_dims"))

    return mapped


def _placement_for(args: tuple[Any, ...], in_dims: Any, given: Placement | None) -> Placement:
    """A global argument's, or else as many devices as there are slices."""
    leaves: list[Any] = []
    dims = trees.spread(in_dims, trees.flatten(args, leaves), "in_dims")
    tensors = [(leaf, dim) for leaf, dim in zip(leaves, dims) if isinstance(leaf, Tensor) and dim is not None]
    sizes = {tensor.size(dim) for tensor, dim in tensors}
    if len(sizes) > 1 or not (sizes or given):
        raise ValueError(f"pmap needs tensors of one size along in_dims, but got the sizes {sorted(sizes)}")
    homes = (tensor._storage.spec.device for tensor, _ in tensors)
    where: Any = given or next((home for home in homes if home.is_global), None)
    if where is None:
        kind = "cuda" if devices.backend()["cuda"] else "cpu"
        where = Placement(kind, Placement.all(kind).members[: max(*sizes, 1)])
    if sizes - {len(where.members)}:
        raise ValueError(
            f"pmap gives each device one slice, but there are {min(sizes)} slices for {where}; reshape the "
            "tensor to (devices, -1, ...), or use shard_map"
        )
    return where


@redirectable
def axis_index(axis: int | Sequence[int] | None = None) -> Tensor:
    """Inside `shard_map` or `pmap`, the device's position as a 0-d tensor: along `axis`, or among all."""
    raise RuntimeError("axis_index means something only inside shard_map or pmap; see jflow.env.get_rank")


@redirectable
def axis_size(axis: int | Sequence[int] | None = None) -> int:
    """Inside `shard_map` or `pmap`, how many devices there are: along `axis`, or in all."""
    raise RuntimeError(
        "axis_size means something only inside shard_map or pmap; see jflow.env.get_world_size"
    )
