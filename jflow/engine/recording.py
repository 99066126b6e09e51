"""Turning a call into a node of pending work."""

from __future__ import annotations

from itertools import count
from typing import Any

from jflow.engine import cache, schedule, transfers
from jflow.engine.calls import Call
from jflow.engine.debug import debug
from jflow.engine.graph import Graph
from jflow.engine.levels import innermost, stack
from jflow.engine.placements import placement
from jflow.engine.program import wire
from jflow.engine.scope import lock, threads
from jflow.engine.values import Numbers, Value

serials = count()
_new = object.__new__


def evaluate(call: Call, values: list[Value], numbers: Numbers | None) -> list[Value]:
    """Run `call` at once if it is small host work, and otherwise record it."""
    capture = threads.scope.capture
    if capture is not None and not capture.is_fixed(values, numbers or ()):
        return record(call, values, numbers)
    if call.joins_many and all(value.graph is None and value.level is None for value in values):
        joined = call.run_on_host([Value.from_host(transfers.peek(value)) for value in values], numbers or ())
        return [transfers.upload(value.host, call.device) for value in joined]
    if call.on_host:
        for value in values:
            if value.host is None:
                break
        else:
            outputs = call.run_on_host(values, numbers or ())
            if debug.watching:
                debug.inspect(call, values, outputs)
            return outputs
    return record(call, values, numbers)


def record(call: Call, values: list[Value], numbers: Numbers | None) -> list[Value]:
    """The outputs of `call`, pending."""
    call.outputs  # noqa: B018 - a bad call raises here, before anything is changed
    if stack.levels and (level := innermost(values)):
        return level.record(call, values, numbers)
    scope = threads.scope
    with lock:
        if scope.capture is not None:
            outputs = scope.capture.record(call, values, numbers)
            if scope.journal is not None:
                scope.journal.append((call, values, numbers, tuple(outputs)))
            return outputs
        if call.device.spans_processes:
            return _launch(call, values, numbers)
        if scope.node_count >= scope.node_limit or scope.input_bytes > schedule.INPUT_LIMIT:
            schedule.relieve(scope)
        graph = None
        for value in values:
            source = value.graph
            if source is None:
                if value.unseen:
                    value.check()
                    if value.graph is not None:  # it was pending in another thread's capture
                        return record(call, values, numbers)
                    value.snapshot().unseen = False
                    scope.input_bytes += value.spec.nbytes
            elif source is not graph:
                if source.merged_into is not None:
                    source = source.root()
                graph = source if graph is None else graph.merge(source)
        if graph is None:
            graph = Graph(scope, call.device)
        outputs = []
        for spec in call.outputs:
            output = _new(Value)  # a third quicker than its constructor, on the hottest path there is
            output.spec, output.graph, output.array = spec, graph, None
            outputs.append(output)
        operands: list[Any] = [*values, numbers, *outputs] if numbers else values + outputs
        graph.add((next(serials), call, operands), scope)
        if call.updated:
            graph.root().writes.update(
                zip(outputs[-len(call.updated) :], map(values.__getitem__, call.updated))
            )
        scope.node_count += 1
    if scope.journal is not None:
        scope.journal.append((call, values, numbers, tuple(outputs)))
    if debug.watching:
        debug.inspect(call, values, outputs)
    return outputs


def _launch(call: Call, values: list[Value], numbers: Numbers | None) -> list[Value]:
    """Other ranks cannot know when this one will read a result, so all of them run each call at once."""
    outputs = launch_call(call, values, numbers)
    if (journal := threads.scope.journal) is not None:
        journal.append((call, values, numbers, tuple(outputs)))
    if debug.watching and call.name != "to_global":  # inspecting a value takes that call
        debug.inspect(call, values, outputs)
    return outputs


def launch_call(call: Call, values: list[Value], numbers: Numbers | None) -> list[Value]:
    outputs = [Value(spec) for spec in call.outputs]
    writes = dict(zip(outputs[len(outputs) - len(call.updated) :], map(values.__getitem__, call.updated)))
    wiring, operands = wire(
        [(0, call, [*values, numbers, *outputs] if numbers else values + outputs)], writes
    )
    placement.network.launch(cache.look_up(wiring), dict(enumerate(operands)), False)
    return outputs


def replace(old: Value, new: Value) -> None:
    """Note that a storage goes from `old` to `new`, which may take its buffer, or fall back to it.

    The caller holds the lock.
    """
    graph = new.graph
    if new.capture is not None and old.error is None:
        new.capture.writes[new] = old
    elif graph is not None and old.error is None and old.capture is None:
        if old.graph is not graph or graph.merged_into is not None:
            graph = graph.merge(old.graph or graph)
        graph.writes[new] = old
