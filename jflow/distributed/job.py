"""Joining a job, and forming groups in it. Under a launcher, none of this has to be called."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable
from datetime import timedelta
from enum import StrEnum
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

from jflow import env
from jflow.engine import devices, membership, ranks, watchdog
from jflow.parallel import comm
from jflow.parallel.groups import ProcessGroup, world


class Backend(StrEnum):
    GLOO = "gloo"
    NCCL = "nccl"


_state = SimpleNamespace(is_open=None, backend=None)  # `is_open` is None until the user says
_groups_made: Counter[tuple[int, ...]] = Counter()  # by their members


class _Groups:
    @property
    def WORLD(self) -> ProcessGroup:
        return world()


group = _Groups()


def is_available() -> bool:
    return True


def is_gloo_available() -> bool:
    return True


def is_nccl_available() -> bool:
    return any(card is not None and card.platform == "gpu" for card in devices.backend()["cuda"])


def is_initialized() -> bool:
    """Whether this process is in a job. One that a launcher started is from the first."""
    return ranks.identity().size > 1 if _state.is_open is None else _state.is_open


def _check_backend(backend: str | None) -> None:
    if backend is not None and not {each.split(":")[-1] for each in backend.lower().split(",")} <= {*Backend}:
        raise ValueError(f"unknown backend {backend!r}: CPU tensors use 'gloo', and GPU tensors 'nccl'")


def _seconds(timeout: timedelta | float) -> float:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else float(timeout)
    if not seconds > 0:
        raise ValueError(f"timeout must be positive, not {timeout!r}")
    return seconds


def set_timeout(timeout: timedelta | float) -> None:
    """Set the seconds that this rank may wait for another before it ends the job."""
    watchdog.chosen_timeout = _seconds(timeout)


def _chosen(init_method: str | None, size: int, rank: int) -> ranks.Identity:
    """The identity that the arguments and the variables give together."""
    known, address = ranks.identity(), urlsplit(init_method or "env://")
    if address.scheme != "env" and not (address.scheme == "tcp" and address.hostname and address.port):
        raise ValueError(f"init_method must be 'env://' or 'tcp://HOST:PORT', not {init_method!r}")
    if known.is_launched or membership.is_expected:
        if rank not in (-1, known.rank) or size not in (-1, known.size):
            raise ValueError(f"this process is rank {known.rank} of {known.size}, not rank {rank} of {size}")
        return known
    given = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": address.hostname, "MASTER_PORT": address.port}
    variables = {name: str(value) for name, value in given.items() if value not in (-1, None)}
    if not variables:
        return known
    if size > 1 and rank == -1 and known.size == 1:
        raise ValueError("init_process_group needs this process's rank, as rank= or in the variable RANK")
    defaults = {"RANK": str(known.rank), "WORLD_SIZE": str(known.size)}
    return ranks.from_variables({**os.environ, **defaults, **variables})


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: timedelta | float | None = None,
    world_size: int = -1,
    rank: int = -1,
    *,
    device_id: Any = None,
) -> None:
    """Join the job, and wait until all ranks have. The tensor's device, not `backend`, picks Gloo or NCCL."""
    _check_backend(backend)
    if timeout is not None:
        set_timeout(timeout)
    me = _chosen(init_method, world_size, rank)
    if me != ranks.identity():
        if me.size > 1 and devices.has_started():
            raise RuntimeError("call init_process_group before anything is computed, or use a launcher")
        devices.device.current_gpu = ranks.settle(me).local_rank
    if me.size > 1:
        devices.backend()
    if device_id is not None:
        devices.device(device_id).jax  # noqa: B018 - another rank's card is an error
    _state.is_open, _state.backend = True, backend and backend.lower()


def destroy_process_group(group: ProcessGroup | None = None) -> None:
    """Say that this rank has done with the job. Its connections last until it exits."""
    if group is None or group is world():
        _state.is_open = False


def new_group(
    ranks: Iterable[int] | None = None,
    timeout: timedelta | float | None = None,
    backend: str | None = None,
    *,
    use_local_synchronization: bool = False,
) -> ProcessGroup:
    """A group of some of the job's ranks. Making one communicates nothing, so only its members need to.

    Where several groups have the same members, each member must make them in the same order.
    """
    _check_backend(backend)
    members = list(world().ranks if ranks is None else ranks)
    chosen = tuple(sorted(world().index(member, "each of ranks") for member in members))
    if not chosen or len(set(chosen)) < len(chosen):
        raise ValueError(f"a group needs at least one rank, and each only once, not {members}")
    seconds = None if timeout is None else _seconds(timeout)
    _groups_made[chosen] += 1
    return ProcessGroup(chosen, seconds, _groups_made[chosen])


def get_backend(group: ProcessGroup | None = None) -> str:
    """What `init_process_group` was given, or else what this rank's fastest device uses."""
    return _state.backend or (Backend.NCCL if is_nccl_available() else Backend.GLOO)


def get_rank(group: ProcessGroup | None = None) -> int:
    """This process's number in the job or in `group`, or -1 outside it."""
    own = env.get_rank()
    return own if group is None or group == world() else group.rank()


def get_world_size(group: ProcessGroup | None = None) -> int:
    """How many ranks the job or `group` has, or -1 outside it."""
    size = env.get_world_size()
    return size if group is None else group.size() if comm.member_of(group) else -1


def get_local_rank() -> int:
    return env.get_local_rank()


def get_process_group_ranks(group: ProcessGroup | None) -> list[int]:
    return list((group or world()).ranks)


def get_group_rank(group: ProcessGroup | None, global_rank: int) -> int:
    return (group or world()).index(global_rank, "global_rank")


def get_global_rank(group: ProcessGroup | None, group_rank: int) -> int:
    members = (group or world()).ranks
    if group_rank not in range(len(members)):
        raise ValueError(f"a rank within this group must be from 0 to {len(members) - 1}, not {group_rank!r}")
    return members[group_rank]
