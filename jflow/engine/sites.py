"""The user's lines at which programs run: what changed there, and what to do if it never stops changing."""

from __future__ import annotations

import warnings
from collections import deque
from contextvars import ContextVar
from itertools import zip_longest
from typing import Any

from jflow.engine.errors import user_frame
from jflow.engine.program import Program

# A line may cause this many compiles of programs that do not soon run again. After that, a new program from
# it runs in pieces, until it has been seen often enough to earn its compile.
CREDIT = 8
SIGHTINGS = 32
_STORM = 64  # compiles past the credit, at which even programs that cannot be cut earn a warning
_SITE_LIMIT = 4096


class Site:
    def __init__(self) -> None:
        self.credit = CREDIT
        self.recent: deque[Program] = deque(maxlen=3)  # steps, and their side work
        self.debtors: deque[Program] = deque(maxlen=3)  # compiled on credit, and not yet run again
        self.warned = False

    def see(self, program: Program) -> None:
        if program not in self.recent:
            self.recent.append(program)
        elif program in self.debtors:
            self.debtors.remove(program)
            self.credit += 1

    def charge(self, program: Program) -> None:
        self.debtors.append(program)
        self.credit -= 1

    def novelty(self, program: Program) -> str:
        """How `program` differs from the recent one that is closest in length."""
        if not self.recent:
            return "the first program at this line"
        other = min(reversed(self.recent), key=lambda each: abs(len(each.steps) - len(program.steps)))
        for position, (now, before) in enumerate(zip_longest(program.steps, other.steps), 1):
            if now is None or before is None:
                return f"{len(program.steps)} ops, where an earlier program here had {len(other.steps)}"
            if now.call is not before.call:
                return f"op {position} is {now.call!r}, where an earlier program here had {before.call!r}"
            if now != before:
                return f"op {position}, {now.call!r}, has other inputs than in an earlier program here"
        return "other tensors are updated in place than in an earlier program here"

    def cuts(self, program: Program, reason: str) -> list[int]:
        """Where to cut `program` into pieces that are likely to run again, from its start to its end.

        A call that comes round again begins the next turn of a loop. Calls that the other recent programs
        lack have shapes that vary, and are kept apart from those that stay.
        """
        steady = {call for other in self.recent if other is not program for call in other.calls}
        calls = program.calls
        cuts = [0]
        piece: set[Any] = set()
        for position, call in enumerate(calls):
            if call in piece or (piece and (call in steady) != (calls[position - 1] in steady)):
                cuts.append(position)
                piece.clear()
            piece.add(call)
        if not self.warned and (len(cuts) > 1 or self.credit < -_STORM):
            self.warned = True
            frame = user_frame()
            message = (
                f"the work that runs at this line keeps changing ({reason}), so it now runs in pieces "
                "where it can. Keep shapes and lengths fixed to have it fused; see jflow.runtime.report()"
            )
            warnings.warn_explicit(message, RuntimeWarning, frame.f_code.co_filename, frame.f_lineno)
        return [*cuts, len(calls)]


_sites: dict[Any, Site] = {}
# Tells apart the many programs that one line may launch at every step, as it does with `SyncBatchNorm`s.
section: ContextVar[Any] = ContextVar("section", default=None)


def current() -> Site:
    if len(_sites) >= _SITE_LIMIT:
        _sites.clear()
    frame = user_frame()
    return _sites.setdefault((frame.f_code, frame.f_lineno, section.get()), Site())
