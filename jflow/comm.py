"""Communication between ranks: `send`, `recv` and the collectives."""

# ruff: noqa: F401, F403
from jflow.parallel.comm import *
from jflow.parallel.permuting import ppermute
