"""Run a script once for each rank: `python -m jflow.distributed.launch --nproc_per_node 2 train.py`."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any, NoReturn

from jflow.engine import ranks
from jflow.parallel.supervisor import Child, RankFailedError, Supervisor, detach_from_terminal


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m jflow.distributed.launch", description=__doc__)

    def flag(name: str, help: str, *short: str, **details: Any) -> None:
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        parser.add_argument(*short, *spellings, help=help, **details)

    flag("nproc_per_node", "ranks on each machine", type=int, default=1)
    flag("nnodes", "machines in the job", type=int, default=1)
    flag("node_rank", "this machine's number, from 0", type=int, default=0)
    flag("master_addr", "the address of machine 0", default=ranks.LOOPBACK)
    flag("master_port", "a free port on machine 0", type=int, default=ranks.DEFAULT_PORT)
    flag("module", "run the script as `python -m` does", "-m", action="store_true")
    flag("no_python", "the script is a program of its own", action="store_true")
    flag("redirect_stdout_and_stderr", "write to LOGDIR/local_rank_N/stdout and stderr", action="store_true")
    flag("logdir", "the folder for redirected output", default="log")
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args(arguments)
    if min(options.nproc_per_node, options.nnodes) < 1:
        parser.error("--nproc_per_node and --nnodes must be at least 1")
    if not 0 <= options.node_rank < options.nnodes:
        parser.error(f"--node_rank must be from 0 to {options.nnodes - 1}")
    if options.module and options.no_python:
        parser.error("--module needs Python, so it cannot go with --no_python")
    return options


def _start(options: argparse.Namespace, variables: dict[str, str]) -> Child:
    python = [] if options.no_python else [sys.executable, "-u", *["-m"] * options.module]
    with contextlib.ExitStack() as files:
        streams: dict[str, Any] = {}
        if options.redirect_stdout_and_stderr:
            folder = Path(options.logdir, f"local_rank_{variables['LOCAL_RANK']}")
            folder.mkdir(parents=True, exist_ok=True)
            streams = {name: files.enter_context(open(folder / name, "wb")) for name in ("stdout", "stderr")}
        command = [*python, options.script, *options.arguments]
        child = subprocess.Popen(
            command, env=os.environ | variables, preexec_fn=detach_from_terminal, **streams
        )
    return Child(child.pid, child.poll)


def _run(options: argparse.Namespace) -> None:
    shape = options.nproc_per_node, options.nnodes, options.node_rank
    with Supervisor(*shape, options.master_addr, options.master_port) as job:

        def stop(number: int, _: object) -> NoReturn:
            job.stop_signal = signal.Signals(number)
            raise RankFailedError(f"the launcher received {job.stop_signal.name}", status=128 + number)

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, stop)
        for rank in job.ranks:
            job.adopt(rank, _start(options, job.variables(rank)))
        job.wait()


def main(arguments: list[str] | None = None) -> int:
    try:
        _run(_parse(arguments))
    except (RuntimeError, OSError) as error:
        print(f"jflow: the job failed, because {error}", file=sys.stderr)
        return error.status if isinstance(error, RankFailedError) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
