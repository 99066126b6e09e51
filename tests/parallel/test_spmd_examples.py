import numpy as np
import pytest

import jflow as flow
from examples import pmap_training, ring_attention

pytestmark = pytest.mark.skipif(flow.cuda.device_count() < 8, reason="needs 8 devices")


def test_a_pmap_step_on_8_devices_follows_one_device():
    (losses, model), (expected, reference) = pmap_training.train(8), pmap_training.train(None)
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    assert losses[-1] < losses[0] / 2
    for found, wanted in zip(model.parameters(), reference.parameters()):
        np.testing.assert_allclose(found.numpy(), wanted.numpy(), atol=1e-4)


def test_ring_attention_has_the_values_and_gradients_of_one_device():
    assert np.max(ring_attention.main()) < 1e-4
