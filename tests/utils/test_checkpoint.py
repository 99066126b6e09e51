"""Checkpointing changes no result, and lowers the memory that the compiled step needs."""

import dataclasses
import gc
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jflow as flow
import jflow.nn.functional as F
from jflow import nn
from jflow.engine import cache, sites
from jflow.utils.checkpoint import checkpoint, checkpoint_sequential
from jflow.utils.recipes import Draft

pytestmark = pytest.mark.filterwarnings("error::jflow.compile.UncompiledWarning")


@pytest.fixture(autouse=True)
def _whole_programs(monkeypatch):
    monkeypatch.setattr(sites, "CREDIT", float("inf"))


def directly(function, *args, **kwargs):
    return function(*args, **kwargs)


def assert_close(found, expected, tolerance=1e-5):
    for one, other in zip(found, expected, strict=True):
        assert one.dtype is other.dtype
        np.testing.assert_allclose(one.tolist(), other.tolist(), tolerance, tolerance)


def unchanged(program, tolerance=1e-5):
    """`program(call)` gives the same tensors whether `call` checkpoints or not."""
    results = []
    for call in (checkpoint, directly):
        flow.manual_seed(0)
        results.append(program(call))
        flow.synchronize()
    assert_close(*results, tolerance)


def leaf(*shape, device="cpu"):
    return flow.randn(*shape).to(device).requires_grad_()


class Cube(flow.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, None)
        return x * x * x

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0].square() * grad


class Net(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Tanh())
            for _ in range(2)
        )

    def forward(self, x):
        for block in self.blocks:
            x = self.call(lambda x, block=block: x + Cube.apply(block(x)), x)
        return x


@pytest.mark.parametrize("autocast", [False, True])
def test_masks_statistics_and_captured_parameters(device, autocast):
    def program(call):
        model, x = Net(call).to(device), flow.randn(6, 4).to(device)
        with flow.autocast(device, flow.float16, autocast):
            loss = model(x).square().mean()
        loss.backward()
        return [loss, *(each.grad for each in model.parameters()), *model.buffers(), flow.rand(2)]

    unchanged(program, 1e-2 if autocast else 1e-5)


@dataclasses.dataclass
class Pair:
    first: object
    second: object


def test_nested_arguments_and_results():
    def function(pair, *, options):
        y = (pair.first * pair.second[0]).sin()
        return {"y": y, "more": Pair(y.exp()[1:], y.argmax()), "same": pair.first, "name": options["name"]}

    a, b = leaf(3), leaf(3)
    found = checkpoint(function, Pair(a, [b]), options={"name": "n"}, use_reentrant=False)
    expected = function(Pair(a, [b]), options={"name": "n"})
    assert found["same"] is a and found["name"] == "n" and not found["more"].second.requires_grad
    assert_close(*(flow.autograd.grad(r["more"].first.sum(), [a, b, r["y"]]) for r in (found, expected)))


def test_tensors_that_leave_by_the_side_keep_their_hooks_and_gradients():
    def program(call):
        def function(x):
            inner.append(x.sin().exp())
            inner[0].register_hook(lambda grad: grad * 2)
            return inner[0].cos()

        inner, x = [], leaf(3)
        y = call(function, x)
        inner[0].retain_grad()
        (y.sum() + inner[0].square().sum()).backward()
        return x.grad, inner[0].grad

    unchanged(program)


def test_later_changes_to_what_the_function_used_do_not_reach_the_gradient():
    x, factors = leaf(3), [flow.full((3,), 2.0)]
    y = checkpoint(lambda: (x * factors[0]).sin())
    factors.pop().zero_()
    y.sum().backward()
    assert_close([x.grad], [2 * (2 * x).cos()])


def test_second_derivatives_and_second_passes():
    def program(call):
        x, w = leaf(3, 3), leaf(3, 3)
        y = call(lambda x: Cube.apply((x @ w).softmax(1)).exp(), x).sum()
        (first,) = flow.autograd.grad(y, x, create_graph=True)
        first.square().sum().backward(retain_graph=True)
        flow.synchronize()
        y.backward()
        with pytest.raises(RuntimeError, match="retain_graph"):
            y.backward()
        return first, x.grad, w.grad

    unchanged(program)


def test_several_devices_and_reads_in_the_middle():
    def program(call):
        def function(x):
            y = x.sin().cuda().exp()
            y.register_hook(lambda grad: grad + grad.sum().item())
            return (y.sin() if y.sum() > 0 else y).cpu().cos()

        x = leaf(3)
        call(function, x).sum().backward()
        return [x.grad]

    unchanged(program)
    with flow.runtime.op_by_op():
        unchanged(program)


def test_under_function_transforms():
    def program(call):
        def function(x):
            return call(lambda x: x.sin().exp(), x)

        x = flow.randn(3)
        return flow.func.jacrev(function)(x), flow.func.vmap(function)(x), flow.func.hessian(function)(x)

    unchanged(program)


def _write_a_row(x, w):
    y = x.sin()
    y[1].mul_(w[0])
    return y


LAYERS = [
    lambda x, w: (x @ w.t()).tanh(),
    lambda x, w: F.dropout(x, 0.5) + flow.rand_like(x) * w,
    lambda x, w: x.t().softmax(0) * (x.detach() > 0),
    lambda x, w: Cube.apply(x.cos()),
    _write_a_row,
]
PLANS = st.recursive(
    st.sampled_from(range(len(LAYERS))), lambda inner: st.lists(inner, min_size=1, max_size=3), max_leaves=6
)


@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(st.lists(PLANS, min_size=2, max_size=3))
def test_any_nesting_of_any_layers(plan):
    def program(call):
        def follow(plan, x):
            for part in plan:
                x = call(follow, part, x) if isinstance(part, list) else LAYERS[part](x, w)
            return x

        x, w = leaf(3, 3), leaf(3, 3)
        return flow.autograd.grad(follow([plan], x).square().sum(), [x, w], materialize_grads=True)

    unchanged(program, 1e-4)


def test_sequential():
    model, x = nn.Sequential(*[each for _ in range(4) for each in (nn.Linear(3, 3), nn.Tanh())]), leaf(2, 3)
    results = checkpoint_sequential(model, 3, x, use_reentrant=False), model(x)
    assert_close(*(flow.autograd.grad(y.sum(), [x, *model.parameters()]) for y in results))
    with pytest.raises(ValueError, match="from 1 to the 8"):
        checkpoint_sequential(model, 9, x)


def test_refusals_and_errors_leave_nothing_behind():
    x = leaf(2)
    with pytest.raises(NotImplementedError, match="context_fn"):
        checkpoint(flow.sin, x, context_fn=lambda: None)
    with pytest.raises(RuntimeError, match="broadcast"):
        checkpoint(lambda: x.sin() + flow.ones(3))
    value = weakref.ref(x.exp()._read())
    flow.synchronize()
    assert value() is None
    with flow.no_grad():
        assert not checkpoint(flow.sin, x).requires_grad


def test_only_the_inputs_outlive_the_forward_pass():
    def function(x):
        y = Cube.apply(inner := x.sin()).exp().cos()
        values.append(weakref.ref(inner._read()))
        return y

    values, x = [], leaf(3) * 2
    gc.disable()
    try:
        values.append(weakref.ref(x._read()))
        loss = checkpoint(function, x).sum()
        del x
        loss.item()
        assert [value() is None for value in values] == [False, True]
        loss.backward()
        flow.synchronize()
        assert values[0]() is None
    finally:
        gc.enable()


def step_memory(forward, parameters):
    """The temporary bytes of the program that holds a whole step."""
    optimizer = flow.optim.SGD(parameters, lr=0.1)
    flow.synchronize()
    optimizer.zero_grad()
    forward().square().mean().backward()
    optimizer.step()
    variant = max(cache.entries.values(), key=lambda entry: entry.last_used).variants[-1]
    return variant.executable.memory_analysis().temp_size_in_bytes


def test_a_step_needs_less_memory(device):
    weights, x = [leaf(32, 32, device=device) for _ in range(24)], flow.randn(2**15, 32).to(device)

    def layers(x, weights):
        for weight in weights:
            x = (x @ weight).tanh()
        return x

    def forward(call):
        y = x
        for start in range(0, 24, 4):
            y = call(layers, y, weights[start : start + 4])
        return y

    plain, saving = (step_memory(lambda call=call: forward(call), weights) for call in (directly, checkpoint))
    assert plain >= 23 * x.nbytes and saving < 0.65 * plain


def test_attention_keeps_neither_its_weights_nor_its_mask(device):
    x = leaf(4, 1024, 8, device=device)

    def forward(call):
        y = x
        for _ in range(6):
            y = call(F.scaled_dot_product_attention, y, y, y, dropout_p=0.1)
        return y

    plain, saving = (step_memory(lambda call=call: forward(call), [x]) for call in (directly, checkpoint))
    assert saving < 0.5 * plain


def test_nesting_saves_more():
    x = leaf(2**10, 64)
    weight = flow.randn(64, 64)

    def chain(y, depth, nested):
        if depth == 0:
            return (y @ weight).tanh()
        for _ in range(3):
            y = (checkpoint if nested and depth > 1 else directly)(chain, y, depth - 1, nested)
        return y

    def forward(nested):
        return checkpoint(chain, checkpoint(chain, x, 3, nested), 1, nested)

    flat, nested = (step_memory(lambda nested=nested: forward(nested), [x]) for nested in (False, True))
    assert nested < 0.6 * flat


@pytest.mark.parametrize("whole_step", [True, False])
def test_compiled_code_is_replayed(whole_step, device, monkeypatch):
    def program(call):
        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            return loss

        model = Net(call).to(device)
        optimizer = flow.optim.SGD(model.parameters(), lr=0.1)
        if call is checkpoint and whole_step:
            step = flow.oneflow_compile(step)
        elif call is checkpoint:
            model = flow.oneflow_compile(model)
        losses = [step(flow.randn(6, 4).to(device)) for _ in range(4)]
        with monkeypatch.context() as patch:
            if call is checkpoint:
                patch.setattr(Draft, "__init__", None)  # a replay checkpoints nothing anew
            losses += [step(flow.randn(6, 4).to(device)) for _ in range(2)]
        return [*losses, *model.state_dict().values()]

    unchanged(program, 1e-4)


def test_a_compiled_module_saves_memory_on_either_side_of_the_checkpoint():
    class Deep(nn.Module):
        def __init__(self, segments):
            super().__init__()
            self.layers, self.segments = nn.Sequential(*[nn.Linear(32, 32), nn.Tanh()] * 16), segments

        def forward(self, x):
            return checkpoint_sequential(self.layers, self.segments, x)

    def memory(model):
        return [step_memory(lambda: model(x), inside.parameters()) for _ in range(4)][-1]

    x, inside = flow.randn(2**12, 32), flow.oneflow_compile(Deep(4))
    block = flow.oneflow_compile(inside.layers[:8])
    plain = memory(lambda x: inside.layers(x))
    assert memory(inside) < 0.7 * plain
    assert memory(lambda x: checkpoint_sequential([block] * 4, 4, x)) < 0.7 * plain
