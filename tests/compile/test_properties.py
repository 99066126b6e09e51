"""Random functions, called between random changes of state, against the same run uncompiled."""

import warnings

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import jflow as flow
from jflow.compile import UncompiledWarning


def assign(world, a, b):
    world["kept"] = (a * b).detach()
    return a


def descend(world, a, b):
    (a.detach() * world["weight"]).sum().backward()
    world["optimizer"].step()
    world["optimizer"].zero_grad()
    return b


def write(world, a, b):
    a.detach()[:2] += b.detach()[2:] * 0.5
    return a


OPS = [
    lambda world, a, b: a + b,
    lambda world, a, b: (a * world["weight"]).tanh(),
    lambda world, a, b: a * world["gain"],
    lambda world, a, b: a + world["kept"],
    lambda world, a, b: a + flow.rand(4),
    lambda world, a, b: a.detach().mul_(0.5),
    lambda world, a, b: world["kept"].detach().add_(b.detach()),
    lambda world, a, b: a.view(2, 2).t().reshape(4),
    lambda world, a, b: a.cuda().sin().cpu(),
    assign,
    descend,
    write,
]
CHANGES = [
    lambda world, step: None,
    lambda world, step: world.update(gain=step % 2),
    lambda world, step: world.update(kept=flow.randn(4)),
    lambda world, step: world["weight"].detach().fill_(step / 8),
    lambda world, step: world["optimizer"].param_groups[0].update(lr=step / 50),
    lambda world, step: world["optimizer"].zero_grad(),
    lambda world, step: flow.manual_seed(step),
]
ARGUMENTS = [
    lambda world, data, step: (flow.randn(4), flow.randn(4)),
    lambda world, data, step: (data[step : step + 4], data[step + 2 : step + 6]),
    lambda world, data, step: (data[:4],) * 2,
    lambda world, data, step: (world["kept"], flow.randn(4, requires_grad=True).cos()),
]
index = st.integers(0, 99)


@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.tuples(st.sampled_from(OPS), index, index), min_size=1, max_size=6),
    st.lists(st.sampled_from(CHANGES), min_size=7, max_size=7),
    st.sampled_from(ARGUMENTS),
)
def test_compiled_equals_uncompiled(agree, ops, changes, arguments):
    def script(compile):
        weight, data = flow.randn(4, requires_grad=True), flow.randn(16)
        optimizer = flow.optim.SGD([weight], lr=0.1, momentum=0.5)
        world = {"weight": weight, "optimizer": optimizer, "gain": 1, "kept": flow.ones(4)}

        def function(*pool):
            for op, a, b in ops:
                pool += (op(world, pool[a % len(pool)], pool[b % len(pool)]),)
            return pool[-2:]

        compiled = compile(function)
        for step, change in enumerate(changes):
            change(world, step)
            results = compiled(*arguments(world, data, step))
            if results[1].requires_grad:
                results[1].sum().backward()
            yield results, weight, weight.grad, world["kept"], data

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UncompiledWarning)
        warnings.filterwarnings("ignore", "the work that runs at this line keeps changing")
        agree(script)
