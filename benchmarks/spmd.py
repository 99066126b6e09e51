"""One process on 8 devices: jflow's examples, each beside the same program in hand-written JAX.

`lib` is the module `jflow` or the module `jax`.
"""

from __future__ import annotations

import math
from functools import partial
from itertools import cycle, pairwise
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.workloads import Iterations, Shape

DEVICES = 8
PMAP_SHAPE = (1024, 784, 1024, 1024, 10)  # the whole batch, then the widths of an MLP
ATTENTION_SHAPE = (1, 4, 2048, 64)  # batch, heads, tokens, width
_RATE, _MOMENTUM = 0.01, 0.9


def pmap_step(lib: ModuleType, device: str, shape: Shape) -> Iterations:
    """SGD with momentum on batches that are on the devices already, the loss read at every step."""
    rng, (rows, *widths) = np.random.default_rng(0), shape
    layers = [
        (rng.standard_normal((after, before), "float32") * math.sqrt(2 / before), np.zeros(after, "float32"))
        for before, after in pairwise(widths)
    ]
    each = DEVICES, rows // DEVICES
    batches = [
        (rng.standard_normal((*each, widths[0]), "float32"), rng.integers(widths[-1], size=each))
        for _ in range(2)
    ]
    return (_pmap_in_jflow if lib.__name__ == "jflow" else _pmap_in_jax)(lib, layers, batches)


def _pmap_in_jflow(flow: ModuleType, layers: list[Any], batches: list[Any]) -> Iterations:
    from examples.pmap_training import make_step

    modules = []
    for weight, bias in layers:
        modules += [flow.nn.Linear(*weight.shape[::-1]), flow.nn.ReLU()]
        modules[-2].load_state_dict({"weight": weight, "bias": bias})
    model = flow.nn.Sequential(*modules[:-1]).to("cuda")
    optimizer = flow.optim.SGD(model.parameters(), lr=_RATE, momentum=_MOMENTUM)
    step = flow.parallel.pmap(make_step(model, optimizer), out_dims=None)
    spread = partial(flow.tensor, placement=flow.placement("cuda", range(DEVICES)), sbp=flow.sbp.split(0))
    batches = [tuple(map(spread, batch)) for batch in batches]
    yield ()
    for batch in cycle(batches):
        yield (step(*batch).item(),)


def _pmap_in_jax(jax: ModuleType, layers: list[Any], batches: list[Any]) -> Iterations:
    jnp, spec = jax.numpy, jax.sharding.PartitionSpec
    mesh = jax.sharding.Mesh(jax.devices()[:DEVICES], ("devices",))

    def loss_of(layers: Any, x: Any, labels: Any) -> Any:
        for weight, bias in layers[:-1]:
            x = jax.nn.relu(x @ weight.T + bias)
        logits = x @ layers[-1][0].T + layers[-1][1]
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()

    @partial(jax.jit, donate_argnums=0)
    @partial(jax.shard_map, mesh=mesh, in_specs=(spec(), spec("devices")), out_specs=spec(), check_vma=False)
    def step(state: Any, batch: Any) -> Any:
        (layers, velocities), (x, labels) = state, batch
        loss, grads = jax.lax.pmean(jax.value_and_grad(loss_of)(layers, x[0], labels[0]), "devices")
        velocities = jax.tree.map(lambda velocity, grad: _MOMENTUM * velocity + grad, velocities, grads)
        layers = jax.tree.map(lambda weight, velocity: weight - _RATE * velocity, layers, velocities)
        return (layers, velocities), loss

    state = jax.device_put((layers, jax.tree.map(np.zeros_like, layers)), jax.NamedSharding(mesh, spec()))
    batches = jax.device_put(batches, jax.NamedSharding(mesh, spec("devices")))
    yield ()
    for batch in cycle(batches):
        state, loss = step(state, batch)
        yield (float(loss),)


def ring_attention(lib: ModuleType, device: str, shape: Shape) -> Iterations:
    """The forward and backward pass. What is read is the mean square of the output and of each gradient."""
    inputs = list(np.random.default_rng(0).standard_normal((3, *shape), "float32"))
    return (_ring_in_jflow if lib.__name__ == "jflow" else _ring_in_jax)(lib, inputs)


def _ring_in_jflow(flow: ModuleType, inputs: list[Any]) -> Iterations:
    from examples.ring_attention import attention_on

    placement = flow.placement("cuda", range(DEVICES))
    attention = attention_on(placement)
    inputs = [flow.tensor(x, placement=placement, sbp=flow.sbp.split(2), requires_grad=True) for x in inputs]
    yield ()
    while True:
        output = attention(*inputs)
        grads = flow.autograd.grad(output.square().sum(), inputs)
        squares = flow.stack([each.detach().square().mean() for each in (output, *grads)])
        del output, grads
        yield (squares.numpy(),)


def _ring_in_jax(jax: ModuleType, inputs: list[Any]) -> Iterations:
    jnp, lax, spec = jax.numpy, jax.lax, jax.sharding.PartitionSpec(None, None, "devices")
    mesh = jax.sharding.Mesh(jax.devices()[:DEVICES], ("devices",))
    ring = [(device, (device + 1) % DEVICES) for device in range(DEVICES)]

    @partial(jax.shard_map, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    def attention(query: Any, key: Any, value: Any) -> Any:
        own, tokens = lax.axis_index("devices"), query.shape[2]
        ahead = jnp.arange(tokens) - jnp.arange(tokens)[:, None]
        query = query / math.sqrt(query.shape[-1])
        peak, total, output = -math.inf, 0.0, 0.0
        for turn in range(DEVICES):
            if turn:
                key, value = lax.ppermute((key, value), "devices", ring)
            source = (own - turn) % DEVICES
            scores = jnp.where(ahead > (own - source) * tokens, -math.inf, query @ key.swapaxes(2, 3))
            before, peak = peak, jnp.maximum(peak, lax.stop_gradient(scores).max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - peak), jnp.exp(before - peak)
            total = total * decay + weights.sum(-1, keepdims=True)
            output = output * decay + weights @ value
        return output / total

    @jax.jit
    def step(inputs: Any) -> Any:
        output, pull_back = jax.vjp(attention, *inputs)
        return jnp.stack([jnp.square(each).mean() for each in (output, *pull_back(2 * output))])

    inputs = jax.device_put(inputs, jax.NamedSharding(mesh, spec))
    yield ()
    while True:
        yield (np.asarray(step(inputs)),)
