"""What graph files have brought into this process, so that it need not trace or compile it."""

from __future__ import annotations

import hashlib
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from jflow.engine.calls import Call
    from jflow.engine.variants import Variant


class Traced(NamedTuple):
    """All that tracing a call finds out."""

    outputs: list[tuple[tuple[int, ...], Any]]
    checks: bool
    guards: bool
    structure: Any


calls: dict[str, Traced] = {}  # by `describe`
# Stored or already loaded, by `digest` and by the hash of the lowered text.
executables: dict[str, Any] = {}


@cache
def source_digest() -> str:
    """It changes whenever the same calls might lower to something else."""
    package = Path(__file__).parent.parent
    files = sorted([*package.glob("ops/*.py"), *package.glob("engine/*.py")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def describe(call: Any) -> str | None:
    """What `call` computes, in words that mean the same in any process. None for code that is not jflow's."""
    if hasattr(call, "derivative"):
        forward = describe(call.derivative.forward)
        return forward and f"{forward} backward {call.derivative.needs} {call.given}"
    if hasattr(call, "op") and call.op.kernel.__module__.startswith("jflow.ops."):
        return f"{call!r} {call.template} {call.device} {call.settings}"
    return f"{call!r} {call.device}" if call.name == "accumulate" else None


def recall(call: Call) -> list[tuple[tuple[int, ...], Any]] | None:
    """The shapes and dtypes of the outputs, if they are known. `call` is then as if it had been traced."""
    known = calls.get(describe(call) or "") if calls else None
    if known is not None:
        vars(call).update(checks=known.checks, guards=known.guards, structure=known.structure)
    return known and known.outputs


def digest(variant: Variant, options: dict[str, Any]) -> str | None:
    """A key for the executable that takes no lowering to work out."""
    program = variant.program
    described = [describe(step.call) for step in program.steps]
    wiring = [step[1:] for step in program.steps], sorted(program.replaced.items())
    choices = variant.inputs, len(variant.donated), variant.outputs, variant.guarded, sorted(variant.skipped)
    text = repr((source_digest(), described, wiring, choices, options))
    return hashlib.sha256(text.encode()).hexdigest() if all(described) else None
