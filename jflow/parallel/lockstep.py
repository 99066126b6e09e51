"""Launching programs on a placement that spans processes.

What a rank reads or holds decides its programs' extent, outputs and donations, and ranks that launch
different programs hang. So before each launch they compare notes, and settle on what suits them all.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jax import lax

from jflow.core.foreign import KeyedCall
from jflow.engine import launches
from jflow.engine.binding import OpCall
from jflow.engine.cache import Entry
from jflow.engine.calls import Call
from jflow.engine.devices import CPU
from jflow.engine.execution import Job
from jflow.engine.gradients import GradientCall
from jflow.engine.guard import together
from jflow.engine.interrupts import uninterrupted
from jflow.engine.layouts import laid_out
from jflow.engine.program import Program
from jflow.engine.recording import launch_call
from jflow.engine.scope import threads
from jflow.engine.values import UNREACHABLE, Value, shared
from jflow.engine.variants import Variant
from jflow.engine.watchdog import named
from jflow.ops.declare import Role
from jflow.parallel.programs import AXIS, GroupProgram

_WHAT = "an op on global tensors"
_COLLECTIVE = re.compile(r"all-(reduce|gather|to-all)|reduce-scatter|collective-(permute|broadcast)")


def digest(*parts: Any) -> int:
    found = hashlib.blake2b(digest_size=8)
    for part in parts:
        found.update(part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode())
    return int.from_bytes(found.digest(), signed=True)


@lru_cache(maxsize=256)
def _gathering(shape: tuple[int, ...], dtype: np.dtype, ranks: tuple[int, ...]) -> GroupProgram:
    return GroupProgram(lambda array: [lax.all_gather(array, AXIS)], [(shape, dtype)], "cpu", ranks)


def gather(array: np.ndarray, ranks: Sequence[int], deed: str) -> np.ndarray:
    """Each rank's `array`, in the order of their numbers."""
    if len(ranks) == 1:
        return array[None]
    program = _gathering(array.shape, array.dtype, tuple(sorted(ranks)))
    with together(_WHAT, ranks, first=program.is_new) as wait:
        wait.what = deed
        return np.asarray(program(CPU.put(array))[0])


def poll(ranks: Sequence[int], deed: str, subject: int, *notes: int, is_fused: bool = False) -> Any:
    """Every rank's three `notes`, once all have come with the same `subject`.

    Where they have not, those with a fused program get None, and come back with its ops one by one.
    """
    ballot = np.array([subject, is_fused, *notes, 0, 0, 0][:5], np.int64)
    while True:
        ballots = gather(ballot, ranks, deed)
        others = [rank for rank, each in zip(sorted(ranks), ballots) if each[0] != subject]
        if not others:
            return ballots[:, 2:]
        if is_fused:
            return None
        if not ballots[:, 1].any():
            raise RuntimeError(
                f"this rank came to {deed}, and {named(others)} to something else. All ranks must do the "
                "same with global tensors in the same order, which includes reading a split one. "
                "To use one on a single rank, take its to_local()"
            )


@lru_cache(maxsize=1024)
def _described(program: Program) -> tuple[str, int]:
    steps, last = program.steps, program.steps[-1].call
    deed = (
        f"{last!r} on global tensors"
        if len(steps) == 1
        else f"a program of {len(steps)} ops on global tensors"
    )
    return deed, digest(
        program.device,
        steps,
        [step.call.settings for step in steps],
        sorted(program.specs.items()),
        sorted(program.replaced.items()),
    )


def selection_of(value: Value) -> int:
    """A digest of the views that gave `value` with no other rank taking part, which may differ by rank."""
    return vars(value).get("selection", 0)


def disagreement(deed: str) -> RuntimeError:
    return RuntimeError(
        f"the ranks gave different Python numbers, indices or slices to {deed}. A global tensor has one "
        "value, so these must be the same on all ranks. For what is a rank's own, work on to_local(), or "
        "join the ranks' values with local.to_global(placement, sbp)"
    )


def _key_words(call: Call) -> Sequence[int]:
    """Which of its numbers make up random keys."""
    if isinstance(call, KeyedCall):
        return call.keys
    if isinstance(call, GradientCall):
        return _key_words(call.derivative.forward)
    if not isinstance(call, OpCall):  # one that wraps another, as a transform's does, has the same numbers
        return _key_words(inner) if (inner := getattr(call, "call", None)) else ()
    roles = [
        call.op.roles[name]
        for name, entry in call.template.items()
        for leaf in (entry if type(entry) is tuple else [entry])
        if isinstance(leaf, type)
    ]
    return [at for at, role in enumerate(roles) if role is Role.KEY]


@lru_cache(maxsize=1024)
def _key_masks(program: Program) -> list[np.ndarray]:
    """For each array of packed numbers, where the random keys are."""
    words = {(step.numbers, at) for step in program.steps for at in _key_words(step.call)}
    return [np.array([place in words for place in places]) for places in program.packing.values()]


@lru_cache(maxsize=1024)
def _communicates(variant: Variant) -> bool:
    return bool(_COLLECTIVE.search(variant.executable.as_text()))


def launch(entry: Entry, operands: dict[int, Any], is_fused: bool) -> None:
    """Run the program, whose slots are empty where this rank wants no result. The caller holds the lock."""
    program = entry.program
    with uninterrupted():
        try:
            if not program.device.held:  # type: ignore[attr-defined]
                _follow(entry, operands)
                return
            _settle_checks(program, operands)
            job = _Job(entry, _filled(program, operands))
            operands = dict(enumerate(job.operands))  # now that the job has counted their references
            if job.agree(is_fused):
                job.run()
            else:
                _one_by_one(program, operands)
        except BaseException as error:
            for slot in operands.keys() & program.results:
                if operands[slot].array is None:
                    operands[slot].lose(f"{type(error).__name__}: {error}")
            raise
        launches.throttle()


def _filled(program: Program, operands: dict[int, Any]) -> list[Any]:
    """It takes over the references in `operands`."""
    return [operands.pop(slot, None) or Value(program.specs[slot]) for slot in range(program.width)]


def _settle_checks(program: Program, operands: dict[int, Any]) -> None:
    """Whether a launch is still in flight differs from rank to rank, so no fault is carried over from one."""
    stream = launches.stream_of(program.device)
    stream.retire(max((each.number for each in stream.launches if each.doubts), default=0))
    launches.throttle()
    for slot in program.inputs:
        operands[slot].check()


def _follow(entry: Entry, operands: dict[int, Any]) -> None:
    """A rank outside the placement has nothing to compute, but must know the results' sbp."""
    slots = range(entry.program.width)
    references = tuple(UNREACHABLE + (slot in operands) for slot in slots)
    sbps = tuple(operands[slot].sbp if slot in operands else None for slot in slots)
    with jax.enable_x64(True):
        variant = entry.variant(references, entry.program.checks, frozenset(), sbps)
    for slot in variant.outputs:
        operands[slot].sbp = variant.sbps[slot]


def _one_by_one(program: Program, slots: dict[int, Any]) -> None:
    """Run the steps as a rank that compiles nothing does. After an error, a storage keeps its last value."""
    try:
        for call, inputs, numbers, outputs in program.steps:
            made = launch_call(
                call, [slots[slot] for slot in inputs], None if numbers is None else slots[numbers]
            )
            for slot, value in zip(outputs, made):
                if slot in program.replaced:
                    value = laid_out(value, slots[program.replaced[slot]].sbp)
                launches.wait_for(value, only_checks=True)
                vars(slots[slot]).update(vars(value))
    except Exception:
        for slot in program.replaced:
            known = (slots[each] for each in program.history(slot) if slots[each].array is not None)
            if (last := next(known, None)) is not None:
                last.lent = last.array  # two values now have this buffer, so neither may donate it
                vars(slots[slot]).update(vars(last))
                shared.update((last, slots[slot]))
        raise


class _Job(Job):
    def __init__(self, entry: Entry, operands: list[Any]) -> None:
        super().__init__(entry, operands, threads.scope)
        self.ranks = self.program.device.members  # type: ignore[attr-defined]
        self.deed, self.subject = _described(self.program)
        self.is_alone = len(self.ranks) == 1 or self._is_local_rearrangement()

    def _is_local_rearrangement(self) -> bool:
        """A view is computed when it is read, which one rank may do on its own."""
        steps = self.program.steps
        if len(steps) > 1 or steps[0].call.name not in ("view", "to_global"):
            return False
        held = (UNREACHABLE + 1,) * len(self.operands)
        with jax.enable_x64(True):
            return not _communicates(self.entry.variant(held, False, frozenset(), self.sbps))

    def agree(self, is_fused: bool) -> bool:
        """Keep whatever any rank holds, and take the first rank's random keys. All else must be equal.

        False if the steps have to run one by one.
        """
        held = np.array([self.references[slot] > UNREACHABLE for slot in self.program.specs], np.uint8)
        plain = [numbers[~is_key] for numbers, is_key in zip(self.numbers, _key_masks(self.program))]
        selections = [selection_of(self.operands[slot]) for slot in self.program.inputs]
        if self.is_alone:
            self._pass_on(selections, plain)
        else:
            subject = digest(self.subject, self.sbps)
            own = digest(held), digest(*self.numbers), digest(selections, *plain)
            notes = poll(self.ranks, self.deed, subject, *own, is_fused=is_fused)
            if notes is None:
                return False
            holds_differ, keys_differ, others_differ = (notes != notes[0]).any(0)
            if others_differ and len(self.program.steps) > 1:
                return False  # which finds the op to blame, if it is more than a view for one rank's use
            if others_differ:
                raise disagreement(self.deed)
            if holds_differ:
                held = gather(held, self.ranks, self.deed).max(0)
            if keys_differ:
                first = sorted(self.ranks).index(self.ranks[0])
                self.numbers = [gather(each, self.ranks, self.deed)[first] for each in self.numbers]
        for slot, is_held in zip(self.program.specs, held.tolist()):
            self.references[slot] = UNREACHABLE + is_held
        return True

    def _pass_on(self, selections: list[int], numbers: list[np.ndarray]) -> None:
        """What the ranks cannot compare now, they compare when they next use the result together."""
        if len(self.ranks) > 1:
            ((call, _, _, (result,)),) = self.program.steps
            is_view = call.name == "view"
            self.operands[result].selection = digest(call, selections, *numbers) if is_view else selections[0]

    def _largest(self, skipped: frozenset[int], error: Any) -> set[int]:
        raise error  # the other ranks would not leave out the same work

    def _execute(self, variant: Variant, arguments: list[Any]) -> Any:
        if self.is_alone:
            return super()._execute(variant, arguments)
        is_first, variant.has_run = not variant.has_run, True
        with together(_WHAT, self.ranks, first=is_first, inputs=arguments) as wait:
            wait.what = self.deed
            results = super()._execute(variant, arguments)
            wait.lasts_until(results[-1])
        return results
