"""Ops have no distributed code of their own. JFLOW_TEST_ALL_SAMPLES=1 takes every row of the op table."""

import math
import random

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

import jflow as flow
from jflow.engine import sites
from jflow.sbp import broadcast, split
from tests.op_table.exchange import tensors_in, to_flow
from tests.op_table.row import EXHAUSTIVE
from tests.op_table.table import ROWS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def results_and_gradients(row, args, kwargs):
    flow.manual_seed(0)
    leaves = [t.requires_grad_() for t in tensors_in((args, kwargs)) if t.is_floating_point() and row.order]
    results = tensors_in(row.function(flow, *args, **kwargs))
    if taped := [each for each in results if each.requires_grad and each.is_floating_point()]:
        sum((each * flow.rand_like(each)).sum() for each in taped).backward()
    return results + [leaf.grad for leaf in leaves if leaf.grad is not None]


@pytest.mark.skipif(flow.cuda.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("row", ROWS if EXHAUSTIVE else ROWS[::8], ids=lambda row: row.label or row.name)
def test_an_op_gives_the_local_values_and_gradients(row, monkeypatch):
    monkeypatch.setattr(sites, "CREDIT", math.inf)
    mesh, choices = flow.placement("cuda", [[0, 1], [2, 3]]), random.Random(row.name)

    def spread(tensor):
        splits = [*map(split, range(tensor.ndim))] or [broadcast]
        return tensor.to_global(mesh, [choices.choice(splits), choices.choice([*splits, broadcast])])

    samples = row.samples(row.main_dtype, 5)
    sample = max(samples, key=lambda each: sum(map(torch.numel, tensors_in(each))))
    expected = results_and_gradients(row, *to_flow(tuple(sample), "cuda"))
    spread_sample = tree_map_only(flow.Tensor, spread, to_flow(tuple(sample), mesh))
    found = results_and_gradients(row, *spread_sample)
    assert [(each.shape, each.dtype) for each in found] == [(each.shape, each.dtype) for each in expected]
    for actual, wanted in zip(found, expected):
        assert actual.is_global or not tensors_in(sample)
        scale = max(np.abs(np.nan_to_num(wanted.numpy().astype(complex))).max(initial=0), 1)
        np.testing.assert_allclose(actual.numpy(), wanted.numpy(), rtol=1e-4, atol=1e-5 * scale)


def test_a_placement_of_one_device_trains(device):
    where = flow.placement(device, [0])
    model = flow.nn.Linear(4, 3).to_global(where, split(0))
    optimizer = flow.optim.Adam(model.parameters(), lr=0.1)
    x = flow.randn(5, 4, device=device).to_global(where, split(0))

    @flow.oneflow_compile
    def step():
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    losses = [step().item() for _ in range(8)]
    assert losses[-1] < losses[0] / 2 and (x * 2).sbp == model.weight.grad.sbp == (split(0),)
    assert x.to_local().device == flow.device(device) and x.cpu().tolist() == x.to_local(0).tolist()
