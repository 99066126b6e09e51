"""Python objects between ranks. They are pickled, so every rank of the job must be trusted."""

from __future__ import annotations

import pickle
from collections.abc import Iterable
from typing import Any

from jflow.distributed.tensors import job_rank, sender
from jflow.engine import schedule
from jflow.parallel import messages
from jflow.parallel.comm import Group, member_of, one_each
from jflow.parallel.groups import ProcessGroup

_TAG = -2


def _send(item: Any, targets: Iterable[int], group: ProcessGroup) -> None:
    schedule.leave_capture("sends a Python object")  # before pickling reads a tensor
    messages.send_bytes(pickle.dumps(item), targets, group, _TAG)


def _recv(src: int, group: ProcessGroup) -> Any:
    return pickle.loads(messages.recv_bytes(src, group, _TAG))


def _replace(items: list[Any], new: list[Any]) -> None:
    if len(items) != len(new):
        raise ValueError(f"the list has {len(items)} items, but {len(new)} objects were sent")
    items[:] = new


def send_object_list(
    object_list: list[Any], dst: int | None = None, group: Group = None, *, group_dst: int | None = None
) -> None:
    if members := member_of(group):
        _send(object_list, [job_rank(dst, group_dst, group)], members)


def recv_object_list(
    object_list: list[Any], src: int | None = None, group: Group = None, *, group_src: int | None = None
) -> int:
    if not (members := member_of(group)):
        return -1
    _replace(object_list, _recv(src := sender(src, group_src, group), members))
    return src


def broadcast_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: Any = None,
    group_src: int | None = None,
) -> None:
    """Objects travel between hosts, so `device` is only a hint."""
    if members := member_of(group):
        src = job_rank(src, group_src, members, 0)
        if members.index(src, "src") == members.rank():
            _send(object_list, [rank for rank in members.ranks if rank != src], members)
        else:
            _replace(object_list, _recv(src, members))


def all_gather_object(object_list: list[Any], obj: Any, group: Group = None) -> None:
    if members := member_of(group):
        one_each(object_list, "object_list", members)
        _send(obj, members.ranks, members)
        object_list[:] = [_recv(rank, members) for rank in members.ranks]


def gather_object(
    obj: Any,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: Group = None,
    group_dst: int | None = None,
) -> None:
    if members := member_of(group):
        dst = job_rank(dst, group_dst, members, 0)
        if members.index(dst, "dst") != members.rank():
            return _send(obj, [dst], members)
        one_each(object_gather_list, "object_gather_list", members)
        _send(obj, [dst], members)
        _replace(object_gather_list or [], [_recv(rank, members) for rank in members.ranks])


def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: list[Any] | None = None,
    src: int | None = None,
    group: Group = None,
    group_src: int | None = None,
) -> None:
    if members := member_of(group):
        src = job_rank(src, group_src, members, 0)
        if members.index(src, "src") == members.rank():
            items = one_each(scatter_object_input_list, "scatter_object_input_list", members)
            for rank, item in zip(members.ranks, items):
                _send(item, [rank], members)
        scatter_object_output_list[0] = _recv(src, members)
