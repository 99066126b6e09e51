"""Where a global tensor lives, and how it is spread there."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jflow.engine import devices, ranks

if TYPE_CHECKING:
    from jflow.engine.cache import Entry
    from jflow.engine.values import Value


@dataclass(frozen=True)
class sbp:
    """How a tensor lies along one axis of its placement: `split(dim)`, `broadcast` or `partial_sum`."""

    # Inside the engine, a partial sum with a `dim` has slices of that dimension for terms, padded with zeros.
    # With the kind "first", the first device's piece is the value, and the others' mean nothing.
    kind: str
    dim: int | None = None

    def __call__(self) -> sbp:
        return self

    def __repr__(self) -> str:
        return f"jflow.sbp.split(dim={self.dim})" if self.kind == "split" else f"jflow.sbp.{self.kind}"


Sbps = tuple[sbp, ...]  # one for each axis of a placement
broadcast, partial_sum, first = sbp("broadcast"), sbp("partial_sum"), sbp("first")


def split(dim: int | None = None, *, axis: int | None = None) -> sbp:
    """Each device holds a slice of `dim`. Where it does not divide, the earlier devices hold one more."""
    if (dim is None) == (axis is None):
        raise TypeError("split takes one dimension, as in split(0)")
    return sbp("split", operator.index(axis if dim is None else dim))  # type: ignore[arg-type]


class Network(Protocol):
    """What takes more than one program on one placement. `jflow.parallel` provides it."""

    def move(self, value: Value, target: devices.device, sbps: Sbps | None = None) -> Value: ...
    def read(self, value: Value) -> Any: ...
    def launch(self, entry: Entry, operands: dict[int, Any], is_fused: bool) -> None: ...


class placement(devices.device):
    """A mesh of devices, such as `placement("cuda", [0, 1])` or `placement("cuda", [[0, 1], [2, 3]])`.

    In a job, a rank is a process. In a process of its own, it is the number of a device.
    """

    is_global = True
    network: ClassVar[Network]
    shape: tuple[int, ...]
    members: tuple[int, ...]  # the ranks, row by row
    _meshes: ClassVar[dict[tuple[Any, ...], placement]] = {}

    def __new__(cls, type: str, ranks: Any) -> placement:
        if type not in ("cpu", "cuda"):
            raise ValueError(f"a placement's type is 'cpu' or 'cuda', not {type!r}")
        grid = np.array(ranks, object)
        members = tuple(grid.flat)
        if not (grid.ndim and members and all(isinstance(each, int | np.integer) for each in members)):
            raise ValueError(f"ranks must be a list of integers, or lists of equal length, not {ranks!r}")
        key = type, grid.shape, tuple(map(int, members)), _world_size() > 1
        if key not in cls._meshes:
            if min(members) < 0 or len(set(members)) < len(members):
                raise ValueError(f"ranks must be distinct and not negative, but they are {ranks!r}")
            self = object.__new__(cls)
            self.type, self.shape, self.members, self.spans_processes = key
            if self.spans_processes and max(members) >= _world_size():
                raise ValueError(
                    f"this job has the ranks 0 to {_world_size() - 1}, and no rank {max(members)}"
                )
            cls._meshes.setdefault(key, self)
        return cls._meshes[key]

    @classmethod
    def all(cls, type: str) -> placement:
        """Every rank of the job or, in a process of its own, every GPU or the one CPU."""
        if _world_size() > 1:
            return cls(type, range(_world_size()))
        return cls(type, range(max(len(devices.backend()["cuda"]), 1) if type == "cuda" else 1))

    def __reduce__(self) -> tuple[Any, ...]:
        return placement, (self.type, self.ranks.tolist())

    def __repr__(self) -> str:
        return f'jflow.placement(type="{self.type}", ranks={self.ranks.tolist()})'

    __str__ = __repr__

    @property
    def ranks(self) -> np.ndarray:
        return np.reshape(self.members, self.shape)

    @cached_property
    def everywhere(self) -> Sbps:
        return (broadcast,) * len(self.shape)

    @cached_property
    def held(self) -> tuple[int, ...]:
        """The ranks whose pieces this process holds."""
        own = ranks.identity().rank
        return tuple(rank for rank in self.members if rank == own or not self.spans_processes)

    def device_of(self, rank: int) -> devices.device:
        """Where this process keeps that rank's piece, as a local tensor."""
        return devices.device(self.type, None if self.spans_processes else rank)

    def of_type(self, type: str) -> placement:
        """The same ranks on devices of another type. Where there are too few, as of CPUs, the first alone."""
        fits = self.spans_processes or max(self.members) < len(_own_devices(type))
        return placement(type, self.ranks if fits else np.zeros((1,) * len(self.shape), int))

    def sbps(self, given: sbp | Sequence[sbp], ndim: int) -> Sbps:
        """What the user gave as `sbp`, checked for a tensor of `ndim` dimensions."""
        listed = tuple(given) if isinstance(given, list | tuple) else (given,)
        if not all(isinstance(each, sbp) for each in listed):
            raise TypeError(f"sbp takes sbp.split(dim), sbp.broadcast or sbp.partial_sum, not {given!r}")
        if len(listed) != len(self.shape):
            raise ValueError(f"{self} needs {len(self.shape)} sbp, one for each axis, but got {given!r}")
        for each in listed:
            if each.dim is not None and not -ndim <= each.dim < ndim:
                raise IndexError(f"{each} does not fit a tensor of {ndim} dimensions")
        return tuple(each if each.dim is None else sbp(each.kind, each.dim % ndim) for each in listed)

    @cached_property
    def mesh(self) -> Mesh:
        """The JAX mesh. The first use starts the backend."""
        if self.spans_processes:
            found = [devices.device_of_rank(self.type, rank) for rank in self.members]
        elif self.type == "cuda":
            found = [devices.device("cuda", rank).jax for rank in self.members]
        elif max(self.members) < len(hosts := _own_devices("cpu")):
            found = [hosts[rank] for rank in self.members]
        else:
            count = max(self.members) + 1
            raise RuntimeError(
                f"{self} needs {count} ranks, and this process has {len(hosts)} CPU devices. "
                f"Start a job with python -m jflow.distributed.launch --nproc_per_node {count}, "
                f"or set JFLOW_VIRTUAL_DEVICES={count}"
            )
        names = tuple(f"axis{at}" for at in range(len(self.shape)))
        return Mesh(np.array(found).reshape(self.shape), names, (AxisType.Auto,) * len(names))

    @cached_property
    def jax(self) -> Any:
        """One JAX device of this process, which tells the platform and how much memory there is."""
        return next(iter(self.mesh.local_devices), None) or devices.device(self.type).jax

    @cached_property
    def sharding(self) -> Any:
        return NamedSharding(self.mesh, PartitionSpec())

    def put(self, array: Any, sharding: Any = None) -> Any:
        """A JAX array from a NumPy one that every rank has. Each takes its part, and none communicates."""
        array = np.asarray(array)
        with jax.enable_x64(True), jax.ensure_compile_time_eval():
            return jax.make_array_from_callback(
                array.shape, sharding or self.sharding, lambda index: np.array(array[index]), array.dtype
            )


def _world_size() -> int:
    return ranks.identity().size


def _own_devices(type: str) -> list[Any]:
    found = devices.backend()[type]
    return jax.devices("cpu") if found and type == "cpu" else found
