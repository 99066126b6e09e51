"""Changing a tensor in place: its storage is rebound, and its family takes on the new history."""

from __future__ import annotations

from jflow.core.dispatch import apply, moved
from jflow.core.family import write_edge
from jflow.core.tensor import Tensor
from jflow.engine.levels import is_per_device
from jflow.engine.scope import threads
from jflow.ops import creation
from jflow.ops.promotion import can_cast


def is_leaf_or_its_view(tensor: Tensor) -> bool:
    """Whether changing it would change a leaf that needs a gradient."""
    if tensor._family is not None:
        return tensor._family.is_frozen
    return tensor._edge is not None and tensor._edge[0].is_leaf


def assign(target: Tensor, source: Tensor, *, overwrites: bool = False) -> Tensor:
    """Give `target` the elements of `source`: a new result of the same shape, dtype and device.

    With `overwrites`, `source` was not computed from `target`, whose history then gets a gradient of zero.
    """
    layout = target._layout
    if layout is not None and layout.repeats_elements():
        raise RuntimeError(
            "cannot write to an expanded tensor, whose elements share places in memory; clone() it"
        )
    taped = threads.grad_enabled and (source._edge or target._history())
    if taped and is_leaf_or_its_view(target):
        raise RuntimeError(
            "a leaf tensor that requires grad, or a view of one, cannot be changed in place; "
            "do it under jflow.no_grad(), or on a clone()"
        )
    target._storage.write(layout, source._read())
    if taped:
        family = target._family if layout is None else target._relatives()
        before, edge = target._edge if family is None else family.edge, source._edge
        if layout is not None or edge is None or (overwrites and before):
            edge = write_edge(target._storage.spec, before, target._geometry, edge)
        target._set_edge(edge) if family is None else family.rewrite(edge)
    return target


def assign_result(target: Tensor, result: Tensor, name: str) -> Tensor:
    """Finish the in-place form of the op `name`."""
    wanted, found = target._spec, result._spec
    if found is not wanted:
        if found.shape != wanted.shape:
            raise RuntimeError(
                f"{name}: a result of shape {found.shape} does not fit a tensor of shape {wanted.shape}"
            )
        if found.device is not wanted.device and is_per_device():
            return assign_result(target, moved(result, wanted.device), name)
        if found.device is not wanted.device:
            raise RuntimeError(f"{name}: a result on {found.device} does not fit a tensor on {wanted.device}")
        if not can_cast(found.dtype, wanted.dtype):
            raise RuntimeError(
                f"{name}: a result of dtype {found.dtype} cannot be cast to the tensor's {wanted.dtype}; "
                "convert the tensor first"
            )
        result = apply(creation.convert, (result, wanted.dtype))
    elif result._storage is target._storage:
        result = apply(creation.copy, (result, wanted.shape))
    return assign(target, result)


def assign_out(out: Tensor, result: Tensor, name: str) -> Tensor:
    """Finish the `out=` form of the op `name`, which may resize `out`."""
    if threads.grad_enabled and (result.requires_grad or out.requires_grad):
        raise RuntimeError(f"{name}: out= cannot be differentiated; leave it out, or use jflow.no_grad()")
    if out.shape != result.shape and can_cast(result._spec.dtype, out._spec.dtype):
        out.data = apply(creation.constant, (tuple(result.shape), out._spec.dtype, 0), out.device)
    return assign_result(out, result, name)
