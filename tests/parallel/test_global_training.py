"""ZeRO, pipelines and the examples of global tensors, in one process."""

import math
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import jflow as flow
from jflow import nn
from jflow.engine import execution, sites
from jflow.sbp import broadcast, split

EXAMPLES = Path(__file__).parents[2] / "examples" / "global_tensors"
EIGHT = flow.placement("cuda", range(8))
pytestmark = [
    pytest.mark.skipif(flow.cuda.device_count() < 8, reason="needs eight devices"),
    pytest.mark.filterwarnings("error::jflow.compile.UncompiledWarning"),
]


@pytest.fixture(autouse=True)
def _compiled_here(monkeypatch):
    monkeypatch.setattr(sites, "CREDIT", math.inf)
    monkeypatch.setenv("JFLOW_CACHE_DIR", "")  # an executable from disk has no memory analysis


def latest_memory(compiled):
    """XLA's account of one device's bytes in the step."""
    (region,) = compiled.replayer.latest_regions
    return region.entry.variants[0].executable.memory_analysis()


@pytest.mark.parametrize(
    ("name", "share"), [("data_parallel", 1), ("tensor_parallel", 0.15), ("zero", 0.14), ("pipeline", None)]
)
def test_an_example_follows_the_losses_of_one_device(name, share, capsys, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    found = runpy.run_path(str(EXAMPLES / f"{name}.py"))
    lines = capsys.readouterr().out.splitlines()
    alone, spread = ([*map(float, re.findall(r"\d\.\d+", line))] for line in lines[:2])
    np.testing.assert_allclose(spread, alone, atol=1e-4)
    compiled = found["step"] if name == "data_parallel" else found["graph"]._driver.compiled
    assert spread[-1] < spread[0] - 0.5 and compiled.replayer.replays >= 2
    if share is not None:
        state = 3 * sum(parameter.nbytes for parameter in found["model"].parameters())
        memory = latest_memory(compiled)
        assert memory.argument_size_in_bytes == pytest.approx(share * state, rel=0.1)
        assert memory.alias_size_in_bytes > 0.95 * memory.argument_size_in_bytes


class Training(nn.Graph):
    def __init__(self, model, optimizer=flow.optim.Adam):
        super().__init__()
        self.model, self.optimizer = model, optimizer(model.parameters(), lr=0.01)
        self.optimizer.param_groups[0]["clip_grad_max_norm"] = 0.5
        self.add_optimizer(self.optimizer)

    def build(self, x):
        loss = self.model(x).square().mean()
        loss.backward()
        return loss


def network():
    flow.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 4))


def losses(graph, steps=4, **where):
    flow.manual_seed(1)
    return np.array([graph(flow.randn(16, 64, **where)).numpy() for _ in range(steps)])


def shard_bytes(tensor):
    return max(shard.data.nbytes for shard in tensor._read().array.addressable_shards)


def test_each_stage_of_zero_splits_more():
    expected, arguments = losses(Training(network().cuda()), device="cuda"), []
    for stage in (0, 1, 2, 3):
        model, seen = network().to_global(EIGHT, broadcast), []
        graph, weight = Training(model), model[2].weight
        graph.config.enable_zero(bool(stage), stage=stage or 1)
        np.testing.assert_allclose(losses(graph, placement=EIGHT, sbp=split(0)), expected, rtol=1e-4)
        arguments.append(latest_memory(graph._driver.compiled).argument_size_in_bytes)
        state = graph.optimizer.state
        shares = [weight.nbytes // shard_bytes(each) for each in (state[weight]["exp_avg_sq"], weight)]
        weight.register_post_accumulate_grad_hook(lambda leaf, seen=seen: seen.append(leaf.grad))
        losses(graph, 1, placement=EIGHT, sbp=split(0))
        shares.insert(1, weight.nbytes // shard_bytes(seen[0]))
        assert shares == [8] * stage + [1] * (3 - stage)
        assert state[model[2].bias]["exp_avg"].sbp == (broadcast,)  # it is too small
    assert np.divide(arguments, arguments[0]) == pytest.approx([1, 0.44, 0.44, 0.16], abs=0.02)


def test_zero_joins_tensor_parallelism_and_accumulation_and_resumes():
    mesh = flow.placement("cuda", [[0, 1], [2, 3]])

    def spread():
        model = network().to_global(mesh, [broadcast, broadcast])
        model[2].to_global(sbp=[broadcast, split(0)])
        graph = Training(model)
        graph.config.enable_zero()
        return graph

    alone, graph, resumed = Training(network().cuda()), spread(), spread()
    for each in (alone, graph, resumed):
        each.config.set_gradient_accumulation_steps(2)
    where = {"placement": mesh, "sbp": [split(0), broadcast]}
    np.testing.assert_allclose(losses(graph, **where), losses(alone, device="cuda"), rtol=1e-4)
    resumed.load_state_dict(alone.state_dict())
    np.testing.assert_allclose(losses(resumed, **where), losses(alone, device="cuda"), rtol=1e-4)
    for each in (graph, resumed):
        weight = each.model[2].weight
        assert shard_bytes(each.optimizer.state[weight]["exp_avg"]) == weight.nbytes // 4


def test_zero_refuses_a_local_model():
    graph = Training(network())
    graph.config.enable_zero()
    with pytest.raises(RuntimeError, match="to_global"):
        graph(flow.ones(2, 64))


def test_a_pipeline_sends_every_micro_batch_forward_before_any_comes_back(monkeypatch):
    alone, graph = Training(network().cuda()), Training(network())
    stages = [flow.placement("cuda", ranks) for ranks in ([0], [1, 2], [3, 4])]
    for number, where in enumerate(stages):
        layer = graph.model[2 * number].to_global(where, broadcast)
        graph.model[2 * number].to(nn.graph.GraphModule).set_stage(number, where if number else None)
    graph.model[2].to(nn.graph.GraphModule).activation_checkpointing = True
    for each in (alone, graph):
        each.config.set_gradient_accumulation_steps(4)
        each.set_grad_scaler(flow.amp.GradScaler(init_scale=8.0))
    np.testing.assert_allclose(losses(graph, device="cpu"), losses(alone, device="cuda"), rtol=1e-4)
    assert layer.weight.placement == stages[2] and graph._driver.compiled.replayer.replays

    launched, launch = [], execution.Job._launch
    monkeypatch.setattr(
        execution.Job, "_launch", lambda job, *a: (launched.append(job.program), launch(job, *a))
    )
    losses(graph, 1, device="cpu")
    order = [(program.device, {step.call.name for step in program.steps}) for program in launched]
    forwards = [
        stages.index(where) for where, names in order if {"linear"} == names & {"linear", "linear_backward"}
    ]
    backwards = [stages.index(where) for where, names in order if "linear_backward" in names]
    assert (forwards, backwards) == ([0, 1, 2] * 4, [2, 1, 0] * 4)
    assert sum("linear" in names for _, names in order[: [*map(_goes_back, order)].index(True)]) == 12


def _goes_back(launch):
    return "linear_backward" in launch[1]
