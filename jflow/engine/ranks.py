"""Which rank of which job this process is, as its launcher's variables say."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 29500
LIFELINE = "JFLOW_LIFELINE"  # host:port, from a launcher of jflow's, which serves the lifeline itself
TOKEN = "JFLOW_TOKEN"
_OWNER = "JFLOW_RANK_OWNER"

Variables = Mapping[str, str]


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
    return _settled or from_variables(os.environ)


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


def for_successor() -> dict[str, str]:
    """The variables for a process that takes over this rank."""
    return {name: value for name, value in os.environ.items() if name != _OWNER}


def is_supervised() -> bool:
    return LIFELINE in os.environ


def token() -> str:
    """The secret that the lifeline's hub asks of everyone in this job."""
    return os.environ.get(TOKEN, "")


def is_loopback(host: str) -> bool:
    return host == "localhost" or host.startswith("127.")


def _number(variables: Variables, name: str, default: int | None = None) -> int:
    text = variables.get(name, "")
    if not text and default is not None:
        return default
    if not text.isdecimal():
        raise ValueError(f"{name} must be a whole number, not {text!r}")
    return int(text)


def from_variables(variables: Variables) -> Identity:
    if variables.get("WORLD_SIZE") and variables.get("RANK"):
        return _from_launcher(variables)
    # A Slurm batch script has SLURM_PROCID and SLURM_NTASKS too, but is no rank.
    if "SLURM_PROCID" in variables and ("SLURM_STEP_NODELIST" in variables or "MASTER_ADDR" in variables):
        return _from_slurm(variables)
    return Identity()


def _from_launcher(variables: Variables) -> Identity:
    """jflow's launcher, torchrun, or variables set by hand."""
    number = partial(_number, variables)
    rank, size = number("RANK"), number("WORLD_SIZE")
    if rank >= size:
        raise ValueError(f"RANK is {rank}, which must be less than WORLD_SIZE, {size}")
    nodes = number("GROUP_WORLD_SIZE", size // (number("LOCAL_WORLD_SIZE", 0) or size + 1)) or None
    host, port = variables.get("MASTER_ADDR") or LOOPBACK, number("MASTER_PORT", DEFAULT_PORT)
    by_torchrun = "TORCHELASTIC_RUN_ID" in variables
    if LIFELINE in variables:
        host, _, served = variables[LIFELINE].rpartition(":")
        port = int(served)
    elif by_torchrun:
        port += 1  # torchrun itself listens on MASTER_PORT
    nodes = nodes or (1 if is_loopback(host) else None)
    local_rank = number("LOCAL_RANK", rank if nodes == 1 else number("SLURM_LOCALID", 0))
    is_launched = by_torchrun or LIFELINE in variables
    return Identity(rank, size, local_rank, nodes, LOOPBACK if nodes == 1 else host, port, is_launched)


def _from_slurm(variables: Variables) -> Identity:
    number = partial(_number, variables)
    size = number("SLURM_STEP_NUM_TASKS", number("SLURM_NTASKS", 1))
    nodes = number("SLURM_STEP_NUM_NODES", number("SLURM_NNODES", 0)) or None
    host = variables.get("MASTER_ADDR") or _first_node(variables.get("SLURM_STEP_NODELIST", ""))
    nodes = nodes or (1 if is_loopback(host) else None)
    port = number("MASTER_PORT", 20000 + (16 * number("SLURM_JOB_ID", 0) + number("SLURM_STEP_ID", 0)) % 9000)
    rank, local_rank = number("SLURM_PROCID"), number("SLURM_LOCALID", 0)
    is_launched = "SLURM_SRUN_COMM_HOST" in variables
    return Identity(rank, size, local_rank, nodes, LOOPBACK if nodes == 1 else host, port, is_launched)


def _first_node(names: str) -> str:
    """`gpu03` of `gpu[03-05,09],cpu1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", names).split(",")[0]
