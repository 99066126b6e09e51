import copy

import pytest

import jflow as flow
from jflow import nn


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Sequential(nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 2)))


class Evaluation(nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def build(self, x):
        return {"out": self.model(x), "none": None}


class Training(nn.Graph):
    def __init__(self, model, optimizer, scheduler=None):
        super().__init__()
        self.model = model
        self.add_optimizer(optimizer, lr_sch=scheduler)

    def build(self, x):
        output = self.model(x)
        loss = output.square().mean()
        loss.backward()
        return loss, output


def trainer(model, **group):
    optimizer = flow.optim.Adam([{"params": model.parameters(), **group}], lr=0.05, eps=1e-3)
    return model, optimizer, flow.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)


def replays(graph):
    return graph._driver.compiled.replayer.replays


def assert_same_weights(model, other, atol=1e-5):
    for own, others in zip(model.parameters(), other.parameters(), strict=True):
        assert flow.allclose(own, others, atol=atol)


def test_inference_shares_weights_takes_new_shapes_and_detaches(device):
    model = network().to(device).eval()
    graph = Evaluation(model)
    for rows in (2, 2, 2, 3):
        nn.init.normal_(model[0].weight)
        x = flow.randn(rows, 4, device=device)
        found = graph(x)
        assert flow.allclose(found["out"], model(x), atol=1e-6) and not found["out"].requires_grad
    assert replays(graph) == 1 and found["none"] is None and graph.is_compiled and not graph.training


def checkpointed(graph):
    graph.model[1].to(nn.graph.GraphModule).activation_checkpointing = True


SETTINGS = {
    "plain": lambda graph: graph.config.allow_fuse_add_to_output(True),
    "dynamic scale": lambda graph: graph.set_grad_scaler(flow.amp.GradScaler(growth_interval=2)),
    "static scale": lambda graph: graph.set_grad_scaler(flow.amp.StaticGradScaler(1024)),
    "checkpointing": checkpointed,
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_call_is_an_eager_step(setting):
    model, optimizer, scheduler = trainer(network(), clip_grad_max_norm=0.1)
    twin = copy.deepcopy(model)
    graph = Training(*trainer(twin, clip_grad_max_norm=0.1))
    SETTINGS[setting](graph)
    for step in range(6):
        x = flow.randn(6, 4)
        flow.manual_seed(step)
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.clip_grad()
        optimizer.step()
        scheduler.step()
        flow.manual_seed(step)
        assert flow.allclose(graph(x)[0], loss)
    assert_same_weights(twin, model)
    assert replays(graph) >= 2 and twin[0].weight.grad is None and "forward" not in vars(twin[1])


def test_checkpointing_computes_again():
    listings = []
    for setting in ("plain", "checkpointing"):
        graph = Training(*trainer(network()))
        SETTINGS[setting](graph)
        graph(flow.ones(6, 4))
        listings.append(repr(graph).count("(operator): tanh("))
    assert listings == [1, 2]


def test_accumulation_averages_the_parts_and_steps_once():
    model = network().eval()
    twin = copy.deepcopy(model)
    whole, parts = (Training(each, flow.optim.SGD(each.parameters(), lr=0.1)) for each in (model, twin))
    parts.config.set_gradient_accumulation_steps(3)
    for _ in range(4):
        x = flow.randn(6, 4)
        (loss, output), (losses, outputs) = whole(x), parts(x)
        assert losses.shape == (3,) and flow.allclose(losses.mean(), loss)
        assert flow.allclose(outputs, output, atol=1e-6)
    assert_same_weights(twin, model)
    with pytest.raises(RuntimeError, match="batch of 7 cannot be cut into 3"):
        parts(flow.ones(7, 4))


def test_mixed_precision_skips_a_step_that_overflows(device):
    model, optimizer, _ = trainer(network().to(device))
    graph, scaler = Training(model, optimizer), flow.amp.GradScaler(init_scale=2.0**30)
    graph.config.enable_amp(True)
    graph.set_grad_scaler(scaler)
    start, x = model[0].weight.tolist(), flow.randn(6, 4, device=device)
    assert graph(x)[1].dtype is flow.float16
    assert model[0].weight.tolist() == start and scaler.get_scale() == 2.0**29
    for _ in range(20):
        graph(x)
    assert model[0].weight.tolist() != start and model[0].weight.isfinite().all() and replays(graph) >= 17


def test_training_resumes_from_a_state_dict():
    first, second = (Training(*trainer(network().eval())) for _ in range(2))
    x = flow.randn(6, 4)
    for _ in range(3):
        first(x)
    state = first.state_dict()
    assert list(state["model"]) == list(first.model.state_dict())
    assert state["System-Train-TrainStep"].tolist() == [3] and state["model.0.weight-m"].shape == (8, 4)
    with pytest.raises(RuntimeError, match=r"unexpected=\['other'\]"):
        second.load_state_dict(state | {"other": {}})
    second.load_state_dict({name: value for name, value in state.items() if not name.endswith("-step")})
    for _ in range(3):
        assert flow.allclose(first(x)[0], second(x)[0])
    assert_same_weights(first.model, second.model)
    with pytest.raises(RuntimeError, match="only before its first call"):
        second.load_state_dict(state)
    Evaluation(network()).load_state_dict(state)


def test_a_runtime_state_dict_carries_code_and_weights():
    first, second = Evaluation(network().eval()), Evaluation(network().eval())
    expected = first(flow.ones(5, 4))["out"].tolist()
    state = first.runtime_state_dict(with_eager=True)
    second.load_runtime_state_dict(nn.Graph.runtime_state_dict_to(state, "cpu"))
    assert second(flow.ones(5, 4))["out"].tolist() == expected
    with pytest.raises(RuntimeError, match="another model"):
        Evaluation(nn.Linear(4, 2)).load_runtime_state_dict(state)


def test_names_proxies_and_debugging(capsys):
    class Sized(Evaluation):
        @nn.Graph.with_dynamic_input_shape(size=3)
        def __init__(self, model):
            super().__init__(model)

    model = network()
    graph = Sized(model)
    assert (graph.name, Sized(model).name) == ("Sized_0", "Sized_1")
    assert [each.to(nn.Module) for each in graph.model.modules()] == list(model.modules())
    assert graph.model[0].weight is model[0].weight and graph._driver.compiled.replayer.size == 3
    graph.debug(0)
    graph(flow.ones(4))
    assert "Sized_0: recorded 4 ops" in capsys.readouterr().err
    assert "(model): Sequential" in repr(graph) and "(operator): linear(" in repr(graph)


def test_mistakes_name_their_cure():
    model, optimizer, _ = trainer(network())
    graph = Evaluation(model)
    with pytest.raises(AttributeError, match="put it in a module"):
        graph.weight = flow.ones(1)
    with pytest.raises(ValueError, match="another optimizer"):
        graph.add_optimizer(optimizer, lr_sch=trainer(model)[2])
    with pytest.raises(ValueError, match="stage is 1, 2 or 3"):
        graph.config.enable_zero(stage=4)
    graph.add_optimizer(optimizer)
    with pytest.raises(RuntimeError, match=r"must call loss.backward"):
        graph(flow.ones(4))

    class Untrained(Evaluation):
        build = Training.build

    graph = Untrained(model)
    with pytest.raises(RuntimeError, match="give it an optimizer"):
        graph(flow.ones(4))
