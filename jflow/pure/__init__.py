"""A module as a pure function of JAX arrays, for JAX's own transforms."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify

from jflow.core import trees
from jflow.core.foreign import flatten, unflatten
from jflow.core.nesting import tracked
from jflow.core.tensor import Tensor
from jflow.engine.devices import CPU
from jflow.engine.tape import Tracked
from jflow.nn import Module
from jflow.ops import bounds
from jflow.ops.arrays import is_inexact
from jflow.pure.lowering import lower
from jflow.pure.trace import Trace

__all__ = ["Apply", "State", "functional"]


class State(NamedTuple):
    """A module's tensors as JAX arrays, by dotted name. A tied tensor is there once."""

    params: dict[str, jax.Array]
    buffers: dict[str, jax.Array]


def functional(module: Module) -> tuple[Apply, State]:
    """A pure function that does what `module` does, and a copy of the module's state to call it with."""
    if not isinstance(module, Module):
        raise TypeError(f"functional takes a Module, not {type(module).__name__}")
    # Arrays that are committed to no device, as new ones are in JAX, can go to any mesh.
    with jax.ensure_compile_time_eval():
        parts = [{name: jnp.array(t._fetch()) for name, t in part.items()} for part in _members(module)]
    return Apply(module), State(*parts)


def _members(module: Module) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    return dict(module.named_parameters()), dict(module.named_buffers())


class Apply:
    """`output, state = apply(state, *args, key=None, training=None, **kwargs)`, all in JAX arrays.

    `key` is a JAX random key, for a module that draws numbers. `training` overrides the module's mode.
    """

    def __init__(self, module: Module) -> None:
        self.module = module

    def __call__(
        self, state: Any, /, *args: Any, key: Any = None, training: bool | None = None, **kwargs: Any
    ) -> tuple[Any, State]:
        return self.call(state, args, kwargs, key=key, training=training)

    def call(
        self,
        state: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        key: Any = None,
        training: bool | Sequence[bool] | None = None,
    ) -> tuple[Any, State]:
        """The same, for a module that has keywords of these names. `training` may be given for each part."""
        with Trace(self.module, key) as trace:
            pairs = self._paired(state)
            placement = next((tensor.device for tensor, _, _ in pairs), CPU)
            olds = [trace.stand_in(*pair) for pair in pairs]
            if training is not None:
                set_modes(self.module, training)
            given, structure = flatten((tuple(args), dict(kwargs or {})))
            args, named = unflatten(structure, [trace.tensor(leaf, placement) for leaf in given])
            leaves: list[Any] = []
            shape = trees.flatten(self.module(*args, **named), leaves)
            results = [tracked(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
            names = [(at, name) for at, part in enumerate(state) for name in part]
            members = _members(self.module)
            if [(at, name) for at, part in enumerate(members) for name in sorted(part)] != sorted(names):
                raise RuntimeError(
                    "the module added or removed a parameter or buffer as it ran; call it once beforehand"
                )
            news = {(at, name): tracked(members[at][name]) for at, name in names}
            changed = {place: new for (place, new), old in zip(news.items(), olds) if new[0] is not old}
        arrays, failed = _run(trace, [*results, *changed.values()])
        outputs = iter([_poisoned(array, failed) for array in arrays[: len(results)]])
        parts = [dict(part) for part in state]
        for (at, name), array in zip(changed, arrays[len(results) :]):
            parts[at][name] = array if failed is None else jnp.where(failed, parts[at][name], array)
        filled = (next(outputs) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        return trees.unflatten(shape, filled), State(*parts)

    def load(self, state: Any) -> None:
        """Copy `state` into the module."""
        pairs = [(tensor, np.asarray(array)) for tensor, array, _ in self._paired(state)]
        for tensor, array in pairs:
            tensor.detach().copy_(array)

    def _paired(self, state: Any) -> list[tuple[Tensor, Any, bool]]:
        """Each of the module's tensors, its array in `state`, and whether it is a parameter."""
        if not (isinstance(state, tuple | list) and [isinstance(p, Mapping) for p in state] == [True] * 2):
            raise TypeError(
                f"the state is a pair of dicts, (params, buffers), not this {type(state).__name__}"
            )
        pairs = []
        for kind, tensors, arrays in zip(State._fields, _members(self.module), state):
            if tensors.keys() != arrays.keys():
                missing, unknown = (
                    sorted(tensors.keys() - arrays.keys()),
                    sorted(arrays.keys() - tensors.keys()),
                )
                raise KeyError(
                    f"state.{kind} does not fit the module: missing {missing}, unexpected {unknown}"
                )
            for name, array in arrays.items():
                if np.shape(array) != tensors[name].shape:
                    raise ValueError(
                        f"{name} has shape {np.shape(array)} in the state, but {tuple(tensors[name].shape)} "
                        "in the module; for a stack of states, use jax.vmap"
                    )
                pairs.append((tensors[name], array, kind == "params"))
        return pairs


def set_modes(module: Module, training: bool | Sequence[bool]) -> None:
    """Give `module` one mode, or one for each of its `modules()`."""
    if not isinstance(training, Sequence):
        module.train(training)
        return
    for part, mode in zip(module.modules(), training, strict=True):
        if part.training != mode:
            part.train(mode)


def _run(trace: Trace, outputs: list[Tracked]) -> tuple[list[Any], Any]:
    """The arrays of `outputs`, and whether a check failed, or None if it is known that none did."""
    given, trace.arrays = (
        trace.arrays,
        [],
    )  # JAX keeps the trace for its derivatives, and these may be tracers
    arrays, fault = _sharded_by_xla(partial(lower, trace, trace.inputs, outputs), given)
    if fault is None:
        return arrays, None
    failed = fault[0] != 0
    if isinstance(failed, jax.core.Tracer):
        checkify.debug_check(~failed, "index {} is out of bounds for a dimension of size {}", *fault[1:])
        if any(array.dtype == bool for array in arrays) and not any(is_inexact(a.dtype) for a in arrays):
            jax.debug.callback(_raise_if_failed, *fault)  # no bool can show a failure
        return arrays, failed
    _raise_if_failed(*fault)
    return arrays, None


def _raise_if_failed(failed: Any, index: Any, size: Any) -> None:
    if failed:
        raise bounds.describe(int(index), int(size))


def _sharded_by_xla(function: Callable[[list[Any]], Any], arrays: list[Any]) -> Any:
    """A mesh with explicit axes wants each op to say how its result is sharded, which kernels do not."""
    for array in arrays:
        if (mesh := jax.typeof(array).sharding.mesh).explicit_axes:
            automatic = jax.sharding.auto_axes(function, out_sharding=jax.NamedSharding(mesh, jax.P()))
            with jax.sharding.use_abstract_mesh(mesh):
                return jax.jit(automatic)(arrays)
    return function(arrays)


def _poisoned(array: Any, failed: Any) -> Any:
    """Compiled code cannot raise, so a failed check makes the results and their gradients plainly wrong."""
    if failed is None or array.dtype == bool:
        return array
    if is_inexact(array.dtype):
        return array * jnp.where(failed, jnp.nan, 1).astype(array.dtype)
    limits = jnp.iinfo(array.dtype)
    return jnp.where(failed, limits.min or limits.max, array)
