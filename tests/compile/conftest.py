import warnings

import numpy as np
import pytest

import jflow as flow
from jflow.compile import UncompiledWarning
from jflow.core.trees import flatten


@pytest.fixture(autouse=True)
def _falling_back_is_an_error():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UncompiledWarning)
        yield


def observed(tree):
    leaves = []
    shape = flatten(tree, leaves)
    return shape, [
        (type(leaf), leaf.dtype, leaf.device, leaf.requires_grad, np.array(leaf.tolist()))
        if isinstance(leaf, flow.Tensor)
        else (leaf, 0)
        for leaf in leaves
    ]


def replays(compiled):
    return getattr(compiled, "_compiled", compiled).replayer.replays


@pytest.fixture
def agree():
    """Run `script(compile)` with and without compiling. What it yields must agree. Returns the replays."""

    def run(script, compile):
        flow.manual_seed(0)
        return [observed(each) for each in script(compile)]

    def check(script, **options):
        made = []

        def compile(target):
            made.append(flow.oneflow_compile(target, options=options))
            return made[-1]

        expected, found = run(script, lambda target: target), run(script, compile)
        assert expected
        for step, ((shape, leaves), (found_shape, found_leaves)) in enumerate(
            zip(expected, found, strict=True)
        ):
            assert found_shape == shape, step
            for (*kind, elements), (*found_kind, found_elements) in zip(leaves, found_leaves):
                assert found_kind == kind, step
                np.testing.assert_allclose(found_elements, elements, 1e-5, 1e-6, err_msg=f"result {step}")
        return sum(map(replays, made))

    return check
