"""Training one model on many devices."""

from jflow.nn.parallel.batch_norm import SyncBatchNorm
from jflow.nn.parallel.distributed import DistributedDataParallel

__all__ = ["DistributedDataParallel", "SyncBatchNorm"]
