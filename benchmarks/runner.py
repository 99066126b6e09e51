"""What happens inside a worker process: one row in one mode."""

from __future__ import annotations

import atexit
import importlib
import os
import platform
import re
import resource
import statistics
import sys
import time
from collections.abc import Mapping
from itertools import repeat
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import psutil

from benchmarks.modes import MODES
from benchmarks.rows import Row
from benchmarks.workloads import synchronize

LIBRARIES = ("jflow", "torch")

# Twice through a training row's two batches, so that the later losses depend on the gradients.
CHECKED_STEPS = 4
# A compiled row has four batches, and every mode replays from its fifth step at the latest.
CHECKED_COMPILED_STEPS = 8
SAMPLED_ELEMENTS = 256
MEETING_FILE = "BENCHMARK_MEETING_FILE"  # the name of a variable


class Runner:
    """Sets a row up, then runs its iterations on request."""

    def __init__(self, mode: str, row: Row, device: str, variables: Mapping[str, str]) -> None:
        os.environ.update(variables)
        self.library = "jflow" if mode == "jflow" else "jax" if row.virtual_devices else "torch"
        self.row, self.device = row, device
        if row.virtual_devices:
            name = "JFLOW_VIRTUAL_DEVICES" if mode == "jflow" else "JAX_NUM_CPU_DEVICES"
            os.environ.update({name: str(row.virtual_devices), "JAX_PLATFORMS": "cpu"})
        self.rank = int(os.environ["RANK"]) if row.ranks > 1 else 0
        if row.ranks > 1:
            _take_share_of_cores(self.rank, row.ranks)
        self.lib = importlib.import_module(self.library)
        if self.library != "jax":
            self.lib.backends.cuda.matmul.allow_tf32 = False
            self.lib.backends.cudnn.allow_tf32 = True
        if self.library == "torch":
            self.lib.backends.cudnn.benchmark = True
        if row.ranks > 1:
            self._join_job()
        self.imported_bytes = resident_bytes() if device == "cpu" else 0
        if row.compiled:
            self.mode, self.checked_steps = MODES[mode](self.lib), CHECKED_COMPILED_STEPS
            self.iterations = row.workload(self.lib, device, row.shape, self.mode)
        else:
            self.checked_steps = CHECKED_STEPS
            self.iterations = row.workload(self.lib, device, row.shape)
        next(self.iterations)
        synchronize(self.lib, device)

    def _join_job(self) -> None:
        backend = "nccl" if self.device == "cuda" else "gloo"
        if self.device == "cuda":
            self.lib.cuda.set_device(self.rank)
        if self.library == "jflow":
            self.lib.distributed.init_process_group(backend)
        else:
            meeting = f"file://{os.environ[MEETING_FILE]}"
            self.lib.distributed.init_process_group(
                backend, meeting, rank=self.rank, world_size=self.row.ranks
            )
            atexit.register(self.lib.distributed.destroy_process_group)

    def go_alone(self) -> None:
        """From now on rank 0 runs the row's one-process workload, on the same cores, and the others rest."""
        self.iterations = repeat(()) if self.rank else self.row.alone(self.lib, self.device, self.row.shape)
        self.time(1 + CHECKED_STEPS)

    def environment(self) -> dict[str, Any]:
        """The device's name and the versions of what this process has imported."""
        packages = [name for name in (*LIBRARIES, "jax", "jaxlib", "numpy") if name in sys.modules]
        if set(LIBRARIES) <= set(packages):
            raise RuntimeError(f"the {self.library} process has imported both libraries")
        host = f"{processor_name()}, {psutil.cpu_count()} cores"
        return {
            "device_name": host if self.device == "cpu" else f"{self.lib.cuda.get_device_name()} ({host})",
            "python": platform.python_version(),
            **{name: str(sys.modules[name].__version__) for name in packages},
        }

    def warm_up(self) -> dict[str, Any]:
        """Run the first steps, timing them and keeping samples of their results."""
        seconds, samples = [], []
        for _ in range(self.checked_steps):
            start = time.perf_counter()
            results = next(self.iterations)
            synchronize(self.lib, self.device)
            seconds.append(time.perf_counter() - start)
            samples += map(sample, results)
            del results
        # Steps with no wait between them can be cut into other programs.
        self.time(3)
        peak = self.peak_bytes()
        if self.library == "torch" and self.device == "cuda":
            # Leave out the workspace of cuDNN's trials, as a warm disk cache does for XLA's.
            self.lib.cuda.reset_peak_memory_stats()
        return {"first_steps_s": seconds, "samples": samples, "warm_up_peak_bytes": peak}

    def time(self, steps: int) -> float:
        """Seconds until `steps` iterations have finished."""
        start = time.perf_counter()
        for _ in range(steps):
            next(self.iterations)
        synchronize(self.lib, self.device)
        return time.perf_counter() - start

    def save_graph(self, path: str) -> None:
        self.mode.compiled.save_graph(path)

    def use_graph_file(self, path: str) -> None:
        """Have the first step load `path`, so that its time includes the loading."""
        self.mode.graph_file = path

    def recording_ms(self, steps: int) -> float:
        """The median time from a step's start until jflow's optimizer asks for the launch."""
        schedule = importlib.import_module("jflow.engine.schedule")
        run_pending, launches, seconds = schedule.run_pending, [], []

        def note_launch() -> None:
            launches.append(time.perf_counter())
            run_pending()

        with mock.patch.object(schedule, "run_pending", note_launch):
            for _ in range(steps):
                start = time.perf_counter()
                next(self.iterations)
                seconds.append(launches.pop() - start)
        return 1000 * statistics.median(seconds)

    def endure(self, steps: int) -> dict[str, Any]:
        """Count jflow's new programs over `steps` steps, and sample memory after each tenth of them."""
        before, levels = sum(self.programs().values()), []
        # No wait between the samples: it would clear away the pending work whose growth is in question.
        for _ in range(10):
            for _ in range(steps // 10):
                next(self.iterations)
            on_device = self.lib.cuda.memory_allocated() if self.device == "cuda" else 0
            levels.append(resident_bytes() + on_device)
        synchronize(self.lib, self.device)
        return {"steps": steps, "new_programs": sum(self.programs().values()) - before, "bytes": levels}

    def programs(self) -> dict[str, int]:
        """How many programs jflow has compiled, and how many it has loaded from disk."""
        report = self.lib.runtime.report()
        return {"compiled": report.compiled, "loaded": report.loaded}

    def memory(self) -> dict[str, int]:
        """The peak so far, and how much of it came after the imports."""
        peak = self.peak_bytes()
        return {"peak_bytes": peak, "growth_bytes": peak - self.imported_bytes}

    def peak_bytes(self) -> int:
        """The GPU allocator's peak, or on a CPU the process's peak resident set."""
        if self.device == "cuda":
            return self.lib.cuda.max_memory_allocated()
        # Linux starts this count at the parent's size, which is why the parent imports neither library.
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _take_share_of_cores(rank: int, ranks: int) -> None:
    """Before the library is imported, which sizes its thread pools by this."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else range(os.cpu_count())
    count = max(len(cores) // ranks, 1)
    os.environ["OMP_NUM_THREADS"] = str(count)
    if hasattr(os, "sched_setaffinity") and len(cores) >= ranks:
        os.sched_setaffinity(0, cores[rank * count : (rank + 1) * count])


def sample(result: Any) -> list[float]:
    """A number itself, all of an array, or evenly spread elements of a tensor."""
    if isinstance(result, int | float):
        return [result]
    if isinstance(result, np.ndarray):
        return result.ravel().tolist()
    stride = result.numel() // SAMPLED_ELEMENTS | 1  # Odd, so as to visit many columns.
    return result.detach().reshape(-1)[::stride].tolist()


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return found[1] if found else platform.processor() or platform.machine()
