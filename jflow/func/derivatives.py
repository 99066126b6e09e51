"""Derivatives of functions. All come from the tape, so they are recorded like any other work."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from itertools import accumulate
from typing import Any

from jflow.autograd import enable_grad
from jflow.core import dtypes, trees
from jflow.core.factories import arange
from jflow.core.gradients import as_gradient
from jflow.core.nesting import inlets, pull, sourced
from jflow.core.tensor import Tensor, wrap
from jflow.engine import schedule
from jflow.engine.backward import Walk
from jflow.engine.binding import Static, binder
from jflow.engine.levels import stack
from jflow.engine.recording import record
from jflow.engine.scope import threads, without_autocast
from jflow.engine.tape import Edge, Tracked, orders
from jflow.engine.values import Spec, Value
from jflow.func.batching import vmap
from jflow.ops import creation
from jflow.ops.arrays import is_inexact

Function = Callable[..., Any]
Argnums = int | tuple[int, ...]


def _constant(spec: Spec, number: int) -> Value:
    """Recorded, and not made on the host, so that XLA can fold it away."""
    template = Static(spec.shape, tuple), Static(spec.dtype, type(spec.dtype)), Static(number, int)
    return record(binder.bind(creation.constant, template, spec.device), [], None)[0]


def _tensors(tree: Any, role: str) -> tuple[Any, list[Tensor]]:
    leaves: list[Any] = []
    shape = trees.flatten(tree, leaves)
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            raise TypeError(
                f"{role} must be tensors, alone or in tuples, lists and dicts, not {type(leaf).__name__}"
            )
    return shape, leaves


class Taped:
    """One call of `func`, ready to be differentiated with respect to `primals` any number of times."""

    def __init__(self, func: Function, primals: Any, has_aux: bool) -> None:
        self.input_shape, tensors = _tensors(primals, "the arguments to differentiate with respect to")
        for tensor in tensors:
            if not is_inexact(tensor._spec.dtype):
                raise RuntimeError(f"cannot differentiate with respect to a tensor of {tensor.dtype}")
        if threads.scope.after_backward and not stack.levels:
            schedule.begin_forward()
        taping = threads.grad_enabled
        outer = [tensor._history() if taping else None for tensor in tensors]
        start = next(orders)
        self.inputs = [sourced(tensor._read().snapshot(), edge) for tensor, edge in zip(tensors, outer)]
        with enable_grad():
            returned = func(trees.unflatten(self.input_shape, (wrap(*each) for each in self.inputs)))
        if has_aux and not (isinstance(returned, tuple) and len(returned) == 2):
            raise RuntimeError("with has_aux=True, the function must return a pair: (output, aux)")
        output, aux = returned if has_aux else (returned, None)
        self.output_shape, results = _tensors(output, "the function's results, but for aux,")
        self.outputs = [(result._read().snapshot(), result._history()) for result in results]

        def reaches_outside(edges: Iterable[Edge | None]) -> bool:
            return taping and bool(inlets(edges, lambda node: node.order < start))

        def released(leaf: Any) -> Any:
            is_local = isinstance(leaf, Tensor) and leaf.requires_grad and not reaches_outside([leaf._edge])
            return leaf.detach() if is_local else leaf

        # Derivatives are taped only where something outside could ask for theirs.
        self.is_nested = reaches_outside(edge for _, edge in self.outputs)
        self.output = trees.unflatten(
            self.output_shape, (r if self.is_nested else r.detach() for r in results)
        )
        self.aux = trees.map_leaves(released, aux)

    def pull(self, seeds: Sequence[Tracked | None], create_graph: bool | None = None) -> list[Tensor]:
        """From a gradient for each output, to one for each input."""
        return self._send(self.outputs, seeds, self.inputs, create_graph)

    def push(self, tangents: Sequence[Tracked | None]) -> list[Tensor]:
        """From a tangent for each input, to one for each output.

        A backward pass is linear in the gradients that it starts from, so its own backward pass is this map.
        """
        dummies = [sourced(_constant(value.spec, 0)) for value, _ in self.outputs]
        walk = _Transposable([edge for _, edge in self.inputs if edge], create_graph=True, retain=True)
        with enable_grad():
            without_autocast(walk.run, [(e, dummy) for (_, e), dummy in zip(self.outputs, dummies) if e])
        grads = [walk.found.get(edge) for _, edge in self.inputs if edge]
        return self._send(grads, tangents, dummies, None)

    def _send(
        self, roots: Any, seeds: Any, targets: list[Tracked], create_graph: bool | None
    ) -> list[Tensor]:
        pairs = [(root[1], seed) for root, seed in zip(roots, seeds) if root and seed]
        if create_graph is None:
            create_graph = threads.grad_enabled and (self.is_nested or any(seed[1] for _, seed in pairs))
        found = pull(pairs, [edge for _, edge in targets], create_graph)
        return [
            wrap(grad[0], grad[1] if create_graph else None) if grad else wrap(_constant(value.spec, 0))
            for grad, (value, _) in zip(found, targets)
        ]

    def depends(self, edge: Edge | None) -> bool:
        """Whether the history at `edge` leads to an input."""
        sources = {source for _, source in self.inputs}
        return not sources.isdisjoint(inlets([edge], lambda node: (node, 0) not in sources))

    def like_inputs(self, leaves: Iterable[Any]) -> Any:
        return trees.unflatten(self.input_shape, iter(leaves))

    def like_outputs(self, leaves: Iterable[Any]) -> Any:
        return trees.unflatten(self.output_shape, iter(leaves))


class _Transposable(Walk):
    """A backward pass in which every gradient must have a history, or forward mode would take it for zero."""

    def send(self, gradients: Iterable[tuple[Edge, Tracked | None]]) -> None:
        gradients = list(gradients)
        if any(grad and not grad[1] and edge[0] in (self.useful or ()) for edge, grad in gradients):
            raise RuntimeError(
                "forward mode needs each Function's backward to compute its results from the gradients with "
                "differentiable ops, and to return None for a gradient of zero; otherwise use jacrev or vjp"
            )
        super().send(gradients)


def _fitted(given: Any, shape: Any, like: list[Tracked], role: str) -> list[Tracked]:
    """The tangents or cotangents in `given`, checked against what they belong to."""
    tensors = trees.spread(given, shape, f"the {role}s", exactly=True)
    return [
        as_gradient(t, value.spec, f"a {role}", threads.grad_enabled) for t, (value, _) in zip(tensors, like)
    ]


def _chosen(func: Function, args: Sequence[Any], kwargs: Any, argnums: Argnums) -> tuple[Function, Any]:
    """`func` as a function of `args[argnums]` alone, and those."""
    numbers = argnums if isinstance(argnums, tuple) else (argnums,)
    if not numbers or not all(type(at) is int and -len(args) <= at < len(args) for at in numbers):
        raise RuntimeError(f"argnums={argnums!r} does not name some of the {len(args)} positional arguments")
    positions = [at % len(args) for at in numbers]
    if len(set(positions)) < len(positions):
        raise RuntimeError(f"argnums={argnums!r} names an argument twice")

    def partial(chosen: Any) -> Any:
        replaced = dict(zip(positions, chosen if isinstance(argnums, tuple) else [chosen]))
        return func(*(replaced.get(at, arg) for at, arg in enumerate(args)), **kwargs)

    return partial, tuple(args[at] for at in positions) if isinstance(argnums, tuple) else args[argnums]


def grad_and_value(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """A function that gives `(gradient, value)`, or with `has_aux`, `(gradient, (value, aux))`."""

    @wraps(func, updated=())
    def both(*args: Any, **kwargs: Any) -> Any:
        taped = Taped(*_chosen(func, args, kwargs, argnums), has_aux)
        value = taped.output
        if not isinstance(value, Tensor) or value.ndim or value.is_complex():
            found = value._spec if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise RuntimeError(
                f"grad needs a function that returns one real 0-d tensor, not {found}; "
                "reduce it with .sum(), pass has_aux=True, or use vjp or jacrev"
            )
        grads = taped.like_inputs(taped.pull([(_constant(value._spec, 1), None)]))
        return grads, (value, taped.aux) if has_aux else value

    return both


def grad(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """A function that gives the gradient of `func`, or with `has_aux`, `(gradient, aux)`."""
    both = grad_and_value(func, argnums, has_aux)

    @wraps(func, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        grads, value = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return gradient


def vjp(func: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`func(*primals)`, and a function from gradients of that to a tuple of gradients of `primals`."""
    taped = Taped(lambda given: func(*given), primals, has_aux)

    def pull_back(cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
        seeds = _fitted(cotangents, taped.output_shape, taped.outputs, "cotangent")
        return taped.like_inputs(taped.pull(seeds, create_graph))

    return (taped.output, pull_back, taped.aux) if has_aux else (taped.output, pull_back)


def jvp(
    func: Function, primals: tuple[Any, ...], tangents: Any, *, strict: bool = False, has_aux: bool = False
) -> tuple[Any, ...]:
    """`func(*primals)`, and its derivative along `tangents`. With `strict`, each output must have one."""
    if not isinstance(primals, tuple):
        raise TypeError(f"primals must be a tuple of the function's arguments, not {type(primals).__name__}")
    taped = Taped(lambda given: func(*given), primals, has_aux)
    if strict and not all(taped.depends(edge) for _, edge in taped.outputs):
        raise RuntimeError("an output does not depend on the primals, which strict=True forbids")
    found = taped.like_outputs(taped.push(_fitted(tangents, taped.input_shape, taped.inputs, "tangent")))
    return (taped.output, found, taped.aux) if has_aux else (taped.output, found)


def _unit(position: Tensor, spec: Spec) -> Tracked:
    """1 at `position`, if there is such an element, and 0 elsewhere."""
    is_there = arange(spec.size, device=spec.device) == position
    return is_there.to(dtypes.of(spec.dtype)).reshape(spec.shape)._read(), None


def _require_real(taped: Taped) -> None:
    if any(value.spec.dtype.kind == "c" for value, _ in (*taped.inputs, *taped.outputs)):
        raise RuntimeError(
            "a Jacobian needs real inputs and outputs; split complex ones into .real and .imag"
        )


def jacrev(
    func: Function, argnums: Argnums = 0, *, has_aux: bool = False, chunk_size: int | None = None
) -> Function:
    """A function that gives the Jacobian of `func` by backward passes, `chunk_size` rows at a time."""

    @wraps(func, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        taped = Taped(*_chosen(func, args, kwargs, argnums), has_aux)
        _require_real(taped)

        def row(position: Tensor, at: int) -> list[Tensor]:
            return taped.pull([*[None] * at, _unit(position, taped.outputs[at][0].spec)])

        rows = []
        for at, (output, _) in enumerate(taped.outputs):
            positions = arange(output.spec.size, device=output.spec.device)
            blocks = vmap(row, (0, None), randomness="same", chunk_size=chunk_size)(positions, at)
            rows.append(taped.like_inputs(b.reshape((*output.spec.shape, *b.shape[1:])) for b in blocks))
        return (taped.like_outputs(rows), taped.aux) if has_aux else taped.like_outputs(rows)

    return jacobian


def jacfwd(
    func: Function, argnums: Argnums = 0, has_aux: bool = False, *, randomness: str = "error"
) -> Function:
    """A function that gives the Jacobian of `func` in forward mode, which suits many outputs."""

    @wraps(func, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        partial, primals = _chosen(func, args, kwargs, argnums)
        _, tensors = _tensors(primals, "the arguments to differentiate with respect to")
        sizes = [tensor.numel() for tensor in tensors]
        starts = list(accumulate(sizes, initial=0))
        calls: list[Taped] = []

        def column(position: Tensor) -> tuple[list[Tensor], list[Tensor]]:
            calls.append(taped := Taped(partial, primals, has_aux))
            _require_real(taped)
            units = [_unit(position.to(t.device) - start, t._spec) for t, start in zip(tensors, starts)]
            return taped.push(units), _tensors(taped.aux, "aux")[1] if has_aux else []

        positions = arange(sum(sizes), device=tensors[0].device)
        columns, copies = vmap(column, out_dims=(-1, 0), randomness=randomness)(positions)
        taped, firsts = calls.pop(), iter(copies)
        aux = trees.map_leaves(lambda _: next(firsts)[0], taped.aux) if has_aux else None
        rows = []
        for block in columns:
            parts = zip(block.split(sizes, -1), tensors)
            rows.append(taped.like_inputs(part.reshape(block.shape[:-1] + t.shape) for part, t in parts))
        return (taped.like_outputs(rows), aux) if has_aux else taped.like_outputs(rows)

    return jacobian


def hessian(func: Function, argnums: Argnums = 0) -> Function:
    """A function that gives the second derivatives of `func`."""
    return jacfwd(jacrev(func, argnums), argnums)
