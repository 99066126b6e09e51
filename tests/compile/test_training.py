"""Whole steps, and gradients through a compiled module."""

import copy

import pytest

import jflow as flow
from jflow import nn
from jflow.engine.scope import NODE_LIMIT

F = nn.functional


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(True), nn.Dropout(0.25), nn.Linear(8, 3))


def batch(device="cpu"):
    return flow.randn(6, 4, device=device), flow.randint(3, (6,), device=device)


def step_of(model, optimizer):
    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    return step


OPTIMIZERS = {
    "sgd": lambda parameters: flow.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01),
    "adam": lambda parameters: flow.optim.AdamW(parameters, lr=0.01, eps=1e-3, weight_decay=0.1),
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_step_under_a_schedule(agree, device, kind):
    def script(compile):
        model = network().to(device)
        optimizer = OPTIMIZERS[kind](model.parameters())
        scheduler = flow.optim.lr_scheduler.OneCycleLR(
            optimizer, 0.1, total_steps=12
        )  # it cycles momentum too
        step = compile(step_of(model, optimizer))
        for _ in range(10):
            yield step(*batch(device)), model.state_dict(), [each.grad for each in model.parameters()]
            scheduler.step()
        yield optimizer.state_dict()["state"]

    assert agree(script) == 7


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_step_is_one_program_and_updates_in_place(activity, device, kind):
    model = network().to(device)
    optimizer = OPTIMIZERS[kind](model.parameters())
    step, data = flow.oneflow_compile(step_of(model, optimizer)), batch(device)
    step(*data).item()
    step(*data).item()
    activity.restart()
    address = model[0].weight._storage.value.array.unsafe_buffer_pointer()
    for lr in (0.1, 0.0, 1, 0.9, 0.3):
        optimizer.param_groups[0]["lr"] = lr
        step(*data).item()
    assert (activity.built, activity.runs) == (0, 5)
    assert model[0].weight._storage.value.array.unsafe_buffer_pointer() == address


def test_a_learning_rate_that_the_code_reads_is_followed(agree):
    def script(compile):
        model = network()
        optimizer = OPTIMIZERS["sgd"](model.parameters())
        inner = step_of(model, optimizer)
        step = compile(lambda *data: inner(*data) * (1 - optimizer.param_groups[0]["lr"]))
        for turn in range(12):
            optimizer.param_groups[0]["lr"] = 0.1 * (turn // 6)
            yield step(*batch())

    assert agree(script) >= 6


def test_loading_an_optimizer_state(agree):
    def script(compile):
        model = network()
        optimizer = OPTIMIZERS["adam"](model.parameters())
        step = compile(step_of(model, optimizer))
        for turn in range(10):
            if turn == 1:
                saved = copy.deepcopy(optimizer.state_dict())
            if turn == 5:
                optimizer.load_state_dict(saved)
            yield step(*batch())

    assert agree(script) >= 5


@pytest.mark.parametrize("update", ["in place", "data"])
def test_a_hand_written_update_and_accumulated_gradients(agree, update):
    def script(compile):
        model = nn.Linear(4, 3)

        def accumulate(x, y):
            F.cross_entropy(model(x), y).backward()

        def descend():
            for parameter in model.parameters():
                if update == "data":
                    parameter.data = parameter.data - 0.1 * parameter.grad
                else:
                    parameter.data -= 0.1 * parameter.grad
                parameter.grad.zero_()

        accumulate, descend = compile(accumulate), compile(descend)
        for _ in range(5):
            accumulate(*batch())
            accumulate(*batch())
            kept = model.weight.grad
            descend()
            yield model.weight, kept, kept is model.weight.grad

    assert agree(script) == 10


def test_accumulation_inside_a_step_reuses_one_program(agree, activity):
    def script(compile):
        model = nn.Linear(4, 5)
        optimizer = OPTIMIZERS["sgd"](model.parameters())

        def step(x):
            optimizer.zero_grad()
            for part in x.chunk(8):
                model(part).square().mean().backward()
            optimizer.step()

        step = compile(step)
        activity.restart()
        for _ in range(5):
            yield step(flow.randn(16, 4)), model.weight
        assert activity.built <= 3

    assert agree(script) == 2


def test_a_long_loop_is_cut_into_programs_that_repeat(activity):
    @flow.oneflow_compile
    def iterate(x):
        for _ in range(2 * NODE_LIMIT):
            x = x + 1
        return x

    assert [iterate(flow.zeros(7)).tolist() for _ in range(3)] == [[2 * NODE_LIMIT] * 7] * 3
    assert (activity.built, iterate.replayer.replays) == (1, 1)


def test_a_module_in_an_ordinary_loop_stays_one_program(agree, activity, device):
    def script(compile):
        model = compile(network().to(device))
        step = step_of(model, OPTIMIZERS["sgd"](model.parameters()))
        for turn in range(6):
            data = batch(device)
            flow.synchronize()
            activity.restart()
            loss = step(*data)
            assert turn < 2 or (activity.built, activity.runs) == (0, 1)
            yield loss, model.state_dict()

    assert agree(script) == 4


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.head, self.apart = nn.Linear(2, 2), nn.Linear(2, 1), nn.Linear(2, 1)

    def forward(self, x):
        features = self.trunk(x).tanh()
        left, right = features.chunk(2, -1)
        return features, self.head(features).sum() + (left * right).sum(), self.apart(x).square().sum()


def one_output(x, features, score, apart):
    apart.backward()


def one_after_another(x, features, score, apart):
    apart.backward()
    score.backward()


def twice(x, features, score, apart):
    score.backward(retain_graph=True)
    (score + apart).backward()


def through_a_result(x, features, score, apart):
    return flow.autograd.grad(score, features)


def hooked_result(x, features, score, apart):
    features.register_hook(lambda grad: grad * 3)
    score.backward()


def penalty(x, features, score, apart):
    (slope,) = flow.autograd.grad(score + apart, x, create_graph=True)
    (slope.square().sum() + score).backward()


def read_first(x, features, score, apart):
    value = score.item()
    score.backward()
    return round(value, 4)


def changed_in_place(x, features, score, apart):
    features.mul_(2)
    features.sum().backward()


@pytest.mark.parametrize(
    "use",
    [
        one_output,
        one_after_another,
        twice,
        through_a_result,
        hooked_result,
        penalty,
        read_first,
        changed_in_place,
    ],
)
def test_every_kind_of_backward_pass_goes_through(agree, use):
    def script(compile):
        model = compile(TwoHeads())
        for _ in range(4):
            model.zero_grad()
            x = flow.randn(3, 2, requires_grad=True)
            yield use(x, *model(x)), x.grad, [each.grad for each in model.parameters()]

    assert agree(script) == 2


def test_a_second_backward_pass_is_refused_as_ever():
    model = flow.oneflow_compile(nn.Linear(2, 2))
    for _ in range(4):
        loss = model(flow.ones(2)).sum()
        loss.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()
        model.zero_grad()


def test_a_custom_function_keeps_its_gradient(agree):
    calls = []

    class Reverse(flow.autograd.Function):
        @staticmethod
        def forward(ctx, x, gain):
            ctx.save_for_backward(x)
            ctx.gain, ctx.mask = gain, x > 0
            return x * 1

        @staticmethod
        def backward(ctx, grad):
            calls.append(1)
            return -grad * ctx.gain * ctx.mask * ctx.saved_tensors[0], None

    def script(compile):
        layer = nn.Linear(3, 3)
        function = compile(lambda x: Reverse.apply(layer(x).sin(), 2.0).exp())
        for _ in range(5):
            function(flow.randn(3)).sum().backward()
            yield layer.weight.grad

    assert agree(script) >= 2
    assert len(calls) == 10


def test_an_argument_changed_in_place_carries_the_gradient(agree):
    def script(compile):
        layer, block = nn.Linear(3, 3), compile(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 3)))
        for _ in range(5):
            hidden = layer(flow.randn(3))
            view = hidden[:2]
            (block(hidden).sum() + hidden.sum() + view.sum()).backward()
            yield hidden, layer.weight.grad

    assert agree(script) == 2


def test_views_among_the_results_stay_related(agree):
    def script(compile):
        weight = flow.randn(4, requires_grad=True)
        function = compile(lambda: ((y := weight.sin())[:3], y[1:]))
        for _ in range(5):
            first, second = function()
            first.mul_(weight[:3])
            second.sum().backward()
            yield second, weight.grad

    assert agree(script) == 2


def test_derivatives_with_respect_to_the_input_inside_a_step(agree):
    def script(compile):
        model = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1))
        optimizer = OPTIMIZERS["sgd"](model.parameters())

        def step(x):
            optimizer.zero_grad()
            u = model(x.requires_grad_())
            (slope,) = flow.autograd.grad(u.sum(), x, create_graph=True)
            (slope - u).square().mean().backward()
            optimizer.step()

        step = compile(step)
        for _ in range(5):
            x = flow.rand(5, 1)
            yield step(x), x, x.grad, model[0].weight

    assert agree(script) == 2


def test_a_hook_on_a_parameter_takes_effect_in_a_step(agree):
    def script(compile):
        model = nn.Linear(4, 3)
        step = compile(step_of(model, OPTIMIZERS["sgd"](model.parameters())))
        for turn in range(12):
            if turn == 4:
                handle = model.weight.register_hook(lambda grad: grad * 0)
            if turn == 8:
                handle.remove()
            yield step(*batch()), model.weight

    assert agree(script) >= 6


def test_a_bad_label_in_a_replay_undoes_the_step(device):
    model = nn.Linear(4, 3).to(device)
    step = flow.oneflow_compile(step_of(model, OPTIMIZERS["adam"](model.parameters())))
    for _ in range(4):
        step(*batch(device))
    before = model.weight.tolist()
    with pytest.raises(IndexError, match="cross_entropy: index 3"):
        step(flow.randn(6, 4, device=device), flow.full((6,), 3, device=device)).item()
    assert model.weight.tolist() == before
    assert step(*batch(device)).item() > 0 and step.replayer.replays == 3


def test_an_error_in_a_recording_leaves_what_ordinary_code_would():
    total = flow.zeros(1)

    @flow.oneflow_compile
    def function(x):
        total.add_(1)
        return x @ x

    with pytest.raises(RuntimeError, match="matmul"):
        function(flow.ones(2, 3))
    assert function(flow.ones(2)).item() == 2 and total.item() == 2


def test_a_gan_step_that_freezes_and_thaws(agree):
    def script(compile):
        generator, critic = nn.Linear(2, 2), nn.Linear(2, 1).requires_grad_(False)
        optimizers = [OPTIMIZERS["sgd"](each.parameters()) for each in (critic, generator)]

        def step(real):
            losses = []
            for optimizer in optimizers:
                critic.requires_grad_(optimizer is optimizers[0])
                optimizer.zero_grad()
                losses.append((critic(real) - critic(generator(flow.randn(2)))).square().sum())
                losses[-1].backward()
                optimizer.step()
            return losses

        step = compile(step)
        for _ in range(6):
            yield step(flow.randn(2)), critic.weight, generator.weight

    assert agree(script) == 3


def test_learning_rates_that_the_step_sets(agree):
    def script(compile):
        model = nn.Linear(4, 3)
        optimizer = OPTIMIZERS["sgd"](model.parameters())
        inner = step_of(model, optimizer)

        def step(*data):
            for rate in (0.5, 0.1):
                optimizer.param_groups[0]["lr"] = rate
                inner(*data)

        step = compile(step)
        for _ in range(6):
            yield step(*batch()), model.weight

    assert agree(script) == 3
