"""Flax NNX modules in jflow models, and jflow modules in Flax models."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jflow.capture.traces import Traces
from jflow.core import factories
from jflow.core.foreign import Arguments, restored, storable
from jflow.core.random import default_generator
from jflow.engine.foreign import Constant
from jflow.interop.flax_parts import EVAL_FLAGS, FlaxPart, Settings, follow, free_name, holder_for
from jflow.nn import Module, Parameter
from jflow.pure import functional, set_modes

__all__ = ["FromFlax", "ToFlax"]

_Path = tuple[Any, ...]


class _Blueprint(NamedTuple):
    """An NNX module without its arrays."""

    graph: Any
    tree: Any  # of the state that tensors hold
    places: list[tuple[_Path, int]]  # of each tensor: its variable, and which of that variable's arrays
    dtypes: list[Any]
    random_state: Any
    parts: list[_Path]  # the modules, outermost first

    def build(self, arrays: Sequence[Any], modes: Sequence[Any], settings: Sequence[Any]) -> Any:
        """Each part has a mode, or None to keep the flags that it came with, and `Settings` or None."""
        state = self.tree.unflatten(map(restored, arrays, self.dtypes))
        module = nnx.merge(self.graph, state, self.random_state, copy=True)
        parts = [follow(module, path) for path in self.parts]
        flags = [*map(_flags, parts)]
        for part, training in zip(parts, modes):
            if training is not None:
                part.train() if training else part.eval()
        for part, training, own, written in zip(parts, modes, flags, settings):
            for name, value in (
                (own if training is None else {}) | (written.values if written else {})
            ).items():
                setattr(part, name, value)
        return module


def _flags(part: nnx.Module) -> dict[str, Any]:
    """One that Flax has left open follows the mode that the part starts in."""
    flags = {name: getattr(part, name) for name in EVAL_FLAGS if hasattr(part, name)}
    return {name: any(flags.values()) if flag is None else flag for name, flag in flags.items()}


class FromFlax(FlaxPart):
    """A jflow module that computes what the NNX `module` does, from a copy of its variables.

    Each `nnx.Param` is a parameter and any other variable a buffer, under its path in `module`. Random
    keys come from jflow's generator.
    """

    def __init__(self, module: nnx.Module) -> None:
        if not isinstance(module, nnx.Module):
            raise TypeError(
                f"expected a flax.nnx.Module, not {type(module).__name__}; "
                "flax.nnx.bridge.ToNNX makes one of a Linen module"
            )
        super().__init__(type(module).__name__)
        graph, *states = nnx.split(module, nnx.RngState, ...)
        random_state, state = states
        found = sorted(nnx.iter_modules(module), key=lambda each: len(each[0]))
        holders: dict[_Path, tuple[str, FlaxPart]] = {(): ("", self)}
        prefixes = [_holder(module, path, holders)[0] for path, _ in found]
        self._mode_names = Constant([f"{prefix}_mode" for prefix in prefixes])
        self._setting_names = Constant([f"{prefix}_settings" for prefix in prefixes])
        self._tensor_names = Constant([])
        places, dtypes = [], []
        for path, variable, position, array in _arrays(state):
            is_one_of_many = len(jax.tree.leaves(variable)) > 1
            steps = [*path, position] if is_one_of_many else path
            prefix, holder = _holder(module, tuple(steps[:-1]), holders)
            name = free_name(holder, steps[-1])
            tensor = factories.tensor(np.asarray(storable(array)))
            if isinstance(variable, nnx.Param):
                holder.register_parameter(name, Parameter(tensor, jnp.issubdtype(array.dtype, jnp.inexact)))
            else:
                holder.register_buffer(name, tensor)
            self._tensor_names.value.append(prefix + name)
            places.append((path, position))
            dtypes.append(array.dtype)
        tree, parts = jax.tree.structure(state), [path for path, _ in found]
        random_state = jax.tree.map(jnp.copy, random_state)
        self._blueprint = Constant(_Blueprint(graph, tree, places, dtypes, random_state, parts))
        by_identity = {id(part): holders[path][1] for path, part in found}
        sources = [holder.expose(follow(module, path), by_identity) for path, (_, holder) in holders.items()]
        self._traces = Traces(tuple(sources), self._kind)

    def _read(self, names: Constant) -> tuple[Any, ...]:
        return attrgetter(*names.value, "training", "training")(self)[:-2]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.call_method("__call__", *args, **kwargs)

    def call_method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the Flax module, such as "encode", as one op."""
        blueprint, modes = self._blueprint.value, self._read(self._mode_names)
        settings = self._read(self._setting_names)
        draws = blueprint.random_state or any(
            isinstance(each, nnx.Rngs) for each in (*args, *kwargs.values())
        )
        arguments = Arguments((default_generator if draws else None, *args), kwargs)
        return self._traces.apply(
            partial(_call, blueprint, name, modes, settings),
            arguments,
            self._read(self._tensor_names),
            key=(name, modes, bytes(map(bool, settings))),
            reads=[*filter(None, settings)],
        )

    def unwrap(self) -> nnx.Module:
        """A new NNX module, with this one's present values and mode."""
        arrays = [jnp.array(tensor._fetch()) for tensor in self._read(self._tensor_names)]
        return self._blueprint.value.build(arrays, *map(self._read, (self._mode_names, self._setting_names)))


def _holder(module: Any, path: _Path, holders: dict[_Path, tuple[str, FlaxPart]]) -> tuple[str, FlaxPart]:
    """The prefix of the names at `path`, and the part there, which is made if need be."""
    if path not in holders:
        prefix, parent = _holder(module, path[:-1], holders)
        name, holder = free_name(parent, path[-1]), holder_for(follow(module, path))
        parent.add_module(name, holder)
        holders[path] = f"{prefix}{name}.", holder
    return holders[path]


def _arrays(state: Any) -> Iterator[tuple[_Path, Any, int, Any]]:
    """Each array in the order of the state's tree, after its variable's path, that variable and its place."""
    for path, variable in nnx.to_flat_state(state):
        for position, array in enumerate(jax.tree.leaves(variable)):
            yield path, variable, position, array if isinstance(array, jax.Array) else jnp.asarray(array)


def _call(
    blueprint: _Blueprint,
    method: str,
    modes: Sequence[bool | None],
    settings: Sequence[Settings | None],
    arrays: Any,
    key: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    module = blueprint.build(arrays, modes, settings)
    streams = [each for each in (*args, *kwargs.values()) if isinstance(each, nnx.Rngs)]
    keys = [node for _, node in nnx.iter_graph([module, *streams]) if isinstance(node, nnx.RngKey)]
    for at, variable in enumerate(keys):
        variable.set_value(jax.random.split(jax.random.fold_in(key, at), variable.shape))

    def read() -> list[Any]:
        now = {(path, position): array for path, _, position, array in _arrays(nnx.state(module))}
        return [now[place] for place in blueprint.places]

    before = read()
    result = getattr(module, method)(*args, **kwargs)
    return result, {at: storable(new) for at, (new, old) in enumerate(zip(read(), before)) if new is not old}


class Frozen(nnx.Variable):
    """A parameter that needs no gradient, so that `nnx.grad` and `nnx.Optimizer` pass it by."""


class ToFlax(nnx.Module):
    """An NNX module that computes what the jflow `module` does, from a copy of its tensors.

    Each parameter is an `nnx.Param` in `params` and each buffer an `nnx.BatchStat` in `buffers`, under its
    `state_dict` key. A module that draws random numbers, as dropout does, needs `rngs`.
    """

    def __init__(self, module: Module, *, rngs: nnx.Rngs | None = None) -> None:
        if not isinstance(module, Module):
            raise TypeError(f"expected a jflow.nn.Module, not {type(module).__name__}")
        apply, (params, buffers) = functional(module)
        self._apply = nnx.static(apply)
        kinds = {
            name: nnx.Param if each.requires_grad else Frozen for name, each in module.named_parameters()
        }
        self.params = nnx.data({name: kinds[name](array) for name, array in params.items()})
        self.buffers = nnx.data({name: nnx.BatchStat(array) for name, array in buffers.items()})
        stream = next((name for name in ("dropout", "default", *(rngs or ())) if name in (rngs or ())), None)
        self.rngs = nnx.data(rngs[stream].fork() if rngs and stream else None)
        self.deterministic = not module.training
        self._first_modes = nnx.static(tuple(part.training for part in module.modules()))
        _originals.add(self)

    def _modes(self) -> bool | tuple[bool, ...]:
        """In the mode that it came in, the module keeps those of its parts, such as a frozen batch norm's."""
        return self._first_modes if self._first_modes[0] != self.deterministic else not self.deterministic

    def _state(self) -> tuple[dict[str, Any], ...]:
        return tuple(
            {name: each.get_value() for name, each in part.items()} for part in (self.params, self.buffers)
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        key = None if self.rngs is None else self.rngs()
        output, (_, buffers) = self._apply.call(self._state(), args, kwargs, key=key, training=self._modes())
        for name, variable in self.buffers.items():
            if buffers[name] is not variable.get_value():
                variable.set_value(buffers[name])
        return output

    def set_view(self, deterministic: bool | None = None, use_running_average: bool | None = None) -> None:
        """Follow `nnx.view`.

        Args:
          deterministic: if True, the jflow module runs in evaluation mode.
          use_running_average: the same, since a jflow module has one mode for both.
        """
        wanted = {deterministic, use_running_average} - {None}
        if len(wanted) > 1:
            raise ValueError("a jflow module has one mode, so deterministic must equal use_running_average")
        self.deterministic = bool(wanted.pop()) if wanted else self.deterministic

    def unwrap(self) -> Module:
        """The jflow module, with this one's values and mode. A clone of this one gives a new module."""
        apply = self._apply if self in _originals else copy.deepcopy(self._apply)
        apply.load(self._state())
        set_modes(apply.module, self._modes())
        return apply.module


_originals: weakref.WeakSet[ToFlax] = weakref.WeakSet()  # which alone may write into their modules
