"""ZeRO: each device keeps only its share of what data-parallel training would keep on all of them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from jflow.core.tensor import Tensor, compute
from jflow.engine.forms import form_of
from jflow.engine.placements import Sbps, broadcast, split

STATE, GRADIENTS, PARAMETERS = 1, 2, 3  # the stage from which each is split


class Zero(NamedTuple):
    stage: int
    smallest: int  # elements in a share

    def share_of(self, parameter: Tensor) -> Sbps | None:
        """Its sbp with one more split, along the first axis of its placement that has none."""
        if parameter.is_local:
            raise RuntimeError(
                "enable_zero splits state over a placement, but a parameter is local; "
                "call model.to_global(placement, jflow.sbp.broadcast) first"
            )
        where, sbps = parameter.placement, parameter.sbp
        axis = next((at for at, each in enumerate(sbps) if each == broadcast and where.shape[at] > 1), None)
        if axis is None or not parameter.ndim:
            return None
        count, sizes = where.shape[axis], form_of(parameter.shape, where, sbps).piece_shape(where.members[0])
        if math.prod(sizes) < count * self.smallest:
            return None

        def cost(dim: int) -> tuple[float, bool]:
            """The padding that it takes, and whether it is split already."""
            return -sizes[dim] % count / sizes[dim], split(dim) in sbps

        return (*sbps[:axis], split(min(range(len(sizes)), key=cost)), *sbps[axis + 1 :])

    def split_parameters(self, parameters: list[Tensor]) -> None:
        for parameter in parameters if self.stage >= PARAMETERS else ():
            if sbps := self.share_of(parameter):
                parameter.data = parameter.detach().to_global(sbp=sbps)
        compute(parameters)

    @contextmanager
    def splitting(self, what: int, parameters: Iterable[Tensor]) -> Iterator[None]:
        """In the block, `what` is made split. For a parameter that is split itself, it is so anyway."""
        is_due = what <= self.stage < PARAMETERS
        shares = {each._leaf: self.share_of(each) for each in parameters if is_due and each.requires_grad}
        try:
            for leaf, sbps in shares.items():
                leaf.sbps = sbps
            yield
        finally:
            for leaf in shares:
                leaf.sbps = None
