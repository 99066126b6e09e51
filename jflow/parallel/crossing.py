"""Tensors on their way into and out of a mapped function, and their gradients on the way back."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

from jflow.core.nesting import WalkTo, inlets
from jflow.core.tensor import Leaf, Tensor, wrap
from jflow.engine.devices import device
from jflow.engine.history import Stretch
from jflow.engine.layouts import laid_out
from jflow.engine.levels import stack, suspended
from jflow.engine.placements import placement
from jflow.engine.scope import threads
from jflow.engine.tape import Edge, Node, Tracked, move_tracked
from jflow.engine.values import Spec, Value
from jflow.parallel.each_device import EachDevice, Piece
from jflow.parallel.mapped import Tiling
from jflow.parallel.mesh_calls import KEPT_HISTORY
from jflow.parallel.mesh_comm import Line


class Origin(NamedTuple):
    """How a piece was cut from a tensor outside, which its gradient has to undo."""

    tiling: Tiling
    shard: tuple[int, ...]
    home: device


class Entrance(Leaf):
    """Where the history of an argument's piece begins. Only an `Exit` carries gradients on from here.

    A backward pass inside the function ends in the piece's `.grad`.
    """

    def __init__(self, level: EachDevice, tensor: Tensor, outer: Edge, origin: Origin) -> None:
        super().__init__(tensor)
        self.level, self.outer, self.origin, self.is_leaf = level, outer, origin, outer[0].is_leaf

    def backward(self, grads: list[Any], create_graph: bool, retain: bool) -> Sequence[Any]:
        if self.level not in stack.levels:
            raise RuntimeError(KEPT_HISTORY)
        return super().backward(grads, create_graph, retain)


def tracked(tensor: Tensor) -> Tracked:
    return tensor._read(), tensor._history() if threads.grad_enabled else None


def enter(
    level: EachDevice, outer: Tracked, tiling: Tiling, label: device, dropped: int | None = None
) -> Tensor:
    """Each device's piece of a tensor, without the dimension `dropped`."""
    (value, edge), where = outer, level.placement
    spec = value.spec
    shard = tuple(size // tiling.count(dim) for dim, size in enumerate(spec.shape))
    with suspended():
        if value.level is not None:
            value.check()
        if spec.device is where:
            whole = laid_out(value, tiling.sbps)
        else:
            whole = placement.network.move(value, where, tiling.sbps)
    tensor = wrap(Piece(Spec(shard, spec.dtype, label), level, whole, tiling))
    if dropped is not None:
        tensor = wrap(tensor.squeeze(dropped)._read())
    if edge is not None:
        tensor._leaf = Entrance(level, tensor, edge, Origin(tiling, shard, spec.device))
        tensor._edge = tensor._leaf, 0
    return tensor


def leave(level: EachDevice, pieces: Sequence[tuple[Tensor, Tiling]]) -> list[Tracked]:
    """The global tensor that each of `pieces` makes up. It is the same along the tiling's other axes."""
    inner = [(tracked(tensor), tiling) for tensor, tiling in pieces]
    wholes = [level.copy(value, tiling).pinned() for (value, _), tiling in inner]
    roots = [edge for (_, edge), _ in inner]
    if not any(roots):
        return [(whole, None) for whole in wholes]
    nodes: list[Node] = []

    def is_inside(node: Node) -> bool:
        found = level.has_taped(node) and not isinstance(node, Entrance)
        nodes.extend([node] * found)
        return found

    ends, ways = inlets(roots, is_inside), [(tiling, value.spec.device) for (value, _), tiling in inner]
    is_pure = all(node.is_pure and not (node.hooks or node.observers) for node in nodes)
    is_hooked = any(node.hooks or node.observers for node, _ in ends if isinstance(node, Entrance))
    node = Exit(level, roots, ends, ways)
    if threads.scope.capture is not None and is_pure and not is_hooked:
        node = PackedExit(node, sorted(nodes, key=lambda each: -each.order))
    return [(whole, root and (node, at)) for at, (whole, root) in enumerate(zip(wholes, roots))]


def leave_gradients(level: EachDevice, grads: Sequence[tuple[Tensor, Origin]]) -> list[Tracked]:
    """The gradients of tensors outside, from those of their pieces. Devices that share one add theirs up."""
    totals = []
    for grad, (tiling, shard, _) in grads:
        total = Line(level.placement, tiling.shared).reduced(grad)
        totals.append((total if total.shape == shard else total.reshape(shard), tiling))
    return leave(level, totals)


def moved(whole: Tracked, target: device) -> Tracked:
    return whole if whole[0].spec.device is target else move_tracked(whole, target)


class Exit(Node):
    """All that was taped inside a mapped function. Its backward pass is mapped too."""

    def __init__(
        self, level: EachDevice, roots: list[Edge | None], ends: list[Edge], ways: list[tuple[Tiling, device]]
    ) -> None:
        entrances = [node if isinstance(node, Entrance) else None for node, _ in ends]
        super().__init__([each.outer if each else end for each, end in zip(entrances, ends)], len(roots))
        self.level, self.ways = level, ways
        self.origins = [each.origin if each else None for each in entrances]
        self.inside: Any = roots, ends

    def name(self) -> str:
        return f"{self.level.name}_backward"

    def _tape(self) -> tuple[list[Any], list[Edge]]:
        """The edges of the results, and those by which their history leaves the function."""
        if self.inside is None:
            raise self.released()
        return self.inside

    def _release(self) -> None:
        self.inside = None

    def backward(self, grads: list[Tracked | None], create_graph: bool, retain: bool) -> Iterable[Any]:
        with self.level as level:
            roots, ends = self._tape()
            walk = WalkTo(ends, create_graph)
            walk.run(
                [(root, self._seed(grad, *way)) for root, grad, way in zip(roots, grads, self.ways) if grad]
            )
            found = {}
            for end, origin in zip(ends, self.origins):
                if grad := walk.found.get(end):
                    spec = grad[0].spec
                    if origin is not None and end[0].hooks:
                        for _, hook in list(end[0].hooks.values()):
                            grad = hook(grad)
                    found[end] = wrap(*grad), origin or Origin(level.shared, spec.shape, spec.device)
            wholes = leave_gradients(level, list(found.values()))
        if not retain:
            self._release()
        results = {end: moved(whole, origin.home) for (end, (_, origin)), whole in zip(found.items(), wholes)}
        return map(results.get, ends)

    def _seed(self, grad: Tracked, tiling: Tiling, label: device) -> Tracked:
        """Devices that gave the same result share its gradient out."""
        piece = enter(self.level, grad, tiling, label)
        sharers = math.prod(self.level.placement.shape[axis] for axis in tiling.shared)
        return tracked(piece / sharers if sharers > 1 else piece)


class PackedExit(Exit):
    """It holds global values and a pattern of the tape, so a compiled function can copy it."""

    is_pure = True

    def __init__(self, plain: Exit, nodes: list[Node]) -> None:
        vars(self).update(vars(plain))
        roots, ends = plain.inside
        stretch = Stretch(nodes, ends, list(filter(None, roots)), ends)
        held = [self.level.piece(each) if isinstance(each, Value) else each for each in stretch.held()]
        self.inside, self.is_taped = stretch.copied([], ()), list(map(bool, roots))
        self.labels = [(each.spec, each.tiling) if isinstance(each, Piece) else None for each in held]
        self.values = [each.whole if isinstance(each, Piece) else each for each in held]

    def held(self) -> list[Any]:
        return self.values

    def traits(self) -> Any:
        return [(part.blank.traits(), *part[1:]) for part in self.inside.parts], self.ways, self.origins

    def copied(self, held: Sequence[Any], edges: Sequence[Edge | None]) -> Self:
        twin = super().copied(held, edges)
        twin.values = list(held)
        return twin

    def _tape(self) -> tuple[list[Any], list[Edge]]:
        held = [
            Piece(label[0], self.level, each, label[1]) if label and each else each
            for each, label in zip(self.values, self.labels)
        ]
        ends: list[Any] = [
            (Entrance(self.level, object.__new__(Tensor), edge, origin), 0) if origin and edge else edge
            for edge, origin in zip(self.edges, self.origins)
        ]
        stretch = self.inside.copied(held, ends)
        outlets = iter(range(stretch.width))
        return [(stretch, next(outlets)) if is_taped else None for is_taped in self.is_taped], ends

    def _release(self) -> None:
        self.values = [None] * len(self.values)
