"""`jflow.comm` with PyTorch's arguments. Lists are written to in place, and `async_op` gives a `Work`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from jflow.core import factories
from jflow.core.functions import cat
from jflow.core.tensor import Tensor, wrap
from jflow.distributed.job import get_global_rank
from jflow.engine import schedule
from jflow.engine.scope import threads
from jflow.parallel import collectives, comm, messages
from jflow.parallel.channels import Label
from jflow.parallel.collectives import ReduceOp
from jflow.parallel.comm import Group, local, member_of, one_each
from jflow.parallel.groups import world
from jflow.parallel.redirection import redirection

Sizes = Sequence[int] | None


class Work:
    """A call that has been launched. Whatever uses its results waits for them, so `wait` need not."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout is not None:
            raise ValueError("a single wait cannot time out; use jflow.distributed.set_timeout()")
        return self.is_completed()

    def is_completed(self) -> bool:
        return True


_posted: dict[tuple[int, Label], list[_Receipt]] = {}  # by sender and label


class _Receipt(Work):
    """No sender waits, so a receive only takes its place in line until somebody asks for it."""

    def __init__(self, tensor: Tensor, src: int, tag: int, group: Group) -> None:
        if redirection.target:
            comm.recv(src)  # which says why per-device code cannot
        self._tensor, self._capture = local(tensor), threads.scope.capture
        self._key = src, messages.label_of(comm.user_tag(tag), group)
        messages.reserve(*self._key)
        _posted.setdefault(self._key, []).append(self)

    def is_completed(self) -> bool:
        line, capture = _posted.get(self._key, []), threads.scope.capture
        if self in line:
            if self._capture is not capture:
                schedule.leave_capture("waits for an irecv that it did not post")
            for receipt in line[: line.index(self) + 1]:
                if receipt is self or receipt._capture is capture:
                    receipt._receive()
        return True

    def _receive(self) -> None:
        (src, label), line = self._key, _posted[self._key]
        later = line[::-1].index(self)
        line.remove(self)
        if not line:
            del _posted[self._key]
        comm.fill(self._tensor, messages.recv_reserved(src, self._tensor._spec, label, later))


def _work(async_op: bool) -> Work | None:
    return Work() if async_op else None


def job_rank(rank: int | None, group_rank: int | None, group: Group, default: int | None = None) -> int:
    """A rank that is given by its number in the job, or by that in the group."""
    if group_rank is not None and rank is None:
        return get_global_rank(group, group_rank)
    if group_rank is not None or (rank is None and default is None):
        raise ValueError("name the other rank once: by its number in the job, or by that in the group")
    rank = default if rank is None else rank
    assert rank is not None
    if group is not None and group.rank() >= 0:
        group.index(rank, "the other rank")
    return rank


def sender(src: int | None, group_src: int | None, group: Group) -> int:
    members = group or world()
    if src is None and group_src is None and members.size() > 2:
        raise ValueError("name the sender with src=: a receive cannot wait for whichever rank sends first")
    return job_rank(src, group_src, group, members.ranks[members.rank() - 1])


def send(
    tensor: Tensor, dst: int | None = None, group: Group = None, tag: int = 0, group_dst: int | None = None
) -> None:
    if member_of(group):
        comm.send(tensor, job_rank(dst, group_dst, group), tag=tag, group=group)


def isend(
    tensor: Tensor, dst: int | None = None, group: Group = None, tag: int = 0, group_dst: int | None = None
) -> Work:
    send(tensor, dst, group, tag, group_dst)
    return Work()


def irecv(
    tensor: Tensor, src: int | None = None, group: Group = None, tag: int = 0, group_src: int | None = None
) -> Work:
    """`tensor` is filled by the result's `wait` or `is_completed`, both of which wait."""
    return _Receipt(tensor, sender(src, group_src, group), tag, group) if member_of(group) else Work()


def recv(
    tensor: Tensor, src: int | None = None, group: Group = None, tag: int = 0, group_src: int | None = None
) -> int:
    """Fill `tensor`, and return the sender's rank."""
    if not member_of(group):
        return -1
    _Receipt(tensor, src := sender(src, group_src, group), tag, group).is_completed()
    return src


class P2POp(NamedTuple):
    op: Callable[..., Work]
    tensor: Tensor
    peer: int | None = None
    group: Group = None
    tag: int = 0
    group_peer: int | None = None


def batch_isend_irecv(p2p_op_list: Sequence[P2POp]) -> list[Work]:
    if any(each.op not in (isend, irecv) for each in p2p_op_list):
        raise ValueError("the op of a P2POp must be isend or irecv")
    return [op(*arguments) for op, *arguments in p2p_op_list]


def all_reduce(tensor: Tensor, op: str = ReduceOp.SUM, group: Group = None, async_op: bool = False) -> Any:
    comm.all_reduce(tensor, op=op, group=group)
    return _work(async_op)


def reduce(
    tensor: Tensor,
    dst: int | None = None,
    op: str = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Any:
    comm.reduce(tensor, job_rank(dst, group_dst, group), op=op, group=group)
    return _work(async_op)


def broadcast(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Any:
    comm.broadcast(tensor, job_rank(src, group_src, group), group=group)
    return _work(async_op)


def _write(targets: Sequence[Tensor], rows: Sequence[Tensor]) -> None:
    for target, row in zip(targets, rows):
        comm.require_size(target, row, 1)
    for target, row in zip(targets, rows):
        target.detach().copy_(row.reshape(target.shape))


def all_gather(tensor_list: list[Tensor], tensor: Tensor, group: Group = None, async_op: bool = False) -> Any:
    """The ranks' tensors may differ in shape, as the list's do."""
    if members := member_of(group):
        sizes = [local(each).numel() for each in one_each(tensor_list, "tensor_list", members)]
        comm.require_size(tensor_list[members.rank()], tensor, 1)
        flat, rows = tensor.detach().reshape(-1), list(tensor_list)
        if missing := max(sizes) - flat.numel():
            flat = cat([flat, factories.zeros(missing, dtype=flat.dtype, device=flat.device)])
        comm.all_gather(rows, flat, group=group)
        _write(tensor_list, [row[:size] for row, size in zip(rows, sizes)])
    return _work(async_op)


def gather(
    tensor: Tensor,
    gather_list: list[Tensor] | None = None,
    dst: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Any:
    rows = list(gather_list or ())
    comm.gather(tensor, rows, job_rank(dst, group_dst, group, 0), group=group)
    if member_of(group):
        _write(gather_list or (), rows)
    return _work(async_op)


def all_gather_into_tensor(
    output_tensor: Tensor, input_tensor: Tensor, group: Group = None, async_op: bool = False
) -> Any:
    comm.all_gather_into_tensor(output_tensor, input_tensor, group=group)
    return _work(async_op)


def scatter(
    tensor: Tensor,
    scatter_list: Sequence[Tensor] | None = None,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Any:
    comm.scatter(tensor, scatter_list, job_rank(src, group_src, group, 0), group=group)
    return _work(async_op)


def reduce_scatter(
    output: Tensor,
    input_list: Sequence[Tensor],
    op: str = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
) -> Any:
    comm.reduce_scatter(output, input_list, op=op, group=group)
    return _work(async_op)


def reduce_scatter_tensor(
    output: Tensor, input: Tensor, op: str = ReduceOp.SUM, group: Group = None, async_op: bool = False
) -> Any:
    comm.reduce_scatter_tensor(output, input, op=op, group=group)
    return _work(async_op)


def all_to_all(
    output_tensor_list: Sequence[Tensor],
    input_tensor_list: Sequence[Tensor],
    group: Group = None,
    async_op: bool = False,
) -> Any:
    comm.all_to_all(output_tensor_list, input_tensor_list, group=group)
    return _work(async_op)


def _parts(tensor: Tensor, sizes: Sizes, count: int) -> Sequence[Tensor]:
    if not sizes and len(local(tensor)) % count:
        raise RuntimeError(f"{len(tensor)} rows do not divide among {count} ranks; give the split sizes")
    return tensor.detach().split(list(sizes or [len(tensor) // count] * count))


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sizes = None,
    input_split_sizes: Sizes = None,
    group: Group = None,
    async_op: bool = False,
) -> Any:
    """`all_to_all` on the parts of dimension 0. Either every rank gives split sizes, or none does."""
    if members := member_of(group):
        count = members.size()
        outputs, inputs = _parts(output, output_split_sizes, count), _parts(input, input_split_sizes, count)
        if output_split_sizes or input_split_sizes or redirection.target:
            comm.all_to_all(outputs, inputs, group=group)
        else:
            comm.require_size(output, input, 1)
            rows = input.detach().reshape(count, *inputs[0].shape)
            _write([output], [wrap(collectives.all_to_all(rows._read(), members))])
    return _work(async_op)


def barrier(group: Group = None, async_op: bool = False, device_ids: Sequence[int] | None = None) -> Any:
    """It needs no device, so `device_ids` is only a hint."""
    comm.barrier(group=group)
    return _work(async_op)
