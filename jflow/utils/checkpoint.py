"""Activation checkpointing: keep a function's inputs, and compute the rest again in the backward pass."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, TypeVar

from jflow.engine.levels import stack
from jflow.engine.scope import threads
from jflow.utils.forgetting import forget

__all__ = ["checkpoint", "checkpoint_sequential"]

T = TypeVar("T")


def checkpoint(
    function: Callable[..., T],
    /,
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    context_fn: None = None,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    **kwargs: Any,
) -> T:
    """`function(*args, **kwargs)`, whose intermediate results are not kept for the backward pass.

    That pass repeats the ops that were recorded, and does not call `function` again. So it always has the
    same random draws and dtypes, and PyTorch's options for running it again have nothing to change.
    """
    if context_fn is not None:
        raise NotImplementedError(
            "checkpoint takes no context_fn, since the function runs only once; enter the context inside it"
        )
    if not threads.grad_enabled or stack.levels:
        return function(*args, **kwargs)
    scope = threads.scope
    outer, journal = scope.journal, list[Any]()
    try:
        scope.journal = journal
        result = function(*args, **kwargs)
    finally:
        scope.journal = outer
    forget(journal) if outer is None else outer.append(journal)
    return result


def checkpoint_sequential(
    functions: Iterable[Callable[[Any], Any]],
    segments: int,
    input: Any,
    use_reentrant: bool | None = None,
    *,
    preserve_rng_state: bool = True,
) -> Any:
    """Call a `Sequential` or a list of functions in turn, in `segments` runs of equal length.

    Each run is checkpointed but the last, which takes the remainder, and whose results are needed at once.
    """
    layers = list(functions)
    if not 1 <= segments <= len(layers):
        raise ValueError(f"segments must be from 1 to the {len(layers)} functions given, but got {segments}")
    length = len(layers) // segments
    last = length * (segments - 1)
    for start in range(0, last, length):
        input = checkpoint(_in_turn, layers[start : start + length], input)
    return _in_turn(layers[last:], input)


def _in_turn(layers: list[Callable[[Any], Any]], input: Any) -> Any:
    return reduce(lambda result, layer: layer(result), layers, input)
