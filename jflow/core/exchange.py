"""Handing a tensor's elements to Python, NumPy, `pickle` and `copy`."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from jflow.core import dtypes, factories
from jflow.core.copying import clone
from jflow.core.derive import method
from jflow.core.tensor import Tensor, on_storage
from jflow.engine.devices import CPU


@method
def item(self: Tensor) -> Any:
    """The only element, as a Python number."""
    if self._spec.size != 1:
        raise RuntimeError(
            f"only a tensor with one element is a number, but this one has shape {tuple(self.shape)}; "
            "index or reduce it first, as with .any() or .sum()"
        )
    return self._fetch().item()


@method
def tolist(self: Tensor) -> Any:
    """The elements, as nested lists of Python numbers."""
    return self._fetch().tolist()


@method
def numpy(self: Tensor, *, force: bool = False) -> np.ndarray:
    """The elements as a NumPy array, which shares a CPU tensor's memory. bfloat16 becomes float32."""
    if self.dtype is dtypes.bfloat16:
        return self._fetch().astype(np.float32)
    return self._storage.share(self._layout) if self.device is CPU else np.array(self._fetch())


@method
def __array__(self: Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    if copy and self.dtype is not dtypes.bfloat16:
        return np.array(self._fetch(), dtype)
    if copy is False and (self.device is not CPU or self.dtype is dtypes.bfloat16):
        raise ValueError(f"NumPy cannot share a tensor of {self.dtype} on {self.device}; allow a copy")
    return np.asarray(numpy(self), dtype, copy=copy)


@method
def __bool__(self: Tensor) -> bool:
    return bool(item(self))


@method
def __int__(self: Tensor) -> int:
    return int(item(self))


@method
def __float__(self: Tensor) -> float:
    return float(item(self))


@method
def __complex__(self: Tensor) -> complex:
    return complex(item(self))


@method
def __index__(self: Tensor) -> int:
    if self.numel() != 1 or self.is_floating_point() or self.is_complex():
        raise TypeError(f"only an integer tensor with one element is an index, not {self._spec}")
    return int(item(self))


@method
def __round__(self: Tensor, ndigits: int | None = None) -> Any:
    return round(item(self), ndigits)


@method
def __format__(self: Tensor, spec: str) -> str:
    return (
        format(item(self), spec)
        if self.ndim == 0 or (spec and self.numel() == 1)
        else format(repr(self), spec)
    )


@method
def __iter__(self: Tensor) -> Iterator[Tensor]:
    rows = range(len(self))
    return iter(self.unbind()) if self.requires_grad else map(self.__getitem__, rows)


@method
def __contains__(self: Tensor, element: Any) -> bool:
    return bool((self == element).any())


@method
def __deepcopy__(self: Tensor, memo: dict[Any, Any]) -> Tensor:
    """Tensors that are copied together, and share a storage, share the copy of it."""
    if self._storage not in memo:
        memo[self._storage] = clone(on_storage(self._storage, None))._storage
    memo[id(self)] = twin = on_storage(memo[self._storage], self._layout, type(self))
    twin.requires_grad_(self.requires_grad)
    twin._grad = copy.deepcopy(self._grad, memo)
    twin.__dict__.update(copy.deepcopy(self.__dict__, memo))
    return twin


@method
def __copy__(self: Tensor) -> Tensor:
    twin = self._alias(type(self)).requires_grad_(self.requires_grad)
    twin.__dict__.update(self.__dict__)
    return twin


@method
def __reduce__(self: Tensor) -> tuple[Any, ...]:
    device, *sbp = (self.placement, self.sbp) if self.is_global else (str(self.device),)
    return unpickle, (type(self), np.array(self._fetch()), device, self.requires_grad, *sbp), self.__dict__


def unpickle(
    cls: type[Tensor], array: np.ndarray, device: Any, requires_grad: bool, sbp: Any = None
) -> Tensor:
    """Stored pickles name this function, so its place and its parameters must stay."""
    return factories.tensor(array, device=device, sbp=sbp)._alias(cls).requires_grad_(requires_grad)
