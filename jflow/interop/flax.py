"""Flax NNX modules in jflow models, and jflow modules in Flax models."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jflow.core import factories
from jflow.core.atoms import Identity
from jflow.core.foreign import Arguments, apply_jax, restored, storable
from jflow.core.random import default_generator
from jflow.engine.foreign import Constant, Memo
from jflow.nn import Module, Parameter
from jflow.pure import functional

__all__ = ["FromFlax", "ToFlax"]

_Path = tuple[Any, ...]
_EVAL_FLAGS = ("deterministic", "use_running_average")


class _Blueprint(NamedTuple):
    """An NNX module without its arrays."""

    name: str
    graph: Any
    tree: Any  # of the state that tensors hold
    places: list[tuple[_Path, int]]  # of each tensor: its variable, and which of that variable's arrays
    dtypes: list[Any]
    random_state: Any
    parts: list[_Path]  # the modules, outermost first

    def build(self, arrays: Sequence[Any], modes: Sequence[bool]) -> Any:
        state = self.tree.unflatten(map(restored, arrays, self.dtypes))
        module = nnx.merge(self.graph, state, self.random_state, copy=True)
        parts = dict(nnx.iter_modules(module))
        for path, training in zip(self.parts, modes):
            parts[path].train() if training else parts[path].eval()
        return module


class FlaxPart(Module):
    """Holds the tensors and the mode of one part of a Flax module."""

    def __init__(self, kind: str = "") -> None:
        super().__init__()
        self._kind = kind

    def __getitem__(self, key: int | str) -> Any:
        """An item of what is a list or a dict in Flax."""
        if str(key) not in vars(self):
            raise (IndexError if isinstance(key, int) else KeyError)(key)
        return vars(self)[str(key)]

    def extra_repr(self) -> str:
        return self._kind


class FromFlax(Module):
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
        super().__init__()
        graph, *states = nnx.split(module, nnx.RngState, ...)
        random_state, state = states
        self._memo, self._blueprint = Memo(), Constant(None)
        self._mode_names: Constant = Constant([])
        self._tensor_names: Constant = Constant([])
        found = sorted(nnx.iter_modules(module), key=lambda each: len(each[0]))
        for path, part in found:
            name, holder = self._holder(path, type(part).__name__)
            holder.training = not any(getattr(part, flag, False) for flag in _EVAL_FLAGS)
            self._mode_names.value.append(f"{name}training")
        places, dtypes = [], []
        for path, variable, position, array in _arrays(state):
            is_one_of_many = len(jax.tree.leaves(variable)) > 1
            steps = [*path, position] if is_one_of_many else path
            prefix, holder = self._holder(steps[:-1])
            name = _free_name(holder, steps[-1])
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
        self._blueprint.value = _Blueprint(
            type(module).__name__, graph, tree, places, dtypes, random_state, parts
        )

    def _holder(self, path: Sequence[Any], kind: str = "") -> tuple[str, Module]:
        """The module at `path`, made if need be, and the prefix of its members' names."""
        holder: Module = self
        prefix = ""
        for at, step in enumerate(path, 1):
            name = _free_name(holder, step)
            if name not in holder._modules:
                holder.add_module(name, FlaxPart(kind if at == len(path) else ""))
            holder, prefix = getattr(holder, name), f"{prefix}{name}."
        return prefix, holder

    def _read(self, names: Constant) -> tuple[Any, ...]:
        return attrgetter(*names.value, "training", "training")(self)[:-2]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.call_method("__call__", *args, **kwargs)

    def call_method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the Flax module, such as "encode", as one op."""
        blueprint, modes = self._blueprint.value, self._read(self._mode_names)
        draws = blueprint.random_state or any(
            isinstance(each, nnx.Rngs) for each in (*args, *kwargs.values())
        )
        arguments = Arguments((default_generator if draws else None, *args), kwargs)
        key = name, modes, *map(Identity, arguments.objects)
        call = partial(_call, blueprint, name, modes)
        return apply_jax(blueprint.name, call, self._memo, arguments, self._read(self._tensor_names), key=key)

    def unwrap(self) -> nnx.Module:
        """A new NNX module, with this one's present values and mode."""
        arrays = [jnp.array(tensor._fetch()) for tensor in self._read(self._tensor_names)]
        return self._blueprint.value.build(arrays, self._read(self._mode_names))

    def extra_repr(self) -> str:
        return self._blueprint.value.name


def _free_name(holder: Module, step: Any) -> str:
    """Flax may use a name that means something else in jflow, such as "type"."""
    name = str(step).replace(".", "_")
    while hasattr(holder, name) and name not in holder._modules:
        name += "_"
    return name


def _arrays(state: Any) -> Iterator[tuple[_Path, Any, int, Any]]:
    """Each array in the order of the state's tree, after its variable's path, that variable and its place."""
    for path, variable in nnx.to_flat_state(state):
        for position, array in enumerate(jax.tree.leaves(variable)):
            yield path, variable, position, array if isinstance(array, jax.Array) else jnp.asarray(array)


def _call(
    blueprint: _Blueprint,
    method: str,
    modes: Sequence[bool],
    arrays: Any,
    key: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    module = blueprint.build(arrays, modes)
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
        self._module, self._apply = nnx.static(module), nnx.static(apply)
        kinds = {
            name: nnx.Param if each.requires_grad else Frozen for name, each in module.named_parameters()
        }
        self.params = nnx.data({name: kinds[name](array) for name, array in params.items()})
        self.buffers = nnx.data({name: nnx.BatchStat(array) for name, array in buffers.items()})
        self.rngs = nnx.data(rngs and rngs["dropout"].fork())
        self.deterministic = not module.training

    def _state(self) -> tuple[dict[str, Any], ...]:
        return tuple(
            {name: each.get_value() for name, each in part.items()} for part in (self.params, self.buffers)
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # In its own mode the module keeps those of its parts, such as a frozen batch norm's.
        training = None if self._module.training != self.deterministic else not self.deterministic
        key = None if self.rngs is None else self.rngs()
        output, (_, buffers) = self._apply(self._state(), *args, key=key, training=training, **kwargs)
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
        """The jflow module, with this one's present values written into it."""
        self._apply.load(self._state())
        return self._module
