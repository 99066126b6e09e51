"""From what a recorded function left behind, to a plan. Whatever a plan cannot say is refused."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from jflow.capture.before import Before
from jflow.capture.invocation import modes
from jflow.capture.plan import Argument, Constant, NewTensor, Plan, Tree, Where
from jflow.capture.reach import Reach
from jflow.capture.signature import is_plain
from jflow.core.atoms import atom_key
from jflow.core.storage import Storage
from jflow.core.tensor import Tensor, on_storage
from jflow.core.trees import Branch, containers, flatten, parts
from jflow.engine.capture import Capture
from jflow.engine.history import History
from jflow.engine.replay import Replay, Unreplayable
from jflow.engine.stages import Stage
from jflow.engine.values import Value


class Tape(NamedTuple):
    """Tensors, by what the function did with their history. `Plan` has the same fields."""

    inlets: list[Tensor]
    thawed: list[Tensor]
    new_leaves: list[Tensor]
    rooted: list[Tensor]
    detached: list[Tensor]


class Planner:
    def __init__(self, plan: Plan, before: Before, capture: Capture, reach: Reach) -> None:
        self.plan, self.before, self.capture, self.reach = plan, before, capture, reach
        self.invocation, self.snapshot = before.invocation, before.invocation.snapshot
        self.given = list({id(tensor): tensor for tensor in self.invocation.tensors}.values())
        self.made: dict[int, Tensor] = {}  # the new tensors that the function left within reach, by id
        self.reached: set[int] = set()  # the ids of those, and of the old ones that it returned or assigned
        self.tensors = list(self.invocation.tensors)  # in the order of a replay
        self.positions: dict[int, int] = {}
        self.holders: dict[Storage, int] = {}

    def fill(self, result: Any, stages: list[Stage]) -> None:
        """Complete the plan, add the stages to issue, and give the results the tape that a replay would."""
        plan, fields, places = self.plan, self.before.fields, self.snapshot.places
        assigned = {
            at: self._flatten(new, f"assigns to {places[at].path}") for at, new in self._assignments()
        }
        self._check_python()
        stored = {place: self._flatten(new, "puts in an argument") for place, new in self._stores()}
        returned = self._flatten(result, "returns")
        moved = [t for t in self.given if (t._storage, t._layout) != fields[id(t)][:2]]
        rebound = [(tensor, self._reach(on_storage(tensor._storage, tensor._layout))) for tensor in moved]
        graded = self._graded()
        relatives, tape = self._relatives(), self._tape()
        slots = self._number(stages)

        for name, tensors in tape._asdict().items():
            setattr(plan, name, [*map(self._position, tensors)])
        plan.relatives = [(self._position(view), self._position(other)) for view, other in relatives]
        plan.rebound = [(self._position(tensor), self._position(other)) for tensor, other in rebound]
        plan.grads_dropped = [self._position(tensor) for tensor in graded if id(tensor) in fields]
        plan.grads = [(self._position(t), self._position(t._grad)) for t in graded if t._grad is not None]
        plan.assigned = [(at, self._tree(*tree)) for at, tree in assigned.items()]
        plan.stored = [(*place, self._tree(*tree)) for place, tree in stored.items()]
        plan.result = self._tree(*returned)

        for tensor in self.made.values():
            tensor._family = None
        plan.connect(
            self.tensors, dict(enumerate(slots)), [fields[id(tensor)].edge for tensor in tape.inlets]
        )

    def _number(self, stages: list[Stage]) -> list[Any]:
        """Give each value its slot and each tensor its position. It returns what stands in the slots."""
        plan, values = self.plan, self.before.values
        written = {storage: storage.read(None) for storage in values if storage.value is not values[storage]}
        known = {each.storage for each in self.before.fields.values()}
        owned = {t._storage: t._storage.read(None) for t in self.made.values() if t._storage not in known}
        held = vars(plan.history).pop("held") if plan.history else []
        kept = [*written.values(), *owned.values(), *filter(None, held)]
        self._check_survivors(kept)
        inputs = self._inputs(list(written), kept)
        stages += self.capture.stages()
        plan.replay = Replay(self.capture, stages, inputs, kept)
        slots = vars(plan.replay).pop("slots")
        if plan.replay.constants and (path := self.snapshot.survey.large_array):
            raise Unreplayable(
                f"may make tensors from {path}, a NumPy array too large to check; make it a tensor"
            )
        for tensor in self.made.values():
            storage = tensor._storage
            if storage in self.holders:
                plan.made.append(NewTensor(type(tensor), self._where(storage, tensor._layout), None))
            else:
                plan.made.append(NewTensor(type(tensor), slots[owned[storage]], tensor._layout))
            self._add(tensor, storage)
        plan.written = [slots[value] for value in written.values()]
        plan.held = [slots[each] if each else -1 for each in held]
        plan.kept = sorted({*map(slots.__getitem__, owned.values()), *plan.held} - {-1})
        return list(slots)

    def _position(self, tensor: Any) -> int:
        return self.positions[id(tensor)]

    def _tree(self, shape: Branch | None, leaves: list[Any]) -> Tree:
        return Tree(
            shape, tuple(self._position(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        )

    # Python's side

    def _assignments(self) -> list[tuple[int, Any]]:
        changes = self.snapshot.changes()
        if changes is None:
            raise Unreplayable("adds to, removes from or writes into a Python container or a NumPy array")
        for at in changes:
            place = self.snapshot.places[at]
            if place.assign is None or place.is_setting:
                raise Unreplayable(f"changes {place.path}")
        return list(changes.items())

    def _stores(self) -> Iterator[tuple[tuple[int, Any], Any]]:
        """What the function put in its arguments, by container and key."""
        for at, (container, old) in enumerate(self.before.containers):
            new = parts(container)
            if list(new) != list(old):
                raise Unreplayable("adds to or removes from a list, dict or dataclass among its arguments")
            for key in new:
                if new[key] is not old[key]:
                    self.plan.uses_containers = True
                    yield (at, key), new[key]

    def _check_python(self) -> None:
        before, capture = self.before, self.capture
        if before.random_states != self.snapshot.random_states():
            raise Unreplayable("draws from Python's or NumPy's random numbers; jflow's own can be replayed")
        if self.reach.calls_next and self.snapshot.survey.iterator:
            raise Unreplayable(f"may advance the iterator {self.snapshot.survey.iterator}")
        if before.switches != modes():
            raise Unreplayable("leaves grad mode, autocast or a precision switch changed")
        if before.hooks != before.read_hooks():
            raise Unreplayable("attaches a hook or an attribute to a tensor that it did not make")
        if any(node.order > capture.first_order and not node.is_leaf for node in capture.walked):
            raise Unreplayable("runs a backward pass through ops that were done before it was called")
        capture.walked = []
        sources = {id(source): at for at, source in enumerate(self.snapshot.survey.sources)}
        if not all(id(owner) in sources for owner, _ in capture.sources):
            raise Unreplayable("uses an optimizer or a generator that it makes, or that jflow cannot check")
        self.plan.sources = [(sources[id(owner)], source) for owner, source in capture.sources]

    def _flatten(self, tree: Any, verb: str) -> tuple[Any, list[Any]]:
        """Its shape, and its leaves as tensors and constants."""
        arguments = {id(container): at for at, (container, _) in enumerate(self.before.containers)}
        state = {*map(id, self.snapshot.survey.sized)}
        if any(
            id(getattr(each, "__dict__", each)) in state or id(each) in state for each in containers(tree)
        ):
            raise Unreplayable(f"{verb} a list, dict or dataclass that it did not make")
        leaves: list[Any] = []
        shape = flatten(tree, leaves, arguments)
        for at, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                self._reach(leaf)
            elif id(leaf) in arguments:
                leaves[at], self.plan.uses_containers = Argument(arguments[id(leaf)]), True
            elif key := atom_key(leaf):
                leaves[at] = Constant(key, leaf)
            else:
                raise Unreplayable(f"{verb} a {type(leaf).__name__}, which is not a tensor or a plain value")
        return shape, leaves

    # The tensors' side

    def _reach(self, tensor: Any) -> Any:
        if tensor is not None and id(tensor) not in self.before.fields and id(tensor) not in self.made:
            if not is_plain(tensor):
                raise Unreplayable("leaves attributes or hooks on a tensor that it makes")
            self.made[id(tensor)] = tensor
            if tensor._storage.is_shared() and tensor._storage not in self.capture.windows:
                raise Unreplayable("leaves a tensor that shares a NumPy array's memory")
            self._reach(tensor._grad)
        self.reached.add(id(tensor))
        return tensor

    def _graded(self) -> list[Tensor]:
        """The tensors whose `.grad` a replay must set."""
        fields = self.before.fields
        holders = Counter(map(id, (*self.given, *(fields[id(tensor)].grad for tensor in self.given))))
        graded = []
        for tensor in self.given:
            if tensor._grad is not fields[id(tensor)].grad:
                graded.append(tensor)
                self._reach(tensor._grad)
            elif (
                tensor._grad is not None and holders[id(tensor._grad)] > 1
            ):  # it may have been assigned again
                raise Unreplayable("meets a .grad that is kept elsewhere too")
        return graded + [tensor for tensor in self.made.values() if tensor._grad is not None]

    def _relatives(self) -> list[tuple[Tensor, Tensor]]:
        """Each new view that has family within reach, with the member through which it can rejoin it."""
        members = [tensor for tensor in (*self.given, *self.made.values()) if tensor._family is not None]
        sizes = Counter(tensor._family for tensor in members)
        founders = {t._family: t for t in reversed(members) if t._layout is None or id(t) not in self.made}
        found = []
        for view in members:
            family: Any = view._family
            if id(view) in self.made and view._layout is not None and sizes[family] > 1:
                if family not in founders:
                    founders[family] = self._reach(on_storage(view._storage, None))
                    founders[family]._edge = family.edge
                found.append((view, founders[family]))
        return found

    def _tape(self) -> Tape:
        fields = self.before.fields
        inlets: dict[Any, Tensor] = {
            fields[id(tensor)].edge: tensor for tensor in self.given if fields[id(tensor)].edge
        }
        changed = [tensor for tensor in self.given if tensor._history() != fields[id(tensor)].edge]
        detached = [tensor for tensor in changed if tensor._edge is None]
        taped = [tensor for tensor in (*changed, *self.made.values()) if tensor._history() is not None]
        leaves = [tensor for tensor in taped if tensor._edge == (getattr(tensor, "_leaf", None), 0)]
        rooted = [tensor for tensor in taped if not any(tensor is leaf for leaf in leaves)]
        sharers = Counter(tensor._storage for tensor in self.given)
        for tensor in rooted:
            if id(tensor) in fields and (tensor._layout is not None or sharers[tensor._storage] > 1):
                raise Unreplayable("changes a view among its inputs in place, with a gradient")
        if not rooted:
            return Tape([], [], leaves, [], detached)
        thawed = [t for t in self.given if hasattr(t, "_leaf") and not (t._edge or fields[id(t)].edge)]
        edges: Any = [*inlets, *((tensor._leaf, 0) for tensor in (*thawed, *leaves))]
        self.plan.history = History(self.capture, [*filter(None, (tensor._edge for tensor in rooted))], edges)
        return Tape(list(inlets.values()), thawed, leaves, rooted, detached)

    def _check_survivors(self, kept: list[Any]) -> None:
        explained = set(kept)
        if not explained.issuperset(self.capture.survivors()):
            gc.collect()
            if escaped := [value for value in self.capture.survivors() if value not in explained]:
                raise Unreplayable(f"keeps a tensor, {escaped[0].spec}, somewhere that jflow cannot follow")

    def _inputs(self, written: list[Storage], kept: list[Any]) -> list[Value]:
        """Give positions to the tensors that exist, and choose the storages that a replay reads."""
        plan, before, windows = self.plan, self.before, self.capture.windows
        used = {*kept, *(operand for piece in self.capture.pieces for operand in piece.operands)}
        read = [
            storage for storage, value in before.values.items() if value in used and storage not in written
        ]
        touched = {*written, *read, *(t._storage for t in self.made.values()), *filter(windows.get, windows)}
        given = self.tensors[:]
        self.tensors.clear()
        for tensor in given:
            self._add(tensor, before.fields[id(tensor)].storage)
        for at, tensor in enumerate(given):
            grad = before.fields[id(tensor)].grad
            if grad is None or self.positions[id(tensor)] != at:
                continue
            storage, layout, edge, _ = before.fields[id(grad)]
            if storage in touched or id(grad) in self.reached:
                if layout or edge or storage in self.holders or grad._storage is not storage:
                    raise Unreplayable("uses a .grad that is a view, has a history, or is kept elsewhere too")
                plan.grads_read.append(at)
                self._add(grad, storage)
        plan.inputs = [self.holders[storage] for storage in (*written, *read)]
        parts = [(storage, *part) for storage, seen in windows.items() for part in seen.items()]
        plan.windows = [self._where(storage, layout) for storage, layout, _ in parts]
        return [*(before.values[storage] for storage in (*written, *read)), *(value for *_, value in parts)]

    def _add(self, tensor: Tensor, storage: Storage) -> None:
        self.positions.setdefault(id(tensor), len(self.tensors))
        self.holders.setdefault(storage, len(self.tensors))
        self.tensors.append(tensor)

    def _where(self, storage: Storage, layout: Any) -> Where:
        holder = self.holders[storage]
        if storage not in self.before.sliding:
            return Where(holder, layout)
        if layout is None:
            raise Unreplayable("uses the whole of a tensor of which it is given a part")
        anchor: Any = self.before.fields[id(self.tensors[holder])].layout
        return Where(holder, layout._replace(offset=layout.offset - anchor.offset), slides=True)
