import contextlib
import inspect
import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
_PRELUDE = """\
import os, sys, time
import numpy as np
import pytest
import jflow as flow
flow.backends.cudnn.allow_tf32 = False
"""


class Jobs:
    """Runs code as the ranks of a job, under the launcher."""

    def __init__(self, folder):
        self.folder = folder

    def script(self, work, *args):
        """A path for `work`: a path, source text, or a function that uses only its own imports and these."""
        if isinstance(work, Path):
            return work
        if callable(work):
            work = f"{textwrap.dedent(inspect.getsource(work))}\n{work.__name__}(*{args!r})\n"
        path = self.folder / f"job{len(list(self.folder.glob('job*.py')))}.py"
        path.write_text(_PRELUDE + textwrap.dedent(work))
        return path

    def environment(self, **variables):
        """Ranks cannot share a real card, so theirs are virtual."""
        ours = {"PYTHONPATH": str(ROOT), "JFLOW_TIMEOUT": "100", "JAX_PLATFORMS": "cpu"}
        return os.environ | ours | {"JFLOW_VIRTUAL_DEVICES": "1"} | variables

    def start(self, *command, env=None):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(
            list(map(str, command)), env=self.environment(**env or {}), cwd=self.folder, **pipes
        )

    def finish(self, process, timeout=240):
        try:
            out, err = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.terminate()
            pytest.fail(f"the job hung: {process.communicate()}")
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    def launcher(self, size, *flags):
        return sys.executable, "-m", "jflow.distributed.launch", "--nproc_per_node", size, *flags

    def __call__(self, work, size, *args, env=None, check=True, timeout=240):
        """A function is called with `args`, and a script gets them on its command line."""
        line = () if callable(work) else args
        done = self.finish(
            self.start(*self.launcher(size), self.script(work, *args), *line, env=env), timeout
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done


@pytest.fixture
def run_ranks(tmp_path):
    return Jobs(tmp_path)


@pytest.fixture
def free_port():
    """It and the next, which a job under torchrun takes too."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe, contextlib.suppress(OSError, OverflowError):
            socket.create_server(("127.0.0.1", probe.getsockname()[1] + 1)).close()
            return probe.getsockname()[1]
