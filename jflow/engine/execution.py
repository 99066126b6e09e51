"""Running a graph: look up its program, launch it, and give each value that is still wanted its array."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable, Iterator
from itertools import pairwise
from operator import attrgetter
from typing import Any

import jax
import numpy as np

from jflow.engine import cache, launches
from jflow.engine.devices import CPU, SMALL_TRANSFER
from jflow.engine.errors import LostTensorError, OutOfMemoryError
from jflow.engine.forms import form_of
from jflow.engine.graph import Graph, Node
from jflow.engine.program import Wiring, wire
from jflow.engine.report import totals
from jflow.engine.scope import Scope
from jflow.engine.values import UNREACHABLE, Value, shared
from jflow.engine.variants import Variant

_NOTHING: frozenset[int] = frozenset()
_sbp = attrgetter("sbp")


def run(graph: Graph) -> None:
    """Launch `graph`. The caller holds the lock, and defers Ctrl-C."""
    if not graph.nodes:
        graph.take()
        return
    graph.nodes.sort()  # merges leave them out of the order of recording
    wiring, operands = wire(graph.nodes, graph.writes)
    entry = cache.look_up(wiring)
    if len(cuts := entry.cuts()) == 2:
        graph.take()
        Job(entry, operands, graph.scope).run()
    else:
        operands.clear()
        _run_in_pieces(*graph.take(), cuts, graph.scope)


def _run_in_pieces(nodes: list[Node], writes: dict[Value, Value], cuts: list[int], scope: Scope) -> None:
    pieces = [nodes[start:stop] for start, stop in pairwise(cuts)][::-1]
    nodes.clear()
    failures = []
    while pieces:
        wiring, operands = _wire_piece(pieces.pop(), writes)
        try:
            Job(cache.look_up(wiring), operands, scope).run()
        except Exception as error:  # the later pieces must still get their values, or lose them
            failures.append(error)
    if failures:
        raise failures[0]


def _wire_piece(nodes: list[Node], writes: dict[Value, Value]) -> tuple[Wiring, list[Any]]:
    outputs = [value for _, call, operands in nodes for value in operands[-len(call.outputs) :]]
    return wire(nodes, {value: writes.pop(value) for value in outputs if value in writes})


class Job:
    """A program and its data. `operands` must be the engine's last references to the graph's values.

    Any further reference is then a tensor's, the tape's or other pending work's. Counting them shows which
    results are wanted, and which inputs may be donated. A count that is too high costs only speed.
    """

    def __init__(self, entry: cache.Entry, operands: list[Any], scope: Scope) -> None:
        self.entry, self.program, self.operands, self.scope = entry, entry.program, operands, scope
        self.references = list(map(sys.getrefcount, operands))
        if shared:
            for slot in self.program.inputs:
                self.references[slot] += operands[slot].lent is not None
        self.stream = launches.stream_of(self.program.device)
        self.doubts = self.stream.doubts(map(operands.__getitem__, self.program.inputs), scope)
        if any(launch.number not in self.doubts[-1].doubts for launch in self.doubts):
            self.stream.retire(self.doubts[-2].number)  # a program takes only one fault
            self.doubts = [launch for launch in self.doubts if launch in self.stream.launches]
        self.numbers = self.program.pack(operands)
        self.sbps = tuple(map(_sbp, operands)) if self.program.device.is_global else ()
        self.arrays = {slot: operands[slot].array for slot in self.program.inputs}
        self.from_host = [slot for slot, array in self.arrays.items() if array is None]
        self.missing: dict[int, str] = {}
        for slot in self.from_host:
            self.arrays[slot] = operands[slot].host
            if operands[slot].error is not None:
                self.missing[slot] = operands[slot].error

    def _upload(self, slots: Iterable[int]) -> None:
        """Small NumPy data travels with the launch. What is large, or used again, moves to the device."""
        placement = self.program.device
        for slot in slots:
            value = self.operands[slot]
            if placement.is_global:
                self.arrays[slot] = value.array = form_of(value.spec.shape, placement, value.sbp).put(
                    value.host
                )
            elif value.array is None and (value.sent or value.spec.nbytes >= SMALL_TRANSFER):
                self.arrays[slot] = value.array = placement.put(value.host)
                if self.references[slot] <= UNREACHABLE:
                    value.host = None
                elif placement is CPU:
                    value.host = np.asarray(value.array)  # one copy serves both
            value.sent = True

    def _wanted(self, slots: Iterable[int]) -> Iterator[int]:
        return (slot for slot in slots if self.references[slot] > UNREACHABLE)

    def run(self) -> None:
        skipped = self._skip(_NOTHING, next(iter(self.missing.values()))) if self.missing else _NOTHING
        shortage = None
        try:
            while next(self._wanted(reversed(self.program.results)), None) is not None:
                try:
                    self._launch(skipped)
                    break
                except OutOfMemoryError as error:
                    shortage = shortage or str(error)
                    skipped = self._skip(skipped | self._largest(skipped, error), shortage)
        except BaseException as error:
            self._give_up(error, shortage)
        finally:
            self.operands.clear()  # a traceback must not keep them alive
            self.arrays.clear()
        if shortage:
            raise OutOfMemoryError(f"{shortage}. In-place updates that depend on that work were not made")

    def _launch(self, skipped: frozenset[int]) -> None:
        program = self.program
        guarded = program.checks or bool(self.doubts and program.replaced)
        try:
            with jax.enable_x64(True):
                variant = self.entry.variant(tuple(self.references), guarded, skipped, self.sbps)
                from_host = variant.taken.intersection(self.from_host)
                self._check_memory(variant.bytes_needed + variant.size(from_host))
                self._upload(from_host)
                arguments = [*map(self.arrays.__getitem__, variant.inputs), *self.numbers]
                if variant.guarded:
                    arguments.append(self.doubts[-1].fault if self.doubts else self.stream.no_fault)
                *results, fault = self._execute(variant, arguments)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" in str(error) and not any(map(_is_consumed, self.arrays.values())):
                raise OutOfMemoryError(f"out of memory on {program.device}: {error}") from None
            raise
        totals.runs += 1
        if variant.guarded and program.device is not CPU:
            fault.copy_to_host_async()
        self._bind(
            variant.outputs, results, self.stream.add(variant, self.scope, self.operands, fault, self.doubts)
        )
        for slot in variant.outputs if self.sbps else ():
            self.operands[slot].sbp = variant.sbps[slot]
        for slot in variant.large_results:
            self.operands[slot].unseen = True

    def _execute(self, variant: Variant, arguments: list[Any]) -> Any:
        return variant.executable(*arguments)

    def _bind(self, slots: list[int], arrays: list[Any], launch: int) -> None:
        for value, array in zip(map(self.operands.__getitem__, slots), arrays):
            value.array, value.launch, value.graph = array, launch, None

    def _check_memory(self, needed: int) -> None:
        placement = self.program.device
        if not placement.has_room(needed):
            jax.block_until_ready([launch.fault for launch in self.stream.launches])
            if not placement.has_room(needed):
                gc.collect()
                placement.require_room(needed)

    def _largest(self, skipped: frozenset[int], error: OutOfMemoryError) -> set[int]:
        """The outputs of the step to blame for a shortage of memory."""
        program = self.program
        needed = program.needed(self._wanted(program.results), set(), skipped)
        computed = needed.difference(program.inputs, skipped)
        if not computed:
            raise error
        largest = max(computed, key=lambda slot: program.specs[slot].nbytes)
        return next(set(step.outputs) for step in program.steps if largest in step.outputs)

    def _skip(self, failed: frozenset[int], cause: str) -> frozenset[int]:
        """Leave out what depends on `failed`. Storages keep their old values, and other results are lost."""
        skipped, lost = self.program.damage(failed, self.missing)
        for slot in lost.intersection(range(self.program.width)):
            self.operands[slot].lose(cause)
            self.references[slot] = UNREACHABLE
        return skipped

    def _give_up(self, error: BaseException, shortage: str | None) -> None:
        """Nothing can run. A storage keeps its old value if the launch has not consumed it."""
        cause = shortage or f"{type(error).__name__}: {error}"
        for slot in self._wanted(self.program.results):
            value, old = self.operands[slot], self.arrays.get(self.program.history(slot)[-1])
            if old is None or _is_consumed(old):
                value.lose(cause)
            elif self.sbps:
                first = self.operands[self.program.history(slot)[-1]]
                value.array, value.host, value.sbp, value.graph = first.array, first.host, first.sbp, None
            else:
                value.host, value.graph = np.array(old), None
        if isinstance(error, OutOfMemoryError) or not isinstance(error, Exception):
            raise error
        raise LostTensorError(
            "a program failed. Its results are lost, and its in-place updates were undone where the old "
            f"values survived: {cause}"
        ) from error


def _is_consumed(array: Any) -> bool:
    return isinstance(array, jax.Array) and array.is_deleted()
