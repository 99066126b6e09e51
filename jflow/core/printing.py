"""A tensor as text: PyTorch's layout of the numbers, then OneFlow's suffixes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from jflow.core.tensor import Tensor

_OPENING = "tensor("


@dataclass(frozen=True)
class _Options:
    precision: int = 4
    threshold: float = 1000
    edgeitems: int = 3
    linewidth: int = 80
    sci_mode: bool | None = None


_PROFILES = {
    "default": _Options(),
    "short": _Options(precision=2, edgeitems=2),
    "full": _Options(threshold=math.inf),
}
_options = _Options()


def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    profile: str | None = None,
    sci_mode: bool | None = None,
) -> None:
    """Change how tensors print. An option left out keeps its value, but `sci_mode` returns to automatic."""
    global _options
    if profile is not None and profile not in _PROFILES:
        raise ValueError(f"set_printoptions: profile must be one of {list(_PROFILES)}, not {profile!r}")
    sizes = {"precision": precision, "threshold": threshold, "edgeitems": edgeitems, "linewidth": linewidth}
    given: dict[str, Any] = {name: size for name, size in sizes.items() if size is not None}
    for name, size in given.items():
        if size < 0:
            raise ValueError(f"set_printoptions: {name} must be 0 or more, not {size}")
    _options = replace(_PROFILES[profile] if profile else _options, sci_mode=sci_mode, **given)


def format_tensor(tensor: Tensor) -> str:
    """The text of `repr(tensor)`."""
    array = tensor._fetch()
    text = _OPENING + _format_array(array)
    # OneFlow keeps two more columns free on the numbers' last line than on a line of suffixes.
    room = _options.linewidth - 2
    for suffix in _suffixes(tensor, array):
        if len(f"{text.splitlines()[-1]}, {suffix}") <= room:
            text += f", {suffix}"
        else:
            text += f",\n{' ' * len(_OPENING)}{suffix}"
            room = _options.linewidth
    return text + ")"


def _suffixes(tensor: Tensor, array: np.ndarray) -> list[str]:
    suffixes = []
    if tensor.is_global:
        suffixes += [f"placement={tensor.placement}", f"sbp={tensor.sbp}"]
    elif tensor.is_cuda:
        suffixes.append(f"device='{tensor.device}'")
    if array.size == 0 and array.ndim != 1:
        suffixes.append(f"size={array.shape}")
    suffixes.append(f"dtype={tensor.dtype}")
    if tensor.grad_fn is not None:
        suffixes.append(f"grad_fn=<{tensor.grad_fn.name()}>")
    elif tensor.requires_grad:
        suffixes.append("requires_grad=True")
    return suffixes


def _format_array(array: np.ndarray) -> str:
    # Not np.array2string: it wraps rows at other places, and writes its ellipsis without the leading space.
    if array.size == 0:
        return "[]"
    edge = _options.edgeitems
    elided = [array.size > _options.threshold and length > 2 * edge for length in array.shape]
    if any(elided):
        ends = [*range(edge), *range(-edge, 0)]
        array = array[np.ix_(*(ends if cut else range(length) for cut, length in zip(elided, array.shape)))]
    write, width = _number_format(array)

    def nest(part: Any, axis: int) -> str:
        if axis == array.ndim:
            return write(part)
        items = [nest(item, axis + 1) for item in part]
        indent, depth = len(_OPENING) + axis, array.ndim - axis - 1
        if elided[axis]:
            items.insert(edge, "..." if depth or not edge else " ...")
        if not depth:
            per_line = max(1, (_options.linewidth - indent) // (width + len(", ")))
            items = [", ".join(items[start : start + per_line]) for start in range(0, len(items), per_line)]
        separator = "," + "\n" * max(depth, 1) + " " * (indent + 1)
        return f"[{separator.join(items)}]"

    return nest(array.tolist(), 0)


def _number_format(array: np.ndarray) -> tuple[Callable[[Any], str], int]:
    """One way to write all of the array's numbers, and the width of their column."""
    if array.dtype.kind == "c":
        (real, real_width), (imag, imag_width) = _number_format(array.real), _number_format(array.imag)

        def write_complex(number: complex) -> str:
            return f"{real(number.real)}+{imag(number.imag).lstrip()}j".replace("+-", "-")

        return write_complex, real_width + imag_width + len("j")
    write: Callable[[Any], str] = str
    if array.dtype.kind not in "biu":
        array = array.astype(np.float64)
        array = array[np.isfinite(array) & (array != 0)]
        write = _float_notation(np.abs(array)).format
    width = max((len(write(number)) for number in array.ravel().tolist()), default=1)
    return lambda number: write(number).rjust(width), width


def _float_notation(magnitudes: np.ndarray) -> str:
    """The format string that suits the magnitudes of an array's finite, non-zero numbers."""
    if magnitudes.size:
        low, high = float(magnitudes.min()), float(magnitudes.max())
        far_apart = low < 1e-4 or high > 1e8 or high / low > 1e3
        if far_apart if _options.sci_mode is None else _options.sci_mode:
            return f"{{:.{_options.precision}e}}"
    return f"{{:.{_options.precision}f}}" if (magnitudes % 1).any() else "{:#.0f}"
