"""Calls of JAX code that is not jflow's own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer, eval_jaxpr
from jax.interpreters.partial_eval import dce_jaxpr

from jflow.engine.calls import Call
from jflow.engine.devices import SMALL_TRANSFER, device
from jflow.engine.gradients import Derivative
from jflow.engine.scope import lock
from jflow.engine.values import Spec
from jflow.ops.arrays import cast, is_inexact
from jflow.ops.bounds import narrowed
from jflow.ops.context import Settings

# From arrays and numbers to the results, what builds them into a tree, and new values for some of the arrays.
Flat = Callable[[Sequence[Any], Sequence[Any]], tuple[list[Any], Any, Mapping[int, Any]]]

_NARROW = {np.dtype("float64"): np.dtype("float32"), np.dtype("complex128"): np.dtype("complex64")}
_NUMBER_DTYPES = {int: "int32", float: "float32", complex: "complex64"}
_MEMO_LIMIT = 256


def keeps_doubles(inputs: Sequence[Spec], settings: Settings) -> bool:
    return settings.default_dtype in _NARROW or any(spec.dtype in _NARROW for spec in inputs)


def _is_large(constant: Any) -> bool:
    is_plain = not isinstance(constant, Tracer) and isinstance(getattr(constant, "dtype", None), np.dtype)
    return is_plain and constant.size * constant.dtype.itemsize >= SMALL_TRANSFER


def _on_large_constants(jaxpr: Any, arrays: list[Any], numbers: list[Any]) -> list[Any]:
    """Evaluate `jaxpr` with the last of `arrays` in place of its large constants."""
    count = len(jaxpr.in_avals) - len(numbers)
    large = iter(arrays[count:])
    constants = [next(large) if _is_large(each) else each for each in jaxpr.consts]
    return eval_jaxpr(jaxpr.jaxpr, constants, *arrays[:count], *numbers)


def _frozen(constant: Any) -> Any:
    """A NumPy array may change before the program is compiled."""
    return constant if isinstance(constant, jax.Array) else np.array(constant)


class ForeignCall(Call):
    """The function is traced once and not kept, so every program and gradient sees it as it was then.

    JAX code is written for 32-bit defaults, so without `x64` it is traced with those wherever no argument
    would suffer: see docs/generated-code.md.
    """

    def __init__(
        self,
        name: str,
        function: Flat,
        placement: device,
        inputs: Sequence[Spec],
        numbers: Sequence[type],
        settings: Settings,
        x64: bool = False,
    ) -> None:
        super().__init__(name, placement, inputs, numbers, settings)
        placement.jax  # noqa: B018 - JAX starts with jflow's settings, and not at the function's first constant
        self.keeps_doubles = x64 or keeps_doubles(inputs, settings)
        jaxpr = self._trace(function, self.keeps_doubles)
        takes_int64 = any(spec.dtype == np.int64 for spec in inputs)
        if not self.x64 and takes_int64 and any(a.dtype == np.int32 for a in jaxpr.out_avals[: self.count]):
            jaxpr = self._trace(function, True)
        # Compiling a large array in is slow, and the cache would keep it. The caller takes these away.
        self.large_constants = [each for each in jaxpr.consts if _is_large(each)]
        if self.large_constants:
            self.inputs += tuple(Spec(each.shape, each.dtype, placement) for each in self.large_constants)
            jaxpr = self._jaxpr(partial(_on_large_constants, jaxpr))
        self._code = jaxpr.jaxpr
        self._run = partial(eval_jaxpr, jaxpr.jaxpr, [*map(_frozen, jaxpr.consts)])

    def _trace(self, function: Flat, x64: bool) -> Any:
        def flat(arrays: list[Any], numbers: list[Any]) -> list[Any]:
            results, self.structure, updates = function(arrays, numbers)
            self.updated, self.count = list(updates), len(results)
            for at, new in updates.items():
                if jnp.shape(new) != arrays[at].shape:
                    raise RuntimeError(f"state of shape {arrays[at].shape} cannot take the shape {new.shape}")
            return [*results, *updates.values()]

        self.x64 = x64
        return self._jaxpr(flat)

    def _jaxpr(self, function: Callable[[list[Any], list[Any]], list[Any]]) -> Any:
        with self._modes():
            arrays = [
                jax.ShapeDtypeStruct(each.shape, jax.dtypes.canonicalize_dtype(each.dtype))
                for each in self.inputs
            ]
            return jax.make_jaxpr(function)(arrays, [number() for number in self.numbers])

    @contextlib.contextmanager
    def _modes(self) -> Any:
        precision = jax.default_matmul_precision.value or (None if self.settings.matmul_tf32 else "highest")
        with jax.enable_x64(self.x64), jax.default_matmul_precision(precision):
            yield

    def _admitted(self, arrays: Sequence[Any], numbers: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The arguments in the widths that the function was traced with."""
        if self.x64:
            return list(arrays), list(numbers)
        return (
            [narrowed(array) if array.dtype == np.int64 else array for array in arrays],
            [jnp.asarray(number, _NUMBER_DTYPES[kind]) for number, kind in zip(numbers, self.numbers)],
        )

    def compute(self, arrays: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        arrays, numbers = self._admitted(arrays, numbers)
        with self._modes():
            weak = [jax.lax.full_like(kind(), number) for number, kind in zip(numbers, self.numbers)]
            outputs = list(map(jnp.asarray, self._run(*arrays, *weak)))
        narrow = {} if self.keeps_doubles else _NARROW
        dtypes = [narrow.get(result.dtype, result.dtype) for result in outputs[: self.count]]
        return list(map(cast, outputs, dtypes + [self.inputs[at].dtype for at in self.updated]))

    @cached_property
    def numbers_read(self) -> list[bool]:
        """For each number, whether a result depends on it."""
        with self._modes():
            return dce_jaxpr(self._code, [True] * len(self._code.outvars))[1][len(self.inputs) :]

    @cached_property
    def differentiable(self) -> tuple[bool, ...]:
        return tuple(at < self.count and is_inexact(spec.dtype) for at, spec in enumerate(self.outputs))

    def pull_back(self, arrays: list[Any], numbers: Any, output: Any, grads: list[Any], needs: Any) -> Any:
        arrays, numbers = self._admitted(arrays, numbers)
        try:
            with self._modes():
                return super().pull_back(arrays, numbers, output, grads, needs)
        except Exception as error:
            raise RuntimeError(
                f"{self.name} has no usable derivative. Give it a rule, with its .gradient decorator or with "
                f"jax.custom_vjp, or detach() its inputs. The cause: {type(error).__name__}: {error}"
            ) from None

    def prepare_gradient(self, needs: tuple[bool, ...]) -> None:
        """JAX traces a custom rule late. Have it done now, while what the rule closes over is unchanged."""
        if needs not in self.derivatives:
            with contextlib.suppress(RuntimeError):  # backward raises it, if it comes this way
                Derivative(self, needs).call(self.differentiable).outputs  # noqa: B018


class Memo:
    """The calls of one function, up to a limit. They are no part of their owner's state, or of its copies."""

    def __init__(self) -> None:
        self._found: dict[Any, Any] = {}
        self.get = self._found.get

    def remember(self, key: Any, found: Any) -> Any:
        with lock:
            if key not in self._found and len(self._found) >= _MEMO_LIMIT:
                self.forget(next(iter(self._found)))
            self._found[key] = found
        return found

    def forget(self, key: Any) -> None:
        self._found.pop(key, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, ()


class Constant:
    """Holds what never changes, so that a compiled function need not look into it at each call."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __deepcopy__(self, memo: dict[Any, Any]) -> Constant:
        return self
