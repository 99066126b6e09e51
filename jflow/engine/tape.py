"""The tape: how each value was made. It holds values, so no in-place op can corrupt a backward pass."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import count, repeat
from operator import itemgetter
from typing import Any, Self

from jflow.engine import transfers
from jflow.engine.calls import Call
from jflow.engine.debug import debug
from jflow.engine.devices import device
from jflow.engine.errors import user_line
from jflow.engine.gradients import Derivative
from jflow.engine.recording import record
from jflow.engine.scope import threads
from jflow.engine.values import Numbers, Value

Edge = tuple["Node", int]  # a node and one of its outputs
Tracked = tuple[Value, Edge | None]  # a gradient, which under `create_graph` has a history of its own
Hook = Callable[[Tracked], Tracked]

orders = count(0, -1)
_value = itemgetter(0)
_no_history = repeat(None)


class Node:
    """One step of a computation's history: a tensor's `grad_fn`."""

    line: str | None = None  # the user's, under `detect_anomaly`
    is_pure = False  # its backward only records calls, which depend on nothing but `held` and the gradients

    def __init__(self, edges: Sequence[Edge | None], width: int = 1) -> None:
        self.order = next(orders)  # later nodes sort first, which is an order for the backward pass
        self.edges = edges
        self.width = width  # how many outputs it has
        self.is_leaf = not edges
        self.hooks: dict[Any, tuple[int, Hook]] | None = None  # they may replace an output's gradient
        self.observers: dict[int, Callable[[Tracked], None]] | None = None  # they see it after the hooks
        if debug.anomalies:
            self.line = user_line()
        if (journal := threads.scope.journal) is not None:
            journal.append(self)

    def name(self) -> str:
        raise NotImplementedError

    def backward(self, grads: list[Tracked | None], create_graph: bool, retain: bool) -> Iterable[Any]:
        """The gradient, or None, for each of `edges` that is not None."""
        raise NotImplementedError

    def held(self) -> list[Any] | None:
        """The values and numbers that it keeps for its backward pass, or None if it cannot be copied."""
        return [] if self.is_pure else None

    def traits(self) -> Any:
        """What tells it from a node that does something else, beyond its edges and what it holds."""
        return type(self)

    def copied(self, held: Sequence[Any], edges: Sequence[Edge | None]) -> Self:
        """The same step in another history. None in place of a value says that it was released."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), order=next(orders), edges=edges)
        return twin

    @property
    def next_functions(self) -> tuple[tuple[Node | None, int], ...]:
        return tuple(edge or (None, 0) for edge in self.edges)

    def __repr__(self) -> str:
        return f"<{self.name()}>"

    def released(self) -> RuntimeError:
        return RuntimeError(
            f"{self.name()} is run a second time, but the first backward pass released what it had saved. "
            "Pass retain_graph=True to the first, or detach() tensors that are carried from step to step"
        )


class CallNode(Node):
    is_pure = True

    def __init__(
        self,
        call: Call,
        values: Sequence[Value],
        numbers: Numbers | None,
        edges: Sequence[Edge | None],
        outputs: Sequence[Value],
    ) -> None:
        Node.__init__(self, edges, len(call.outputs))
        needs = tuple(map(bool, edges))
        self.derivative = derivative = call.derivatives.get(needs) or Derivative(call, needs)
        self.numbers = numbers
        saved = [*map(values.__getitem__, derivative.saved_inputs)]
        if derivative.saves_output:
            saved.append(outputs[0])
        self.saved: list[Value] | None = saved

    def name(self) -> str:
        return f"{self.derivative.forward.name}_backward"

    def held(self) -> list[Any]:
        return [self.numbers, *([None] if self.saved is None else self.saved)]

    def traits(self) -> Any:
        return self.derivative

    def copied(self, held: Sequence[Any], edges: Sequence[Edge | None]) -> Self:
        twin = super().copied(held, edges)
        twin.numbers, *saved = held
        twin.saved = None if None in saved else saved
        return twin

    def backward(self, grads: list[Tracked | None], create_graph: bool, retain: bool) -> Iterable[Any]:
        derivative, saved = self.derivative, self.saved
        if saved is None:
            raise self.released()
        call = derivative.call(tuple(map(bool, grads)))
        values = [*saved, *map(_value, filter(None, grads))]
        if create_graph:
            edges = [self.edges[at] for at in derivative.saved_inputs]
            edges += [(self, 0)] * derivative.saves_output + [grad[1] for grad in grads if grad]
            return record_tracked(call, values, self.numbers, edges)
        outputs = record(call, values, self.numbers)
        if saved and not retain:
            self.saved = None
        return zip(outputs, _no_history)


class MoveNode(Node):
    is_pure = True

    def __init__(self, edge: Edge, source: device) -> None:
        super().__init__([edge])
        self.source = source

    def name(self) -> str:
        return "copy_backward"

    def backward(self, grads: list[Any], create_graph: bool, retain: bool) -> Iterable[Any]:
        return [move_tracked(grads[0], self.source)]


def record_tracked(
    call: Call, values: list[Value], numbers: Numbers | None, edges: Sequence[Edge | None]
) -> list[Tracked]:
    """Record `call`, and tape it if any of its inputs has a history."""
    outputs = record(call, values, numbers)
    if not (any(edges) and any(call.differentiable)):
        return [(output, None) for output in outputs]
    node = CallNode(call, values, numbers, edges, outputs)
    return [(output, (node, at) if call.differentiable[at] else None) for at, output in enumerate(outputs)]


def move_tracked(tracked: Tracked, target: device) -> Tracked:
    value, edge = tracked
    return transfers.move(value, target), edge and (MoveNode(edge, value.spec.device), 0)
