"""Where runs fall, and that it changes nothing."""

import gc
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest

import jflow as flow
from jflow.engine import cache, launches, schedule, scope

F = flow.nn.functional


def pending_nodes():
    return sum(len(graph.nodes) for graph in scope.threads.scope.graphs)


def make(device):
    model = flow.nn.Sequential(flow.nn.Linear(6, 8), flow.nn.ReLU(), flow.nn.Linear(8, 3)).to(device)
    optimizer = flow.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    return model, optimizer, flow.randn(40, 6).to(device), flow.randint(3, (40,)).to(device)


def test_a_step_is_one_program(device, activity):
    model, optimizer, x, y = make(device)
    losses = []
    for step in range(6):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step == 0:
            activity.restart()
    assert (activity.runs, activity.built) == (5, 0)
    assert losses == sorted(losses, reverse=True)


def test_reading_the_next_batch_does_not_cut_the_step(device, activity):
    model, optimizer, x, y = make(device)
    for _ in range(3):
        activity.restart()
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        before = pending_nodes()
        assert 0 <= (flow.randint(5, (2,), device=device) + 1).sum().item() <= 10
        assert pending_nodes() == before
        loss.backward()
        optimizer.step()
    assert activity.runs == (1 if device == "cpu" else 2)


def test_early_reads_run_the_forward_pass_once(device, activity):
    model, _, x, _ = make(device)
    output = model(x)
    terms = [output.sum(), output.max(), output.square().mean()]
    activity.restart()
    assert all(np.isfinite(term.item()) for term in terms)
    assert activity.runs == 1


def test_accumulation_needs_no_barrier(device, activity):
    model, optimizer, x, y = make(device)

    def step(parts):
        optimizer.zero_grad()
        sizes = []
        for part in range(parts):
            F.cross_entropy(model(x[part * 4 : part * 4 + 4]), y[part * 4 : part * 4 + 4]).backward()
            sizes.append(pending_nodes())
        optimizer.step()
        return max(sizes)

    largest = step(4)
    activity.restart()
    assert step(10) == largest
    assert activity.built == 0


@pytest.mark.parametrize("gradients", [False, True])
def test_an_evaluation_loop_runs_batch_by_batch(device, gradients):
    model, _, x, y = make(device)
    model.train(not gradients)
    correct, sizes = 0, []
    with flow.set_grad_enabled(gradients):
        for start in range(0, 40, 4):
            correct += (model(x[start : start + 4]).argmax(1) == y[start : start + 4]).sum()
            sizes.append(pending_nodes())
        assert correct.item() == (model(x).argmax(1) == y).sum().item()
    assert max(sizes) == sizes[2]


def test_3000_changing_steps_compile_nothing_and_leave_nothing_behind(activity):
    model, optimizer, x, y = make("cuda")
    total = flow.zeros((), device="cuda")

    def census():
        flow.synchronize()
        gc.collect()
        return len(gc.get_objects()), len(jax.live_arrays())

    for step in range(3000):
        optimizer.param_groups[0]["lr"] = 0.1 * (step % 11) / 10
        rows = slice(step % 30, step % 30 + 8)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x[rows]), y[rows])
        loss.backward()
        optimizer.step()
        total += loss.detach()
        assert len(launches.stream_of(x.device).launches) <= launches.IN_FLIGHT
        if step == 20:
            objects, arrays = census()
            activity.restart()
    assert census()[0] < objects + 500 and census()[1] <= arrays
    assert activity.built == 0 and 0 < total.item() < 3000 * np.log(3)


def test_a_deep_models_steps_set_off_no_garbage_collection():
    model = flow.nn.Sequential(*(flow.nn.Linear(2, 2) for _ in range(60)))
    optimizer, x = flow.optim.SGD(model.parameters(), momentum=0.9), flow.ones(2)
    for step in range(70):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()
        flow.synchronize()
        if step == 39:
            gc.collect(0)  # by now Python's free lists are full, and filling them counts as growth
            before = gc.get_stats()
    assert gc.get_stats() == before


def test_a_long_loop_is_cut_into_chunks_of_one_program(monkeypatch, activity):
    monkeypatch.setattr(schedule, "NODE_LIMIT", 50)
    monkeypatch.setattr(scope, "NODE_LIMIT", 50)
    flow.synchronize()
    state, expected = flow.tensor([0.1, 0.2], device="cuda").cos().exp(), np.exp(np.cos([0.1, 0.2]))
    for step in range(1600):
        state, expected = (state.sin() * 0.5).sin() + 1, np.sin(np.sin(expected) * 0.5) + 1
        assert pending_nodes() <= 52
        if step == 40:
            activity.restart()
    assert activity.built == 0 and activity.runs > 100
    np.testing.assert_allclose(state.tolist(), expected, rtol=1e-5)


def test_a_chunk_returns_only_what_is_still_wanted(monkeypatch):
    monkeypatch.setattr(schedule, "NODE_LIMIT", 50)
    monkeypatch.setattr(scope, "NODE_LIMIT", 50)
    flow.synchronize()
    state, start = flow.ones(7, device="cuda"), next(cache.clock)
    for _ in range(60):
        state = state.tanh()
    variants = [variant for entry in cache.used_since(start) for variant in entry.variants]
    assert max(len(variant.outputs) for variant in variants) == 1


def test_inputs_that_only_pending_work_holds_are_bounded(monkeypatch, activity):
    monkeypatch.setattr(schedule, "INPUT_LIMIT", 40_000)
    held = [flow.tensor(np.ones(1000), device="cuda") for _ in range(20)]
    total = sum(tensor.sum() for tensor in held)
    assert activity.runs == 0 and total.item() == 20_000
    for _ in range(30):
        total = total + flow.tensor(np.ones(1000), device="cuda").sum()
        assert pending_nodes() <= 16
    assert total.item() == 50_000


def test_writes_through_a_view_do_not_pile_up(activity):
    x = flow.zeros(4, 4, device="cuda")
    flat = x.view(-1)
    for step in range(8):
        flat[step : step + 2] += 1
        flow.synchronize()
        if step == 1:
            activity.restart()
    assert activity.built == 0
    assert flat.tolist() == [1, *[2] * 7, 1, *[0] * 7]


def test_results_are_independent():
    x = flow.tensor([1.0, 2.0], device="cuda")
    sums = [(x + step).sum() for step in range(3)]
    assert [each.item() for each in sums] == [3, 5, 7]


def test_unreachable_work_is_dropped(activity):
    flow.ones(7, device="cuda").exp().sum()
    flow.synchronize()
    assert (activity.runs, activity.built) == (0, 0)


@pytest.mark.parametrize("narrow", [flow.bfloat16, flow.float16])
def test_an_explicit_cast_always_rounds(narrow):
    x = flow.tensor([1.0001, 3.14159], device="cuda")
    fused = ((x * 1).to(narrow).float() * 1).tolist()
    assert fused == x.to(narrow).tolist() != x.tolist()


def test_small_host_work_compiles_nothing(activity):
    flow.nn.Sequential(flow.nn.Conv2d(3, 8, 3), flow.nn.BatchNorm2d(8), flow.nn.Linear(2048, 1024))
    image = flow.from_numpy(np.random.default_rng(0).integers(0, 255, (50, 60, 3), dtype="uint8"))
    crops = []
    for index in flow.randperm(20)[:4]:
        crop = image[index : index + 9 + flow.randint(9, ()).item()].permute(2, 0, 1).float().div(255)
        crops.append(((crop - crop.mean()) / 0.5).flip(-1)[:, :8])
    assert flow.stack(crops).shape == (4, 3, 8, 60) and pending_nodes() == 0
    assert (activity.runs, activity.built) == (0, 0)


def test_op_by_op_runs_at_each_line_with_the_same_result(activity):
    def work():
        flow.manual_seed(3)
        x = flow.randn(5, device="cuda", requires_grad=True)
        y = x.exp()
        y[1:3] *= 2
        y.sum().backward()
        return x.grad

    with flow.runtime.op_by_op():
        stepwise = work()
        assert pending_nodes() == 0 and activity.runs > 6
        with pytest.raises(IndexError):
            stepwise[flow.tensor([7])]
    np.testing.assert_allclose(stepwise.tolist(), work().tolist(), rtol=1e-6)


def in_threads(work, count):
    errors = []

    def guarded(index):
        try:
            work(index)
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=guarded, args=(index,)) for index in range(count)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert not errors


def test_threads_train_their_own_models_as_they_would_alone(device):
    def run(setup):
        model, optimizer, x, y = setup
        for _ in range(30):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
        return loss.item()

    def setups():
        flow.manual_seed(1)
        return [make(device) for _ in range(4)]

    alone, shared, together = [run(setup) for setup in setups()], setups(), {}
    in_threads(lambda index: together.update({index: run(shared[index])}), 4)
    assert [together[index] for index in range(4)] == pytest.approx(alone)


@pytest.mark.filterwarnings("ignore:the work that runs")
def test_threads_share_pending_tensors_and_a_leaf(device):
    weight = flow.ones(4, device=device, requires_grad=True)
    scale, table = flow.ones(4, device=device).exp(), flow.zeros(4, 10, device=device)

    def work(index):
        for column in range(10):
            (weight * scale).sum().backward()
            table[index, column] = column
            assert scale.tolist() == pytest.approx([np.e] * 4)
            flow.synchronize()

    with flow.no_grad():  # it holds for this thread only
        in_threads(work, 4)
    assert weight.grad.tolist() == pytest.approx([40 * np.e] * 4)
    assert table.tolist() == [list(range(10))] * 4


def test_work_left_pending_by_a_finished_thread_can_be_read():
    results = []
    in_threads(lambda index: results.append(flow.ones(3, device="cuda") * 2), 1)
    gc.collect()
    assert (results[0] + 1).tolist() == [3, 3, 3]


def test_a_step_on_another_threads_pending_batch_runs_here(activity):
    model, optimizer, _, y = make("cuda")
    batches = []
    in_threads(lambda index: batches.append(flow.ones(40, 6, device="cuda") / 255), 1)
    F.cross_entropy(model(batches[0]), y).backward()
    optimizer.step()
    assert model[0].weight._read().graph is None


def test_results_that_only_pending_work_holds_are_bounded(monkeypatch):
    monkeypatch.setattr(schedule, "INPUT_LIMIT", 2**22)
    total = 0
    for step in range(20):
        large = flow.full((2**18,), float(step), device="cuda").abs()
        assert large.max().item() == step
        total += large.mean()
        assert pending_nodes() <= 14
    assert total.item() == 190


def test_jax_settings_are_left_alone():
    big = flow.tensor([2**40 + 1], device="cuda")
    assert (big * 2).item() == 2**41 + 2
    assert (flow.tensor(1.0, dtype=flow.float64, device="cuda") * (1 + 1e-12)).item() == 1 + 1e-12
    assert jax.numpy.arange(3).dtype == "int32" and jax.config.jax_compilation_cache_dir is None


def test_cuda_without_a_gpu_is_a_clear_error(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.delenv("JFLOW_VIRTUAL_DEVICES", raising=False)
    script = "import jflow as flow; print(flow.cuda.is_available()); flow.ones(1).cuda()"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (
        result.stdout == "False\n"
        and "RuntimeError: cuda:0 is not available: JAX sees no GPU" in result.stderr
    )


def test_import_and_host_work_start_no_backend(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "none-such")
    script = """
import sys, jflow as flow
print(flow.nn.Linear(3, 3).weight.shape, (flow.arange(3) * 2).tolist(), {"torch", "optax"} & set(sys.modules))
"""
    assert (
        subprocess.check_output([sys.executable, "-c", script], text=True)
        == "jflow.Size([3, 3]) [0, 2, 4] set()\n"
    )
