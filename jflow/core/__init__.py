"""`Tensor`, and the functions derived from the kernels. These imports give `Tensor` its methods."""

from jflow.core import functions

# isort: split
from jflow.core import copying, exchange, factories, gradients, indexing, operators, overloads, random, views

# isort: split
from jflow.core import dlpack

__all__ = [
    "copying", "dlpack", "exchange", "factories", "functions", "gradients", "indexing", "operators",
    "overloads", "random", "views",
]  # fmt: skip
