"""Buffers that something outside the engine holds too."""

from __future__ import annotations

import sys
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jflow.engine import launches, schedule, transfers
from jflow.engine.devices import CPU, backend, device
from jflow.engine.forms import form_of
from jflow.engine.layouts import relayout, sbp_of
from jflow.engine.placements import broadcast
from jflow.engine.scope import lock
from jflow.engine.values import UNREACHABLE, Value, shared


def placement_of(jax_device: Any) -> device:
    gpus = backend()["cuda"]
    if jax_device in gpus:
        return device("cuda", gpus.index(jax_device))
    if jax_device.platform != "cpu":
        raise RuntimeError(f"a tensor cannot live on {jax_device}; move the array with jax.device_put")
    return CPU


def adopt(array: Any) -> Value:
    """A value on the buffer of somebody's JAX array."""
    (jax_device,) = array.devices()
    value = Value.from_jax(array, placement_of(jax_device))
    if _is_row_major(array):
        _share(value)
    else:
        value.array = copy_of(array, value.spec.device)
    return value


def _is_row_major(array: Any) -> bool:
    layout = array.format.layout
    return layout is None or layout.major_to_minor == tuple(range(array.ndim))


def lend(value: Value) -> Any:
    """A JAX array on the buffer of `value`, which its holder may keep, donate or delete."""
    with lock:
        _resolve(value)
        if value.lent is None or value.lent.is_deleted():
            _share(value)
        return value.lent


def sharded_copy(value: Value) -> Any:
    """A global value as a JAX array of its own shape, which keeps the splits that are even."""
    form = form_of(value.spec.shape, value.spec.device, sbp_of(value))
    if not form.placement.held:
        raise RuntimeError(f"this rank holds no part of a tensor on {form.placement}")
    even = [each if each.kind == "split" and each.dim not in form.uneven else broadcast for each in form.sbps]
    copy = relayout(value, tuple(even))
    _resolve(copy)
    return copy.array


def _share(value: Value) -> None:
    """Give the array away, and keep a DLPack view: XLA neither frees nor reuses a buffer that has one."""
    spec = value.spec
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        view = (
            jax.dlpack.from_dlpack(value.array, device=spec.device.jax)
            if spec.size
            else spec.device.put(np.empty(spec.shape, spec.dtype))
        )
    value.lent, value.array = value.array, view
    shared.add(value)


def _resolve(value: Value) -> None:
    """Give `value` its array. It is waited for only if a failed check may have spoilt it."""
    schedule.leave_capture("hands a tensor's data to another library")
    value.check()
    schedule.compute([value])
    launches.wait_for(value, only_checks=True)
    value.check()
    if value.array is None:
        value.array = value.spec.device.put(value.snapshot().host)


def copy_of(array: Any, placement: device) -> Any:
    """A finished copy in row order, which no later write to `array` can reach."""
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        # A plain transfer takes memory at any alignment, where a program would not.
        return placement.put(array if _is_row_major(array) else jnp.copy(array)).block_until_ready()


def surrender_memory(holder: Any) -> np.ndarray:
    """The elements of `holder.value` as an array to write to. It is a copy only if others may see them."""
    is_alone = _is_sole_holder(holder)
    value, host = holder.value, holder.value.host
    if is_alone and transfers.is_on_host(value) and value.array is None and not value.sent:
        flags = host.flags
        references = map(sys.getrefcount, [host])  # the value's, and the name's
        if flags.owndata and flags.c_contiguous and flags.writeable and next(references) <= UNREACHABLE + 2:
            return host
    is_unseen = is_alone and host is None and not value.was_peeked
    host = transfers.peek(value)
    if not (is_unseen and value.launch and value.spec.size and _is_idle(value)):
        return np.array(host, order="C")
    return writable(host)


def surrender_buffer(holder: Any) -> Any:
    """Like `surrender_memory`, for a GPU."""
    is_alone, value = _is_sole_holder(holder), holder.value
    _resolve(value)
    launches.wait_for_all()
    is_seen = value.spec.device.jax.platform == "cpu" and (value.was_peeked or not value.launch)
    if is_alone and value.lent is None and not is_seen:
        return value.array
    return copy_of(value.array, value.spec.device)


def _is_sole_holder(holder: Any) -> bool:
    """Whether nothing else refers to its value: no tape, no other tensor, no JAX code, no pending work."""
    schedule.compute([holder.value])
    (references,) = map(sys.getrefcount, [holder.value])
    return references <= UNREACHABLE + 1 and holder.value.lent is None


def _is_idle(value: Value) -> bool:
    return not launches.stream_of(value.spec.device).launches


def writable(array: np.ndarray) -> np.ndarray:
    """An array on the same elements, through which they can be changed."""
    bits = array.view(f"V{array.itemsize}").__array_interface__  # bfloat16 has no name there
    holder = SimpleNamespace(array=array, __array_interface__=bits | {"data": (bits["data"][0], False)})
    return np.asarray(holder).view(array.dtype)
