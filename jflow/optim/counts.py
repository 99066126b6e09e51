"""Step counts that parameters share."""

from __future__ import annotations

from collections import Counter
from typing import Any

from jflow.core import factories
from jflow.core.dtypes import float32
from jflow.core.storage import ReadOnlyStorage
from jflow.core.tensor import Tensor, compute
from jflow.engine.capture import outside
from jflow.engine.devices import device as Device

_SHARED = 'parameters share this step count, so it is read-only; assign a new value, as in state["step"] = 0'


class SharedCounts:
    """Keeps each parameter's `state["step"]` right with few tensors, since each one slows a launch.

    Parameters that have always been stepped together hold the same tensor, until some sit out a step.
    """

    def __init__(self) -> None:
        self._holders: dict[Tensor, int] = {}

    def of(self, states: list[dict[str, Any]], device: Device) -> tuple[list[Tensor], tuple[int, ...]]:
        """The counts that these states hold and no other does, and which of them is each state's."""
        held = [state["step"] for state in states]
        if self._holders.get(held[0]) == len(held) and len(set(held)) == 1:
            return held[:1], (0,) * len(held)
        with outside():
            self._regroup(states, device)
        positions: dict[Tensor, int] = {}
        count_of = tuple(positions.setdefault(state["step"], len(positions)) for state in states)
        return list(positions), count_of

    def _regroup(self, states: list[dict[str, Any]], device: Device) -> None:
        replacements: dict[Any, Tensor] = {}
        by_value: dict[float, Tensor] = {}
        for count, present in Counter(state["step"] for state in states).items():
            holders = self._holders.get(count)
            if holders == present:
                continue
            if holders is None:  # new, loaded or set by the user
                value = float(count)
                new = by_value.setdefault(value, factories.tensor(value, dtype=float32, device=device))
            else:
                new = count.clone()
                self._holders[count] = holders - present
            new._storage = ReadOnlyStorage(new._read(), _SHARED)
            self._holders[new] = self._holders.get(new, 0) + present
            replacements[count] = new
        if replacements:
            compute(list(replacements.values()))
            for state in states:
                state["step"] = replacements.get(state["step"], state["step"])
