"""A connection from each rank to one hub, for news of who has arrived, finished or failed.

It carries no tensor data. JAX's runtime has no public way to tell these things, and merely hangs or aborts.
"""

from __future__ import annotations

import contextlib
import hmac
import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from jflow.engine.ranks import is_loopback

News = dict[str, Any]
T = TypeVar("T")
_EVERYWHERE = "0.0.0.0"
_LONGEST = 2**20  # bytes in a line
_GREETING = 10.0  # seconds in which a caller must say who it is
_SILENCE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 5, "TCP_USER_TIMEOUT": 15_000}


def in_background(function: Callable[..., object], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, name=f"jflow {function.__name__}", daemon=True)
    thread.start()
    return thread


def persistently(connect: Callable[[], T], patience: float) -> T:
    """The hub may start later than those who look for it."""
    deadline = time.monotonic() + patience
    while True:
        try:
            return connect()
        except ConnectionError as error:
            if time.monotonic() > deadline:
                raise TimeoutError(f"gave up after {patience:g} s: {error}") from None
            time.sleep(0.05)


def free_port(address: str) -> int:
    with socket.create_server((address, 0)) as probe:
        return probe.getsockname()[1]


def _interface_for(host: str) -> str:
    """The address to listen on, to be reached as `host`.

    A machine's own name often stands for loopback there, and for an address that it cannot know elsewhere.
    """
    address = socket.gethostbyname(host)
    return _EVERYWHERE if is_loopback(address) and not is_loopback(host) else address


class Line:
    """One end of a connection. It notices within 15 s if the other end's machine goes away."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection, self._writing = connection, threading.Lock()
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name in _SILENCE.keys() & vars(socket).keys():
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _SILENCE[name])
        _close_in_forks(connection)

    @staticmethod
    def to(host: str, port: int) -> Line:
        try:
            return Line(socket.create_connection((socket.gethostbyname(host), port), timeout=5))
        except OSError as error:
            raise ConnectionError(f"rank 0's machine does not answer at {host}:{port}: {error}") from None

    def tell(self, **news: Any) -> None:
        with self._writing, contextlib.suppress(OSError):  # its reader notices a broken line
            self.connection.sendall(json.dumps(news).encode() + b"\n")

    def __iter__(self) -> Iterator[News]:
        """What arrives, until the line closes or brings something that is not news."""
        with contextlib.suppress(OSError, ValueError), self.connection.makefile("rb") as lines:
            while isinstance(news := json.loads(lines.readline(_LONGEST)), dict) and "kind" in news:
                yield news

    def close(self) -> None:
        _hang_up(self.connection)


class Hub:
    """Passes news to the ranks that it is addressed `to`, or else to all, even those who connect later."""

    def __init__(self, host: str, port: int, size: int, token: str) -> None:
        try:
            self._server = socket.create_server((_interface_for(host), port), backlog=1024)
        except OSError as error:
            raise RuntimeError(
                f"cannot listen on {host}:{port}: {error.strerror}. Choose another MASTER_ADDR or MASTER_PORT"
            ) from None
        (self._address, self.port), self.size, self._token = self._server.getsockname(), size, token
        self._lines: dict[Line, int | None] = {}  # a launcher has no rank
        self._history: list[News] = []
        self._lock = threading.Lock()
        _close_in_forks(self._server)
        for _ in range(2 * size + 4):  # for ranks, launchers and strays. At exit no thread can be started
            in_background(self._accept)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._serve(Line(self._server.accept()[0]))

    def _serve(self, line: Line) -> None:
        incoming = iter(line)
        line.connection.settimeout(_GREETING)
        hello = next(incoming, {})
        line.connection.settimeout(None)
        if hello.get("kind") == "hello" and self._admit(line, hello):
            self._pass_on(hello)
            for news in incoming:
                self._pass_on(news)
            with self._lock:
                del self._lines[line]
            self._pass_on(hello | {"kind": "gone"})
        line.close()

    def _admit(self, line: Line, hello: News) -> bool:
        """A process of another job is turned away, and this one goes on."""
        rank, size = hello.get("rank"), hello.get("size")
        if not hmac.compare_digest(ascii(hello.pop("token", "")), ascii(self._token)):
            line.tell(kind="failed", rank=rank, reason=f"the job at port {self.port} has another JFLOW_TOKEN")
            return False
        with self._lock:
            if size != self.size or (rank is not None and rank in self._lines.values()):
                reason = f"port {self.port} belongs to a job of {self.size} ranks that has no room for it"
                line.tell(kind="failed", rank=rank, reason=f"{reason}. Check the job's size, ranks and port")
                return False
            self._lines[line] = rank
            for news in self._history:
                line.tell(**news)
            if self._address == _EVERYWHERE and {*self._lines.values()}.issuperset(range(self.size)):
                _hang_up(self._server)  # each launcher came before its ranks
        return True

    def _pass_on(self, news: News) -> None:
        with self._lock:
            if "to" not in news:
                self._history.append(news)
            for line, rank in self._lines.items():
                if "to" not in news or rank in news["to"]:
                    line.tell(**news)

    def close(self) -> None:
        _hang_up(self._server)
        with self._lock:
            for line in self._lines:
                line.close()


def _hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()


def _close_in_forks(connection: socket.socket) -> None:
    """A forked child that kept it open would hide its parent's death."""

    def close() -> None:
        if (descriptor := connection.detach()) >= 0:
            os.close(descriptor)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=close)
