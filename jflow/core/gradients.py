"""A tensor's side of the backward pass: starting one, and hooks."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any

from jflow.core.copying import converted
from jflow.core.derive import attach, method
from jflow.core.tensor import Tensor, wrap
from jflow.engine.backward import passes, run_backward
from jflow.engine.binding import Static, binder
from jflow.engine.calls import Call
from jflow.engine.recording import record
from jflow.engine.scope import threads
from jflow.engine.tape import Edge, Tracked
from jflow.engine.values import Spec
from jflow.ops import creation

Tensors = Tensor | Sequence[Tensor]
Gradients = Tensor | Sequence[Tensor | None] | None

_scale: ContextVar[tuple[Any, Any]] = ContextVar("scale", default=(None, None))


class RemovableHandle:
    """Registers a hook in `hooks`, until `remove()` or the end of a `with` block."""

    def __init__(self, hooks: MutableMapping[Any, Any], hook: Any) -> None:
        self._hooks = hooks
        hooks[self] = hook

    def remove(self) -> None:
        self._hooks.pop(self, None)

    def __enter__(self) -> RemovableHandle:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def listed(given: Any) -> list[Any]:
    return [given] if given is None or isinstance(given, Tensor) else list(given)


def edge_of(tensor: Tensor, purpose: str) -> Edge:
    edge = tensor._history()
    if edge is None:
        raise RuntimeError(
            f"{purpose} needs a tensor that requires grad, but this one does not: it was made under no_grad, "
            "detached, or computed only from tensors that do not require grad"
        )
    return edge


def as_gradient(grad: Any, spec: Spec, source: str, keep_history: bool) -> Tracked:
    """A gradient from the user's code, checked against the `spec` of what it is the gradient of."""
    if not isinstance(grad, Tensor):
        raise TypeError(f"{source} must be a tensor, not {type(grad).__name__}")
    if grad.shape != spec.shape:
        raise RuntimeError(f"{source} has shape {tuple(grad.shape)}, but its tensor has shape {spec.shape}")
    grad = converted(grad, spec.device, spec.dtype)
    return grad._read().snapshot(), grad._history() if keep_history else None


def _seed(output: Tensor, grad: Tensor | None, create_graph: bool) -> tuple[Edge, Tracked]:
    edge, spec = edge_of(output, "backward"), output._spec
    if grad is not None:
        return edge, as_gradient(grad, spec, "the gradient given to backward", create_graph)
    if spec.size != 1 or spec.dtype.kind == "c":
        raise RuntimeError(
            f"backward needs a gradient unless the output is one real number, but it is {spec}; "
            "reduce it with .sum() or .mean(), or pass a gradient"
        )
    return edge, (record(_ones(spec), [], None)[0], None)


@lru_cache(maxsize=64)
def _ones(spec: Spec) -> Call:
    template = Static(spec.shape, tuple), Static(spec.dtype, type(spec.dtype)), Static(1, int)
    return binder.bind(creation.constant, template, spec.device)


def differentiate(
    outputs: Tensors,
    grads: Gradients,
    inputs: Sequence[Tensor] | None,
    retain: bool | None,
    create_graph: bool,
) -> list[Tracked | None]:
    """The gradients of `inputs` or, if there are none, nothing: the gradients then go into the leaves."""
    roots = listed(outputs)
    given = [None] * len(roots) if grads is None else listed(grads)
    if len(given) != len(roots):
        raise RuntimeError(f"there are {len(roots)} outputs to differentiate, but {len(given)} gradients")
    seeds = [_seed(output, grad, create_graph) for output, grad in zip(roots, given)]
    targets = None if inputs is None else [edge_of(tensor, "a gradient") for tensor in inputs]
    if targets == []:
        raise RuntimeError("the list of inputs to differentiate with respect to is empty")
    found = run_backward(seeds, targets, create_graph, create_graph if retain is None else retain)
    return [found.get(target) for target in targets or ()]


@contextmanager
def scaled_losses(
    scale: Callable[[Tensor], Tensor] | None, postpone: Callable[[Callable[[], None]], None] | None = None
) -> Iterator[None]:
    """In the block, `backward` starts from `scale(loss)`. So `nn.Graph` reaches the user's own call.

    With `postpone`, the pass is handed to that and not run.
    """
    token = _scale.set((scale, postpone))
    try:
        yield
    finally:
        _scale.reset(token)


@method
def backward(
    tensors: Any,
    gradient: Gradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensors | None = None,
) -> None:
    """Add the gradient of this tensor to the `.grad` of every leaf that it comes from, or of `inputs`."""
    scale, postpone = _scale.get()
    if scale is not None:
        with scaled_losses(None):  # a backward pass inside this one has scaled gradients already
            run = partial(
                backward, [*map(scale, listed(tensors))], gradient, retain_graph, create_graph, inputs
            )
            postpone(run) if postpone else run()
        return
    targets = None if inputs is None else list(dict.fromkeys(listed(inputs)))
    with passes:
        found = differentiate(tensors, gradient, targets, retain_graph, create_graph)
        for target, grad in zip(targets or (), found):
            if grad is not None and target.is_leaf:
                target._leaf.backward([grad], create_graph, False)
            elif grad is not None and not _retains_grad(target):
                target._accumulate(grad)


@method
def register_hook(self: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    """Call `hook` with this tensor's gradient. What it returns, unless None, takes the gradient's place."""
    node, position = edge_of(self, "register_hook")

    def run(tracked: Tracked) -> Tracked:
        grad = wrap(*tracked)
        result = hook(grad)
        spec = tracked[0].spec
        return as_gradient(grad if result is None else result, spec, "a hook's result", threads.grad_enabled)

    if node.hooks is None:
        node.hooks = {}
    return RemovableHandle(node.hooks, (position, run))


@method
def register_post_accumulate_grad_hook(self: Tensor, hook: Callable[[Tensor], None]) -> RemovableHandle:
    """Call `hook` with this leaf, once its `.grad` is up to date."""
    if not edge_of(self, "register_post_accumulate_grad_hook")[0].is_leaf:
        raise RuntimeError("only a leaf accumulates gradients; use register_hook")
    return RemovableHandle(self._leaf.after, hook)


@method
def retain_grad(self: Tensor) -> None:
    """Fill this tensor's `.grad` although it is not a leaf."""
    node, position = edge_of(self, "retain_grad")
    reference = weakref.ref(self)

    def keep(grad: Tracked) -> None:
        if (tensor := reference()) is not None:
            tensor._accumulate(grad)

    if not node.is_leaf:
        node.observers = {**(node.observers or {}), position: keep}


def _retains_grad(self: Tensor) -> bool:
    """Whether `retain_grad` was called on it."""
    edge = self._history()
    return edge is not None and edge[1] in (edge[0].observers or ())


attach("retains_grad", property(_retains_grad))
