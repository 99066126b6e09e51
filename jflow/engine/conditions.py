"""In-place updates that a flag on the device can call off, with no wait for its value."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import jax.numpy as jnp
import numpy as np

from jflow.engine import transfers
from jflow.engine.calls import Call
from jflow.engine.recording import record
from jflow.engine.scope import threads
from jflow.engine.values import Numbers, Spec, Value
from jflow.ops.bounds import JUST_FAILED, unless_failed
from jflow.ops.context import context


class Skippable(Call):
    """`call`, with a flag as its last input. To the kernel, a set flag looks like an earlier fault."""

    def __init__(self, call: Call) -> None:
        flag = Spec((), np.dtype(bool), call.device)
        super().__init__(call.name, call.device, [*call.inputs, flag], call.numbers, call.settings)
        self.call, self.updated = call, call.updated

    def compute(self, arrays: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        *inputs, skip = arrays
        before = context.fault
        context.fault = (jnp.where(skip, JUST_FAILED, before[0]), *before[1:])
        outputs = self.call.compute(inputs, numbers)
        if not context.guards:
            for position, at in enumerate(self.updated, -len(self.updated)):
                outputs[position] = unless_failed(outputs[position], inputs[at])
        context.fault = tuple(jnp.where(skip, old, new) for old, new in zip(before, context.fault))
        return outputs


_skippable = lru_cache(maxsize=256)(Skippable)


@contextmanager
def skipping_if(flag: Value) -> Iterator[None]:
    """In this block, an op with `State` arguments leaves them as they are if the bool `flag` is set."""
    outer, threads.skip = threads.skip, flag
    try:
        yield
    finally:
        threads.skip = outer


def record_unless(flag: Value, call: Call, values: list[Value], numbers: Numbers | None) -> list[Value]:
    call.outputs  # noqa: B018 - a bad call raises under its own name
    if flag.spec.device is not call.device:
        flag = transfers.move(flag, call.device)
    return record(_skippable(call), [*values, flag], numbers)
