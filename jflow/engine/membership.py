"""Joining a job of several processes, and leaving it."""

from __future__ import annotations

import atexit
import contextlib
import gc
import glob
import io
import os
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import jax

from jflow.engine import ranks, watchdog
from jflow.engine.lifeline import Hub, Line, interface_for
from jflow.engine.watchdog import Watchdog, named

_LAST_CALL = 10.0  # seconds that an exiting rank waits for ranks that it has not heard of yet
_HEARTBEAT = 60  # seconds; the lifeline notices a death sooner, and says whose

_connecting = threading.Lock()
_exit_code: object = None
_failure: str | None = None
is_expected = False  # this process is on its way into a job


def is_member() -> bool:
    return ranks.identity().size > 1 and ranks.owns_rank()


def _connect(patience: float) -> Watchdog:
    if not _connecting.acquire(timeout=patience):
        raise TimeoutError("another thread is still looking for rank 0")
    try:
        if watchdog.watchdog is None:
            me = ranks.settle()
            if me.rank == 0 and not ranks.is_supervised():
                Hub(me.host, me.port, me.size)
            watchdog.watchdog = Watchdog(me, Line.to(me.host, me.port, patience))
        return watchdog.watchdog
    finally:
        _connecting.release()


def expect() -> None:
    global is_expected
    is_expected, sys.exit = True, _noting_exit


def join(cpu_devices: int) -> None:
    """Start JAX's distributed runtime, together with all other ranks."""
    expect()
    dog = _connect(watchdog.timeout())
    me = dog.me
    listener = _free_address(interface_for(me.host)) if me.rank == 0 else None
    dog.tell("start", coordinator=listener and f"{me.host}:{listener.rpartition(':')[2]}")
    _wait_for_everyone(dog)
    jax.config.update("jax_num_cpu_devices", max(cpu_devices, jax.config.values["jax_num_cpu_devices"]))
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    if me.nodes == 1:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    try:
        jax.distributed.initialize(
            dog.coordinator,
            me.size,
            me.rank,
            local_device_ids=[me.local_rank % _card_count()],
            cluster_detection_method="deactivate",
            coordinator_bind_address=listener,
            heartbeat_timeout_seconds=_HEARTBEAT,
        )
    except RuntimeError as error:
        cure = "Call jflow.distributed.init_process_group() before any JAX code of your own"
        dog.fail(f"rank {me.rank} cannot join the job: {error} {cure}")


def _wait_for_everyone(dog: Watchdog) -> None:
    limit, everyone = watchdog.timeout(), set(range(dog.me.size))
    dog.until(lambda: dog.exited or dog.starting == everyone, limit)
    if dog.exited:
        dog.fail(f"{named(dog.exited)} exited before it joined the job", min(dog.exited))
    if absent := everyone - dog.starting:
        reason = f"rank {dog.me.rank} timed out after {limit:g} s at start-up, waiting for {named(absent)}"
        dog.fail(f"{reason}. If it is only slow, raise JFLOW_TIMEOUT", min(absent))


def _free_address(interface: str) -> str:
    with socket.create_server((interface, 0)) as probe:
        return f"{interface}:{probe.getsockname()[1]}"


def _card_count() -> int:
    """JAX must be told its card before it can count them. A scheduler may show each rank only its own."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return len(visible.split(",") if visible else glob.glob("/dev/nvidia[0-9]*")) or sys.maxsize


class _Exit(SystemExit):
    """Python tells exit handlers no status. It reads `code` from no frame, just before it runs them."""

    @property
    def code(self) -> Any:  # type: ignore[override]
        global _exit_code
        code = super().code
        if sys._getframe().f_back is None and threading.current_thread() is threading.main_thread():
            _exit_code = code
        return code


def _noting_exit(status: Any = None, /) -> NoReturn:
    raise (_Exit if threading.current_thread() is threading.main_thread() else SystemExit)(status)


def note_failure(error: BaseException) -> None:
    """This process is about to end because of `error`."""
    global _failure
    _failure = f"raised {type(error).__name__}: {error}"


def leave_at_exit(start: Callable[[], object]) -> None:
    """`start` starts the backend, which the other ranks cannot do without this one."""
    atexit.register(_leave, start)
    if is_member() and ranks.identity().is_launched:
        sys.exit = _noting_exit
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):  # whole lines, so that the ranks' output does not mix
                stream.reconfigure(line_buffering=True, write_through=False)


def _leave(start: Callable[[], object]) -> None:
    """A rank that failed ends the job. Any other stays until all have finished, as JAX needs it to."""
    if not (is_member() and (is_expected or ranks.identity().is_launched)):
        return
    if (error := getattr(sys, "last_value", None)) and _is_uncaught(error):
        note_failure(error)
    me, failure = ranks.identity(), _failure or (f"exited with status {_exit_code}" if _exit_code else None)
    try:
        dog = _connect(_LAST_CALL)
    except (TimeoutError, RuntimeError):
        return
    _flush_files()
    if failure or dog.is_stopping():
        if me.rank == 0 and not ranks.is_supervised():  # its hub goes with it
            dog.until(lambda: len(dog.present) == me.size, _LAST_CALL)
        dog.leave(
            f"rank {me.rank} {failure}", _exit_code if isinstance(_exit_code, int) and _exit_code else 1
        )
    dog.tell("finished", counts=dog.counts, digests=dog.digests)
    if me.is_launched or dog.until(lambda: len(dog.present) > 1, _LAST_CALL):
        dog.until(lambda: dog.starting or dog.is_over())
        if dog.starting:
            start()
        dog.until(dog.is_over)
        dog.conclude()


def _is_uncaught(error: BaseException) -> bool:
    """pytest and consoles also leave exceptions in `sys.last_value`, which they caught in some frame."""
    trace = error.__traceback__
    return trace is not None and trace.tb_frame.f_back is None and not hasattr(sys, "ps1")


def _flush_files() -> None:
    """A failing job ends without Python's own clean-up."""
    for each in gc.get_objects():
        if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                each.flush()
