"""The programs seen so far, and their executables."""

from __future__ import annotations

import time
from itertools import count
from typing import Any

from jflow.engine import compiler, host_memory, sites
from jflow.engine.errors import user_line
from jflow.engine.partitioning import variant_maker
from jflow.engine.program import Program, Wiring
from jflow.engine.report import Compile, totals
from jflow.engine.values import UNREACHABLE
from jflow.engine.variants import TOLERATED_WASTE, Variant

PROGRAM_LIMIT = 512
VARIANT_LIMIT = 8  # for each program

clock = count()


class Entry:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.site = sites.current()
        self.reason = self.site.novelty(self.program)
        self.variants: list[Variant] = []
        self.chosen: dict[Any, Variant] = {}
        self.last_used = self.sightings = 0

    def cuts(self) -> list[int]:
        """Asked each time that a whole graph has this wiring: its start, where to cut it, and its end."""
        self.site.see(self.program)
        self.sightings += 1
        if self.variants or self.site.credit > 0 or self.sightings >= sites.SIGHTINGS:
            return [0, len(self.program.calls)]
        return self.site.cuts(self.program, self.reason)

    def variant(
        self, references: tuple[int, ...], guarded: bool, skipped: frozenset[int], sbps: tuple[Any, ...] = ()
    ) -> Variant:
        """An executable that computes the slots that something still refers to, and donates none of them."""
        request = references, guarded, skipped, sbps
        variant = self.chosen.get(request)
        if variant is None:
            variant = self._choose(*request)
            if len(self.chosen) >= 8 * VARIANT_LIMIT:
                self.chosen.clear()
            self.chosen[request] = variant
        return variant

    def _choose(
        self, references: tuple[int, ...], guarded: bool, skipped: frozenset[int], sbps: tuple[Any, ...]
    ) -> Variant:
        program = self.program
        make = variant_maker(program, sbps)
        outputs = {slot for slot in program.results if references[slot] > UNREACHABLE}
        dead = {slot for slot in program.inputs if references[slot] <= UNREACHABLE}
        variant = make(program, outputs, dead, guarded, skipped)
        for known in self.variants:
            if known.serves(variant, dead):
                return known
        # What is reachable varies with garbage collection. Taking the union makes the variants converge.
        earlier = {slot for known in self.variants if not known.skipped for slot in known.outputs} - outputs
        is_free = not (skipped or program.device.spans_processes)
        if earlier and is_free and variant.size(earlier) < TOLERATED_WASTE:
            variant = make(program, outputs | earlier, dead, guarded, skipped)
        largest = max(variant.size({slot}) for slot in variant.needed)
        if largest > program.device.memory()[1]:  # XLA may abort the process over such a size
            program.device.require_room(largest)
        reason = "a known program, with other tensors still in use" if self.variants else self.reason
        start = time.perf_counter()
        loaded = compiler.build(variant)
        totals.add(Compile(user_line(), reason, len(program.steps), time.perf_counter() - start, loaded))
        if not self.variants and 0 < self.sightings < sites.SIGHTINGS:
            self.site.charge(program)
        self.variants = [variant, *self.variants[: VARIANT_LIMIT - 1]]
        self.chosen.clear()
        return variant


entries: dict[Wiring, Entry] = {}


def look_up(wiring: Wiring) -> Entry:
    entry = entries.get(wiring)
    if entry is None:
        if len(entries) >= PROGRAM_LIMIT:
            del entries[min(entries.items(), key=lambda item: item[1].last_used)[0]]
        entry = entries[wiring] = Entry(Program(wiring))
        host_memory.expect_values(len(entry.program.specs))
    entry.last_used = next(clock)
    return entry


def used_since(moment: int) -> list[Entry]:
    return [entry for entry in list(entries.values()) if entry.last_used > moment]
