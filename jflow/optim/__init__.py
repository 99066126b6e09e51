"""Optimizers and learning-rate schedulers."""

from jflow.optim import lr_scheduler
from jflow.optim.adam import Adam, AdamW
from jflow.optim.optimizer import Optimizer
from jflow.optim.sgd import SGD
from jflow.optim.transformed import Optax

__all__ = ["SGD", "Adam", "AdamW", "Optax", "Optimizer", "lr_scheduler"]
