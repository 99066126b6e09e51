"""The tape that a captured function left, as a pattern from which each replay gets one of a few nodes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import count, groupby
from typing import Any, NamedTuple

from jflow.engine.backward import Walk
from jflow.engine.capture import Capture
from jflow.engine.debug import debug
from jflow.engine.interrupts import uninterrupted
from jflow.engine.levels import stack
from jflow.engine.program import Region
from jflow.engine.replay import Replay, Unreplayable, admit
from jflow.engine.scope import lock, threads
from jflow.engine.stages import issue
from jflow.engine.tape import Edge, Node, Tracked
from jflow.engine.values import Value


class Part(NamedTuple):
    """One node of a pattern."""

    blank: Node  # a copy that holds nothing
    held: slice  # where its values are in the list of all that are held
    edges: tuple[int | None, ...]  # positions in the list of edges, to which it adds one for each output


def _pattern(nodes: Sequence[Node], inlets: Sequence[Edge]) -> tuple[list[Part], list[Any], dict[Edge, int]]:
    """The parts for `nodes`, all that they hold, and the position of each edge."""
    parts: list[Part] = []
    held: list[Any] = []
    positions = dict(zip(inlets, count()))
    for node in nodes:
        own = node.held() or []
        edges = tuple(edge and positions[edge] for edge in node.edges)
        blank = node.copied([None] * len(own), [None if at is None else (_DEAD_END, at) for at in edges])
        parts.append(Part(blank, slice(len(held), len(held) + len(own)), edges))
        held += own
        positions.update(zip([(node, at) for at in range(node.width)], count(len(positions))))
    return parts, held, positions


def _build(parts: Iterable[Part], held: Sequence[Any], inlets: Iterable[Edge]) -> list[Edge]:
    """New nodes after `inlets`. It returns all the edges."""
    edges = list(inlets)
    for blank, own, positions in parts:
        node = blank.copied(held[own], [None if at is None else edges[at] for at in positions])
        edges += [(node, at) for at in range(node.width)]
    return edges


class History:
    """The nodes between `inlets` and `roots`. `held` is for the caller to take."""

    def __init__(self, capture: Capture, roots: Sequence[Edge], inlets: Sequence[Edge]) -> None:
        nodes, dead_ends = _between(capture, roots, inlets)
        self.dead_ends = len(dead_ends)
        renamed = {edge: edge for edge in (*inlets, *dead_ends)}
        coarse: list[Node] = []
        for stretch in _stretches(nodes, roots):
            own = set(stretch)
            if stretch[0].is_pure:
                entering = list(dict.fromkeys(e for n in stretch for e in n.edges if e and e[0] not in own))
                leaving = [*roots, *(edge for node in nodes if node not in own for edge in node.edges)]
                outlets = list(dict.fromkeys(edge for edge in leaving if edge and edge[0] in own))
                joined: Node = Stretch(stretch, entering, outlets, [renamed[edge] for edge in entering])
            else:
                (node,) = stretch
                outlets = [(node, at) for at in range(node.width)]
                joined = node.copied(node.held() or [], [edge and renamed[edge] for edge in node.edges])
            renamed.update((edge, (joined, at)) for at, edge in enumerate(outlets))
            coarse.append(joined)
        self.parts, self.held, positions = _pattern(coarse, [*inlets, *dead_ends])
        self.roots = [positions[renamed[edge]] for edge in roots]
        fine, _, positions = _pattern(nodes, [*inlets, *dead_ends])
        self.shape = [(part.blank.traits(), *part[1:]) for part in fine], [positions[edge] for edge in roots]

    def regions(self) -> list[Region]:
        """Those of the backward passes so far."""
        stretches = [part.blank for part in self.parts if isinstance(part.blank, Stretch)]
        return [
            region
            for each in stretches
            for known in each.backwards.values()
            for region in known.replay.regions()
        ]

    def grow(self, held: Sequence[Any], inlets: Sequence[Edge]) -> list[Edge]:
        """The roots of a new tape."""
        edges = _build(self.parts, held, [*inlets, *[(_DEAD_END, 0)] * self.dead_ends])
        return [edges[at] for at in self.roots]


def _between(
    capture: Capture, roots: Sequence[Edge], inlets: Sequence[Edge]
) -> tuple[list[Node], list[Edge]]:
    """The nodes, earliest first, and the edges to leaves that the function made and dropped."""
    known, found = set(inlets), {}
    waiting: list[Edge | None] = list(roots)
    while waiting:
        edge = waiting.pop()
        if edge is None or edge in known or edge[0] in found:
            continue
        node = found[edge[0]] = edge[0]
        if node.order > capture.first_order:
            raise Unreplayable("has a result whose gradient goes to a tensor that jflow cannot check")
        if node.hooks or node.observers:
            raise Unreplayable("leaves a hook, or retain_grad, for a backward pass outside it")
        if node.held() is None and not node.is_leaf:
            raise Unreplayable(
                f"leaves {node.name()}, which keeps Python objects, for a backward pass outside it"
            )
        waiting += node.edges
    nodes = sorted(found, key=lambda node: -node.order)
    return [node for node in nodes if not node.is_leaf], [(node, 0) for node in nodes if node.is_leaf]


def _stretches(nodes: Sequence[Node], roots: Sequence[Edge]) -> list[list[Node]]:
    """Runs of pure nodes, and each other node alone.

    A run ends at a root that later nodes use, whose hooks and gradient must see what those send back.
    """
    used = {edge for node in nodes for edge in node.edges}
    ends = {edge[0] for edge in roots if edge in used}
    numbers, number = {}, 0
    for node in nodes:
        numbers[node] = number = number + (not node.is_pure)
        number += node in ends or not node.is_pure
    return [list(run) for _, run in groupby(nodes, numbers.__getitem__)]


class _Inlet(Node):
    """Ends a walk, and takes the gradient. Once it is given an edge, it passes gradients on."""

    def __init__(self) -> None:
        super().__init__(())
        self.grad: Tracked | None = None

    def name(self) -> str:
        return "compiled_input_backward"

    def backward(self, grads: list[Tracked | None], create_graph: bool, retain: bool) -> Iterable[Any]:
        if self.is_leaf and self is not _DEAD_END:
            self.grad = grads[0]
        return grads


_DEAD_END = _Inlet()


class _Backward(NamedTuple):
    replay: Replay
    results: list[int | None]  # a slot for each edge
    spent: list[int]  # the positions of the held values that it releases


class Stretch(Node):
    """Many pure nodes as one. Its backward pass is captured the first time, and then replayed."""

    is_pure = True

    def __init__(self, nodes: list[Node], inlets: list[Edge], outlets: list[Edge], edges: list[Edge]) -> None:
        super().__init__(edges, len(outlets))
        self.parts, self.values, positions = _pattern(nodes, inlets)
        self.outlets = [positions[edge] for edge in outlets]
        self.backwards: dict[Any, _Backward] = {}  # shared by its copies

    def name(self) -> str:
        return "compiled_backward"

    def held(self) -> list[Any]:
        return self.values

    def copied(self, held: Sequence[Any], edges: Sequence[Edge | None]) -> Any:
        twin = super().copied(held, edges)
        twin.values = list(held)
        return twin

    def backward(self, grads: list[Tracked | None], create_graph: bool, retain: bool) -> Iterable[Any]:
        scope = threads.scope
        if create_graph or debug.watching or stack.levels or scope.capture is not None:
            found, spent = self._walk(grads, create_graph, retain)
            self._release(spent)
            return found
        operands = [*self.values, *(grad and grad[0] for grad in grads)]
        firsts: dict[Any, int] = {None: -1}
        key = retain, *map(firsts.setdefault, operands, count())
        inputs = list(firsts)[1:]
        del operands, firsts
        with lock, uninterrupted():
            known = self.backwards.get(key)
            if known is None:
                return self._capture(key, inputs, grads, retain)
            admit(inputs, scope)
            slots, stages = known.replay.fill(inputs, ())
            found = [None if slot is None else (slots[slot], None) for slot in known.results]
            self._release(known.spent)
            del slots, inputs
            issue(stages, scope, at_once=False)
        return found

    def _walk(self, grads: list[Any], create_graph: bool, retain: bool) -> tuple[list[Any], list[int]]:
        """Go through the nodes one by one. It returns the gradients, and which held values were released."""
        inlets = [_Inlet() for _ in self.edges]
        edges = _build(self.parts, self.values, [(inlet, 0) for inlet in inlets])
        Walk(None, create_graph, retain).run(
            [(edges[at], grad) for at, grad in zip(self.outlets, grads) if grad]
        )
        found = [inlet.grad for inlet in inlets]
        for inlet, edge in zip(inlets, self.edges):
            inlet.edges, inlet.is_leaf, inlet.grad = [edge], False, None
        spent = []
        for part, node in zip(self.parts, dict.fromkeys(edge[0] for edge in edges[len(inlets) :])):
            kept = node.held() or []
            spent += [at for at in range(part.held.start, part.held.stop) if self.values[at] not in kept]
        return found, spent

    def _release(self, positions: Iterable[int]) -> None:
        self.values = values = list(self.values)
        for at in positions:
            values[at] = None

    def _capture(self, key: Any, inputs: list[Any], grads: list[Any], retain: bool) -> list[Any]:
        capture = Capture()
        try:
            found, spent = self._walk(grads, False, retain)
            capture.stop()
            stages = capture.stages()
            values: list[Value | None] = [grad and grad[0] for grad in found]
            replay = Replay(capture, stages, inputs, filter(None, values))
            self.backwards[key] = _Backward(replay, list(map(replay.slots.get, values)), spent)
            self._release(spent)
            del replay.slots, inputs[:]
            issue(stages, capture.scope, at_once=False)
            return found
        finally:
            capture.release(at_once=False)
