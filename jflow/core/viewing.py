"""Making a view, and giving it its place on the tape."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from jflow.core import functions
from jflow.core.dispatch import notice_forward
from jflow.core.factories import zeros
from jflow.core.family import view_edge
from jflow.core.layout import Layout, contiguous
from jflow.core.tensor import Tensor, on_storage, wrap
from jflow.engine.scope import threads
from jflow.engine.tape import Edge, Node
from jflow.engine.values import Spec


def view_of(parent: Tensor, change: Callable[..., Any], *args: Any) -> Tensor:
    """The view whose layout is `change(parent's layout, *args)`."""
    layout = change(parent._geometry, *args)
    view = relative_of(parent, layout)
    if threads.grad_enabled and parent._edge is not None:
        # The gradient goes to the parent and not straight to the storage, since the parent may have hooks.
        relative = layout if parent._layout is None else change(contiguous(parent._layout.shape), *args)
        view._edge = view_edge(parent._spec, parent._edge, relative)
    return view


def relative_of(parent: Tensor, layout: Layout) -> Tensor:
    """A tensor in `parent`'s family, yet to be given its history. Without gradients, it is as if detached."""
    view = on_storage(parent._storage, layout)
    if parent._history() is None or threads.grad_enabled:
        family = view._family = parent._relatives()
        view._writes_seen = family.writes
        if threads.scope.after_backward:
            notice_forward([parent._edge])
    return view


def parts_of(
    parent: Tensor, dim: int, change: Callable[..., Layout], arguments: Iterable[Any]
) -> tuple[Tensor, ...]:
    """Views that tile `parent` along `dim`. They share one node, so that their gradients are joined once."""
    arguments = list(arguments)
    parts = tuple(relative_of(parent, change(parent._geometry, dim, *each)) for each in arguments)
    if threads.grad_enabled and parent._edge is not None:
        whole = contiguous(parent._geometry.shape)
        node = _Parts(parent._spec, parent._edge, dim, [change(whole, dim, *each) for each in arguments])
        for position, part in enumerate(parts):
            part._edge = node, position
    return parts


class _Parts(Node):
    is_pure = True

    def __init__(self, spec: Spec, edge: Edge, dim: int, layouts: list[Layout]) -> None:
        super().__init__([edge], len(layouts))
        self.spec, self.dim, self.layouts = spec, dim, layouts

    def name(self) -> str:
        return "split_backward"

    def backward(self, grads: list[Any], create_graph: bool, retain: bool) -> Iterable[Any]:
        spec = self.spec
        given = [(layout, grad) for layout, grad in zip(self.layouts, grads) if grad]
        if len(given) == 1:  # which part it is stays an input of the program
            ((layout, grad),) = given
            edge = view_edge(spec, self.edges[0], layout)
            return edge[0].backward([grad], create_graph, retain) if edge else ()
        parts = [
            wrap(*grad) if grad else zeros(layout.shape, dtype=spec.dtype, device=spec.device)
            for layout, grad in zip(self.layouts, grads)
        ]
        join = functions.cat if parts[0].ndim == len(spec.shape) else functions.stack
        whole = join(parts, self.dim)
        return [(whole._read(), whole._edge)]
