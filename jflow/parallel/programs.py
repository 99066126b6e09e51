"""Programs that several ranks run together, each on arrays of its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jflow.engine import devices, host_memory, launches, ranks, schedule
from jflow.engine.values import Value
from jflow.parallel import spares

AXIS = "ranks"
_WORTH_TUNING_MALLOC = 2**17  # bytes


class GroupProgram:
    """`body` on one device of each of `members`, over which `AXIS` runs. It maps arrays to a tuple of arrays.

    It must be the same program on every rank, donations included: JAX 0.12 hangs otherwise.
    """

    def __init__(
        self,
        body: Callable[..., Sequence[Any]],
        inputs: Sequence[tuple[tuple[int, ...], np.dtype]],
        device_type: str,
        members: Sequence[int],
        *,
        donates: bool = False,
    ) -> None:
        self.device = devices.device_of_rank(device_type, ranks.identity().rank)
        mesh = Mesh(np.array([devices.device_of_rank(device_type, rank) for rank in members]), (AXIS,))
        # Each array is a shard of a longer one: told that it was replicated, XLA could skip a reduction.
        # Messages only permute, and as replicas they can be passed straight from NumPy, which is quicker.
        self.count, split = (
            (1, PartitionSpec()) if device_type == "post" else (len(members), PartitionSpec(AXIS))
        )
        self.sharding = NamedSharding(mesh, split)

        def run(*arrays: Any) -> Sequence[Any]:
            return tuple(body(*(array.reshape(shape) for array, (shape, _) in zip(arrays, inputs))))

        with jax.enable_x64(True):
            given = [self._whole(*each) for each in inputs]
            mapped = partial(jax.shard_map, run, mesh=mesh, in_specs=split, check_vma=False)
            results = jax.eval_shape(mapped(out_specs=PartitionSpec()), *given)
            whole = mapped(out_specs=tuple(split if each.ndim else PartitionSpec() for each in results))
            shape, dtype = results[0].shape, results[0].dtype
            size = math.prod(shape) * dtype.itemsize if self.device.platform == "cpu" else 0
            is_large = size >= spares.LARGE and not donates
            self.spare = spares.Kind(shape, dtype, self.device) if is_large else None
            if self.spare is None:
                lowered = jax.jit(whole, donate_argnums=range(donates * len(given))).lower(*given)
            else:
                into = jax.jit(lambda _, *arrays: whole(*arrays), donate_argnums=0, keep_unused=True)
                lowered = into.lower(self._whole(shape, dtype), *given)
            self.executable = lowered.compile()
        if size >= _WORTH_TUNING_MALLOC:
            host_memory.keep_freed_blocks()
        self.is_new = True

    def _whole(self, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        return jax.ShapeDtypeStruct(self._joined(shape or (1,)), dtype, sharding=self.sharding)

    def _joined(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.count * shape[0], *shape[1:]

    def spread(self, array: Any) -> Any:
        """This rank's array, as its part of the program's input."""
        if not array.ndim:
            with jax.enable_x64(True):
                array = array.reshape(1)
        return jax.make_array_from_single_device_arrays(self._joined(array.shape), self.sharding, [array])

    def __call__(self, *arrays: Any) -> list[Any]:
        return self.launch(*map(self.spread, arrays))

    def launch(self, *spread: Any) -> list[Any]:
        self.is_new = False
        if self.spare is None:
            return [result.addressable_data(0) for result in self.executable(*spread)]
        room = self.spread(spares.take(self.spare))
        first, *others = (result.addressable_data(0) for result in self.executable(room, *spread))
        return [spares.lend(first), *others]


def as_bits(array: Any) -> Any:
    """XLA would widen a narrow float for the journey, which changes a NaN. NCCL has no booleans."""
    if array.dtype.itemsize > 2:
        return array
    return array.view(jnp.uint8 if array.dtype.itemsize == 1 else jnp.uint16)


def settle(values: Sequence[Value]) -> None:
    """Launch the work that makes `values`, and raise whatever went wrong with it, before anything leaves."""
    for value in values:
        value.check()
        if value.graph is not None:
            schedule.compute(values)
    for value in values:
        launches.wait_for(value, only_checks=True)
        value.check()
        value.snapshot().was_peeked = True  # so nothing writes to its buffer while it is under way


def resident(value: Value) -> Any:
    """The JAX array of a value that is not pending. It keeps it, as it would after a launch."""
    if value.array is None:
        value.array = value.spec.device.put(value.host)
    return value.array
