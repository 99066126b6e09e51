"""Launches in flight on each device, and the faults that they report when they finish."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any
from weakref import ReferenceType, ref

import jax
import numpy as np

from jflow.engine.devices import device
from jflow.engine.errors import LostTensorError
from jflow.engine.interrupts import uninterrupted
from jflow.engine.scope import Scope, lock, threads
from jflow.engine.values import Value
from jflow.engine.variants import Variant
from jflow.ops.bounds import describe

IN_FLIGHT = 4
_SPIN = 200e-6  # seconds to poll for a result before sleeping, since waking takes as long as a small program

_numbers = count(1)


@dataclass(eq=False)
class Launch:
    number: int
    variant: Variant
    scope: Scope
    slots: Sequence[ReferenceType[Any]]
    fault: Any  # never donated, so it also tells when the launch has finished
    doubts: set[int]  # the launches whose failed check would spoil its results


class Stream:
    def __init__(self, placement: device) -> None:
        self.launches: deque[Launch] = deque()
        self.no_fault = placement.put(np.zeros(3, np.int64))

    def doubts(self, values: Iterable[Value], scope: Scope) -> list[Launch]:
        """The launches in flight whose failed check would spoil `values`, then one whose fault covers all."""
        if not self.launches:
            return []
        makers = {value.launch for value in values}
        numbers = {number for launch in self.launches if launch.number in makers for number in launch.doubts}
        numbers.intersection_update(launch.number for launch in self.launches)
        for launch in reversed(self.launches if numbers else ()):
            if launch.variant.guarded and launch.scope is scope and numbers <= launch.doubts:
                numbers = launch.doubts
                break
        return [launch for launch in self.launches if launch.number in numbers]

    def add(
        self, variant: Variant, scope: Scope, operands: Sequence[Any], fault: Any, doubts: list[Launch]
    ) -> int:
        number = next(_numbers)
        numbers = {launch.number for launch in doubts} | ({number} if variant.guarded else set())
        self.launches.append(Launch(number, variant, scope, list(map(ref, operands)), fault, numbers))
        return number

    def retire(self, until: int) -> None:
        """Wait for the launches up to number `until`. Errors are left for their own scopes to raise."""
        while self.launches and self.launches[0].number <= until:
            launch = self.launches[0]
            try:
                launch.fault.block_until_ready()
                position, index, size = (
                    np.asarray(launch.fault).tolist() if launch.variant.guarded else (0, 0, 0)
                )
            except jax.errors.JaxRuntimeError as error:
                _lose([launch.slots[slot] for slot in launch.variant.outputs], str(error))
                launch.scope.error = LostTensorError(f"a program failed, and its results are lost: {error}")
                position = 0
            if position:
                self._spoil(launch, position - 1, describe(index, size))
            else:
                self.launches.popleft()

    def _spoil(self, culprit: Launch, first: int, failure: Exception) -> None:
        """Lose what was computed from a failed check at step `first`, in `culprit` and in later launches."""
        cause = f"{culprit.variant.program.steps[first].call.name}: {failure}"
        spoilt: set[int] = set()  # ids of weak references, which are the same for a value in each launch
        lost: set[int] = set()
        with uninterrupted():
            for launch in [launch for launch in self.launches if culprit.number in launch.doubts]:
                program, ids = launch.variant.program, list(map(id, launch.slots))
                failed = [slot for slot in program.inputs if ids[slot] in spoilt]
                for step in program.steps[first if launch is culprit else 0 :]:
                    failed += [slot for slot in step.outputs if step.call.checks or slot in program.replaced]
                now_spoilt, now_lost = program.damage(failed, [s for s in program.inputs if ids[s] in lost])
                now_lost.intersection_update(range(program.width))
                spoilt.update(ids[slot] for slot in now_spoilt if slot < program.width)
                lost.update(ids[slot] for slot in now_lost)
                _lose([launch.slots[slot] for slot in now_lost], cause)
                self.launches.remove(launch)
                message = f"{cause}. The in-place updates that followed from that op were not made"
                launch.scope.error = launch.scope.error or type(failure)(message)


def _lose(references: Sequence[ReferenceType[Any]], cause: str) -> None:
    for reference in references:
        if (value := reference()) is not None:
            value.lose(cause)


streams: dict[device, Stream] = {}


@cache
def stream_of(placement: device) -> Stream:
    return streams.setdefault(placement, Stream(placement))


def wait_for(value: Value, *, only_checks: bool = False) -> None:
    """Wait for the launch that makes `value`; with `only_checks`, not unless a fault may have spoilt it."""
    if value.launch:
        stream = stream_of(value.spec.device)
        for launch in stream.launches.copy():
            if launch.number == value.launch and (launch.doubts or not only_checks):
                _finish(stream, launch)
        _raise_reported()


def throttle() -> None:
    """Keep the host from running more than a few launches ahead. The caller holds the lock."""
    for stream in streams.values():
        if len(stream.launches) > IN_FLIGHT:
            stream.retire(stream.launches[-IN_FLIGHT - 1].number)
    _raise_reported()


def wait_for_all() -> None:
    with lock:
        latest = [(stream, stream.launches[-1]) for stream in streams.values() if stream.launches]
    for stream, launch in latest:
        _finish(stream, launch)
    _raise_reported()


def _finish(stream: Stream, launch: Launch) -> None:
    # Wait outside the lock, so that other threads go on recording. An error is for `retire` to deal with.
    with suppress(jax.errors.JaxRuntimeError):
        deadline = time.perf_counter() + _SPIN
        while not launch.fault.is_ready() and time.perf_counter() < deadline:
            pass
        launch.fault.block_until_ready()
    with lock:
        stream.retire(launch.number)


def _raise_reported() -> None:
    scope = threads.scope
    if scope.error is not None:
        error, scope.error = scope.error, None
        raise error
