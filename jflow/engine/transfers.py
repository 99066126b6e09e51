"""Reading values, and moving them between devices. A transfer joins one program to the next."""

from __future__ import annotations

from typing import Any

import numpy as np

from jflow.engine import launches, schedule
from jflow.engine.devices import CPU, SMALL_TRANSFER, device
from jflow.engine.levels import innermost, stack
from jflow.engine.placements import placement
from jflow.engine.scope import threads
from jflow.engine.values import Value


def is_on_host(value: Value) -> bool:
    """Whether NumPy may work on it at once. What a function is captured for has to be recorded."""
    capture = threads.scope.capture
    return value.host is not None and (capture is None or capture.is_constant(value))


def peek(value: Value) -> Any:
    """The value as a NumPy array, which must not be written to."""
    if is_on_host(value):
        return value.host
    schedule.leave_capture("reads a tensor's value")
    value.check()
    if value.host is not None:
        return value.host
    if value.graph is not None:
        schedule.compute([value])
    value.check()
    if value.spec.device.is_global:
        return placement.network.read(value)
    if value.spec.device is not CPU:
        value.array.copy_to_host_async()
    launches.wait_for(value)
    value.check()
    value.was_peeked = True
    return np.asarray(value.array)


def fetch(value: Value) -> Any:
    """Like `peek`, and a CPU value can take part in host work from now on."""
    array = peek(value)
    if value.spec.device is CPU:
        value.host = array
    return array


def move(value: Value, target: device) -> Value:
    """A new value with the same elements, on `target`. One that was not global is broadcast there."""
    if stack.levels and (level := innermost([value])):
        return level.move(value, target)
    if value.level is not None:
        value.check()
    if target.is_global or value.spec.device.is_global:
        return placement.network.move(value, target)
    capture = threads.scope.capture
    if capture is not None and not capture.is_constant(value):
        return capture.move(value, target)
    value.check()
    if target is CPU:
        return Value.from_host(peek(value.snapshot()))
    if value.spec.device is CPU or value.host is not None:
        return upload(peek(value.snapshot()), target)
    schedule.compute([value])
    launches.wait_for(value, only_checks=True)
    value.check()
    value.was_peeked = True  # virtual devices may share a buffer
    return _put(value.array, target)


def upload(array: Any, target: device) -> Value:
    """A value on `target` from a NumPy array that nothing will change."""
    if target is CPU:
        return Value.from_host(array)
    if target.is_global:
        return placement.network.move(Value.from_host(array), target)
    if target.jax and (array.nbytes < SMALL_TRANSFER or threads.scope.capture is not None):
        return Value.from_host(array.copy(), target)  # a slice would keep its whole base alive
    return _put(array, target)


def _put(array: Any, target: device) -> Value:
    target.require_room(array.nbytes)
    return Value.from_jax(target.put(array), target)
