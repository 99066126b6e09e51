"""`Tensor`: a storage, a layout in it, and a place on the tape. Its neighbours add most methods."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar, overload

from jflow.core import dtypes
from jflow.core.family import Family, view_edge
from jflow.core.layout import Layout, contiguous
from jflow.core.methods import Methods
from jflow.core.printing import format_tensor
from jflow.core.storage import Storage
from jflow.engine import backward, devices, schedule
from jflow.engine.layouts import laid_out, sbp_of
from jflow.engine.levels import Level, clock
from jflow.engine.placements import Sbps, broadcast
from jflow.engine.scope import lock
from jflow.engine.tape import Edge, Node, Tracked
from jflow.engine.values import Spec, Value
from jflow.ops.arrays import axis, is_inexact

T = TypeVar("T", bound="Tensor")
_new = object.__new__


class Size(tuple[int, ...]):
    """The shape of a tensor."""

    __slots__ = ()

    def numel(self) -> int:
        return math.prod(self)

    def __getitem__(self, index: Any) -> Any:
        found = tuple.__getitem__(self, index)
        return Size(found) if type(index) is slice else found

    def __add__(self, other: Any) -> Size:
        return Size((*self, *other))

    def __repr__(self) -> str:
        return f"jflow.Size({list(self)})"


class Tensor(Methods):
    """An array that records what is done to it."""

    __slots__ = (
        "__dict__",
        "__weakref__",
        "_edge",
        "_family",
        "_grad",
        "_layout",
        "_leaf",
        "_storage",
        "_writes_seen",
    )
    _storage: Storage
    _layout: Layout | None  # None if it is the whole storage
    _edge: Edge | None  # where its gradient goes; for a view, `_history` brings it up to date
    _grad: Tensor | None
    _leaf: Leaf  # once it has needed a gradient
    _family: Family | None
    _writes_seen: int  # how many of the family's writes `_edge` reflects

    __array_priority__ = 1000  # so that `ndarray * tensor` is the tensor's to compute
    is_lazy = False

    def __repr__(self) -> str:
        if (level := self._level) is not None:
            return f"tensor(<{self._spec} inside {level.name}>)"
        return format_tensor(self)

    @property
    def _level(self) -> Level | None:
        """The transform inside which alone it has a meaning."""
        value = self._storage.value
        return value.level if value and value.level and value.level.confines(value) else None

    @property
    def _spec(self) -> Spec:
        spec = self._storage.spec
        return spec if self._layout is None else Spec(self._layout.shape, spec.dtype, spec.device)

    @property
    def _geometry(self) -> Layout:
        return self._layout or contiguous(self._storage.spec.shape)

    def _read(self) -> Value:
        if self._layout is None and (value := self._storage.value) is not None:
            return value
        # A parameter starts on the host. Recording its views even then makes the first step like the others.
        return self._storage.read(self._layout, on_host=self._edge is None)

    def _fetch(self) -> Any:
        return self._storage.fetch(self._layout)

    def _history(self) -> Edge | None:
        """`_edge`. An in-place op on a relative gives a view a new one."""
        family = self._family
        if family is not None and self._layout is not None and self._writes_seen != family.writes:
            self._set_edge(view_edge(family.spec, family.edge, self._layout))
            self._writes_seen = family.writes
        return self._edge

    def _relatives(self) -> Family:
        if self._family is None:
            self._family, self._writes_seen = Family(self), 0
        return self._family

    def _set_edge(self, edge: Edge | None) -> None:
        """Move on the tape, taking `retain_grad` along."""
        old, self._edge = self._edge, edge
        if old is not None and old[0].observers and old[1] in old[0].observers:
            observer = old[0].observers.pop(old[1])
            if edge is not None:
                edge[0].observers = {**(edge[0].observers or {}), edge[1]: observer}

    def _alias(self, cls: type[T]) -> T:
        """A tensor of class `cls` on the same elements, with no history."""
        return on_storage(self._storage, self._layout, cls)

    @property
    def shape(self) -> Size:
        return Size((self._layout or self._storage.spec).shape)

    @property
    def ndim(self) -> int:
        return len((self._layout or self._storage.spec).shape)

    @property
    def dtype(self) -> dtypes.dtype:
        return dtypes.of(self._storage.spec.dtype)

    @property
    def device(self) -> devices.device:
        """For a global tensor its placement, which anything that takes a device takes too."""
        return self._storage.spec.device

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def is_global(self) -> bool:
        return self.device.is_global

    @property
    def is_local(self) -> bool:
        return not self.device.is_global

    @property
    def nbytes(self) -> int:
        return self._spec.nbytes

    @overload
    def size(self) -> Size: ...
    @overload
    def size(self, dim: int) -> int: ...
    def size(self, dim: int | None = None) -> Size | int:
        return self.shape if dim is None else self._geometry.shape[self._axis(dim)]

    def stride(self, dim: int | None = None) -> Any:
        strides = self._geometry.strides
        return strides if dim is None else strides[self._axis(dim)]

    def _axis(self, dim: int) -> int:
        """`dim` counted from the front, where it must really exist."""
        if not (ndim := self.ndim):
            raise IndexError(f"dimension {dim} does not exist in a 0-d tensor")
        return axis(dim, ndim)

    def storage_offset(self) -> int:
        self._storage.leave_window()
        return self._geometry.offset

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> int:
        return self._spec.size

    ndimension, nelement = dim, numel

    def element_size(self) -> int:
        return self.dtype.bytes

    def get_device(self) -> int:
        if self.is_global:
            raise RuntimeError("a global tensor has no one device; see its placement, or take its to_local()")
        return self.device.index if self.is_cuda else -1

    def is_contiguous(self) -> bool:
        return self._layout is None or self._layout.is_contiguous()

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def is_complex(self) -> bool:
        return self.dtype.is_complex

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a 0-d tensor has no len() and cannot be iterated over; use .item()")
        return self._geometry.shape[0]

    def detach(self) -> Tensor:
        """The same elements, with no history."""
        return self._alias(Tensor)

    def detach_(self) -> Tensor:
        """Forget this tensor's history."""
        self._edge = self._family = None
        return self

    @property
    def data(self) -> Tensor:
        """`detach()`. Setting it gives this tensor other elements, and leaves its views the old ones."""
        return self._alias(Tensor)

    @data.setter
    def data(self, other: Tensor) -> None:
        if not isinstance(other, Tensor):
            raise TypeError(f".data must be set to a tensor, not {type(other).__name__}")
        if self._history() is not None:
            _check_differentiable(other)
        if (level := other._level) is not None:
            level.rebinds(self, other)
        self._storage, self._layout, self._family = other._storage, other._layout, None
        if self._edge is not None and isinstance(self._edge[0], Leaf):
            self._claim_storage()

    def _claim_storage(self) -> None:
        if not self._storage.is_trained():
            self._storage.leaf = weakref.ref(self)

    @property
    def requires_grad(self) -> bool:
        return self._history() is not None

    @requires_grad.setter
    def requires_grad(self, required: bool) -> None:
        self.requires_grad_(required)

    def requires_grad_(self: T, requires_grad: bool = True) -> T:
        """Say whether gradients are wanted for this leaf."""
        if not self.is_leaf:
            if not requires_grad:
                raise RuntimeError("requires_grad can be turned off only for a leaf; use .detach()")
        elif requires_grad and self._edge is None:
            _check_differentiable(self)
            if not hasattr(self, "_leaf"):
                self._leaf = Leaf(self)
            self._edge, self._family = (self._leaf, 0), None
            self._claim_storage()
        elif self._edge is not None and not requires_grad:
            self.detach_()
        return self

    @property
    def grad_fn(self) -> Node | None:
        edge = self._history()
        return None if edge is None or edge[0].is_leaf else edge[0]

    @property
    def is_leaf(self) -> bool:
        return self.grad_fn is None

    @property
    def grad(self) -> Any:
        """The accumulated gradient: a tensor, or None."""
        return self._grad

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if grad is not None:
            if not isinstance(grad, Tensor):
                raise TypeError(f".grad must be set to a tensor or None, not {type(grad).__name__}")
            _check_gradient(self._spec, grad._spec)
        self._grad = grad

    @grad.deleter
    def grad(self) -> None:
        self._grad = None

    def _sbp_of_likes(self) -> Sbps:
        """For a new tensor that goes with this global one, such as its gradient."""
        if self._edge is not None and isinstance(leaf := self._edge[0], Leaf) and leaf.sbps:
            return leaf.sbps
        return tuple(each if each.kind == "split" else broadcast for each in sbp_of(self._read()))

    def _accumulate(self, gradient: Tracked) -> None:
        with lock:
            grad = self._grad
            if gradient[0].level is not None:
                gradient[0].level.accumulates(self)
            if gradient[0].spec is not self._storage.spec:
                _check_gradient(self._spec, gradient[0].spec)
            if grad is None:
                if gradient[0].spec.device.is_global and gradient[0].level is None:
                    gradient = laid_out(gradient[0], self._sbp_of_likes()), gradient[1]
                self._grad = wrap(*gradient)
                return
            _check_gradient(self._spec, grad._spec)
            if gradient[1] is None and grad._edge is None:
                grad._storage.write(grad._layout, backward.add((grad._read(), None), gradient)[0])
            else:
                self._grad = wrap(*backward.add((grad._read(), grad._history()), gradient))


class Leaf(Node):
    """Where the tape ends, in a tensor's `.grad`."""

    sbps: Sbps | None = None  # for the gradient and the optimizer's state, in place of the tensor's own

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(())
        self.tensor = weakref.ref(tensor)
        self.after: dict[Any, Any] = {}  # hooks for when `.grad` is up to date

    def name(self) -> str:
        return "accumulate_grad"

    def backward(self, grads: list[Any], create_graph: bool, retain: bool) -> Sequence[Any]:
        tensor = self.tensor()
        if tensor is not None and tensor._edge is not None:
            tensor._accumulate(grads[0])
            if self.after:
                for hook in list(self.after.values()):
                    hook(tensor)
        return ()


def wrap(value: Value, edge: Edge | None = None) -> Tensor:
    """A tensor with a storage of its own."""
    tensor = _new(Tensor)
    storage = tensor._storage = _new(Storage)  # quicker than its constructor, on a hot path
    storage.value, storage.spec, storage.memory = value, value.spec, None
    storage.epoch = clock.epoch
    tensor._edge = edge
    tensor._layout = tensor._grad = tensor._family = None
    return tensor


def on_storage(storage: Storage, layout: Layout | None, cls: Any = Tensor) -> Any:
    """A tensor on `storage` with no history and no family."""
    tensor = _new(cls)
    tensor._storage, tensor._layout = storage, layout
    tensor._edge = tensor._grad = tensor._family = None
    return tensor


def compute(tensors: Iterable[Tensor]) -> None:
    """Launch the pending work that `tensors` need, and no other."""
    schedule.compute([value for tensor in tensors if (value := tensor._storage.value) is not None])


def _check_differentiable(tensor: Tensor) -> None:
    if not is_inexact(tensor._storage.spec.dtype):
        raise RuntimeError(
            f"only floating-point and complex tensors can require gradients, not {tensor.dtype}"
        )


def _check_gradient(tensor: Spec, grad: Spec) -> None:
    if grad is not tensor:
        raise RuntimeError(
            f"a gradient must match its tensor, which is {tensor} on {tensor.device}, "
            f"but it is {grad} on {grad.device}"
        )
