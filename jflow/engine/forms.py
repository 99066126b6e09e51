"""The JAX array behind a global tensor. Its shards are the pieces that the sbp describes.

JAX has only even splits, so uneven pieces are padded to the largest. The terms of a partial sum are stacked
along a leading dimension. A program unpacks its inputs and packs its outputs, and its kernels see neither.
"""

from __future__ import annotations

from functools import cached_property, lru_cache
from itertools import combinations, product
from typing import Any

import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jflow.engine.placements import Sbps, broadcast, placement, split
from jflow.ops.arrays import namespace


def balanced(size: int, parts: int) -> list[int]:
    return [size // parts + (at < size % parts) for at in range(parts)]


class Form:
    def __init__(self, logical: tuple[int, ...], where: placement, sbps: Sbps) -> None:
        self.logical, self.placement, self.sbps = logical, where, sbps
        self.stacked = [axis for axis, each in enumerate(sbps) if each.kind in ("partial_sum", "first")]
        # For each dimension, the axes of the mesh that split it, and the sizes of its pieces.
        self.axes = [
            [axis for axis, each in enumerate(sbps) if each == split(dim)] for dim in range(len(logical))
        ]
        self.sizes = [self._sizes(size, axes) for size, axes in zip(logical, self.axes)]
        self.uneven = [dim for dim, sizes in enumerate(self.sizes) if min(sizes) < max(sizes)]
        self.is_plain = not (self.stacked or self.uneven)
        padded = [len(sizes) * max(sizes) for sizes in self.sizes]
        self.shape = (*(where.shape[axis] for axis in self.stacked), *padded)

    def _sizes(self, size: int, axes: list[int]) -> list[int]:
        sizes = [size]
        for axis in axes:
            sizes = [part for each in sizes for part in balanced(each, self.placement.shape[axis])]
        return sizes

    def _named(self, axes: list[list[int]]) -> NamedSharding:
        mesh = self.placement.mesh
        names = [tuple(mesh.axis_names[axis] for axis in each) or None for each in axes]
        return NamedSharding(mesh, PartitionSpec(*names))

    @cached_property
    def sharding(self) -> NamedSharding:
        return self._named([[axis] for axis in self.stacked] + self.axes)

    @cached_property
    def unpacked_sharding(self) -> NamedSharding:
        """Inside a program, where XLA allows uneven splits."""
        return self._named(self.axes)

    @cached_property
    def detour(self) -> NamedSharding | None:
        """The sharding inside a program, if a dimension is split by axes such as 2 and 3: only the first.

        From JAX 0.11, XLA aborts the process on some routes between such a split and another.
        """
        counts = [[self.placement.shape[axis] for axis in axes] for axes in self.axes]
        is_odd = any(max(pair) % min(pair) for each in counts for pair in combinations(each, 2))
        return self._named([axes[:1] for axes in self.axes]) if is_odd else None

    @cached_property
    def is_hidden(self) -> bool:
        """Whether XLA would not give its split to a result: uneven, over one device, or with a detour."""
        return bool(self.uneven or self.detour) or any(
            self.placement.shape[axis] == 1 for each in self.axes for axis in each
        )

    def piece_shape(self, rank: int) -> tuple[int, ...]:
        mesh = self.placement.shape
        place = np.unravel_index(self.placement.members.index(rank), mesh)
        return tuple(
            int(np.reshape(sizes, [mesh[axis] for axis in axes])[tuple(place[axis] for axis in axes)])
            for sizes, axes in zip(self.sizes, self.axes)
        )

    def _shifts(self, dim: int) -> list[tuple[int, Any, Any]]:
        """How to close the gaps between padded pieces: distances, and where elements leave and arrive.

        XLA exchanges a few rows between neighbours for a shift. For a gather, each device would take all.
        """
        sizes, shifts = np.array(self.sizes[dim]), []
        positions = np.flatnonzero(np.arange(sizes.max()) < sizes[:, None])
        gaps = positions - np.arange(len(positions))
        for distance in (1 << bit for bit in range(int(gaps.max()).bit_length())):
            leaving = np.zeros((len(sizes) * sizes.max(), *(1,) * (len(self.logical) - dim - 1)), bool)
            leaving[positions[gaps & distance > 0]] = True
            positions = positions - (gaps & distance)
            shifts.append((distance, leaving, np.roll(leaving, -distance, 0)))
        return shifts

    def pack(self, array: Any) -> Any:
        xp = namespace(array)
        for done, axis in enumerate(reversed(self.stacked)):
            count, dim = self.placement.shape[axis], self.sbps[axis].dim
            ones = (1,) * array.ndim
            owners: Any = 0
            if dim is not None:
                owners = np.repeat(np.arange(count), balanced(self.logical[dim], count))
                owners = owners.reshape(-1, *ones[done + dim + 1 :])
            array = xp.where(xp.arange(count).reshape(-1, *ones) == owners, array, xp.zeros((), array.dtype))
        for dim in self.uneven:
            at = len(self.stacked) + dim
            missing = self.shape[at] - self.logical[dim]
            array = xp.pad(array, [(0, missing * (each == at)) for each in range(array.ndim)])
            for distance, leaving, _ in reversed(self._shifts(dim)):
                array = xp.where(leaving, xp.roll(array, distance, at), array)
        return array

    def unpack(self, array: Any) -> Any:
        xp = namespace(array)
        for axis in self.stacked:
            array = array[0] if self.sbps[axis].kind == "first" else array.sum(0).astype(array.dtype)
        for dim in self.uneven:
            for distance, _, arriving in self._shifts(dim):
                array = xp.where(arriving, xp.roll(array, -distance, dim), array)
            array = array[(slice(None),) * dim + (slice(self.logical[dim]),)]
        return xp.asarray(array)

    def put(self, array: np.ndarray) -> Any:
        """The JAX array for a whole value that is on the host."""
        return self.placement.put(self.pack(array), self.sharding)


form_of = lru_cache(maxsize=8192)(Form)


@lru_cache(maxsize=8192)
def sbps_for(shape: tuple[int, ...], where: placement, sharding: Any) -> Sbps | None:
    """The sbp that means the same as XLA's `sharding`, if there is one."""
    choices = [broadcast, *map(split, range(len(shape)))]
    forms = (Form(shape, where, sbps) for sbps in product(choices, repeat=len(where.shape)))
    return next(
        (f.sbps for f in forms if f.is_plain and sharding.is_equivalent_to(f.sharding, len(shape))), None
    )
