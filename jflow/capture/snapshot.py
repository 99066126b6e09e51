"""The state that a compiled function can reach, and the check at each call that it is still so."""

from __future__ import annotations

import random
from collections.abc import Mapping
from itertools import chain, compress, count
from operator import attrgetter, call, is_not
from typing import Any

import numpy as np

from jflow.capture.reach import Reach
from jflow.capture.signature import Signature, is_plain
from jflow.capture.survey import Survey, setting_key
from jflow.core.random import default_generator
from jflow.core.tensor import Tensor

_flat, _class = chain.from_iterable, attrgetter("__class__")


class Snapshot:
    def __init__(self, roots: Mapping[str, Any], reach: Reach) -> None:
        self.reach_size = -1
        while self.reach_size != reach.size():  # a survey finds code, whose names widen the next
            self.reach_size = reach.size()
            self.survey = survey = Survey({**roots, "the default generator": default_generator._state}, reach)
        self.places = survey.view_places + survey.getter_places
        self.facts, self.signature = tuple(survey.facts), Signature(survey.tensors)
        self.values = self._read()
        self._empty = [each for each in survey.sized if not each]
        self._filled = [each for each in survey.sized if each]
        self._outline = self._read_outline()
        self.owners: list[Any] = []  # weak references, whose callbacks drop it
        self.plans: Any = None  # those for this state and signature, which their owner looks up once

    def _read(self) -> list[Any]:
        return [*_flat(self.survey.views), *map(call, self.survey.getters)]

    def _read_outline(self) -> list[Any]:
        survey = self.survey
        classes, contents = (
            map(_class, survey.instances),
            map(np.ndarray.tobytes, map(np.asarray, survey.arrays)),
        )
        return [*map(len, self._filled), *_flat(survey.keys), *classes, *contents]

    def changes(self) -> dict[int, Any] | None:
        """The places that hold another object now, or None if more than that has changed."""
        if any(self._empty) or self._read_outline() != self._outline:
            return None
        now = self._read()
        if not any(map(is_not, now, self.values)):
            return {}
        return {at: now[at] for at in compress(count(), map(is_not, now, self.values))}

    def refresh(self) -> bool:
        """Take in new tensors and learning rates. False if the facts may no longer hold."""
        changes = self.changes()
        if changes is None or (changes and not all(map(self._take, changes, changes.values()))):
            return False
        signature = self.signature
        if not signature.holds():
            if signature.has_other_leaves():
                return False
            self.signature = Signature(signature.tensors)
            if self.signature.key != signature.key:
                self.plans = None
        return True

    def _take(self, at: int, new: Any) -> bool:
        old, signature = self.values[at], self.signature
        if self.places[at].is_setting:
            if setting_key(new) != setting_key(old):
                return False
        elif isinstance(old, Tensor) and isinstance(new, Tensor) and is_plain(old) and is_plain(new):
            if hasattr(new, "_leaf") or id(new) in signature.positions or self.survey.visits[id(old)] > 1:
                return False
            signature.replace(old, new)
            self.survey.visits.pop(id(new), None)
        else:
            return False
        self.values[at] = new
        return True

    def random_states(self) -> str:
        """It changes when the function draws from Python's or NumPy's generators."""
        own = [
            each.getstate() if isinstance(each, random.Random) else getattr(each, "bit_generator", each)
            for each in self.survey.streams
            if not isinstance(each, random.SystemRandom)
        ]
        states = [
            each.get_state() if hasattr(each, "get_state") else getattr(each, "state", each) for each in own
        ]
        return repr(states)
