"""The programs that a call would run, with none of its effects."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from jflow.capture.before import Before
from jflow.capture.invocation import Invocation, Snapshots
from jflow.capture.snapshot import Snapshot
from jflow.capture.survey import MISSING
from jflow.core.tensor import Leaf
from jflow.engine.capture import Capture
from jflow.engine.errors import user_line
from jflow.engine.partitioning import variant_maker
from jflow.engine.random import RandomState
from jflow.engine.replay import Unreplayable
from jflow.engine.scope import lock
from jflow.engine.stages import Exchange
from jflow.engine.tape import Node
from jflow.engine.variants import Variant


def dry_run(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Variant]:
    """Call `function`, run none of its ops, and put back the state that it can reach."""
    snapshots = Snapshots(function, "the function")
    snapshots.sliding, snapshots.reach.is_reflective, snapshots.reach.is_thorough = False, True, True
    try:
        invocation = Invocation(snapshots, args, kwargs)
    except Unreplayable as error:
        raise RuntimeError(f"the function {error}") from None
    before, restore = Before(invocation), _restorer(invocation.snapshot)
    capture = before.start_capture()
    capture.abandon = _cannot_wait  # type: ignore[method-assign]
    tape = capture.walked = _EarlierTape(capture.first_order)
    try:
        return _variants(capture, function(*args, **kwargs))
    finally:
        with lock:
            capture.stop()
            tape.restore()
            before.restore()
            restore()
            capture.release(at_once=False)


class _EarlierTape(list[Node]):
    """Told of each node before a backward pass runs it, it can undo that for those older than the call."""

    def __init__(self, first_order: int) -> None:
        super().__init__()
        self.first_order = first_order
        self.undoings: list[Callable[[], Any]] = []

    def append(self, node: Node) -> None:
        if node.order < self.first_order:
            return
        self.undoings.append(partial(vars(node).update, dict(vars(node))))
        node.observers = None  # `retain_grad` would keep a gradient that is never computed
        if isinstance(node, Leaf) and (tensor := node.tensor()) is not None:
            self.undoings.append(partial(setattr, tensor, "_grad", tensor._grad))
            if tensor._grad is not None and not (storage := tensor._grad._storage).is_shared():
                self.undoings.append(partial(setattr, storage, "value", storage.read(None)))

    def restore(self) -> None:
        while self.undoings:
            self.undoings.pop()()


def _cannot_wait(deed: str) -> NoReturn:
    raise RuntimeError(
        f"the function {deed}, at {user_line()}, so it is not one program. "
        "Pass the part before or after that line"
    )


def _variants(capture: Capture, result: object) -> list[Variant]:
    """`result` is here to keep its values wanted."""
    capture.stop()
    wanted, variants = set(capture.survivors()), []
    for piece in reversed(capture.pieces):
        outputs = {slot for slot in piece.results() if piece.operands[slot] in wanted}
        wanted.update(piece.operands if outputs else ())
        if outputs and not isinstance(piece.work, Exchange):
            program = piece.work[1]
            make = variant_maker(program, [operand.sbp for operand in piece.operands])
            variants.append(make(program, outputs, {*program.replaced.values()}, program.checks, frozenset()))
    return variants[::-1]


def _ids(container: Any) -> list[int]:
    return [*map(id, container), *map(id, container.values() if isinstance(container, dict) else ())]


def _restorer(snapshot: Snapshot) -> Callable[[], None]:
    survey = snapshot.survey
    generators = [(each, each.seed, each.draws) for each in survey.sources if isinstance(each, RandomState)]
    containers: list[Any] = [
        (each, dict(each) if isinstance(each, dict) else list(each))
        for each in survey.sized
        if hasattr(each, "clear")
    ]
    old = snapshot.values[len(survey.view_places) :]

    def restore() -> None:
        for generator, seed, draws in generators:
            generator.reset(seed, draws)
        for container, items in containers:
            if _ids(container) != _ids(items):
                container.clear()
                (getattr(container, "update", None) or container.extend)(items)
        for place, read, value in zip(survey.getter_places, survey.getters, old):
            if read() is not value and value is not MISSING and place.assign:
                place.assign(value)

    return restore
