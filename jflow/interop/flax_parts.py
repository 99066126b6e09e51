"""The jflow modules that stand for the parts of a Flax module, and pass their attributes on to it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from jflow.core import trees
from jflow.core.tensor import Tensor
from jflow.engine.foreign import Constant
from jflow.nn import Module

EVAL_FLAGS = ("deterministic", "use_running_average")
_NOT_PLAIN = (nnx.Variable, nnx.Pytree, jax.Array, np.ndarray, Tensor, Module)


class Settings:
    """The Flax attributes that have been assigned to. An assignment makes a new one."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values


class FlaxPart(Module):
    """Holds the tensors, the mode and the attributes of one part of a Flax module."""

    _flax = Constant({})  # by its name here, each member's name in Flax
    _plain = Constant({})  # by their names in Flax, the members that hold no array
    _aliases: Mapping[str, Module] = {}  # parts that are registered under another name
    _settings: Settings | None = None
    _mode: bool | None = None  # until it is set, the part has the flags that it came with
    _is_settable = False

    def __init__(self, kind: str = "") -> None:
        super().__init__()
        self._kind = kind

    def expose(self, node: Any, holders: Mapping[int, Module]) -> Any:
        """Stand for `node`, once its parts and tensors are here. Returns its class and its Python state."""
        members = _members(node)
        self._is_settable = isinstance(node, nnx.Module)
        if self._is_settable:
            defaults = [name for name in dir(type(node)) if not name.startswith("_")]
            found = {name: getattr(type(node), name, None) for name in defaults}
            members = {name: each for name, each in found.items() if not hasattr(each, "__get__")} | members
        registered = {*self._modules, *self._parameter_names, *self._buffer_names}
        names = {free_name(self, name, registered): name for name in members}
        others = {own: members[name] for own, name in names.items() if own not in registered}
        self._aliases = {own: holders[id(each)] for own, each in others.items() if id(each) in holders}
        plain = {names[own]: each for own, each in others.items() if _is_plain(each)}
        vars(self)["training"] = not any(plain.get(flag) for flag in EVAL_FLAGS)
        self._plain, self._flax = Constant(plain), Constant(names)
        return type(node), tuple(plain.values())

    def __getattr__(self, name: str) -> Any:
        if name in self._aliases:
            return self._aliases[name]
        key = self._flax.value.get(name)
        if key not in self._plain.value:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if self._settings and key in self._settings.values:
            return self._settings.values[key]
        return not self._mode if key in EVAL_FLAGS and self._mode is not None else self._plain.value[key]

    def __setattr__(self, name: str, value: Any) -> None:
        key, written = self._flax.value.get(name), self._settings.values if self._settings else {}
        if name == "training":
            vars(self).update(training=value, _mode=value)
            if not written.keys().isdisjoint(EVAL_FLAGS):
                self._settings = Settings({k: each for k, each in written.items() if k not in EVAL_FLAGS})
        elif key is None or name in self._parameter_names or name in self._buffer_names:
            super().__setattr__(name, value)
        elif self._is_settable and key in self._plain.value and _is_plain(value):
            if key not in written or written[key] is not value:
                self._settings = Settings({**written, key: value})
        else:
            raise self._fixed(name)

    def _register_member(self, registry: str, name: str, value: Any, *rest: Any, **named: Any) -> None:
        is_tensor = name in self._parameter_names or name in self._buffer_names
        if name in self._flax.value and not is_tensor and vars(self).get(name, self) is not value:
            raise self._fixed(name)
        super()._register_member(registry, name, value, *rest, **named)

    def _fixed(self, name: str) -> AttributeError:
        return AttributeError(
            f"that would change the structure of the Flax module, at {name!r}; only its tensors and its "
            "plain Python attributes can be set. Change the module from unwrap(), and wrap it again"
        )

    def extra_repr(self) -> str:
        return self._kind


class FlaxDict(FlaxPart):
    """What is a dict in Flax."""

    _names: Mapping[Any, str] = {}

    def expose(self, node: Any, holders: Mapping[int, Module]) -> Any:
        source = super().expose(node, holders)
        own = {str(key): name for name, key in self._flax.value.items()}
        keys = node if isinstance(node, Mapping) else range(len(node))
        self._names = {key: own[str(key)] for key in keys}
        return source

    def __getitem__(self, key: Any) -> Any:
        return getattr(self, self._names[key])

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._names)


class FlaxList(FlaxDict):
    """What is a list or a tuple in Flax."""

    def __getitem__(self, key: Any) -> Any:
        found = range(len(self))[int(key) if isinstance(key, str) else key]
        return [self[at] for at in found] if isinstance(found, range) else getattr(self, self._names[found])

    def __iter__(self) -> Iterator[Any]:
        return iter(self[:])


def holder_for(node: Any) -> FlaxPart:
    kind = type(node).__name__ if isinstance(node, nnx.Module) else ""
    if isinstance(node, Sequence) and not hasattr(node, "_fields"):
        return FlaxList(kind)
    return FlaxDict(kind) if isinstance(node, Mapping) else FlaxPart(kind)


def follow(node: Any, path: Sequence[Any]) -> Any:
    """What is at `path`, or None inside something that only JAX can take apart."""
    for step in path:
        members = _members(node)
        node = members.get(step, members.get(str(step)))
    return node


def free_name(holder: Module, step: Any, own: Any = ()) -> str:
    """Flax may use a name that means something else in jflow, such as "type"."""
    name = str(step).replace(".", "_")
    while hasattr(holder, name) and name not in own:
        name += "_"
    return name


def _members(node: Any) -> dict[Any, Any]:
    if isinstance(node, nnx.Variable):
        return {}
    if isinstance(node, Mapping | Sequence) and not isinstance(node, nnx.Pytree):
        if hasattr(node, "_fields"):
            return dict(zip(node._fields, node))
        return dict(node.items() if isinstance(node, Mapping) else enumerate(node))
    attributes = getattr(node, "__dict__", {})
    return {name: each for name, each in attributes.items() if not name.startswith("_pytree__")}


def _is_plain(value: Any) -> bool:
    leaves: list[Any] = []
    trees.flatten(value, leaves)
    return not any(isinstance(leaf, _NOT_PLAIN) for leaf in leaves)
