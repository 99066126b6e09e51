"""jflow's device names and the JAX devices behind them."""

from __future__ import annotations

import os
import re
import sys
import threading
from contextlib import nullcontext
from functools import cache, cached_property
from typing import Any, ClassVar

import jax
import psutil

from jflow.engine import membership, ranks
from jflow.engine.errors import OutOfMemoryError

# Bytes. Less than this travels with the launch that first needs it, which is cheaper than a call of its own.
SMALL_TRANSFER = 2**16
_WORTH_CHECKING = 2**26  # bytes; asking how much memory is free takes time too

# JAX would take 75% of each GPU at once, and never more.
_GROW_ON_DEMAND = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_CLIENT_MEM_FRACTION": "0.95"}
_MEMORY_VARIABLES = (*_GROW_ON_DEMAND, "XLA_PYTHON_CLIENT_ALLOCATOR", "XLA_PYTHON_CLIENT_MEM_FRACTION")

_VIRTUAL = int(os.environ.get("JFLOW_VIRTUAL_DEVICES") or 0)
# The one global setting that jflow changes, and only when asked to. JAX reads it when it starts.
if _VIRTUAL and jax.config.values["jax_num_cpu_devices"] <= _VIRTUAL:
    jax.config.update("jax_num_cpu_devices", _VIRTUAL + 1)


_starting = threading.RLock()


def backend() -> dict[str, list[Any]]:
    """Start JAX, and list its devices under jflow's names. In a job, the other ranks' cards are None."""
    with _starting:
        return _start()


@cache
def _start() -> dict[str, list[Any]]:
    in_job = membership.is_member()
    ours = {} if any(name in os.environ for name in _MEMORY_VARIABLES) else _GROW_ON_DEMAND
    os.environ.update(ours)
    try:
        # The last CPU device is for messages.
        with membership.joining(cpu_devices=3 if _VIRTUAL else 2) if in_job else nullcontext():
            default = jax.local_devices()
    finally:
        for name in ours:
            del os.environ[name]
    has_cpu = "cpu" in (jax.config.values["jax_platforms"] or "cpu")
    hosts = jax.local_devices(backend="cpu") if has_cpu else []
    gpus = [found for found in default if found.platform == "gpu"]
    gpus = hosts[1 : _VIRTUAL + 1] if _VIRTUAL else gpus
    if (me := ranks.identity()).size > 1 and gpus:
        own = gpus[0 if in_job else me.local_rank % len(gpus)]  # a rank's child uses the rank's card
        count = max(me.local_rank + 1, me.size // (me.nodes or me.size))
        gpus = [own if index == me.local_rank else None for index in range(count)]
    return {"cpu": hosts[:1], "cuda": gpus}


def has_started() -> bool:
    return _start.cache_info().currsize > 0


def expect_job() -> None:
    """Join the job now, since the other ranks cannot start without this one, even if it has no work."""
    if not membership.is_expected and membership.is_member():
        if ranks.identity().is_launched:
            backend()
        else:  # the variables alone do not prove that there are other ranks
            membership.join_in_background(backend)


@cache
def device_of_rank(type: str, rank: int) -> Any:
    """The JAX device that "cpu" or "cuda" means to a rank. "post" is the CPU device that carries messages."""
    own = device("cpu" if type == "post" else type).jax
    if ranks.identity().size == 1:
        return own
    if not membership.is_member():
        raise RuntimeError("only a rank's own process can communicate, and this is a child of one")
    theirs = [each for each in jax.devices(own.platform) if each.process_index == rank]
    return theirs[-1 if type == "post" else int(type == "cuda" and bool(_VIRTUAL))]


class device:
    """Where a tensor lives: `device("cpu")`, `device("cuda")`, `device("cuda:1")` or `device("cuda", 1)`."""

    type: str
    index: int
    is_global = spans_processes = False  # see `placements.placement`
    current_gpu: ClassVar[int] = ranks.identity().local_rank
    _interned: ClassVar[dict[tuple[Any, int], device]] = {}

    def __new__(cls, type: str | int | device, index: int | None = None) -> device:
        if isinstance(type, device):
            return type
        if index is None and (known := cls._interned.get((type, 0 if type == "cpu" else cls.current_gpu))):
            return known
        name = f"cuda:{type}" if isinstance(type, int) else type if index is None else f"{type}:{index}"
        parsed = re.fullmatch(r"(cpu|cuda)(?::(\d+))?", name)
        if parsed is None:
            raise RuntimeError(f"unknown device {name!r}: expected 'cpu', 'cuda' or 'cuda:N'")
        self = super().__new__(cls)
        self.type = parsed[1]
        self.index = 0 if self.type == "cpu" else int(parsed[2] or cls.current_gpu)
        return cls._interned.setdefault((self.type, self.index), self)

    def __reduce__(self) -> tuple[Any, ...]:
        return device, (self.type, self.index)

    def __str__(self) -> str:
        return f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"device(type={self.type!r}, index={self.index})"

    @cached_property
    def jax(self) -> Any:
        """The JAX device. The first use starts the backend."""
        found = backend()[self.type]
        if not found and self.type == "cpu":
            raise RuntimeError("compiling for the CPU needs JAX's CPU backend; add cpu to JAX_PLATFORMS")
        if not found:
            raise RuntimeError(
                f"{self} is not available: JAX sees no GPU. Install jflow's 'cuda' extra, use 'cpu', "
                "or set JFLOW_VIRTUAL_DEVICES=N to have the CPU stand in for N GPUs"
            )
        if None in found and found[min(self.index, len(found) - 1)] is None:
            own = ranks.identity().local_rank
            raise RuntimeError(f"{self} is not available: this rank's card is cuda:{own}, which 'cuda' means")
        if self.index >= len(found):
            raise RuntimeError(f"{self} is not available: the last GPU is cuda:{len(found) - 1}")
        return found[self.index]

    @cached_property
    def sharding(self) -> Any:
        return self.put(False).sharding

    def put(self, array: Any) -> Any:
        """A JAX array here, with the same dtype, even inside somebody's trace."""
        with jax.enable_x64(True), jax.ensure_compile_time_eval():
            return jax.device_put(array, self.jax, may_alias=False)

    def memory(self) -> tuple[int, int]:
        """The bytes that are free, and all that there are."""
        stats = self.jax.memory_stats()
        if stats and stats.get("bytes_limit"):
            return stats["bytes_limit"] - stats["bytes_in_use"], stats["bytes_limit"]
        if self.jax.platform != "cpu":  # an allocator that keeps no count
            return sys.maxsize, sys.maxsize
        host = psutil.virtual_memory()
        return host.available, host.total

    def has_room(self, needed: int) -> bool:
        return needed <= _WORTH_CHECKING or needed <= self.memory()[0]

    def require_room(self, needed: int) -> None:
        if not self.has_room(needed):
            raise OutOfMemoryError(
                f"out of memory on {self}: {needed / 2**30:.2f} GiB are needed, and "
                f"{self.memory()[0] / 2**30:.2f} GiB are free. Use a smaller batch, or release other tensors"
            )


CPU = device("cpu")
membership.leave_at_exit(backend)
