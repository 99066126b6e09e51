"""A `Runner` in a process of its own, or one for each rank of a job."""

from __future__ import annotations

import faulthandler
import multiprocessing
import os
import socket
import tempfile
import time
from collections.abc import Mapping
from concurrent.futures import FIRST_EXCEPTION, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

from benchmarks.rows import Row
from benchmarks.runner import MEETING_FILE, Runner

EXIT_SECONDS = 20

_runner: Runner


class Worker:
    """Starts setting up at once. A failure, a crash or a call that outlasts `timeout` raises in `call`."""

    def __init__(
        self, mode: str, row: Row, device: str, variables: Mapping[str, str], timeout: float
    ) -> None:
        self.timeout, self.folder = timeout, tempfile.TemporaryDirectory()
        places = _places(row.ranks, self.folder.name)
        self.processes = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in places]
        self.started = [
            process.submit(_serve, timeout, _start, mode, row, device, {**variables, **place})
            for process, place in zip(self.processes, places)
        ]

    def call(self, method: str, *args: Any) -> Any:
        """Call a method of each rank's runner, and return the first's result once all are idle again."""
        _results(self.started)
        return _results([each.submit(_serve, self.timeout, _call, method, *args) for each in self.processes])[
            0
        ]

    def close(self) -> None:
        with ThreadPoolExecutor(len(self.processes)) as threads:  # a rank leaves only with the others
            list(threads.map(_end, self.processes))
        self.folder.cleanup()


def _places(ranks: int, folder: str) -> list[dict[str, str]]:
    """The variables of each process. Both libraries stay on loopback: PyTorch's ranks meet in a file."""
    if ranks == 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    job = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    job |= {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "NCCL_SOCKET_IFNAME": "lo"}
    job[MEETING_FILE] = os.path.join(folder, "meeting")
    return [job | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


def _results(calls: list[Future[Any]]) -> list[Any]:
    """The first failure is raised at once: the other ranks may be waiting for the one that failed."""
    for call in wait(calls, return_when=FIRST_EXCEPTION).done:
        call.result()
    return [call.result() for call in calls]


def _end(process: ProcessPoolExecutor) -> None:
    # A process that hangs on its way out would hold up every later row.
    with suppress(RuntimeError):  # It has already ended.
        process.submit(faulthandler.dump_traceback_later, EXIT_SECONDS, exit=True)
    process.shutdown()


def _start(*args: Any) -> None:
    global _runner
    _runner = Runner(*args)


def _call(method: str, *args: Any) -> Any:
    return getattr(_runner, method)(*args)


def _serve(timeout: float, function: Any, *args: Any) -> Any:
    faulthandler.dump_traceback_later(timeout, exit=True)
    try:
        result = function(*args)
        _wait_until_idle()
        return result
    finally:
        faulthandler.cancel_dump_traceback_later()


def _wait_until_idle(interval: float = 0.01) -> None:
    """OpenMP's and XLA's threads spin after their work, and would take cores from the other library."""
    for _ in range(100):
        busy = time.process_time()
        time.sleep(interval)
        if time.process_time() - busy < interval / 10:
            return
