"""Many devices and many processes."""

# ruff: noqa: F401
from jflow.parallel.global_tensors import from_pieces
from jflow.parallel.mapping import axis_index, axis_size, pmap, shard_map
from jflow.parallel.spawning import spawn
from jflow.parallel.supervisor import RankFailedError
