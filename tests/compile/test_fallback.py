"""What cannot be replayed runs as ordinary code, with one warning."""

import functools
import itertools
import random
import threading
import time

import numpy as np
import pytest

import jflow as flow
from jflow import nn
from jflow.compile import UncompiledWarning


def branches():
    return lambda x: x * 2 if x.sum() > 0 else -x


def masks():
    return lambda x: x[x > 0].sum()


def numpy_random():
    np.random.seed(0)
    return lambda x: x * 2 if np.random.rand() < 0.8 else x


def python_random():
    generator = random.Random(0)
    return lambda x: x * 2 if generator.random() < 0.8 else x


def numpy_generator():
    generator = np.random.default_rng(0)
    return lambda x: x * 2 if generator.random() < 0.8 else x


def iterator():
    gains = iter([1] * 5 + [2] * 20)
    return lambda x: x * next(gains)


def hidden_counter():
    advance = itertools.count().__next__
    return lambda x: x * advance()


def counter():
    count = 0

    def function(x):
        nonlocal count
        count += 1
        return x * (count > 12)

    return function


def appends():
    seen = []
    return lambda x: seen.append(x + 1) or sum(seen)


def scheduler():
    model = nn.Linear(3, 1)
    optimizer = flow.optim.SGD(model.parameters(), lr=0.1)
    schedule = flow.optim.lr_scheduler.StepLR(optimizer, 5)

    def step(x):
        model(x).sum().backward()
        optimizer.step()
        schedule.step()
        return model.weight

    return step


def cached_tensor():
    weight = functools.cache(lambda: flow.ones(3))
    weight().add_(1)
    return lambda x: x * weight()


def seeds():
    return lambda x: x * flow.rand(3, generator=flow.Generator().manual_seed(1))


def returns_an_object():
    return lambda x: (x + 1, abs)


def leaves_a_hook():
    weight = flow.ones(3, requires_grad=True)

    def function(x):
        hidden = x * weight
        hidden.register_hook(lambda grad: grad * x)
        return hidden.sum()

    return function


def large_array():
    table = np.zeros((2**19, 3), "float32")
    return lambda x: x + flow.tensor(table[0])


def reads_shared_memory():
    return lambda x: x * float(flow.from_numpy(np.ones(1)).sum() + x.numpy()[0])


def another_thread_reads():
    def function(x):
        y, found = x + 1, []
        reader = threading.Thread(target=lambda: found.append((y * 2).tolist()))
        reader.start()
        reader.join()
        return y + found[0][0]

    return function


CAUSES = {
    branches: "reads a tensor's value, at .*test_fallback.py:18",
    masks: "reads a tensor's value",
    numpy_random: "NumPy's random numbers",
    python_random: "Python's or NumPy's random numbers",
    numpy_generator: "NumPy's random numbers",
    iterator: "advance the iterator gains",
    hidden_counter: r"other numbers from call to call: \[0\], then \[1\]",
    counter: "never meets a signature twice: now it finds count changed",
    appends: "adds to.*a Python container",
    scheduler: "changes optimizer.param_groups|finds .*last_step changed",
    cached_tensor: r"uses a tensor, float32\[3\]",
    seeds: "seeds a generator",
    returns_an_object: "returns a builtin_function_or_method",
    leaves_a_hook: "leaves a hook",
    large_array: "table, a NumPy array too large",
    reads_shared_memory: "reads a tensor's value",
    another_thread_reads: "has a tensor's value needed",
}


@pytest.mark.parametrize("make", CAUSES)
def test_the_result_is_right_and_one_warning_says_why(agree, make):
    def script(compile):
        function = compile(make())
        for _ in range(16):
            yield function(flow.randn(3))

    with pytest.warns(UncompiledWarning, match=CAUSES[make]) as caught:
        assert agree(script) == 0
    assert len([each for each in caught if each.category is UncompiledWarning]) == 1


def test_the_warning_for_a_branch_comes_at_once_and_points_at_its_line():
    with pytest.warns(UncompiledWarning) as caught:
        flow.oneflow_compile(branches())(flow.ones(1))
    assert (caught[0].filename, caught[0].lineno) == (__file__, branches.__code__.co_firstlineno + 1)


def test_a_clock_that_reaches_an_op_is_noticed():
    function = flow.oneflow_compile(lambda x: x + time.perf_counter_ns() % 2**40)
    with pytest.warns(UncompiledWarning, match="other numbers"):
        results = [function(flow.tensor(0)).item() for _ in range(4)]
    assert len(set(results)) == 4


def test_setting_up_in_the_first_call_is_no_reason_to_fall_back(agree):
    class Normalise(nn.Module):
        shift = None

        def forward(self, x):
            if self.shift is None:
                self.shift = x.mean().item()
            return x - self.shift

    def script(compile):
        model = compile(Normalise())
        for _ in range(5):
            yield model(flow.randn(3))

    assert agree(script) == 2


def test_a_number_that_always_changes_stops_being_recorded(agree):
    def script(compile):
        function = compile(lambda x, gain: x * gain)
        for gain in [*range(30), 50, 50, 50, 50, 50]:
            yield function(flow.ones(2), gain)

    with pytest.warns(UncompiledWarning, match="is given 17 in place of 16 .*can be a tensor"):
        assert agree(script) == 2


def test_without_dynamic_new_signatures_do_not_evict_old_ones():
    double = flow.oneflow_compile(lambda x: x * 2, options={"size": 1, "dynamic": False})
    with pytest.warns(UncompiledWarning, match="size=1"):
        for length in (1, 2, 1, 2, 1, 2):
            assert double(flow.ones(length)).tolist() == [2] * length
    assert (double.replayer.recordings, double.replayer.replays) == (2, 1)


def test_weights_that_numpy_shares_are_still_updated(agree):
    def script(compile):
        weight = flow.ones(2)
        function = compile(lambda: weight.mul_(2))
        for turn in range(6):
            if turn == 3:
                array = weight.numpy()
            yield function(), turn >= 3 and array.tolist()

    with pytest.warns(UncompiledWarning, match="NumPy shares"):
        assert agree(script) == 1


def test_a_backward_pass_into_earlier_work(agree):
    def script(compile):
        weight = flow.ones(2, requires_grad=True)
        finish = compile(lambda hidden: hidden.sum().backward())
        for turn in range(5):
            yield finish(weight + 1 if turn < 3 else -weight), weight.grad

    with pytest.warns(UncompiledWarning, match="before it was called"):
        agree(script)


def test_anomaly_detection_sees_inside():
    function = flow.oneflow_compile(lambda x: x.log())
    for _ in range(3):
        function(flow.ones(1))
    with flow.autograd.detect_anomaly(), pytest.raises(RuntimeError, match="log"):
        function(-flow.ones(1))
