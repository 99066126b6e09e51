"""The procedure for a row: its processes are set up and compile, and are then checked and timed in turn."""

from __future__ import annotations

import math
import os
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.modes import label
from benchmarks.rows import KEPT_SPEED, MEMORY_LIMIT, Row
from benchmarks.worker import Worker

Result = dict[str, Any]

# Left alone, each of the processes that compile at once would start a worker for every core.
CROWDED_COMPILE_THREADS = 4


@dataclass(frozen=True)
class Settings:
    """How a run is made; `python -m benchmarks --help` explains each field."""

    device: str
    rivals: Sequence[str]
    rounds: int
    seconds: float
    jobs: int
    cold: bool
    timeout: float


class Mismatch(Exception):
    """Two processes computed different things, so their times cannot be compared."""


def measure(rows: Sequence[Row], settings: Settings) -> Iterator[Result]:
    """Each row's result as soon as it is known. A row or a rival that fails has an "error"."""
    for start in range(0, len(rows), settings.jobs):
        yield from _measure_group(rows[start : start + settings.jobs], settings)


def _measure_group(rows: Sequence[Row], settings: Settings) -> Iterator[Result]:
    """Compile and set up `rows` side by side, then time them one at a time."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        trials = [
            (Loading if row.load_speedup else Race)(row, settings, os.path.join(folder, row.name))
            for row in rows
        ]
        at_once = sum(len(trial.entrants) for trial in trials) if settings.jobs > 1 else 1
        try:
            with ThreadPoolExecutor(at_once) as threads:
                for trial in trials:
                    trial.ready = {name: threads.submit(trial.prepare, name) for name in trial.entrants}
            for trial in trials:
                row = trial.row
                result: Result = {"name": row.name, "input_shape": list(row.shape), "note": row.note}
                try:
                    result |= trial.run() | {"processes_at_once": at_once}
                except Exception as error:
                    result["error"] = _described(error)
                yield result
                trial.close()
        finally:
            for trial in trials:
                trial.close()


class Trial:
    """One row's processes. `prepare` may overlap with anything, and `run` has the machine to itself."""

    entrants: Sequence[str]
    ready: dict[str, Future[Result]]

    def __init__(self, row: Row, settings: Settings, folder: str) -> None:
        self.row, self.settings, self.folder = row, settings, folder
        self.workers: dict[str, Worker] = {}
        os.mkdir(folder)

    def start(self, mode: str, variables: Mapping[str, str]) -> Worker:
        return Worker(mode, self.row, self.settings.device, variables, self.settings.timeout)

    def close(self) -> None:
        """Tearing down a GPU context takes a second or so, and must be over before the next row is timed."""
        with ThreadPoolExecutor() as threads:
            list(threads.map(Worker.close, self.workers.values()))


class Race(Trial):
    """jflow beside each of the row's rivals."""

    @property
    def entrants(self) -> Sequence[str]:
        return ["jflow", *(rival for rival in self.row.rivals if rival in self.settings.rivals)]

    def label(self, mode: str) -> str:
        return label(mode, beside_jax=bool(self.row.virtual_devices))

    def prepare(self, mode: str) -> Result:
        """Start the mode's process and run its first steps, in which it compiles."""
        variables, side = {}, {}
        if self.settings.cold:
            name = "JFLOW_CACHE_DIR" if mode == "jflow" else "TORCHINDUCTOR_CACHE_DIR"
            variables[name] = os.path.join(self.folder, mode)
        if self.settings.jobs > 1 and "TORCHINDUCTOR_COMPILE_THREADS" not in os.environ:
            variables["TORCHINDUCTOR_COMPILE_THREADS"] = str(CROWDED_COMPILE_THREADS)
        if self.settings.cold and mode == "jflow":
            side["cold"] = _run_cold(self.start(mode, variables))
        self.workers[mode] = self.start(mode, variables)
        return side | self.workers[mode].call("warm_up")

    def run(self) -> Result:
        row, device, jflow = self.row, self.settings.device, self.workers.get("jflow")
        ours = self.ready["jflow"].result()
        self.sides = {mode: ours if mode == "jflow" else {} for mode in self.entrants}
        samples, tolerance = ours.pop("samples"), row.tolerance[device]

        def check(mode: str) -> None:
            theirs = self.ready[mode].result()
            difference = check_agreement(samples, theirs.pop("samples"), tolerance, self.label(mode))
            self.sides[mode] |= theirs | {"difference": difference}

        self._each(check, self.entrants[1:])
        if row.endurance_steps:
            ours["endurance"] = jflow.call("endure", row.endurance_steps)
        steps = self._time_rounds("rounds_s")
        if row.recording_limit_ms is not None:
            ours["recording_ms"] = jflow.call("recording_ms", max(steps, 5))
        ours |= jflow.call("programs")
        # The allocator does not count a CUDA graph's temporaries, so only eager's memory is compared.
        self._each(
            lambda mode: self.sides[mode].update(self.workers[mode].call("memory")), ["jflow", "eager"]
        )
        environments = self._each(lambda mode: self.workers[mode].call("environment"), self.entrants)
        if row.alone:
            self._each(lambda mode: self.workers[mode].call("go_alone"), self.entrants)
        return {
            **(
                {"alone_steps": self._time_rounds("alone_rounds_s"), "kept_threshold": KEPT_SPEED}
                if row.alone
                else {}
            ),
            "beside_jax": bool(row.virtual_devices),
            "memory_limit": None if row.ranks > 1 or row.virtual_devices else MEMORY_LIMIT,
            "environment": {key: value for each in environments.values() for key, value in each.items()},
            "tolerance": tolerance,
            "speed_threshold": row.speed.get(device),
            "fastest_threshold": row.speed_over_fastest.get(device),
            "recording_limit_ms": row.recording_limit_ms,
            "steps": steps,
            **({"cold": ours.pop("cold")} if self.settings.cold else {}),
            "jflow": ours,
            "rivals": {mode: self.sides[mode] for mode in self.entrants[1:]},
        }

    def _time_rounds(self, key: str) -> int:
        """Time each mode's rounds, and return their steps: as many as take the slowest mode the set time."""
        order, seconds = list(self.entrants), self.settings.seconds

        def time(steps: int) -> dict[str, float]:
            return self._each(lambda mode: self.workers[mode].call("time", steps), order)

        steps = 1
        while (slowest := max(time(steps).values())) < seconds / 10:
            steps *= 5
        steps = math.ceil(steps * seconds / slowest)
        for _ in range(self.settings.rounds):
            for mode, length in time(steps).items():
                self.sides[mode].setdefault(key, []).append(length)
            order.reverse()
        return steps

    def _each(self, action: Callable[[str], Any], modes: Sequence[str]) -> dict[str, Any]:
        """Act for each mode in turn. A rival that fails drops out; the row needs jflow and one rival."""
        results = {}
        for mode in modes:
            if "error" in self.sides[mode]:
                continue
            try:
                results[mode] = action(mode)
            except Exception as error:
                if mode == "jflow":
                    raise
                self.sides[mode] = {"error": _described(error)}
        errors = {mode: side["error"] for mode, side in self.sides.items() if "error" in side}
        if len(errors) == len(self.sides) - 1:
            raise RuntimeError("; ".join(f"{self.label(mode)}: {error}" for mode, error in errors.items()))
        return results


class Loading(Trial):
    """A fresh process that compiles, beside one that loads what the first has saved."""

    entrants = ("compiling", "loading")

    def prepare(self, name: str) -> Result:
        """Only build the model: here the compiling is what is timed."""
        self.workers[name] = self.start("jflow", {"JFLOW_CACHE_DIR": ""})
        return self.workers[name].call("programs")

    def run(self) -> Result:
        path, tolerance = os.path.join(self.folder, "graph"), self.row.tolerance[self.settings.device]
        compiling = self._first_steps("compiling")
        self.workers["compiling"].call("save_graph", path)
        self.workers["loading"].call("use_graph_file", path)
        loading = self._first_steps("loading")
        return {
            "environment": self.workers["loading"].call("environment"),
            "difference": check_agreement(
                loading.pop("samples"), compiling.pop("samples"), tolerance, "compiling"
            ),
            "tolerance": tolerance,
            "load_threshold": self.row.load_speedup,
            "file_bytes": os.path.getsize(path),
            "compiling": compiling,
            "loading": loading,
        }

    def _first_steps(self, name: str) -> Result:
        before = self.ready[name].result()["compiled"]
        side = self.workers[name].call("warm_up")
        return side | {"compiled": self.workers[name].call("programs")["compiled"] - before}


def _run_cold(worker: Worker) -> Result:
    """Measure a first process, which also fills the row's empty disk cache."""
    with closing(worker):
        return {
            "first_steps_s": worker.call("warm_up")["first_steps_s"],
            **worker.call("memory"),
            **worker.call("programs"),
        }


def check_agreement(
    ours: list[list[float]], theirs: list[list[float]], tolerance: float, rival: str = "PyTorch"
) -> float:
    """The largest difference between two runs' samples, relative to the size of the rival's."""
    largest = 0.0
    for index, (our, their) in enumerate(zip(ours, theirs, strict=True)):
        difference = float(np.abs(np.subtract(our, their)).max() / (np.abs(their).max() or 1))
        if not difference <= tolerance:  # A NaN must fail too.
            raise Mismatch(
                f"result {index} differs by {difference:.2g}, over the tolerance of {tolerance:g}: "
                f"jflow gave {our[:4]} and {rival} {their[:4]}"
            )
        largest = max(largest, difference)
    return largest


def _described(error: Exception) -> str:
    traceback.print_exception(error)
    return f"{type(error).__name__}: {error}"
