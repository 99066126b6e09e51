"""The tensors in a parallel module's arguments and results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jflow.core.tensor import Tensor
from jflow.core.trees import flatten, unflatten
from jflow.engine.devices import device as Device


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """A tree with `function` of each tensor, or `tree` itself if that changes none."""
    leaves: list[Any] = []
    shape = flatten(tree, leaves)
    mapped = [function(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    return tree if all(new is old for new, old in zip(mapped, leaves)) else unflatten(shape, iter(mapped))


def moved(tree: Any, target: Device) -> Any:
    return map_tensors(lambda tensor: tensor.to(target), tree)
