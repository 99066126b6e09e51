"""What `jflow.comm` and `jflow.env` mean inside `shard_map`, where a rank is a device's position."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from numbers import Integral
from typing import Any

from jflow.core import dtypes, functions
from jflow.core.mutation import assign, is_leaf_or_its_view
from jflow.core.tensor import Tensor, wrap
from jflow.engine.placements import placement
from jflow.engine.recording import record
from jflow.engine.scope import threads, without_autocast
from jflow.engine.values import Value
from jflow.parallel.collectives import checked_op
from jflow.parallel.groups import ProcessGroup
from jflow.parallel.mapped import Axes
from jflow.parallel.mesh_calls import Pairs, collective_call, index_call, size_of

_BITWISE = {"band": operator.and_, "bor": operator.or_, "bxor": operator.xor}
_ON_BOOLS = {"sum": "bor", "max": "bor", "product": "band", "min": "band"}


class Line:
    """The devices that differ only along some axes of a placement, and the collectives among them."""

    def __init__(self, where: placement, axes: Axes) -> None:
        self.placement, self.axes, self.size = where, axes, size_of(where, axes)

    def index(self) -> Tensor:
        return wrap(record(index_call(self.placement, self.axes), [], None)[0])

    def collective(self, name: str, tensor: Tensor, pairs: Pairs = ()) -> Tensor:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"expected a tensor, but got {type(tensor).__name__}")
        if not self.axes:
            return tensor
        call = collective_call(name, tensor._spec, self.placement, self.axes, pairs)
        return wrap(*call((tensor._read(), tensor._history() if threads.grad_enabled else None)))

    def reduced(self, tensor: Tensor, op: str = "sum", *, scatters: bool = False) -> Tensor:
        """With `scatters`, each device gets its own row of the result."""
        if isinstance(tensor, Tensor):
            op = checked_op(op, [Value(tensor._spec)])
            op = _ON_BOOLS.get(op, op) if tensor.dtype is dtypes.bool else op
        if op in ("sum", "avg") and scatters:
            return self.collective("reduce_scatter", tensor if op == "sum" else tensor / self.size)
        if op in ("sum", "avg"):
            return self.collective("all_reduce" if op == "sum" else "average", tensor)
        rows = self.collective("all_to_all" if scatters else "all_gather", tensor)
        if op == "product":
            return without_autocast(rows.prod, 0, dtype=rows.dtype)
        return reduce(_BITWISE[op], rows.unbind()).clone() if op in _BITWISE else getattr(rows, f"a{op}")(0)

    def only_on(self, position: int, tensor: Tensor) -> Tensor:
        """`tensor` on that device, and zeros on the others."""
        return functions.where(self.index() == position, tensor, False)

    def position(self, rank: Any, role: str) -> int:
        if not isinstance(rank, Integral) or not 0 <= int(rank) < self.size:
            raise ValueError(f"{role} must be a device's position, from 0 to {self.size - 1}, not {rank!r}")
        return int(rank)

    def one_each(self, tensors: Any, name: str) -> Any:
        if not isinstance(tensors, list | tuple) or len(tensors) != self.size:
            found = f"{len(tensors)} items" if isinstance(tensors, list | tuple) else type(tensors).__name__
            raise ValueError(
                f"{name} must be a list with an item for each of {self.size} devices, not {found}"
            )
        return tensors

    def stacked(self, tensors: Any, name: str) -> Tensor:
        if len({(each.shape, each.dtype) for each in self.one_each(tensors, name)}) > 1:
            raise RuntimeError(
                f"every device runs one program, so {name} needs tensors of one shape and dtype"
            )
        return functions.stack(tensors)


def checked_pairs(pairs: Any, size: int) -> Pairs:
    listed = tuple(tuple(map(operator.index, pair)) for pair in pairs)
    if not all(len(pair) == 2 and 0 <= min(pair) <= max(pair) < size for pair in listed):
        raise ValueError(
            f"ppermute takes (source, destination) pairs from 0 to {size - 1}, not {list(listed)}"
        )
    if any(len(set(side)) < len(listed) for side in zip(*listed)):
        raise ValueError(
            f"in ppermute each sends at most once and receives at most once, unlike {list(listed)}"
        )
    return listed  # type: ignore[return-value]


def _fill(target: Tensor, result: Tensor) -> None:
    """Gradients flow through the write, unless it is to a leaf such as a parameter."""
    if result._spec is not target._spec:
        _require_size(result, target, 1)
        result = result.reshape(target.shape).to(target.device, copy=True)
    if is_leaf_or_its_view(target):
        target, result = target.detach(), result.detach()
    assign(target, result)


class MeshComm:
    """The target of `redirection`. A `group` is an axis of the placement, or several, or by default all."""

    def __init__(self, name: str, where: placement) -> None:
        self.name, self.placement = name, where

    def line(self, group: Any = None) -> Line:
        where, ndim = self.placement, len(self.placement.shape)
        if group is None or group == self.world():
            group = range(ndim)
        axes = group if isinstance(group, list | tuple | range) else [group]
        if not axes or not all(isinstance(axis, Integral) and -ndim <= int(axis) < ndim for axis in axes):
            raise ValueError(
                f"inside {self.name}, a group is an axis of {where} or a tuple of them, not {group!r}"
            )
        return Line(where, frozenset(int(axis) % ndim for axis in axes))

    def axis_index(self, axis: Any = None) -> Tensor:
        return self.line(axis).index()

    def axis_size(self, axis: Any = None) -> int:
        return self.line(axis).size

    def world(self) -> ProcessGroup:
        return ProcessGroup(tuple(range(len(self.placement.members))))

    get_rank = get_local_rank = axis_index
    get_world_size = axis_size

    def send(self, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError(
            f"inside {self.name} every device runs the same code, so none can send or recv alone; "
            "use y = jflow.comm.ppermute(x, [(source, destination), ...])"
        )

    recv = send

    def ppermute(self, input: Tensor, pairs: Any, *, group: Any = None) -> Tensor:
        line = self.line(group)
        return line.collective("ppermute", input, checked_pairs(pairs, line.size))

    def all_reduce(self, tensor: Tensor, *, op: str = "sum", group: Any = None) -> None:
        _fill(tensor, self.line(group).reduced(tensor, op))

    def reduce(self, tensor: Tensor, dst: int, *, op: str = "sum", group: Any = None) -> None:
        line = self.line(group)
        _fill(
            tensor,
            functions.where(line.index() == line.position(dst, "dst"), line.reduced(tensor, op), tensor),
        )

    def broadcast(self, tensor: Tensor, src: int, *, group: Any = None) -> None:
        line = self.line(group)
        _fill(tensor, line.collective("broadcast", line.only_on(line.position(src, "src"), tensor)))

    def all_gather(self, tensor_list: list[Tensor], tensor: Tensor, *, group: Any = None) -> None:
        line = self.line(group)
        line.one_each(tensor_list, "tensor_list")
        tensor_list[:] = [row.clone() for row in line.collective("all_gather", tensor).unbind()]

    def gather(
        self, tensor: Tensor, gather_list: list[Tensor] | None = None, dst: int = 0, *, group: Any = None
    ) -> None:
        line = self.line(group)
        line.position(dst, "dst")
        self.all_gather(line.one_each(gather_list, "gather_list"), tensor, group=group)

    def all_gather_into_tensor(
        self, output_tensor: Tensor, input_tensor: Tensor, *, group: Any = None
    ) -> None:
        line = self.line(group)
        _require_size(output_tensor, input_tensor, line.size)
        _fill(output_tensor, line.collective("all_gather", input_tensor))

    def scatter(
        self, tensor: Tensor, scatter_list: Sequence[Tensor] | None = None, src: int = 0, *, group: Any = None
    ) -> None:
        line = self.line(group)
        rows = line.only_on(line.position(src, "src"), line.stacked(scatter_list, "scatter_list"))
        _fill(tensor, line.reduced(rows, scatters=True))

    def all_to_all(
        self, output_tensor_list: Sequence[Tensor], input_tensor_list: Sequence[Tensor], *, group: Any = None
    ) -> None:
        line = self.line(group)
        rows = line.collective("all_to_all", line.stacked(input_tensor_list, "input_tensor_list"))
        for output, row in zip(line.one_each(output_tensor_list, "output_tensor_list"), rows.unbind()):
            _fill(output, row.clone())

    def reduce_scatter(
        self, output: Tensor, input_list: Sequence[Tensor], *, op: str = "sum", group: Any = None
    ) -> None:
        self.reduce_scatter_tensor(
            output, self.line(group).stacked(input_list, "input_list"), op=op, group=group
        )

    def reduce_scatter_tensor(
        self, output_tensor: Tensor, input_tensor: Tensor, *, op: str = "sum", group: Any = None
    ) -> None:
        line = self.line(group)
        _require_size(input_tensor, output_tensor, line.size)
        rows = input_tensor.reshape(line.size, *output_tensor.shape)
        _fill(output_tensor, line.reduced(rows, op, scatters=True))

    def barrier(self, *, group: Any = None) -> None:
        """The devices have no effects but their results, which leaves nothing to wait for."""
        self.line(group)


def _require_size(whole: Tensor, part: Tensor, count: int) -> None:
    if whole.numel() != count * part.numel() or whole.dtype is not part.dtype:
        raise RuntimeError(f"a tensor of {whole._spec} cannot be made of {count} of {part._spec}")
