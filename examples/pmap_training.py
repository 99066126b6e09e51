"""A data-parallel training step as one program on all the GPUs of a process.

Without GPUs: JFLOW_VIRTUAL_DEVICES=8 python -m examples.pmap_training
"""

from collections.abc import Callable

import jflow as flow
from jflow import nn


def make_step(model: nn.Module, optimizer: flow.optim.Optimizer) -> Callable[..., flow.Tensor]:
    """An ordinary step. On one device its collectives do nothing, and under `pmap` they average."""

    def step(inputs: flow.Tensor, labels: flow.Tensor) -> flow.Tensor:
        loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        for parameter in model.parameters():
            flow.comm.all_reduce(parameter.grad, op="avg")
        optimizer.step()
        optimizer.zero_grad()
        flow.comm.all_reduce(loss, op="avg")
        return loss

    return step


def train(devices: int | None, steps: int = 20) -> tuple[list[float], nn.Module]:
    """The losses and the model, on that many devices or, with None, without `pmap`."""
    flow.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 10)).to("cuda")
    teacher = flow.randn(32, 10)
    step = make_step(model, flow.optim.SGD(model.parameters(), lr=0.2, momentum=0.9))
    if devices:
        step = flow.parallel.pmap(step, out_dims=None)  # every device ends with the same loss
    losses = []
    for _ in range(steps):
        inputs = flow.randn(256, 32)
        labels = (inputs @ teacher).argmax(1)
        if devices:
            inputs, labels = inputs.view(devices, -1, 32), labels.view(devices, -1)
        losses.append(step(inputs.to("cuda"), labels.to("cuda")).item())
    return losses, model


def main() -> None:
    devices = flow.cuda.device_count()
    for alone, together in zip(train(None)[0], train(devices)[0]):
        print(f"loss on 1 device {alone:.5f}, on {devices} devices {together:.5f}")


if __name__ == "__main__":
    main()
