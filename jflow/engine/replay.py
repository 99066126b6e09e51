"""Captured work with slots in place of its values, to be done again on other inputs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import count, zip_longest
from operator import attrgetter, itemgetter
from typing import Any

from jflow.engine.capture import Capture
from jflow.engine.program import Region
from jflow.engine.scope import Scope
from jflow.engine.stages import Stage
from jflow.engine.values import Numbers, Value

_unseen = attrgetter("unseen")


class Unreplayable(Exception):
    """Its message completes "the function ..."."""


class Replay:
    """The slots hold the inputs, then the constants, the numbers and the results of the stages."""

    def __init__(
        self, capture: Capture, stages: Sequence[Stage], inputs: Sequence[Value], kept: Iterable[Any]
    ) -> None:
        """`kept` are the further values and numbers that need a slot. `slots` is for the caller to take."""
        made = [value for stage in stages for value in stage.outputs()]
        known = {*inputs, *made}
        operands = [operand for stage in stages for operand in stage.operands]
        used = dict.fromkeys(each for each in (*operands, *kept) if each not in known)
        numbers = [each for each in used if isinstance(each, Numbers)]
        self.constants = [each for each in used if isinstance(each, Value)]
        for value in self.constants:
            if not capture.is_constant(value):
                raise Unreplayable(
                    f"uses a tensor, {value.spec}, that it gets in a way that jflow cannot check"
                )
            value.snapshot()
        self.slots = dict(zip([*inputs, *self.constants, *numbers, *made], count()))
        self.specs = [value.spec for value in made]
        self.numbers = [list(each) for each in numbers]
        self.live = [  # which of the numbers are asked for again, and where among those drawn
            (at, position, capture.drawn_at[id(number)])
            for at, each in enumerate(numbers)
            for position, number in enumerate(each)
            if id(number) in capture.drawn_at
        ]
        for at, position, _ in self.live:
            self.numbers[at][position] = None
        self.stages = [
            Stage(call, tuple(map(self.slots.get, operands)), cut) for call, operands, cut in stages
        ]
        self._pickers = [itemgetter(*stage.operands, 0) for stage in self.stages]

    def fill(self, inputs: list[Value], drawn: Sequence[Any]) -> tuple[list[Any], list[Stage]]:
        """What stands in each slot this time, and the stages to issue once the results have their owners."""
        numbers = list(map(Numbers, self.numbers))
        for at, position, source in self.live:
            numbers[at][position] = drawn[source]
        slots = [*inputs, *self.constants, *numbers, *map(Value, self.specs)]
        return slots, [
            Stage(call, [*pick(slots)[:-1]], is_cut)
            for (call, _, is_cut), pick in zip(self.stages, self._pickers)
        ]

    def regions(self) -> list[Region]:
        return [stage.call for stage in self.stages if isinstance(stage.call, Region)]

    def difference(self, other: Replay) -> str | None:
        """What it does that `other` does not, to complete "the function ..."."""
        steps = [
            [step for region in each.regions() for step in region.program.steps] for each in (self, other)
        ]
        for own, others in zip_longest(*steps):
            if own != others:
                return f"runs other ops from call to call, first at {(own or others).call!r}"
        if self.stages != other.stages or self.specs != other.specs:
            return "passes other tensors to its ops from call to call"
        for own, others in zip_longest(self.numbers, other.numbers):
            if repr(own) != repr(others):  # which tells 0.0 from -0.0, and has NaN equal to itself
                return f"gives an op other numbers from call to call: {others}, then {own}"
        contents = [
            [(value.spec, value.host.tobytes()) for value in each.constants] for each in (self, other)
        ]
        if contents[0] != contents[1] or self.live != other.live:
            return "makes tensors from other data from call to call"
        return None


def admit(values: Iterable[Value], scope: Scope) -> None:
    """Do for a replay's inputs what recording does: refuse lost ones, and take what NumPy may change."""
    for value in filter(_unseen, values):
        value.check()
        value.snapshot().unseen = False
        scope.input_bytes += value.spec.nbytes
