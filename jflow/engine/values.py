"""Immutable values, and their signatures."""

from __future__ import annotations

import math
import sys
from itertools import count
from typing import TYPE_CHECKING, Any, ClassVar
from weakref import WeakSet, WeakValueDictionary

import numpy as np

from jflow.engine import devices
from jflow.engine.errors import LostTensorError

if TYPE_CHECKING:
    from jflow.engine.capture import Capture
    from jflow.engine.graph import Graph
    from jflow.engine.levels import Level

# The reference count that `map(sys.getrefcount, objects)` gives for an object that only the list holds.
(UNREACHABLE,) = map(sys.getrefcount, [object()])

births = count()


class Spec:
    """A shape, a dtype and a placement. Specs are interned, so they compare and hash by identity."""

    __slots__ = ("__weakref__", "device", "dtype", "nbytes", "shape", "size")
    shape: tuple[int, ...]
    dtype: np.dtype
    device: devices.device
    size: int
    nbytes: int
    _interned: ClassVar[WeakValueDictionary[tuple[Any, ...], Spec]] = WeakValueDictionary()

    def __new__(cls, shape: tuple[int, ...], dtype: np.dtype, device: devices.device) -> Spec:
        key = shape, dtype, device
        self = cls._interned.get(key)
        if self is None:
            self = super().__new__(cls)
            self.shape, self.dtype, self.device = tuple(shape), dtype, device
            self.size = math.prod(shape)
            self.nbytes = self.size * dtype.itemsize
            self = cls._interned.setdefault(key, self)
        return self

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Value:
    """An array that never changes. It is pending in `graph`, or held in `array`, `host` or both, or lost.

    Tensors and the tape hold values. Whether anything still does decides what a program computes, and
    which buffers it may reuse.
    """

    host: Any = None  # a NumPy array
    launch = 0  # the number of the launch that made it
    unseen = False  # the recorder must look at it before a graph may use it
    sent = False  # `host` has travelled with a launch before
    borrowed = False  # `host` is memory that may change: use it at once, or call `snapshot`
    error: str | None = None
    capture: Capture | None = None  # it is pending there, and in no graph yet
    born = -1  # when it was made from host data
    level: Level | None = None  # the transform that it belongs to: see `levels.Lifted`
    lent: Any = None  # the array, on the same buffer, that JAX code outside was given or gave
    was_peeked = False  # NumPy may have a view of `array`
    sbp: Any = None  # how a global value is spread. While it is pending, None leaves that to XLA

    def __init__(self, spec: Spec, graph: Graph | None = None) -> None:
        self.spec = spec
        self.graph = graph
        self.array: Any = None  # a JAX array

    @staticmethod
    def from_host(array: Any, placement: devices.device = devices.CPU, *, borrowed: bool = False) -> Value:
        value = Value(Spec(array.shape, array.dtype, placement))
        value.host, value.unseen, value.borrowed, value.born = array, True, borrowed, next(births)
        return value

    @staticmethod
    def from_jax(array: Any, placement: devices.device) -> Value:
        value = Value(Spec(array.shape, array.dtype, placement))
        value.array, value.unseen = array, True
        return value

    def snapshot(self) -> Value:
        if self.borrowed:
            self.host, self.borrowed = self.host.copy(), False
        return self

    def lose(self, cause: str) -> None:
        self.graph = self.array = self.host = self.lent = None
        self.error, self.unseen = cause, True

    def check(self) -> None:
        if self.capture is not None:
            self.capture.abandon("has a tensor's value needed before it returns")
        if self.error is not None:
            raise LostTensorError(
                f"this tensor was lost, because the work that makes it failed: {self.error}. "
                "Compute it again, or reload it from a checkpoint"
            )


# The values whose buffer something outside the engine may hold. No launch donates them.
shared: WeakSet[Value] = WeakSet()


class Numbers(list[Any]):
    """The Python numbers of one call. Like a value, it is an input of the program, known by its identity.

    So a gradient shares the numbers of its forward call, and XLA can merge the work that they repeat.
    """

    __hash__ = object.__hash__  # type: ignore[assignment]
    graph = sbp = None
    unseen = False
