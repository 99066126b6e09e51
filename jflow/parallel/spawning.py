"""Running a function as the ranks of a job, from Python."""

from __future__ import annotations

import contextlib
import inspect
import multiprocessing
import os
import pickle
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from jflow.engine import devices, membership, ranks
from jflow.engine.lifeline import free_port
from jflow.parallel.supervisor import Child, Supervisor, detach_from_terminal


def spawn(fn: Callable[..., Any], nprocs: int = 1, args: Sequence[Any] = ()) -> list[Any]:
    """Call `fn(rank, *args)` in each of `nprocs` new processes, and return their results in rank order.

    An `fn` with no parameter for the rank gets `args` alone. Everything is pickled, so `fn` must be defined
    at the top of a module. If a rank fails, the others are ended and `RankFailedError` is raised.
    """
    if not isinstance(nprocs, int) or nprocs < 1:
        raise ValueError(f"nprocs must be a positive integer, not {nprocs!r}")
    work, context = pickle.dumps((fn, tuple(args))), multiprocessing.get_context("spawn")
    port = free_port(ranks.LOOPBACK)
    with tempfile.TemporaryDirectory() as folder, Supervisor(nprocs, 1, 0, ranks.LOOPBACK, port) as job:
        Path(folder, "work").write_bytes(work)
        for rank in job.ranks:
            process = context.Process(target=_run, args=(rank, folder), name=f"rank {rank}")
            with _environment(job.variables(rank)):
                process.start()
            assert process.pid is not None
            job.adopt(rank, Child(process.pid, partial(getattr, process, "exitcode")))
        job.wait()
        results = [Path(folder, str(rank)) for rank in job.ranks]
        return [pickle.loads(path.read_bytes()) if path.exists() else None for path in results]


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """A child imports the main module before it runs anything of ours, and must know its rank by then."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _takes(fn: Callable[..., Any], *args: Any) -> bool:
    try:
        inspect.signature(fn).bind(*args)
    except TypeError:
        return False
    return True


def _run(rank: int, folder: str) -> None:
    detach_from_terminal()
    devices.expect_job()
    try:
        fn, args = pickle.loads(Path(folder, "work").read_bytes())
        Path(folder, str(rank)).write_bytes(pickle.dumps(fn(*[rank] * _takes(fn, rank, *args), *args)))
    except Exception as error:
        membership.note_failure(error)
        raise
