"""Time jflow beside PyTorch. docs/benchmarks.md describes the method."""

from __future__ import annotations

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

from benchmarks import compare, report, rows, verdict
from benchmarks.modes import RIVALS


def main(argv: Sequence[str]) -> int:
    """Run the command line, and return its exit status."""
    parser = _parser()
    options = parser.parse_args(argv)
    if options.markdown:
        run = json.loads(options.markdown.read_text())
        print(report.markdown(run))
        return _status(run["rows"], options.check)

    device = options.device or ("cuda" if shutil.which("nvidia-smi") and not options.quick else "cpu")
    try:
        selected = rows.select(options.rows, device, options.quick, _gpu_count() if device == "cuda" else 0)
    except ValueError as error:
        parser.error(str(error))
    usable = [rival for rival in RIVALS if device == "cuda" or rival != "cuda-graph"]
    rivals = options.rivals or (["eager"] if options.quick else usable)
    if unknown := [rival for rival in rivals if rival not in usable]:
        parser.error(f"no rival on {device} is called {unknown[0]!r}; the rivals are {', '.join(usable)}")
    settings = compare.Settings(
        device=device,
        rivals=[rival for rival in usable if rival in ("eager", *rivals)],
        rounds=options.rounds or (3 if options.quick else 7),
        seconds=options.seconds or (0.2 if options.quick else 0.4),
        jobs=options.jobs,
        cold=not options.no_cold,
        timeout=options.timeout,
    )
    results: list[compare.Result] = []
    run = {"command": shlex.join(["python", "-m", "benchmarks", *argv]), **asdict(settings), "rows": results}
    print(f"Running on {device}: {', '.join(row.name for row in selected)}", flush=True)
    for result in compare.measure(selected, settings):
        if "error" not in result and all("error" in earlier for earlier in results):
            print(report.environment(result))
        results.append(result)
        print(f"\n{report.text(result)}", flush=True)
        options.json.write_text(json.dumps(run, indent=1))
    return _status(results, options.check)


def _gpu_count() -> int:
    """This process imports no library that could tell."""
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return len(visible.split(","))
    listing = subprocess.getoutput("nvidia-smi -L")
    return max(1, sum(line.startswith("GPU ") for line in listing.splitlines()))


def _status(results: Sequence[compare.Result], check: bool) -> int:
    bad = [
        result["name"] for result in results if verdict.failures(result) or (check and verdict.misses(result))
    ]
    if bad:
        print(f"\nRows that did not pass: {', '.join(bad)}", file=sys.stderr)
    return 1 if bad else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    names = ", ".join(row.name for row in rows.ROWS)
    add("rows", nargs="*", metavar="ROW", help=f"names or shell-style patterns of: {names}")
    add("--device", choices=["cpu", "cuda"], help="default: cuda if nvidia-smi is found, unless --quick")
    add(
        "--rivals",
        type=lambda text: text.split(","),
        help=f"the compiled rows' rivals, of {','.join(RIVALS)} (default: all; eager always runs)",
    )
    add("--quick", action="store_true", help="fewer rows and rivals, and shorter rounds, for a CPU")
    add("--check", action="store_true", help="exit with status 1 if a row misses a threshold")
    add("--json", type=Path, default="benchmark-results.json", help="where to write (default: %(default)s)")
    add("--markdown", type=Path, metavar="JSON", help="run nothing: print earlier results as tables")
    add("--rounds", type=_positive(int), help="timed rounds for each mode (default: 7, quick: 3)")
    add("--seconds", type=_positive(float), help="length of a round (default: 0.4, quick: 0.2)")
    add("--jobs", type=_positive(int), default=1, help="rows to compile and set up at once; timing is serial")
    add("--no-cold", action="store_true", help="skip the empty-cache process and use the usual disk caches")
    add("--timeout", type=_positive(float), default=600, help="seconds before a stuck process is given up")
    return parser


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive(text: str) -> float:
        if not kind(text) > 0:
            raise ValueError(text)
        return kind(text)

    return positive


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
