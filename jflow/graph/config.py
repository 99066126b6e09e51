"""A graph's `config`."""

from __future__ import annotations

from typing import Any

from jflow.core import dtypes
from jflow.graph.zero import Zero


class GraphConfig:
    def __init__(self) -> None:
        self.amp_dtype: dtypes.dtype | None = None
        self.accumulation_steps = 1
        self.zero: Zero | None = None

    def enable_amp(self, mode: bool = True, *, dtype: dtypes.dtype = dtypes.float16) -> None:
        """Run `build` under `autocast`."""
        if dtype not in (dtypes.float16, dtypes.bfloat16):
            raise ValueError(f"mixed precision takes float16 or bfloat16, not {dtype}")
        self.amp_dtype = dtype if mode else None

    def set_gradient_accumulation_steps(self, value: int) -> None:
        """Cut each call's batch into this many parts, and step once on the mean of their gradients."""
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"the number of accumulation steps must be an int of at least 1, not {value!r}")
        self.accumulation_steps = value

    def enable_zero(
        self, mode: bool = True, *, stage: int = 2, shard_min_size: int = 1024, shard_restore_level: int = 1
    ) -> None:
        """Split the optimizer's state over the devices; from stage 2 gradients too, and at 3 parameters.

        What would leave a device fewer than `shard_min_size` elements stays whole. `shard_restore_level` is
        a hint, since XLA decides when to gather.
        """
        if stage not in (1, 2, 3) or shard_min_size < 1:
            raise ValueError(
                f"stage is 1, 2 or 3 and shard_min_size at least 1, not {stage} and {shard_min_size}"
            )
        self.zero = Zero(stage, shard_min_size) if mode else None

    def _hint(self, *args: Any, **kwargs: Any) -> None:
        """A tuning hint for OneFlow's compiler. XLA makes this choice for itself."""

    allow_fuse_model_update_ops = allow_fuse_add_to_output = allow_fuse_cast_scale = _hint
    enable_cudnn_conv_heuristic_search_algo = enable_compress_memory = enable_straighten_algorithm = _hint
    enable_multi_tensor_update = enable_fused_model_update_cast = set_outputs_buffer_size = _hint
    enable_auto_parallel = enable_auto_parallel_ignore_user_sbp_config = _hint
    enable_auto_parallel_trunk_algo = enable_auto_parallel_sbp_collector = _hint
