"""Tensors that share another's storage. Making one records nothing: it is only a new layout."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

from jflow.core.copying import clone
from jflow.core.derive import attach, method
from jflow.core.factories import integers
from jflow.core.family import view_edge
from jflow.core.layout import Layout, resolve
from jflow.core.tensor import Size, Tensor
from jflow.core.viewing import parts_of, relative_of, view_of
from jflow.engine.scope import threads
from jflow.ops import arrays
from jflow.ops.arrays import axes, axis

__all__ = [
    "as_strided", "broadcast_shapes", "broadcast_tensors", "broadcast_to", "chunk", "diagonal", "expand",
    "flatten", "moveaxis", "movedim", "narrow", "permute", "reshape", "select", "split", "squeeze",
    "swapaxes", "swapdims", "t", "tensor_split", "transpose", "unbind", "unflatten", "unsqueeze",
]  # fmt: skip

Sizes = int | Sequence[int]


@method
def view(self: Tensor, *shape: Sizes) -> Tensor:
    """The same elements in another shape, which the strides must allow."""
    wanted = resolve(integers(shape), self._spec.size)
    if self._geometry.reshape(wanted) is None:
        raise RuntimeError(
            f"a tensor of shape {tuple(self.shape)} and strides {self.stride()} cannot be viewed "
            f"as {wanted}; use .reshape(...), which copies when it must"
        )
    return view_of(self, Layout.reshape, wanted)


@method
def reshape(input: Tensor, *sizes: Sizes, shape: Sequence[int] | None = None) -> Tensor:
    """The same elements in another shape: a view if the strides allow, and otherwise a copy."""
    wanted = resolve(integers(sizes if shape is None else [shape]), input._spec.size)
    fits = input._layout is None or input._layout.reshape(wanted) is not None
    return view_of(input if fits else clone(input), Layout.reshape, wanted)


@method
def view_as(self: Tensor, other: Tensor) -> Tensor:
    """`view` in the shape of `other`."""
    return view(self, other.shape)


@method
def reshape_as(self: Tensor, other: Tensor) -> Tensor:
    """`reshape` to the shape of `other`."""
    return reshape(self, other.shape)


def _contiguous(self: Tensor, memory_format: object = None) -> Tensor:
    """This tensor if its elements lie in row order, and otherwise a copy."""
    return self if self.is_contiguous() else clone(self)


@method
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merge the dimensions from `start_dim` to `end_dim`."""
    shape = input._geometry.shape
    first, last = axis(start_dim, len(shape)), axis(end_dim, len(shape))
    if first > last:
        raise RuntimeError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}")
    if shape and first == last:
        return input
    return reshape(input, (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]))


@method
def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """Split one dimension into several."""
    dim, shape = input._axis(dim), input._geometry.shape
    return view(input, (*shape[:dim], *resolve(integers([sizes]), shape[dim]), *shape[dim + 1 :]))


@method
def squeeze(input: Tensor, dim: Sizes | None = None, *more: int) -> Tensor:
    """Drop the dimensions of size 1: all, or those among `dim`."""
    shape = input._geometry.shape
    named = () if dim in ((), []) else axes((dim, *more) if more else dim, len(shape))  # type: ignore[arg-type]
    return view_of(input, Layout.keep, [d for d, size in enumerate(shape) if size != 1 or d not in named])


@method
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """Insert a dimension of size 1."""
    return view_of(input, Layout.unsqueeze, axis(dim, input.ndim + 1))


@method
def permute(input: Tensor, *order: Sizes, dims: Sequence[int] | None = None) -> Tensor:
    """Reorder the dimensions."""
    given, ndim = integers(order if dims is None else [dims]), input.ndim
    found = [axis(dim, ndim) for dim in given]
    if sorted(found) != list(range(ndim)):
        raise RuntimeError(f"permute: {given} must name each of the tensor's {ndim} dimensions once")
    return view_of(input, Layout.keep, found)


@method
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """Swap two dimensions."""
    order = list(range(input.ndim))
    first, second = axis(dim0, len(order)), axis(dim1, len(order))
    if order:
        order[first], order[second] = second, first
    return view_of(input, Layout.keep, order)


@method
def t(input: Tensor) -> Tensor:
    """Transpose a matrix."""
    if input.ndim > 2:
        raise RuntimeError(f"t() takes at most 2 dimensions, but the tensor has {input.ndim}; use transpose")
    return transpose(input, 0, -1)


def _reversed_dims(self: Tensor) -> Tensor:
    """The dimensions in reverse order."""
    return view_of(self, Layout.keep, range(self.ndim)[::-1])


def _matrices_transposed(self: Tensor) -> Tensor:
    """The last two dimensions swapped."""
    return transpose(self, -2, -1) if self.ndim else self


@method
def movedim(input: Tensor, source: Sizes, destination: Sizes) -> Tensor:
    """Move some dimensions, and keep the others in order."""
    ndim = input.ndim
    sources, destinations = ([axis(dim, ndim) for dim in integers([dims])] for dims in (source, destination))
    if not len(set(sources)) == len(sources) == len(destinations) == len(set(destinations)):
        raise RuntimeError(
            f"movedim: {source} and {destination} must name equally many dimensions, each once"
        )
    moved, rest = dict(zip(destinations, sources)), (dim for dim in range(ndim) if dim not in sources)
    return view_of(input, Layout.keep, [moved[dim] if dim in moved else next(rest) for dim in range(ndim)])


@method
def expand(input: Tensor, *sizes: Sizes, size: Sequence[int] | None = None) -> Tensor:
    """Repeat dimensions of size 1 without copying. A size of -1 stays as it is."""
    return view_of(input, Layout.expand, integers(sizes if size is None else [size]))


@method
def expand_as(self: Tensor, other: Tensor) -> Tensor:
    """`expand` to the shape of `other`."""
    return expand(self, other.shape)


@method
def broadcast_to(input: Tensor, shape: Sequence[int]) -> Tensor:
    """`expand` to `shape`."""
    return expand(input, shape)


def broadcast_shapes(*shapes: Sizes) -> Any:
    """The shape that all of `shapes` broadcast to."""
    return Size(arrays.broadcast_shapes(*(integers([shape]) for shape in shapes)))


def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Each tensor expanded to the shape that they all broadcast to."""
    shape = broadcast_shapes(*(tensor.shape for tensor in tensors))
    return tuple(expand(tensor, shape) for tensor in tensors)


@method
def select(input: Tensor, dim: int, index: int) -> Tensor:
    """One position along `dim`, without that dimension."""
    return view_of(input, Layout.select, input._axis(dim), operator.index(index))


@method
def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    """`length` positions along `dim`, from `start`."""
    dim, start = input._axis(dim), operator.index(start)
    size = input.size(dim)
    if not -size <= start <= size:
        raise IndexError(f"narrow: start {start} is out of range for a dimension of size {size}")
    start += size * (start < 0)
    if not 0 <= length <= size - start:
        raise RuntimeError(f"narrow: length {length} from {start} does not fit a dimension of size {size}")
    return view_of(input, Layout.slice, dim, start, operator.index(length))


def _between(input: Tensor, dim: int, cuts: Sequence[int]) -> tuple[Tensor, ...]:
    spans = [range(input.size(dim))[start:stop] for start, stop in pairwise(cuts)]
    if sum(map(len, spans)) != input.size(dim):  # cuts that go backwards make parts that overlap
        return tuple(view_of(input, Layout.slice, dim, span.start, len(span)) for span in spans)
    return parts_of(input, dim, Layout.slice, [(span.start, len(span)) for span in spans])


@method
def split(
    input: Tensor, split_size_or_sections: Any = None, dim: int = 0, *, split_size: Any = None
) -> tuple[Tensor, ...]:
    """Cut along `dim` into parts of one size, or of the sizes listed."""
    split_size_or_sections = split_size if split_size_or_sections is None else split_size_or_sections
    dim, size = input._axis(dim), input.size(dim)
    sizes = integers([split_size_or_sections])
    if not isinstance(split_size_or_sections, list | tuple) and sizes[0] > 0:
        return _between(input, dim, [*range(0, max(size, 1), sizes[0]), size])
    if sum(sizes) != size or min(sizes, default=0) < 0:
        raise RuntimeError(f"split: sizes {split_size_or_sections} do not add up to the dimension's {size}")
    return _between(input, dim, [0, *accumulate(sizes)])


@method
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Cut along `dim` into at most `chunks` parts of one size."""
    if chunks <= 0:
        raise RuntimeError(f"chunk: the number of chunks must be above 0, but it is {chunks}")
    size = input.size(dim)
    return split(input, -(-size // chunks) if size else [0] * chunks, dim)


@method
def tensor_split(input: Tensor, indices_or_sections: Sizes | Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """Cut along `dim` at the given indices, or into that many parts of nearly one size."""
    dim, size = input._axis(dim), input.size(dim)
    cuts = indices_or_sections.tolist() if isinstance(indices_or_sections, Tensor) else indices_or_sections
    if isinstance(cuts, list | tuple):
        return _between(input, dim, [0, *cuts, size])
    if (count := operator.index(cuts)) <= 0:  # type: ignore[arg-type]
        raise RuntimeError(f"tensor_split: the number of sections must be above 0, but it is {count}")
    return _between(
        input, dim, [part * (size // count) + min(part, size % count) for part in range(count + 1)]
    )


@method
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """Every position along `dim`, without that dimension."""
    return parts_of(input, input._axis(dim), Layout.select, zip(range(input.size(dim))))


@method
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A diagonal of two dimensions, as the last dimension."""
    return view_of(input, Layout.diagonal, offset, dim1, dim2)


@method
def unfold(self: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """Every window of `size` along `dimension`, `step` apart, with the window as a last dimension."""
    return view_of(self, Layout.unfold, axis(dimension, self.ndim), size, step)


@method
def as_strided(
    input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    """Any view of the tensor's storage."""
    own = input.storage_offset()
    offset = own if storage_offset is None else storage_offset
    layout, count = Layout(integers([size]), integers([stride]), offset), input._storage.spec.size
    if (
        len(size) != len(stride)
        or min(offset, 0, *size, *stride) < 0
        or layout.span() > max(count - offset, 0)
    ):
        raise RuntimeError(f"as_strided: {layout} does not fit a storage of {count} elements")
    view = relative_of(input, layout)
    if threads.grad_enabled and input._edge is not None:
        view._edge = view_edge(input._storage.spec, input._relatives().edge, layout)
    return view


def _reshaping_in_place(function: Callable[..., Tensor]) -> None:
    """Attach `function_`, which changes the tensor's own layout."""

    def update(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if threads.grad_enabled and self.requires_grad and self.is_leaf:
            raise RuntimeError("a leaf tensor that requires grad cannot be reshaped in place")
        view = function(self, *args, **kwargs)
        self._layout = view._layout
        if view._family is None:
            self._family = None
        else:
            self._writes_seen = view._writes_seen
            self._set_edge(view._edge)
        return self

    update.__doc__ = function.__doc__
    attach(f"{function.__name__}_", update)


swapaxes = swapdims = transpose
moveaxis = movedim
attach("swapaxes", transpose)
attach("swapdims", transpose)
attach("moveaxis", movedim)
attach("contiguous", _contiguous)
attach("T", property(_reversed_dims))
attach("mT", property(_matrices_transposed))
for _function in (squeeze, unsqueeze, transpose, t):
    _reshaping_in_place(_function)
