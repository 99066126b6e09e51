"""Tools around a training loop."""

from jflow.utils import checkpoint

__all__ = ["checkpoint"]
