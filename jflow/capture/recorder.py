"""Running a function once, for real, and working out the plan of what it did."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from jflow.capture.before import Before
from jflow.capture.invocation import Invocation
from jflow.capture.plan import Plan
from jflow.capture.planner import Planner
from jflow.capture.reach import Reach
from jflow.core.trees import flatten
from jflow.engine.capture import Capture, Refusal
from jflow.engine.interrupts import uninterrupted
from jflow.engine.program import Region
from jflow.engine.replay import Unreplayable
from jflow.engine.scope import lock
from jflow.engine.stages import Stage, issue


class Recording(NamedTuple):
    result: Any
    outcome: Plan | Refusal
    regions: list[Region]
    needs_whole_storages: bool


def record(function: Callable[..., Any], invocation: Invocation, reach: Reach) -> Recording:
    before: Any = Before(invocation)
    capture = before.start_capture()
    try:
        with reach.watching():
            result = function(*invocation.args, **invocation.kwargs)
        reach.settings |= capture.settings_read
        with lock, uninterrupted():
            capture.stop()
            plan = Plan(is_step=capture.is_step, is_taped=not capture.is_step and _has_history(result))
            outcome, stages = _plan(plan, before, capture, result, reach)
            before = None  # it holds the old values, which may now be donated
            regions = [stage.call for stage in stages if isinstance(stage.call, Region)]
            try:
                plan.prepare()
            finally:
                issue(stages, capture.scope, at_once=not plan.is_taped)
        return Recording(result, outcome, regions, capture.needs_whole_storages)
    finally:
        capture.release(at_once=False)


def _has_history(result: Any) -> bool:
    leaves: list[Any] = []
    flatten(result, leaves)
    return any(getattr(leaf, "grad_fn", None) for leaf in leaves)


def _plan(
    plan: Plan, before: Before, capture: Capture, result: Any, reach: Reach
) -> tuple[Plan | Refusal, list[Stage]]:
    stages: list[Stage] = []
    if capture.refusal is None:
        try:
            Planner(plan, before, capture, reach).fill(result, stages)
            return plan, stages
        except Unreplayable as error:
            capture.refusal = Refusal(str(error))
    return capture.refusal, stages or capture.stages()
