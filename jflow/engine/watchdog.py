"""No wait for another rank is silent: it ends, or the job does, with a message that says why.

A thread that waits in Gloo or NCCL cannot be interrupted, so a failure ends the process and is not raised.
"""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import sys
import threading
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, Self

import jax

from jflow.engine import ranks
from jflow.engine.lifeline import Line, News, in_background

DEFAULT_TIMEOUT = 1800.0
GRACE = 10.0  # seconds for a handler of SIGTERM, which may be saving a checkpoint
_PATROL = 0.2  # seconds between rounds
_SLOW = 1.0  # seconds of waiting after which the peers are asked where they are
_IN_STEP = "All ranks of a group must make the same calls, in the same order"

chosen_timeout: float | None = None


def timeout() -> float:
    """The seconds that a rank may wait for another."""
    return chosen_timeout or float(os.environ.get("JFLOW_TIMEOUT") or DEFAULT_TIMEOUT)


def named(some: Iterable[int]) -> str:
    *others, last = sorted(some)
    return f"ranks {', '.join(map(str, others))} and {last}" if others else f"rank {last}"


class Watchdog:
    """What this rank knows of the others. Calls are numbered on each channel: a group, or a one-way pair."""

    def __init__(self, me: ranks.Identity, line: Line) -> None:
        self.me, self.line = me, line
        self.changed = threading.Condition()
        self.present: dict[int, News] = {}
        self.finished: dict[int, News] = {}  # with their counts and digests
        self.exited: set[int] = set()
        self.coordinator: str | None = None
        self.starting: set[int] = set()  # the ranks that want JAX's runtime, which takes all of them
        self.counts: Counter[str] = Counter()
        self.digests: Counter[str] = Counter()  # of all calls on each channel
        self.latest: dict[str, Wait] = {}
        self.positions: dict[tuple[str, int], tuple[int, str | None]] = {}  # by channel and peer
        self.asked: dict[str, int] = {}  # the last call on each channel that a peer wants to hear of
        self.waits: dict[Wait, None] = {}
        self._stopping = threading.Lock()
        self._last_word: queue.SimpleQueue[int] = queue.SimpleQueue()
        for duty in (self._listen, self._patrol, self._enforce_exit):
            in_background(duty)
        own, hub = line.connection.getsockname()[0], line.connection.getpeername()[0]
        self.tell("hello", size=me.size, address=own, hub=hub, token=ranks.token())

    def tell(self, kind: str, **news: Any) -> None:
        self.line.tell(kind=kind, rank=self.me.rank, **news)

    def until(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        with self.changed:
            return bool(self.changed.wait_for(condition, seconds))

    def is_stopping(self) -> bool:
        return self._stopping.locked()

    def is_over(self) -> bool:
        return len(self.finished.keys() | self.exited) == self.me.size

    def conclude(self) -> None:
        """All have finished. Wait for the calls still under way, and see that the ranks made the same."""
        while not all(wait.is_done() for wait in list(self.waits)):
            time.sleep(0.001)
        for peer, news in self.finished.items():
            for channel in self.digests.keys() & news["digests"].keys():
                is_level = news["counts"][channel] == self.counts[channel]
                if is_level and news["digests"][channel] != self.digests[channel]:
                    self.fail(f"{named([self.me.rank, peer])} made different calls. {_IN_STEP}", peer)

    def _listen(self) -> None:
        for news in self.line:
            if news["kind"] == "failed":
                self._stop(news["reason"])
            with self.changed:
                self._note(news["kind"], news["rank"], news)
                self.changed.notify_all()
            if news["kind"] == "gone" and news["rank"] is not None and not self.is_over():
                self.fail(f"rank {news['rank']} died", news["rank"])
        if not self.is_over():
            self._stop("rank 0 or its launcher died, or its machine cannot be reached")

    def _note(self, kind: str, rank: int, news: News) -> None:
        if kind == "hello" and rank is not None:
            self.present[rank] = news
        elif kind == "start":
            self.starting.add(rank)
        elif kind == "coordinator":
            self.coordinator = news["address"]
        elif kind == "finished":
            self.finished[rank] = news
        elif kind == "exited":
            self.exited.add(rank)
        elif kind == "position":
            channel, count = news["channel"], news["count"]
            self.positions[channel, rank] = max(
                (count, news["signature"]),
                self.positions.get((channel, rank), (0, None)),
                key=lambda at: at[0],
            )
            if news["asks"]:
                self.asked[channel] = max(count, self.asked.get(channel, 0))
                if self.counts[channel] >= count:
                    self.latest[channel].announce(asks=False)

    def _patrol(self) -> None:
        while True:
            time.sleep(_PATROL)
            for wait in list(self.waits):
                if wait.is_done():
                    self.waits.pop(wait, None)
                else:
                    wait.inspect()

    def fail(self, reason: str, culprit: int | None = None) -> NoReturn:
        """End the job, because of this rank or of `culprit`."""
        self._stop(reason, self.me.rank if culprit is None else culprit)

    def leave(self, reason: str, status: int) -> NoReturn:
        """End the job, because this process is exiting."""
        if not self._stopping.acquire(blocking=False):
            self._exit(1)
        self._report(reason, self.me.rank)
        self._exit(status)

    def _stop(self, reason: str, culprit: int | None = None) -> NoReturn:
        self._stopping.acquire()  # never released: the first reason is the one
        self._report(reason, culprit)
        if callable(signal.getsignal(signal.SIGTERM)):
            if not ranks.is_supervised():
                os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(GRACE)
        self._exit(1)

    def _report(self, reason: str, culprit: int | None) -> None:
        if culprit is not None:
            self.line.tell(kind="failed", rank=culprit, reason=reason)
        if not ranks.is_supervised():  # a launcher says it once for all
            with contextlib.suppress(OSError):
                os.write(2, f"jflow: rank {self.me.rank} stops, because {reason}\n".encode())

    def _exit(self, status: int) -> NoReturn:
        self._last_word.put(status)
        _flush()
        time.sleep(0.2 if self.me.rank == 0 else 0)  # JAX aborts the others, unheard, once rank 0 is gone
        os._exit(status)

    def _enforce_exit(self) -> None:
        """Flushing waits for any thread that is stuck in a write."""
        status = self._last_word.get()
        time.sleep(2)
        os._exit(status)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError, RuntimeError):
            stream.flush()


watchdog: Watchdog | None = None  # once this process has joined a job


class Wait:
    """This rank's next call with the ranks in `group`. It is watched inside a `with` block.

    Every one of them makes a `Wait` for the call, with the same `what`, or the job ends.
    """

    def __init__(
        self, what: str, group: Sequence[int], channel: str | None = None, *, timeout: float | None = None
    ) -> None:
        assert watchdog is not None
        self.dog, self.what, self.timeout = watchdog, what, timeout
        self.peers = [rank for rank in group if rank != watchdog.me.rank]
        self.channel = channel or str(sorted(group))
        self.signature = None if channel else what
        self.result: Any = None
        self.has_asked = self.is_launched = False
        self.started: float | None = None
        self.platform: str | None = None
        with watchdog.changed:
            self.count = watchdog.counts[self.channel] = watchdog.counts[self.channel] + 1
            watchdog.latest[self.channel] = self
            if self.signature:
                watchdog.digests[self.channel] = zlib.crc32(what.encode(), watchdog.digests[self.channel])
            if watchdog.asked.get(self.channel, 0) >= self.count:
                self.announce(asks=False)
        watchdog.waits[self] = None

    def __enter__(self) -> Self:
        self.started = time.monotonic()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.is_launched = True
        if self.result is None:
            self.dog.waits.pop(self, None)
        if error is not None:  # the ranks are out of step for good
            time.sleep(0.5)  # if a peer's death is the cause, that is the better message
            reason = f"{type(error).__name__}: {error}"
            self.dog.fail(f"{self.what} with {named(self.peers)} failed on rank {self.dog.me.rank}: {reason}")

    def meet(self) -> None:
        """Wait until all have come to this call. Gloo allows only 30 s for making new connections."""
        self.announce(asks=True)
        self.dog.until(lambda: not self._absent())
        self._compare()

    def lasts_until(self, array: Any) -> None:
        """Go on watching after the block, until this result is ready. Nothing may donate it."""
        self.result, self.platform = array, next(iter(array.devices())).platform

    def is_done(self) -> bool:
        result = self.result
        try:
            if self.is_launched and (result is None or result.is_ready()):
                return result is None or result.block_until_ready() is not None
        except jax.errors.JaxRuntimeError as error:
            self.__exit__(None, error, None)
        return False

    def announce(self, *, asks: bool) -> None:
        self.has_asked |= asks
        where = {"channel": self.channel, "count": self.count, "signature": self.signature}
        self.dog.tell("position", to=self.peers, asks=asks, **where)

    def _position(self, peer: int) -> tuple[int, str | None]:
        return self.dog.positions.get((self.channel, peer), (0, None))

    def _absent(self) -> list[int]:
        return [peer for peer in self.peers if self._position(peer)[0] < self.count]

    def _compare(self) -> None:
        for peer in self.peers:
            count, signature = self._position(peer)
            if count == self.count and signature != self.signature:
                calls = f"rank {self.dog.me.rank} calls {self.what} where rank {peer} calls {signature}"
                self.dog.fail(f"{calls}. {_IN_STEP}", peer)

    def inspect(self) -> None:
        if self.started is None:
            return
        dog, waited = self.dog, time.monotonic() - self.started
        for peer in self.peers:
            if peer in dog.finished and dog.finished[peer]["counts"].get(self.channel, 0) < self.count:
                dog.fail(f"rank {peer} exited while rank {dog.me.rank} waits for it in {self.what}", peer)
        self._compare()
        limit = self.timeout or timeout()
        if not self.has_asked and waited > min(_SLOW, limit / 2):
            self.announce(asks=True)
        elif waited > limit:
            absent = self._absent() or self.peers
            dog.fail(
                f"rank {dog.me.rank} timed out after {limit:g} s in {self.what}, "
                f"waiting for {named(absent)}. If it is only slow, raise JFLOW_TIMEOUT",
                absent[0],
            )
