"""Groups of ranks, and the programs that they run together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jflow.engine import devices, launches, ranks, schedule
from jflow.engine.values import Value

AXIS = "ranks"


@dataclass(frozen=True)
class ProcessGroup:
    """Some of the job's ranks, in the order of their numbers within the group."""

    ranks: tuple[int, ...]

    def size(self) -> int:
        return len(self.ranks)

    def rank(self) -> int:
        """This process's number in the group, or -1."""
        own = ranks.identity().rank
        return self.ranks.index(own) if own in self.ranks else -1

    def index(self, rank: int, role: str) -> int:
        if rank not in self.ranks:
            raise ValueError(f"{role} must be one of the ranks {list(self.ranks)}, not {rank!r}")
        return self.ranks.index(rank)


def world() -> ProcessGroup:
    return _first(ranks.identity().size)


@cache
def _first(size: int) -> ProcessGroup:
    return ProcessGroup(tuple(range(size)))


class GroupProgram:
    """`body` on one device of each rank, where each has its own arrays and `AXIS` runs over the ranks.

    It must be the same program on every rank, donations included: JAX 0.12 hangs otherwise.
    """

    def __init__(
        self,
        body: Callable[..., Any],
        inputs: Sequence[tuple[tuple[int, ...], np.dtype]],
        device_type: str,
        members: Sequence[int],
        *,
        donates: bool = False,
    ) -> None:
        mesh = Mesh(np.array([devices.device_of_rank(device_type, rank) for rank in members]), (AXIS,))
        own = PartitionSpec()
        self.sharding = NamedSharding(mesh, own)
        mapped = jax.shard_map(body, mesh=mesh, in_specs=own, out_specs=own, check_vma=False)
        with jax.enable_x64(True):
            self.lowered = jax.jit(mapped, donate_argnums=range(len(inputs) * donates)).lower(
                *(jax.ShapeDtypeStruct(*each, sharding=self.sharding) for each in inputs)
            )
            self.executable = self.lowered.compile()
        self.is_new = True

    def spread(self, array: Any) -> Any:
        return jax.make_array_from_single_device_arrays(array.shape, self.sharding, [array])

    def __call__(self, *arrays: Any) -> list[Any]:
        self.is_new = False
        return [result.addressable_data(0) for result in self.executable(*map(self.spread, arrays))]


def settle(values: Sequence[Value]) -> None:
    """Launch the work that makes `values`, and raise here whatever went wrong with it."""
    for value in values:
        value.check()
    if any(value.graph is not None for value in values):
        schedule.compute(values)
    for value in values:
        launches.wait_for(value, only_checks=True)
        value.check()
