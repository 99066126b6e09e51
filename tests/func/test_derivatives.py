"""flow.func's derivatives, against torch.func's."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_flatten, tree_map

import jflow as flow
from jflow import func
from tests.op_table.exchange import assert_matches, to_flow

pytestmark = pytest.mark.filterwarnings("ignore:the work that runs at this line keeps changing")


def agree(program, *shapes, device="cpu"):
    """`program(library, *tensors)` gives the same tree in both libraries."""
    torch.manual_seed(0)
    tensors = [torch.randn(shape) for shape in shapes]
    found, found_shape = tree_flatten(program(flow, *to_flow(tensors, device)))
    expected, expected_shape = tree_flatten(program(torch, *tensors))
    assert found_shape == expected_shape
    assert_matches(found, expected, 1e-4)
    assert [each.requires_grad for each in found] == [each.requires_grad for each in expected]


def cubic(x, y):
    return (x.sin() * y).sum() ** 3


def pair(x, y):
    return {"sum": (x * y).cumsum(0), "rest": [(x @ y).tanh(), y.detach() * 2]}


PROGRAMS = {
    "grad": lambda t, x, y: t.func.grad(cubic)(x, y=y),
    "argnums": lambda t, x, y: t.func.grad(cubic, (1, -2))(x, y),
    "nested arguments": lambda t, x, y: t.func.grad(lambda p: cubic(p["a"], p["b"][0]))(
        {"b": [y, x], "a": x}
    ),
    "aux": lambda t, x, y: t.func.grad_and_value(lambda x: (cubic(x, y), {"x": x * 2}), has_aux=True)(x),
    "one tensor twice": lambda t, x, y: t.func.grad(cubic, (0, 1))(x, x),
    "grad of grad": lambda t, x, y: t.func.grad(lambda x: t.func.grad(cubic)(x, y).square().sum())(x),
    "a captured outer input": lambda t, x, y: t.func.grad(
        lambda a: (a * t.func.grad(lambda b: (a * a * b).sum())(y)).sum()
    )(x),
    "no_grad outside": lambda t, x, y: t.no_grad()(t.func.grad(cubic))(x.requires_grad_(), y),
    "no_grad inside": lambda t, x, y: t.func.grad(lambda x: (x * t.no_grad()(t.exp)(x)).sum())(x),
    "branching": lambda t, x, y: t.func.grad(lambda x: x.sum() if x[0].item() > 0 else x.prod())(x),
    "vjp": lambda t, x, y: t.func.vjp(pair, x, y)[1]({"sum": x, "rest": [y[0], y]}),
    "jvp": lambda t, x, y: t.func.jvp(pair, (x, y), (y, x * x)),
    "jvp with aux": lambda t, x, y: t.func.jvp(lambda x: (x.exp(), x + 1), (x,), (y,), has_aux=True),
    "jvp of jvp": lambda t, x, y: t.func.jvp(lambda x: t.func.jvp(t.tanh, (x,), (x * y,))[1], (x,), (y,)),
    "jvp of grad": lambda t, x, y: t.func.jvp(lambda x: t.func.grad(cubic)(x, y), (x,), (y,)),
    "complex jvp": lambda t, x, y: t.func.jvp(
        lambda z: (z * z, z.abs()), (t.complex(x, y),), (t.complex(y, x),)
    ),
    "jacrev": lambda t, x, y: t.func.jacrev(pair, (0, 1))(x, y),
    "jacrev in chunks": lambda t, x, y: t.func.jacrev(t.outer, 1, chunk_size=4)(x, y),
    "jacfwd": lambda t, x, y: t.func.jacfwd(pair, (0, 1))(x, y),
    "jacfwd with aux": lambda t, x, y: t.func.jacfwd(lambda x: (x * y, [x + y]), has_aux=True)(x),
    "jacrev with aux": lambda t, x, y: t.func.jacrev(lambda x: (x * y, [x + y]), has_aux=True)(x),
    "hessian": lambda t, x, y: t.func.hessian(cubic, (0, 1))(x, y),
    "jacrev of jacfwd": lambda t, x, y: t.func.jacrev(t.func.jacfwd(cubic))(x, y),
    "vmap of hessian": lambda t, x, y: t.func.vmap(t.func.hessian(cubic), (0, None))(t.outer(x, y), y),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_transforms_agree_with_pytorch(name):
    agree(PROGRAMS[name], 3, 3)


@pytest.mark.parametrize("name", ["grad", "jvp", "hessian"])
def test_transforms_on_a_gpu(name):
    agree(PROGRAMS[name], 3, 3, device="cuda")


@pytest.mark.parametrize("transform", ["grad", "jacrev", "jacfwd", "hessian"])
def test_backward_flows_through_results_to_arguments_and_captured_tensors(transform):
    def program(t, x, weight):
        x.requires_grad_(), weight.requires_grad_()
        result = getattr(t.func, transform)(lambda x: cubic(x, weight))(x * 2)
        assert x.grad is None and weight.grad is None
        result.square().sum().backward()
        return result, x.grad, weight.grad

    agree(program, 3, 3)


STEPS = [
    lambda t, f: t.func.grad(lambda x: f(x).sin().sum()),
    lambda t, f: lambda x: t.func.jvp(f, (x,), (x.cos(),))[1],
    lambda t, f: lambda x: t.func.vmap(f)(t.stack([x, x.flip(0)])).sum(0),
    lambda t, f: lambda x: t.func.jacrev(f)(x) @ x,
]


@settings(max_examples=3, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(STEPS), min_size=2, max_size=3))
def test_any_transforms_compose(steps):
    def program(t, x, weight):
        function = lambda x: (x * weight).tanh().cumsum(0)  # noqa: E731
        for step in steps:
            function = step(t, function)
        weight.requires_grad_()
        return t.autograd.grad(function(x).sum(), weight)

    agree(program, 2, 2)


class Clipped(flow.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-1, 1) * 2


def test_a_function_keeps_its_own_gradient():
    x = flow.tensor([[0.2, 3.0], [-4.0, 0.1]])
    assert func.vmap(func.grad(lambda x: (Clipped.apply(x) * x.detach()).sum()))(x).numpy() == pytest.approx(
        np.array([[0.4, 2], [-2, 0.2]])
    )
    assert func.jacfwd(Clipped.apply)(x[0]).tolist() == [[2, 0], [0, 2]]


def test_forward_mode_refuses_a_backward_that_it_cannot_transpose():
    class InNumPy(Clipped):
        @staticmethod
        def backward(ctx, grad):
            return flow.tensor(grad.numpy() * 2)

    x = flow.ones(2)
    assert func.grad(lambda x: InNumPy.apply(x).sum())(x).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="differentiable ops"):
        func.jvp(InNumPy.apply, (x,), (x,))


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: func.grad(flow.sin)(x), RuntimeError, r"0-d tensor, not float32\[2\]"),
        (lambda x: func.grad(flow.sum)(x.long()), RuntimeError, "int64"),
        (lambda x: func.grad(flow.sum)(1.0), TypeError, "not float"),
        (lambda x: func.grad(flow.sum, 1)(x), RuntimeError, "argnums=1"),
        (lambda x: func.grad(cubic, (0, -2))(x, x), RuntimeError, "twice"),
        (lambda x: func.grad(flow.sum, has_aux=True)(x), RuntimeError, "pair"),
        (lambda x: func.jvp(flow.sin, x, x), TypeError, "tuple"),
        (lambda x: func.jvp(flow.sin, (x,), (x[0],)), RuntimeError, r"shape \(\)"),
        (lambda x: func.jvp(flow.add, (x, x), (x,)), ValueError, "tuple of 1.*tuple of 2"),
        (lambda x: func.jvp(flow.ones_like, (x,), (x,), strict=True), RuntimeError, "strict"),
        (lambda x: func.vjp(flow.sin, x)[1]((x, x)), ValueError, "cotangents"),
        (lambda x: func.jacrev(flow.sin)(x.cfloat()), RuntimeError, "real"),
    ],
)
def test_a_mistake_is_explained(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(flow.ones(2))
    assert flow.is_grad_enabled()


def network(t):
    return t.nn.Sequential(t.nn.Conv1d(2, 3, 2), t.nn.ReLU(), t.nn.Flatten(), t.nn.Linear(9, 4))


def per_sample_gradients(t, model):
    def loss(parameters, x, y):
        return t.nn.functional.cross_entropy(t.func.functional_call(model, parameters, x[None]), y[None])

    return t.func.vmap(t.func.grad(loss), (None, 0, 0))


def test_per_sample_gradients(device):
    theirs, ours = network(torch), network(flow).to(device)
    arguments = (
        tree_map(torch.detach, dict(theirs.named_parameters())),
        torch.randn(5, 2, 4),
        torch.arange(5) % 4,
    )
    expected = per_sample_gradients(torch, theirs)(*arguments)
    found = per_sample_gradients(flow, ours)(*to_flow(arguments, device))
    assert list(found) == list(expected)
    assert_matches(list(found.values()), list(expected.values()))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("compiled", [False, True])
def test_a_loop_is_one_cached_program_a_step(compiled, activity):
    model = network(flow)
    optimizer, gradients = flow.optim.SGD(model.parameters(), 0.1), per_sample_gradients(flow, model)

    def step(x, y):
        found = gradients({name: p.detach() for name, p in model.named_parameters()}, x, y)
        for parameter, grad in zip(model.parameters(), found.values()):
            parameter.grad = grad.clamp(-1, 1).mean(0)
        optimizer.step()
        optimizer.zero_grad()

    run = flow.oneflow_compile(step) if compiled else step
    x, y = flow.randn(4, 2, 4), flow.arange(4)
    before = flow.nn.functional.cross_entropy(model(x), y).item()
    for turn in range(10):
        if turn == 5:
            activity.restart()
        run(x, y)
    assert (activity.built, activity.runs) == (0, 5)
    assert not compiled or run.replayer.replays >= 5
    assert flow.nn.functional.cross_entropy(model(x), y).item() < before


def test_functional_call_ties_restores_and_reports():
    model = flow.nn.Sequential(flow.nn.Linear(1, 1, bias=False), flow.nn.Linear(1, 1, bias=False))
    model[1].weight = own = model[0].weight
    own.data.fill_(5)
    x, three = flow.ones(1), flow.full((1, 1), 3.0)
    assert func.functional_call(model, {"0.weight": three}, x).item() == 9
    assert func.functional_call(model, {"0.weight": three}, (x,), tie_weights=False).item() == 15
    with pytest.raises(ValueError, match="tied"):
        func.functional_call(model, ({"0.weight": three}, {"1.weight": own}), x)
    with pytest.raises(RuntimeError, match=r"unexpected \['extra'\]"):
        func.functional_call(model, {"0.weight": three, "extra": x}, x, strict=True)
    with pytest.raises(RuntimeError, match="linear"):
        func.functional_call(model, {"0.weight": flow.ones(2, 2)}, x)
    assert model[0].weight is model[1].weight is own and not hasattr(model, "extra")


def test_an_ensemble_trains_with_its_own_batch_statistics():
    def program(t, x, scales):
        models = [t.nn.BatchNorm1d(3) for _ in scales]
        parameters, buffers = t.func.stack_module_state(models)
        call = lambda p, b, scale: t.func.functional_call(models[0], (p, b), x * scale)  # noqa: E731
        (t.func.vmap(call)(parameters, buffers, scales) * x).sum().backward()
        return buffers, parameters["weight"].grad, models[0].running_mean

    agree(program, (4, 3), 2)
