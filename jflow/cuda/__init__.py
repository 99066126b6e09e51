"""The GPUs."""

from __future__ import annotations

import gc

from jflow.core.factories import Device
from jflow.core.random import manual_seed
from jflow.cuda import amp
from jflow.engine import devices, schedule
from jflow.engine.errors import OutOfMemoryError

__all__ = [
    "OutOfMemoryError", "amp", "current_device", "device_count", "empty_cache", "get_device_name",
    "is_available", "is_bf16_supported", "manual_seed", "manual_seed_all", "max_memory_allocated",
    "memory_allocated", "set_device", "synchronize",
]  # fmt: skip

manual_seed_all = manual_seed


def _gpu(device: Device) -> devices.device:
    found = devices.device("cuda" if device is None else device)
    if found is devices.CPU:
        raise ValueError(f"expected a cuda device, but got {found}")
    return found


def device_count() -> int:
    """How many GPUs there are, virtual ones included."""
    return len(devices.backend()["cuda"])


def is_available() -> bool:
    """Whether there is a GPU."""
    return device_count() > 0


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """Whether the GPU computes in bfloat16. XLA emulates it on cards before Ampere."""
    if not is_available():
        return False
    return including_emulation or float(getattr(_gpu(None).jax, "compute_capability", 0)) >= 8


def current_device() -> int:
    """The index of the GPU that "cuda" means."""
    return devices.device.current_gpu


def set_device(device: Device) -> None:
    """Choose the GPU that "cuda" means."""
    chosen = _gpu(device)
    if chosen.jax:
        devices.device.current_gpu = chosen.index


def get_device_name(device: Device = None) -> str:
    """The GPU's model."""
    return _gpu(device).jax.device_kind


def synchronize(device: Device = None) -> None:
    """Run all pending work, on every device, and wait for it."""
    schedule.synchronize()


def empty_cache() -> None:
    """Collect the tensors that only reference cycles hold. XLA's allocator keeps its pool."""
    gc.collect()


def _memory(device: Device, name: str) -> int:
    return (_gpu(device).jax.memory_stats() or {}).get(name, 0)


def memory_allocated(device: Device = None) -> int:
    """Bytes in use on the GPU. A virtual device keeps no count, and gives 0."""
    return _memory(device, "bytes_in_use")


def max_memory_allocated(device: Device = None) -> int:
    """The most bytes that were ever in use on the GPU."""
    return _memory(device, "peak_bytes_in_use")
