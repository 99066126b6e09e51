"""Whose work is pending: each thread has a scope of its own."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from jflow.engine.graph import Graph

if TYPE_CHECKING:
    from jflow.engine.capture import Capture
    from jflow.engine.values import Value
    from jflow.ops.autocast import Autocast

NODE_LIMIT = 2048

# Guards graphs, caches and launches. A thread may use a value that is pending in another's scope.
lock = threading.RLock()


class Scope:
    def __init__(self, *, traced: bool = False) -> None:
        self.traced = traced  # it lies inside a JAX transform, so values may hold tracers
        self.graphs: dict[Graph, None] = {}
        self.capture: Capture | None = None  # while there is one, new work goes there and not into graphs
        self.journal: list[Any] | None = None  # under `checkpoint`: each recorded call, and each tape node
        self.in_module = False
        self.is_due: bool | None = None  # inside a mapped function: whether to run when that returns
        self.error: Exception | None = None  # what one of its launches reported, until it is raised
        self.restart()
        with lock:
            scopes.add(self)

    def restart(self) -> None:
        """Forget what was counted since everything last ran."""
        self.node_count = 0  # an upper bound, like `input_bytes`
        self.node_limit = NODE_LIMIT
        self.input_bytes = 0.0
        self.after_backward = False
        self.is_training = False  # an outermost module was entered in training mode, with gradients
        self.evaluated: set[int] = set()  # ids of the outermost modules entered outside training


class Threads(threading.local):
    def __init__(self) -> None:
        self.scope = Scope()
        self.grad_enabled = True
        self.autocast: Autocast | None = None
        self.skip: Value | None = None  # see `conditions.skipping_if`


scopes: WeakSet[Scope] = WeakSet()
threads = Threads()


def without_autocast(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    outer, threads.autocast = threads.autocast, None
    try:
        return function(*args, **kwargs)
    finally:
        threads.autocast = outer
