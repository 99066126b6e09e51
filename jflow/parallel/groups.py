"""Groups of ranks."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from numbers import Integral

from jflow.engine import ranks
from jflow.parallel.redirection import redirectable


@dataclass(frozen=True)
class ProcessGroup:
    """Some of the job's ranks, in the order of their numbers within the group."""

    ranks: tuple[int, ...]
    timeout: float | None = None  # seconds, for its collectives

    def size(self) -> int:
        return len(self.ranks)

    def rank(self) -> int:
        """This process's number in the group, or -1."""
        own = ranks.identity().rank
        return self.ranks.index(own) if own in self.ranks else -1

    def index(self, rank: int, role: str) -> int:
        """The number in the group of the job's `rank`, which the caller was given as `role`."""
        if not isinstance(rank, (int, Integral)) or rank not in self.ranks:
            raise ValueError(f"{role} must be one of the ranks {list(self.ranks)}, not {rank!r}")
        return self.ranks.index(rank)


@redirectable
def world() -> ProcessGroup:
    return _first(ranks.identity().size)


@cache
def _first(size: int) -> ProcessGroup:
    return ProcessGroup(tuple(range(size)))
