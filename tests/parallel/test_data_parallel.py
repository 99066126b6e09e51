import copy
import warnings

import numpy as np
import pytest
import torch

import jflow as flow
from jflow import nn
from jflow.compile import UncompiledWarning

needs_four = pytest.mark.skipif(flow.cuda.device_count() < 4, reason="needs 4 devices")


def network(lib):
    layers = lib.nn
    return layers.Sequential(layers.Linear(5, 6), layers.BatchNorm1d(6), layers.ReLU(), layers.Linear(6, 2))


def close(found, expected):
    np.testing.assert_allclose(found.numpy(), expected.detach().numpy(), rtol=1e-3, atol=1e-4)


def in_chunks(model, x, devices):
    """PyTorch's arithmetic: the first chunk updates the buffers, and the others have copies."""
    first, *others = x.chunk(devices)
    results = [
        torch.func.functional_call(model, copy.deepcopy(dict(model.named_buffers())), c) for c in others
    ]
    return torch.cat([model(first), *results])


@needs_four
@pytest.mark.parametrize(("rows", "compiled"), [(16, False), (11, False), (11, True), (9, False)])
def test_training_has_pytorchs_numbers(rows, compiled):
    torch.manual_seed(0)
    reference, model = network(torch), network(flow).to("cuda:1")
    model.load_state_dict({name: each.numpy() for name, each in reference.state_dict().items()})
    parallel = nn.DataParallel(model, [1, 0, 3, 2], output_device="cuda:2")
    forward = flow.oneflow_compile(parallel) if compiled else parallel
    optimizers = (
        flow.optim.SGD(parallel.parameters(), lr=0.01),
        torch.optim.SGD(reference.parameters(), lr=0.01),
    )
    for _ in range(4):
        theirs = torch.randn(rows, 5, requires_grad=True)
        ours = flow.tensor(theirs.detach().numpy(), requires_grad=True)
        with warnings.catch_warnings():
            warnings.simplefilter("error", UncompiledWarning)
            outputs = forward(ours), in_chunks(reference, theirs, 4)
        assert outputs[0].device == flow.device("cuda:2")
        for output, optimizer in zip(outputs, optimizers):
            optimizer.zero_grad()
            output.square().mean().backward()
            optimizer.step()
        close(*outputs)
        close(ours.grad, theirs.grad)
    assert parallel.module is model
    for name, expected in reference.state_dict().items():
        close(parallel.state_dict()[f"module.{name}"], expected)


class Mixed(nn.Module):
    def forward(self, x, *, extra, scale):
        assert x.is_cuda
        return {"y": (x + extra["z"]) * scale, "sums": [x.sum()], "none": None}


@needs_four
@pytest.mark.parametrize("columns", [8, 5, 1])
def test_keywords_another_dimension_and_scalars(columns):
    x = flow.arange(2.0 * columns).view(2, columns)
    found = nn.DataParallel(Mixed(), range(4), "cpu", dim=-1)(x, extra={"z": x.cuda()}, scale=3)
    assert found["y"].tolist() == (x * 6).tolist() and found["y"].is_cpu and found["none"] is None
    assert found["sums"][0].tolist() == [chunk.sum().item() for chunk in x.chunk(4, -1)]


@needs_four
def test_tensors_of_different_sizes_are_each_cut():
    class Joined(nn.Module):
        def forward(self, a, b):
            return flow.cat([a, b])

    parallel = nn.DataParallel(Joined(), [0, 1])
    assert parallel(flow.arange(4), flow.arange(10, 12)).tolist() == [0, 1, 10, 2, 3, 11]
    with pytest.raises(RuntimeError, match="must each divide"):
        parallel(flow.arange(4), flow.arange(3))
    with pytest.raises(RuntimeError, match="lacks"):
        parallel(flow.arange(4), flow.tensor(3))


@needs_four
def test_the_module_may_write_to_its_input_and_not_change_the_callers():
    x = flow.tensor([-1.0, 2.0, -3.0], device="cuda")
    assert nn.DataParallel(nn.ReLU(inplace=True), [0, 1])(x).tolist() == [0, 2, 0]
    assert x.tolist() == [-1, 2, -3]


@needs_four
def test_a_bad_index_in_the_last_chunk_is_reported():
    parallel = nn.DataParallel(nn.Embedding(5, 2).cuda(), [0, 1])
    with pytest.raises(IndexError, match="index 5 is out of bounds"):
        parallel(flow.tensor([0, 1, 5])).numpy()


def test_one_device_moves_the_module_and_its_inputs():
    layer, x = nn.Linear(3, 2), flow.randn(4, 3)
    expected = layer(x)
    parallel = nn.DataParallel(layer, [0])
    assert layer.weight.is_cuda
    close(parallel(x), expected)


@needs_four
def test_misuse_is_explained():
    with pytest.raises(RuntimeError, match="must be on cuda:0"):
        nn.DataParallel(nn.Linear(3, 2))(flow.ones(8, 3))
    for ids in ([0, 0], [0, 99], [], ["cpu"]):
        with pytest.raises(ValueError, match="GPUs"):
            nn.DataParallel(nn.Linear(3, 2), ids)
