"""Doing again what a function did, without running it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from operator import attrgetter, setitem
from typing import Any, NamedTuple

from jflow.capture.invocation import Invocation
from jflow.core.layout import Layout
from jflow.core.storage import Storage
from jflow.core.tensor import Leaf, Tensor, on_storage, wrap
from jflow.core.trees import Branch, unflatten
from jflow.engine import schedule
from jflow.engine.history import History
from jflow.engine.interrupts import uninterrupted
from jflow.engine.replay import Replay, admit
from jflow.engine.scope import threads
from jflow.engine.stages import issue

NOT_REPLAYED: Any = object()
_storage, _value, _edge, _grad = map(attrgetter, ("_storage", "value", "_edge", "_grad"))


class Where(NamedTuple):
    """Elements in the storage of an earlier tensor."""

    holder: int
    layout: Layout | None
    slides: bool = False  # the offset counts from that tensor's own

    def layout_in(self, holder: Tensor) -> Layout | None:
        if not self.slides or self.layout is None:
            return self.layout
        return self.layout._replace(offset=self.layout.offset + holder._geometry.offset)


class NewTensor(NamedTuple):
    cls: type
    source: int | Where  # a slot, for a storage of its own
    layout: Layout | None


@dataclass(frozen=True)
class Constant:
    key: Any
    value: Any = field(compare=False)


class Argument(NamedTuple):
    """One of `Invocation.containers`."""

    position: int


class Tree(NamedTuple):
    shape: Branch | None
    leaves: tuple[int | Constant | Argument, ...]  # an int is the position of a tensor

    def build(self, tensors: Sequence[Tensor], containers: Sequence[Any]) -> Any:
        leaves = [
            tensors[leaf]
            if isinstance(leaf, int)
            else containers[leaf[0]]
            if isinstance(leaf, Argument)
            else leaf.value
            for leaf in self.leaves
        ]
        return leaves[0] if self.shape is None else unflatten(self.shape, iter(leaves))


@dataclass(eq=False)
class Plan:
    """Tensors go by position: those that the call is given, the gradients in `grads_read`, and `made`."""

    replay: Replay = field(init=False, compare=False)
    history: History | None = field(default=None, compare=False)
    is_step: bool = False  # it has a backward pass of its own
    is_taped: bool = False  # one will follow outside it, so its work waits to join that step's program
    sources: list[tuple[int, Callable[[Any], Sequence[Any]]]] = field(default_factory=list)
    grads_read: list[int] = field(default_factory=list)
    # The replay's inputs: whole storages, the first of which are written to, and then parts.
    inputs: list[int] = field(default_factory=list)
    windows: list[Where] = field(default_factory=list)
    written: list[int] = field(default_factory=list)  # a slot for each
    made: list[NewTensor] = field(default_factory=list)
    kept: list[int] = field(default_factory=list)  # the slots in `made` and `held`
    # The tape. A tensor's edge is a root of `history`, or None.
    inlets: list[int] = field(default_factory=list)
    thawed: list[int] = field(default_factory=list)  # leaves only for a while, and inlets too
    new_leaves: list[int] = field(default_factory=list)  # they are inlets too
    held: list[int] = field(default_factory=list)  # slots, and -1 for None
    rooted: list[int] = field(default_factory=list)
    detached: list[int] = field(default_factory=list)
    relatives: list[tuple[int, int]] = field(default_factory=list)  # a view, and a member of its family
    # What is assigned: to `.data`, to `.grad`, and in the snapshot's places.
    rebound: list[tuple[int, int]] = field(default_factory=list)
    grads_dropped: list[int] = field(default_factory=list)  # or replaced: their memory is freed first
    grads: list[tuple[int, int]] = field(default_factory=list)
    assigned: list[tuple[int, Tree]] = field(default_factory=list)
    stored: list[tuple[int, Any, Tree]] = field(default_factory=list)  # under a key of an argument
    uses_containers: bool = False
    result: Tree = field(init=False)

    def difference(self, other: Plan) -> str | None:
        """What this recording did that the other did not, to complete "the function ..."."""
        shapes = [plan.history and plan.history.shape for plan in (self, other)]
        same = all(getattr(self, f.name) == getattr(other, f.name) for f in fields(self) if f.compare)
        rest = (
            None if same and shapes[0] == shapes[1] else "returns or assigns other values from call to call"
        )
        return self.replay.difference(other.replay) or rest

    def prepare(self) -> None:
        """Run the work that would have run before the function's own."""
        scope = threads.scope
        if self.is_step:
            if scope.graphs:
                schedule.run_pending()
        elif self.is_taped:
            if scope.after_backward:
                schedule.begin_forward()
            if scope.node_count >= scope.node_limit or scope.input_bytes > schedule.INPUT_LIMIT:
                schedule.relieve(scope)

    def run(self, invocation: Invocation) -> Any:
        """The function's result, or `NOT_REPLAYED` with nothing changed. The caller holds the lock."""
        tensors, snapshot = invocation.tensors, invocation.snapshot
        containers = invocation.containers() if self.uses_containers else ()
        if self.grads_read and not self._add_gradients(tensors):
            return NOT_REPLAYED
        self.prepare()
        scope = threads.scope
        storages = [*map(_storage, map(tensors.__getitem__, self.inputs))]
        inputs = [*map(_value, storages)]
        if not all(inputs):
            if any(map(Storage.is_shared, storages[: len(self.written)])):
                return NOT_REPLAYED
            inputs = [storage.read(None) for storage in storages]
        for window in self.windows:
            holder = tensors[window.holder]
            inputs.append(holder._storage.read(window.layout_in(holder)))
        admit(inputs, scope)
        with uninterrupted():
            sources = snapshot.survey.sources
            drawn = [number for at, source in self.sources for number in source(sources[at])]
            slots, stages = self.replay.fill(inputs, drawn)
            for storage, slot in zip(storages, self.written):
                storage.value = slots[slot]
            for at in self.grads_dropped:
                tensors[at]._grad = None
            kept = dict(zip(self.kept, map(slots.__getitem__, self.kept)))
            del slots, inputs  # so that what they held can be donated
            try:
                issue(stages, scope, at_once=not self.is_taped)
            finally:
                self._make_tensors(tensors, kept)  # while the device works
                for at, tree in self.assigned:
                    snapshot.places[at].assign(tree.build(tensors, containers))  # type: ignore[misc]
                for at, key, tree in self.stored:
                    store = setitem if isinstance(containers[at], list | dict) else object.__setattr__
                    store(containers[at], key, tree.build(tensors, containers))
        return self.result.build(tensors, containers)

    def _make_tensors(self, tensors: list[Tensor], kept: dict[int, Any]) -> None:
        for cls, source, layout in self.made:
            if isinstance(source, Where):
                holder = tensors[source.holder]
                tensors.append(on_storage(holder._storage, source.layout_in(holder), cls))
            elif layout is None and cls is Tensor:
                tensors.append(wrap(kept[source]))
            else:
                tensors.append(on_storage(Storage(kept[source], kept[source].spec), layout, cls))
        self.connect(tensors, kept, [*map(_edge, map(tensors.__getitem__, self.inlets))])
        for at, other in self.rebound:
            tensors[at].data = tensors[other]
        for at, grad in self.grads:
            tensors[at]._grad = tensors[grad]

    def _add_gradients(self, tensors: list[Tensor]) -> bool:
        """False unless they are tensors of their own, as they were in the recordings."""
        grads = [*map(_grad, map(tensors.__getitem__, self.grads_read))]
        storages = {*map(_storage, grads)}
        if len(storages) < len(grads) or not storages.isdisjoint(map(_storage, tensors)):
            return False
        tensors += grads
        return not any(grad._layout or grad._edge for grad in grads)

    def connect(self, tensors: list[Tensor], kept: dict[int, Any], inlets: list[Any]) -> None:
        """Put the tensors on the tape, and views in their families."""
        for at in self.detached:
            tensors[at].detach_()
        for tensor in map(tensors.__getitem__, self.thawed):
            tensor._leaf = getattr(tensor, "_leaf", None) or Leaf(tensor)
            inlets.append((tensor._leaf, 0))
        for at in self.new_leaves:
            inlets.append(tensors[at].requires_grad_()._edge)
        if self.history is not None:
            for at, edge in zip(self.rooted, self.history.grow([*map(kept.get, self.held)], inlets)):
                tensor = tensors[at]
                if tensor._family is None:
                    tensor._set_edge(edge)
                else:
                    tensor._family.rewrite(edge)
        for at, other in self.relatives:
            family = tensors[at]._family = tensors[other]._relatives()
            tensors[at]._writes_seen = family.writes
