"""Random numbers as a pure function of a key, so the host and every device draw the same ones.

The generator is Threefry-2x32 with 13 rounds (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3").
It needs only 32-bit additions, rotations and xors, which XLA fuses into whatever consumes them.
"""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np

from jflow.ops import bounds
from jflow.ops.arrays import cast, kind, widened
from jflow.ops.context import context
from jflow.ops.declare import Array, Key, Operand, Scalar, op

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_HOST_CHUNK = 2**15  # counters at a time, so that NumPy's passes stay in the cache


def threefry(key: Key, low: Any, high: Any, rounds: int = 13) -> tuple[Any, Any]:
    """Two random uint32 words for each counter `(low, high)`."""
    first, second = (context.namespace.asarray(word).astype("uint32") for word in key)
    words = first, second, first ^ second ^ np.uint32(_PARITY)
    left, right = low + first, high + second
    for turn in range(rounds):
        rotation = _ROTATIONS[turn % 8]
        left += right
        right = ((right << rotation) | (right >> 32 - rotation)) ^ left
        if turn % 4 == 3:
            injection = turn // 4 + 1
            left += words[injection % 3]
            right += words[(injection + 1) % 3] + np.uint32(injection)
    return left, right


def _draw(key: Key, shape: tuple[int, ...], transform: Any) -> Any:
    """An array of `transform(word, word)`, each element from a counter of its own."""
    xp, count = context.namespace, math.prod(shape)
    if count >= 2**32:
        raise RuntimeError(f"one draw makes fewer than 2**32 numbers, but shape {shape} has {count}")
    chunk = _HOST_CHUNK if xp is np else 2**32
    parts = [
        transform(*threefry(key, xp.arange(start, min(start + chunk, count), dtype="uint32"), np.uint32(0)))
        for start in range(0, max(count, 1), chunk)
    ]
    return (xp.concatenate(parts) if len(parts) > 1 else parts[0]).reshape(shape)


def _fraction(word: Any, dtype: np.dtype, extra: Any = None) -> Any:
    """Random bits as a multiple of `dtype`'s precision in [0, 1), which no later rounding lifts to 1."""
    digits = min(ml_dtypes.finfo(dtype).nmant + 1, 32)
    fraction = cast((word >> 32 - digits).astype("int32" if digits < 32 else "uint32"), widened(dtype))
    if digits == 32 and extra is not None:
        fraction = fraction + cast(extra >> 11, dtype) * 2.0**-21
    return fraction * 2.0**-digits


def _joined(high: Any, low: Any) -> Any:
    """Two words as one, which with x64 off is the low word alone."""
    return (cast(high, "uint64") << 16 << 16) | cast(low, "uint64")


def _paired(draw: Any, key: Key, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    parts = draw(key, (*shape, 2), np.finfo(dtype).dtype)
    return cast(parts[..., 0] + 1j * parts[..., 1], dtype)


def uniform(key: Key, shape: tuple[int, ...], dtype: Any) -> Any:
    """Numbers in [0, 1)."""
    dtype = np.dtype(dtype)
    if kind(dtype) == "c":
        return _paired(uniform, key, shape, dtype)
    return _draw(key, shape, lambda high, low: cast(_fraction(high, dtype, low), dtype))


def gaussian(key: Key, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """Standard normal numbers, by the Box-Muller transform."""
    if kind(dtype) == "c":
        return _paired(gaussian, key, shape, dtype) * math.sqrt(0.5)
    xp = context.namespace

    def transform(first: Any, second: Any) -> Any:
        radius = xp.sqrt(-2 * xp.log((cast(first, dtype) + 0.5) * 2.0**-32))
        return radius * xp.cos(2 * math.pi * _fraction(second, dtype))

    return _draw(key, shape, transform)


@op(host="always", differentiable=False, expose="nowhere")
def derive_key(key: Key, salt: Key) -> tuple[Array, Array]:
    """The two words of an unrelated key, for each element of `salt`."""
    xp = context.namespace
    low, high = xp.broadcast_arrays(*(xp.asarray(word).astype("uint32") for word in salt))
    first, second = threefry(key, low, high, rounds=20)
    return first.astype("int32"), second.astype("int32")


@op(host="always", expose="nowhere")
def draw_uniform(
    key: Key, shape: tuple[int, ...], dtype: np.dtype, low: Scalar = 0, high: Scalar = 1
) -> Array:
    """Numbers from `low` up to `high`."""
    xp = context.namespace
    fractions = cast(uniform(key, shape, dtype), widened(dtype))
    if kind(dtype) == "c":
        return cast(fractions * (high - low) + low * (1 + 1j), dtype)
    numbers, first, end = (cast(xp.asarray(x), dtype) for x in (fractions * (high - low) + low, low, high))
    return xp.where(numbers == end, first, numbers)


@op(host="always", expose="nowhere")
def draw_normal(
    key: Key, shape: tuple[int, ...], dtype: np.dtype, mean: Scalar = 0, std: Scalar = 1
) -> Array:
    """Normally distributed numbers."""
    return cast(gaussian(key, shape, widened(dtype)) * std + mean, dtype)


@op(host="always", expose="nowhere")
def draw_exponential(key: Key, shape: tuple[int, ...], dtype: np.dtype, rate: Scalar) -> Array:
    """Exponentially distributed numbers, all above 0."""
    xp, wide = context.namespace, widened(dtype)
    numbers = -xp.log1p(-uniform(key, shape, wide)) / rate
    return cast(xp.maximum(numbers, float(ml_dtypes.finfo(dtype).tiny)), dtype)


@op(host="always", expose="nowhere")
def draw_integers(key: Key, shape: tuple[int, ...], dtype: np.dtype, low: Scalar, last: Scalar) -> Array:
    """Integers from `low` to `last`, both included."""
    xp = context.namespace
    bits = _draw(key, shape, _joined)
    first = cast(xp.asarray(low), "uint64")
    count = cast(xp.asarray(last), "uint64") - first + 1  # 0 stands for all 64 bits
    return cast(cast(xp.where(count == 0, bits, bits % xp.maximum(count, 1)) + first, "int64"), dtype)


@op(host="always", expose="nowhere")
def draw_permutation(key: Key, count: int, dtype: np.dtype) -> Array:
    """The integers below `count`, shuffled."""
    ranks = _draw(key, (count,), _joined)
    return cast(context.namespace.argsort(ranks), dtype)


@op(host="always", differentiable=False, expose="nowhere")
def draw_bernoulli(key: Key, shape: tuple[int, ...], dtype: np.dtype, p: Operand) -> Array:
    """1 with probability `p`, and otherwise 0."""
    return cast(uniform(key, shape, "float32") < p, dtype)


@op(host="always", differentiable=False, expose="nowhere")
def draw_categories(key: Key, weights: Array, count: int, replacement: bool) -> Array:
    """`count` positions from each row of `weights`, in proportion to them."""
    xp, categories = context.namespace, weights.shape[-1]
    weights = cast(weights, "float64")
    valid = ((weights >= 0) & xp.isfinite(weights)).all(-1) & (weights > 0).any(-1)
    bounds.check_weights(valid)
    if not replacement:
        # The order of arrival in a race of exponential clocks is a draw without replacement.
        speeds = weights / draw_exponential(key, weights.shape, weights.dtype, 1)
        return cast(
            xp.argmax(speeds, -1)[..., None] if count == 1 else xp.argsort(-speeds, -1)[..., :count], "int64"
        )
    # Each row's cumulative weights are scaled into [row, row + 1], so that one search serves all rows.
    totals = xp.cumsum(weights.reshape(-1, categories), -1)
    rows = xp.arange(len(totals))[:, None]
    points = rows + uniform(key, (len(totals), count), "float64") * (1 - 2.0**-30)
    found = xp.searchsorted((rows + totals / totals[:, -1:]).reshape(-1), points.reshape(-1), side="right")
    return cast(found % categories, "int64").reshape(*weights.shape[:-1], count)
