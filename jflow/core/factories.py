"""New tensors: from data, and from nothing."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jflow.core import dtypes
from jflow.core.derive import attach, deliver, method
from jflow.core.dispatch import NUMBERS, apply
from jflow.core.layout import Layout
from jflow.core.storage import Storage
from jflow.core.tensor import Size, Tensor, on_storage, wrap
from jflow.engine import devices, transfers
from jflow.engine.binding import binder
from jflow.engine.layouts import laid_out
from jflow.engine.placements import placement as Placement
from jflow.ops import creation
from jflow.ops.arrays import cast, kind
from jflow.ops.declare import Op
from jflow.ops.promotion import Operands, number_dtype, result_type

__all__ = [
    "arange", "as_tensor", "empty", "empty_like", "eye", "from_numpy", "full", "full_like", "linspace",
    "logspace", "ones", "ones_like", "tensor", "zeros", "zeros_like",
]  # fmt: skip

DType = dtypes.dtype | type | None
Device = devices.device | str | int | None
Number = bool | int | float | complex
_NESTS = (list, tuple, range)


def integers(sizes: Sequence[Any]) -> tuple[int, ...]:
    """Sizes given spread or as one sequence."""
    if len(sizes) == 1 and isinstance(sizes[0], list | tuple):
        sizes = sizes[0]
    return tuple(map(operator.index, sizes))


def shape_of(sizes: Sequence[Any], size: Sequence[int] | None = None) -> tuple[int, ...]:
    shape = integers(sizes if size is None else [size])
    if min(shape, default=0) < 0:
        raise RuntimeError(f"a tensor cannot have a negative size, as in shape {shape}")
    return shape


def number_of(given: Any) -> Any:
    return given.item() if isinstance(given, Tensor | np.generic | np.ndarray) else given


def check_fits(number: Any, dtype: np.dtype) -> None:
    if kind(dtype) == "i" and not isinstance(number, complex):
        limits = np.iinfo(dtype)
        # As in PyTorch, a negative number may wrap around in an unsigned type.
        if not (limits.min or -limits.max) - 1 < number < limits.max + 1:
            raise RuntimeError(f"the value {number} cannot be converted to {dtype} without overflow")


def create(
    op: Op,
    arguments: Callable[[np.dtype], Sequence[Any]],
    fallback: np.dtype | None = None,
    *,
    dtype: DType = None,
    device: Device = None,
    requires_grad: bool = False,
    out: Tensor | None = None,
    pin_memory: bool = False,
    memory_format: object = None,
    placement: Placement | None = None,
    sbp: Any = None,
) -> Tensor:
    """Apply `op` to the `arguments` for the dtype chosen. These keywords are those of every factory."""
    if out is not None:
        dtype, device = dtype or out.dtype, out.device if device is None and placement is None else device
    chosen = (
        dtypes.of(dtype).numpy if dtype else binder.settings.default_dtype if fallback is None else fallback
    )
    place = _place(device, placement, sbp)
    made = apply(op, arguments(chosen), place)
    if isinstance(place, Placement) and sbp is not None:
        made = wrap(laid_out(made._read(), place.sbps(sbp, made.ndim)))
    made = deliver(made, out, op.name)
    return made.requires_grad_() if requires_grad else made


def _place(device: Device, placement: Placement | None, sbp: Any) -> devices.device:
    if placement is None and (sbp is None or isinstance(device, Placement)):
        return devices.device("cpu" if device is None else device)
    if device is not None or sbp is None or not isinstance(placement, Placement):
        raise ValueError(
            "a global tensor takes placement=jflow.placement(...) and sbp=... together, and no device, "
            f"but got {placement=}, {sbp=} and {device=}"
        )
    return placement


def like(input: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    """`options`, with the dtype and device of `input` unless they are given."""
    given = {name: option for name, option in options.items() if option is not None}
    return {"dtype": input.dtype, "device": None if "placement" in given else input.device} | given


def shaped_like(input: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    """`like`, for a tensor of the same shape, which is split in the same way too."""
    options = like(input, options)
    if input.is_global and options["device"] is input.device and input._level is None:
        options.setdefault("sbp", input._sbp_of_likes())
    return options


def _infer(data: Any) -> np.dtype:
    """The dtype for `data`. Python's floats, and as in OneFlow a lone NumPy one, count as the default."""
    found: set[Any] = set()
    level: list[Any] = [float(data) if isinstance(data, float) else data]
    while level:
        types = set(map(type, level))
        found.update(types.intersection(NUMBERS))
        if types.issubset(NUMBERS):
            break
        arrays = [item for item in level if type(item) not in NUMBERS and not isinstance(item, _NESTS)]
        arrays = [item._spec if isinstance(item, Tensor) else np.asarray(item) for item in arrays]
        found.update(array.dtype if array.dtype.isnative else array.dtype.newbyteorder() for array in arrays)
        level = [part for item in level if isinstance(item, _NESTS) for part in item]
    default = binder.settings.default_dtype
    listed = [
        number_dtype(each, default) if isinstance(each, type) else dtypes.of(each).numpy for each in found
    ]
    return result_type(Operands(listed or [default], (), (), default))


def _host_array(data: Any, dtype: DType) -> np.ndarray:
    """A copy of `data` that nothing else holds."""
    array = np.asarray(data._fetch() if isinstance(data, Tensor) else data)
    if array.dtype.kind not in "biufcV":
        raise TypeError(f"a tensor holds numbers of at most 64 bits, but this data is of type {array.dtype}")
    chosen = dtypes.of(dtype).numpy if dtype else _infer(data)
    if array.size and kind(chosen) == "i" and isinstance(data, (*_NESTS, int, float)):
        check_fits(array.min().item(), chosen)
        check_fits(array.max().item(), chosen)
    with np.errstate(all="ignore"):
        converted = np.asarray(cast(array, chosen))
    return np.array(converted, order="C", copy=True if np.may_share_memory(converted, array) else None)


def tensor(
    data: Any,
    dtype: DType = None,
    device: Device = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
    *,
    placement: Placement | None = None,
    sbp: Any = None,
) -> Tensor:
    """A tensor with a copy of `data`: a number, nested lists, a NumPy array or a tensor.

    For a global tensor, every rank gives the same whole value.
    """
    place = _place(device, placement, sbp)
    if isinstance(place, Placement) and sbp is not None:
        whole = data.detach().to(dtype) if isinstance(data, Tensor) else tensor(data, dtype)
        made = wrap(place.network.move(whole._read(), place, place.sbps(sbp, whole.ndim)))
    elif isinstance(data, Tensor):
        made = data.detach().to(device=device, dtype=dtype, copy=True)
    else:
        made = wrap(transfers.upload(_host_array(data, dtype), place))
    return made.requires_grad_() if requires_grad else made


def from_numpy(ndarray: np.ndarray) -> Tensor:
    """A CPU tensor that shares the array's memory, both ways."""
    if not isinstance(ndarray, np.ndarray):
        raise TypeError(f"from_numpy takes a NumPy array, not {type(ndarray).__name__}; use jflow.tensor")
    array, width = np.asarray(ndarray), dtypes.of(ndarray.dtype).bytes
    if array.flags.c_contiguous:
        return on_storage(Storage.sharing(array.view()), None)
    if any(stride < 0 or stride % width for stride in array.strides):
        raise ValueError(f"a tensor cannot share an array with strides {array.strides}; pass array.copy()")
    layout = Layout(array.shape, tuple(stride // width for stride in array.strides), 0)
    bits = np.lib.stride_tricks.as_strided(array.view(f"V{width}"), (layout.span(),), (width,))
    return on_storage(Storage.sharing(bits.view(array.dtype)), layout)


def as_tensor(data: Any, dtype: DType = None, device: Device = None) -> Tensor:
    """`data` as a tensor, which shares its memory and history if it can."""
    if isinstance(data, np.ndarray) and min(data.strides, default=0) >= 0 and data.dtype.isnative:
        data = from_numpy(data)
    return data.to(device=device, dtype=dtype) if isinstance(data, Tensor) else tensor(data, dtype, device)


def zeros(*sizes: int | Sequence[int], size: Sequence[int] | None = None, **options: Any) -> Tensor:
    """A tensor of zeros."""
    return create(creation.constant, lambda dtype: (shape_of(sizes, size), dtype, 0), **options)


def ones(*sizes: int | Sequence[int], size: Sequence[int] | None = None, **options: Any) -> Tensor:
    """A tensor of ones."""
    return create(creation.constant, lambda dtype: (shape_of(sizes, size), dtype, 1), **options)


def full(size: int | Sequence[int], fill_value: Number | Tensor, **options: Any) -> Tensor:
    """A tensor with one value everywhere."""
    number = number_of(fill_value)

    def arguments(dtype: np.dtype) -> Sequence[Any]:
        check_fits(number, dtype)
        return shape_of([size]), dtype, number

    return create(
        creation.filled, arguments, number_dtype(type(number), binder.settings.default_dtype), **options
    )


def zeros_like(input: Tensor, **options: Any) -> Tensor:
    """Zeros with the shape, dtype and device of `input`."""
    return zeros(input.shape, **shaped_like(input, options))


def ones_like(input: Tensor, **options: Any) -> Tensor:
    """Ones with the shape, dtype and device of `input`."""
    return ones(input.shape, **shaped_like(input, options))


def full_like(input: Tensor, fill_value: Number, **options: Any) -> Tensor:
    """One value, with the shape, dtype and device of `input`."""
    return full(input.shape, fill_value, **shaped_like(input, options))


empty, empty_like = zeros, zeros_like


def arange(start: Any = 0, end: Any = None, step: Any = 1, **options: Any) -> Tensor:
    """Numbers from `start` up to `end`, `step` apart. A lone argument is the end."""
    start, end, step = map(number_of, (0, start, step) if end is None else (start, end, step))
    if options.get("dtype") in (dtypes.int64, int) and math.isfinite(end - start):  # as PyTorch counts them
        start, end, step = int(start), int(end), int(step)
    if not step or not math.isfinite(end - start) or (end - start) * step < 0:
        raise RuntimeError(f"arange cannot go from {start} to {end} in steps of {step}")
    whole = all(isinstance(number, int) for number in (start, end, step))
    count = -((start - end) // step) if whole else math.ceil((end - start) / step)
    fallback = dtypes.int64.numpy if whole else None
    return create(creation.progression, lambda dtype: (start, step, count, dtype), fallback, **options)


def _spaced(start: Any, end: Any, steps: int, base: float | None, options: dict[str, Any]) -> Tensor:
    start, end, (count,) = number_of(start), number_of(end), shape_of([steps])
    fallback = number_dtype(type(start + end + 0.0), binder.settings.default_dtype)

    def arguments(dtype: np.dtype) -> Sequence[Any]:
        ends = (int(start), int(end)) if kind(dtype) == "i" and base is None else (start, end)
        return *ends, (ends[1] - ends[0]) / max(count - 1, 1), count, dtype, base

    return create(creation.spaced, arguments, fallback, **options)


def linspace(start: Number | Tensor, end: Number | Tensor, steps: int, **options: Any) -> Tensor:
    """`steps` evenly spaced numbers from `start` to `end`."""
    return _spaced(start, end, steps, None, options)


def logspace(
    start: Number | Tensor, end: Number | Tensor, steps: int, base: float = 10.0, **options: Any
) -> Tensor:
    """`steps` powers of `base`, with evenly spaced exponents from `start` to `end`."""
    return _spaced(start, end, steps, base, options)


def eye(n: int, m: int | None = None, **options: Any) -> Tensor:
    """A matrix with ones on its diagonal."""
    shape = shape_of([n, n if m is None else m])
    return create(creation.identity_matrix, lambda dtype: (*shape, dtype), **options)


@method
def new_zeros(self: Tensor, *sizes: int | Sequence[int], **options: Any) -> Tensor:
    """Zeros with this tensor's dtype and device."""
    return zeros(*sizes, **like(self, options))


@method
def new_ones(self: Tensor, *sizes: int | Sequence[int], **options: Any) -> Tensor:
    """Ones with this tensor's dtype and device."""
    return ones(*sizes, **like(self, options))


@method
def new_full(self: Tensor, size: Sequence[int], fill_value: Number, **options: Any) -> Tensor:
    """One value, with this tensor's dtype and device."""
    return full(size, fill_value, **like(self, options))


@method
def new_tensor(self: Tensor, data: Any, **options: Any) -> Tensor:
    """A copy of `data`, with this tensor's dtype and device."""
    return tensor(data, **like(self, options))


def _construct(args: Sequence[Any], dtype: DType, device: Device, **spread: Any) -> Tensor:
    if args and (isinstance(args[0], Size) or all(isinstance(arg, int | np.integer) for arg in args)):
        return zeros(*args, dtype=dtype, device=device, **spread)
    (data,) = args or [()]
    return tensor(data, dtype, device, **spread)


def __new__(cls: type[Any], *args: Any, device: Device = None, placement: Any = None, sbp: Any = None) -> Any:
    """`Tensor(data)` or `Tensor(*sizes)`, in the default dtype."""
    return _construct(args, dtypes.get_default_dtype(), device, placement=placement, sbp=sbp)._alias(cls)


@method
def new(self: Tensor, *args: Any) -> Tensor:
    """`Tensor(data)` or `Tensor(*sizes)`, with this tensor's dtype and device."""
    return _construct(args, self.dtype, self.device)


attach("new_empty", new_zeros)
attach("__new__", staticmethod(__new__))


class _OfDType(type):
    dtype: dtypes.dtype

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor) and instance.dtype is cls.dtype and instance.is_cpu

    def __call__(cls, *args: Any, device: Device = None) -> Tensor:
        return _construct(args, cls.dtype, device)


def typed_constructor(dtype: dtypes.dtype) -> Any:
    """A class such as `FloatTensor`."""
    return _OfDType(dtype.legacy_name, (), {"dtype": dtype, "__module__": "jflow"})
