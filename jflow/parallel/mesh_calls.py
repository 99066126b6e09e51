"""`lax` collectives as calls. Each is linear, and its gradient is another of them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from jax import lax

from jflow.engine.binding import binder
from jflow.engine.devices import CPU
from jflow.engine.levels import innermost
from jflow.engine.placements import placement
from jflow.engine.recording import record
from jflow.engine.tape import Edge, Node, Tracked
from jflow.engine.values import Spec
from jflow.parallel.mapped import Axes, MeshCall, axis_names

Pairs = tuple[tuple[int, int], ...]

KEPT_HISTORY = (
    "this gradient belongs to a tensor that was made inside shard_map or pmap, and kept; "
    "return it from the function, or detach() it"
)
_AGREEING = ("all_reduce", "average", "broadcast", "all_gather")
_TRANSPOSES = {
    "all_reduce": "all_reduce",
    "average": "average",
    "broadcast": "all_reduce",
    "all_gather": "reduce_scatter",
    "reduce_scatter": "all_gather",
    "all_to_all": "all_to_all",
    "ppermute": "ppermute",
}


def size_of(where: placement, axes: Axes) -> int:
    return math.prod(where.shape[axis] for axis in axes)


class _Index(MeshCall):
    def __init__(self, where: placement, axes: Axes) -> None:
        super().__init__("axis_index", CPU, [], (), binder.settings)
        self.axes, self.names = axes, axis_names(where, axes)
        self.outputs = (Spec((), np.dtype(np.int64), CPU),)

    def differs_along(self, inputs: Axes) -> Axes:
        return self.axes

    def compute(self, arrays: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        return [lax.axis_index(self.names).astype(np.int64)]


index_call = lru_cache(maxsize=256)(_Index)


class MeshCollective(MeshCall):
    """Where it takes or gives something for each device, that is a row."""

    def __init__(self, name: str, spec: Spec, where: placement, axes: Axes, pairs: Pairs) -> None:
        super().__init__(name, spec.device, [spec], (), binder.settings)
        self.placement, self.axes, self.pairs = where, axes, pairs
        shapes = {"all_gather": (size_of(where, axes), *spec.shape), "reduce_scatter": spec.shape[1:]}
        self.outputs = (Spec(shapes.get(name, spec.shape), spec.dtype, spec.device),)

    def differs_along(self, inputs: Axes) -> Axes:
        return inputs - self.axes if self.name in _AGREEING else inputs | self.axes

    def compute(self, arrays: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        (array,), names = arrays, axis_names(self.placement, self.axes)
        match self.name:
            case "broadcast" if array.dtype.kind != "c":  # all but one are 0, so their sum changes no bit
                return [lax.psum(array.view(f"uint{8 * array.dtype.itemsize}"), names).view(array.dtype)]
            case "all_reduce" | "broadcast":
                return [lax.psum(array, names)]
            case "average":  # float16 must shrink first, or the sum may overflow
                size = size_of(self.placement, self.axes)
                return [
                    lax.psum(array / size, names) if array.dtype == np.float16 else lax.pmean(array, names)
                ]
            case "all_gather":
                return [lax.all_gather(array, names)]
            case "reduce_scatter":
                return [lax.psum_scatter(array, names)]
            case "all_to_all":
                return [lax.all_to_all(array, names, 0, 0)]
        return [lax.ppermute(array, names, self.pairs)]

    @cached_property
    def transpose(self) -> MeshCollective:
        back = tuple((target, source) for source, target in self.pairs)
        return collective_call(_TRANSPOSES[self.name], self.outputs[0], self.placement, self.axes, back)

    def __call__(self, tracked: Tracked) -> Tracked:
        value, edge = tracked
        if (level := innermost([value])) is None:
            raise RuntimeError(KEPT_HISTORY)
        if not level.is_per_device:
            raise RuntimeError(f"{self.name} cannot be used inside {level.name}; call it on the whole result")
        return record(self, [value], None)[0], edge and (_CollectiveNode(self, edge), 0)


collective_call = lru_cache(maxsize=8192)(MeshCollective)


class _CollectiveNode(Node):
    is_pure = True

    def __init__(self, call: MeshCollective, edge: Edge) -> None:
        super().__init__([edge])
        self.call = call

    def name(self) -> str:
        return f"{self.call.name}_backward"

    def traits(self) -> Any:
        return self.call

    def backward(self, grads: list[Any], create_graph: bool, retain: bool) -> Iterable[Any]:
        return [self.call.transpose(grads[0])]
