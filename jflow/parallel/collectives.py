"""Collectives on values. Each is a program of its own, the same on every rank of its group."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from enum import StrEnum
from functools import cached_property, lru_cache, partial, reduce
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jflow.engine import launches
from jflow.engine.binding import binder
from jflow.engine.calls import Call
from jflow.engine.guard import together
from jflow.engine.recording import record
from jflow.engine.scope import lock, threads
from jflow.engine.stages import Exchange
from jflow.engine.values import Spec, Value
from jflow.ops.arrays import kind
from jflow.parallel.groups import ProcessGroup, world
from jflow.parallel.programs import AXIS, GroupProgram, as_bits, resident, settle


class ReduceOp(StrEnum):
    SUM = "sum"
    AVG = "avg"
    PRODUCT = "product"
    MIN = "min"
    MAX = "max"
    BAND = "band"
    BOR = "bor"
    BXOR = "bxor"


_KINDS = {"avg": "fc", "min": "bif", "max": "bif", "band": "bi", "bor": "bi", "bxor": "bi"}
_PAIRWISE: dict[str, Any] = {
    "sum": jnp.add, "product": jnp.multiply, "min": jnp.minimum, "max": jnp.maximum,
    "band": jnp.bitwise_and, "bor": jnp.bitwise_or, "bxor": jnp.bitwise_xor,
}  # fmt: skip


def checked_op(op: str, values: Sequence[Value]) -> str:
    if not isinstance(op, str) or op not in ReduceOp.__members__.values():
        raise ValueError(f"op must be a ReduceOp, or one of {', '.join(ReduceOp)}, not {op!r}")
    for value in values if op in _KINDS else ():
        if kind(value.spec.dtype) not in _KINDS[op]:
            raise RuntimeError(f"{op} cannot reduce a tensor of dtype {value.spec.dtype}; convert it first")
    return str(op)


def _sum(array: Any) -> Any:
    def by_swapping(own: Any) -> Any:
        """Two hosts exchange as many bytes as in Gloo's ring, but in one step."""
        return own + lax.ppermute(own, AXIS, [(0, 1), (1, 0)])

    in_a_ring = partial(lax.psum, axis_name=AXIS)
    if lax.axis_size(AXIS) > 2:
        return in_a_ring(array)
    return lax.platform_dependent(array, cpu=by_swapping, default=in_a_ring)


_NATIVE: dict[str, Any] = {
    "sum": _sum,
    "min": partial(lax.pmin, axis_name=AXIS),
    "max": partial(lax.pmax, axis_name=AXIS),
}


def _all_reduce(array: Any, op: str) -> Any:
    if op == "avg":  # float16 must shrink first, or the sum may overflow
        size = lax.axis_size(AXIS)
        return _sum(array / size) if array.dtype == np.float16 else _sum(array) / size
    if op not in _NATIVE or array.dtype == bool:
        return reduce(_PAIRWISE[op], _all_gather(array))
    if op == "sum" or kind(array.dtype) != "f":
        return _NATIVE[op](array)
    # Gloo and NCCL may drop a NaN, depending on whose it is.
    both = lax.pmax(jnp.stack([array if op == "max" else -array, jnp.isnan(array).astype(array.dtype)]), AXIS)
    return jnp.where(both[1] > 0, np.nan, both[0] if op == "max" else -both[0])


def _broadcast(array: Any, source: int) -> Any:
    """A sum of integers, of which all but one are 0, changes no bit."""
    if jnp.iscomplexobj(array):
        return lax.complex(*_broadcast(jnp.stack([array.real, array.imag]), source))
    bits = array.view(f"uint{8 * array.dtype.itemsize}")
    return _sum(jnp.where(lax.axis_index(AXIS) == source, bits, 0)).view(array.dtype)


def _all_gather(array: Any) -> Any:
    return lax.all_gather(as_bits(array), AXIS).view(array.dtype)


def _all_to_all(array: Any) -> Any:
    return lax.all_to_all(as_bits(array), AXIS, 0, 0).view(array.dtype)


def _reduce_scatter(array: Any, op: str) -> Any:
    if op == "avg":
        return lax.psum_scatter(array / lax.axis_size(AXIS), AXIS)
    if op == "sum" and array.dtype != bool:
        return lax.psum_scatter(array, AXIS)
    return reduce(_PAIRWISE[op], _all_to_all(array))


_UNGUARDED: Any = SimpleNamespace(guarded=False, outputs=[0])  # what a stream asks of a launch's variant


class Collective(Exchange):
    """`body(array, *details)` on each rank of `group`. Its result has `shape`."""

    has_effects = True

    def __init__(
        self, body: Any, details: tuple[Any, ...], spec: Spec, shape: tuple[int, ...], group: ProcessGroup
    ) -> None:
        super().__init__(body.__name__.lstrip("_"), spec.device, [spec], (), binder.settings)
        self.body, self.details, self.group = body, details, group
        self.outputs = (Spec(shape, spec.dtype, spec.device),)
        arguments = ", ".join([f"{spec} on {spec.device.type}", *map(str, details)])
        self.what = group.describe(f"{self.name}({arguments})")

    @cached_property
    def program(self) -> GroupProgram:
        def run(array: Any) -> tuple[Any, Any]:
            return self.body(array, *self.details), np.int32(0)  # nothing donates the second

        (spec,) = self.inputs
        return GroupProgram(run, [(spec.shape, spec.dtype)], self.device.type, self.group.ranks)

    def perform(self, values: list[Value]) -> list[Value]:
        settle(values)
        program, array = self.program, resident(values[0])
        members, timeout = self.group.ranks, self.group.timeout
        with together(self.what, members, first=program.is_new, inputs=array, timeout=timeout) as wait:
            made, token = program(array)
            wait.lasts_until(token)
        result = Value.from_jax(made, self.device)
        result.was_peeked = program.spare is not None
        with lock:
            result.launch = launches.stream_of(self.device).add(
                _UNGUARDED, threads.scope, [result], token, []
            )
            launches.throttle()
        return [result]


class _Barrier(Collective):
    def __init__(self, spec: Spec, group: ProcessGroup) -> None:
        super().__init__(_all_reduce, ("sum",), spec, spec.shape, group)
        self.name, self.what = "barrier", "barrier()"

    def perform(self, values: list[Value]) -> list[Value]:
        (result,) = super().perform(values)
        result.array.block_until_ready()
        return [result]


class _Pack(Call):
    def compute(self, arrays: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        return [jnp.concatenate([array.ravel() for array in arrays])]


class _Unpack(Call):
    def __init__(self, spec: Spec, shapes: Sequence[tuple[int, ...]]) -> None:
        super().__init__("unpack", spec.device, [spec], (), binder.settings)
        self.shapes = shapes

    def compute(self, arrays: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        if not arrays[0].size:
            return [jnp.zeros(shape, arrays[0].dtype) for shape in self.shapes]
        parts = jnp.split(arrays[0].ravel(), list(accumulate(map(math.prod, self.shapes)))[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, self.shapes)]


_interned = lru_cache(maxsize=1024)(lambda cls, *arguments: cls(*arguments))


@lru_cache(maxsize=1024)
def _packing(specs: tuple[Spec, ...]) -> tuple[Call, Call]:
    pack = _Pack("pack", specs[0].device, specs, (), binder.settings)
    return pack, _Unpack(pack.outputs[0], [spec.shape for spec in specs])


def _run(body: Any, details: tuple[Any, ...], value: Value, shape: Any, group: ProcessGroup) -> Value:
    if group.rank() < 0:
        raise RuntimeError(f"this rank is not in the group of ranks {list(group.ranks)}")
    if group.size() == 1 or not value.spec.size:
        return record(_interned(_Unpack, value.spec, (shape,)), [value], None)[0]
    return _interned(Collective, body, details, value.spec, shape, group)([value])[0]


def _each(body: Callable[..., Any], detail: Any, values: Sequence[Value], group: ProcessGroup) -> list[Value]:
    """A launch costs more than a copy does, so values of one dtype and device travel as one."""
    results = list(values)
    kinds: dict[Any, list[int]] = {}
    for position, value in enumerate(values if group.size() > 1 else ()):
        kinds.setdefault((value.spec.dtype, value.spec.device), []).append(position)
    for positions in kinds.values():
        chosen = [values[position] for position in positions]
        if len(chosen) == 1:
            done = [_run(body, (detail,), chosen[0], chosen[0].spec.shape, group)]
        else:
            pack, unpack = _packing(tuple(value.spec for value in chosen))
            (whole,) = record(pack, chosen, None)
            done = record(unpack, [_run(body, (detail,), whole, whole.spec.shape, group)], None)
        for position, result in zip(positions, done):
            results[position] = result
    return results


def all_reduce(values: Sequence[Value], op: str = "sum", group: ProcessGroup | None = None) -> list[Value]:
    """Each value, combined over the ranks. In a group of one, `values` themselves."""
    return _each(_all_reduce, checked_op(op, values), values, group or world())


def broadcast(values: Sequence[Value], src: int = 0, group: ProcessGroup | None = None) -> list[Value]:
    """The values of the job's rank `src`. In a group of one, `values` themselves."""
    group = group or world()
    return _each(_broadcast, group.index(src, "src"), values, group)


def all_gather(value: Value, group: ProcessGroup | None = None) -> Value:
    """Every rank's value, stacked."""
    group = group or world()
    return _run(_all_gather, (), value, (group.size(), *value.spec.shape), group)


def all_to_all(value: Value, group: ProcessGroup | None = None) -> Value:
    """`value` has a row for each rank. The result has each rank's row for this one."""
    return _run(_all_to_all, (), value, value.spec.shape, group or world())


def reduce_scatter(value: Value, op: str = "sum", group: ProcessGroup | None = None) -> Value:
    """`value` has a row for each rank. The result is this rank's row, combined over the ranks."""
    return _run(_reduce_scatter, (checked_op(op, [value]),), value, value.spec.shape[1:], group or world())


def barrier(group: ProcessGroup | None = None) -> None:
    """Wait until every rank has come here."""
    group, token = group or world(), Value.from_host(np.zeros(1, np.int32))
    if group.size() > 1:
        _interned(_Barrier, token.spec, group)([token])
