"""When pending work runs. The user never writes a barrier."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import compress

from jflow.engine import execution, launches
from jflow.engine.calls import Call
from jflow.engine.graph import Graph
from jflow.engine.interrupts import uninterrupted
from jflow.engine.scope import NODE_LIMIT, Scope, lock, scopes, threads
from jflow.engine.values import UNREACHABLE, Value

INPUT_LIMIT = 2**28  # bytes of input that nothing but pending work keeps alive


def compute(values: Iterable[Value]) -> None:
    """Launch the graphs that `values` are pending in, and no others."""
    with lock:
        graphs = dict.fromkeys(value.graph.root() for value in values if value.graph is not None)
        _run(_merged(graphs))


def run_pending() -> None:
    """Launch all of this thread's pending work, and do not wait for it."""
    if threads.scope.is_due is None:
        _run_scope(threads.scope)
    else:
        threads.scope.is_due = True


def synchronize() -> None:
    """Run every thread's pending work, and wait for it."""
    leave_capture("waits for the device")
    with lock:
        for scope in list(scopes):
            _run_scope(scope)
    launches.wait_for_all()


def leave_capture(deed: str) -> None:
    """For what a replay could not do again. `deed` completes "the function ..."."""
    if (capture := threads.scope.capture) is not None:
        capture.abandon(deed)


def _run_scope(scope: Scope) -> None:
    with lock:
        if scope.capture is not None and scope is threads.scope:
            scope.restart()
            scope.capture.cut()
            return
        if scope.capture is None:
            scope.restart()
        if scope.graphs:
            # Side work stays out of the step's key. It goes first, as it may read what the step donates.
            step = max(scope.graphs, key=lambda graph: len(graph.nodes))
            _run([*_merged([graph for graph in scope.graphs if graph is not step]), step])


def _merged(graphs: Iterable[Graph]) -> list[Graph]:
    """`graphs` as one for each device."""
    found: dict[object, Graph] = {}
    for graph in graphs:
        found[graph.device] = found.get(graph.device, graph).merge(graph)
    return list(found.values())


def _run(graphs: list[Graph]) -> None:
    """The caller holds the lock."""
    if graphs:
        with uninterrupted():
            for graph in graphs:
                execution.run(graph)
            launches.throttle()


def end_backward(gradients: Iterable[Value]) -> None:
    """Note a finished backward pass. It waits for the optimizer, unless a new forward pass comes first."""
    with lock:
        if threads.scope.capture is not None:
            threads.scope.capture.is_step = threads.scope.after_backward = True
            return
        for graph in {value.graph for value in gradients}:
            if graph is not None:
                graph.root().differentiated = threads.scope.after_backward = True


def begin_forward() -> None:
    """A parameter is used again after a backward pass, as in gradient accumulation."""
    scope = threads.scope
    with lock:
        scope.after_backward = False
        if scope.capture is not None:
            scope.capture.cut()
        else:
            _run(_merged([graph for graph in scope.graphs if graph.differentiated]))


def enter_module(module: object, training: bool) -> None:
    """An outermost module is called. Outside training, its second call begins the next batch."""
    scope = threads.scope
    scope.is_training |= training and threads.grad_enabled
    if not (scope.is_training and threads.grad_enabled):
        if id(module) in scope.evaluated:
            _run_scope(scope)
        scope.evaluated.add(id(module))


def relieve(scope: Scope) -> None:
    """Run the scope if it has grown too large. In a loop, cut so that every chunk is the same program."""
    if scope.input_bytes > INPUT_LIMIT:
        scope.input_bytes = _bytes_held_only_by(scope)
        if scope.input_bytes > INPUT_LIMIT:
            return _run_scope(scope)
    nodes = [node for graph in scope.graphs for node in graph.nodes]
    scope.node_count = sum(call.size for _, call, _ in nodes)
    if scope.node_count >= scope.node_limit == NODE_LIMIT:
        scope.node_limit = chunk_size([call for _, call, _ in sorted(nodes)])
    del nodes  # or every value in them would count as wanted, and be an output of the program
    if scope.node_count >= scope.node_limit:
        _run_scope(scope)


def chunk_size(calls: Sequence[Call]) -> int:
    """How many nodes to run at a time: the limit, rounded up to whole turns of the loop in `calls`."""
    return NODE_LIMIT + -NODE_LIMIT % _period(calls)


def _period(calls: Sequence[Call]) -> int:
    """The length of the loop that the later half of `calls` is in, or 1."""
    half = len(calls) // 2
    for period in range(1, half):
        if calls[-1 - period] is calls[-1] and calls[-half:] == calls[-half - period : -period]:
            return period
    return 1


def _bytes_held_only_by(scope: Scope) -> int:
    """An estimate from reference counts, which decides only where a run falls."""
    uses = Counter(
        value
        for graph in scope.graphs
        if not graph.differentiated
        for _, call, operands in graph.nodes
        for value in operands[: len(call.inputs)]
        if value.graph is None
    )
    references = map(sys.getrefcount, uses)
    held = [found <= UNREACHABLE + count for found, count in zip(references, uses.values())]
    return sum(value.spec.nbytes for value in compress(uses, held))
