"""`ppermute`: a send and a receive in one, with a gradient."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from jflow.autograd import Function
from jflow.core.factories import zeros_like
from jflow.core.tensor import Tensor
from jflow.parallel import comm
from jflow.parallel.mesh_comm import checked_pairs
from jflow.parallel.redirection import redirectable

_TAG = 2**63 - 1  # keeps its messages apart from the user's own


class _BetweenRanks(Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, source: int | None, target: int | None) -> Tensor:
        ctx.back = target, source
        if target is not None:
            comm.send(input, target, tag=_TAG)
        if source is None:
            return zeros_like(input)
        return comm.recv(source, input.shape, input.dtype, input.device, tag=_TAG)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _BetweenRanks.apply(grad, *ctx.back), None, None


@redirectable
def ppermute(input: Tensor, pairs: Iterable[tuple[int, int]], *, group: Any = None) -> Tensor:
    """The `input` of the source that `pairs` of (source, destination) give this device or rank, or zeros.

    Gradients go back along the same pairs.
    """
    members = comm.member_of(group)
    if members is None:
        raise ValueError("only the ranks of a group can call ppermute on it")
    own, listed = members.rank(), checked_pairs(pairs, members.size())
    source = next((members.ranks[giver] for giver, taker in listed if taker == own), None)
    target = next((members.ranks[taker] for giver, taker in listed if giver == own), None)
    return _BetweenRanks.apply(comm.local(input), source, target)
