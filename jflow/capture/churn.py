"""Noticing a compiled function whose signature never comes back, and saying what keeps changing."""

from __future__ import annotations

from itertools import zip_longest
from typing import Any

from jflow.capture.invocation import Invocation

PATIENCE = 8  # new signatures in a row, beyond those that there is a reason to expect
LONGEST_REST = 256  # calls


class Churn:
    def __init__(self) -> None:
        self.run = 0  # new signatures since the last replay
        self.rest = 0  # calls to let pass unchecked, since looking at a changed state takes time
        self.is_hopeless = False
        self._facts: Any = ()
        self._key: Any = None

    def note(self, invocation: Invocation, size: int, instances: int) -> str:
        """Count a new signature, and say how it differs from the last, to complete "the function ..."."""
        facts, key = invocation.snapshot.facts, invocation.key
        path = next((now or then for now, then in zip_longest(facts, self._facts) if now != then), [None])[0]
        before, self._facts, self._key = self._key, facts, key
        self.run += 1
        excess = self.run - PATIENCE - (instances if path else size)
        self.is_hopeless = excess > 0
        if before is None:
            return "is called for the first time"
        if path:
            self.rest = min(2 * excess**2, LONGEST_REST) if self.is_hopeless else 0
            return f"finds {path} changed"
        for now, then in zip(key.others, before.others):
            if now != then and isinstance(now, tuple) and isinstance(then, tuple):
                return f"is given {now[1]} in place of {then[1]} (a number that varies can be a tensor)"
        if key.modes != before.modes:
            return "is called with another grad mode, autocast or precision"
        return f"is given tensors of other shapes, overlaps or gradients (it keeps size={size} signatures)"
