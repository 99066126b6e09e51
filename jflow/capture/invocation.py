"""One call of a compiled function: its arguments, beside the state that it can reach."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jflow.capture.reach import Reach, is_library
from jflow.capture.signature import is_plain
from jflow.capture.snapshot import Snapshot
from jflow.core.atoms import atom_key
from jflow.core.tensor import Tensor
from jflow.core.trees import Branch, containers, flatten
from jflow.engine.binding import binder
from jflow.engine.devices import device
from jflow.engine.scope import threads

_key = tuple.__new__  # a third of the time of its constructor


def modes() -> tuple[Any, ...]:
    """The switches that change what an op records."""
    return (
        threads.grad_enabled,
        threads.autocast,
        threads.scope.in_module,
        binder.settings,
        device.current_gpu,
    )


class Snapshots:
    """A function's snapshots: one for each combination of objects, such as modules, among its arguments."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function, self.name, self.reach = function, name, Reach()
        self.known: dict[tuple[int, ...], Snapshot] = {}
        self.sliding = True  # see `Signature.with_arguments`
        _all.add(self)

    def of(self, objects: list[Any]) -> Snapshot:
        key = tuple(map(id, objects))
        snapshot = self.known.get(key)
        if snapshot is None or snapshot.reach_size != self.reach.size() or not snapshot.refresh():
            roots = {f"<{type(each).__name__} argument {at}>": each for at, each in enumerate(objects)}
            self.known.pop(key, None)
            snapshot = Snapshot({self.name: self.function, **roots}, self.reach)
            if all(type(each).__weakrefoffset__ and not isinstance(each, Tensor) for each in objects):
                forget = self.known.pop
                snapshot.owners = [weakref.ref(each, lambda _: forget(key, None)) for each in objects]
                self.known[key] = snapshot
        return snapshot


_all: weakref.WeakSet[Snapshots] = weakref.WeakSet()


def _forget_all(phase: str, info: dict[str, int]) -> None:
    """A snapshot holds the state that it saw, which must not outlive a full collection on that account."""
    if phase == "start" and info["generation"] == 2:
        for snapshots in list(_all):
            snapshots.known.clear()


gc.callbacks.append(_forget_all)


class Key(NamedTuple):
    modes: tuple[Any, ...]
    shape: Branch | None  # how the arguments nest
    others: tuple[Any, ...]  # each leaf's value, if it is a plain one
    tensors: tuple[Any, ...]
    sliding: bool


def _classes(shape: Branch | None) -> Iterator[type]:
    """Those of the user's dataclasses and named tuples, whose attributes and methods are state."""
    if shape is not None:
        if not is_library(shape.type.__module__):
            yield shape.type
        for child in shape.children:
            yield from _classes(child)


class Invocation:
    """`tensors` are those of the state, then the arguments. Calls with one `key` and state do the same."""

    __slots__ = ("args", "first_argument", "key", "kwargs", "leaves", "sliding", "snapshot", "tensors")

    def __init__(self, snapshots: Snapshots, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs, self.sliding = args, kwargs, snapshots.sliding
        leaves, shape = self.flattened()
        self.leaves = leaves
        tensors, objects, others = [], [], []
        for leaf in leaves:
            if isinstance(leaf, Tensor):
                tensors.append(leaf)
                other: Any = Tensor if is_plain(leaf) else None
            else:
                other = atom_key(leaf)
            others.append(other)
            if other is None:
                objects.append(leaf)
        if shape is not None:
            objects += [
                cls for cls in dict.fromkeys([*_classes(shape), *map(type, tensors)]) if cls is not Tensor
            ]
        self.snapshot = snapshot = snapshots.of(objects)
        self.first_argument = len(snapshot.signature.tensors)
        self.tensors, signature = snapshot.signature.with_arguments(tensors, sliding=self.sliding)
        self.key = _key(Key, (modes(), shape, tuple(others), signature, self.sliding))

    def flattened(self) -> tuple[Any, Any]:
        if not self.kwargs and {Tensor}.issuperset(map(type, self.args)):
            return self.args, None
        leaves: list[Any] = []
        return leaves, flatten((self.args, self.kwargs), leaves)

    def containers(self) -> list[Any]:
        """The lists, dicts and dataclasses among the arguments."""
        return [*containers(self.args), *containers(tuple(self.kwargs.values()))]
