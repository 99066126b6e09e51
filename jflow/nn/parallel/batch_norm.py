"""Batch normalisation over a batch that is spread over the ranks."""

from __future__ import annotations

from typing import Any

from jflow.autograd import Function
from jflow.core import functions
from jflow.core.dtypes import dtype as DType
from jflow.core.tensor import Tensor, wrap
from jflow.engine import sites
from jflow.engine.devices import device as Device
from jflow.nn.modules.module import Module
from jflow.nn.modules.normalization import _BatchNorm
from jflow.parallel import collectives, comm
from jflow.parallel.groups import ProcessGroup, world
from jflow.parallel.redirection import redirection


class _SumOverRanks(Function):
    @staticmethod
    def forward(ctx: Any, group: ProcessGroup, layer: int, own: Tensor) -> Tensor:
        ctx.group, ctx.layer = group, layer
        token = sites.section.set(layer)
        try:
            return wrap(collectives.all_reduce([own._read()], "sum", group)[0])
        finally:
            sites.section.reset(token)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, None, _SumOverRanks.apply(ctx.group, -ctx.layer, grad)


class SyncBatchNorm(_BatchNorm):
    """Normalises each channel of (N, C, ...) over the batches of all ranks, which may differ in size.

    In training mode every rank of `process_group` must call it. Otherwise it sends nothing.
    """

    _ranks = (2, 3, 4, 5)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: ProcessGroup | None = None,
        device: Device | str | None = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)
        self.process_group = process_group

    def _normalized(self, input: Tensor, mean: Any, var: Any, count: Tensor | None) -> Tensor:
        if not self.training or (moments := self._moments(input)) is None:
            return super()._normalized(input, mean, var, count)
        return functions.batch_norm_by_parts(
            input, moments, self.weight, self.bias, mean, var, count, self.momentum, self.eps
        )

    def _moments(self, input: Tensor) -> Tensor | None:
        """A row for each part of the batch, or None if this is all of it."""
        if redirection.target is not None:  # the parts are on the devices of a mapped function
            rows: list[Any] = [None] * redirection.target.axis_size(self.process_group)
            comm.all_gather(rows, functions.batch_part_moments(input, 0, 1), group=self.process_group)
            return functions.cat(rows)
        if (group := self.process_group or world()).size() == 1:
            return None
        if group.rank() < 0:
            raise RuntimeError(
                f"only the ranks of its process_group, {list(group.ranks)}, can train this layer"
            )
        own = functions.batch_part_moments(input, group.rank(), group.size())
        return _SumOverRanks.apply(group, id(self), own)

    @classmethod
    def convert_sync_batchnorm(cls, module: Module, process_group: ProcessGroup | None = None) -> Any:
        """`module`, with this layer in place of each batch norm. They keep their tensors, hooks and mode."""
        twins: dict[Module, Module] = {}
        for each in module.modules():
            if isinstance(each, _BatchNorm):
                twin = twins[each] = object.__new__(cls)
                twin.__setstate__(vars(each) | {"process_group": process_group})
        for parent in list(module.modules()):
            for name, child in parent._modules.items():
                if child in twins:
                    twins.get(parent, parent).add_module(name, twins[child])
        return twins.get(module, module)
