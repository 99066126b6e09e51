"""A program is a graph with its values replaced by slot numbers: the part that repeats from step to step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count, islice
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jflow.engine.calls import Call
from jflow.engine.graph import Node
from jflow.engine.values import Spec, Value
from jflow.ops.bounds import JUST_FAILED

_PACKED_AS = {bool: np.int64, int: np.int64, float: np.float64, complex: np.complex128}

# The calls in order. Then, for each of their operands and each write's new and old value, its first use.
Wiring = tuple[tuple[Call, ...], tuple[int, ...]]


def wire(nodes: list[Node], writes: dict[Value, Value]) -> tuple[Wiring, list[Any]]:
    """The wiring of `nodes`, and what stands in each of its slots."""
    _, calls, operands = zip(*nodes)
    uses = chain(chain.from_iterable(operands), chain.from_iterable(writes.items()))
    first_uses: dict[Any, int] = {}
    return (calls, tuple(map(first_uses.setdefault, uses, count()))), list(first_uses)


class Step(NamedTuple):
    call: Call
    inputs: tuple[int, ...]
    numbers: int | None
    outputs: tuple[int, ...]


class Program:
    def __init__(self, wiring: Wiring) -> None:
        calls, uses = wiring
        slots = map(dict(zip(dict.fromkeys(uses), count())).__getitem__, uses)
        self.calls, self.device = calls, calls[0].device
        self.width = len(set(uses))  # the slots from here on lie inside regions, and no value stands in them
        self.steps: list[Step] = []
        self.replaced: dict[int, int] = {}
        inner_slots = count(self.width)
        for call in calls:
            if isinstance(call, Region):
                self._inline(call, slots, inner_slots)
            else:
                inputs = tuple(islice(slots, len(call.inputs)))
                numbers = next(slots) if call.numbers else None
                self.steps.append(Step(call, inputs, numbers, tuple(islice(slots, len(call.outputs)))))
        self.specs: dict[int, Spec] = {}
        for call, inputs, _, outputs in self.steps:
            self.specs.update(zip(inputs + outputs, call.inputs + call.outputs))
        self.number_types = {s.numbers: s.call.numbers for s in self.steps if s.numbers is not None}
        # A value can fall back only to one that exists before it.
        made = dict(zip((slot for step in self.steps for slot in step.outputs), count()))
        self.replaced |= {new: old for new, old in zip(slots, slots) if made.get(old, -1) < made.get(new, -1)}
        self.specs.update({old: self.specs[new] for new, old in self.replaced.items()})
        self.results = [slot for slot in made if slot < self.width]
        self.inputs = sorted(self.specs.keys() - made.keys())
        self.checks = any(step.call.checks for step in self.steps)
        # For each dtype, the slot and position of the numbers that travel in its host array.
        self.packing: dict[Any, list[tuple[int, int]]] = {}
        for slot, types in self.number_types.items():
            for position, number in enumerate(types):
                self.packing.setdefault(_PACKED_AS[number], []).append((slot, position))

    def _inline(self, region: Region, slots: Iterator[int], inner_slots: Iterator[int]) -> None:
        renamed = defaultdict(inner_slots.__next__, zip(region.slots, slots))
        rename = renamed.__getitem__
        for call, inputs, numbers, outputs in region.program.steps:
            own_numbers = None if numbers is None else rename(numbers)
            self.steps.append(
                Step(call, tuple(map(rename, inputs)), own_numbers, tuple(map(rename, outputs)))
            )
        self.replaced |= {rename(new): rename(old) for new, old in region.program.replaced.items()}

    def pack(self, operands: Sequence[Any]) -> list[Any]:
        return [
            np.array([operands[slot][position] for slot, position in places], dtype)
            for dtype, places in self.packing.items()
        ]

    def unpack(self, packed: Sequence[Any]) -> dict[int, list[Any]]:
        """The numbers of each slot as weakly typed tracers, which promote as Python's numbers do."""
        numbers: dict[int, list[Any]] = {slot: list(types) for slot, types in self.number_types.items()}
        for array, places in zip(packed, self.packing.values()):
            for at, (slot, position) in enumerate(places):
                number_type = numbers[slot][position]
                numbers[slot][position] = lax.full_like(number_type(), lax.index_in_dim(array, at, 0, False))
        return numbers

    def history(self, slot: int) -> list[int]:
        """`slot`, then the values that its storage had before, latest first."""
        slots = [slot]
        while slots[-1] in self.replaced:
            slots.append(self.replaced[slots[-1]])
        return slots

    def damage(self, failed: Iterable[int], missing: Iterable[int]) -> tuple[frozenset[int], set[int]]:
        """The slots that `failed` spoils, and those among them with no earlier value to fall back to."""
        lost = set(missing)
        spoilt = {*failed, *lost}
        for step in self.steps:
            if not spoilt.isdisjoint(step.inputs):
                spoilt.update(step.outputs)
            for slot in spoilt.intersection(step.outputs):
                if slot not in self.replaced or self.replaced[slot] in lost:
                    lost.add(slot)
        return frozenset(spoilt), lost

    def needed(self, outputs: Iterable[int], kept: set[int], skipped: frozenset[int]) -> set[int]:
        """The slots that `outputs` are computed from, when the writes in `kept` may keep their old value."""
        needed = set(outputs)
        for step in reversed(self.steps):
            for slot in needed.intersection(step.outputs):
                if slot not in skipped:
                    needed.update(step.inputs)
                if slot in kept or slot in skipped:
                    needed.add(self.replaced[slot])
        return needed

    def evaluate(
        self,
        arrays: dict[int, Any],
        numbers: dict[int, list[Any]],
        fault: Any,
        needed: set[int],
        kept: set[int],
        skipped: frozenset[int],
    ) -> Any:
        """Add the `needed` slots to `arrays`, under a JAX trace, and return the fault (see `ops.bounds`)."""
        for position, (call, inputs, number_slot, outputs) in enumerate(self.steps, 1):
            if needed.isdisjoint(outputs):
                continue
            if outputs[0] in skipped:
                arrays.update({slot: arrays[self.replaced[slot]] for slot in needed.intersection(outputs)})
                continue
            own_numbers = [] if number_slot is None else numbers[number_slot]
            found, results = call.traced(fault, [arrays[slot] for slot in inputs], own_numbers)
            if found is not None:
                fault = (jnp.where(found[0] == JUST_FAILED, position, found[0]), *found[1:])
            for slot, result in zip(outputs, results):
                guard = slot in kept and slot in needed and not call.guards
                arrays[slot] = (
                    lax.select(fault[0] == 0, result, arrays[self.replaced[slot]]) if guard else result
                )
        return fault


class Region(Call):
    """A whole program as one node, which another program takes in step by step.

    Its operands are its inputs, all its numbers, and the results in `outputs`.
    """

    def __init__(self, program: Program, outputs: Sequence[int]) -> None:
        inputs = [program.specs[slot] for slot in program.inputs]
        super().__init__("compiled", program.device, inputs, (), program.calls[0].settings)
        self.program, self.size = program, len(program.steps)
        self.slots = (*program.inputs, *program.number_types, *outputs)
        self.outputs = tuple(program.specs[slot] for slot in outputs)
        self.entry: Any = None  # in the cache, once it has run alone
