import copy
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jflow as flow
from jflow import nn
from jflow.engine.devices import CPU
from jflow.engine.values import Spec
from jflow.nn.parallel import DistributedDataParallel as DDP
from jflow.parallel.buckets import Buckets
from jflow.parallel.groups import ProcessGroup

JOB = Path(__file__).with_name("ddp_job.py")
ROOT = Path(__file__).parents[2]


def passed(done, size):
    names = re.findall(r"passed (\w+)\.", done.stdout)
    assert all(names.count(name) == size for name in names)
    return set(names)


def test_two_ranks(run_ranks):
    checks = len(re.findall(r"^@(check|follows_pytorch)", JOB.read_text(), re.MULTILINE))
    assert len(passed(run_ranks(JOB, 2, "cuda"), 2)) == checks


def test_three_ranks(run_ranks):
    chosen = "clipping", "dtypes", "differ", "subgroup"
    assert len(passed(run_ranks(JOB, 3, "cpu", *chosen), 3)) == len(chosen)


def test_a_replay_that_misses_a_gradient_ends_the_job(run_ranks):
    def work():
        layers = flow.nn.Sequential(flow.nn.Linear(2, 2), flow.nn.Linear(2, 2))
        model = flow.nn.parallel.DistributedDataParallel(layers)

        @flow.oneflow_compile
        def step(depth):
            model.zero_grad()
            model[:depth](flow.ones(2)).sum().backward()

        for _ in range(6):
            step(1)
        with pytest.raises(BaseException):  # noqa: B017 - catching it must not help
            step(1 + flow.env.get_rank())
            time.sleep(30)  # noqa: F821

    done = run_ranks(work, 2, check=False)
    assert done.returncode and "find_unused_parameters=True" in done.stderr


def test_the_example_follows_one_device(run_ranks):
    done = run_ranks(ROOT / "examples/data_parallel.py", 2)
    rows = re.findall(r"([\d.]+) on 2 ranks, ([\d.]+) on one device", done.stdout)
    ours, alone = np.array(rows, float).T
    np.testing.assert_allclose(ours, alone, atol=1e-3)
    assert ours[-1] < ours[0] / 2


def test_the_docs_page_runs(run_ranks):
    page = (ROOT / "docs/data-parallel.md").read_text()
    assert "loss" in run_ranks("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), 2).stdout


def net():
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))


def test_the_wrapper_stands_for_its_module():
    module = net()
    model = DDP(module, broadcast_parameters=False, bucket_size=1, static_graph=True)
    assert model.module is module and not hasattr(module, "module")
    assert isinstance(model, DDP) and isinstance(model, nn.Sequential) and not isinstance(module, DDP)
    assert list(model.state_dict()) == list(net().state_dict())
    assert model[0] is module[0] and type(model[:1]) is nn.Sequential
    model.eval()
    assert not module.training
    assert DDP(module=model).module is module


def test_a_child_called_module_keeps_its_name():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.module = nn.Linear(2, 1)

        def forward(self, x):
            return self.module(x)

    assert DDP(Outer())(flow.ones(2)).shape == (1,)


def test_a_subclass_of_the_wrapper():
    class Named(DDP):
        def __init__(self, module, name):
            super().__init__(module)
            self.name = name

    model = copy.deepcopy(Named(net(), "teacher"))
    assert isinstance(model, Named) and model.name == "teacher"


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize(
    "wrap", [DDP, lambda m: DDP(flow.oneflow_compile(m)), lambda m: flow.oneflow_compile(DDP(m))]
)
def test_copies(clone, wrap):
    model, x = wrap(net()).eval(), flow.ones(1, 2)
    twin = clone(model)
    assert isinstance(twin, DDP) and not isinstance(clone(model.module), DDP)
    assert twin(x).tolist() == model(x).tolist()
    assert twin.module[0] is twin[0] is not model[0]
    with twin.no_sync():
        assert model.require_backward_grad_sync and not twin.require_backward_grad_sync


def test_no_sync_nests_and_survives_an_error():
    model = DDP(net())
    with pytest.raises(KeyError), model.no_sync():
        with model.no_sync():
            pass
        assert not model.require_backward_grad_sync
        raise KeyError
    assert model.require_backward_grad_sync


def test_one_process_runs_the_programs_of_the_plain_model():
    def counts(model):
        optimizer, before = flow.optim.SGD(model.parameters(), lr=0.1), flow.runtime.report()
        model(flow.ones(4, 2)).sum().backward()
        optimizer.step()
        after = flow.runtime.report()
        return after.compiled + after.loaded - before.compiled - before.loaded, after.runs - before.runs

    _, runs = counts(net())
    assert counts(DDP(nn.SyncBatchNorm.convert_sync_batchnorm(net()))) == (0, runs)


def test_device_ids_moves_the_inputs():
    class Sum(nn.Linear):
        def forward(self, pair, *, more):
            return super().forward(pair[0] + pair[1] + more["x"])

    model, x = DDP(Sum(2, 2).cuda(), device_ids=[0], output_device=0), flow.ones(2)
    assert model((x, x), more={"x": x}).is_cuda


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"device_ids": [0, 1]}, ValueError, "a rank has one card"),
        ({"device_ids": [0]}, ValueError, "device_ids names cuda:0, but the module is on cpu"),
        ({"output_device": "cuda"}, ValueError, "output_device names"),
        ({"bucket_cap_mb": 0}, ValueError, "more than 0"),
        ({"process_group": ProcessGroup((1, 2))}, ValueError, r"only the ranks of process_group, \[1, 2\]"),
        ({"mixed_precision": object()}, NotImplementedError, "autocast"),
        ({"device_mesh": object()}, NotImplementedError, "process_group"),
        ({"module": len}, TypeError, "takes a jflow module"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        DDP(**{"module": net()} | options)


def test_converting_keeps_tensors_modes_and_sharing():
    shared = nn.BatchNorm1d(3, eps=0.5, momentum=None).eval()
    model = nn.Sequential(shared, nn.Sequential(nn.LayerNorm(3), shared))
    keys, group = list(model.state_dict()), ProcessGroup((0,))
    assert nn.SyncBatchNorm.convert_sync_batchnorm(model, group) is model
    norm = model[0]
    assert [type(each) for each in (norm, *model[1])] == [nn.SyncBatchNorm, nn.LayerNorm, nn.SyncBatchNorm]
    assert norm is model[1][1] and norm.weight is shared.weight and norm.running_var is shared.running_var
    assert (norm.eps, norm.momentum, norm.training, norm.process_group) == (0.5, None, False, group)
    assert list(model.state_dict()) == keys
    assert type(nn.SyncBatchNorm.convert_sync_batchnorm(shared)) is nn.SyncBatchNorm


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 40), st.sampled_from("efd")), min_size=1), st.integers(1, 200))
def test_buckets_hold_every_part_once_and_keep_to_their_limit(sizes, limit):
    specs = tuple(Spec((size,), np.dtype(code), CPU) for size, code in sizes)
    buckets = Buckets(specs, (), ProcessGroup((0, 1)), limit)
    placed = sorted([*buckets.alone, *(at for members in buckets.joined for at in members)])
    assert placed == [at for at, part in enumerate(buckets.parts) if part.size]
    for members in buckets.joined:
        parts = [buckets.parts[at] for at in members]
        assert len({part.dtype for part in parts}) == 1
        assert len(parts) == 1 or sum(part.nbytes for part in parts) <= limit
