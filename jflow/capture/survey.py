"""A walk over the Python state that a compiled function can reach."""

from __future__ import annotations

import array
import contextlib
import inspect
import io
import os
import random
import sys
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextvars import ContextVar
from functools import lru_cache, partial
from numbers import Real
from operator import setitem
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import jax
import numpy as np

from jflow.capture.reach import Reach, is_library, package_of
from jflow.core.atoms import Identity, atom_key
from jflow.core.tensor import Tensor
from jflow.engine.random import RandomState
from jflow.engine.replay import Unreplayable
from jflow.nn import Module
from jflow.optim.optimizer import ParamGroup

PLACE_LIMIT = 100_000
ARRAY_LIMIT = 2**20  # bytes of one NumPy array that are compared at each call
MISSING: Any = object()
_HEAP_TYPE = 1 << 9  # in a class's flags: it is written in Python
_ENGINE = ("jflow.engine.", "jflow.ops.")
_WRAPPED = {
    MethodType: ("__func__", "__self__"),
    BuiltinMethodType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    jax.custom_vjp: ("fun", "fwd", "bwd"),
    jax.custom_jvp: ("fun", "jvp"),
    partial: ("func", "args", "keywords"),
    jax.tree_util.Partial: ("func", "args", "keywords"),
}


class Wrapper:
    """Only its `__wrapped__` is state."""

    __wrapped__: Any = None


class Place(NamedTuple):
    """Somewhere that a value is kept."""

    path: str
    assign: Callable[[Any], None] | None
    is_setting: bool = False  # an optimizer's number, which a replay reads for itself


def setting_key(value: Any) -> Any:
    """All that a replay assumes of an optimizer's number, or None if `value` is something else."""
    if isinstance(value, Real) and not isinstance(value, bool):
        return Real, value == 0
    if type(value) is tuple and value and all(parts := tuple(map(setting_key, value))):
        return parts
    return None


def _contents(cell: CellType) -> Any:
    with contextlib.suppress(ValueError):
        return cell.cell_contents
    return MISSING


@lru_cache(maxsize=256)
def _traits(cls: Any) -> tuple[list[str], bool]:
    """Its slots, and whether it derives from one of jflow's classes, whose code may use any attribute."""
    members = [member for base in cls.__mro__ if "__slots__" in vars(base) for member in vars(base).items()]
    slots = [name for name, slot in members if isinstance(slot, MemberDescriptorType) and name != "_compiled"]
    return slots, any(package_of(base.__module__) == "jflow" for base in cls.__mro__)


@lru_cache(maxsize=256)
def _is_open(cls: Any) -> bool:
    """Whether a library's code, which `Reach` does not follow, may read any of its attributes."""
    is_layer = any(package_of(base.__module__) in ("flax", "optax") for base in cls.__mro__)
    return is_layer or jax.tree_util.is_tree_node(cls)


class Survey:
    """`facts` describe the state without naming any tensor's elements, or which object is which.

    The rest says where to look to see, quickly, whether anything has changed.
    """

    def __init__(self, roots: Mapping[str, Any], reach: Reach) -> None:
        self.reach = reach
        self.facts: list[tuple[str, Any]] = []
        self.tensors: list[Tensor] = []
        self.model: dict[str, str] = {}  # what each module and parameter is, by path
        self.sources: list[Any] = []  # what a replay asks for numbers: see `Capture.live`
        self.views: list[Collection[Any]] = []  # live ones, whose items are places
        self.getters: list[Callable[[], Any]] = []
        self.view_places: list[Place] = []
        self.getter_places: list[Place] = []
        self.keys: list[Collection[Any]] = []
        self.sized: list[Collection[Any]] = []
        self.instances: list[Any] = []  # whose `__class__` may be assigned to
        self.arrays: list[Any] = []
        self.streams: list[Any] = []  # Python's and NumPy's generators
        self.large_array: str | None = None
        self.iterator: str | None = None
        self.visits: Counter[int] = Counter()
        self._seen: dict[int, tuple[int, Any]] = {}
        self._waiting: deque[tuple[str, Any, bool]] = deque(
            (name, root, True) for name, root in roots.items()
        )
        for namespace, names in list(reach.namespaces.values()):
            for name in names:
                self._look_up("", namespace, name, runs=True)
        while self._waiting:
            path, value, runs = self._waiting.popleft()
            self.facts.append((path, atom_key(value) or self._visit(path, value, runs)))
        del self._seen

    def _visit(self, path: str, value: Any, runs: bool) -> Any:
        """What `value` itself is. Its parts join the queue. With `runs`, a function is taken to be called."""
        self.visits[id(value)] += 1
        if id(value) in self._seen and type(value) is not tuple:
            return "the same as", self._seen[id(value)][0]
        self._seen[id(value)] = len(self.facts), value
        cls = type(value)
        if issubclass(cls, Module):
            own = {f"{path}.{name}": repr(each._spec) for name, each in value.named_parameters(recurse=False)}
            self.model |= {path: cls.__name__, **own}
        if isinstance(value, Tensor):
            return self._tensor(path, value)
        if isinstance(value, FunctionType):
            return self._function(path, value, runs)
        if isinstance(value, type | ModuleType):
            return self._namespace(value)
        if isinstance(value, np.ndarray | bytearray | array.array):
            return self._array(path, value)
        if isinstance(value, Wrapper) or cls in _WRAPPED:
            parts = _WRAPPED.get(cls, ("__wrapped__",))
            self._waiting.extend((path, getattr(value, part, None), runs) for part in parts)
            return cls, getattr(value, "__name__", None)
        if isinstance(value, RandomState | ParamGroup):
            self.sources.append(value)
            return cls, isinstance(value, ParamGroup) and self._mapping(path, value.data, settings=True)
        if isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
            self.streams.append(value)
        elif isinstance(value, weakref.ref):
            self._watch(f"{path}()", value, None, runs)
            return cls
        elif isinstance(value, ContextVar):
            self._watch(f"{path}.get()", partial(value.get, MISSING), None, runs)
        elif isinstance(value, threading.local):
            for name in sorted(self.reach.attributes):
                self._watch(f"{path}.{name}", partial(getattr, value, name, MISSING), None, runs)
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self.iterator = path
        elif not cls.__module__.startswith(_ENGINE):
            return self._instance(path, value)
        return Identity(value)

    def _tensor(self, path: str, tensor: Tensor) -> Any:
        self.tensors.append(tensor)
        hooks = []
        if hasattr(tensor, "_leaf"):
            leaf = tensor._leaf
            leaf.hooks = {} if leaf.hooks is None else leaf.hooks
            hooks = [self._mapping(f"{path}'s hooks", each) for each in (leaf.hooks, leaf.after)]
        return Tensor, self._mapping(path, vars(tensor), dotted=True), *hooks

    def _function(self, path: str, function: FunctionType, runs: bool) -> Any:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            self._watch(name, partial(_contents, cell), partial(setattr, cell, "cell_contents"), runs)
        if is_library(function.__globals__.get("__name__")):
            if function is os.getenv:
                self._waiting.append(("os.environ", os.environ, False))
            return Identity(function.__code__)
        if runs:
            self.reach.add(function.__code__, function.__globals__)
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            self._watch(f"{path}.{name}", partial(getattr, function, name), None, runs)
        self._named(path, vars(function))
        return FunctionType, id(function.__globals__)

    def _namespace(self, owner: type | ModuleType) -> Any:
        if isinstance(owner, ModuleType):
            if owner is not sys:  # everything can be reached from there
                self._named(owner.__name__, vars(owner), is_library(owner.__name__))
        elif owner.__flags__ & _HEAP_TYPE and not owner.__module__.startswith("jflow.core"):
            self.sized.append(vars(owner))
            for name, value in vars(owner).items():
                code = (
                    getattr(inspect.unwrap(value), "__code__", None)
                    if isinstance(value, FunctionType)
                    else None
                )
                has_run = id(code) in self.reach.codes
                if has_run or self._may_read(name, value, is_library(owner.__module__)):
                    read = partial(vars(owner).get, name, MISSING)
                    runs = self.reach.is_thorough or name in ("forward", "__call__")
                    self._watch(f"{owner.__name__}.{name}", read, partial(setattr, owner, name), runs)
            self._waiting.extend((base.__name__, base, False) for base in owner.__bases__)
        return owner

    def _array(self, path: str, buffer: Any) -> Any:
        elements = np.asarray(buffer)
        if elements.nbytes > ARRAY_LIMIT:
            self.large_array = path
            return Identity(buffer), elements.dtype, elements.shape
        self.arrays.append(buffer)
        if elements.dtype == object:
            self._sequence(path, tuple(elements.flat))
        return elements.dtype, elements.shape, elements.tobytes()

    def _instance(self, path: str, value: Any) -> Any:
        cls: Any = type(value)
        items = None
        if isinstance(value, dict | MappingProxyType):
            items = self._mapping(path, value)
        elif isinstance(value, tuple | frozenset | list | deque | set):
            items = self._sequence(path, value)
        if cls.__flags__ & _HEAP_TYPE:
            self._waiting.append((cls.__name__, cls, False))
            if cls.__weakrefoffset__ and (isinstance(value, Module) or not is_library(cls.__module__)):
                self.instances.append(weakref.proxy(value))
        slots, is_ours = _traits(cls)
        for name in slots:
            read = partial(getattr, value, name, MISSING)
            self._watch(f"{path}.{name}", read, partial(object.__setattr__, value, name), True)
        attributes = getattr(value, "__dict__", None)
        if not isinstance(attributes, dict):
            return (cls, items) if slots or items is not None else Identity(value)
        is_foreign = is_library(cls.__module__) and not isinstance(value, Mapping)
        if is_ours or (is_library(cls.__module__) and not is_foreign):
            return cls, items, self._mapping(path, attributes, dotted=True)
        everything = self.reach.is_reflective and (not is_foreign or cls.__name__.endswith("Namespace"))
        if everything or hasattr(cls, "__getattr__") or _is_open(cls):
            return cls, items, self._mapping(path, attributes, dotted=True)
        self._named(path, attributes, is_foreign and not cls.__name__.endswith("Namespace"))
        is_plain = not is_foreign or items is not None or cls.__name__.endswith("Namespace")
        return (cls, items) if is_plain else Identity(value)

    def _mapping(self, path: str, mapping: Any, dotted: bool = False, settings: bool = False) -> Any:
        self.sized.append(mapping)
        if not mapping:
            return ()
        self._count(path, mapping)
        self.views.append(mapping.values())
        for position, (key, value) in enumerate(mapping.items()):
            shown = f".{key}" if dotted else f"[{key!r}]" if atom_key(key) else f"[key {position}]"
            fact = settings and key not in self.reach.settings and setting_key(value)
            self.view_places.append(Place(path + shown, partial(setitem, mapping, key), bool(fact)))
            if fact:
                self.facts.append((path + shown, fact))
            else:
                self._waiting.append((path + shown, value, True))
        if all(type(key) is str for key in mapping):
            self.keys.append(mapping.keys())
            return tuple(mapping)
        return self._sequence(f"{path}'s keys", mapping.keys())

    def _sequence(self, path: str, items: Collection[Any]) -> int:
        self._count(path, items)
        paths = [f"{path}[{position}]" for position in range(len(items))]
        self._waiting.extend((each, item, True) for each, item in zip(paths, items))
        if not isinstance(items, tuple | frozenset):
            self.sized.append(items)
            self.views.append(items)
            assigns = isinstance(items, list | deque)
            self.view_places += [
                Place(each, partial(setitem, items, at) if assigns else None) for at, each in enumerate(paths)
            ]
        return len(items)

    def _may_read(self, name: str, value: Any, in_library: bool) -> bool:
        if self.reach.names(name, value):
            return True
        is_open = self.reach.is_reflective and not in_library and not name.startswith("_")
        return is_open and not (callable(value) or isinstance(value, ModuleType))

    def _named(self, path: str, attributes: dict[str, Any], in_library: bool = False) -> None:
        if not in_library:
            self.sized.append(attributes)
            self.keys.append(attributes.keys())
        for name in [name for name, value in attributes.items() if self._may_read(name, value, in_library)]:
            self._look_up(f"{path}.", attributes, name, runs=True)

    def _look_up(self, prefix: str, namespace: dict[str, Any], name: str, runs: bool) -> None:
        self._watch(
            prefix + name, partial(namespace.get, name, MISSING), partial(setitem, namespace, name), runs
        )

    def _watch(self, path: str, read: Callable[[], Any], assign: Any, runs: bool) -> None:
        self.getters.append(read)
        self.getter_places.append(Place(path, assign))
        self._waiting.append((path, read(), runs))

    def _count(self, path: str, items: Collection[Any]) -> None:
        if len(self.facts) + len(self._waiting) + len(items) > PLACE_LIMIT:
            raise Unreplayable(
                f"can reach more than {PLACE_LIMIT:,} Python values, at {path}, which are too many to check"
            )
