"""A module as a pure function of JAX arrays, for JAX's own transforms."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.experimental import checkify

from jflow.core import dtypes, trees
from jflow.core.dispatch import apply
from jflow.core.nesting import pull, sourced
from jflow.core.tensor import Tensor, wrap
from jflow.engine import schedule, transfers
from jflow.engine.calls import Call
from jflow.engine.devices import CPU, device
from jflow.engine.gradients import varying, varying_axes
from jflow.engine.levels import Level, Lifted
from jflow.engine.random import RandomState
from jflow.engine.scope import threads
from jflow.engine.tape import Tracked
from jflow.engine.values import Numbers, Spec, Value
from jflow.nn import Module
from jflow.ops import bounds
from jflow.ops.arrays import is_inexact
from jflow.ops.random import derive_key

_TENSOR_FIELDS = ("_storage", "_layout", "_edge", "_grad", "_family", "_writes_seen")
_one_at_a_time = threading.RLock()  # a trace borrows the module's own objects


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
        with Trace(self.module, key) as trace:
            pairs = self._paired(state)
            placement = next((tensor.device for tensor, _, _ in pairs), CPU)
            olds = [trace.stand_in(*pair) for pair in pairs]
            if training is not None:
                self.module.train(training)
            args, kwargs = jax.tree.map(lambda leaf: trace.tensor(leaf, placement), (args, kwargs))
            leaves: list[Any] = []
            shape = trees.flatten(self.module(*args, **kwargs), leaves)
            results = [_tracked(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
            names = [(at, name) for at, part in enumerate(state) for name in part]
            members = _members(self.module)
            if [(at, name) for at, part in enumerate(members) for name in sorted(part)] != sorted(names):
                raise RuntimeError(
                    "the module added or removed a parameter or buffer as it ran; call it once beforehand"
                )
            news = {(at, name): _tracked(members[at][name]) for at, name in names}
            changed = {place: new for (place, new), old in zip(news.items(), olds) if new[0] is not old}
        arrays, failed = trace.run([*results, *changed.values()])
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
                        f"{name} has shape {np.shape(array)} in the state, but {tuple(tensors[name].shape)} in "
                        "the module; for a stack of states, use jax.vmap"
                    )
                pairs.append((tensors[name], array, kind == "params"))
        return pairs


def _tracked(tensor: Tensor) -> Tracked:
    return tensor._read().snapshot(), tensor._history()


def _poisoned(array: Any, failed: Any) -> Any:
    """Nothing can raise inside a JAX transform, so a failed check makes results and gradients plainly wrong."""
    if failed is None or array.dtype == bool:
        return array
    if is_inexact(array.dtype):
        return array * jnp.where(failed, jnp.nan, 1).astype(array.dtype)
    limits = jnp.iinfo(array.dtype)
    return jnp.where(failed, limits.min or limits.max, array)


class Step(NamedTuple):
    call: Call
    inputs: list[Value]
    numbers: Sequence[Any]
    outputs: list[Value]


class Trace(Level):
    """Lists what is done to stand-ins for JAX arrays, and then does it to the arrays.

    No tensor ever holds a tracer. While the trace is in force, the module has attributes of the trace's own.
    """

    name = "jflow.functional"

    def __init__(self, module: Module, key: Any) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.inputs: list[Tracked] = []
        self.arrays: list[Any] = []
        self.moved: dict[Value, Value] = {}  # JAX decides where the work runs
        self.random = RandomState(0)
        bits = () if key is None else jax.random.bits(key, (2,), np.uint32).astype(np.int32)
        self.words = tuple(self.tensor(word, CPU) for word in bits)
        self.module = module
        self.attributes: dict[Module, dict[str, Any]] = {}  # those that are not in place at the moment
        self.fields: dict[Tensor, list[Any]] = {}

    def __enter__(self) -> Self:
        schedule.leave_capture("calls a function from jflow.functional")
        _one_at_a_time.acquire()
        self.attributes = self.attributes or {each: _copied(vars(each)) for each in self.module.modules()}
        self._swap()
        self.outer = threads.grad_enabled, threads.scope.in_module
        threads.grad_enabled = threads.scope.in_module = True
        return super().__enter__()

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        threads.grad_enabled, threads.scope.in_module = self.outer
        self._swap()
        _one_at_a_time.release()

    def _swap(self) -> None:
        for module, attributes in self.attributes.items():
            self.attributes[module] = vars(module)
            object.__setattr__(module, "__dict__", attributes)
        for tensor, fields in self.fields.items():
            self.fields[tensor] = _exchange(tensor, fields)

    def placeholder(self, array: Any, placement: device, differentiable: bool = True) -> Tracked:
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        if dtype == jnp.result_type(int):  # JAX's usual integer stands for PyTorch's
            dtype = np.dtype(np.int64)
        value = Lifted(Spec(array.shape, dtypes.of(dtype).numpy, placement), self)
        return sourced(value) if differentiable else (value, None)

    def tensor(self, leaf: Any, placement: device, differentiable: bool = True) -> Any:
        """An input that stands for `leaf`, if that is an array."""
        if not isinstance(leaf, jax.Array | np.ndarray):
            return leaf
        self.inputs.append(self.placeholder(leaf, placement, differentiable))
        self.arrays.append(jnp.asarray(leaf))
        return wrap(*self.inputs[-1])

    def stand_in(self, tensor: Tensor, array: Any, differentiable: bool) -> Value:
        """Make `tensor` itself an input, so that every reference to it sees that."""
        stand_in = self.tensor(jnp.asarray(array), tensor.device, differentiable)
        self.fields[tensor] = _exchange(tensor, _exchange(stand_in, ()))
        return tensor._read()

    def record(self, call: Call, values: list[Value], numbers: Numbers | None) -> list[Value]:
        if any(values[at].level is None for at in call.updated):
            raise self.unwritable()
        for value in values:
            if value.level is not self:
                value.snapshot().check()
        outputs: list[Value] = [Lifted(spec, self) for spec in call.outputs]
        self.steps.append(Step(call, [self.moved.get(v, v) for v in values], numbers or (), [*outputs]))
        return outputs

    def move(self, value: Value, target: device) -> Value:
        moved = Lifted(Spec(value.spec.shape, value.spec.dtype, target), self)
        self.moved[moved] = self.moved.get(value, value)
        return moved

    def key(self, drawn: tuple[Any, Any]) -> tuple[Any, Any]:
        if not self.words:
            raise RuntimeError(
                "the module draws random numbers, as dropout does in training; "
                "pass apply a JAX random key as key=..., or training=False"
            )
        return apply(derive_key, (self.words, drawn))

    def unreadable(self) -> str:
        return (
            "a tensor has no value to read inside jflow.functional, so Python cannot branch on it, and no shape "
            "can depend on it; use jflow.where, or masked_fill in place of x[mask]"
        )

    def unwritable(self) -> RuntimeError:
        return RuntimeError(
            "a pure function cannot change a tensor that is outside its state; make it a buffer of the module"
        )

    def run(self, outputs: list[Tracked]) -> tuple[list[Any], Any]:
        """The arrays of `outputs`, and whether a check failed, or None if there is none that can."""
        arrays, fault = self._differentiable(self.inputs, outputs, self.arrays)
        if fault is None:
            return arrays, None
        failed = fault[0] != 0
        if not isinstance(failed, jax.core.Tracer):
            if failed:
                raise bounds.describe(*map(int, fault[1:]))
            return arrays, None
        checkify.debug_check(~failed, "index {} is out of bounds for a dimension of size {}", *fault[1:])
        return arrays, failed

    def _differentiable(self, inputs: list[Tracked], outputs: list[Tracked], arrays: Sequence[Any]) -> Any:
        """`_evaluate`, with the tape's gradients: only the tape knows of `detach`, hooks and ops' own rules."""

        @jax.custom_vjp
        def function(*arrays: Any) -> Any:
            return self._evaluate({value: a for (value, _), a in zip(inputs, arrays)}, outputs)

        def forward(*primals: Any) -> Any:
            arrays = [primal.value for primal in primals]
            return function(*arrays), (arrays, [() if primal.perturbed else None for primal in primals])

        def backward(saved: Any, cotangents: Any) -> tuple[Any, ...]:
            arrays, perturbed = saved
            given = [
                (edge, value.spec, cotangent.conj())
                for (value, edge), cotangent in zip(outputs, cotangents[0])
                if edge and not isinstance(cotangent, SymbolicZero)
            ]
            with self:
                seeds = [(edge, sourced(Lifted(spec, self))) for edge, spec, _ in given]
                wanted = [None if flag is None else edge for (_, edge), flag in zip(inputs, perturbed)]
                grads = pull(seeds, wanted, create_graph=True)
            found, _ = self._differentiable(
                [*inputs, *(seed for _, seed in seeds)],
                [grad for grad in grads if grad],
                [*arrays, *(cotangent for _, _, cotangent in given)],
            )
            return tuple(grad and varying(found.pop(0).conj(), axes) for grad in grads)

        function.defvjp(forward, backward, symbolic_zeros=True)
        axes = varying_axes(arrays)
        return function(
            *(varying(array, axes) if edge else array for (_, edge), array in zip(inputs, arrays))
        )

    def _evaluate(self, known: dict[Value, Any], outputs: list[Tracked]) -> tuple[list[Any], Any]:
        def array_of(value: Value) -> Any:
            return known[value] if value.level is self else transfers.peek(value)

        wanted = [self.moved.get(value, value) for value, _ in outputs]
        needed, steps, fault = set(wanted), [], None
        for step in reversed(self.steps):
            if not needed.isdisjoint(step.outputs):
                needed.update(step.inputs)
                steps.append(step)
        for call, inputs, numbers, results in reversed(steps):
            found, arrays = call.traced(fault or (0, 0, 0), list(map(array_of, inputs)), list(numbers))
            fault = found or fault
            known.update(zip(results, arrays))
        return [jnp.asarray(array_of(value)) for value in wanted], fault


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value.copy() if type(value) in (dict, list, set) else value
        for name, value in attributes.items()
    }


def _exchange(tensor: Tensor, fields: Sequence[Any]) -> list[Any]:
    """Give `tensor` these fields, and return those that it had."""
    before = [getattr(tensor, name, None) for name in _TENSOR_FIELDS]
    for name, field in zip(_TENSOR_FIELDS, fields):
        setattr(tensor, name, field)
    return before
