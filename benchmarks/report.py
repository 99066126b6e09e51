"""Results as text in OneFlow's report format, and as Markdown tables."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from benchmarks import verdict
from benchmarks.compare import Result


def text(result: Result) -> str:
    """One row's report."""
    lines = [f"FAILED {result['name']}: {failure}" for failure in verdict.failures(result)]
    if "error" not in result:
        lines += _loading_lines(result) if "loading" in result else _race_lines(result)
        lines += [f"  MISSED: {miss}" for miss in verdict.misses(result)]
    return "\n".join(lines)


def _race_lines(result: Result) -> list[str]:
    sides, rivals = verdict.sides(result), verdict.rivals(result)
    lines = [
        f"{verdict.label(result, mode)} {result['name']} time: {_step(result, mode)}ms "
        f"(= {verdict.round_ms(result, mode):.1f}ms / {result['steps']}, input_shape={_input(result)})"
        for mode in sides
    ]
    for rival, side in rivals.items():
        against = "" if rival == "eager" else f" to {verdict.label(result, rival)}"
        lines += [
            f"Relative speed{against}: {verdict.relative_speed(result, rival):.2f} "
            f"(= {_step(result, rival)}ms / {_step(result, 'jflow')}ms)",
            f"  by round: {_spread(result, rival)}; results differ by {side['difference']:.1e}",
        ]
    if "kept_threshold" in result and "eager" in rivals:
        lines.append(
            f"  one process on a rank's cores: {verdict.relative_speed_alone(result):.2f}, "
            f"of which the job keeps {verdict.kept_speed(result):.0%}"
        )
    lines += [
        f"  {verdict.label(result, mode)}{_crowded(result)}: {_process(side)}" for mode, side in sides.items()
    ]
    if cold := result.get("cold"):
        lines.append(f"  jflow with an empty cache{_crowded(result)}: {_process(cold)}")
    return lines + [f"  {note}" for note in _notes(result)]


def _loading_lines(result: Result) -> list[str]:
    return [
        f"jflow {result['name']}: first result {verdict.load_speedup(result):.2f}x sooner "
        f"(= {_first_step(result['compiling'])}s / {_first_step(result['loading'])}s, "
        f"input_shape={result['input_shape']})",
        f"  the file has {result['file_bytes'] / 2**20:.1f}MiB; results differ by {result['difference']:.1e}",
        *(f"  {name}: {_process(result[name])}" for name in ("compiling", "loading")),
    ]


def environment(result: Result) -> str:
    """The device and the versions that a row ran on."""
    versions = dict(result["environment"])
    device = versions.pop("device_name")
    return f"{device}; " + ", ".join(f"{name} {version}" for name, version in versions.items())


def markdown(run: Result) -> str:
    """A whole run as tables for the docs."""
    measured = [result for result in run["rows"] if "error" not in result]
    raced = [result for result in measured if "rivals" in result]
    speed = {
        "Input": _input,
        "jflow, ms": lambda result: _step(result, "jflow"),
        "PyTorch, ms": lambda result: _step(result, "eager"),
        "Relative speed": lambda result: f"**{verdict.relative_speed(result):.2f}**",
        "By round": lambda result: _spread(result, "eager"),
        "Threshold": lambda result: str(result["speed_threshold"] or ""),
    }
    costs = {
        "First step, s: empty cache": lambda result: (
            _first_step(result["cold"]) + _crowded(result) if "cold" in result else ""
        ),
        "warm cache": lambda result: _first_step(result["jflow"]) + _crowded(result),
        "PyTorch": lambda result: _first_step(result["rivals"]["eager"]) + _crowded(result),
        "Programs compiled: empty cache": _if_cold(lambda cold: str(cold["compiled"])),
        "second process": lambda result: str(result["jflow"]["compiled"]),
    }
    memory = {
        "Peak MiB: empty cache": _if_cold(_peak),
        "warm cache": lambda result: _peak(result["jflow"]),
        "PyTorch": lambda result: _peak(result["rivals"]["eager"]),
        "Warm cache over PyTorch": lambda result: f"{verdict.relative_memory(result):.2f}",
    }
    loading = {
        "First result, s: compiling": lambda result: _first_step(result["compiling"]),
        "loading": lambda result: _first_step(result["loading"]),
        "Times sooner": lambda result: f"**{verdict.load_speedup(result):.2f}**",
        "Threshold": lambda result: str(result["load_threshold"]),
        "Programs compiled after loading": lambda result: str(result["loading"]["compiled"]),
        "File, MiB": lambda result: f"{result['file_bytes'] / 2**20:.1f}",
    }
    remarks = [f"- `{result['name']}`: {note}." for result in raced for note in _notes(result)]
    remarks += [
        f"- `{result['name']}` **misses**: {'; '.join(misses)}."
        for result in measured
        if (misses := verdict.misses(result))
    ]
    remarks += [
        f"- `{result['name']}` **failed**: {failure.splitlines()[0]}"
        for result in run["rows"]
        for failure in verdict.failures(result)
    ]
    finished = [result for result in raced if "eager" in verdict.rivals(result)]
    beside_eager = [result for result in finished if not result.get("beside_jax")]
    beside_jax = [result for result in finished if result.get("beside_jax")]
    kept = {
        "One process: relative speed": lambda result: f"{verdict.relative_speed_alone(result):.2f}",
        "The job": lambda result: f"{verdict.relative_speed(result):.2f}",
        "Kept": lambda result: f"**{verdict.kept_speed(result):.0%}**",
        "Threshold": lambda result: f"{result['kept_threshold']:.0%}",
    }
    parts = [
        " on ".join([f"`{run['command']}`", *map(environment, (raced or measured)[:1])]) + ".",
        _table(beside_eager, speed),
        _table([result for result in beside_eager if "kept_threshold" in result], kept),
        _table(beside_jax, {name.replace("PyTorch", "JAX"): cell for name, cell in speed.items()}),
        _modes_table([result for result in raced if len(result["rivals"]) > 1]),
        _table([result for result in measured if "loading" in result], loading),
        _table(beside_eager, costs),
        _table(beside_eager, memory),
        "\n".join(remarks),
    ]
    return "\n\n".join(filter(None, parts))


def _modes_table(results: Sequence[Result]) -> str:
    """A line for each mode of each row."""
    lines = []
    for result in results:
        for mode, side in verdict.sides(result).items():
            speed = spread = threshold = ""
            if mode == "jflow":
                side = result.get("cold", side)
            else:
                speed, spread = f"{verdict.relative_speed(result, mode):.2f}", _spread(result, mode)
            if mode == verdict.fastest(result):
                speed, threshold = f"**{speed}**", str(result["fastest_threshold"] or "")
            start = [_first_step(side) + _crowded(result), f"{sum(side['first_steps_s']):.2f}"]
            lines.append(
                [
                    result["name"],
                    verdict.label(result, mode),
                    _step(result, mode),
                    speed,
                    spread,
                    threshold,
                    *start,
                ]
            )
    first = "Cold first step, s" if all("cold" in result for result in results) else "First step, s"
    heading = ["Mode", "ms", "jflow's relative speed", "By round", "Threshold", first, "All checked steps, s"]
    return _lay_out(heading, lines)


def _table(results: Sequence[Result], columns: Mapping[str, Callable[[Result], str]]) -> str:
    lines = [[result["name"], *(cell(result) for cell in columns.values())] for result in results]
    return _lay_out(list(columns), lines)


def _lay_out(heading: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    if not lines:
        return ""
    table = [
        ["Row", *heading],
        ["---"] * (len(heading) + 1),
        *([f"`{name}`", *rest] for name, *rest in lines),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in table)


def _if_cold(cell: Callable[[Result], str]) -> Callable[[Result], str]:
    return lambda result: cell(result["cold"]) if "cold" in result else ""


def _notes(result: Result) -> list[str]:
    ours, notes = result["jflow"], []
    if "recording_ms" in ours:
        notes.append(f"recording a step takes {ours['recording_ms']:.2f}ms")
    if endurance := ours.get("endurance"):
        notes.append(
            f"{endurance['new_programs']} new programs in {endurance['steps']} steps, "
            f"and memory changed by {verdict.growth_bytes(endurance) / 2**20:+.2f}MiB"
        )
    return notes


def _process(side: Result) -> str:
    steps = side["first_steps_s"]
    facts = [f"first step {_first_step(side)}s (first {len(steps)}: {sum(steps):.2f}s)"]
    if "peak_bytes" in side:
        facts.append(f"peak MiB {_peak(side)}")
    facts += [f"{side[count]} {count}" for count in ("compiled", "loaded") if count in side]
    return ", ".join(facts)


def _input(result: Result) -> str:
    return ", ".join(filter(None, [str(result["input_shape"]), result.get("note")]))


def _step(result: Result, mode: str) -> str:
    ms = verdict.step_ms(result, mode)
    return f"{ms:.{1 if ms >= 10 else 2 if ms >= 1 else 3}f}"


def _spread(result: Result, rival: str) -> str:
    rounds = zip(result["jflow"]["rounds_s"], result["rivals"][rival]["rounds_s"])
    ratios = [their / our for our, their in rounds]
    return f"{min(ratios):.2f} to {max(ratios):.2f}"


def _first_step(side: Result) -> str:
    return f"{side['first_steps_s'][0]:.3f}"


def _peak(side: Result) -> str:
    peak, growth = side["peak_bytes"] / 2**20, side["growth_bytes"] / 2**20
    return f"{peak:.1f}" if growth == peak else f"{peak:.0f} (+{growth:.0f})"


def _crowded(result: Result) -> str:
    return f" ({result['processes_at_once']} at once)" if result["processes_at_once"] > 1 else ""
