"""Mixed precision: `autocast` chooses each op's dtype, and a scaler keeps small gradients from vanishing."""

from jflow.amp.casting import (
    autocast,
    custom_bwd,
    custom_fwd,
    get_autocast_dtype,
    is_autocast_available,
    is_autocast_enabled,
)
from jflow.amp.scaling import GradScaler, StaticGradScaler

__all__ = [
    "GradScaler", "StaticGradScaler", "autocast", "custom_bwd", "custom_fwd", "get_autocast_dtype",
    "is_autocast_available", "is_autocast_enabled",
]  # fmt: skip
