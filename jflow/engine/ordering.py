"""Holding work back until other work is done, which also keeps XLA from merging it with an earlier copy."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import jax.numpy as jnp
from jax import lax

from jflow.engine.binding import binder
from jflow.engine.calls import Call
from jflow.engine.recording import record
from jflow.engine.values import Spec, Value
from jflow.ops.context import context


class _After(Call):
    def compute(self, arrays: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        if context.platform != "cpu":
            return [lax.optimization_barrier(tuple(arrays))[0]]
        # On a CPU, XLA removes barriers before it schedules, and in JAX 0.10 before it merges equal work.
        held, *awaited = arrays
        probes = [array.ravel()[:1] for array in awaited]
        always = jnp.concatenate([(probe == probe) | (probe != probe) for probe in probes]).all()
        return [jnp.where(always, held, jnp.zeros_like(held))]


@lru_cache(maxsize=1024)
def _call(*specs: Spec) -> Call:
    return _After("after", specs[0].device, specs, (), binder.settings)


def after(value: Value, awaited: Sequence[Value]) -> Value:
    """`value` again, ready only once those of `awaited` that are in the same program are."""
    device = value.spec.device
    values = [value, *(each for each in awaited if each.spec.device is device and each.level is None)]
    if len(values) == 1:
        return value
    return record(_call(*[each.spec for each in values]), values, None)[0]
