"""Which rank of which job this process is, as its launcher's variables say."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 29500
LIFELINE = "JFLOW_LIFELINE"  # host:port, from a launcher of jflow's, which serves the lifeline itself
_OWNER = "JFLOW_RANK_OWNER"


class Identity(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    nodes: int | None = 1  # None if the variables do not tell
    host: str = LOOPBACK  # where the ranks find each other
    port: int = DEFAULT_PORT
    is_launched: bool = False  # something is known to have started the other ranks too


_settled: Identity | None = None


def identity() -> Identity:
    return _settled or _from_launcher() or _from_slurm() or Identity()


def settle(chosen: Identity | None = None) -> Identity:
    """From now on the variables are not read again."""
    global _settled
    _settled = chosen or identity()
    return _settled


def owns_rank() -> bool:
    """Whether this process is the rank, and not a child that inherited its variables. The first to ask is."""
    me = identity()
    place, _, process = os.environ.get(_OWNER, "").rpartition(" ")
    if place == (here := f"{me.rank} {me.size} {me.port}"):
        return int(process) == os.getpid()
    os.environ[_OWNER] = f"{here} {os.getpid()}"
    return True


def is_loopback(host: str) -> bool:
    return host == "localhost" or host.startswith("127.")


def _number(name: str, default: int | None = None) -> int:
    text = os.environ.get(name, "")
    if not text and default is not None:
        return default
    if not text.isdecimal():
        raise ValueError(f"the variable {name} must be a whole number, not {text!r}")
    return int(text)


def _from_launcher() -> Identity | None:
    """jflow's launcher, torchrun, or variables set by hand."""
    if not (os.environ.get("WORLD_SIZE") and os.environ.get("RANK")):
        return None
    rank, size = _number("RANK"), _number("WORLD_SIZE")
    if rank >= size:
        raise ValueError(f"RANK is {rank}, which must be less than WORLD_SIZE, {size}")
    nodes = _number("GROUP_WORLD_SIZE", size // _number("LOCAL_WORLD_SIZE", size + 1)) or None
    host, port = os.environ.get("MASTER_ADDR") or LOOPBACK, _number("MASTER_PORT", DEFAULT_PORT)
    by_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
    if LIFELINE in os.environ:
        host, _, served = os.environ[LIFELINE].rpartition(":")
        port = int(served)
    elif by_torchrun:
        port += 1  # torchrun itself listens on MASTER_PORT
    if nodes is None and is_loopback(host):
        nodes = 1
    local_rank = _number("LOCAL_RANK", rank if nodes == 1 else _number("SLURM_LOCALID", 0))
    is_launched = by_torchrun or LIFELINE in os.environ
    return Identity(rank, size, local_rank, nodes, LOOPBACK if nodes == 1 else host, port, is_launched)


def _from_slurm() -> Identity | None:
    """A task of `srun`. A batch script has SLURM_PROCID and SLURM_NTASKS too, but is no rank."""
    names = os.environ.get("SLURM_STEP_NODELIST")
    if "SLURM_PROCID" not in os.environ or not (names or "MASTER_ADDR" in os.environ):
        return None
    size = _number("SLURM_STEP_NUM_TASKS", _number("SLURM_NTASKS", 1))
    nodes = _number("SLURM_STEP_NUM_NODES", _number("SLURM_NNODES", 0)) or None
    host = LOOPBACK if nodes == 1 else os.environ.get("MASTER_ADDR") or _first_node(names or "")
    own_port = 20000 + (_number("SLURM_JOB_ID", 0) * 16 + _number("SLURM_STEP_ID", 0)) % 9000
    nodes = nodes or (1 if is_loopback(host) else None)
    rank, local_rank = _number("SLURM_PROCID"), _number("SLURM_LOCALID", 0)
    return Identity(rank, size, local_rank, nodes, host, _number("MASTER_PORT", own_port))


def _first_node(names: str) -> str:
    """`gpu03` of `gpu[03-05,09],cpu1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", names).split(",")[0]
