"""Tools around a training loop."""

from jflow.utils import checkpoint, dlpack

__all__ = ["checkpoint", "dlpack"]
