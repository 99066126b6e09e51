"""Train a Flax block inside a jflow model with Optax, then a jflow block inside a Flax model.

python examples/flax_and_optax.py
"""

import numpy as np
import optax
from flax import nnx

import jflow as flow
from jflow import nn
from jflow.interop.flax import FromFlax, ToFlax

STEPS = 150


def spirals(count=256):
    """Two interleaved spirals, and which of them each point is on."""
    labels = np.arange(count) % 2
    radius = np.linspace(0.2, 1, count)
    angle = 6 * radius + np.pi * labels
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1).astype(np.float32), labels


def flax_inside_jflow(points, labels):
    rngs, device = nnx.Rngs(0), "cuda" if flow.cuda.is_available() else "cpu"
    block = nnx.Sequential(
        nnx.Linear(32, 32, rngs=rngs),
        nnx.BatchNorm(32, momentum=0.9, rngs=rngs),
        nnx.relu,
        nnx.Dropout(0.1, rngs=rngs),
    )
    model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), FromFlax(block), nn.Linear(32, 2)).to(device)
    transformation = optax.chain(optax.clip_by_global_norm(1.0), optax.inject_hyperparams(optax.adamw)(0.03))
    optimizer = flow.optim.Optax(model.named_parameters(), transformation)
    scheduler = flow.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

    @flow.oneflow_compile
    def step(x, y):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

    x, y = flow.tensor(points, device=device), flow.tensor(labels, device=device)
    for _ in range(STEPS):
        step(x, y)
        scheduler.step()
    return (model.eval()(x).argmax(1) == y).float().mean().item()


def jflow_inside_flax(points, labels):
    rngs = nnx.Rngs(0)
    block = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1))
    model = nnx.Sequential(
        nnx.Linear(2, 32, rngs=rngs), nnx.relu, ToFlax(block, rngs=rngs), nnx.Linear(32, 2, rngs=rngs)
    )
    optimizer = nnx.Optimizer(model, optax.adamw(optax.cosine_decay_schedule(0.03, STEPS)), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x, y):
        def loss(model):
            return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()

        optimizer.update(model, nnx.grad(loss)(model))

    for _ in range(STEPS):
        step(model, optimizer, points, labels)
    model.eval()
    return float((model(points).argmax(1) == labels).mean())


def main():
    flow.manual_seed(0)
    accuracies = flax_inside_jflow(*spirals()), jflow_inside_flax(*spirals())
    print("Flax inside jflow: {:.1%} accurate\njflow inside Flax: {:.1%} accurate".format(*accuracies))
    return accuracies


if __name__ == "__main__":
    main()
