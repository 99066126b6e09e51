"""Ops whose gradient the user writes."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, Self

from jflow.autograd.modes import no_grad
from jflow.core.atoms import atom_key
from jflow.core.factories import zeros
from jflow.core.gradients import as_gradient
from jflow.core.mutation import assign
from jflow.core.tensor import Tensor, wrap
from jflow.core.trees import flatten, map_leaves
from jflow.engine.scope import threads
from jflow.engine.tape import Edge, Node
from jflow.engine.values import Spec, Value
from jflow.ops.arrays import is_inexact


class FunctionCtx:
    """What `forward` hands to `backward`. The user may keep anything on it."""

    def __init__(self, node: _FunctionNode) -> None:
        self.needs_input_grad = tuple(edge is not None for edge in node.edges)
        self.__node = weakref.proxy(node)  # the node holds its ctx

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep tensors, as they are when `forward` returns, for `saved_tensors`."""
        for tensor in tensors:
            if tensor is not None and not isinstance(tensor, Tensor):
                raise TypeError(f"only tensors can be saved, not {type(tensor).__name__}; set it on ctx")
        self.__node.to_save = tensors

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        """For a `jvp` method, which is never called: forward mode is derived from `backward`."""

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return self.__node.unpack()

    def mark_dirty(self, *tensors: Tensor) -> None:
        """Name the inputs that `forward` changed in place and returns."""
        self.__node.dirty = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        """Name the outputs that have no gradient."""
        self.__node.constant = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """With False, `backward` gets None and not zeros for an output that has no gradient."""
        self.__node.materialize = value


class _FunctionNode(Node):
    def __init__(self, function: type[Function], args: Sequence[Any]) -> None:
        taping = threads.grad_enabled
        super().__init__([arg._history() if taping and isinstance(arg, Tensor) else None for arg in args])
        self.ctx = FunctionCtx(self)
        self.function = function
        self.input_specs = [arg._spec if isinstance(arg, Tensor) else None for arg in args]
        self.output_specs: list[Spec | None] = []
        self.to_save: Sequence[Tensor | None] = ()
        # Each saved value, with its edge or, for an output, its position: a node must not refer to itself.
        self.saved: list[tuple[Value, Edge | int | None] | None] | None = []
        self.dirty: Sequence[Tensor] = ()
        self.constant: Sequence[Tensor] = ()
        self.materialize = True

    def name(self) -> str:
        return f"{self.function.__name__}Backward"

    def _attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self.ctx).items() if not name.startswith("_FunctionCtx")}

    def held(self) -> list[Any] | None:
        saved = [each for each in self.saved or () if each is not None]
        kept: list[Any] = []
        flatten(self._attributes(), kept)
        tensors = [each for each in kept if isinstance(each, Tensor)]
        edges = [*(edge for _, edge in saved), *(tensor._edge for tensor in tensors)]
        if (
            any(tensor._layout is not None for tensor in tensors)
            or not all(isinstance(each, Tensor) or atom_key(each) for each in kept)
            or not all(edge is None or isinstance(edge, int) or edge in self.edges for edge in edges)
        ):
            return None
        return [*(value for value, _ in saved), *(tensor._read() for tensor in tensors)]

    def traits(self) -> Any:
        kept: list[Any] = []
        return self.function, flatten(self._attributes(), kept), [*map(atom_key, kept)]

    def copied(self, held: Sequence[Any], edges: Sequence[Edge | None]) -> Self:
        twin = super().copied(held, edges)
        values, moved = iter(held), {old: new for old, new in zip(self.edges, edges) if old}

        def refilled(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            return wrap(next(values) or Value(leaf._spec), leaf._edge and moved[leaf._edge])

        if self.saved is not None:
            twin.saved = [each and (next(values), moved.get(each[1], each[1])) for each in self.saved]  # type: ignore[arg-type]
        twin.ctx = FunctionCtx(twin)
        vars(twin.ctx).update(map_leaves(refilled, self._attributes()))
        return twin

    def unpack(self) -> tuple[Any, ...]:
        if self.saved is None:
            raise self.released()
        return tuple(
            saved and wrap(saved[0], (self, saved[1]) if isinstance(saved[1], int) else saved[1])
            for saved in self.saved
        )

    def connect(self, outputs: Sequence[Any]) -> list[Any]:
        """Put `outputs` on the tape, and take the values of what was saved."""
        self.width = len(outputs)
        self.output_specs = [output._spec if isinstance(output, Tensor) else None for output in outputs]
        connected, positions = list(outputs), {}
        for at, output in enumerate(outputs):
            if not isinstance(output, Tensor):
                continue
            is_dirty = any(output is tensor for tensor in self.dirty)
            is_constant = any(output is tensor for tensor in self.constant)
            if is_constant or not any(self.edges) or not is_inexact(output._spec.dtype):
                connected[at] = output if is_dirty else output.detach()
            elif is_dirty:
                assign(output, wrap(output.detach().clone()._read(), (self, at)))
                positions[id(output)] = at
            else:
                connected[at] = output.detach()
                connected[at]._edge = self, at
                if output._edge is None:
                    positions[id(output)] = at
        self.saved = [
            None if t is None else (t._read().snapshot(), positions.get(id(t), t._history()))
            for t in self.to_save
        ]
        self.to_save = self.dirty = self.constant = ()
        return connected

    def backward(self, grads: list[Any], create_graph: bool, retain: bool) -> Sequence[Any]:
        given = [
            wrap(*grad) if grad else self.no_gradient(spec) for grad, spec in zip(grads, self.output_specs)
        ]
        returned = self.function.backward(self.ctx, *given)
        results = list(returned) if isinstance(returned, tuple | list) else [returned]
        count = len(self.edges)
        if len(results) < count or any(extra is not None for extra in results[count:]):
            raise RuntimeError(
                f"{self.function.__name__}.backward returned {len(results)} gradients, but forward took "
                f"{count} arguments; return one for each, None where there is none"
            )
        if self.saved and not retain:
            self.saved = None
        source = f"a gradient from {self.function.__name__}.backward"
        return [
            None if grad is None else as_gradient(_unbroadcast(grad, spec), spec, source, create_graph)
            for grad, spec, edge in zip(results, self.input_specs, self.edges)
            if edge and spec
        ]

    def no_gradient(self, spec: Spec | None) -> Tensor | None:
        return zeros(spec.shape, dtype=spec.dtype, device=spec.device) if spec and self.materialize else None


def _unbroadcast(grad: Any, spec: Spec) -> Any:
    """Sum a gradient that has the shape its input was broadcast to."""
    if not isinstance(grad, Tensor) or grad.shape == spec.shape or grad.ndim < len(spec.shape):
        return grad
    padded = (1,) * (grad.ndim - len(spec.shape)) + spec.shape
    if any(size not in (1, found) for size, found in zip(padded, grad.shape)):
        return grad
    return grad.sum([dim for dim, size in enumerate(padded) if size == 1]).reshape(spec.shape)


class Function:
    """Subclass it with static `forward` and `backward` methods, and call `apply`."""

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        """`forward(ctx, *args)`, or `forward(*args)` in a class that has `setup_context`."""
        raise NotImplementedError("a Function needs a static forward method")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        """Optionally, fill `ctx` here and not in `forward`."""
        raise NotImplementedError

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        """From a gradient for each output, to one for each argument of `forward`."""
        raise NotImplementedError("a Function needs a static backward method to be differentiated")

    @classmethod
    def apply(cls, *args: Any) -> Any:
        """Run `forward`, and tape it as one op."""
        node = _FunctionNode(cls, args)
        with no_grad():
            if cls.setup_context is Function.setup_context:
                returned = cls.forward(node.ctx, *args)
            else:
                returned = cls.forward(*args)
                cls.setup_context(node.ctx, args, returned)
        return tuple(node.connect(returned)) if isinstance(returned, tuple) else node.connect([returned])[0]
