"""Collectives on values. Each is a program of its own, the same on every rank of its group."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jflow.engine.binding import binder
from jflow.engine.calls import Call
from jflow.engine.guard import together
from jflow.engine.recording import record
from jflow.engine.stages import Exchange
from jflow.engine.values import Spec, Value
from jflow.parallel.groups import AXIS, GroupProgram, ProcessGroup, settle, world


def _sum(array: Any) -> Any:
    return lax.psum(array, AXIS)


def _from(source: int, array: Any) -> Any:
    """A sum of integers, of which all but one are 0, changes no bit."""
    if jnp.iscomplexobj(array):
        return lax.complex(_from(source, array.real), _from(source, array.imag))
    bits = array.view(f"uint{8 * array.dtype.itemsize}")
    return _sum(jnp.where(lax.axis_index(AXIS) == source, bits, 0)).view(array.dtype)


def _reduced(op: str, array: Any) -> Any:
    if op in ("sum", "avg") and array.dtype != bool:
        return _sum(array) / lax.axis_size(AXIS) if op == "avg" else _sum(array)
    return lax.all_gather(array, AXIS).sum(0)


class Collective(Exchange):
    has_effects = True

    def __init__(self, name: str, body: Any, detail: Any, spec: Spec, group: ProcessGroup) -> None:
        super().__init__(name, spec.device, [spec], (), binder.settings)
        self.body, self.detail, self.group = body, detail, group
        self.outputs = (spec,)
        self.what = f"{name}({spec} on {spec.device.type}, {detail})"

    @cached_property
    def program(self) -> GroupProgram:
        (spec,) = self.inputs

        def run(array: Any) -> Any:
            return self.body(self.detail, array), np.int32(0)

        return GroupProgram(run, [(spec.shape, spec.dtype)], self.device.type, self.group.ranks)

    def perform(self, values: list[Value]) -> list[Value]:
        settle(values)
        (value,), program = values, self.program
        array = value.array if value.array is not None else self.device.put(value.host)
        with together(self.what, self.group.ranks, first=program.is_new, inputs=array) as wait:
            result, token = program(array)
            wait.lasts_until(token)
        return [Value.from_jax(result, self.device)]


_collective = lru_cache(maxsize=1024)(Collective)


class _Pack(Call):
    def compute(self, arrays: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        return [jnp.concatenate([array.ravel() for array in arrays])]


class _Unpack(Call):
    shapes: Sequence[tuple[int, ...]]

    def compute(self, arrays: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        parts = jnp.split(arrays[0], list(accumulate(map(math.prod, self.shapes)))[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, self.shapes)]


@lru_cache(maxsize=1024)
def _packing(specs: tuple[Spec, ...]) -> tuple[Call, Call]:
    pack = _Pack("pack", specs[0].device, specs, (), binder.settings)
    unpack = _Unpack("unpack", pack.device, pack.outputs, (), binder.settings)
    unpack.shapes = [spec.shape for spec in specs]
    return pack, unpack


def _each_kind(values: Sequence[Value], exchange: Callable[[Value], Value]) -> list[Value]:
    """A buffer costs more than a copy does, so values of one dtype and device travel as one."""
    kinds: dict[Any, list[int]] = {}
    for position, value in enumerate(values):
        if value.spec.size:
            kinds.setdefault((value.spec.dtype, value.spec.device), []).append(position)
    results = list(values)
    for positions in kinds.values():
        chosen = [values[position] for position in positions]
        pack, unpack = _packing(tuple(value.spec for value in chosen))
        done = record(unpack, [exchange(record(pack, chosen, None)[0])], None)
        for position, result in zip(positions, done):
            results[position] = result
    return results


def all_reduce(values: Sequence[Value], op: str = "sum", group: ProcessGroup | None = None) -> list[Value]:
    group = group or world()
    if group.size() == 1:
        return list(values)
    return _each_kind(
        values, lambda value: _collective("all_reduce", _reduced, op, value.spec, group)([value])[0]
    )


def broadcast(values: Sequence[Value], src: int = 0, group: ProcessGroup | None = None) -> list[Value]:
    group = group or world()
    source = group.index(src, "src")
    if group.size() == 1:
        return list(values)
    return _each_kind(
        values, lambda value: _collective("broadcast", _from, source, value.spec, group)([value])[0]
    )
