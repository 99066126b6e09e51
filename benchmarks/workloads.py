"""The loops that are timed, each written once for both libraries.

A workload is a generator. It yields once when it is set up, and then each iteration's results for ever.
jflow drops work that nothing can reach, so a result is either read, or kept until `synchronize` returns.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import count, cycle
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks import models
from benchmarks.modes import Function, Mode

Shape = tuple[int, ...]
Iterations = Iterator[tuple[Any, ...]]


def synchronize(lib: ModuleType, device: str) -> None:
    """Run and wait for everything that has been asked for."""
    if lib.__name__ == "jflow":
        lib.synchronize()
    elif device == "cuda":
        lib.cuda.synchronize()


def with_seeded_weights(lib: ModuleType, model: Any, device: str) -> Any:
    """Give `model` weights drawn by NumPy, which are the same under both libraries."""
    rng = np.random.default_rng(0)
    with lib.no_grad():
        for name, parameter in sorted(model.named_parameters()):
            shape = tuple(parameter.shape)
            if len(shape) > 1:
                weights = rng.standard_normal(shape, "float32") * math.sqrt(2 / math.prod(shape[1:]))
                parameter.copy_(lib.tensor(weights))
            elif name.endswith("bias"):
                parameter.zero_()
            elif name.endswith("bn3.weight"):
                # Weak residual branches keep an untrained ResNet from magnifying rounding differences.
                parameter.fill_(0.1)
    return model.to(device)


def normal(lib: ModuleType, shape: Shape, device: str, seed: int) -> Any:
    """Standard normal float32 data."""
    return lib.tensor(np.random.default_rng(seed).standard_normal(shape, "float32"), device=device)


def labelled(lib: ModuleType, shape: Shape, classes: int, device: str, seed: int) -> tuple[Any, Any]:
    """A batch of random inputs and their random labels."""
    labels = np.random.default_rng(seed).integers(classes, size=shape[0])
    return normal(lib, shape, device, seed), lib.tensor(labels, device=device)


def train(
    lib: ModuleType,
    device: str,
    shape: Shape,
    *,
    model: str,
    classes: int,
    from_host: bool = False,
    ddp: bool = False,
) -> Iterations:
    """SGD with momentum, the loss read at every step. With `ddp`, each rank has batches of its own."""
    network = with_seeded_weights(lib, getattr(models, model)(lib), device)
    seeds = [seed + 2 * lib.distributed.get_rank() if ddp else seed for seed in (1, 2)]
    network = lib.nn.parallel.DistributedDataParallel(network) if ddp else network
    optimizer = lib.optim.SGD(network.parameters(), lr=0.001, momentum=0.9)
    batches = [labelled(lib, shape, classes, "cpu" if from_host else device, seed) for seed in seeds]
    yield ()
    for x, y in cycle(batches):
        optimizer.zero_grad()
        loss = lib.nn.functional.cross_entropy(network(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
        yield (loss.item(),)


def accumulate(
    lib: ModuleType, device: str, shape: Shape, *, layers: int, heads: int, width: int
) -> Iterations:
    """An AdamW step of a GPT over `shape[0]` batches, each fetched between a forward and its backward."""
    accumulation, batch, context = shape
    vocabulary = 65
    gpt = models.gpt(lib, vocabulary=vocabulary, context=context, layers=layers, heads=heads, width=width)
    gpt = with_seeded_weights(lib, gpt, device)
    optimizer = lib.optim.AdamW(gpt.parameters(), lr=0.001, weight_decay=0.1)
    rng = np.random.default_rng(1)
    text = rng.integers(vocabulary, size=100_000)

    def fetch() -> tuple[Any, Any]:
        starts = rng.integers(len(text) - context, size=batch)
        x = lib.stack([lib.from_numpy(text[start : start + context]) for start in starts])
        y = lib.stack([lib.from_numpy(text[start + 1 : start + 1 + context]) for start in starts])
        return x.to(device), y.to(device)

    x, y = fetch()
    yield ()
    while True:
        optimizer.zero_grad()
        for _ in range(accumulation):
            loss = lib.nn.functional.cross_entropy(gpt(x).view(-1, vocabulary), y.view(-1)) / accumulation
            x, y = fetch()
            loss.backward()
        lib.nn.utils.clip_grad_norm_(gpt.parameters(), 1.0)
        optimizer.step()
        yield (loss.item(),)


def evaluate(lib: ModuleType, device: str, shape: Shape) -> Iterations:
    """ResNet-50's loss and accuracy over `shape[0]` batches, read once at the end."""
    network = with_seeded_weights(lib, models.resnet50(lib), device).eval()
    batches = [labelled(lib, shape[1:], 1000, device, seed) for seed in range(shape[0])]
    yield ()
    while True:
        loss, correct = 0, 0
        with lib.no_grad():
            for x, y in batches:
                logits = network(x)
                loss += lib.nn.functional.cross_entropy(logits, y)
                correct += (logits.argmax(1) == y).sum()
        yield loss.item(), correct.item()


def softmax(lib: ModuleType, device: str, shape: Shape) -> Iterations:
    """Softmax over the last dim and its gradient, both kept."""
    x = normal(lib, shape, device, 1).requires_grad_()
    upstream = normal(lib, shape, device, 2)
    yield ()
    while True:
        x.grad = None
        y = lib.softmax(x, dim=-1)
        y.backward(upstream)
        synchronize(lib, device)
        yield y, x.grad


def cast(lib: ModuleType, device: str, shape: Shape) -> Iterations:
    """`copy_` from float32 into float16 on one device."""
    sources = [normal(lib, shape, device, seed) for seed in (1, 2)]
    target = lib.zeros(shape, dtype=lib.float16, device=device)
    yield ()
    for source in cycle(sources):
        target.copy_(source)
        synchronize(lib, device)
        yield (target,)


def upload(lib: ModuleType, device: str, shape: Shape) -> Iterations:
    """`copy_` from the host, then an increment on the device, which needs the data to have arrived."""
    sources = [normal(lib, shape, "cpu", seed) for seed in (1, 2)]
    target = lib.zeros(shape, device=device)
    yield ()
    for source in cycle(sources):
        target.copy_(source)
        target += 1
        synchronize(lib, device)
        yield (target,)


def download(lib: ModuleType, device: str, shape: Shape) -> Iterations:
    """`copy_` to the host, after an increment on the device: JAX fetches an unchanged array only once."""
    source, target = normal(lib, shape, device, 1), lib.zeros(shape)
    yield ()
    while True:
        source += 1
        target.copy_(source)
        synchronize(lib, device)
        yield (target,)


def round_trip(lib: ModuleType, device: str, shape: Shape) -> Iterations:
    """Rank 0 sends a tensor to rank 1, which sends it back."""
    dist, rank = lib.distributed, lib.distributed.get_rank()
    sources = [normal(lib, shape, device, seed) for seed in (1, 2)] if rank == 0 else [None]
    target = lib.zeros(shape, device=device)
    yield ()
    for source in cycle(sources):
        if rank == 0:
            dist.send(source, 1)
            dist.recv(target, 1)
        else:
            dist.recv(target, 0)
            dist.send(target, 0)
        synchronize(lib, device)
        yield (target,)


def all_reduce(lib: ModuleType, device: str, shape: Shape) -> Iterations:
    """A sum over the ranks, in place. It reaches infinity in time, which takes no longer to add."""
    tensor = normal(lib, shape, device, lib.distributed.get_rank())
    yield ()
    while True:
        lib.distributed.all_reduce(tensor)
        synchronize(lib, device)
        yield (tensor,)


def drift(lib: ModuleType, device: str, shape: Shape) -> Iterations:
    """An MLP step with a new learning rate and a new slice each time, and a total that is never read."""
    batch, features = shape
    network = with_seeded_weights(lib, models.mlp(lib), device)
    optimizer = lib.optim.SGD(network.parameters(), lr=0.01, momentum=0.9)
    inputs, labels = labelled(lib, (100 * batch, features), 10, device, 1)
    total = lib.zeros((), device=device)
    yield ()
    for step in count():
        optimizer.param_groups[0]["lr"] = 0.01 / math.sqrt(1 + step)
        start = 7 * step % (len(inputs) - batch)
        optimizer.zero_grad()
        logits = network(inputs[start : start + batch])
        loss = lib.nn.functional.cross_entropy(logits, labels[start : start + batch])
        loss.backward()
        optimizer.step()
        total += loss.detach()
        yield (loss,)


def train_compiled(
    lib: ModuleType, device: str, shape: Shape, mode: Mode, *, model: str, classes: int, whole: bool = True
) -> Iterations:
    """The loop of `train`, with the whole step compiled, or else only the model."""
    network = mode.lay_out(with_seeded_weights(lib, getattr(models, model)(lib), device))
    batches = [tuple(map(mode.lay_out, labelled(lib, shape, classes, device, seed))) for seed in range(4)]
    optimizer = mode.optimizer(lib.optim.SGD, network.parameters(), lr=0.001, momentum=0.9)
    yield ()
    forward = network if whole else mode.module(network)

    def loss_of(x: Any, y: Any) -> Any:
        return lib.nn.functional.cross_entropy(forward(x), y)

    step = mode.step(_step(mode.loss(loss_of), optimizer)) if whole else _step(loss_of, optimizer)
    for x, y in cycle(batches):
        yield (step(x, y).item(),)


def train_gpt_compiled(
    lib: ModuleType, device: str, shape: Shape, mode: Mode, *, layers: int, heads: int, width: int
) -> Iterations:
    """A compiled AdamW step of a GPT under bfloat16 autocast, the loss read at every step."""
    batch, context = shape
    vocabulary = 65
    sizes = {"vocabulary": vocabulary, "context": context, "layers": layers, "heads": heads, "width": width}
    gpt = with_seeded_weights(lib, models.gpt(lib, fused_attention=True, **sizes), device)
    optimizer = mode.optimizer(lib.optim.AdamW, gpt.parameters(), lr=0.0001, weight_decay=0.1)
    texts = np.random.default_rng(1).integers(vocabulary, size=(4, batch, context + 1))
    batches = [
        [lib.tensor(part.copy(), device=device) for part in (text[:, :-1], text[:, 1:])] for text in texts
    ]
    yield ()

    def loss_of(x: Any, y: Any) -> Any:
        with lib.autocast(device, dtype=lib.bfloat16):
            return lib.nn.functional.cross_entropy(gpt(x).view(-1, vocabulary), y.view(-1))

    step = mode.step(_step(mode.loss(loss_of), optimizer))
    for x, y in cycle(batches):
        yield (step(x, y).item(),)


def infer_compiled(lib: ModuleType, device: str, shape: Shape, mode: Mode, *, model: str) -> Iterations:
    """A compiled model's logits, brought to the host at every step."""
    network = mode.lay_out(with_seeded_weights(lib, getattr(models, model)(lib), device)).eval()
    batches = [mode.lay_out(normal(lib, shape, device, seed)) for seed in range(4)]
    yield ()
    compiled = mode.module(network)
    for x in cycle(batches):
        with lib.no_grad():
            logits = compiled(x)
        yield (logits.cpu().numpy(),)


def _step(loss_of: Function, optimizer: Any) -> Function:
    def step(x: Any, y: Any) -> Any:
        optimizer.zero_grad()
        loss = loss_of(x, y)
        loss.backward()
        optimizer.step()
        return loss

    return step
