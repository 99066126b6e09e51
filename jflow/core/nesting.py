"""Differentiating a function whose tensors may have a history outside it too."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

from jflow.core.tensor import Tensor
from jflow.engine.backward import Walk, add, run_backward
from jflow.engine.levels import Level
from jflow.engine.scope import threads
from jflow.engine.tape import Edge, Node, Tracked, orders
from jflow.engine.values import Value
from jflow.ops.arrays import is_inexact


class Source(Node):
    """Where a transform's input begins. Gradients go on from here only if it has a history outside."""

    is_pure = True

    def __init__(self, outer: Edge | None = None) -> None:
        super().__init__([outer] if outer else ())
        self.is_leaf = False  # so the function may change its input in place

    def name(self) -> str:
        return "input_backward"

    def backward(self, grads: list[Tracked | None], create_graph: bool, retain: bool) -> Iterable[Any]:
        return grads


def tracked(tensor: Tensor) -> Tracked:
    """Its present value, and its history if gradients are on."""
    return tensor._read().snapshot(), tensor._history() if threads.grad_enabled else None


def sourced(value: Value, outer: Edge | None = None) -> Tracked:
    """`value` as an input to differentiate with respect to, if its dtype allows that."""
    return value, (Source(outer), 0) if is_inexact(value.spec.dtype) else None


def inlets(roots: Iterable[Edge | None], is_inside: Callable[[Node], bool]) -> list[Edge]:
    """The edges by which the history of `roots` leaves the nodes that are inside."""
    found: dict[Edge, None] = {}
    seen: set[Node] = set()
    waiting = list(roots)
    while waiting:
        edge = waiting.pop()
        if edge is not None and (node := edge[0]) not in seen:
            if node.is_leaf or not is_inside(node):
                found[edge] = None
            else:
                seen.add(node)
                waiting += node.edges
    return list(found)


def pull(
    seeds: Iterable[tuple[Edge | None, Tracked]], inputs: Sequence[Edge | None], create_graph: bool
) -> list[Tracked | None]:
    """The gradient of each of `inputs`, or None where it is zero. The tape can be used again."""
    roots = [(edge, seed) for edge, seed in seeds if edge]
    found = run_backward(roots, list(filter(None, inputs)), create_graph, True)
    return [edge and found.get(edge) for edge in inputs]


class TapedLevel(Level):
    """A level that knows which of the tape's nodes were made inside it."""

    def __init__(self) -> None:
        super().__init__()
        self._spans: list[range] = []

    def __enter__(self) -> Self:
        self._spans.append(range(-sys.maxsize, next(orders)))
        return super().__enter__()

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._spans[-1] = range(next(orders), self._spans[-1].stop)

    def has_taped(self, node: Node) -> bool:
        return any(node.order in span for span in self._spans)


class WalkTo(Walk):
    """It stops short of `ends`, whose hooks are for the walk outside to run."""

    def __init__(self, ends: list[Edge], create_graph: bool) -> None:
        super().__init__(None, create_graph, retain=True)
        self.ends = set(ends)

    def send(self, gradients: Iterable[tuple[Edge, Tracked | None]]) -> None:
        for edge, grad in gradients:
            if edge not in self.ends:
                super().send([(edge, grad)])
            elif grad is not None:
                self.found[edge] = add(self.found[edge], grad) if edge in self.found else grad
