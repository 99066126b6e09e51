"""Holding back a thread's work while a function runs, so that all of it can be seen, and done again."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from jflow.engine import schedule
from jflow.engine.calls import Call
from jflow.engine.devices import device
from jflow.engine.errors import user_line
from jflow.engine.graph import Node
from jflow.engine.interrupts import uninterrupted
from jflow.engine.levels import is_per_device, stack
from jflow.engine.program import Program, Wiring, wire
from jflow.engine.scope import NODE_LIMIT, lock, threads
from jflow.engine.stages import Exchange, Stage, issue, move_call, region_of
from jflow.engine.tape import orders
from jflow.engine.values import UNREACHABLE, Numbers, Value, births


class Refusal(NamedTuple):
    """Why work cannot be replayed."""

    deed: str  # completes "the function ..."
    line: str | None = None


class Piece(NamedTuple):
    """A stage that has yet to learn which of its results are wanted."""

    work: tuple[Wiring, Program] | Exchange
    operands: list[Any]
    is_cut: bool

    def results(self) -> list[int]:
        if isinstance(self.work, Exchange):
            return [*range(len(self.work.inputs), len(self.operands))]
        return self.work[1].results


class Capture:
    """Takes the calling thread's new work until `stop`. Nothing of it runs before `release`."""

    def __init__(self) -> None:
        self.scope = scope = threads.scope
        self.first_birth, self.first_order = next(births), next(orders)
        self.log: list[Node | None] = []  # None where pending work would have run
        self.pieces: list[Piece] = []
        self.writes: dict[Value, Value] = {}
        # Storages of which only the parts that are read become inputs: for each, those values by layout.
        self.windows: dict[Any, dict[Any, Value]] = {}
        self.needs_whole_storages = False  # a window was not enough
        self.sources: list[tuple[Any, Callable[[Any], Sequence[Any]]]] = []  # see `live`
        self.drawn: list[Any] = []
        self.drawn_at: dict[int, int] = {}
        self.settings_read: set[str] = set()  # an optimizer's, other than through `live`
        self.walked: list[Any] = []  # the nodes of the tape that backward passes went through
        self.is_step = False  # it holds a backward pass
        self.refusal: Refusal | None = None
        self.is_released = False
        self._outer = scope.after_backward, scope.is_training, scope.evaluated
        scope.after_backward, scope.is_training, scope.evaluated = False, False, set()
        scope.capture = self

    # While the function runs

    def is_constant(self, value: Value) -> bool:
        """Whether the function made it from plain numbers."""
        return value.born > self.first_birth

    def is_fixed(self, values: Iterable[Value], numbers: Iterable[Any]) -> bool:
        """Whether a call on these would have the same result in every replay."""
        return all(map(self.is_constant, values)) and self.drawn_at.keys().isdisjoint(map(id, numbers))

    def record(self, call: Call, values: list[Value], numbers: Numbers | None) -> list[Value]:
        for value in values:
            if value.unseen and value.capture is not self:
                value.check()
                value.snapshot()
        outputs = [Value(spec) for spec in call.outputs]
        for output in outputs:
            output.capture, output.unseen = self, True
        self.log.append((0, call, [*values, numbers, *outputs] if numbers else values + outputs))
        if call.updated:
            self.writes.update(zip(outputs[-len(call.updated) :], map(values.__getitem__, call.updated)))
        return outputs

    def move(self, value: Value, target: device) -> Value:
        target.jax  # noqa: B018 - a missing GPU is an error at the user's line
        return self.record(move_call(value.spec, target), [value], None)[0]

    def cut(self) -> None:
        self.log.append(None)

    def live(self, owner: Any, source: Callable[[Any], Sequence[Any]]) -> Any:
        """`source(owner)`, whose numbers each replay asks for again. They must be new objects."""
        numbers = source(owner)
        self.sources.append((owner, source))
        for number in numbers:
            self.drawn_at[id(number)] = len(self.drawn)
            self.drawn.append(number)
        return numbers

    def read_window(self, storage: Any, layout: Any) -> Value:
        seen = self.windows[storage]
        if layout not in seen:
            with outside():
                seen[layout] = storage.read(layout).snapshot()
            seen[layout].born = -1
        return seen[layout]

    def refuse(self, deed: str) -> None:
        self.refusal = self.refusal or Refusal(deed, user_line())

    def abandon(self, deed: str) -> None:
        """Hand over what there is, and let the function go on as ordinary code."""
        with lock:
            self.refuse(deed)
            self.release(at_once=False)

    # Afterwards

    def stop(self) -> None:
        """Take no more work, and cut what there is into pieces."""
        scope = self.scope
        if scope.capture is self:
            scope.capture = None
            scope.after_backward |= self._outer[0]
            scope.is_training |= self._outer[1]
            scope.evaluated = self._outer[2]
        if self.log:
            self._divide(self.log)
            self.log, self.writes = [], {}

    def _divide(self, log: list[Node | None]) -> None:
        """A piece ends at a cut, where an exchange takes its results, and at the limit of its size."""
        growing: dict[device, list[Node]] = {}
        limits: dict[device, int] = {}
        done: set[Value] = set()

        def close(placement: device, is_cut: bool) -> None:
            nodes = growing.pop(placement)
            limits.pop(placement, None)
            made = [value for _, call, operands in nodes for value in operands[-len(call.outputs) :]]
            done.update(made)
            olds = {new: self.writes[new] for new in made if new in self.writes}
            writes = {new: old for new, old in olds.items() if old.capture is not self or old in done}
            wiring, operands = wire(nodes, writes)
            self.pieces.append(Piece((wiring, Program(wiring)), operands, is_cut))

        for node in log:
            if node is None:
                for placement in list(growing):
                    close(placement, True)
            elif isinstance(node[1], Exchange):
                for source in node[2][: len(node[1].inputs)]:
                    if source.capture is self and source not in done:
                        close(source.spec.device, True)
                done.update(node[2])
                self.pieces.append(Piece(node[1], node[2], False))
            else:
                nodes = growing.setdefault(placement := node[1].device, [])
                nodes.append(node)
                if len(nodes) == NODE_LIMIT:
                    limits[placement] = schedule.chunk_size([call for _, call, _ in nodes])
                if len(nodes) == limits.get(placement):
                    close(placement, True)
        for placement in list(growing):
            close(placement, False)

    def survivors(self) -> list[Value]:
        """The results that something other than this capture refers to."""
        uses = Counter(operand for piece in self.pieces for operand in piece.operands)
        references = list(map(sys.getrefcount, uses))
        return [
            operand
            for (operand, count), found in zip(uses.items(), references)
            if found > UNREACHABLE + count and getattr(operand, "capture", None) is self
        ]

    def stages(self) -> list[Stage]:
        """The pieces, without the work that nothing wants. From now on their values must be issued."""
        stages = []
        self.is_released = True
        while self.pieces:
            stages += self._stage(self.pieces.pop())
        self.windows, self.walked = {}, []
        return stages[::-1]

    @staticmethod
    def _stage(piece: Piece) -> list[Stage]:
        work, operands, is_cut = piece
        references = list(map(sys.getrefcount, operands))
        wanted = tuple(slot for slot in piece.results() if references[slot] > UNREACHABLE)
        for slot in wanted:
            operands[slot].capture, operands[slot].unseen = None, False
        if isinstance(work, Exchange):
            return [Stage(work, operands, is_cut)] if wanted or work.has_effects else []
        if not wanted and work[1].device.spans_processes:  # another rank may want something
            wanted = (piece.results()[-1],)
            operands[wanted[0]].capture = None
        if not wanted:
            return []
        region = region_of(*work, wanted)
        return [Stage(region, [operands[slot] for slot in region.slots], is_cut)]

    def release(self, *, at_once: bool) -> None:
        """Give the work to the engine, unless `stages` has taken it."""
        with lock, uninterrupted():
            self.stop()
            if not self.is_released:
                issue(self.stages(), threads.scope, at_once=at_once)


class outside:
    """The work in this block is no part of the thread's capture: it is done once, and not at each replay."""

    def __enter__(self) -> None:
        scope = threads.scope
        self.capture, scope.capture = scope.capture, None
        self.levels, stack.levels = stack.levels, [] if is_per_device() else stack.levels

    def __exit__(self, *_: object) -> None:
        stack.levels = self.levels
        if self.capture is not None and not self.capture.is_released:
            self.capture.scope.capture = self.capture
