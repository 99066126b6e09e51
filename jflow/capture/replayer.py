"""A function that is recorded twice for each signature, and replayed from then on."""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from jflow.capture.churn import LONGEST_REST, Churn
from jflow.capture.invocation import Invocation, Snapshots
from jflow.capture.plan import NOT_REPLAYED, Plan
from jflow.capture.recorder import record
from jflow.engine import cache, schedule
from jflow.engine.capture import Refusal
from jflow.engine.debug import debug
from jflow.engine.errors import user_line
from jflow.engine.levels import stack
from jflow.engine.program import Region
from jflow.engine.replay import Unreplayable
from jflow.engine.scope import lock, threads

STATE_LIMIT = 128  # such as train and eval mode, or each layer of a model whose `forward` is decorated

_clock = count()


class UncompiledWarning(RuntimeWarning):
    """A compiled function runs as ordinary code, which gives the right result more slowly."""


@dataclass
class Entry:
    """What is known of one signature."""

    recorded: Plan | Refusal | None = None
    is_confirmed: bool = False
    regions: list[Region] = field(default_factory=list)
    programs: list[cache.Entry] = field(default_factory=list)  # all that ran while it was being recorded
    sightings: int = 0
    last_used: int = 0


class Replayer:
    def __init__(
        self, function: Callable[..., Any], name: str, *, size: int, dynamic: bool, debug: int
    ) -> None:
        self.function, self.name, self.size, self.dynamic, self.debug = function, name, size, dynamic, debug
        self.snapshots = Snapshots(function, name)
        self.states: dict[Any, dict[Any, Entry]] = {}
        self.recordings = self.replays = 0
        self.latest_regions: list[Region] = []
        self._churn = Churn()
        self._refusal: Refusal | None = None  # the latest recording's
        self._warned: set[str] = set()

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        scope, churn = threads.scope, self._churn
        is_inside = scope.capture is not None or scope.journal is not None or stack.levels
        if churn.rest or is_inside or debug.watching:
            churn.rest = max(churn.rest - 1, 0)
            return self.function(*args, **kwargs)
        with lock:
            try:
                invocation = Invocation(self.snapshots, args, kwargs)
                entry = self._entry(invocation)
            except Unreplayable as error:
                entry, churn.rest = Entry(Refusal(str(error))), LONGEST_REST
            known = entry.recorded
            if entry.is_confirmed and isinstance(known, Plan):
                if not (known.is_step or scope.in_module):
                    schedule.enter_module(self, known.is_taped)
                result = known.run(invocation)
                if result is not NOT_REPLAYED:
                    self.replays, churn.run = self.replays + 1, 0
                    return result
                known = Refusal(
                    "writes to memory that NumPy shares, or uses a .grad that is kept elsewhere too"
                )
        if isinstance(known, Refusal):
            self._warn(known)
        elif entry.sightings > 1 or not churn.is_hopeless:
            return self._record(invocation, entry)
        return self.function(*args, **kwargs)

    def programs(self) -> set[cache.Entry]:
        """Every program in which its work has run, alone or with the step around it."""
        entries = [entry for table in self.states.values() for entry in table.values()]
        histories = [entry.recorded.history for entry in entries if isinstance(entry.recorded, Plan)]
        regions = {region for history in histories if history for region in history.regions()}
        regions.update(region for entry in entries for region in entry.regions)
        found = {each for each in list(cache.entries.values()) if not regions.isdisjoint(each.program.calls)}
        found.update(region.entry for region in regions if region.entry)
        return found.union(*(entry.programs for entry in entries))

    def _entry(self, invocation: Invocation) -> Entry:
        snapshot = invocation.snapshot
        if snapshot.plans is None:
            state = snapshot.facts, snapshot.signature.key
            snapshot.plans = self.states[state] = self.states.pop(state, {})
            if len(self.states) > STATE_LIMIT:
                del self.states[next(iter(self.states))]
        entry = snapshot.plans.get(invocation.key) or self._new_entry(invocation)
        entry.sightings += 1
        entry.last_used = next(_clock)
        return entry

    def _new_entry(self, invocation: Invocation) -> Entry:
        table, entry = invocation.snapshot.plans, Entry()
        novelty = self._churn.note(invocation, self.size, len(self.snapshots.known))
        self._log(f"a new signature: it {novelty}")
        if self._churn.is_hopeless:
            self._warn(self._refusal or Refusal(f"never meets a signature twice: now it {novelty}"))
        if len(table) >= self.size:
            if not self.dynamic:
                return Entry(Refusal(f"is given more than size={self.size} signatures, with dynamic=False"))
            del table[min(table, key=lambda each: (table[each].is_confirmed, table[each].last_used))]
        table[invocation.key] = entry
        return entry

    def _record(self, invocation: Invocation, entry: Entry) -> Any:
        snapshots, snapshot, start = self.snapshots, invocation.snapshot, next(cache.clock)
        result, outcome, entry.regions, needs_whole_storages = record(
            self.function, invocation, snapshots.reach
        )
        entry.programs += cache.used_since(start)
        self.recordings, self.latest_regions = self.recordings + 1, entry.regions
        self._log(f"recorded {sum(region.size for region in entry.regions)} ops", entry.regions)
        if needs_whole_storages and snapshots.sliding:
            snapshots.sliding = False
            return result
        if isinstance(outcome, Plan) and isinstance(entry.recorded, Plan):
            difference = outcome.difference(entry.recorded)
            outcome = Refusal(difference) if difference else outcome
            entry.is_confirmed = not difference
        entry.recorded = outcome
        self._refusal = outcome if isinstance(outcome, Refusal) else None
        # A call that changed the state, or ran new code, may have been setting up. The next one will tell.
        is_settled = snapshot.reach_size == snapshots.reach.size() and snapshot.changes() == {}
        if self._refusal and (is_settled or entry.sightings > 1):
            self._warn(self._refusal)
        return result

    def _warn(self, refusal: Refusal) -> None:
        """Once for each line or, without one, for each kind of cause: the words before the particulars."""
        cause = refusal.line or re.split("[:,]", refusal.deed)[0]
        if cause not in self._warned:
            self._warned.add(cause)
            place = f", at {refusal.line}" if refusal.line else ""
            filename, _, line = (refusal.line or user_line()).rpartition(":")
            message = f"{self.name} runs uncompiled, because it {refusal.deed}{place}"
            warnings.warn_explicit(message, UncompiledWarning, filename, int(line))

    def _log(self, event: str, regions: Sequence[Region] = ()) -> None:
        if self.debug >= 0:
            steps = [step for region in regions for step in region.program.steps] if self.debug else []
            print(f"{self.name}: {event}", *(f"  {step.call!r}" for step in steps), sep="\n", file=sys.stderr)
