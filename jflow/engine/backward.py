"""The backward pass: a walk over the tape, latest node first, that records the gradients."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from heapq import heappop, heappush
from typing import Any
from weakref import WeakValueDictionary

from jflow.engine import schedule
from jflow.engine.debug import AnomalyError
from jflow.engine.gradients import accumulation
from jflow.engine.scope import threads, without_autocast
from jflow.engine.tape import Edge, Node, Tracked, record_tracked


class _Passes(threading.local):
    """A context that spans a backward pass and those inside it, and then runs what they left for its end."""

    def __init__(self) -> None:
        self.depth = 0
        self.endings: dict[int, Callable[[], None]] = {}
        self.notes: set[object] = set()  # for the endings to read

    def at_end(self, order: int, action: Callable[[], None]) -> None:
        """Have `action` run once, when every gradient is in its leaf. Lower orders go first."""
        self.endings[order] = action

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, failure: object, *_: object) -> None:
        self.depth -= 1
        if (self.endings or self.notes) and not self.depth:
            endings, self.endings = self.endings, {}
            try:
                for order in () if failure else sorted(endings):
                    without_autocast(endings[order])
            finally:
                self.notes.clear()


passes = _Passes()
# The extension point for data-parallel replicas: each, latest first, gets `before_backward(nodes)`.
listeners: WeakValueDictionary[int, Any] = WeakValueDictionary()


def add(first: Tracked, second: Tracked) -> Tracked:
    call = accumulation(first[0].spec)
    return record_tracked(call, [first[0], second[0]], None, (first[1], second[1]))[0]


def run_backward(
    roots: Sequence[tuple[Edge, Tracked]], targets: Sequence[Edge] | None, create_graph: bool, retain: bool
) -> dict[Edge, Tracked]:
    """Send gradients back from `roots`: into the leaves or, given `targets`, into the result."""
    with passes:
        for _, listener in sorted(listeners.items(), reverse=True) if listeners else ():
            listener.before_backward([edge[0] for edge, _ in roots])
        return _walk(roots, targets, create_graph, retain)


def _walk(
    roots: Sequence[tuple[Edge, Tracked]], targets: Sequence[Edge] | None, create_graph: bool, retain: bool
) -> dict[Edge, Tracked]:
    scope = threads.scope
    outer = threads.grad_enabled, scope.in_module, scope.input_bytes
    walk = Walk(targets, create_graph, retain)
    try:
        # Hooks and custom functions may call modules. That is no new batch, and no new forward pass.
        threads.grad_enabled, scope.in_module, scope.after_backward = create_graph, True, False
        scope.input_bytes = -math.inf  # what the tape held until now is no growth, and no reason to cut
        without_autocast(walk.run, roots)
    finally:
        threads.grad_enabled, scope.in_module, scope.input_bytes = outer
    if not create_graph:
        schedule.end_backward(walk.finished)
    return walk.found


class Walk:
    def __init__(self, targets: Sequence[Edge] | None, create_graph: bool, retain: bool) -> None:
        self.targets = None if targets is None else set(targets)
        self.create_graph, self.retain = create_graph, retain
        self.queue: list[tuple[int, Node]] = []
        self.waiting: dict[Node, list[Any]] = {}
        self.found: dict[Edge, Tracked] = {}
        self.finished: list[Any] = []
        self.useful: set[Node] | None = None  # with targets, the nodes that lead to one

    def run(self, roots: Sequence[tuple[Edge, Tracked]]) -> None:
        if self.targets is not None:
            self.useful = leading_to({node for node, _ in self.targets}, [edge[0] for edge, _ in roots])
        self.send(roots)
        queue, create_graph, retain = self.queue, self.create_graph, self.retain
        capture = threads.scope.capture
        while queue:
            node = heappop(queue)[1]
            if capture is not None:
                capture.walked.append(node)
            grads = self.waiting.pop(node)
            if node.hooks or node.observers:
                _run_hooks(node, grads)
            if self.targets is not None and not self.collect(node, grads):
                continue
            try:
                results = node.backward(grads, create_graph, retain)
            except AnomalyError as error:
                origin = f"the op at {node.line}" if node.line else "an op from before detect_anomaly"
                raise AnomalyError(f"{error}, in the gradient of {origin}") from None
            if node.is_leaf:
                self.finished.append(grads[0][0])
            else:
                self.send(zip(filter(None, node.edges), results))

    def send(self, gradients: Iterable[tuple[Edge, Tracked | None]]) -> None:
        waiting, useful = self.waiting, self.useful
        for (node, position), grad in gradients:
            if grad is None or (useful is not None and node not in useful):
                continue
            grads = waiting.get(node)
            if grads is None:
                grads = waiting[node] = [None] * node.width
                heappush(self.queue, (node.order, node))
            elif grads[position] is not None:
                grad = add(grads[position], grad)
            grads[position] = grad

    def collect(self, node: Node, grads: list[Any]) -> bool:
        """Keep the gradients of `node` that are targets. True if more targets lie behind it."""
        assert self.targets is not None and self.useful is not None
        for position, grad in enumerate(grads):
            if grad is not None and (node, position) in self.targets:
                self.found[node, position] = grad
                self.finished.append(grad[0])
        return any(edge[0] in self.useful for edge in node.edges if edge)


def _run_hooks(node: Node, grads: list[Any]) -> None:
    for position, hook in list((node.hooks or {}).values()):
        if grads[position] is not None:
            grads[position] = hook(grads[position])
    for position, observe in (node.observers or {}).items():
        if grads[position] is not None:
            observe(grads[position])


def leading_to(targets: set[Node], roots: list[Node]) -> set[Node]:
    """The targets, and every node behind `roots` from which one can be reached."""
    earliest = max((node.order for node in targets), default=0)
    seen, stack = set(roots), list(roots)
    while stack:
        for edge in stack.pop().edges:
            if edge and edge[0] not in seen and edge[0].order <= earliest:
                seen.add(edge[0])
                stack.append(edge[0])
    useful = set(targets)
    for node in sorted(seen, key=lambda node: -node.order):
        if any(edge[0] in useful for edge in node.edges if edge):
            useful.add(node)
    return useful
