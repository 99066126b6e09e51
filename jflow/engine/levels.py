"""Transforms that are in force. Each has values of its own, and decides what a call on them records."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self

from jflow.engine.values import Numbers, Spec, Value

if TYPE_CHECKING:
    from jflow.engine.calls import Call
    from jflow.engine.devices import device
    from jflow.engine.random import RandomState


class Stack(threading.local):
    def __init__(self) -> None:
        self.levels: list[Level] = []  # outermost first


class Clock:
    """How many levels have been made. A storage notes it, which tells the levels that it is older than."""

    __slots__ = ("epoch",)

    def __init__(self) -> None:
        self.epoch = 0


stack, clock = Stack(), Clock()


class Level:
    """It is in force inside a `with` block, which a backward pass may enter again."""

    name: str
    random: RandomState | None = None  # it takes the place of every generator
    is_per_device = False  # it is the outermost level, takes every call, and lets tensors of any devices meet

    def __init__(self) -> None:
        self.epoch = clock.epoch = clock.epoch + 1

    def __enter__(self) -> Self:
        stack.levels.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        stack.levels.pop()

    def record(self, call: Call, values: list[Value], numbers: Numbers | None) -> list[Value]:
        """The outputs of `call`, when some of `values` are this level's and none is an inner one's."""
        raise NotImplementedError

    def move(self, value: Any, target: device) -> Value:
        raise NotImplementedError

    def key(self, drawn: tuple[Any, Any]) -> tuple[Any, Any]:
        """The random key to use here, in place of the one `drawn` outside."""
        raise NotImplementedError

    def admit_write(self, epoch: int) -> None:
        """Refuse to let a storage of that epoch carry one of this level's values out of it."""
        if epoch < self.epoch:
            raise self.unwritable()

    def store(self, storage: Any, value: Any) -> Value:
        """What a storage is to hold when it is given one of this level's values."""
        return value

    def accumulates(self, leaf: Any) -> None:
        """A tensor is about to add one of this level's values to its `.grad`."""
        self.admit_write(leaf._storage.epoch)

    def rebinds(self, tensor: Any, other: Any) -> None:
        """A tensor is about to take the storage of `other`, which holds one of this level's values."""

    def confines(self, value: Value) -> bool:
        """Whether one of its values cannot simply be read."""
        return True

    def unreadable(self) -> str:
        raise NotImplementedError

    def unwritable(self) -> RuntimeError:
        raise NotImplementedError


class Lifted(Value):
    """A value that means something only at its level, and has no elements to read."""

    level: Level
    unseen = True

    def __init__(self, spec: Spec, level: Level) -> None:
        super().__init__(spec)
        self.level = level

    def check(self) -> None:
        if self.level in stack.levels:
            raise RuntimeError(self.level.unreadable())
        raise RuntimeError(
            f"this tensor was made inside {self.level.name}, and means nothing outside it; "
            "return it from the function instead of keeping it"
        )


def innermost(values: Sequence[Value]) -> Level | None:
    """The level that a call on `values` is for, if any."""
    for level in reversed(stack.levels):
        if level.is_per_device:
            return level
        for value in values:
            if value.level is level:
                return level
    return None


def is_per_device() -> bool:
    """Whether this is code that every device runs."""
    return bool(stack.levels) and stack.levels[0].is_per_device


@contextmanager
def suspended() -> Iterator[None]:
    """In this block, no level is in force."""
    levels, stack.levels = stack.levels, []
    try:
        yield
    finally:
        stack.levels = levels
