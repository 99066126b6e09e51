"""Running a module on stand-ins for JAX arrays, and listing what is done to them."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jflow.core import dtypes
from jflow.core.dispatch import apply
from jflow.core.nesting import sourced
from jflow.core.tensor import Tensor, wrap
from jflow.engine import schedule, transfers
from jflow.engine.calls import Call
from jflow.engine.devices import CPU, device
from jflow.engine.levels import Level, Lifted
from jflow.engine.random import RandomState
from jflow.engine.scope import threads
from jflow.engine.tape import Tracked
from jflow.engine.values import Numbers, Spec, Value
from jflow.nn import Module
from jflow.ops.random import derive_key

_TENSOR_FIELDS = ("_storage", "_layout", "_edge", "_grad", "_family", "_writes_seen")
_one_at_a_time = threading.RLock()  # a trace borrows the module's own objects


class Step(NamedTuple):
    call: Call
    inputs: list[Value]
    numbers: list[Any]
    outputs: list[Value]


class Trace(Level):
    """No tensor ever holds a tracer. While it is in force, the module has attributes of the trace's own."""

    name = "jflow.functional"

    def __init__(self, module: Module, key: Any) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.inputs: list[Tracked] = []
        self.arrays: list[Any] = []  # what the inputs stand for
        self.moved: dict[Value, Value] = {}  # a move changes nothing, since JAX decides where the work runs
        self.random = RandomState(0)
        bits = () if key is None else jax.random.bits(key, (2,), np.uint32).astype(np.int32)
        self.words = tuple(self.tensor(word, CPU) for word in bits)
        self.module = module
        # Each `__dict__` and each tensor, with the contents that are not in place at the moment.
        self.attributes: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self.fields: dict[Tensor, list[Any]] = {}

    def __enter__(self) -> Self:
        schedule.leave_capture("calls a function from jflow.functional")
        _one_at_a_time.acquire()
        if not self.attributes:
            owners = {id(vars(each)): vars(each) for each in self.module.modules()}
            self.attributes = [(attributes, _copied(attributes)) for attributes in owners.values()]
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
        for at, (attributes, others) in enumerate(self.attributes):
            self.attributes[at] = attributes, dict(attributes)
            attributes.update(others)
            for name in attributes.keys() - others.keys():
                del attributes[name]
        for tensor, fields in self.fields.items():
            self.fields[tensor] = _exchange(tensor, fields)

    def tensor(self, leaf: Any, placement: device, differentiable: bool = True) -> Any:
        """A new input that stands for `leaf`, if that is an array."""
        if not isinstance(leaf, jax.Array | np.ndarray):
            return leaf
        array = _canonical(leaf)
        # JAX's usual integer stands for PyTorch's, whatever its width.
        dtype = dtypes.int64 if array.dtype == jnp.result_type(int) else dtypes.of(array.dtype)
        value = Lifted(Spec(array.shape, dtype.numpy, placement), self)
        self.inputs.append(sourced(value) if differentiable else (value, None))
        self.arrays.append(array)
        return wrap(*self.inputs[-1])

    def stand_in(self, tensor: Tensor, array: Any, differentiable: bool) -> Value:
        """Make `tensor` itself an input, so that every reference to it sees that."""
        stand_in = self.tensor(_canonical(array), tensor.device, differentiable)
        self.fields[tensor] = _exchange(tensor, _exchange(stand_in, ()))
        return tensor._read()

    def record(self, call: Call, values: list[Value], numbers: Numbers | None) -> list[Value]:
        if any(values[at].level is None for at in call.updated):
            raise self.unwritable()
        for value in values:
            if value.level is not self:
                value.snapshot().check()
        outputs: list[Value] = [Lifted(spec, self) for spec in call.outputs]
        self.steps.append(Step(call, [*values], [*(numbers or ())], [*outputs]))
        return outputs

    def move(self, value: Value, target: device) -> Value:
        moved = Lifted(Spec(value.spec.shape, value.spec.dtype, target), self)
        self.moved[moved] = self.origin(value)
        return moved

    def origin(self, value: Value) -> Value:
        return self.moved.get(value, value)

    def key(self, drawn: tuple[Any, Any]) -> tuple[Any, Any]:
        if not self.words:
            raise RuntimeError(
                "the module draws random numbers, as dropout does in training; "
                "pass apply a JAX random key as key=..., or training=False"
            )
        return apply(derive_key, (self.words, drawn))

    def unreadable(self) -> str:
        return (
            "a tensor has no value to read inside jflow.functional, so Python cannot branch on it, and no "
            "shape can depend on it; use jflow.where, or masked_fill in place of x[mask]"
        )

    def unwritable(self) -> RuntimeError:
        return RuntimeError(
            "a pure function cannot change a tensor that is outside its state; make it a buffer of the module"
        )

    def steps_for(self, wanted: Iterable[Value], first: int = 0) -> list[Step]:
        """The steps, from number `first` on, that `wanted` are computed by."""
        needed, steps = set(map(self.origin, wanted)), []
        for step in reversed(self.steps[first:]):
            if not needed.isdisjoint(step.outputs):
                needed.update(map(self.origin, step.inputs))
                steps.append(step)
        return steps[::-1]

    def evaluate(
        self, steps: list[Step], known: dict[Value, Any], wanted: Iterable[Value]
    ) -> tuple[Any, Any]:
        """The arrays of `wanted`, and the fault (see `ops.bounds`) if any step has a check."""

        def array_of(value: Value) -> Any:
            return known[self.origin(value)] if value.level is self else transfers.peek(value)

        fault = None
        for call, inputs, numbers, outputs in steps:
            found, arrays = call.traced(fault or (0, 0, 0), list(map(array_of, inputs)), numbers)
            fault = found or fault
            known.update(zip(outputs, arrays))
        return [jnp.asarray(array_of(value)) for value in wanted], fault


def _canonical(array: Any) -> Any:
    """With x64 off, 32 bits, even for a JAX array that has 64."""
    array = jnp.asarray(array) if not isinstance(array, jax.Array) else array
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    return array if array.dtype == dtype else array.astype(dtype)


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    return {
        name: each.copy() if type(each) in (dict, list, set) else each for name, each in attributes.items()
    }


def _exchange(tensor: Tensor, fields: Sequence[Any]) -> list[Any]:
    """Give `tensor` these fields, and return those that it had."""
    before = [getattr(tensor, name, None) for name in _TENSOR_FIELDS]
    for name, field in zip(_TENSOR_FIELDS, fields):
        setattr(tensor, name, field)
    return before
