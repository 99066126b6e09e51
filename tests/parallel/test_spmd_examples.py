from pathlib import Path

import numpy as np
import pytest

import jflow as flow
from examples import pmap_training, ring_attention

needs_eight = pytest.mark.skipif(flow.cuda.device_count() < 8, reason="needs 8 devices")


@pytest.mark.parametrize("devices", [1, pytest.param(8, marks=needs_eight)])
def test_a_pmap_step_follows_one_device(devices):
    (losses, model), (expected, reference) = pmap_training.train(devices), pmap_training.train(None)
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    assert losses[-1] < losses[0] / 2
    for found, wanted in zip(model.parameters(), reference.parameters()):
        np.testing.assert_allclose(found.numpy(), wanted.numpy(), atol=1e-4)


def test_ring_attention_has_the_values_and_gradients_of_one_device():
    assert np.max(ring_attention.main()) < 1e-4


@needs_eight
def test_the_docs_example_runs():
    code = (Path(__file__).parents[2] / "docs" / "spmd.md").read_text().split("```")[1].removeprefix("python")
    names = {}
    exec(code, names)
    assert names["losses"].shape == (8,)
