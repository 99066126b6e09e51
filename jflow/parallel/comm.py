"""Communication between ranks, on local tensors. No result has a history, and no call is differentiated."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import TypeVar

from jflow.core import dtypes
from jflow.core.factories import Device, DType
from jflow.core.functions import stack
from jflow.core.mutation import assign
from jflow.core.tensor import Tensor, wrap
from jflow.engine import devices
from jflow.engine.values import Spec, Value
from jflow.parallel import collectives, messages
from jflow.parallel.groups import ProcessGroup, world
from jflow.parallel.redirection import redirectable

__all__ = [
    "all_gather", "all_gather_into_tensor", "all_reduce", "all_to_all", "barrier", "broadcast", "gather",
    "recv", "reduce", "reduce_scatter", "reduce_scatter_tensor", "scatter", "send",
]  # fmt: skip

Group = ProcessGroup | None
T = TypeVar("T")


def local(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a tensor, but got {type(tensor).__name__}")
    if tensor.is_global:
        raise TypeError(
            "only local tensors are communicated: use to_local(), or to_global() to move this one"
        )
    return tensor


def fill(target: Tensor, value: Value) -> None:
    """Write a new value to `target`, unseen by autograd."""
    target, source = target.detach(), wrap(value)
    if value.spec is target._spec:
        assign(target, source)
    else:
        target.copy_(source.reshape(target.shape))


def member_of(group: Group) -> ProcessGroup | None:
    """`group`, or all ranks. None if this rank is outside it, and so has nothing to do."""
    if not isinstance(group, Group):
        raise TypeError(f"group must come from new_group(), and cannot be a {type(group).__name__}")
    return world() if group is None else group if group.rank() >= 0 else None


def one_each(tensors: Sequence[T] | None, name: str, group: ProcessGroup) -> Sequence[T]:
    if not isinstance(tensors, list | tuple) or len(tensors) != group.size():
        found = f"{len(tensors)} items" if isinstance(tensors, list | tuple) else type(tensors).__name__
        raise ValueError(f"{name} must be a list with an item for each of {group.size()} ranks, not {found}")
    return tensors


def require_size(whole: Tensor, part: Tensor, count: int) -> None:
    if local(whole).numel() != count * local(part).numel() or whole.dtype is not part.dtype:
        raise RuntimeError(f"a tensor of {whole._spec} cannot be made of {count} of {part._spec}")


def user_tag(tag: int) -> int:
    if not isinstance(tag, (int, Integral)) or not 0 <= tag < 2**63:
        raise ValueError(f"tag must be an integer that is not negative, not {tag!r}")
    return int(tag)


def _shared_with(peer: int, group: Group) -> Group:
    if group is not None:
        if not member_of(group):
            raise ValueError(f"only the ranks {list(group.ranks)} can send and recv in this group")
        group.index(peer, "the other rank")
    return group


@redirectable
def send(input: Tensor, dst: int, send_meta: bool = True, *, tag: int = 0, group: Group = None) -> None:
    """Send the tensor's present elements to rank `dst`, without waiting for it.

    Its shape, dtype and device always go along, whatever `send_meta` says, so that `recv` can check them.
    """
    messages.send(local(input)._read(), dst, user_tag(tag), _shared_with(dst, group))


@redirectable
def recv(
    src: int,
    shape: Sequence[int] | None = None,
    dtype: DType = None,
    device: Device = None,
    *,
    out: Tensor | None = None,
    tag: int = 0,
    group: Group = None,
) -> Tensor:
    """The next tensor from rank `src`, in `out` if that is given. Another shape or dtype is an error."""
    tag, group = user_tag(tag), _shared_with(src, group)
    sizes = None if shape is None else tuple(map(int, shape))
    kind = None if dtype is None else dtypes.of(dtype).numpy
    place = None if device is None else devices.device(device)
    if out is not None:
        spec = local(out)._spec
        for name, given, own in zip(("shape", "dtype", "device"), (sizes, kind, place), _parts(spec)):
            if given is not None and given != own:
                raise ValueError(f"recv was given the {name} {given}, but that of out is {own}")
        fill(out, messages.recv(src, spec, tag, group))
        return out
    if sizes is not None and kind is not None and place is not None:
        return wrap(messages.recv(src, Spec(sizes, kind, place), tag, group))
    return wrap(messages.as_expected(messages.recv(src, None, tag, group), src, sizes, kind, place))


def _parts(spec: Spec) -> tuple[object, ...]:
    return spec.shape, spec.dtype, spec.device


@redirectable
def all_reduce(tensor: Tensor, *, op: str = "sum", group: Group = None) -> None:
    """Replace `tensor` on every rank by the sum of all, or by another `op` of them."""
    if group := member_of(group):
        (result,) = collectives.all_reduce([local(tensor)._read()], op, group)
        if group.size() > 1:
            fill(tensor, result)


@redirectable
def reduce(tensor: Tensor, dst: int, *, op: str = "sum", group: Group = None) -> None:
    """Like `all_reduce`, but only rank `dst`'s tensor changes."""
    if group := member_of(group):
        is_target = group.index(dst, "dst") == group.rank()
        (result,) = collectives.all_reduce([local(tensor)._read()], op, group)
        if is_target and group.size() > 1:
            fill(tensor, result)


@redirectable
def broadcast(tensor: Tensor, src: int, *, group: Group = None) -> None:
    """Replace `tensor` on every rank by that of rank `src`."""
    if group := member_of(group):
        (result,) = collectives.broadcast([local(tensor)._read()], src, group)
        if group.index(src, "src") != group.rank():
            fill(tensor, result)


def _gathered(tensor: Tensor, group: ProcessGroup) -> list[Tensor]:
    return [row.clone() for row in wrap(collectives.all_gather(local(tensor)._read(), group)).unbind()]


@redirectable
def all_gather(tensor_list: list[Tensor], tensor: Tensor, *, group: Group = None) -> None:
    """Replace the items of `tensor_list` by new tensors, one from each rank."""
    if group := member_of(group):
        one_each(tensor_list, "tensor_list", group)
        tensor_list[:] = _gathered(tensor, group)


@redirectable
def gather(
    tensor: Tensor, gather_list: list[Tensor] | None = None, dst: int = 0, *, group: Group = None
) -> None:
    """Like `all_gather`, but only rank `dst` needs a list. Any other that passes one has it filled too."""
    if group := member_of(group):
        if group.index(dst, "dst") == group.rank() or gather_list:
            one_each(gather_list, "gather_list", group)
        gathered = _gathered(tensor, group)
        if gather_list:
            gather_list[:] = gathered


@redirectable
def all_gather_into_tensor(output_tensor: Tensor, input_tensor: Tensor, *, group: Group = None) -> None:
    """Fill `output_tensor` with every rank's input, joined or stacked along dimension 0."""
    if group := member_of(group):
        require_size(output_tensor, input_tensor, group.size())
        fill(output_tensor, collectives.all_gather(input_tensor._read(), group))


@redirectable
def scatter(
    tensor: Tensor, scatter_list: Sequence[Tensor] | None = None, src: int = 0, *, group: Group = None
) -> None:
    """Fill each rank's `tensor` with its item of rank `src`'s list."""
    if group := member_of(group):
        spec = local(tensor)._spec
        if group.index(src, "src") == group.rank():
            _send_each(one_each(scatter_list, "scatter_list", group), group)
        fill(tensor, messages.recv(src, spec, group=group))


def _send_each(tensors: Sequence[Tensor], group: ProcessGroup) -> None:
    for rank, value in zip(group.ranks, [local(tensor)._read() for tensor in tensors]):
        messages.send(value, rank, group=group)


@redirectable
def all_to_all(
    output_tensor_list: Sequence[Tensor], input_tensor_list: Sequence[Tensor], *, group: Group = None
) -> None:
    """Each rank's input `j` fills an output of rank `j`. Their shapes may differ from pair to pair."""
    if group := member_of(group):
        specs = [local(each)._spec for each in one_each(output_tensor_list, "output_tensor_list", group)]
        _send_each(one_each(input_tensor_list, "input_tensor_list", group), group)
        for output, value in zip(output_tensor_list, messages.recv_each(group, specs)):
            fill(output, value)


@redirectable
def reduce_scatter(
    output: Tensor, input_list: Sequence[Tensor], *, op: str = "sum", group: Group = None
) -> None:
    """Fill rank `j`'s output with the sum of every rank's input `j`, or with another `op` of them."""
    if group := member_of(group):
        for each in one_each(input_list, "input_list", group):
            require_size(each, output, 1)
        reduce_scatter_tensor(output, stack([each.detach() for each in input_list]), op=op, group=group)


@redirectable
def reduce_scatter_tensor(
    output_tensor: Tensor, input_tensor: Tensor, *, op: str = "sum", group: Group = None
) -> None:
    """Like `reduce_scatter`, with the inputs joined or stacked along dimension 0."""
    if group := member_of(group):
        require_size(input_tensor, output_tensor, group.size())
        rows = input_tensor.detach().reshape(group.size(), *output_tensor.shape)
        fill(output_tensor, collectives.reduce_scatter(rows._read(), op, group))


@redirectable
def barrier(*, group: Group = None) -> None:
    """Wait until every rank has come here."""
    if group := member_of(group):
        collectives.barrier(group)
