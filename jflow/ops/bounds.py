"""Checks on the values in a tensor, above all that indices are in range.

A compiled program cannot raise, so it carries a fault: the scalars `(failed, index, size)`, which the
engine turns into an `IndexError` at the next read. Call these functions from a kernel's own body, not
from inside `jit`, `scan` or `custom_vjp`.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np

from jflow.ops.arrays import cast, namespace
from jflow.ops.context import context

JUST_FAILED = -1  # the engine replaces it by the op's position in the program
_TOO_WIDE, _BAD_WEIGHTS, _BAD_COUNT = 0, -1, -2


def describe(index: int, size: int) -> Exception:
    """The error that a fault stands for. Sizes below 1 are codes for the checks that are not on an index."""
    if size == _BAD_WEIGHTS:
        return RuntimeError("weights must be finite and not negative, and each row needs one above 0")
    if size == _TOO_WIDE:
        return OverflowError(
            f"{index} does not fit in the int32 that it is traced with; use custom_op(x64=True)"
        )
    if size < 0:
        expected = _BAD_COUNT - size
        return RuntimeError(
            f"the mask selects {index} elements, but there are {expected} values to put there"
        )
    return IndexError(f"index {index} is out of bounds for a dimension of size {size}")


def _report(bad: Any, index: Any, size: int) -> None:
    """Fail if any of `bad` is set, blaming the `index` there."""
    if namespace(bad) is np:
        if bad.any():
            raise describe(np.asarray(index)[bad][0], size)
    elif context.fault is not None:
        first = (context.fault[0] == 0) & bad.any()
        found: tuple[Any, ...] = (JUST_FAILED, jnp.where(bad, index, jnp.iinfo(index.dtype).min).max(), size)
        context.fault = tuple(jnp.where(first, new, old) for new, old in zip(found, context.fault))
        context.checks = True


def check_count(count: Any, expected: int) -> None:
    _report(count != expected, count, _BAD_COUNT - expected)


def check_weights(valid: Any) -> None:
    _report(~valid, cast(valid, "int32"), _BAD_WEIGHTS)


def narrowed(integers: Any) -> Any:
    """int64 as int32, which each of them must fit."""
    result = cast(integers, "int32")
    if integers.size:
        _report(result != integers, integers, _TOO_WIDE)
    return result


def checked(index: Any, size: int, *, negative: bool = False) -> Any:
    """`index`, checked against `size` and safe to use. With `negative`, -1 is the last element."""
    xp = namespace(index)
    if index.size == 0:
        return index
    if size == 0:
        raise IndexError("cannot index into a dimension of size 0")
    if index.dtype.itemsize < 4 or size >= 2**31:
        index = cast(index, "int64")
    bad = (index < (-size if negative else 0)) | (index >= size)
    _report(bad, index, size)
    return xp.where(bad, 0, xp.where(index < 0, index + size, index) if negative else index)


def unless_failed(new: Any, old: Any) -> Any:
    """`new`, or `old` after a failed check.

    The engine guards every in-place update so, unless its kernel calls this, and then guards all that it
    updates. One that writes a small part of a large tensor spares the engine a pass over the whole.
    """
    if context.fault is None:
        return new
    context.guards = True
    return jnp.where(context.fault[0] == 0, new, old)
