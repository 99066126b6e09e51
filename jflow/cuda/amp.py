"""`jflow.amp` with the device type filled in."""

from __future__ import annotations

from functools import partial

from jflow.amp import GradScaler, casting
from jflow.core import dtypes

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd"]

custom_fwd = partial(casting.custom_fwd, device_type="cuda")
custom_bwd = partial(casting.custom_bwd, device_type="cuda")


class autocast(casting.autocast):
    """`jflow.autocast("cuda")`."""

    def __init__(
        self, enabled: bool = True, dtype: dtypes.dtype = dtypes.float16, cache_enabled: bool = True
    ) -> None:
        super().__init__("cuda", dtype, enabled, cache_enabled)
