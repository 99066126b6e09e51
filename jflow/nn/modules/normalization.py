"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jflow.core import factories
from jflow.core.dtypes import dtype as DType
from jflow.core.dtypes import int64
from jflow.core.tensor import Tensor
from jflow.engine.devices import device as Device
from jflow.nn import functional as F
from jflow.nn import init
from jflow.nn.modules.module import Module
from jflow.nn.parameter import Parameter, blank
from jflow.ops.arrays import InvalidArgument


class _Norm(Module):
    """Holds the scale and the shift that follow a normalisation."""

    weight: Parameter | None
    bias: Parameter | None

    def __init__(
        self, shape: Sequence[int], affine: bool, bias: bool, device: Device | str | None, dtype: DType | None
    ) -> None:
        super().__init__()
        self.register_parameter("weight", blank(shape, device, dtype) if affine else None)
        self.register_parameter("bias", blank(shape, device, dtype) if affine and bias else None)

    def reset_parameters(self) -> None:
        """Scale by 1 and shift by 0."""
        if self.weight is not None:
            init.ones_(self.weight)
        if self.bias is not None:
            init.zeros_(self.bias)


class _BatchNorm(_Norm):
    """With `momentum=None` the running statistics are plain averages over all batches."""

    _ranks: tuple[int, ...]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Device | str | None = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__((num_features,), affine, bias, device, dtype)
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        for name, shape, kind in (
            ("running_mean", (num_features,), dtype),
            ("running_var", (num_features,), dtype),
            ("num_batches_tracked", (), int64),
        ):
            buffer = factories.empty(shape, device=device, dtype=kind) if track_running_stats else None
            self.register_buffer(name, buffer)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        """Forget the batches seen so far."""
        if self.track_running_stats:
            init.zeros_(self.running_mean)
            init.ones_(self.running_var)
            init.zeros_(self.num_batches_tracked)

    def reset_parameters(self) -> None:
        """Scale by 1, shift by 0 and forget the batches seen so far."""
        self.reset_running_stats()
        super().reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim not in self._ranks:
            wanted = " or ".join(f"{rank}D" for rank in self._ranks)
            raise InvalidArgument(
                f"{type(self).__name__} expected {wanted} input, but got shape {tuple(input.shape)}"
            )
        mean, var, count = self.running_mean, self.running_var, None
        if self.training:
            if self.track_running_stats:
                count = self.num_batches_tracked
            else:
                mean = var = None
        return self._normalized(input, mean, var, count)

    def _normalized(self, input: Tensor, mean: Any, var: Any, count: Tensor | None) -> Tensor:
        from_batch = self.training or mean is None
        return F.batch_norm(
            input, mean, var, self.weight, self.bias, from_batch, self.momentum, self.eps, count
        )

    def extra_repr(self) -> str:
        return (
            f"{self.num_features}, {self._show_settings('eps', 'momentum', 'affine', 'track_running_stats')}"
        )


class BatchNorm1d(_BatchNorm):
    """Normalises each channel of (N, C) or (N, C, L) over the batch."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Normalises each channel of (N, C, H, W) over the batch."""

    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """Normalises each channel of (N, C, D, H, W) over the batch."""

    _ranks = (5,)


class GroupNorm(_Norm):
    """Normalises each group of channels, sample by sample."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Device | str | None = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(
                f"num_groups={num_groups} must be positive and divide num_channels={num_channels}"
            )
        super().__init__((num_channels,), affine, bias, device, dtype)
        self.num_groups, self.num_channels, self.eps, self.affine = num_groups, num_channels, eps, affine
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {self.num_channels}, {self._show_settings('eps', 'affine')}"


class _TrailingNorm(_Norm):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Device | str | None = None,
        dtype: DType | None = None,
    ) -> None:
        shape = tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
        super().__init__(shape, elementwise_affine, bias, device, dtype)
        self.normalized_shape, self.eps, self.elementwise_affine = shape, eps, elementwise_affine
        self.reset_parameters()

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, {self._show_settings('eps', 'elementwise_affine')}"


class LayerNorm(_TrailingNorm):
    """Normalises over the last dimensions, whose sizes are `normalized_shape`."""

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_TrailingNorm):
    """Divides by the root mean square of the last dimensions. `eps=None` means the dtype's own epsilon."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: Any = 1e-5,
        elementwise_affine: bool = True,
        device: Device | str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, False, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return F.rms_norm(input, self.normalized_shape, self.weight, self.eps)
