"""A storage is what tensors share. It points at an immutable value, and mutation rebinds it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from jflow.core.layout import Layout
from jflow.engine import sharing, transfers
from jflow.engine.binding import OpCall, Static, binder
from jflow.engine.devices import CPU, SMALL_TRANSFER
from jflow.engine.errors import LostTensorError
from jflow.engine.layouts import succeeding
from jflow.engine.levels import clock
from jflow.engine.recording import record, replace
from jflow.engine.scope import lock, threads
from jflow.engine.values import Numbers, Spec, Value
from jflow.ops import views


class Storage:
    """While NumPy shares its elements, or writes to a few, they are in `memory` and not in `value`.

    While another library shares them on a GPU, `buffer` gives them, until a write, which JAX cannot do there.
    """

    _is_shared: Callable[[], object] | None = None
    buffer: Callable[[], Any] | None = None
    leaf: Callable[[], Any] | None = None  # a weak reference to a tensor on it that asked for gradients

    def __init__(self, value: Value | None, spec: Spec, memory: Any = None) -> None:
        self.value: Any = value
        self.spec = spec
        self.memory = memory
        self.epoch = clock.epoch

    @staticmethod
    def sharing(array: np.ndarray) -> Storage:
        """A storage on a contiguous array that its owner may go on using."""
        storage = Storage(None, Spec(array.shape, array.dtype, CPU), array)
        storage._is_shared = lambda: True
        return storage

    @staticmethod
    def on_buffer(array: Any, again: Callable[[], Any] | None) -> Storage:
        """A storage on a JAX array whose elements its owner may change. `again` gives it up to date."""
        storage = Storage(None, Spec(array.shape, array.dtype, sharing.placement_of(*array.devices())))
        storage.buffer, storage._is_shared = again or (lambda: array), lambda: True
        return storage

    def is_shared(self) -> bool:
        return self._is_shared is not None and self._is_shared() is not None

    def is_trained(self) -> bool:
        """Whether it holds a leaf that needs a gradient, such as a parameter."""
        tensor = self.leaf and self.leaf()
        return tensor is not None and tensor._storage is self and tensor.requires_grad

    def read(self, layout: Layout | None, *, on_host: bool = True) -> Value:
        """The elements in `layout`, or all. Without `on_host`, a view is recorded wherever its data is."""
        with lock:
            capture = threads.scope.capture
            if capture is not None and self in capture.windows:
                return capture.read_window(self, layout)
            if self.memory is not None:
                if layout is not None or self.is_shared():
                    return Value.from_host(_strided(self.memory, layout), borrowed=True)
                self._settle()
            value = self.value or self._copy_buffer()
            if layout is None:
                return value
            if on_host and self.spec.device is CPU and transfers.is_on_host(value):
                return Value.from_host(self._host_view(value, layout))
            call, starts = view_call(self.spec, layout)
            return record(call, [value], starts)[0]

    def _copy_buffer(self) -> Value:
        assert self.buffer is not None
        return Value.from_jax(sharing.copy_of(self.buffer(), self.spec.device), self.spec.device)

    def fetch(self, layout: Layout | None) -> Any:
        """The elements in `layout` as a NumPy array, not to be written to. It compiles only if it must."""
        value = self.value
        if value is not None and layout is not None and self._is_cheap_to_fetch():
            transfers.fetch(value)
            return self._host_view(value, layout)
        return transfers.fetch(self.read(layout))

    def _is_cheap_to_fetch(self) -> bool:
        return self.spec.device is CPU or self.spec.nbytes <= 16 * SMALL_TRANSFER

    @staticmethod
    def _host_view(value: Value, layout: Layout) -> Any:
        host = transfers.peek(value)
        if not host.flags.c_contiguous:
            host = value.host = host.copy()
        return _strided(host, layout)

    def write(self, layout: Layout | None, value: Value) -> None:
        """Put `value`, which nothing else has written, in place of the elements in `layout`, or of all."""
        with lock:
            if value.level is not None:
                value.level.admit_write(self.epoch)
            if self.buffer is not None:
                self.leave_window()
                self.value, self.buffer, self._is_shared = self._copy_buffer(), None, None
            if layout is not None or self.memory is not None:
                self.leave_window()
                in_numpy = layout is not None and transfers.is_on_host(value) and self.is_on_host()
                if in_numpy or self.is_shared():
                    source = transfers.peek(value)
                    self.writable(layout)[...] = source
                    return
                self._settle()
                if layout is not None:
                    call, starts = write_call(self.spec, layout)
                    (value,) = record(call, [self.value, value], starts)
            if value.level is None and self.value.level and not self.value.level.confines(self.value):
                with suppress(LostTensorError):
                    self.value.check()  # which makes it an ordinary value, for a fault to fall back to
            if value.level is not None:
                value = value.level.store(self, value)
            elif self.value.level is None:
                if self.spec.device.is_global and value.level is None:
                    value = succeeding(self.value, value)
                replace(self.value, value)
            self.value = value

    def is_on_host(self) -> bool:
        return self.memory is not None or (self.spec.device is CPU and transfers.is_on_host(self.value))

    def leave_window(self) -> None:
        """A capture that takes only what is read from this storage as its input cannot follow other uses."""
        capture = threads.scope.capture
        if capture is not None and self in capture.windows:
            capture.needs_whole_storages = not self.is_shared()
            capture.abandon("writes to, or hands out, memory that NumPy shares")

    def writable(self, layout: Layout | None) -> Any:
        """The elements in `layout`, as a NumPy array through which they can be changed."""
        with lock:
            self.leave_window()
            if self.memory is None:
                self.memory = sharing.surrender_memory(self)
                self.value = None
            if not self.memory.flags.writeable:
                raise RuntimeError(
                    "this tensor shares a read-only NumPy array; clone() it before writing to it"
                )
            return _strided(self.memory, layout)

    def share(self, layout: Layout | None) -> Any:
        """The elements in `layout`, as a NumPy array that shares them for as long as it lives."""
        with lock:
            self.leave_window()
            loan = self._is_shared() if self._is_shared else None
            if loan is True:
                return _strided(self.memory, layout)
            if loan is None:
                loan = _Loan(self.writable(None))
                self._is_shared = weakref.ref(loan)
            return _strided(np.asarray(loan).view(self.spec.dtype), layout)

    def share_buffer(self) -> Any:
        """The elements on a GPU, as a JAX array whose buffer another library may write to."""
        with lock:
            self.leave_window()
            if self.buffer is None:
                array = sharing.surrender_buffer(self)
                self.value, self.buffer, self._is_shared = None, lambda: array, lambda: True
            return self.buffer()

    def _settle(self) -> None:
        if self.memory is not None:
            self.value = Value.from_host(self.memory)
            self.memory = self._is_shared = None


class ReadOnlyStorage(Storage):
    """For a tensor on which a user's write would not do what it does in PyTorch. Kernels may update it."""

    def __init__(self, value: Value, refusal: str) -> None:
        super().__init__(value, value.spec)
        self.refusal = refusal

    def write(self, layout: Layout | None, value: Value) -> None:
        self.writable(layout)

    def writable(self, layout: Layout | None) -> Any:
        raise RuntimeError(self.refusal)

    def share(self, layout: Layout | None) -> Any:
        return np.array(self.fetch(layout))

    def share_buffer(self) -> Any:
        return sharing.copy_of(sharing.lend(self.value), self.spec.device)


class _Loan:
    """The base of every array given to the user, so that it dies with the last of them."""

    def __init__(self, memory: np.ndarray) -> None:
        self.memory = memory
        self.__array_interface__ = memory.view(f"V{memory.itemsize}").__array_interface__


def _strided(array: Any, layout: Layout | None) -> Any:
    if layout is None:
        return array.view()
    if 0 in layout.shape:
        return np.empty(layout.shape, array.dtype)
    width = array.itemsize
    raw = array.reshape(-1).view(np.uint8)  # bfloat16 has no buffer format
    return np.ndarray(
        layout.shape, array.dtype, raw, layout.offset * width, [s * width for s in layout.strides]
    )


def view_call(base: Spec, layout: Layout) -> tuple[OpCall, Numbers | None]:
    return _bind(views.view, (base,), layout)


def write_call(base: Spec, layout: Layout) -> tuple[OpCall, Numbers | None]:
    return _bind(views.write_view, (base, Spec(layout.shape, base.dtype, base.device)), layout)


def _bind(op: Any, specs: tuple[Spec, ...], layout: Layout) -> tuple[OpCall, Numbers | None]:
    window, starts = layout.window(specs[0].shape)
    template = (*specs, (int,) * len(starts), Static(window, tuple))
    return binder.bind(op, template, specs[0].device), Numbers(starts) if starts else None
