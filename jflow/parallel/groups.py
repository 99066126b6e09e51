"""Groups of ranks."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, cached_property
from hashlib import blake2b
from numbers import Integral

from jflow.engine import ranks
from jflow.parallel.redirection import redirectable


@dataclass(frozen=True)
class ProcessGroup:
    """Some of the job's ranks, in the order of their numbers within the group."""

    ranks: tuple[int, ...]
    timeout: float | None = None  # seconds, for its collectives
    serial: int = 0  # which of the groups of these ranks it is. The world is 0

    @cached_property
    def key(self) -> int:
        """64 bits that every member works out alike, and that tell its messages from other groups'."""
        return int.from_bytes(blake2b(repr((self.ranks, self.serial)).encode(), digest_size=8).digest())

    def describe(self, call: str) -> str:
        """Ranks compare this, so calls in two groups of the same ranks cannot pass for each other."""
        return f"{call} in new group {self.serial} of its ranks" if self.serial else call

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
