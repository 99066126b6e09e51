"""Sharing a tensor's memory with JAX, and through DLPack with any other library."""

from __future__ import annotations

import ctypes
from typing import Any

import jax
import numpy as np

from jflow.core import dtypes
from jflow.core.copying import clone
from jflow.core.derive import attach, method
from jflow.core.factories import Device, from_numpy
from jflow.core.storage import Storage
from jflow.core.tensor import Tensor, on_storage, wrap
from jflow.engine import devices, sharing

__all__ = ["from_dlpack", "from_jax"]

_CPU, _CUDA, _PINNED = 1, 2, 3  # DLPack's kinds of device
_UNSIGNED, _BFLOAT = 1, 4  # and of number
_VERSION = (1, 0)


def from_jax(array: Any) -> Tensor:
    """A tensor on the buffer of a JAX array. Changing the tensor in place leaves the array as it is."""
    if isinstance(array, jax.core.Tracer):
        raise TypeError("from_jax cannot take a tracer; inside a JAX transform, use jflow.functional")
    if not isinstance(array, jax.Array):
        raise TypeError(f"from_jax takes a jax.Array, not {type(array).__name__}; use jflow.tensor")
    if array.is_deleted():
        raise RuntimeError("from_jax got an array that was donated or deleted")
    dtypes.of(array.dtype)
    if not array.is_fully_replicated:
        raise RuntimeError(
            "a tensor lives on one device; gather the array with jax.device_put(array, device)"
        )
    return wrap(sharing.adopt(array if len(array.devices()) == 1 else array.addressable_data(0)))


def _jax(self: Tensor) -> Any:
    """The elements as a JAX array on the same buffer, or a sharded copy of a global tensor's.

    Later changes to the tensor leave it as it is.
    """
    return sharing.sharded_copy(self._read()) if self.is_global else sharing.lend(self._read())


attach("jax", _jax)


class _Header(ctypes.Structure):
    """The start of a `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("kind", ctypes.c_uint8),
    )


_VERSIONED_PREFIX = 32  # the bytes before the `DLTensor`: a version, a context, a deleter and flags
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Capsule:
    """A bare capsule, with the protocol that NumPy and JAX ask for."""

    def __init__(self, capsule: Any) -> None:
        name = _name_of(capsule)
        if name not in (b"dltensor", b"dltensor_versioned"):
            raise RuntimeError("this capsule holds no DLPack tensor; each can be taken only once")
        self.capsule, self.is_versioned = capsule, name != b"dltensor"
        self.header = _Header.from_address(_address_of(capsule, name) + _VERSIONED_PREFIX * self.is_versioned)

    def __dlpack__(self, **_: Any) -> Any:
        return self.capsule

    def __dlpack_device__(self) -> tuple[int, ...]:
        return tuple(self.header.device)


@method
def __dlpack_device__(self: Tensor) -> tuple[int, int]:
    if self.is_global:
        raise BufferError("a global tensor has no one buffer to share; take its to_local(copy=True)")
    if self.is_cpu or self.device.jax.platform == "cpu":
        return _CPU, 0
    return _CUDA, self.device.jax.local_hardware_id


@method
def __dlpack__(
    self: Tensor,
    *,
    stream: Any = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    own = __dlpack_device__(self)
    if dl_device is not None and tuple(dl_device) != own:
        if dl_device[0] != _CPU or copy is False:
            raise BufferError(f"a tensor on {self.device} cannot be shared with DLPack device {dl_device}")
        self, copy = self.detach().cpu(), False
    if self.is_cuda and self._layout is not None:
        if copy is False:
            raise BufferError("a view of a GPU tensor cannot be shared through DLPack; allow a copy")
        copy = True
    source = clone(self.detach()) if copy else self
    if source.is_cuda:
        buffer = source._storage.share_buffer()
        # Its work is finished, so no stream has anything to wait for.
        return buffer.block_until_ready().__dlpack__()
    memory = source._storage.share(source._layout)
    if source.dtype is not dtypes.bfloat16:
        return memory.__dlpack__(stream=stream, max_version=max_version)
    capsule = _Capsule(memory.view(np.uint16).__dlpack__(stream=stream, max_version=max_version))
    capsule.header.kind = _BFLOAT  # NumPy has no such type
    return capsule.capsule


def to_dlpack(tensor: Tensor) -> Any:
    """A DLPack capsule on the tensor's memory, for one `from_dlpack` to take."""
    return __dlpack__(tensor)


def from_dlpack(ext_tensor: Any, *, device: Device = None, copy: bool | None = None) -> Tensor:
    """A tensor that shares the memory of another library's tensor, or of a DLPack capsule."""
    shared = _imported(ext_tensor)
    target = shared.device if device is None else devices.device(device)
    if copy is False and target is not shared.device:
        raise ValueError(f"moving from {shared.device} to {target} takes a copy, but copy=False")
    return shared.to(target, copy=bool(copy))


def _imported(source: Any) -> Tensor:
    if isinstance(source, Tensor):
        return source.detach()
    if isinstance(source, jax.Array):
        return from_jax(source)
    if type(source).__name__ == "PyCapsule":
        capsule = _Capsule(source)
        return _from_host(capsule) if capsule.header.device[0] in (_CPU, _PINNED) else _from_gpu(capsule)
    if not hasattr(source, "__dlpack__"):
        raise TypeError(
            f"from_dlpack takes a capsule or an object with __dlpack__, not {type(source).__name__}"
        )
    if source.__dlpack_device__()[0] in (_CPU, _PINNED):
        return _from_host(_Capsule(source.__dlpack__(max_version=_VERSION)))
    return _from_gpu(source)


def _from_host(capsule: _Capsule) -> Tensor:
    is_bfloat = capsule.header.kind == _BFLOAT
    if is_bfloat:
        capsule.header.kind = _UNSIGNED
    array = np.from_dlpack(capsule)
    if not capsule.is_versioned:  # it has no flags, which NumPy takes to mean read-only
        array = sharing.writable(array)
    return from_numpy(array.view(dtypes.bfloat16.numpy) if is_bfloat else array)


def _from_gpu(source: Any) -> Tensor:
    def view() -> Any:
        with jax.enable_x64(True), jax.ensure_compile_time_eval():
            return jax.dlpack.from_dlpack(source)

    devices.backend()
    first = view()
    dtypes.of(first.dtype)
    # Each export puts our stream behind the work that the owner has queued since the last.
    return on_storage(Storage.on_buffer(first, None if isinstance(source, _Capsule) else view), None)
