"""How to make a checkpointed function's values again, from those that came into it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, islice
from typing import Any, ClassVar, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

from jflow.engine.calls import Call
from jflow.engine.ordering import after
from jflow.engine.recording import record
from jflow.engine.scope import lock, threads
from jflow.engine.tape import Node
from jflow.engine.values import Numbers, Value

# What a function recorded, in order: calls with their operands, tape nodes, and inner checkpoints' journals.
Journal = list[Any]


class Step(NamedTuple):
    call: Call | None  # with none, it holds its input back until the gradient is there
    inputs: tuple[int, ...]
    numbers: int | None
    outputs: tuple[int, ...]


class Recipe(NamedTuple):
    """Slots stand for values and numbers. Each is kept, or made by a step."""

    kept: tuple[int, ...]
    makers: dict[int, Step]


def _calls(journal: Journal) -> Iterator[Any]:
    for entry in journal:
        if type(entry) is tuple:
            yield entry
        elif type(entry) is list:
            yield from _calls(entry)


class Draft:
    """Writes the recipe for a journal."""

    def __init__(self) -> None:
        self.slots = count()
        self.kept: dict[Any, int] = {}
        self.makers: dict[int, Step] = {}

    def keep(self, operand: Any) -> int:
        if operand not in self.kept:
            self.kept[operand] = next(self.slots)
        return self.kept[operand]

    def _add(self, call: Call | None, inputs: Iterable[int], numbers: int | None, width: int) -> Step:
        step = Step(call, tuple(inputs), numbers, tuple(islice(self.slots, width)))
        self.makers.update(dict.fromkeys(step.outputs, step))
        return step

    def read(
        self, journal: Journal, outer: Callable[[Any], int]
    ) -> Iterator[tuple[Node, Callable[[Any], int]]]:
        """Each tape node, with a function that finds its operands' slots. `outer` finds the inputs'."""
        own: dict[Any, int] = {}
        delayed: set[Value] = set()

        def slot_of(operand: Any) -> int:
            return own[operand] if operand in own else outer(operand)

        for call, values, numbers, outputs in _calls(journal):
            # One delayed input sets a call apart from the forward pass's. The first is seldom a weight.
            if values and delayed.isdisjoint(values):
                (own[values[0]],) = self._add(None, [slot_of(values[0])], None, 1).outputs
                delayed.add(values[0])
            if numbers and numbers not in own:  # a copy, or XLA would keep the first pass's random draws
                own[numbers] = self.keep(Numbers(numbers))
            step = self._add(call, map(slot_of, values), own[numbers] if numbers else None, len(outputs))
            own.update(zip(outputs, step.outputs))
            delayed.update(outputs if values else ())
        for entry in journal:
            if type(entry) is list:
                yield from self.read(entry, slot_of)
            elif isinstance(entry, Node):
                yield entry, slot_of

    def finish(self, wanted: Iterable[int]) -> Segment:
        """A segment with no more than `wanted` needs."""
        needed, makers = set(wanted), {}
        for slot, step in reversed(self.makers.items()):
            if slot in needed:
                needed.update(step.inputs, () if step.numbers is None else [step.numbers])
                makers[slot] = step
        kept = {slot: operand for operand, slot in self.kept.items() if slot in needed}
        return Segment(Recipe(tuple(kept), makers), list(kept.values()))


class Segment:
    """A recipe with its kept operands. The tape nodes of one checkpointed call share it."""

    _copies: ClassVar[WeakValueDictionary[Any, Segment]] = WeakValueDictionary()

    def __init__(self, recipe: Recipe, operands: Sequence[Any]) -> None:
        self.recipe, self.kept = recipe, dict(zip(recipe.kept, operands))
        # Pending work keeps these alive for the next node. Once it has run, nothing does.
        self._made: WeakKeyDictionary[Any, WeakValueDictionary[int, Value]] = WeakKeyDictionary()

    @classmethod
    def shared(cls, recipe: Recipe, operands: Sequence[Any]) -> Segment:
        """The one segment for all copies of a tape that hold these operands."""
        key = id(recipe), *operands
        return cls._copies.get(key) or cls._copies.setdefault(key, cls(recipe, operands))

    def recompute(self, slots: Sequence[int], gradients: Sequence[Value]) -> list[Any]:
        """What stands in `slots`. The calls that it takes are recorded to follow `gradients`."""
        scope, found = threads.scope, dict(self.kept)
        with lock:
            # A capture must hold all the work that its replays need.
            made = self._made.setdefault(scope.capture or scope, WeakValueDictionary())
            steps, waiting = set(), list(slots)
            while waiting:
                slot = waiting.pop()
                if slot not in found:
                    found[slot] = made.get(slot)
                    if found[slot] is None:
                        steps.add(step := self.recipe.makers[slot])
                        waiting += step.inputs
            for call, inputs, numbers, outputs in sorted(steps, key=lambda step: step.outputs):
                values = [found[slot] for slot in inputs]
                if call is None:
                    results = [after(values[0], gradients)]
                else:
                    results = record(call, values, None if numbers is None else found[numbers])
                for slot, result in zip(outputs, results):
                    found[slot] = made[slot] = result
        return [found[slot] for slot in slots]
