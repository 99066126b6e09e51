"""Captured work in large pieces, and handing them to the engine."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from jflow.engine import cache, launches, schedule, transfers
from jflow.engine.binding import binder
from jflow.engine.calls import Call
from jflow.engine.devices import device
from jflow.engine.execution import Job
from jflow.engine.graph import Graph
from jflow.engine.placements import placement
from jflow.engine.program import Program, Region, Wiring
from jflow.engine.recording import serials
from jflow.engine.scope import Scope, threads
from jflow.engine.values import Spec, Value


class Exchange(Call):
    """Work that is never part of a program, such as a transfer. It is done where it is called."""

    has_effects = False  # beyond its outputs, so that it is done even if nothing wants them

    def perform(self, values: list[Value]) -> list[Value]:
        """Launch it. The results are not pending, and nothing else holds them."""
        raise NotImplementedError

    def __call__(self, values: list[Value]) -> list[Value]:
        """`perform`, in a way that a compiled function can replay."""
        capture = threads.scope.capture
        if capture is None:
            return self.perform(values)
        outputs = capture.record(self, values, None)
        for output, sbps in zip(outputs, self.sbps or ()):
            output.sbp = sbps
        return outputs


class _Move(Exchange):
    def perform(self, values: list[Value]) -> list[Value]:
        return [transfers.move(values[0], self.device)]


class Stage(NamedTuple):
    call: Region | Exchange
    operands: Sequence[Any]  # as in a node, or their slots in a `Replay`
    is_cut: bool  # pending work would have run here

    def outputs(self) -> Sequence[Any]:
        return self.operands[len(self.operands) - len(self.call.outputs) :]


@lru_cache(maxsize=1024)
def move_call(spec: Spec, target: device) -> Exchange:
    call = _Move("copy", target, [spec], (), binder.settings)
    call.outputs = (Spec(spec.shape, spec.dtype, target),)
    return call


_regions: WeakValueDictionary[Any, Region] = WeakValueDictionary()


def region_of(wiring: Wiring, program: Program, outputs: tuple[int, ...]) -> Region:
    """Regions are interned, so equal work shares its executables whichever function it came from."""
    return _regions.get((wiring, outputs)) or _regions.setdefault((wiring, outputs), Region(program, outputs))


def entry_of(region: Region) -> cache.Entry:
    """The cache's entry for `region` alone, which the region keeps from being evicted."""
    if region.entry is None:
        region.entry = cache.look_up(((region,), tuple(range(len(region.slots)))))
    return region.entry


def issue(stages: list[Stage], scope: Scope, *, at_once: bool) -> None:
    """Launch each stage, or without `at_once` leave what follows the last cut pending.

    The caller holds the lock, defers Ctrl-C, and keeps no reference to the values but through tensors.
    """
    failures = []
    stages.reverse()
    while stages:
        call, operands, is_cut = stages.pop()
        try:
            if isinstance(call, Exchange):
                _exchange(call, operands)
            elif call.device.spans_processes:
                _launch_together(call, operands)  # type: ignore[arg-type]
            elif at_once or is_cut:
                _launch(call, operands, scope)  # type: ignore[arg-type]
            else:
                _add_node(call, operands, scope)  # type: ignore[arg-type]
        except Exception as error:  # the later stages must still get their values, or lose them
            failures.append(error)
    if failures:
        raise failures[0]
    launches.throttle()


def _launch(region: Region, operands: list[Any], scope: Scope) -> None:
    try:
        if scope.graphs:
            schedule.compute(operands[: len(region.inputs)])
    finally:
        Job(region.entry or entry_of(region), operands, scope).run()


def _launch_together(region: Region, operands: list[Any]) -> None:
    """Ranks may want different results, so they run the region's own program, which has a slot for all."""
    region.entry = region.entry or cache.Entry(region.program)
    slots = dict(zip(region.slots, operands))
    operands.clear()
    placement.network.launch(region.entry, slots, True)


def _add_node(region: Region, operands: list[Any], scope: Scope) -> None:
    graph = Graph(scope, region.device)
    for source in _graphs(operands[: len(region.inputs)]):
        graph = graph.merge(source)
    for value in operands[-len(region.outputs) :]:
        value.graph = graph
    graph.add((next(serials), region, operands), scope)
    scope.node_count += region.size


def _graphs(values: Iterable[Value]) -> set[Graph]:
    return {value.graph for value in values if value.graph is not None}


def _exchange(call: Exchange, operands: Sequence[Value]) -> None:
    inputs, results = [*operands[: len(call.inputs)]], operands[len(call.inputs) :]
    try:
        for result, made in zip(results, call.perform(inputs), strict=True):
            vars(result).update(vars(made))
    except BaseException as error:
        for result in results:
            result.lose(f"{type(error).__name__}: {error}")
        raise
