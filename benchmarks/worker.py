"""A `Runner` in a process of its own."""

from __future__ import annotations

import faulthandler
import multiprocessing
import time
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from typing import Any

from benchmarks.rows import Row
from benchmarks.runner import Runner

EXIT_SECONDS = 20

_runner: Runner


class Worker:
    """Starts setting up at once. A failure, a crash or a call that outlasts `timeout` raises in `call`."""

    def __init__(
        self, mode: str, row: Row, device: str, variables: Mapping[str, str], timeout: float
    ) -> None:
        self.timeout = timeout
        self.process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.started = self.process.submit(_serve, timeout, _start, mode, row, device, variables)

    def call(self, method: str, *args: Any) -> Any:
        """Call a method of the runner, and return once its process is idle again."""
        self.started.result()
        return self.process.submit(_serve, self.timeout, _call, method, *args).result()

    def close(self) -> None:
        # A process that hangs on its way out would hold up every later row.
        with suppress(RuntimeError):  # It has already ended.
            self.process.submit(faulthandler.dump_traceback_later, EXIT_SECONDS, exit=True)
        self.process.shutdown()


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
