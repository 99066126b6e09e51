"""Clearing and clipping the gradients of many parameters."""

from __future__ import annotations

import math
from collections.abc import Iterable

from jflow.core import factories, functions
from jflow.core.tensor import Tensor, compute
from jflow.engine import membership
from jflow.engine.scope import threads

REPLICA = "DistributedDataParallel"  # the key of its hook on a parameter, which the latest wrapper takes over


def with_gradients(parameters: Tensor | Iterable[Tensor]) -> Iterable[tuple[list[Tensor], list[Tensor]]]:
    """For each device, the parameters there that have a gradient, and those gradients."""
    by_device: dict[object, tuple[list[Tensor], list[Tensor]]] = {}
    device = None
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        if (gradient := parameter._grad) is not None:
            if parameter._storage.spec.device is not device:
                device = parameter.device
                owners, gradients = by_device.setdefault(device, ([], []))
            owners.append(parameter)
            gradients.append(gradient)
    if membership.is_expected:
        for owners, gradients in by_device.values():
            if any(hasattr(owner, "_leaf") and REPLICA in owner._leaf.after for owner in owners):
                launch_apart(gradients)
    return by_device.values()


def launch_apart(tensors: Iterable[Tensor]) -> None:
    """Keep the work on replicas' tensors out of the next program.

    Where a program is cut changes its rounding. So they would drift apart if one rank read a norm in between.
    """
    capture = threads.scope.capture
    compute(tensors) if capture is None else capture.cut()


def clear_gradients(parameters: Iterable[Tensor], set_to_none: bool) -> None:
    for parameter in parameters:
        if set_to_none:
            parameter._grad = None
        elif (gradient := parameter.grad) is not None:
            # One made with `create_graph` has to leave its graph behind.
            parameter.grad = (gradient.detach() if gradient.requires_grad else gradient).zero_()


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    fused: bool = False,
) -> Tensor:
    """Scale the gradients so that their joint norm is at most `max_norm`, and return the norm that they had.

    Only `error_if_nonfinite` reads a value, which splits the training step into two programs.
    """
    groups = [gradients for _, gradients in with_gradients(parameters)]
    max_norm, order = float(max_norm), float(norm_type)
    if not groups:
        return factories.tensor(0.0)
    if len(groups) == 1 and not error_if_nonfinite:
        return functions.clip_total_norm(groups[0], max_norm, order)
    norms = [functions.total_norm(gradients, order) for gradients in groups]
    # The norm of order 0 counts tensors, and counts add up.
    total = functions.total_norm([norm.to(norms[0].device) for norm in norms], order or 1.0)
    if error_if_nonfinite and not math.isfinite(total.item()):
        raise RuntimeError(
            f"the gradients' norm of order {order} is {total.item()}, which is non-finite and cannot be "
            "clipped; pass error_if_nonfinite=False to scale by it anyway"
        )
    for gradients in groups:
        functions.clip_total_norm(gradients, max_norm, order, total.to(gradients[0].device))
    return total


def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """Clamp each element of the gradients to [-clip_value, clip_value]."""
    for _, gradients in with_gradients(parameters):
        functions.clip_values(gradients, float(clip_value))
