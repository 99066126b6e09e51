import importlib.util
import os
import tempfile

import pytest

# Without a real GPU, XLA host devices stand in for "cuda:0" to "cuda:7".
if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
    os.environ.setdefault("JFLOW_VIRTUAL_DEVICES", "8")
# A cache of the test run's own, shared by its workers, so that no earlier run can hide a compile.
if "JFLOW_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="jflow-tests-")
    os.environ["JFLOW_CACHE_DIR"] = _cache.name

import jflow as flow

flow.backends.cudnn.allow_tf32 = False  # the references are computed on the CPU


@pytest.fixture(autouse=True)
def _fresh_start():
    """Each test is seeded, and leaves no pending work or unreported fault to the next."""
    flow.manual_seed(0)
    yield
    flow.synchronize()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.param


class Activity:
    """What the engine did since `restart`. A program loaded from disk counts as built."""

    def __init__(self):
        self.restart()

    def restart(self):
        self.before = flow.runtime.report()

    @property
    def runs(self):
        return flow.runtime.report().runs - self.before.runs

    @property
    def built(self):
        now = flow.runtime.report()
        return now.compiled + now.loaded - self.before.compiled - self.before.loaded


@pytest.fixture
def activity():
    return Activity()
