"""Joining a job of several processes, and leaving it."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import gc
import glob
import io
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import jax

from jflow.engine import ranks, watchdog
from jflow.engine.lifeline import Hub, Line, free_port, in_background, persistently
from jflow.engine.watchdog import Watchdog, named

_LAST_CALL = 10.0  # seconds that an exiting rank waits for ranks that it has not heard of yet
_HEARTBEAT = 60  # seconds; the lifeline notices a death sooner, and says whose
_MONTH = 30 * 24 * 3600

_connecting = threading.RLock()
_exit_code: object = None
_failure: str | None = None
is_expected = False  # this process is on its way into a job


def is_member() -> bool:
    return ranks.identity().size > 1 and ranks.owns_rank()


def _connect(patience: float) -> Watchdog:
    def attempt() -> Watchdog:
        with _connecting:
            if watchdog.watchdog is None:
                if me.rank == 0 and not ranks.is_supervised():
                    Hub(me.host, me.port, me.size, ranks.token())
                watchdog.watchdog = Watchdog(me, Line.to(me.host, me.port))
            return watchdog.watchdog

    me = ranks.settle()
    return persistently(attempt, patience)


def expect() -> None:
    global is_expected
    is_expected = True
    _watch_exits()


def join_in_background(start: Callable[[], object]) -> None:
    def join() -> None:
        with contextlib.suppress(TimeoutError, RuntimeError):  # the first computation raises it again
            start()

    expect()
    if ranks.identity().rank == 0:  # its hub must be there even if it exits at once
        with contextlib.suppress(TimeoutError, RuntimeError):
            _connect(0)
    in_background(join)


@contextlib.contextmanager
def joining(cpu_devices: int) -> Iterator[None]:
    """Start JAX's distributed runtime, together with all other ranks. The block starts its backends."""
    expect()
    dog = _connect(watchdog.timeout())
    dog.tell("start")
    _wait_for_everyone(dog)
    address = _own_address(dog)
    if address == ranks.LOOPBACK:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    jax.config.update("jax_num_cpu_devices", max(cpu_devices, jax.config.values["jax_num_cpu_devices"]))
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    try:
        _initialize(dog, address)
        with _gloo_on(address), _without_gloo_timeout():
            yield
    except Exception as error:
        dog.fail(f"rank {dog.me.rank} cannot join the job: {type(error).__name__}: {error}")


def _own_address(dog: Watchdog) -> str:
    """Where the other ranks can reach this one."""
    hellos = dog.present.values()
    if len({hello["address"] for hello in hellos}) == 1:
        return ranks.LOOPBACK
    # On rank 0's machine its own name may stand for loopback.
    known = [dog.present[dog.me.rank]["address"], *(hello["hub"] for hello in hellos)]
    return next((address for address in known if not ranks.is_loopback(address)), ranks.LOOPBACK)


def _initialize(dog: Watchdog, address: str) -> None:
    me = dog.me
    if me.rank == 0:
        dog.tell("coordinator", address=f"{address}:{free_port(address)}")
    dog.until(lambda: dog.coordinator)
    try:
        jax.distributed.initialize(
            dog.coordinator,
            me.size,
            me.rank,
            local_device_ids=[me.local_rank % _card_count()],
            cluster_detection_method="deactivate",
            coordinator_bind_address=dog.coordinator,
            heartbeat_timeout_seconds=_HEARTBEAT,
        )
    except RuntimeError as error:
        cure = "Call jflow.distributed.init_process_group() before any JAX code of your own"
        raise RuntimeError(f"{error} {cure}") from None


@contextlib.contextmanager
def _gloo_on(address: str) -> Iterator[None]:
    """jflow's one use of JAX's private API. Left alone, Gloo listens wherever the host's name resolves to."""
    from jaxlib import _jax

    make = _jax.make_gloo_tcp_collectives
    interface = address != ranks.LOOPBACK and os.environ.get("GLOO_SOCKET_IFNAME")
    chosen, calls = {"interface": interface} if interface else {"hostname": address}, []

    def make_there(*args: Any, **kwargs: Any) -> Any:
        calls.append(chosen)
        return make(*args, **kwargs | chosen)

    _jax.make_gloo_tcp_collectives = make_there
    try:
        yield
    finally:
        _jax.make_gloo_tcp_collectives = make
    if not calls:
        raise RuntimeError(
            f"JAX did not start Gloo on {address}. A job needs the CPU among JAX_PLATFORMS, Gloo as its "
            "CPU collectives, and a version of JAX that jflow supports"
        )


@contextlib.contextmanager
def _without_gloo_timeout() -> Iterator[None]:
    """It would cut the watchdog's short at 30 minutes. XLA reads its flags once, as it starts."""
    before = os.environ.get("XLA_FLAGS")
    os.environ["XLA_FLAGS"] = f"--xla_cpu_collective_timeout_seconds={_MONTH} {before or ''}"
    try:
        yield
    finally:
        del os.environ["XLA_FLAGS"]
        os.environ.update({"XLA_FLAGS": before} if before is not None else {})


def _wait_for_everyone(dog: Watchdog) -> None:
    limit, everyone = watchdog.timeout(), set(range(dog.me.size))
    dog.until(lambda: dog.exited or dog.starting == everyone, limit)
    if dog.exited:
        dog.fail(f"{named(dog.exited)} exited before it joined the job", min(dog.exited))
    if absent := everyone - dog.starting:
        reason = f"rank {dog.me.rank} timed out after {limit:g} s at start-up, waiting for {named(absent)}"
        dog.fail(f"{reason}. If it is only slow, raise JFLOW_TIMEOUT", min(absent))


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


def _noting_exit(code: Any = None) -> NoReturn:
    raise (_Exit if threading.current_thread() is threading.main_thread() else SystemExit)(code)


def _watch_exits() -> None:
    sys.exit = _noting_exit
    vars(builtins).update(exit=_noting_exit, quit=_noting_exit)


def note_failure(error: BaseException) -> None:
    """This process is about to end because of `error`."""
    global _failure
    _failure = f"raised {type(error).__name__}: {error}"


def leave_at_exit(start: Callable[[], object]) -> None:
    """`start` starts the backend, which the other ranks cannot do without this one."""
    atexit.register(_leave, start)
    if is_member() and ranks.identity().is_launched:
        _watch_exits()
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
    _flush_files()
    with _connecting:
        if (dog := watchdog.watchdog) is None:
            _send_stand_in(failure)
            _connecting.acquire()  # for good, against a thread that is still looking
            return
    if failure or dog.is_stopping():
        if me.rank == 0 and not ranks.is_supervised():  # its hub goes with it
            dog.until(lambda: len(dog.present) == me.size, _LAST_CALL)
        status = _exit_code if isinstance(_exit_code, int) and _exit_code else 1
        dog.leave(f"rank {me.rank} {failure}", status)
    dog.tell("finished", counts=dog.counts, digests=dog.digests)
    if me.is_launched or dog.until(lambda: len(dog.present) > 1, _LAST_CALL):
        dog.until(lambda: dog.starting or dog.is_over())
        if dog.starting:
            start()
        dog.until(dog.is_over)
        dog.conclude()


def _send_stand_in(failure: str | None) -> None:
    """This rank never joined, and cannot now: Python 3.12 starts no thread at exit. Another process does."""
    code = f"from {__name__} import stand_in; stand_in({failure!r})"
    variables = ranks.for_successor() | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code], env=variables, stdin=subprocess.DEVNULL)


def stand_in(failure: str | None) -> None:
    global _failure
    _failure = failure
    expect()
    try:
        _connect(_LAST_CALL)
    except (TimeoutError, RuntimeError):  # there is no job after all
        os._exit(0)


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
