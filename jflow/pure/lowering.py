"""A trace as JAX code that has the tape's derivatives.

JAX's own derivatives of the steps would know nothing of `detach`, hooks, `Function`s or an op's own rule.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import partial
from itertools import repeat
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jflow.core.nesting import inlets, pull, sourced
from jflow.engine.binding import OpCall
from jflow.engine.calls import Call
from jflow.engine.foreign import ForeignCall
from jflow.engine.gradients import Derivative, GradientCall, varying, varying_axes
from jflow.engine.levels import Lifted
from jflow.engine.tape import CallNode, Edge, Node, Tracked
from jflow.engine.values import Value
from jflow.pure.trace import Trace


def lower(
    trace: Trace, inputs: list[Tracked], outputs: list[Tracked], arrays: Sequence[Any]
) -> tuple[Any, Any]:
    """The arrays of `outputs` when `inputs` are `arrays`, and the fault if any step has a check."""
    lowering = Lowering(trace, inputs, outputs, varying_axes(arrays))
    is_linear = all(node.is_leaf for node, _ in inlets((edge for _, edge in outputs), _has_linear_backward))
    function = lowering.with_tangents() if is_linear else lowering.with_gradients()
    return function(*(varying(a, lowering.axes) if edge else a for (_, edge), a in zip(inputs, arrays)))


def _has_linear_backward(node: Node) -> bool:
    """Whether its backward pass is surely linear, which the user's code need not be."""
    return (
        node.is_pure
        and not node.hooks
        and (not isinstance(node, CallNode) or _is_ours(node.derivative.forward))
    )


def _is_ours(call: Call) -> bool:
    if isinstance(call, GradientCall):
        return _is_ours(call.derivative.forward)
    return isinstance(call, OpCall) or call.name == "accumulate"


@contextmanager
def _asking_only_for(wanted: Sequence[Edge | None], roots: Sequence[Edge | None]) -> Iterator[None]:
    """Every input has a history here, but a custom op's rule need give only the gradients that JAX wants."""
    nodes: set[Node] = set()
    waiting = list(roots)
    while waiting:
        if (edge := waiting.pop()) and (node := edge[0]) not in nodes:
            nodes.add(node)
            waiting += [*node.edges, *(getattr(node, "roots", None) or ())]  # a vmap has a tape inside it
    useful, narrowed = {edge[0] for edge in wanted if edge}, []
    for node in sorted(nodes, key=lambda node: -node.order):
        needs = tuple([edge is not None and edge[0] in useful for edge in node.edges])
        if any(needs):
            useful.add(node)
        is_foreign = isinstance(node, CallNode) and isinstance(node.derivative.forward, ForeignCall)
        if is_foreign and needs != tuple(map(bool, node.edges)):
            vars(node)["backward"] = partial(_narrow_backward, node, needs)
            narrowed.append(node)
    try:
        yield
    finally:
        for node in narrowed:
            del vars(node)["backward"]


def _narrow_backward(node: Any, needs: tuple[bool, ...], *arguments: Any) -> list[Tracked | None]:
    twin, call = copy(node), node.derivative.forward
    twin.derivative = call.derivatives.get(needs) or Derivative(call, needs)
    grads = iter(CallNode.backward(twin, *arguments) if any(needs) else ())
    return [next(grads) if need else None for need, edge in zip(needs, node.edges) if edge]


class Lowering:
    def __init__(self, trace: Trace, inputs: list[Tracked], outputs: list[Tracked], axes: Any) -> None:
        self.trace, self.inputs, self.outputs = trace, inputs, outputs
        self.axes = axes  # in shard_map, all that is differentiated varies along these

    def evaluate(self, *arrays: Any) -> tuple[Any, Any]:
        wanted = [value for value, _ in self.outputs]
        known = {value: array for (value, _), array in zip(self.inputs, arrays)}
        found, fault = self.trace.evaluate(self.trace.steps_for(wanted), known, wanted)
        return [varying(a, self.axes) if edge else a for (_, edge), a in zip(self.outputs, found)], fault

    def _backward(self, seeded: Sequence[int], moving: Sequence[Any]) -> tuple[list[Tracked], list[Any]]:
        """Trace a backward pass. It gives stand-ins for the outputs' gradients, and the inputs' gradients."""
        with self.trace as trace:
            seeds = [sourced(Lifted(self.outputs[at][0].spec, trace)) for at in seeded]
            roots = [self.outputs[at][1] for at in seeded]
            wanted = [edge if is_moving else None for (_, edge), is_moving in zip(self.inputs, moving)]
            with _asking_only_for(wanted, roots):
                return seeds, pull(zip(roots, seeds), wanted, create_graph=True)

    def with_gradients(self) -> Any:
        """For reverse mode alone. The gradients are lowered in their turn, from the inputs again."""
        function = jax.custom_vjp(self.evaluate)

        def forward(*primals: Any) -> Any:
            arrays = [primal.value for primal in primals]
            return function(*arrays), (arrays, [() if primal.perturbed else None for primal in primals])

        def backward(saved: Any, cotangents: Any) -> tuple[Any, ...]:
            (arrays, marks), (given, _) = saved, cotangents
            seeded = [
                at for at, each in enumerate(given) if self.outputs[at][1] and type(each) is not SymbolicZero
            ]
            seeds, grads = self._backward(seeded, [mark is not None for mark in marks])
            arrays = [*arrays, *(given[at].conj() for at in seeded)]
            found, _ = lower(self.trace, [*self.inputs, *seeds], list(filter(None, grads)), arrays)
            return tuple(grad and varying(found.pop(0).conj(), self.axes) for grad in grads)

        function.defvjp(forward, backward, symbolic_zeros=True)
        return function

    def with_tangents(self) -> Any:
        """For both modes: the derivative is the backward pass transposed, which JAX can transpose back."""
        function = jax.custom_jvp(self.evaluate)
        function.defjvp(self._tangents, symbolic_zeros=True)
        return function

    def _tangents(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        trace, first = self.trace, len(self.trace.steps)
        seeded = [at for at, (_, edge) in enumerate(self.outputs) if edge]
        seeds, grads = self._backward(seeded, [type(each) is not SymbolicZero for each in tangents])
        ends = [grad[0] for grad in grads if grad]
        steps, saved = self._with_own_inputs(trace.steps_for(ends, first), seeds, grads)
        # What the pass reads is differentiated by the tape too, when JAX comes to second derivatives.
        arrays, fault = lower(trace, self.inputs, [*self.outputs, *saved.values()], primals)
        results, known = arrays[: len(self.outputs)], dict(zip(saved, arrays[len(self.outputs) :]))

        def backward(*cotangents: Any) -> list[Any]:
            given = {value: cotangent.conj() for (value, _), cotangent in zip(seeds, cotangents)}
            return [varying(grad.conj(), self.axes) for grad in trace.evaluate(steps, known | given, ends)[0]]

        _, transposed = jax.vjp(backward, *(jnp.zeros_like(results[at]) for at in seeded))
        found = dict(zip(seeded, transposed([tangent for tangent, grad in zip(tangents, grads) if grad])))
        zeros, no_fault = zero_from_primal((results, fault), symbolic_zeros=True)
        return (results, fault), ([found.get(at, zero) for at, zero in enumerate(zeros)], no_fault)

    def _with_own_inputs(self, steps: list[Any], seeds: list[Tracked], grads: list[Any]) -> tuple[Any, Any]:
        """`steps` with a new stand-in for each value of the forward pass, and what those stand for.

        One value may have several histories, as after `detach`. Each step's tape node tells which it read.
        """
        histories: dict[Any, Any] = {}

        def note(node: Node) -> bool:
            if isinstance(node, CallNode):
                histories[node.derivative.forward, *(node.saved or ())] = node.edges
            return True

        inlets((grad[1] for grad in grads if grad), note)
        own = {value for value, _ in seeds} | {value for step in steps for value in step.outputs}
        stand_ins: dict[Tracked, Value] = {}

        def renamed(value: Value, edge: Any) -> Value:
            if value.level is None or self.trace.origin(value) in own:
                return value
            return stand_ins.setdefault((value, edge), Lifted(value.spec, self.trace))

        steps = [
            step._replace(
                inputs=[*map(renamed, step.inputs, histories.get((step.call, *step.inputs), repeat(None)))]
            )
            for step in steps
        ]
        return steps, {stand_in: tracked for tracked, stand_in in stand_ins.items()}
