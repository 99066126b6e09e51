"""Starting a machine's ranks, and ending all of them when one fails."""

from __future__ import annotations

import contextlib
import ctypes
import os
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

from jflow.engine import ranks, watchdog
from jflow.engine.lifeline import Hub, Line, News, in_background, persistently

_PR_SET_PDEATHSIG = 1
_POLL = 0.02  # seconds
# It reads process groups, and kills them when its input ends, as that does however the supervisor dies.
_REAPER = 'while read id; do set -- "$@" "-$id"; done; for group; do kill -s KILL -- "$group"; done'


class Child(NamedTuple):
    pid: int  # and that of its process group
    status: Callable[[], int | None]


class RankFailedError(RuntimeError):
    """A job ended because of `rank`."""

    def __init__(self, message: str, rank: int | None = None, status: int = 1) -> None:
        super().__init__(message)
        self.rank, self.status = rank, status


def detach_from_terminal() -> None:
    """In a new rank: lead a process group, to be ended as a whole, and on Linux die with the parent."""
    os.setsid()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class Supervisor:
    """The first machine's also serves the lifeline. When its block ends, no rank is left."""

    def __init__(self, per_node: int, nodes: int, node: int, host: str, port: int) -> None:
        self.per_node, self.nodes, self.node, self.master = per_node, nodes, node, (host, port)
        if nodes == 1:
            host, port = ranks.LOOPBACK, 0
        self.token = secrets.token_hex(16) if nodes == 1 else ranks.token()  # launchers share only the user's
        self.hub = Hub(host, port, nodes * per_node, self.token) if node == 0 else None
        self.lifeline = host, self.hub.port if self.hub else port
        self.line = persistently(lambda: Line.to(*self.lifeline), watchdog.timeout())
        self.ranks = range(node * per_node, (node + 1) * per_node)
        self.line.tell(
            kind="hello", rank=None, size=nodes * per_node, ranks=list(self.ranks), token=self.token
        )
        self.children: dict[int, Child] = {}
        self.exited: set[int] = set()
        self.failure: News | None = None
        self.stop_signal = signal.SIGTERM
        self._reaper = subprocess.Popen(
            _REAPER,
            shell=True,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def adopt(self, rank: int, child: Child) -> None:
        self.children[rank] = child
        assert self._reaper.stdin is not None
        self._reaper.stdin.write(b"%d\n" % child.pid)

    def variables(self, rank: int) -> dict[str, str]:
        numbers = {
            "MASTER_ADDR": self.master[0],
            "MASTER_PORT": self.master[1],
            "WORLD_SIZE": self.nodes * self.per_node,
            "RANK": rank,
            "LOCAL_RANK": rank - self.ranks[0],
            "LOCAL_WORLD_SIZE": self.per_node,
            "GROUP_RANK": self.node,
            "GROUP_WORLD_SIZE": self.nodes,
            ranks.LIFELINE: "{}:{}".format(*self.lifeline),
            ranks.TOKEN: self.token,
        }
        if self.per_node > 1:
            numbers["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", 1)
        return {name: str(value) for name, value in numbers.items()}

    def _listen(self) -> None:
        for news in self.line:
            if news["kind"] == "failed":
                self.failure = self.failure or news
            elif news["kind"] == "exited":
                self.exited.add(news["rank"])
            elif news["kind"] == "gone" and news["rank"] is None:
                self._lose(news["ranks"])
        self._lose(range(self.per_node))

    def _lose(self, theirs: range | list[int]) -> None:
        if lost := set(theirs) - self.exited:
            reason = f"the launcher of {watchdog.named(lost)} died, or its machine cannot be reached"
            self._fail(min(lost), reason)

    def _fail(self, rank: int | None, reason: str) -> None:
        self.failure = self.failure or {"kind": "failed", "rank": rank, "reason": reason}
        self.line.tell(**self.failure)

    def wait(self) -> None:
        """Until the whole job has finished. Raises `RankFailedError` if it does not end well."""
        in_background(self._listen)
        running = dict(self.children)
        while self.failure is None and len(self.exited) < self.nodes * self.per_node:
            time.sleep(_POLL)
            for rank, status in _ended(running).items():
                del running[rank]
                if status:
                    time.sleep(5 * _POLL)  # it may have said why
                    self._fail(rank, f"rank {rank} {_fate(status)}")
                else:
                    self.line.tell(kind="exited", rank=rank)
        if self.failure is not None:
            raise self._error(self.failure["rank"], self.failure["reason"])

    def _error(self, rank: int | None, reason: str) -> RankFailedError:
        culprit = {rank: self.children[rank]} if rank in self.children else {}
        _await(culprit, 1)
        status = next(iter(_ended(culprit).values()), None)
        if status is not None and reason == f"rank {rank} died":
            reason = f"rank {rank} {_fate(status)}"
        return RankFailedError(reason, rank, 128 - status if status and status < 0 else status or 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            self._signal(self.stop_signal)
            _await(self.children, watchdog.GRACE)
        finally:
            if error is not None:
                self._fail(None, f"the launcher of {watchdog.named(self.ranks)} was stopped")
            self._signal(signal.SIGKILL)
            with self._reaper:
                self._reaper.kill()
            _await(self.children, watchdog.GRACE)
            self.line.close()
            if self.hub:
                self.hub.close()

    def _signal(self, number: int) -> None:
        for child in self.children.values():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, number)
                continue
            if child.status() is None:  # it leads no group yet
                os.kill(child.pid, number)


def _ended(children: Mapping[int, Child]) -> dict[int, int]:
    return {rank: status for rank, child in children.items() if (status := child.status()) is not None}


def _await(children: Mapping[int, Child], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while len(_ended(children)) < len(children) and time.monotonic() < deadline:
        time.sleep(_POLL)


def _fate(status: int) -> str:
    if status < 0:
        return f"was killed by {signal.Signals(-status).name}"
    return f"exited with status {status}" if status else "exited while the others were running"
