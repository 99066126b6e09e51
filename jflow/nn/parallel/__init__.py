"""Training one model on many devices."""

from jflow.nn.parallel.batch_norm import SyncBatchNorm
from jflow.nn.parallel.data_parallel import DataParallel
from jflow.nn.parallel.distributed import DistributedDataParallel

__all__ = ["DataParallel", "DistributedDataParallel", "SyncBatchNorm"]
