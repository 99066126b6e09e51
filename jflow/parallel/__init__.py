"""Many devices and many processes."""

# ruff: noqa: F401
from jflow.parallel.spawning import spawn
from jflow.parallel.supervisor import RankFailedError
from jflow.parallel.global_tensors import from_pieces
