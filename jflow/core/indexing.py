"""`tensor[...]`. Integers and slices make a view; tensors, lists and masks then pick from it."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jflow.core import factories
from jflow.core.copying import as_source, clone, fill_, overwrite
from jflow.core.derive import deliver, method
from jflow.core.dispatch import NUMBERS, apply
from jflow.core.layout import Layout
from jflow.core.mutation import assign
from jflow.core.tensor import Tensor
from jflow.core.viewing import view_of
from jflow.core.views import broadcast_tensors
from jflow.engine.scope import lock, threads
from jflow.ops import indexing as kernels
from jflow.ops.arrays import kind

__all__ = ["argwhere", "index_put", "masked_select", "nonzero"]


class Pick(NamedTuple):
    """A tensor of integers for one dimension of the view, or a mask for several."""

    dim: int
    selector: Tensor

    @property
    def is_mask(self) -> bool:
        return self.selector._storage.spec.dtype.kind == "b"


def _part(part: Any) -> Any:
    """One part of a subscript as None, an ellipsis, a slice, an int or a tensor."""
    if part is None or part is ... or type(part) in (int, slice):
        return part
    if isinstance(part, list | tuple | range | np.ndarray | bool | np.bool_):
        part = factories.tensor(part, int if isinstance(part, Sequence) and not np.size(part) else None)
    if not isinstance(part, Tensor):
        if not hasattr(part, "__index__"):
            raise IndexError(
                f"an index is an int, slice, None, ..., list or tensor, not {type(part).__name__}"
            )
        return operator.index(part)
    dtype = part._storage.spec.dtype
    if kind(dtype) not in "bi":
        raise IndexError(f"a tensor used as an index must be of integers or bools, but it is {dtype}")
    if dtype == np.uint8:  # a mask, as in PyTorch
        return part.bool()
    # A 0-d integer makes a view, so its value is needed now. Inside a transform it may have none.
    return part.item() if kind(dtype) == "i" and not part.ndim and not part._level else part


def _width(part: Any) -> int:
    """How many of the tensor's dimensions `part` stands for."""
    if isinstance(part, Tensor):
        return part.ndim if part._storage.spec.dtype.kind == "b" else 1
    return 0 if part is None or part is ... else 1


def _walk(layout: Layout, parts: list[Any], picks: list[Pick]) -> Layout:
    """Apply the integers and slices in `parts` to `layout`, and list the others in `picks`."""
    used, ndim = sum(map(_width, parts)), len(layout.shape)
    if used > ndim:
        raise IndexError(f"too many indices: {used} for a tensor of shape {layout.shape}")
    dim, skipped = 0, ndim - used
    picks.clear()
    for part in parts:
        if type(part) is int:
            layout = layout.select(dim, part)
        elif type(part) is slice:
            start, stop, step = part.indices(layout.shape[dim])
            if step < 0:
                raise RuntimeError(f"a slice's step must be above 0, but it is {step}; use flip")
            layout, dim = layout.slice(dim, start, len(range(start, stop, step)), step), dim + 1
        elif part is None:
            layout, dim = layout.unsqueeze(dim), dim + 1
        elif part is ...:
            dim, skipped = dim + skipped, 0
        else:
            if not _width(part):
                layout, part = layout.unsqueeze(dim), part.reshape(1)
            picks.append(Pick(dim, part))
            covered = layout.shape[dim : dim + _width(part)]
            if picks[-1].is_mask and part.shape != covered:
                raise IndexError(
                    f"a mask of shape {tuple(part.shape)} does not match dimensions of sizes {covered}"
                )
            dim += len(covered)
    return layout


def _parse(tensor: Tensor, subscript: Any) -> tuple[Tensor, list[Pick]]:
    parts = [_part(part) for part in subscript] if type(subscript) is tuple else [_part(subscript)]
    picks: list[Pick] = []
    view = view_of(tensor, _walk, parts, picks)
    # In `memory`, a view is read without settling the storage, which keeps the next write cheap.
    unchanged = picks and view._layout == tensor._geometry and tensor._storage.memory is None
    return tensor if unchanged else view, picks


def _as_integers(picks: list[Pick]) -> tuple[list[Tensor], tuple[int, ...]]:
    """Masks become the positions that they select, which takes their values."""
    indices: list[Tensor] = []
    dims: list[int] = []
    for pick in picks:
        parts = np.nonzero(pick.selector._fetch()) if pick.is_mask else ()
        indices += [factories.tensor(part) for part in parts] or [pick.selector]
        dims += range(pick.dim, pick.dim + max(len(parts), 1))
    return indices, tuple(dims)


def _first_scalar(picks: list[Pick]) -> int | None:
    return next((at for at, pick in enumerate(picks) if not pick.selector.ndim), None)


def _needs_tape(*tensors: Tensor) -> bool:
    return threads.grad_enabled and any(tensor.requires_grad for tensor in tensors)


@method
def __getitem__(self: Tensor, subscript: Any) -> Tensor:
    view, picks = _parse(self, subscript)
    if not picks:
        return view
    # An integer drops its dimension before the other indices apply, even where its value is not known.
    while len(picks) > 1 and (at := _first_scalar(picks)) is not None:
        dim, scalar = picks.pop(at)
        view = apply(kernels.index, (view, [scalar.to(view.device)], (dim,)))
        picks[at:] = [Pick(later.dim - 1, later.selector) for later in picks[at:]]
    indices, dims = _as_integers(picks)
    if view.is_global:
        indices = [index.to(view.device) if index.is_local else index for index in indices]
    elif view.is_cpu:
        indices = [index.cpu() for index in indices]
        # NumPy serves a result whose size varies with no compile, and copies only what is picked from memory.
        if not _needs_tape(view) and (view._storage.is_shared() or any(pick.is_mask for pick in picks)):
            for tensor in (view, *indices):
                if not tensor._level:
                    tensor._fetch()
    return apply(kernels.index, (view, indices, dims))


@method
def __setitem__(self: Tensor, subscript: Any, value: Any) -> None:
    view, picks = _parse(self, subscript)
    if picks:
        _put(view, picks, value, accumulate=False)
    elif type(value) in NUMBERS:
        fill_(view, value)
    elif isinstance(value, Tensor) and value._storage is view._storage and value._layout == view._layout:
        if _needs_tape(view) and value._family is not view._family:  # otherwise, the end of `x[i] += y`
            overwrite(view, value)
    else:
        overwrite(view, _trimmed(value if isinstance(value, Tensor) else as_source(view, value), view.ndim))


def _trimmed(value: Tensor, ndim: int) -> Tensor:
    """`value` without the leading dimensions of size 1 that it has beyond `ndim`."""
    while value.ndim > ndim and value.shape[0] == 1:
        value = value[0]
    return value


def _put(view: Tensor, picks: list[Pick], value: Any, accumulate: bool) -> None:
    if _first_scalar(picks) is not None and any(pick.selector.ndim for pick in picks):
        raise IndexError(
            "inside a transform, an assignment cannot mix a 0-d tensor index with others; use index[None]"
        )
    values = as_source(view, value)
    operands = [values, *(pick.selector for pick in picks)]
    storage = view._storage
    in_numpy = storage.is_shared() and view.is_cpu
    on_host = in_numpy or all(tensor._storage.is_on_host() for tensor in (view, *operands))
    if on_host and not _needs_tape(view, values):
        indices, dims = _as_integers(picks)
        where = kernels.subscript(view._geometry.shape, [index._fetch() for index in indices], dims)
        source = values._fetch().copy()
        with lock:
            memory = storage.writable(view._layout)
            source = kernels.fitted(source, memory[where].shape)
            np.add.at(memory, where, source) if accumulate else memory.__setitem__(where, source)
        return
    with lock:  # threads may write to different elements of one tensor
        if len(picks) == 1 and picks[0].is_mask and not accumulate:
            result = apply(
                kernels.put_masked, (view, values, picks[0].selector.to(view.device), picks[0].dim)
            )
        else:
            indices, dims = _as_integers(picks)
            indices = [index.to(view.device) for index in indices]
            extra = max(index.ndim for index in indices) - len(dims)
            result = apply(
                kernels.put_indexed, (view, _trimmed(values, view.ndim + extra), indices, dims, accumulate)
            )
        assign(view, result)


@method
def index_put_(self: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False) -> Tensor:
    """`self[indices] = values` or, with `accumulate`, add them, once for each repeat of an index."""
    view, picks = _parse(self, tuple(indices))
    if picks:
        _put(view, picks, values, accumulate)
    else:
        view[...] = view + values if accumulate else values
    return self


@method
def index_put(input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False) -> Tensor:
    """`index_put_` on a copy."""
    return index_put_(clone(input), indices, values, accumulate)


@method
def nonzero(input: Tensor, *, as_tuple: bool = False, out: Tensor | None = None) -> Any:
    """The positions of the elements that are not zero: a row for each, or a tensor for each dimension."""
    flags = input._fetch() != 0
    if as_tuple:
        return tuple(factories.tensor(part, device=input.device) for part in np.nonzero(np.atleast_1d(flags)))
    return deliver(factories.tensor(np.argwhere(flags), device=input.device), out, "nonzero")


@method
def argwhere(input: Tensor) -> Tensor:
    """The positions of the elements that are not zero, a row for each."""
    return nonzero(input)


@method
def masked_select(input: Tensor, mask: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The elements where `mask` is set, in one dimension."""
    if mask._storage.spec.dtype.kind != "b":
        raise RuntimeError(f"masked_select: the mask must have dtype bool, but it is {mask.dtype}")
    input, mask = broadcast_tensors(input, mask)
    return deliver(input[mask], out, "masked_select")
