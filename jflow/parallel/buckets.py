"""Many gradients and buffers as a few arrays, which one launch sums over the ranks."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Sequence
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
from jflow.parallel.groups import ProcessGroup
from jflow.parallel.programs import AXIS, GroupProgram, settle

# Bytes. On a CPU, copying a larger array into a bucket and out again costs more than sending it by itself.
_ALONE_ON_CPU = 2**20


class Buckets:
    """Averages gradients, and copies the first rank's buffers, on one device.

    The parts that travel are the gradients, then the buffers, and last which gradients each rank has.
    Those in `alone` travel as they are, and each list in `joined` as one flat array.
    """

    def __init__(
        self, gradients: tuple[Spec, ...], buffers: tuple[Spec, ...], group: ProcessGroup, limit: float
    ) -> None:
        self.gradients, self.buffers, self.group = gradients, buffers, group
        first = (gradients or buffers)[0]
        self.device = first.device
        self.parts = parts = [*gradients, *buffers, Spec((len(gradients),), first.dtype, self.device)]
        large = min(limit, _ALONE_ON_CPU if self.device.type == "cpu" else math.inf)
        self.alone = [at for at, part in enumerate(parts[:-1]) if part.nbytes > large and part.dtype != bool]
        self.joined = fill(parts, sorted({*range(len(parts))}.difference(self.alone)), limit)
        flat = [
            Spec((sum(parts[at].size for at in each),), _summable(parts[each[0]].dtype), self.device)
            for each in self.joined
        ]
        # Two hosts trade arrays in one round, where Gloo's ring takes many. Each then adds them up in place,
        # and in the same pass halves the gradients that no bucket has had to copy.
        self.swaps = group.size() == 2 and self.device.jax.platform == "cpu"
        self.undivided = [at for at in self.alone if at < len(gradients) and self.swaps]
        sent = [*(parts[at] for at in self.alone), *flat]
        self._sum, self._add, self._unpack = _Sum(self, sent), _Add(self, sent), _Unpack(self, flat)
        self._packs = lru_cache(maxsize=64)(lambda present: _Pack(self, present))

    def pack(self, gradients: Sequence[Value | None], buffers: Sequence[Value]) -> list[Value]:
        """This rank's share. The caller should drop the gradients, or they are kept beside their copies."""
        call = self._packs(tuple(map(bool, gradients)))
        return record(call, [*filter(None, gradients), *buffers], None)

    def exchange(self, packed: list[Value]) -> tuple[list[Value], list[Value], Value]:
        """The mean gradients, the first rank's buffers, and for each gradient whether any rank had it.

        It empties `packed`, whose memory can then be used again.
        """
        sums = self._sum(packed)
        if self.swaps:
            sums = record(self._add, [*packed, *sums], None)
        packed.clear()
        *parts, used = record(self._unpack, sums[len(self.alone) :], None)
        for at, value in zip(self.alone, sums):
            parts.insert(at, value)
        return parts[: len(self.gradients)], parts[len(self.gradients) :], used


buckets_for = lru_cache(maxsize=256)(Buckets)


def fill(parts: Sequence[Spec], positions: Iterable[int], limit: float) -> list[list[int]]:
    """The `positions` of parts with elements, in buckets of one dtype, and of one part or `limit` bytes."""
    buckets: list[list[int]] = []
    latest: dict[np.dtype, list[int]] = {}
    room: dict[np.dtype, float] = {}
    for position in positions:
        if not (part := parts[position]).size:
            continue
        if part.dtype not in latest or part.nbytes > room[part.dtype]:
            latest[part.dtype], room[part.dtype] = [], limit
            buckets.append(latest[part.dtype])
        latest[part.dtype].append(position)
        room[part.dtype] -= part.nbytes
    return buckets


def _summable(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.uint8) if dtype.kind == "b" else dtype


class _Pack(Call):
    def __init__(self, buckets: Buckets, present: tuple[bool, ...]) -> None:
        given = [spec for spec, is_present in zip(buckets.gradients, present) if is_present]
        super().__init__("pack_gradients", buckets.device, [*given, *buckets.buffers], (), binder.settings)
        self.buckets, self.present = buckets, present

    def compute(self, arrays: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        buckets, given = self.buckets, iter(arrays)
        parts = [
            next(given) if is_present else jnp.zeros(spec.shape, spec.dtype)
            for spec, is_present in zip(buckets.gradients, self.present)
        ]
        # Dividing first keeps a sum of float16 gradients from overflowing.
        parts = [
            part if at in buckets.undivided else part / buckets.group.size() for at, part in enumerate(parts)
        ]
        parts += given if buckets.group.rank() == 0 else map(_neutral, given)
        parts.append(np.array(self.present, buckets.parts[-1].dtype))
        flat = [part.ravel().astype(_summable(part.dtype)) for part in parts]
        joined = [jnp.concatenate([flat[at] for at in members]) for members in buckets.joined]
        return [*(parts[at] for at in buckets.alone), *joined]


def _neutral(like: Any) -> Any:
    """Adding -0.0 changes no number, where adding 0.0 would change -0.0."""
    return jnp.full(like.shape, -0.0, like.dtype)


class _Add(Call):
    def __init__(self, buckets: Buckets, specs: list[Spec]) -> None:
        super().__init__("add_gradients", buckets.device, specs * 2, (), binder.settings)
        self.halved = len(buckets.undivided)  # which come first

    def compute(self, arrays: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        pairs = enumerate(zip(arrays, arrays[len(arrays) // 2 :]))
        return [own / 2 + other / 2 if at < self.halved else own + other for at, (own, other) in pairs]


class _Unpack(Call):
    def __init__(self, buckets: Buckets, inputs: Sequence[Spec]) -> None:
        super().__init__("unpack_gradients", buckets.device, inputs, (), binder.settings)
        self.buckets = buckets

    def compute(self, arrays: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        specs = self.buckets.parts
        parts = {at: jnp.zeros(spec.shape, spec.dtype) for at, spec in enumerate(specs) if not spec.size}
        for array, members in zip(arrays, self.buckets.joined):
            for at, end in zip(members, accumulate(specs[at].size for at in members)):
                spec = specs[at]
                parts[at] = lax.slice(array, [end - spec.size], [end]).reshape(spec.shape).astype(spec.dtype)
        *results, counts = (parts[at] for at in sorted(parts))
        return [*results, counts != 0]


class _Sum(Exchange):
    has_effects = True

    def __init__(self, buckets: Buckets, specs: Sequence[Spec]) -> None:
        super().__init__("average_gradients", buckets.device, specs, (), binder.settings)
        self.outputs, self.group = tuple(specs), buckets.group
        self.swaps = buckets.swaps
        layout = zlib.crc32(repr([buckets.parts, specs]).encode())  # ranks compare `what`
        self.what = self.group.describe(
            f"DistributedDataParallel's all_reduce({len(buckets.gradients)} gradients and "
            f"{len(buckets.buffers)} buffers on {self.device.type}, layout {layout:08x})"
        )

    @cached_property
    def program(self) -> GroupProgram:
        def run(*arrays: Any) -> Any:
            results = lax.ppermute(arrays, AXIS, [(0, 1), (1, 0)]) if self.swaps else lax.psum(arrays, AXIS)
            return *results, np.int32(0)

        inputs = [(spec.shape, spec.dtype) for spec in self.inputs]
        # Only this ever sees its inputs. But on a CPU, XLA works in place by first copying them all aside.
        donates = self.device.jax.platform != "cpu"
        return GroupProgram(run, inputs, self.device.type, self.group.ranks, donates=donates)

    def perform(self, values: list[Value]) -> list[Value]:
        program = self.program
        settle(values)
        arrays = [value.array for value in values]
        with together(
            self.what, self.group.ranks, first=program.is_new, inputs=arrays, timeout=self.group.timeout
        ) as wait:
            *results, token = program(*arrays)
            wait.lasts_until(token)
        return [Value.from_jax(result, self.device) for result in results]
