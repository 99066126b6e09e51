"""Tape nodes that have given up what they saved, and get it back from a recipe when they need it.

A node changes its class where it stands, so the tape keeps its shape, and hooks their place.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

from jflow.autograd.function import _FunctionNode
from jflow.engine.ordering import after
from jflow.engine.tape import CallNode, Edge, Node, Tracked
from jflow.utils.recipes import Draft, Journal, Recipe, Segment


class _Forgetful(Node):
    recipe: Recipe
    slots: tuple[int, ...]  # of its `operands`
    segment: Segment | None  # None once released

    def operands(self) -> list[Any]:
        """The values and numbers that it saved."""
        raise NotImplementedError

    def put(self, operands: Sequence[Any]) -> None:
        raise NotImplementedError

    def backward(self, grads: list[Tracked | None], create_graph: bool, retain: bool) -> list[Any]:
        if self.segment is None:
            raise self.released()
        self.put(self.segment.recompute(self.slots, [grad[0] for grad in grads if grad]))
        try:
            results = list(super().backward(grads, create_graph, True))
        finally:
            self.put([None] * len(self.slots))
        if not retain:
            self.segment = None
        return results if create_graph else self._together(results)

    def _together(self, results: list[Tracked | None]) -> list[Tracked | None]:
        """The pass goes on only once the weights have their gradients.

        XLA would leave those until the end, and keep every recomputed value for them.
        """
        leaves = [edge[0].is_leaf for edge in self.edges if edge]
        if all(leaves) or None in results[: leaves.index(False) + 1]:
            return results
        at = leaves.index(False)
        values = [each[0] for each in results if each]
        results[at] = after(values.pop(at), values), None
        return results

    def held(self) -> Any:
        own = super().held()
        kept = self.segment.kept.values() if self.segment else [None] * len(self.recipe.kept)
        return None if own is None else [*own, *kept]

    def traits(self) -> Any:
        return super().traits(), self.recipe, self.slots

    def copied(self, held: Sequence[Any], edges: Sequence[Edge | None]) -> Self:
        split = len(held) - len(self.recipe.kept)
        twin = super().copied(held[:split], edges)
        twin.segment = None if None in held[split:] else Segment.shared(self.recipe, held[split:])
        return twin


class _ForgetfulCall(_Forgetful, CallNode):
    def operands(self) -> list[Any]:
        return [*(self.saved or ()), *([self.numbers] if self.numbers else ())]

    def put(self, operands: Sequence[Any]) -> None:
        saved = list(operands)
        self.saved, self.numbers = saved, saved.pop() if self.derivative.forward.numbers else None


class _ForgetfulFunction(_Forgetful, _FunctionNode):
    def operands(self) -> list[Any]:
        return [each[0] for each in self.saved or () if each]

    def put(self, operands: Sequence[Any]) -> None:
        values = iter(operands)
        self.saved = [each and (next(values), each[1]) for each in self.saved or ()]


_FORGETFUL: dict[type, Any] = {CallNode: _ForgetfulCall, _FunctionNode: _ForgetfulFunction}


def forget(journal: Journal) -> None:
    """Make the journal's tape nodes drop the values that its calls can make again."""
    draft = Draft()
    chosen: dict[Any, tuple[int, ...]] = {}
    for node, slot_of in draft.read(journal, draft.keep):
        cls = _FORGETFUL.get(type(node))
        if cls is not None and node.saved is not None:  # type: ignore[attr-defined]
            operands = cls.operands(node)
            slots = tuple(map(slot_of, operands))
            if slots != tuple(map(draft.kept.get, operands)):
                chosen[node] = slots
    segment = draft.finish(slot for slots in chosen.values() for slot in slots)
    for node, slots in chosen.items():
        node.recipe, node.slots, node.segment = segment.recipe, slots, segment
        node.__class__ = _FORGETFUL[type(node)]
        node.put([None] * len(slots))
