"""Giving a global value another sbp, and finding out which one a pending value will have."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import jax
from jax import lax

from jflow.engine import cache
from jflow.engine.binding import binder
from jflow.engine.calls import Call
from jflow.engine.forms import form_of
from jflow.engine.graph import Node
from jflow.engine.placements import Sbps
from jflow.engine.program import wire
from jflow.engine.recording import record
from jflow.engine.scope import lock
from jflow.engine.stages import Exchange
from jflow.engine.values import UNREACHABLE, Spec, Value


class _Relayout(Call):
    def __init__(self, spec: Spec, sbps: Sbps) -> None:
        super().__init__("to_global", spec.device, [spec], (), binder.settings)
        self.form, self.sbps = form_of(spec.shape, spec.device, sbps), (sbps,)

    def describe_arguments(self) -> str:
        return f"{super().describe_arguments()}, sbp={self.form.sbps}"

    def compute(self, arrays: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        return [lax.with_sharding_constraint(arrays[0], self.form.detour or self.form.unpacked_sharding)]


_relayout = lru_cache(maxsize=8192)(_Relayout)


def relayout(value: Value, sbps: Sbps) -> Value:
    """A new value with the same elements, and this sbp."""
    (result,) = record(_relayout(value.spec, sbps), [value], None)
    result.sbp = sbps
    return result


def laid_out(value: Value, sbps: Sbps) -> Value:
    """`value` itself if it is known to have this sbp, and otherwise `relayout`."""
    return value if value.sbp == sbps else relayout(value, sbps)


def succeeding(old: Value, new: Value) -> Value:
    """`new` as a storage that held `old` must hold it. If both are pending, their program sees to that."""
    is_pending = new.graph is not None or (new.capture is not None and new.sbp is None)
    if old.sbp is None and (is_pending or old.error is not None):
        return new
    return laid_out(new, sbp_of(old))


def sbp_of(value: Value) -> Sbps:
    """XLA is asked about a pending value, whose program is then held to the answer. Nothing runs."""
    with lock:
        if value.sbp is None:
            if value.graph is None and value.capture is None:
                return value.spec.device.everywhere  # type: ignore[attr-defined]
            value.sbp = _infer(value)
        return value.sbp


def _infer(value: Value) -> Sbps:
    """Only the work since the last known sbp is compiled for this, so each layer of a model asks the same."""
    source: Any = value.capture or value.graph.root()  # type: ignore[union-attr]
    everything: list[Node] = sorted(source.nodes) if value.capture is None else [*filter(None, source.log)]
    unknown, nodes = {value}, []
    writes: dict[Value, Value] = {}
    for node in reversed(everything):
        _, call, operands = node
        made = unknown.intersection(operands[len(operands) - len(call.outputs) :])
        if not made or isinstance(call, Exchange):
            continue
        olds = {new: source.writes[new] for new in made if new in source.writes}
        if value in olds:
            return sbp_of(olds[value])
        nodes.append(node)
        writes |= olds
        unknown -= made
        unknown.update(each for each in (*operands[: len(call.inputs)], *olds.values()) if each.sbp is None)
        if not unknown:
            break
    if value in unknown:
        return value.spec.device.everywhere  # type: ignore[attr-defined]
    for each in unknown:
        sbp_of(each)
    wiring, operands = wire(nodes[::-1], writes)
    entry, slot = cache.look_up(wiring), operands.index(value)
    references = [UNREACHABLE + (at == slot or at in entry.program.inputs) for at in range(len(operands))]
    with jax.enable_x64(True):
        sbps = tuple(operand.sbp for operand in operands)
        return entry.variant(tuple(references), False, frozenset(), sbps).sbps[slot]
