"""Large CPU buffers, kept for a moment so that the next message or collective can be written to them.

malloc gives such a block back to the kernel, and faulting it in again takes twice as long as sending it.
"""

from __future__ import annotations

import sys
import threading
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jflow.engine.lifeline import in_background
from jflow.engine.values import UNREACHABLE

LARGE = 2**25  # bytes; malloc reuses smaller blocks itself
_KEPT = 4
_LIFETIME = 3.0  # seconds without use, after which all are released


class Kind(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    device: Any


_lock = threading.Lock()
_arrays: list[Any] = []
_expiry: float | None = None


def take(kind: Kind) -> Any:
    """A finished array of this kind, with any elements, for the caller to donate."""
    with _lock:
        for position, references in enumerate(list(map(sys.getrefcount, _arrays))):
            found = _arrays[position]
            if references <= UNREACHABLE and (found.shape, found.dtype, found.device) == kind:
                return _arrays.pop(position)
    with jax.enable_x64(True):
        return jnp.zeros(kind.shape, kind.dtype, device=kind.device).block_until_ready()


def lend(array: Any) -> Any:
    """Another array on the same buffer. When that is gone, `array` is spare."""
    global _expiry
    with jax.enable_x64(True):
        view = jax.device_put(np.asarray(array), array.device)
    with _lock:
        _arrays[:] = [*_arrays, array][-_KEPT:]
        if _expiry is None:
            in_background(_expire)
        _expiry = time.monotonic() + _LIFETIME
    return view


def _expire() -> None:
    global _expiry
    while True:
        time.sleep(_LIFETIME / 4)
        with _lock:
            if _expiry is not None and time.monotonic() > _expiry:
                _arrays.clear()
                _expiry = None
                return
