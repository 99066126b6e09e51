"""The figures derived from a row's measurements, and the thresholds that they miss."""

from __future__ import annotations

import statistics

from benchmarks import modes
from benchmarks.compare import Result
from benchmarks.rows import GROWTH_LIMIT_BYTES, MEMORY_LIMIT


def label(result: Result, mode: str) -> str:
    return modes.label(mode, beside_jax=result.get("beside_jax", False))


def rivals(result: Result) -> dict[str, Result]:
    """The measurements of the rivals that did not fail."""
    return {mode: side for mode, side in result.get("rivals", {}).items() if "error" not in side}


def sides(result: Result) -> dict[str, Result]:
    return {"jflow": result["jflow"], **rivals(result)}


def round_ms(result: Result, mode: str) -> float:
    """The length of the mode's median round."""
    return 1000 * statistics.median(sides(result)[mode]["rounds_s"])


def step_ms(result: Result, mode: str) -> float:
    return round_ms(result, mode) / result["steps"]


def relative_speed(result: Result, rival: str = "eager") -> float:
    return round_ms(result, rival) / round_ms(result, "jflow")


def relative_speed_alone(result: Result) -> float:
    """Of one process, with the cores that each rank has."""
    ours, theirs = (statistics.median(sides(result)[mode]["alone_rounds_s"]) for mode in ("jflow", "eager"))
    return theirs / ours


def kept_speed(result: Result) -> float:
    return relative_speed(result) / relative_speed_alone(result)


def fastest(result: Result) -> str:
    return min(rivals(result), key=lambda rival: round_ms(result, rival))


def relative_memory(result: Result) -> float:
    return result["jflow"]["peak_bytes"] / result["rivals"]["eager"]["peak_bytes"]


def load_speedup(result: Result) -> float:
    return result["compiling"]["first_steps_s"][0] / result["loading"]["first_steps_s"][0]


def growth_bytes(endurance: Result) -> int:
    """How far memory rose over a long run, from the first sample to the last."""
    return endurance["bytes"][-1] - endurance["bytes"][0]


def failures(result: Result) -> list[str]:
    """The error of a row that failed, or those of its rivals that did."""
    if "error" in result:
        return [result["error"]]
    failed = {mode: side for mode, side in result.get("rivals", {}).items() if "error" in side}
    return [f"{label(result, mode)}: {side['error']}" for mode, side in failed.items()]


def misses(result: Result) -> list[str]:
    """A phrase for each threshold that a measured row does not meet."""
    if "loading" in result:
        return _loading_misses(result)
    ours, found = result["jflow"], []
    threshold, limit = result["speed_threshold"], result["recording_limit_ms"]
    if "eager" in rivals(result):
        if threshold is not None and relative_speed(result) < threshold:
            found.append(f"relative speed {relative_speed(result):.2f} is under {threshold}")
        if (most := result.get("memory_limit", MEMORY_LIMIT)) and relative_memory(result) > most:
            found.append(f"peak memory is {relative_memory(result):.2f}x PyTorch's, over {most}x")
        if (least := result.get("kept_threshold")) and (kept := kept_speed(result)) < least:
            found.append(f"it keeps {kept:.0%} of one process's relative speed, under {least:.0%}")
    best, threshold = fastest(result), result["fastest_threshold"]
    if threshold is not None and (speed := relative_speed(result, best)) < threshold:
        found.append(
            f"speed {speed:.2f} relative to the fastest, {label(result, best)}, is under {threshold}"
        )
    if limit is not None and ours["recording_ms"] > limit:
        found.append(f"recording takes {ours['recording_ms']:.2f}ms, over {limit}ms")
    if "cold" in result and ours["compiled"]:
        found.append(f"a second process compiled {ours['compiled']} programs")
    if endurance := ours.get("endurance"):
        if endurance["new_programs"]:
            found.append(f"{endurance['new_programs']} new programs after warm-up")
        if growth_bytes(endurance) > GROWTH_LIMIT_BYTES:
            found.append(f"memory grew by {growth_bytes(endurance) / 2**20:.1f}MiB after warm-up")
    return found


def _loading_misses(result: Result) -> list[str]:
    found = []
    if load_speedup(result) < result["load_threshold"]:
        found.append(f"loading is {load_speedup(result):.2f}x sooner, under {result['load_threshold']}x")
    if compiled := result["loading"]["compiled"]:
        found.append(f"the loading process compiled {compiled} programs")
    return found
