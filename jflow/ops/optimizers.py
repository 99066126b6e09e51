"""Updates of many parameters at once: optimizer steps and gradient clipping.

A step guards its own state against faults, and computes each parameter from the guarded state. That
state is then an output of the program and not a temporary, and XLA updates both in place.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from itertools import chain
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from jflow.ops.arrays import cast, kind, widened
from jflow.ops.bounds import unless_failed
from jflow.ops.context import context
from jflow.ops.declare import Exact, Scalar, State, op
from jflow.ops.promotion import promote_types

LARGEST_SCALE = 2.0**126  # the reciprocal of a larger float32 is subnormal, which XLA may take for 0


def _unpacked(array: Any) -> Any:
    """`array` in the form that is computed on: at least float32, and a complex number as two real ones."""
    if kind(array.dtype) == "c":
        return jnp.stack([array.real, array.imag])
    return array.astype(widened(array.dtype))


def _gradient(array: Any) -> Any:
    """cuDNN makes a filter's gradient channels-last, and XLA would transpose the whole update to match."""
    if context.platform == "gpu" and math.prod(array.shape[2:]) > 1:
        array = with_layout_constraint(array, Layout(tuple(range(array.ndim))))
    return _unpacked(array)


def _packed(values: Sequence[Any], originals: Sequence[Any]) -> list[Any]:
    """Undo `_unpacked` for each value."""
    return [
        (lax.complex(*value) if kind(original.dtype) == "c" else value).astype(original.dtype)
        for value, original in zip(values, originals)
    ]


def _check_shapes(parameters: Sequence[Any], *companions: Sequence[Any]) -> None:
    for parameter, other in chain.from_iterable(zip(parameters, others) for others in companions):
        if other.shape != parameter.shape:
            raise RuntimeError(
                f"a parameter has shape {parameter.shape}, but its gradient or optimizer state has shape "
                f"{other.shape}; make a new optimizer after resizing a parameter"
            )


def _decayed(update: Any, parameter: Any, weight_decay: Any) -> Any:
    import optax

    decay = optax.add_decayed_weights(weight_decay)
    return decay.update(update, decay.init(parameter), parameter)[0]


@op(expose="nowhere", differentiable=False)
def sgd_step(
    parameters: Sequence[State],
    gradients: Sequence[Exact],
    velocities: Sequence[State],
    counts: Sequence[State],
    count_of: tuple[int, ...],
    lr: Scalar,
    momentum: Scalar,
    dampening: Scalar,
    weight_decay: Scalar,
    nesterov: bool,
    maximize: bool,
) -> tuple[Any, ...]:
    """One step of SGD. Velocities and counts may be empty; `counts[count_of[i]]` is parameter i's."""
    import optax

    _check_shapes(parameters, gradients, velocities)
    new_parameters, new_velocities = [], []
    for i, parameter in enumerate(map(_unpacked, parameters)):
        gradient = _gradient(gradients[i])
        update = _decayed(-gradient if maximize else gradient, parameter, weight_decay)
        if velocities:
            old = _unpacked(velocities[i])
            # The first gradient starts the velocity undamped.
            damped = (
                jnp.where(counts[count_of[i]] > 0, (1 - dampening) * update, update) if counts else update
            )
            velocity, _ = optax.trace(momentum).update(damped, optax.TraceState(old))
            velocity = unless_failed(velocity, old)
            update = update + momentum * velocity if nesterov else velocity
            new_velocities.append(velocity)
        new_parameters.append(unless_failed(parameter - lr * update, parameter))
    return (
        *_packed(new_parameters, parameters),
        *_packed(new_velocities, velocities),
        *(unless_failed(count + 1, count) for count in counts),
    )


@op(expose="nowhere", differentiable=False)
def adam_step(
    parameters: Sequence[State],
    gradients: Sequence[Exact],
    means: Sequence[State],
    squares: Sequence[State],
    peaks: Sequence[State],
    counts: Sequence[State],
    count_of: tuple[int, ...],
    lr: Scalar,
    beta1: Scalar,
    beta2: Scalar,
    eps: Scalar,
    weight_decay: Scalar,
    decoupled: bool,
    bias_correction: bool,
    maximize: bool,
) -> tuple[Any, ...]:
    """One step of Adam, or of AMSGrad if there are `peaks`. `counts[count_of[i]]` is parameter i's."""
    import optax

    _check_shapes(parameters, gradients, means, squares, peaks)
    adam = optax.scale_by_adam(beta1, beta2, eps)
    # With an integer count the bias corrections keep the betas' own precision.
    steps = [cast(count, "int32") for count in counts]
    new_parameters, new_means, new_squares, new_peaks = [], [], [], []
    for i, parameter in enumerate(map(_unpacked, parameters)):
        gradient = -_gradient(gradients[i]) if maximize else _gradient(gradients[i])
        if not decoupled:
            gradient = _decayed(gradient, parameter, weight_decay)
        before = optax.ScaleByAdamState(steps[count_of[i]], _unpacked(means[i]), _unpacked(squares[i]))
        _, (step, mean, square) = adam.update(gradient, before)
        mean, square = unless_failed(mean, before.mu), unless_failed(square, before.nu)
        new_means.append(mean)
        new_squares.append(square)
        if peaks:  # Optax's own AMSGrad takes the maximum after the bias correction, and PyTorch's before
            peak = _unpacked(peaks[i])
            square = unless_failed(jnp.maximum(peak, square), peak)
            new_peaks.append(square)
        if bias_correction:
            mean = optax.tree.bias_correction(mean, beta1, step)
            square = optax.tree.bias_correction(square, beta2, step)
        update = mean / (jnp.sqrt(square) + eps)
        if decoupled:
            update = _decayed(update, parameter, weight_decay)
        new_parameters.append(unless_failed(parameter - lr * update, parameter))
    return (
        *_packed(new_parameters, parameters),
        *_packed(new_means, means),
        *_packed(new_squares, squares),
        *_packed(new_peaks, peaks),
        *(unless_failed(count + 1, count) for count in counts),
    )


def _norm_of_norms(tensors: Sequence[Any], order: float) -> Any:
    sizes = [jnp.abs(tensor.astype(widened(tensor.dtype))) for tensor in tensors]
    if order == math.inf:
        return reduce(jnp.maximum, [size.max(initial=0) for size in sizes])
    if order == -math.inf:
        return reduce(jnp.minimum, [size.min(initial=math.inf) for size in sizes])
    if order == 0:
        return sum(size.any().astype(size.dtype) for size in sizes)
    return sum((size**order).sum() for size in sizes) ** (1 / order)


def _as_norm_of(norm: Any, tensors: Sequence[Any]) -> Any:
    return norm.astype(jnp.finfo(reduce(promote_types, [tensor.dtype for tensor in tensors])).dtype)


@op(expose="nowhere", differentiable=False)
def total_norm(tensors: Sequence[Exact], order: float) -> Any:
    """The norm of the tensors' norms."""
    return _as_norm_of(_norm_of_norms(tensors, order), tensors)


@op(expose="nowhere", differentiable=False)
def clip_total_norm(
    gradients: Sequence[State], max_norm: Scalar, order: float, known: Exact | None = None
) -> tuple[Any, ...]:
    """Return the gradients' total norm, which may be `known`, and scale them to at most `max_norm`."""
    norm = _norm_of_norms(gradients, order) if known is None else _unpacked(known)
    scale = jnp.minimum(max_norm / (norm + 1e-6), 1)
    scaled = [part * scale.astype(part.dtype) for part in map(_unpacked, gradients)]
    return _as_norm_of(norm, gradients), *_packed(scaled, gradients)


@op(expose="nowhere", differentiable=False)
def clip_values(gradients: Sequence[State], limit: Scalar) -> tuple[Any, ...]:
    """Clamp each element of the gradients to [-limit, limit]."""
    return tuple(_packed([jnp.clip(_unpacked(each), -limit, limit) for each in gradients], gradients))


@op(expose="nowhere", differentiable=False)
def unscale_gradients(gradients: Sequence[State], scale: Exact) -> tuple[Any, ...]:
    """Divide the gradients by `scale`, and return whether any is then infinite or NaN."""
    parts = map(_unpacked, gradients)
    unscaled = [part * (1 / scale).astype(part.dtype) for part in parts]
    overflowed = jnp.stack([~jnp.isfinite(part).all() for part in unscaled]).any()
    return overflowed, *_packed(unscaled, gradients)


@op(expose="nowhere", differentiable=False)
def update_scale(
    scale: State, streak: State, overflows: Sequence[Exact], growth: Scalar, backoff: Scalar, interval: Scalar
) -> tuple[Any, ...]:
    """Shrink `scale` after an overflow, and grow it after a `streak` of `interval` steps with none."""
    overflowed, is_due, grown = jnp.stack(overflows).any(), streak + 1 >= interval, scale * growth
    return (
        jnp.where(overflowed, scale * backoff, jnp.where(is_due & (grown <= LARGEST_SCALE), grown, scale)),
        jnp.where(overflowed | is_due, 0, streak + 1),
    )
