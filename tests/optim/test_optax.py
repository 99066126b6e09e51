import copy
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jflow as flow
from jflow import nn
from jflow.optim import Optax, lr_scheduler

pytestmark = pytest.mark.filterwarnings(
    "error::jflow.compile.UncompiledWarning",
    "ignore:the work that runs at this line keeps changing",  # every test steps at one line
)
START = {"weight": np.float32([[1, -2], [3, 0.5]]), "bias": np.float32([0.5, -1])}


def close(found, expected):
    np.testing.assert_allclose(np.asarray(found), np.asarray(expected), rtol=1e-4, atol=1e-6)


def parameters(device="cpu"):
    return {name: flow.tensor(array, device=device, requires_grad=True) for name, array in START.items()}


def backward(optimizer, tensors):
    optimizer.zero_grad()
    sum((tensor**2).sum() for tensor in tensors).backward()


def take_step(optimizer, tensors):
    backward(optimizer, tensors)
    optimizer.step()


def by_optax(transformation, steps):
    @functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})
    def step(params, state):
        updates, state = transformation.update({k: 2 * v for k, v in params.items()}, state, params)
        return optax.apply_updates(params, updates), state

    params, state = START, jax.jit(transformation.init)(START)
    for _ in range(steps):
        params, state = step(params, state)
    return params


TRANSFORMATIONS = {
    "stateless": optax.sgd(0.1),
    "clipped, scheduled and masked": optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adamw(
            optax.linear_schedule(0.1, 0.0, 5), weight_decay=0.5, mask={"weight": True, "bias": False}
        ),
    ),
    "by name": optax.multi_transform(
        {"fast": optax.lion(0.1), "frozen": optax.set_to_zero()},
        lambda params: {name: "frozen" if name == "bias" else "fast" for name in params},
    ),
    "factored": optax.adafactor(0.1, min_dim_size_to_factor=2),
    "with a random key": optax.noisy_sgd(0.1, eta=0.5, key=0),
    "accumulating": optax.MultiSteps(optax.adam(0.1), 2),
    "holding parameters": optax.contrib.schedule_free_sgd(0.1),
    "with a bfloat16 state": optax.adam(0.1, mu_dtype="bfloat16"),
    "with an injected schedule": optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.2, 0.1, 3), 0.9),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_it_steps_as_optax_does_and_resumes_from_its_state_dict(name):
    params = parameters()
    optimizer = Optax(params, TRANSFORMATIONS[name])
    for _ in range(2):
        take_step(optimizer, params.values())
    saved = pickle.loads(pickle.dumps(optimizer.state_dict()))
    optimizer = Optax(params.items(), TRANSFORMATIONS[name])
    optimizer.load_state_dict(saved)
    for _ in range(2):
        take_step(optimizer, params.values())
    for key, expected in by_optax(TRANSFORMATIONS[name], 4).items():
        close(params[key], expected)


def test_each_step_is_one_run_of_one_program(device, activity):
    params = parameters(device)
    optimizer = Optax(params.values(), optax.adam(optax.linear_schedule(0.1, 0.0, 9)))
    for number in range(5):
        if number == 1:
            activity.restart()
        backward(optimizer, params.values())
        optimizer.step()
    assert (activity.runs, activity.built) == (4, 0)


def test_lookahead_keeps_its_slow_parameters_in_the_state():
    params = parameters()
    optimizer = Optax(params, optax.lookahead(optax.sgd(0.25), sync_period=2, slow_step_size=0.5))
    for factor in (0.5, 0.625, 0.3125):
        take_step(optimizer, params.values())
        close(params["bias"], START["bias"] * factor)


MOMENTUM = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1, momentum=0.9))


@settings(max_examples=5, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([["weight"], ["bias"], ["weight", "bias"]]), min_size=2, max_size=5))
def test_a_parameter_with_no_gradient_sits_out_as_with_sgd(schedule):
    found, expected = parameters(), parameters()
    optimizers = Optax(found, MOMENTUM), flow.optim.SGD(expected.values(), 0.1, 0.9, weight_decay=0.1)
    for names in schedule:
        for optimizer, params in zip(optimizers, (found, expected)):
            take_step(optimizer, [params[name] for name in names])
    for name in START:
        close(found[name], expected[name])


@pytest.mark.parametrize("compiled", [False, True])
def test_injected_numbers_are_settings_that_schedulers_and_groups_change(device, compiled, activity):
    def run(make, wrap):
        params = parameters(device)
        optimizer = make([{"params": [params["weight"]]}, {"params": [params["bias"]], "lr": 0.03}])
        assert [(group["lr"], group["momentum"]) for group in optimizer.param_groups] == [
            (0.1, 0.9),
            (0.03, 0.9),
        ]
        scheduler = lr_scheduler.StepLR(optimizer, 1, 0.5)
        step = wrap(lambda: (backward(optimizer, params.values()), optimizer.step()))
        for number in range(8):
            if number == 4:
                activity.restart()
            step()
            scheduler.step()
        assert activity.built == 0
        return params, step

    transformation = optax.inject_hyperparams(optax.sgd)(learning_rate=0.1, momentum=0.9)
    found, step = run(
        lambda groups: Optax(groups, transformation), flow.oneflow_compile if compiled else lambda f: f
    )
    expected, _ = run(lambda groups: flow.optim.SGD(groups, 0.1, 0.9), lambda f: f)
    assert not compiled or step.replayer.replays >= 4
    for name in START:
        close(found[name], expected[name])


def test_two_injected_numbers_of_one_name_are_told_apart_by_their_paths():
    sgd = optax.inject_hyperparams(optax.sgd)
    params = parameters()
    optimizer = Optax(
        params, optax.multi_transform({"a": sgd(0.1), "b": sgd(0.2)}, {"weight": "a", "bias": "b"})
    )
    (group,) = optimizer.param_groups
    (key,) = (key for key, value in group.items() if value == 0.2)
    group[key] = 0.5
    take_step(optimizer, params.values())
    close(params["weight"], START["weight"] * 0.8)
    close(params["bias"], [0, 0])


def test_a_compiled_step_advances_counts_and_random_keys(device):
    params = parameters(device)
    transformation = optax.noisy_sgd(optax.linear_schedule(0.1, 0.0, 9), eta=0.5, key=0)
    optimizer = Optax(params, transformation)
    step = flow.oneflow_compile(lambda: take_step(optimizer, params.values()))
    for _ in range(6):
        step()
    assert step.replayer.replays >= 2
    close(params["weight"], by_optax(transformation, 6)["weight"])


def test_extra_arguments_reach_the_update():
    params = parameters()
    optimizer = Optax(params, optax.polyak_sgd())
    loss = (params["bias"] ** 2).sum()
    loss.backward()
    optimizer.step(value=loss)
    close(params["bias"], START["bias"] / 2)
    with pytest.raises(RuntimeError, match="value"):
        optimizer.step()


def test_a_line_search_solves_least_squares():
    def value_fn(params, target):
        return jnp.sum((params["x"] * jnp.array([1, 10]) - target) ** 2)

    x, target = flow.zeros(2, requires_grad=True), flow.tensor([1.0, 5.0])
    optimizer, loss_of = Optax({"x": x}, optax.lbfgs()), flow.custom_op(value_fn)
    for _ in range(8):
        optimizer.zero_grad()
        loss = loss_of({"x": x}, target)
        loss.backward()
        optimizer.step(value=loss, grad={"x": x.grad}, value_fn=value_fn, target=target)
    close(x, [1, 0.5])


def test_a_scaler_skips_a_step_that_overflows_with_no_wait(device):
    params, scaler = parameters(device), flow.amp.GradScaler(init_scale=4.0)
    transformation = optax.adam(optax.linear_schedule(0.1, 0.0, 9))
    optimizer = Optax(params, transformation)

    @flow.oneflow_compile
    def step(factor):
        optimizer.zero_grad()
        scaler.scale(sum((each**2).sum() for each in params.values()) * factor).backward()
        scaler.step(optimizer)
        scaler.update()

    for factor in (np.inf, 1, 1, 1, np.inf, 1):
        step(flow.tensor(factor, dtype=flow.float32, device=device))
    assert step.replayer.replays
    close(params["weight"], by_optax(transformation, 4)["weight"])


def test_a_bad_label_leaves_parameters_and_state_intact():
    model = nn.Linear(2, 2)
    optimizer = Optax(model.named_parameters(), optax.adam(0.1))
    weight = model.weight.tolist()
    nn.functional.cross_entropy(model(flow.ones(1, 2)), flow.tensor([7])).backward()
    with pytest.raises(IndexError):
        optimizer.step()
        flow.synchronize()
    assert model.weight.tolist() == weight and optimizer.state["group 0"]["0.count"].item() == 0


def test_state_follows_a_copy_and_a_move_and_keeps_float64():
    model = nn.Linear(2, 1).double()
    optimizer = Optax(model.parameters(), optax.sgd(1e-12, momentum=0.5))
    start = model.bias.item()
    take_step(optimizer, model.parameters())
    twin, twins_optimizer = copy.deepcopy((model, optimizer))
    take_step(twins_optimizer, twin.to("cuda").parameters())
    assert (start - model.bias.item()) / start == pytest.approx(2e-12, rel=1e-3, abs=0)
    assert (start - twin.bias.item()) / start == pytest.approx(5e-12, rel=1e-3, abs=0)


def test_what_would_be_ignored_or_misread_is_refused():
    params = parameters()
    with pytest.raises(TypeError, match="expected an Optax transformation"):
        Optax(params, optax.adam)
    with pytest.raises(ValueError, match="inject_hyperparams"):
        Optax([{"params": params.values(), "weight_decay": 0.1}], optax.sgd(0.1))
    optimizer = Optax(params, optax.adam(0.1))
    with pytest.raises(ValueError, match="inject_hyperparams"):
        lr_scheduler.StepLR(optimizer, 1)
    take_step(optimizer, params.values())
    other = Optax(params, optax.sgd(0.1, momentum=0.9))
    with pytest.raises(ValueError, match="another transformation"):
        other.load_state_dict(optimizer.state_dict())
    assert not other.state_dict()["state"]
    optimizer.param_groups[0]["lr"] = 0.01
    with pytest.raises(ValueError, match="would not see the group's 'lr'"):
        optimizer.step()


@pytest.mark.parametrize("compiled", [False, True])
def test_what_a_schedule_closes_over_is_never_stale(compiled):
    config, x = {"lr": 1.0}, flow.zeros(1, requires_grad=True)
    optimizer, x.grad = Optax([x], optax.sgd(lambda count: config["lr"])), flow.ones(1)
    step = flow.oneflow_compile(lambda: optimizer.step()) if compiled else optimizer.step
    for config["lr"] in (1.0, 1.0, 1.0, 1.0, 0.5):
        step()
    assert x.item() == -4.5


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize(
    ("accumulating", "moved"),
    [
        (lambda inner: optax.MultiSteps(inner, 2), [2, 1, 0]),
        (lambda inner: optax.chain(optax.apply_every(2), inner), [4, 2, 0]),
    ],
)
def test_accumulated_gradients_are_applied_on_a_step_that_has_none(accumulating, moved, apart):
    tensors = a, b, _ = [flow.ones(1, requires_grad=True) for _ in range(3)]
    only_the_unused_decays = optax.add_decayed_weights(0.5, lambda params: {at: at == 2 for at in params})
    groups = [{"params": [each]} for each in tensors] if apart else tensors
    optimizer = Optax(groups, accumulating(optax.chain(only_the_unused_decays, optax.sgd(1.0))))
    for number in range(4):
        optimizer.zero_grad()
        (a if number % 2 else a + b).sum().backward()
        optimizer.step()
    assert [1 - each.item() for each in tensors] == moved
