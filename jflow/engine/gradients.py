"""Gradients are calls too, so they are recorded, fused and differentiated like any other."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import jax
import jax.numpy as jnp

from jflow.engine.binding import binder
from jflow.engine.calls import Call
from jflow.engine.values import Spec


class Derivative:
    """How to differentiate `forward` with respect to the inputs in `needs`."""

    def __init__(self, forward: Call, needs: tuple[bool, ...]) -> None:
        self.forward = forward
        self.needs = needs
        self.saved_inputs, self.saves_output = forward.saved(needs)
        self.call = cache(lambda given: GradientCall(self, given))
        forward.derivatives[needs] = self


class GradientCall(Call):
    """From what was saved, and the gradients of the outputs in `given`, to the gradients of the inputs."""

    def __init__(self, derivative: Derivative, given: tuple[bool, ...]) -> None:
        forward = derivative.forward
        self.derivative, self.given = derivative, given
        inputs = [forward.inputs[at] for at in derivative.saved_inputs]
        inputs += forward.outputs[: derivative.saves_output]
        inputs += [spec for spec, present in zip(forward.outputs, given) if present]
        super().__init__(
            f"{forward.name}_backward", forward.device, inputs, forward.numbers, forward.settings
        )

    def compute(self, arrays: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        # Inside shard_map, `jax.vjp` would sum over devices the gradient of an input that does not vary.
        axes = varying_axes(arrays)
        derivative, rest = self.derivative, (varying(array, axes) for array in arrays)
        saved = {at: next(rest) for at in derivative.saved_inputs}
        output = next(rest) if derivative.saves_output else None
        grads = [next(rest) if present else None for present in self.given]
        specs = enumerate(derivative.forward.inputs)
        inputs = [saved[at] if at in saved else varying(_full(0, spec), axes) for at, spec in specs]
        return derivative.forward.pull_back(inputs, numbers, output, grads, derivative.needs)


class _Sum(Call):
    def compute(self, arrays: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        return [arrays[0] + arrays[1]]

    def saved(self, needs: Sequence[bool]) -> tuple[Sequence[int], bool]:
        return (), False


def _full(number: int, spec: Spec) -> Any:
    return jnp.full(spec.shape, number, jax.dtypes.canonicalize_dtype(spec.dtype))


def varying_axes(arrays: Sequence[Any]) -> frozenset[Any]:
    """The axes of an enclosing `shard_map` along which any of `arrays` differs from device to device."""
    return frozenset().union(*(jax.typeof(array).manual_axis_type.varying for array in arrays))


def varying(array: Any, axes: frozenset[Any]) -> Any:
    missing = axes and axes - varying_axes([array])
    return jax.lax.pcast(array, tuple(missing), to="varying") if missing else array


@lru_cache(maxsize=8192)
def accumulation(spec: Spec) -> Call:
    """The call that adds two gradients."""
    return _Sum("accumulate", spec.device, (spec, spec), (), binder.settings)
