"""Arguments and results: their nesting, their aliasing, and their devices."""

import copy
import gc
import pickle
import weakref
from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest

import jflow as flow
from jflow import nn

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Batch:
    x: flow.Tensor
    extras: dict


def test_arguments_and_results_nest(agree):
    def function(batch, pair, *, scale):
        total = batch.x * scale + sum(batch.extras["list"]) + pair.left
        return {"z": Batch(total, OrderedDict(n=3)), "a": [Pair(total.shape, None), "text", pair.right]}

    def script(compile):
        compiled = compile(function)
        for _ in range(4):
            batch = Batch(flow.randn(2), {"list": [flow.randn(2), 1.5]})
            yield compiled(batch, Pair(flow.randn(2), flow.randn(1)), scale=2)

    assert agree(script) >= 1


def test_each_call_returns_its_own_tensors(agree):
    def script(compile):
        compiled = compile(lambda x: (x.sum(), flow.zeros(2), [1]))
        results = [compiled(flow.full((3,), n)) for n in range(5)]
        results[2][1][0] = 7
        results[3][1].add_(1)
        results[3][2].append(2)
        yield results, compiled(flow.full((3,), 9))

    assert agree(script) == 4


ALIASES = {
    "apart": lambda x, state: (x, flow.ones(4)),
    "the same": lambda x, state: (x, x),
    "detached": lambda x, state: (x, x.detach()),
    "halves": lambda x, state: (x[:2], x[2:]),
    "overlapping": lambda x, state: (x[:2], x[1:3]),
    "other overlap": lambda x, state: (x[1:3], x[2:]),
    "the state": lambda x, state: (state, x),
    "a view of the state": lambda x, state: (state.view(2, 2), x.view(2, 2)),
}


def test_aliasing_between_arguments(agree):
    def script(compile):
        state = flow.ones(4)

        def function(a, b):
            a += 1
            return a * b + state.sum()

        compiled = compile(function)
        for alias in [*ALIASES.values()] * 4:
            x = flow.arange(4.0)
            yield compiled(*alias(x, state)), x, state

    assert agree(script) >= 12


def test_results_alias_what_they_did(agree):
    def script(compile):
        state = flow.zeros(4)

        def function(x):
            y = x * 2
            return x, x[1:], state, state[:2], y, y.view(2, 2), y

        compiled = compile(function)
        for _ in range(4):
            x = flow.arange(4.0)
            results = compiled(x)
            for gain, result in enumerate(results):
                result.add_(gain)
            yield x, state, results, results[0] is x, results[2] is state, results[4] is results[6]

    assert agree(script) == 2


@pytest.mark.parametrize("source", ["tensor", "numpy", "cuda"])
def test_slices_of_a_data_set_share_one_recording(agree, source):
    def script(compile):
        array = np.arange(40, dtype="float32").reshape(20, 2)
        data = flow.from_numpy(array) if source == "numpy" else flow.tensor(array)
        data = data.cuda() if source == "cuda" else data
        compiled = compile(lambda x, y: ((x[:, 1] * y[:, 0]).sum(), x[1]))
        for start in range(10):
            total, row = compiled(data[start : start + 3], data[start + 1 : start + 4])
            row += 1
            yield total, data

    assert agree(script) == 8


def test_memory_shared_with_numpy_is_read_at_the_call(agree):
    def script(compile):
        array, weight = np.zeros(3, "float32"), flow.ones(3, requires_grad=True)
        x, compiled = flow.from_numpy(array), compile(lambda x: x * weight)
        results = []
        for step in range(5):
            array[:] = step
            results.append(compiled(x))
        yield results

    assert agree(script) == 3


def test_tensors_move_between_devices_inside(agree):
    def script(compile):
        model = nn.Linear(3, 2).cuda()

        def function(x):
            mask = flow.ones(4, 2).tril().to("cuda")
            return (model((x[:4].float() / 255).cuda()) * mask).cpu().sum() * 2

        compiled = compile(function)
        for _ in range(5):
            loss = compiled(flow.randint(256, (5, 3), dtype=flow.uint8))
            loss.backward()
            yield loss, model.weight.grad

    assert agree(script) == 2


def test_writes_to_parts_of_host_tensors(agree):
    def script(compile):
        cache = flow.zeros(4, 2)

        def function(x, where):
            cache[0] = 1.0
            cache[where] = x
            scratch = flow.zeros(3)
            scratch[1] = 2
            scratch[2] = x.sum()
            return scratch

        compiled = compile(function)
        for step in range(5):
            yield compiled(flow.randn(1, 2), flow.tensor([step % 4])), cache

    assert agree(script) == 3


def test_a_compiled_module_is_still_the_module():
    net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model = flow.oneflow_compile(net)
    assert isinstance(model, nn.Sequential) and repr(model) == repr(net) and model[0] is net[0]
    assert list(model.state_dict()) == list(net.state_dict())
    assert all(own is other for own, other in zip(model.parameters(), net.parameters(), strict=True))
    assert model.eval() is model and not net.training
    model.extra = nn.Tanh()
    assert net.extra is model.extra
    x = flow.randn(3, 2)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin[0].weight is not net[0].weight
        assert all(flow.allclose(twin(x), net(x)) for _ in range(4))
        assert twin._compiled.replayer.replays == 2


def test_a_patched_forward_may_call_the_compiled_one():
    model = flow.oneflow_compile(nn.Identity())
    inner = model.forward
    model.forward = lambda x: inner(x) + 1
    assert [model(flow.zeros(1)).item() for _ in range(4)] == [1] * 4


def test_a_compiled_function_inside_another(agree):
    def script(compile):
        inner = compile(nn.Sequential(nn.Linear(2, 2), nn.Dropout()))
        outer = compile(lambda x: inner(inner(x)))
        for step in range(8):
            inner.train(step < 4)
            yield outer(flow.randn(3, 2))

    assert agree(script) == 4


def test_nothing_outlives_its_owner():
    @flow.oneflow_compile
    def run(model, x):
        return model(x)

    model, x = nn.Linear(2, 2), flow.ones(2)
    for _ in range(4):
        run(model, x).tolist()
    watched = [weakref.ref(each) for each in (model, model.weight, model.weight._storage.value, x)]
    flow.synchronize()
    del model, x
    assert [each() for each in watched] == [None] * 4

    model = nn.Linear(2, 2)
    model.itself = [model]
    run(model, flow.ones(2)).tolist()
    weight = weakref.ref(model.weight)
    del model
    gc.collect()
    assert weight() is None


def test_size_bounds_the_signatures_kept():
    double = flow.oneflow_compile(lambda x: x * 2, options={"size": 2})
    for length in (1, 1, 2, 2, 1, 3, 3, 1, 3):
        assert double(flow.ones(length)).tolist() == [2] * length
    assert (double.replayer.recordings, double.replayer.replays) == (6, 3)
    assert [len(table) for table in double.replayer.states.values()] == [2]


def test_without_use_graph_the_python_always_runs():
    calls = []
    function = flow.oneflow_compile(use_graph=False)(lambda: calls.append(1))
    for _ in range(4):
        function()
    assert len(calls) == 4


def test_debug_says_what_changed(capsys):
    model = flow.oneflow_compile(nn.Linear(2, 2), options={"debug": 1})
    model(flow.ones(2))
    model.eval()(flow.ones(2))
    log = capsys.readouterr().err
    assert "a new signature: it finds Linear.forward.training changed" in log and "  linear(float32[2]" in log


@pytest.mark.parametrize(
    ("target", "options", "error", "message"),
    [
        (3, None, TypeError, "a jflow module or a function"),
        (nn.Linear, None, TypeError, "a jflow module or a function"),
        (abs, {"sise": 3}, ValueError, "unknown options.*sise.*size"),
        (abs, {"size": 0}, ValueError, "at least 1"),
        (abs, {"graph_file_device": "cpu"}, ValueError, "give that option too"),
    ],
)
def test_bad_calls(target, options, error, message):
    with pytest.raises(error, match=message):
        flow.oneflow_compile(target, options=options)


def test_a_cache_among_the_arguments_is_stored_to_and_returned(agree):
    def script(compile):
        def function(x, cache):
            cache["layers"][1] = cache["layers"][1] + x
            cache["latest"] = x
            return x * 2, cache["layers"]

        compiled, cache = (
            compile(function),
            {"layers": [flow.zeros(2), flow.zeros(2)], "latest": flow.ones(2)},
        )
        for _ in range(5):
            result = compiled(flow.randn(2), cache)
            yield result, cache, result[1] is cache["layers"]

    assert agree(script) == 3


def test_compiling_does_not_register_a_class():
    registry = []

    class Base(nn.Module):
        def __init_subclass__(cls):
            registry.append(cls)

    class Model(Base):
        def forward(self, x):
            return x

    assert type(type(flow.oneflow_compile(Model()))()) is Model and registry == [Model]
