"""A call on each device's own values, as one call on global values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jflow.engine.binding import binder
from jflow.engine.calls import Call
from jflow.engine.forms import form_of
from jflow.engine.placements import Sbps, broadcast, placement, split
from jflow.engine.values import Spec
from jflow.ops.context import context

Axes = frozenset[int]  # of a placement


class Tiling:
    """How equal pieces make up a global value. Along the other axes than `axes`, the pieces are the same."""

    def __init__(self, where: placement, sbps: Sbps) -> None:
        self.placement, self.sbps = where, sbps
        self.axes: Axes = frozenset(axis for axis, each in enumerate(sbps) if each != broadcast)
        self.shared: Axes = frozenset(range(len(sbps))) - self.axes

    def count(self, dim: int) -> int:
        """How many pieces lie along a dimension."""
        return math.prod(size for size, each in zip(self.placement.shape, self.sbps) if each.dim == dim)

    def shard_shape(self, piece: Spec) -> tuple[int, ...]:
        return piece.shape or (1,) * bool(self.axes)

    def whole(self, piece: Spec) -> Spec:
        shape = tuple(size * self.count(dim) for dim, size in enumerate(self.shard_shape(piece)))
        return Spec(shape, piece.dtype, self.placement)

    def partition(self, whole: Spec) -> PartitionSpec:
        return form_of(whole.shape, self.placement, self.sbps).sharding.spec


tiling_of = cache(Tiling)


@cache
def differing_along(where: placement, axes: Axes) -> Tiling:
    """The tiling of an op's result."""
    return tiling_of(
        where, tuple(split(0) if axis in axes else broadcast for axis in range(len(where.shape)))
    )


def axis_names(where: placement, axes: Axes) -> tuple[str, ...]:
    return tuple(where.mesh.axis_names[axis] for axis in sorted(axes))


class Copy(Call):
    def compute(self, arrays: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        return list(arrays)


class MeshCall(Call):
    """It names axes of the mesh, so it can be traced only inside `Mapped`, and is told its outputs."""

    def differs_along(self, inputs: Axes) -> Axes:
        raise NotImplementedError


class Mapped(Call):
    """`call` in a `shard_map` of its own. XLA joins those of a program, and fuses across them."""

    def __init__(
        self, call: Call, where: placement, given: tuple[Tiling, ...], wanted: Tiling | None = None
    ) -> None:
        inputs = list(map(Tiling.whole, given, call.inputs))
        super().__init__(call.name, where, inputs, call.numbers, call.settings)
        self.call, self.placement, self.given = call, where, given
        self.axes: Axes = frozenset().union(*(tiling.axes for tiling in given))
        self.tilings = [wanted or differing_along(where, axes) for axes in self._output_axes()]
        self.sbps = [tiling.sbps for tiling in self.tilings]
        self.outputs = tuple(map(Tiling.whole, self.tilings, call.outputs))
        self.checks = call.checks

    def _output_axes(self) -> list[Axes]:
        call = self.call
        if isinstance(call, MeshCall):
            return [call.differs_along(self.axes)]
        if any(self.given[at].axes != self.axes for at in call.updated):
            return _follow(call, [tiling.axes for tiling in self.given])
        return [self.axes] * len(call.outputs)

    def compute(self, arrays: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        shared = PartitionSpec()
        mapped = jax.shard_map(
            self._on_each_device,
            mesh=self.placement.mesh,
            in_specs=(shared, list(map(Tiling.partition, self.given, self.inputs)), shared),
            out_specs=(shared, list(map(Tiling.partition, self.tilings, self.outputs))),
            check_vma=False,  # with the check, a gradient would be summed over the devices unasked
        )
        before = context.fault
        found, outputs = mapped(before, list(arrays), list(numbers))
        context.fault = found or before
        if found and self.axes:  # the kernel saw only its own device's fault, so the engine guards its writes
            context.guards = False
        return outputs

    def _on_each_device(self, fault: Any, shards: list[Any], numbers: list[Any]) -> tuple[Any, list[Any]]:
        call, context.fault = self.call, fault
        outputs = call.compute(
            [shard.reshape(spec.shape) for shard, spec in zip(shards, call.inputs)], numbers
        )
        shapes = map(Tiling.shard_shape, self.tilings, call.outputs)
        found = context.fault if context.checks else None
        if found and self.axes:
            faults = lax.all_gather(jnp.stack(found), axis_names(self.placement, self.axes))
            is_first = jnp.arange(len(faults)) == lax.argmax(faults[:, 0] != 0, 0, jnp.int32)
            found = tuple((faults * is_first[:, None]).sum(0))  # XLA would fuse an index into each update
        return found, list(map(jnp.reshape, map(jnp.asarray, outputs), shapes))


mapped_call = lru_cache(maxsize=16384)(Mapped)


@lru_cache(maxsize=8192)
def copy_call(spec: Spec) -> Call:
    call = Copy("copy", spec.device, [spec], (), binder.settings)
    call.outputs = (spec,)
    return call


def _follow(call: Call, inputs: list[Axes]) -> list[Axes]:
    """The axes of the inputs that each output comes from: a batch norm's count has none of the batch's."""
    fault = (jax.ShapeDtypeStruct((), np.int64),) * 3
    arrays = [jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in call.inputs]
    with jax.enable_x64(True):
        jaxpr = call.traced.trace(fault, arrays, [number() for number in call.numbers]).jaxpr.jaxpr
    axes = dict(zip(map(id, jaxpr.invars[len(fault) :]), inputs))
    for equation in jaxpr.eqns:
        found = frozenset[int]().union(*(axes.get(id(each), ()) for each in equation.invars))
        axes.update(dict.fromkeys(map(id, equation.outvars), found))
    return [axes.get(id(each), frozenset()) for each in jaxpr.outvars[-len(call.outputs) :]]
