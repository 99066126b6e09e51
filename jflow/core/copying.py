"""Copies and conversions: between dtypes, between devices, and into a tensor that exists."""

from __future__ import annotations

from typing import Any

import numpy as np

from jflow.core import dtypes, factories
from jflow.core.derive import attach, method
from jflow.core.dispatch import NUMBERS, apply
from jflow.core.factories import Device, DType, Number
from jflow.core.mutation import assign, is_leaf_or_its_view
from jflow.core.tensor import Tensor, wrap
from jflow.core.viewing import view_of
from jflow.engine import devices
from jflow.engine.levels import is_per_device
from jflow.engine.scope import threads
from jflow.engine.tape import move_tracked
from jflow.engine.values import Value
from jflow.ops import creation

__all__ = ["clone"]

_DEVICES = (str, devices.device)


@method
def clone(input: Tensor, *, memory_format: object = None) -> Tensor:
    """A copy that shares no memory, and through which gradients flow."""
    return apply(creation.copy, (input, input._geometry.shape))


def _moved(input: Tensor, target: devices.device) -> Tensor:
    edge = input._history() if threads.grad_enabled else None
    is_recorded = threads.scope.capture or input._level or input.is_global or target.is_global
    if input._layout is not None and (input.is_cpu or target is devices.CPU) and not is_recorded:
        # The host slices a view for nothing, where a program would have to be compiled.
        host = input._fetch()
        value = Value.from_host(host, input.device, borrowed=input.is_cuda or input._storage.value is None)
        return wrap(*move_tracked((value, edge), target))
    return wrap(*move_tracked((input._read(), edge), target))


def converted(input: Tensor, device: devices.device, dtype: np.dtype) -> Tensor:
    """`input` itself if it is already there. Otherwise the narrower of the two dtypes crosses the bus."""
    spec = input._storage.spec
    if spec.device is not device and spec.dtype.itemsize <= dtype.itemsize:
        input = _moved(input, device)
    if spec.dtype != dtype:
        input = apply(creation.convert, (input, dtype))
    return input if input._storage.spec.device is device else _moved(input, device)


@method
def to(
    self: Tensor,
    *args: Any,
    device: Device = None,
    dtype: DType = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: object = None,
) -> Tensor:
    """This tensor on another device or in another dtype, or in those of another tensor."""
    flags = []
    for arg in args:
        if isinstance(arg, _DEVICES):
            device = arg
        elif isinstance(arg, Tensor):
            device, dtype = arg.device, arg.dtype
        elif isinstance(arg, dtypes.dtype | type):
            dtype = arg
        elif isinstance(arg, bool):
            flags.append(arg)  # non_blocking, then copy
        elif isinstance(arg, int):
            device = arg
        elif arg is not None:
            raise TypeError(f"to() takes a device, a dtype or a tensor, not {type(arg).__name__}")
    spec = self._storage.spec
    target = spec.device if device is None else devices.device(device)
    if spec.device.is_global and not target.is_global and not is_per_device():
        if isinstance(device, int) or (isinstance(device, str) and ":" in device):
            raise RuntimeError(
                f"a global tensor cannot go to the one device {target}; use to_global or to_local"
            )
        target = self.placement.of_type(target.type)
    result = converted(self, target, spec.dtype if dtype is None else dtypes.of(dtype).numpy)
    return clone(self) if result is self and (copy or flags[1:] == [True]) else result


@method
def cpu(self: Tensor) -> Tensor:
    """This tensor on the CPU."""
    return to(self, devices.CPU)


@method
def cuda(self: Tensor, device: Device = None, non_blocking: bool = False) -> Tensor:
    """This tensor on a GPU."""
    return to(self, "cuda" if device is None else device)


@method
def pin_memory(self: Tensor) -> Tensor:
    """A copy. Pinning is only a hint, since XLA stages transfers itself."""
    return clone(self)


@method
def type_as(self: Tensor, other: Tensor) -> Tensor:
    """This tensor in the dtype of `other`, and on its device."""
    return to(self, other)


def _type(self: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    """The name of this tensor's type or, given a dtype or such a name, the tensor converted to it."""
    if dtype is None:
        return f"jflow.{'cuda.' * self.is_cuda}{self.dtype.legacy_name}"
    if isinstance(dtype, dtypes.dtype):
        return to(self, dtype)
    *modules, name = (dtype if isinstance(dtype, str) else dtype.__name__).split(".")
    named = [each for each in dtypes.ALL if each.legacy_name == name]
    if not named:
        raise ValueError(f"unknown tensor type {dtype!r}; pass a dtype such as jflow.float32")
    return to(self, "cuda" if "cuda" in modules else "cpu", named[0])


def _caster(dtype: dtypes.dtype) -> Any:
    def convert(self: Tensor) -> Tensor:
        return converted(self, self.device, dtype.numpy)

    convert.__doc__ = f"This tensor as {dtype.numpy}."
    return convert


attach("type", _type)
attach("byte", _caster(dtypes.uint8))
attach("char", _caster(dtypes.int8))
for _name in ("bool", "short", "int", "long", "half", "bfloat16", "float", "double", "cfloat", "cdouble"):
    attach(_name, _caster(getattr(dtypes, _name)))


@method
def copy_(self: Tensor, other: Any = None, non_blocking: bool = False, *, src: Any = None) -> Tensor:
    """Take the elements of a tensor, array, list or number, broadcast to this shape, dtype and device."""
    other = src if other is None else other
    if threads.grad_enabled and is_leaf_or_its_view(self):
        # OneFlow allows this, and its autograd does not see it.
        copy_(self.detach(), other.detach() if isinstance(other, Tensor) else other)
        return self
    return overwrite(self, other)


def as_source(target: Tensor, source: Any) -> Tensor:
    """What is to be written to `target`, in its dtype and on its device."""
    if isinstance(source, np.generic):
        source = source.item()
    if type(source) in NUMBERS:
        return factories.full((), source, dtype=target.dtype, device=target.device)
    if not isinstance(source, Tensor):
        own = dtypes.BY_NUMPY.get(source.dtype) if isinstance(source, np.ndarray) else None
        source = factories.tensor(source, own if own and own.bytes < target.dtype.bytes else target.dtype)
    elif source.is_global != target.is_global and (source.is_global or source.ndim) and not is_per_device():
        raise RuntimeError(
            f"cannot copy from {source.device} to {target.device}, since one tensor is global and the other "
            "local; use to_global or to_local"
        )
    return converted(source, target.device, target.dtype.numpy)


def overwrite(target: Tensor, other: Any) -> Tensor:
    shape = target._geometry.shape
    if isinstance(other, Tensor):
        _check_broadcast(other._geometry.shape, shape)
    source = as_source(target, other)
    if source is other or source._geometry.shape != shape:
        _check_broadcast(source._geometry.shape, shape)
        source = apply(creation.copy, (source, shape))
    return assign(target, source, overwrites=True)


def _check_broadcast(source: tuple[int, ...], target: tuple[int, ...]) -> None:
    if len(source) > len(target) or any(
        n not in (1, wanted) for n, wanted in zip(source[::-1], target[::-1])
    ):
        raise RuntimeError(f"cannot copy a source of shape {source} into a tensor of shape {target}")


def without_repeats(tensor: Tensor) -> Tensor:
    """An expanded tensor with each place in memory only once, which can then be filled."""
    layout = tensor._layout
    if layout is None or not layout.repeats_elements():
        return tensor
    shape = tuple(size if stride else 1 for size, stride in zip(layout.shape, layout.strides))
    return view_of(tensor, lambda whole: whole._replace(shape=shape))


@method
def fill_(self: Tensor, value: Number | Tensor) -> Tensor:
    """Set every element to `value`."""
    if isinstance(value, Tensor) and value.ndim:
        raise RuntimeError(f"fill_ takes a number or a 0-d tensor, not one of shape {tuple(value.shape)}")
    overwrite(without_repeats(self), value)
    return self


@method
def zero_(self: Tensor) -> Tensor:
    """Set every element to 0."""
    target = without_repeats(self)
    assign(target, factories.zeros_like(target), overwrites=True)
    return self
