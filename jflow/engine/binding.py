"""Binding a declared op to the signature of its arguments."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from inspect import signature
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import jax.numpy as jnp
import numpy as np

from jflow.engine.calls import Call
from jflow.engine.devices import CPU, device
from jflow.engine.scope import lock
from jflow.engine.values import Spec
from jflow.ops import arrays as helpers
from jflow.ops.arrays import cast, is_inexact, kind
from jflow.ops.autocast import Autocast, Situation, is_eligible, policy_of
from jflow.ops.context import Settings
from jflow.ops.declare import Op, Role
from jflow.ops.promotion import Operands

SMALL = 2**20  # elements; above this, arithmetic is worth a compiled program
_MANY, _TINY = 64, 1024  # inputs, and bytes in each: such as an epoch's losses
_MEMO_LIMIT = 8192
_PROMOTED = (Role.ARRAY, Role.OPERAND)
_AUTOCAST = (*_PROMOTED, Role.EXACT)


class Static(NamedTuple):
    """A static argument. Its type keeps 1, 1.0 and True apart."""

    value: Any
    type: type


# One entry an argument: a Spec, a number's type, None, a `Static`, or a tuple of the first two.
Template = tuple[Any, ...]


class OpCall(Call):
    """With `autocast`, the float tensors are cast to that dtype before anything else."""

    def __init__(
        self, op: Op, template: Template, placement: device, settings: Settings, autocast: np.dtype | None
    ) -> None:
        self.op, self.autocast = op, autocast
        self.template = dict(zip(op.roles, template))
        leaves = [(name, leaf) for name, entry in self.template.items() for leaf in _leaves(entry)]
        tensors = [(name, leaf) for name, leaf in leaves if isinstance(leaf, Spec)]
        numbers = [leaf for _, leaf in leaves if isinstance(leaf, type)]
        super().__init__(op.name, placement, [spec for _, spec in tensors], numbers, settings)
        self.parameters = [name for name, _ in tensors]
        self.updated = [at for at, name in enumerate(self.parameters) if op.roles[name] is Role.STATE]
        self.structure: Callable[[Any], Any] | None = None  # builds the results; None for a lone array
        try:
            for name, leaf in leaves:
                _check_role(name, op.roles[name], leaf)
            shapes = [spec.shape for spec in self.inputs]
            shapes += [helpers.broadcast_shapes(*shapes)] if op.pointwise else []
            self.result_dtype, self.compute_dtype = self._promote(leaves)
        except RuntimeError as error:
            raise self.explained(error) from None
        small = all(np.prod(shape, dtype=float) <= SMALL for shape in shapes)
        self.on_host = placement is CPU and (op.host == "always" or (op.host == "small" and small))
        tiny = all(spec.nbytes <= _TINY for spec in self.inputs)
        self.joins_many = (
            op.host == "always" and len(self.inputs) > _MANY and tiny and not placement.is_global
        )

    def describe_arguments(self) -> str:
        statics = [f"{name}={e.value}" for name, e in self.template.items() if isinstance(e, Static)]
        statics += [] if self.autocast is None else [f"autocast={self.autocast}"]
        return ", ".join(filter(None, [super().describe_arguments(), *statics]))

    def _dtype_seen(self, name: str, spec: Spec) -> np.dtype:
        is_cast = self.autocast is not None and _may_autocast(self.op.roles[name], spec)
        return self.autocast if is_cast else spec.dtype  # type: ignore[return-value]

    def _promote(self, leaves: list[tuple[str, Any]]) -> tuple[Any, Any]:
        rule = self.op.promote
        if rule is None:
            return None, None
        operands = [(name, leaf) for name, leaf in leaves if self.op.roles[name] in _PROMOTED]
        specs = [(name, leaf) for name, leaf in operands if isinstance(leaf, Spec)]
        dtype = self.template.get("dtype", Static(None, type)).value
        if dtype is None:
            tensors = [self._dtype_seen(name, spec) for name, spec in specs if spec.shape]
            zero_dim = [self._dtype_seen(name, spec) for name, spec in specs if not spec.shape]
            numbers = [leaf for _, leaf in operands if isinstance(leaf, type)]
            dtype = rule.choose(Operands(tensors, zero_dim, numbers, self.settings.default_dtype))
        return dtype, helpers.widened(dtype) if rule.widen else dtype

    def arguments(self, arrays: Sequence[Any], numbers: Sequence[Any]) -> dict[str, Any]:
        """The kernel's arguments by name, promoted."""
        next_array, next_number = iter(arrays).__next__, iter(numbers).__next__

        def fill(name: str, entry: Any, promoted: bool) -> Any:
            if isinstance(entry, Spec):
                array, dtype = next_array(), self._dtype_seen(name, entry)
                if dtype != entry.dtype:
                    array = cast(array, dtype)
                if promoted and not dtype == self.result_dtype == self.compute_dtype:
                    return cast(cast(array, self.result_dtype), self.compute_dtype)
                return array
            if isinstance(entry, Static):
                return entry.value
            if isinstance(entry, type):
                return cast(next_number(), self.compute_dtype) if promoted else next_number()
            return None if entry is None else [fill(name, each, promoted) for each in entry]

        promotes, roles = self.result_dtype is not None, self.op.roles
        return {
            name: fill(name, e, promotes and roles[name] in _PROMOTED) for name, e in self.template.items()
        }

    def compute(self, arrays: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        returned = self.op.kernel(**self.arguments(arrays, numbers))
        several = isinstance(returned, tuple | list)
        outputs = list(returned) if several else [returned]
        count = len(outputs) - len(self.updated)
        if several and not (self.updated and count == 1):
            self.structure = getattr(type(returned), "_make", tuple)
        if self.compute_dtype != self.result_dtype:
            outputs[:count] = [
                cast(out, self.result_dtype) if out.dtype == self.compute_dtype else out
                for out in outputs[:count]
            ]
        outputs[count:] = [cast(out, self.inputs[at].dtype) for out, at in zip(outputs[count:], self.updated)]
        return outputs

    @cached_property
    def differentiable(self) -> tuple[bool, ...]:
        results = self.outputs[: len(self.outputs) - len(self.updated)]
        flags = [self.op.differentiable and is_inexact(spec.dtype) for spec in results]
        return (*flags, *[False] * len(self.updated))

    @cached_property
    def rule_reads(self) -> list[str]:
        return list(signature(self.op.gradient_rule).parameters)[1:] if self.op.gradient_rule else []

    def saved(self, needs: Sequence[bool]) -> tuple[Sequence[int], bool]:
        def is_read(at: int) -> bool:
            if at in self.updated or (self.op.gradient_rule and self.parameters[at] not in self.rule_reads):
                return False
            operand = self.op.roles[self.parameters[at]] in _PROMOTED
            if self.op.saves == "nothing":
                return not operand
            return not operand or self.op.saves == "inputs" or sum(needs) > needs[at]

        return [at for at in range(len(self.inputs)) if is_read(at)], "output" in self.rule_reads

    def pull_back(self, arrays: list[Any], numbers: Any, output: Any, grads: list[Any], needs: Any) -> Any:
        if self.op.gradient_rule is None:
            return super().pull_back(arrays, numbers, output, grads, needs)

        def promoted(result: Any) -> Any:
            narrowed = result is not None and self.outputs[0].dtype == self.result_dtype
            return cast(result, self.compute_dtype) if narrowed and self.op.promote else result

        defaults = {name: parameter.default for name, parameter in self.op.signature.parameters.items()}
        known = defaults | self.arguments(arrays, numbers) | {"output": promoted(output)}
        found = self.op.gradient_rule(promoted(grads[0]), **{name: known[name] for name in self.rule_reads})
        by_name = dict(zip(self.op.roles, found if isinstance(found, tuple) else (found,)))
        wanted = [(name, array) for name, array, need in zip(self.parameters, arrays, needs) if need]
        return [_fit(by_name.get(name), array, name) for name, array in wanted]


def _fit(grad: Any, array: Any, name: str) -> Any:
    """Undo the broadcasting and promotion of the argument `name`."""
    if grad is None:
        raise RuntimeError(f"there is no gradient with respect to `{name}`; detach it")
    whole = jnp.broadcast_to(grad, helpers.broadcast_shapes(grad.shape, array.shape))
    return cast(helpers.sum_to_shape(whole, array.shape), array.dtype)


def _leaves(entry: Any) -> Iterator[Any]:
    if type(entry) is tuple:
        yield from (leaf for leaf in entry if leaf is not None)
    elif entry is not None and not isinstance(entry, Static):
        yield entry


def _may_autocast(role: Role, leaf: Any) -> bool:
    return role in _AUTOCAST and isinstance(leaf, Spec) and is_eligible(leaf.dtype)


def _autocast_dtype(op: Op, template: Template, placement: device, autocast: Autocast) -> np.dtype | None:
    """None if no tensor changes, so that the call is the one made without autocast."""
    mode, policy = getattr(autocast, placement.type), policy_of(op, placement.type)
    if policy is None or not mode.enabled:
        return None
    entries = zip(op.roles.values(), template)
    dtypes = [leaf.dtype for role, entry in entries for leaf in _leaves(entry) if _may_autocast(role, leaf)]
    arguments = {name: e.value if isinstance(e, Static) else e for name, e in zip(op.roles, template)}
    dtype = policy(Situation(np.dtype(mode.dtype), dtypes, arguments))
    return dtype if dtype is not None and any(each != dtype for each in dtypes) else None


def _check_role(name: str, role: Role, leaf: Any) -> None:
    if not isinstance(leaf, Spec):
        if role not in (Role.OPERAND, Role.SCALAR, Role.KEY):
            raise TypeError(f"`{name}` must be a tensor, not {leaf.__name__}")
    elif role is Role.INDEX and kind(leaf.dtype) != "i":
        raise RuntimeError(f"`{name}` must have an integer dtype such as int64, but it is {leaf.dtype}")
    elif role is Role.MASK and kind(leaf.dtype) != "b":
        raise RuntimeError(f"`{name}` must have dtype bool, but it is {leaf.dtype}")


class Binder:
    """Interns calls, under the settings in force."""

    def __init__(self) -> None:
        self.settings = Settings()
        # Recent calls, under any key that determines them. Programs keep theirs alive in `_interned`.
        self.memo: dict[Any, Any] = {}
        self._interned: WeakValueDictionary[Any, OpCall] = WeakValueDictionary()

    def bind(self, op: Op, template: Template, placement: device, autocast: Autocast | None = None) -> OpCall:
        dtype = None if autocast is None else _autocast_dtype(op, template, placement, autocast)
        key = op, template, placement, self.settings, dtype
        call = self.memo.get(key)
        if call is None:
            with lock:
                call = self._interned.get(key) or self._interned.setdefault(key, OpCall(*key))
            self.remember(key, call)
        return call

    def remember(self, key: Any, found: Any) -> None:
        if len(self.memo) >= _MEMO_LIMIT:
            self.memo.clear()
        self.memo[key] = found

    def configure(self, **changes: Any) -> None:
        self.settings = self.settings._replace(**changes)
        self.memo.clear()


binder = Binder()
