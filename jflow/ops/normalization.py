"""Normalisation layers. Parameters may be float32 where the input is 16-bit."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflow.ops.arrays import InvalidArgument, widened
from jflow.ops.context import context
from jflow.ops.declare import Array, Scalar, State, op
from jflow.ops.kinds import require_kind
from jflow.ops.layers import Sizes
from jflow.ops.promotion import COMMON
from jflow.ops.spread import vector_norm


def _widen(array: Array, kinds: str = "f") -> Array:
    require_kind(array, kinds)
    return array.astype(widened(array.dtype))


def _check_parameters(input: Array, shape: tuple[int, ...], **parameters: Array | None) -> None:
    for name, parameter in parameters.items():
        if parameter is None:
            continue
        if parameter.shape != shape:
            raise RuntimeError(
                f"an input of shape {input.shape} needs {name} of shape {shape}, not {parameter.shape}"
            )
        if parameter.dtype not in (input.dtype, widened(input.dtype)):
            raise RuntimeError(
                f"the input is {input.dtype} but {name} is {parameter.dtype}; convert one with .to(dtype)"
            )


def _affine(normal: Array, weight: Array | None, bias: Array | None) -> Array:
    scaled = normal if weight is None else normal * weight
    return scaled if bias is None else scaled + bias


def _standardized(values: Array, mean: Callable[[Array], Array], eps: float) -> Array:
    """`values` with mean 0 and variance 1, where `mean` averages each set and keeps the rank."""

    def moments(values: Array) -> tuple[Array, Array]:
        centred = values - mean(values)
        return centred, lax.rsqrt(mean(centred * centred) + eps)

    @jax.custom_jvp
    def standardize(values: Array) -> Array:
        return jnp.multiply(*moments(values))

    # Two independent reductions, which share a pass over the data. JAX's own derivative chains three.
    @standardize.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        (tangent,), (centred, scale) = tangents, moments(*primals)
        normal = centred * scale
        return normal, (tangent - mean(tangent) - normal * mean(tangent * normal)) * scale

    return standardize(values)


def _channels_last(input: Array, **parameters: Array | None) -> Array:
    if input.ndim < 2:
        raise InvalidArgument(f"expected an input of shape (N, C, ...), but got {input.shape}")
    _check_parameters(input, input.shape[1:2], **parameters)
    return _widen(jnp.moveaxis(input, 1, -1))


def _like(input: Array, channels_last: Array) -> Array:
    return jnp.moveaxis(channels_last.astype(input.dtype), -1, 1)


def _channel_sums(values: Array) -> Array:
    return values.sum(tuple(range(values.ndim - 1)))


@jax.custom_jvp
def _two_channel_sums(first: Array, second: Array) -> tuple[Array, Array]:
    """On a GPU, one reduction of both is half the kernels of a reduction of each."""
    if context.platform == "cpu":
        return _channel_sums(first), _channel_sums(second)
    zero = np.zeros((), first.dtype)
    return lax.reduce(
        (first, second), (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), range(first.ndim - 1)
    )


_two_channel_sums.defjvp(
    lambda primals, tangents: (_two_channel_sums(*primals), tuple(map(_channel_sums, tangents)))
)


def _batch_moments(values: Array) -> tuple[Array, Array]:
    """Each channel's mean and variance."""
    count = math.prod(values.shape[:-1])
    if context.platform == "cpu":  # where XLA gives each sum a pass of its own anyway
        mean = _channel_sums(values) / count
        # Written as `values - mean`, this would be shared with the gradient, and kept in memory until then.
        return mean, _channel_sums(jnp.square(mean - values)) / count
    # Measured from one of the channel's own values, the moments of a single pass do not cancel.
    origin = lax.stop_gradient(values[tuple(size // 2 for size in values.shape[:-1])])
    offsets = values - origin
    drift, square = (total / count for total in _two_channel_sums(offsets, offsets * offsets))
    return origin + drift, jnp.maximum(square - drift * drift, 0)


def _rescaled(values: Array, mean: Array, variance: Array, weight: Any, bias: Any, eps: float) -> Array:
    return _affine(values - mean, _affine(lax.rsqrt(variance + eps), weight, None), bias)


@op(expose="nowhere")
def batch_norm(
    input: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: State | None,
    running_var: State | None,
    num_batches_tracked: State | None,
    momentum: Scalar | None,
    eps: float,
) -> Array | tuple[Array, ...]:
    """Normalise each channel by the batch's statistics, and move the running ones towards them."""
    values = _channels_last(
        input, weight=weight, bias=bias, running_mean=running_mean, running_var=running_var
    )
    count = math.prod(values.shape[:-1])
    if count == 1:
        raise InvalidArgument(
            f"training needs more than 1 value for each channel, but the input has shape {input.shape}; "
            "use a larger batch or call .eval()"
        )
    running, counters, rate = _tracking(
        running_mean, running_var, num_batches_tracked, momentum, values.dtype
    )
    output = input
    if input.size:
        mean, variance = _batch_moments(values)
        output = _like(input, _rescaled(values, mean, variance, weight, bias, eps))
        running = _moved(running, rate, mean, variance * (count / (count - 1)))
    return (output, *running, *counters) if running or counters else output


def _tracking(
    mean: Any, variance: Any, batches: Any, momentum: Any, dtype: Any
) -> tuple[list[Any], list[Any], Any]:
    """The running statistics, the new count of batches, and the weight that this batch has in them."""
    if (mean is None) != (variance is None):
        raise InvalidArgument("running_mean and running_var must be given together")
    running = [] if mean is None else [mean, variance]
    counters = [] if batches is None else [batches + 1]
    if running and momentum is None:
        if not counters:
            raise InvalidArgument("momentum=None averages over all batches, so it needs num_batches_tracked")
        return running, counters, 1 / counters[0].astype(dtype)
    return running, counters, momentum


def _moved(running: list[Array], rate: Any, *statistics: Array) -> list[Array]:
    return [(1 - rate) * _widen(old) + rate * new for old, new in zip(running, statistics)]


@batch_norm.gradient
def _batch_norm_gradient(grad: Array, input: Array, weight: Array | None, eps: float) -> tuple[Array, ...]:
    values, grad = _channels_last(input), _channels_last(grad)
    if input.size == 0:
        return input, _channel_sums(grad), _channel_sums(grad)
    count = math.prod(values.shape[:-1])
    mean, variance = _batch_moments(values)  # the forward pass's own code, so XLA computes it once
    centred, inverse_std = values - mean, lax.rsqrt(variance + eps)
    grad_sum, covariance = _two_channel_sums(grad, grad * centred)
    grad_weight = covariance * inverse_std
    residual = grad - grad_sum / count - centred * (grad_weight * inverse_std / count)
    return _like(input, residual * _affine(inverse_std, weight, None)), grad_weight, grad_sum


@op(expose="nowhere")
def batch_part_moments(input: Array, part: int, parts: int) -> Array:
    """Each channel's count, mean and variance, as row `part` of zeros with shape (parts, 3, channels)."""
    values = _channels_last(input)
    # An empty part has no mean, and must still have a gradient, since the other ranks wait for it.
    mean, variance = _batch_moments(values) if input.size else [_channel_sums(values)] * 2
    own = jnp.stack([jnp.full_like(mean, math.prod(values.shape[:-1])), mean, variance])
    return jnp.pad(own[None], [(part, parts - 1 - part), (0, 0), (0, 0)])


@op(expose="nowhere")
def batch_norm_by_parts(
    input: Array,
    moments: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: State | None,
    running_var: State | None,
    num_batches_tracked: State | None,
    momentum: Scalar | None,
    eps: float,
) -> Array | tuple[Array, ...]:
    """`batch_norm` of one part of a batch. `moments` is the sum of every part's `batch_part_moments`."""
    values = _channels_last(
        input, weight=weight, bias=bias, running_mean=running_mean, running_var=running_var
    )
    running, counters, rate = _tracking(
        running_mean, running_var, num_batches_tracked, momentum, values.dtype
    )
    counts, means, variances = lax.stop_gradient(moments[:, 0]), moments[:, 1], moments[:, 2]
    count = counts.sum(0)
    shares = counts / jnp.maximum(count, 1)
    mean = (shares * means).sum(0)
    variance = (shares * (variances + jnp.square(means - mean))).sum(0)
    output = _like(input, _rescaled(values, mean, variance, weight, bias, eps))
    if running:
        unbiased = variance * count / jnp.maximum(count - 1, 1)
        running = _moved(running, (count > 0).astype(count.dtype) * rate, mean, unbiased)
    return (output, *running, *counters) if running or counters else output


@op(expose="nowhere")
def batch_norm_eval(
    input: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array | None,
    running_var: Array | None,
    eps: float,
) -> Array:
    """Normalise each channel by its running statistics."""
    if running_mean is None or running_var is None:
        raise InvalidArgument("running_mean and running_var are needed unless training=True")
    values = _channels_last(
        input, weight=weight, bias=bias, running_mean=running_mean, running_var=running_var
    )
    return _like(input, _rescaled(values, running_mean, _widen(running_var), weight, bias, eps))


@op(expose="nowhere")
def group_norm(
    input: Array, num_groups: int, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5
) -> Array:
    """Normalise each sample over each of `num_groups` groups of channels."""
    values = _channels_last(input, weight=weight, bias=bias)
    batch, channels, *spatial = input.shape
    if num_groups < 1 or channels % num_groups:
        raise RuntimeError(f"{channels} channels do not divide into {num_groups} groups")
    width = channels // num_groups

    # Pixels are averaged first, so that the inner loops run over all channels and not over a group's few.
    def group_mean(pixels: Array) -> Array:
        return pixels.mean(1).reshape(batch, 1, num_groups, width).mean(-1).repeat(width, -1)

    normal = _standardized(values.reshape(batch, math.prod(spatial), channels), group_mean, eps)
    return _like(input, _affine(normal.reshape(values.shape), weight, bias))


def _trailing_axes(input: Array, normalized_shape: Sizes, **parameters: Array | None) -> tuple[int, ...]:
    shape = tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
    if not shape or input.shape[-len(shape) :] != shape:
        raise RuntimeError(f"normalized_shape {shape} must be the end of the input's shape {input.shape}")
    _check_parameters(input, shape, **parameters)
    return tuple(range(-len(shape), 0))


@op(expose="nowhere")
def layer_norm(
    input: Array,
    normalized_shape: int | Sequence[int],
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
) -> Array:
    """Normalise over the last dimensions, which have the sizes `normalized_shape`."""
    over = _trailing_axes(input, normalized_shape, weight=weight, bias=bias)
    normal = _standardized(_widen(input), lambda rows: rows.mean(over, keepdims=True), eps)
    return _affine(normal, weight, bias).astype(input.dtype)


@op(expose="nowhere")
def rms_norm(
    input: Array, normalized_shape: int | Sequence[int], weight: Array | None = None, eps: float | None = None
) -> Array:
    """Divide by the root mean square over the last dimensions. `eps` defaults to the machine epsilon."""
    over = _trailing_axes(input, normalized_shape, weight=weight)
    values = _widen(input, "fc")
    floor = jnp.finfo(values.dtype).eps if eps is None else eps
    normal = values * lax.rsqrt(jnp.square(values).mean(over, keepdims=True) + floor)
    return _affine(normal, weight, None).astype(input.dtype)


@op(promote=COMMON, expose="nowhere")
def normalize(input: Array, p: float = 2.0, dim: int | Sequence[int] = 1, eps: float = 1e-12) -> Array:
    """Divide by the `p`-norm along `dim`, or by `eps` if that is larger."""
    return input / jnp.maximum(vector_norm(input, p, dim, True), eps)
