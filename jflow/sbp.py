"""How a global tensor lies along an axis of its placement."""

from jflow.engine.placements import broadcast, partial_sum, sbp, split

__all__ = ["broadcast", "partial_sum", "sbp", "split"]
