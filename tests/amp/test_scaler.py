"""Loss scaling against PyTorch's, and that a scaled step is one launch that nothing waits for."""

import copy
import math

import numpy as np
import optax
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import jflow as flow
import jflow.nn.functional as F
from jflow import nn
from jflow.amp import GradScaler, StaticGradScaler
from jflow.engine import launches

pytestmark = pytest.mark.filterwarnings("error::jflow.compile.UncompiledWarning")


def own_optimizer(library, parameters):
    class Averaged(library.optim.Optimizer):
        """Its state is made from the first gradient, and has a Python number."""

        @library.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                state = self.state[parameter]
                state["count"] = state.get("count", 0) + 1
                state["total"] = (
                    state["total"] + parameter.grad if "total" in state else parameter.grad.clone()
                )
                parameter.sub_(state["total"] / state["count"], alpha=0.1)

    return Averaged(parameters, {})


def own_sgd(library, parameters):
    class Shrinking(library.optim.SGD):
        def step(self):
            super().step()
            parameters[0].data.mul_(0.9)

    return Shrinking(parameters, lr=0.1)


OPTIMIZERS = {
    "sgd": lambda library, p: library.optim.SGD(p, lr=0.1, weight_decay=0.1),
    "damped": lambda library, p: library.optim.SGD(p, lr=0.1, momentum=0.9, dampening=0.5),
    "adam": lambda library, p: library.optim.AdamW(p, lr=0.1, weight_decay=0.1, amsgrad=True),
    "optax": lambda library, p: (
        library.optim.Optax(p, optax.adam(0.1)) if library is flow else torch.optim.Adam(p, 0.1)
    ),
    "own": own_optimizer,
    "own_sgd": own_sgd,
}


def train(library, name, factors, device="cpu", clip=False):
    """The weights and the scaler's state after each step, whose loss is multiplied by a factor."""
    weights = [library.tensor(each, device=device, requires_grad=True) for each in ([1.0, -2.0], [0.5])]
    optimizer = OPTIMIZERS[name](library, weights)
    scaler = library.amp.GradScaler(device, init_scale=1024.0, growth_factor=4.0, growth_interval=2)
    history = []
    for factor in factors:
        optimizer.zero_grad()
        scaler.scale(weights[0].square().sum() + weights[1].sum() * factor).backward()
        if clip:
            scaler.unscale_(optimizer)
            library.nn.utils.clip_grad_norm_(weights, 1.0)
        scaler.step(optimizer)
        scaler.update()
        history.append([*weights[0].tolist(), *weights[1].tolist(), *scaler.state_dict().values()])
    return history


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_follows_pytorch(name, device):
    factors = [math.inf, 1.0, 2.0, math.nan, 1.0, 1e38, 3.0, 1.0, 1.0]
    np.testing.assert_allclose(train(flow, name, factors, device), train(torch, name, factors), 1e-4, 1e-5)


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from([1.0, -3.0, 1e35, math.inf, math.nan]), min_size=1, max_size=8))
def test_any_run_of_overflows_with_clipping(factors):
    found, expected = (train(library, "damped", factors, clip=True) for library in (flow, torch))
    np.testing.assert_allclose(found, expected, 1e-4, 1e-5)


class Loop:
    def __init__(self, device, name="adam", scaler=None):
        flow.manual_seed(1)
        self.model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)).to(device)
        self.optimizer = OPTIMIZERS[name](flow, list(self.model.parameters()))
        self.scaler = scaler or GradScaler(256.0, growth_interval=3)
        self.x, self.y = flow.randn(6, 4).to(device), flow.randint(3, (6,)).to(device)

    def step(self, x, y):
        self.optimizer.zero_grad()
        with flow.autocast(x.device.type, flow.float16):
            loss = F.cross_entropy(self.model(x), y)
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss

    def tensors(self):
        state = [each for entries in self.optimizer.state.values() for each in entries.values()]
        return [*self.model.parameters(), *(each for each in state if isinstance(each, flow.Tensor))]

    def values(self):
        """Read from copies: on a CPU, JAX may not donate a buffer that NumPy has seen."""
        return [each.tolist() for each in [tensor.detach().clone() for tensor in self.tensors()]]


@pytest.mark.parametrize("name", ["damped", "adam", "optax"])
def test_a_step_is_one_launch_in_place_with_no_wait(name, activity, monkeypatch):
    def addresses():
        flow.synchronize()
        tensors = [*loop.tensors(), loop.scaler._scale]
        return [tensor._storage.value.array.unsafe_buffer_pointer() for tensor in tensors]

    loop = Loop("cuda", name)
    loop.step(loop.x, loop.y)
    huge, before, values = loop.x * 1e6, addresses(), loop.values()
    activity.restart()
    with monkeypatch.context() as patch:
        patch.setattr(launches, "wait_for", None)
        loop.step(huge, loop.y)
    assert (activity.runs, activity.built) == (1, 0)
    assert (addresses(), loop.values(), loop.scaler.get_scale()) == (before, values, 128)


@pytest.mark.parametrize("name", ["damped", "adam", "optax"])
def test_a_compiled_step_is_replayed(name, device):
    plain, other = Loop(device, name), Loop(device, name)
    compiled = flow.oneflow_compile(lambda x, y: other.step(x, y))
    for at, factor in enumerate([1e6, 1, 1, 1, 1, 1e6, 1, 1, 1]):
        for loop, step in ((plain, plain.step), (other, compiled)):
            if at == 7:
                loop.scaler.load_state_dict(loop.scaler.state_dict() | {"scale": 8.0})
            x = loop.x * factor
            flow.synchronize()
            step(x, loop.y)
        assert other.scaler.state_dict() == plain.scaler.state_dict()
    assert compiled.replayer.replays >= 5
    for found, expected in zip(other.values(), plain.values(), strict=True):
        np.testing.assert_allclose(found, expected, 1e-3, 1e-5)


def test_a_bad_label_leaves_the_scale_and_the_weights():
    loop = Loop("cpu")
    loop.step(loop.x, loop.y)
    before = loop.values(), loop.scaler.state_dict()
    with pytest.raises(IndexError):
        loop.step(loop.x, loop.y + 3).item()
    assert (loop.values(), loop.scaler.state_dict()) == before
    assert loop.step(loop.x, loop.y).isfinite() and loop.values() != before[0]


def test_scaling_rescues_gradients_that_float16_loses():
    def gradient(scaler):
        weight = flow.ones(1, 1, requires_grad=True)
        with flow.autocast("cpu", flow.float16):
            loss = (weight @ flow.ones(1, 1)).float().sum() * 2.0**-30
        scaler.scale(loss).backward()
        scaler.unscale_(flow.optim.SGD([weight]))
        return weight.grad.item()

    assert (gradient(GradScaler(enabled=False)), gradient(GradScaler())) == (0, 2.0**-30)


def test_each_optimizer_is_skipped_on_its_own(activity):
    first, second = (flow.ones(2, requires_grad=True) for _ in range(2))
    optimizers, scaler = [flow.optim.SGD([each], lr=0.5) for each in (first, second)], GradScaler(8.0)
    losses = scaler.scale({"good": first.square().mean(), "bad": [second.square().sum() * math.inf]})
    flow.autograd.backward([losses["good"], *losses["bad"]])
    del losses
    for optimizer in optimizers:
        scaler.step(optimizer)
    scaler.update()
    assert (first.tolist(), second.tolist(), scaler.get_scale()) == ([0.5, 0.5], [1, 1], 4)
    assert activity.runs == 1
    assert [each.item() for each in scaler.scale(flow.ones(()) for _ in range(2))] == [4, 4]


@pytest.mark.parametrize(("factor", "expected"), [(1.0, 0.5), (math.inf, 1.0)])
def test_an_overflow_on_one_device_skips_them_all(factor, expected):
    near, far = flow.ones(1, requires_grad=True), flow.ones(1, device="cuda", requires_grad=True)
    optimizer, scaler = flow.optim.SGD([near, far], lr=0.5), GradScaler()
    scaler.scale(near.sum() * factor + far.sum().cpu()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (near.item(), far.item()) == (expected, expected)


def test_a_static_scale_stays():
    loop = Loop("cpu", scaler=StaticGradScaler(128))
    before = loop.values()
    loop.step(loop.x * 1e6, loop.y)
    assert (loop.values()[:4], loop.scaler.get_scale()) == (before, 128)
    loop.step(loop.x, loop.y)
    assert loop.values()[:4] != before and loop.scaler.get_scale() == 128


def test_the_scale_stops_growing_while_it_can_be_undone():
    weight, scaler = flow.ones(1, requires_grad=True), GradScaler(2.0**126, growth_interval=1)
    scaler.scale(weight.sum() * 2.0**-10).backward()
    scaler.step(flow.optim.SGD([weight], lr=1))
    scaler.update()
    assert (scaler.get_scale(), weight.item()) == (2.0**126, 1 - 2.0**-10)


def test_a_disabled_scaler_only_steps():
    weight, scaler = flow.ones(1, requires_grad=True), flow.cuda.amp.GradScaler(enabled=False)
    loss, optimizer = weight.sum(), flow.optim.SGD([weight], lr=0.5)
    assert scaler.scale(loss) is loss
    assert scaler.step(optimizer, lambda: loss.backward() or 7) == 7
    scaler.update()
    assert (weight.item(), scaler.get_scale(), scaler.state_dict(), scaler.is_enabled()) == (
        0.5,
        1,
        {},
        False,
    )


def test_state_goes_to_and_from_pytorch():
    state = torch.amp.GradScaler("cpu", 32.0, 3.0, 0.25, 7).state_dict() | {"_growth_tracker": 5}
    scaler = GradScaler()
    scaler.load_state_dict(state)
    with pytest.raises(ValueError, match="backoff_factor"):
        scaler.load_state_dict(state | {"scale": 1.0, "backoff_factor": 2.0})
    assert scaler.state_dict() == copy.deepcopy(scaler).state_dict() == state
    scaler.scale(flow.ones((), device="cuda"))
    for new_scale in (4.0, flow.tensor([16.0])):
        scaler.update(new_scale)
        assert scaler.state_dict() == state | {"scale": float(new_scale)}


def test_misuse_is_refused():
    def refused(message, method, *args, error=RuntimeError):
        with pytest.raises(error, match=message):
            method(*args)

    weight, scaler = flow.ones(1, requires_grad=True), GradScaler()
    optimizer = flow.optim.SGD([weight], lr=0.5)
    refused("before any scale", scaler.step, optimizer)
    refused("tensor", scaler.scale, 1.0, error=ValueError)
    loss = scaler.scale(weight.sum())
    refused("has a gradient", scaler.step, optimizer)
    refused("no gradients were checked", scaler.update)
    loss.backward()
    refused("closure", scaler.step, optimizer, lambda: None)
    scaler.unscale_(optimizer)
    refused("already been called", scaler.unscale_, optimizer)
    scaler.step(optimizer)
    refused("already been called", scaler.step, optimizer)
    refused("after step", scaler.unscale_, optimizer)
    refused("one element", scaler.update, flow.ones(2), error=ValueError)
    assert weight.item() == 0.5
    half = flow.ones(1, dtype=flow.float16, requires_grad=True)
    half.grad = flow.ones_like(half)
    refused("float16 gradients", scaler.unscale_, flow.optim.SGD([half]), error=ValueError)
    refused("empty", scaler.load_state_dict, {})
    refused("the scale", GradScaler, 0, error=ValueError)
    refused("growth_factor", GradScaler, 1.0, 0.5, error=ValueError)
