"""Inside `vmap` a sample shares its elements with the argument, as a view would."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from jflow.core.layout import Layout
from jflow.core.mutation import assign, is_leaf_or_its_view
from jflow.core.nesting import tracked
from jflow.core.storage import Storage
from jflow.core.tensor import Tensor, on_storage, wrap
from jflow.core.viewing import relative_of
from jflow.engine.levels import clock
from jflow.engine.tape import Edge, Tracked
from jflow.engine.values import Value


class Window(Storage):
    """One sample of `part`. Until `close`, a write to either is seen through the other."""

    def __init__(self, part: Tensor, level: Any, value: Value) -> None:
        self.spec, self.memory, self.epoch = value.spec, None, clock.epoch
        self.part: Any = part.detach()
        self.level, self._value = level, value
        self._seen = part._storage.value, level.writes

    @property
    def value(self) -> Value:
        if self.part is not None:
            storage, writes = self.part._storage, self.level.writes  # memory that NumPy shares has no value
            if self._seen[0] is not storage.value or (storage.value is None and self._seen[1] != writes):
                self._value = self.level.sample(self.part._read())
                self._seen = storage.value, writes
        return self._value

    @value.setter
    def value(self, new: Value) -> None:
        if self.part is not None:
            assign(self.part, wrap(self.level.whole(new)).clone())
            self.level.writes += 1
        self._value = new

    def close(self) -> None:
        self._value, self.part, self._seen = self.value, None, (None, 0)


class Input:
    """A mapped argument, which the function may change in place."""

    def __init__(self, part: Tensor, level: Any) -> None:
        value, self.edge = level.admit(*tracked(part))
        self.part, self.window = part, Window(part, level, value)
        self.sample = on_storage(self.window, None)
        self.sample._edge = self.edge
        self.family = self.sample._relatives()
        self.family.is_frozen = bool(self.edge) and is_leaf_or_its_view(part)

    def taped_change(self, others: Iterable[Any]) -> Tracked | None:
        """Its new value and history, if it has another. `others` are what else the function can use."""
        if self.family.edge is self.edge:
            return None
        if any(isinstance(other, Tensor) and _overlap(self.part, other) for other in others):
            raise RuntimeError(
                "vmap cannot differentiate an in-place change to an argument that overlaps another tensor; "
                "clone() one of them"
            )
        return self.window.value, self.family.edge


def _overlap(first: Tensor, second: Tensor) -> bool:
    if first._storage is not second._storage:
        return False
    room = np.empty(first._storage.spec.size, bool)  # never touched
    one, other = (
        np.ndarray(each.shape, bool, room, each.offset, each.strides)
        for each in (first._geometry, second._geometry)
    )
    return np.shares_memory(one, other)


def as_view(whole: Tensor, inner: Layout, edge: Edge | None) -> Tensor | None:
    """The view of `whole` that has the elements in `inner` of each sample, if strides can express it."""
    outer = whole._geometry
    sample = outer.keep(range(1, len(outer.shape)))
    if 0 in outer.shape or 0 in inner.shape:
        return None
    sample = sample.reshape((int(np.prod(sample.shape)),)) or sample
    moves = [stride if size > 1 else 0 for size, stride in zip(inner.shape, inner.strides)]
    start, *steps = np.transpose(np.unravel_index([inner.offset, *moves], sample.shape))
    if any(start + sum((size - 1) * step for size, step in zip(inner.shape, steps)) >= sample.shape):
        return None
    offset, *strides = (int(each @ sample.strides) for each in (start, *steps))
    layout = Layout(
        (outer.shape[0], *inner.shape),
        (outer.strides[0], *strides),
        outer.offset + offset,
        outer.is_reshaped or inner.is_reshaped,
    )
    view = relative_of(whole.detach() if edge is None and whole.requires_grad else whole, layout)
    view._edge = edge
    return view
