"""After an error the parameters are intact, training goes on, and no tensor has a wrong value."""

import copy
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jflow as flow
from jflow.engine import cache, compiler, launches, schedule
from jflow.runtime import LostTensorError

F = flow.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore:the work that runs")


class Trainer:
    def __init__(self, device):
        self.model = flow.nn.Sequential(flow.nn.Linear(4, 16), flow.nn.ReLU(), flow.nn.Linear(16, 4)).to(
            device
        )
        self.optimizer = flow.optim.Adam(self.model.parameters(), lr=0.1)
        self.x, self.y = flow.randn(4, 4).to(device), flow.arange(4).to(device)

    def step(self, x=None, y=None):
        self.optimizer.zero_grad()
        self.loss = F.cross_entropy(self.model(self.x if x is None else x), self.y if y is None else y)
        self.loss.backward()
        self.optimizer.step()
        return self.loss

    def weights(self):
        return [parameter.tolist() for parameter in self.model.parameters()]


@pytest.fixture
def trainer(device):
    return Trainer(device)


def assert_goes_on_like(trainer, twin):
    assert trainer.weights() == twin.weights()
    for _ in range(2):
        assert trainer.step().item() == pytest.approx(twin.step().item())


@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_bad_label_raises_at_the_next_read(trainer, steps_before):
    for _ in range(steps_before):
        trainer.step()
    twin = copy.deepcopy(trainer)
    loss = trainer.step(y=trainer.y + 1)
    with pytest.raises(IndexError, match=r"cross_entropy: index 4 .* size 4"):
        loss.item()
    with pytest.raises(LostTensorError, match="index 4"):
        loss.item()
    with pytest.raises(LostTensorError):
        trainer.model[0].weight.grad * 2
    assert_goes_on_like(trainer, twin)


def test_a_bad_label_stops_a_loop_that_never_reads(trainer):
    twin, total = copy.deepcopy(trainer), flow.zeros((), device=trainer.x.device)
    trainer.step(y=trainer.y - 7)
    with pytest.raises(IndexError, match="index -4"):
        for _ in range(launches.IN_FLIGHT + 1):
            total += trainer.step().detach()
    assert total.item() == 0
    assert_goes_on_like(trainer, twin)


def test_an_update_from_before_the_bad_index_stands(trainer):
    with flow.no_grad():
        trainer.model[2].bias.copy_(flow.arange(4.0, device=trainer.x.device).sqrt() * 0 + 5)
    with pytest.raises(IndexError):
        trainer.step(y=trainer.y + 1).item()
    assert trainer.model[2].bias.tolist() == [5] * 4


def test_a_bad_index_leaves_unrelated_updates_alone():
    weight, table = flow.tensor([0.0], device="cuda"), flow.tensor([1.0], device="cuda")
    weight.add_(1).add_(1)
    bad = table[flow.tensor([9], device="cuda")]
    schedule.run_pending()
    layer = flow.nn.Linear(2, 2, device="cuda")
    with pytest.raises(IndexError):
        bad.tolist()
    assert weight.item() == 2 and layer.weight.count_nonzero().item() == 4


def test_a_bad_index_is_reported_to_its_own_thread(trainer):
    other, twin = copy.deepcopy(trainer), copy.deepcopy(trainer)
    trainer.step(y=trainer.y + 1)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: other.step().item()).result()
    with pytest.raises(IndexError):
        trainer.weights()
    twin.step()
    assert other.weights() == twin.weights()


def test_a_lost_tensor_that_was_already_overwritten(trainer):
    twin = copy.deepcopy(trainer)
    loss = trainer.step(y=trainer.y + 1)
    trainer.optimizer.zero_grad(set_to_none=False)
    with pytest.raises(IndexError):
        loss.item()
    assert trainer.model[2].bias.grad.tolist() == [0] * 4
    assert_goes_on_like(trainer, twin)


def test_a_resized_out_beside_a_check():
    out, index = flow.empty(0, device="cuda"), flow.tensor([2, 0], device="cuda")
    flow.index_select(flow.arange(3.0, device="cuda"), 0, index, out=out)
    assert out.tolist() == [2, 0]


def test_a_bad_write_changes_nothing():
    x = flow.zeros(4, device="cuda")
    x[flow.tensor([1, 9], device="cuda")] = 1
    x[0] = 2
    with pytest.raises(IndexError, match="index 9"):
        x.tolist()
    assert x.tolist() == [0] * 4
    x[x == 0] = flow.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="selects 4 elements, but there are 3"):
        x.tolist()
    assert x.tolist() == [0] * 4


def test_a_bad_index_is_reported_when_only_the_gradient_is_read():
    weight = flow.tensor(np.ones((3, 2)), device="cuda", requires_grad=True)
    weight[flow.tensor([3], device="cuda")].sum().backward()
    with pytest.raises(IndexError, match="index 3"):
        weight.grad.tolist()


@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_batch_too_large_for_memory(trainer, steps_before):
    for _ in range(steps_before):
        trainer.step()
    twin, rows = copy.deepcopy(trainer), 2**36
    with flow.no_grad():
        for model in (twin.model, trainer.model):  # pending when the step fails, and not to be undone
            model[0].bias.copy_(model(trainer.x).flatten())
    with pytest.raises(flow.cuda.OutOfMemoryError, match="out of memory"):
        trainer.step(trainer.x.new_ones(rows, 4), trainer.y.new_zeros(rows))
    with pytest.raises(LostTensorError, match="out of memory"):
        trainer.loss.item()
    assert_goes_on_like(trainer, twin)


def test_a_shape_error_in_the_middle_of_a_step(trainer):
    twin = copy.deepcopy(trainer)
    with pytest.raises((RuntimeError, ValueError), match=r"4.*3"):
        trainer.step(y=trainer.y[:3])
    assert_goes_on_like(trainer, twin)


def signalled(action, number, countdown):
    """Run `action`, with a signal at one of the points where Python runs handlers. True if it came."""

    def on_event(frame, event, arg):
        nonlocal countdown
        countdown -= event in ("call", "c_return")
        if countdown == 0:
            countdown = -1
            signal.raise_signal(number)

    try:
        sys.setprofile(on_event)
        action()
        sys.setprofile(None)
    except KeyboardInterrupt:
        sys.setprofile(None)
    return countdown < 0


def test_a_signal_handler_may_run_and_read_everything_anywhere_in_a_step():
    x, twin = flow.tensor([0.5, 1.0], device="cuda"), np.array([0.5, 1.0], "float32")
    seen = []
    previous = signal.signal(signal.SIGUSR1, lambda *_: (flow.synchronize(), seen.append(x.tolist())))
    try:
        for countdown in range(1, 10_000):
            came = signalled(lambda: x.add_(x.cos() * x.sin()).mul_(-0.9).tolist(), signal.SIGUSR1, countdown)
            twin = (twin + np.cos(twin) * np.sin(twin)) * np.float32(-0.9)
            np.testing.assert_allclose(x.tolist(), twin, rtol=1e-4)
            if not came:
                break
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert len(seen) == countdown - 1 > 100


@pytest.fixture
def ctrl_c():
    """A shell starts its background jobs with the signal ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def test_ctrl_c_anywhere_in_a_step_leaves_it_done_or_not_begun(trainer, ctrl_c):
    trainer.step().item()
    moved = set()
    for countdown in range(1, 10_000, 7):
        before = trainer.weights()
        trainer.optimizer.param_groups[0]["weight_decay"] = 0.1  # so that every parameter moves
        was_interrupted = signalled(lambda: trainer.step().item(), signal.SIGINT, countdown)
        changes = {old != new for old, new in zip(before, trainer.weights())}
        assert len(changes) == 1
        if not was_interrupted:
            break
        moved |= changes
    assert moved == {False, True} and flow.is_grad_enabled()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("consumed", [False, True])
def test_a_launch_that_fails_unforeseen(monkeypatch, consumed):
    x, before, build = flow.arange(8, device="cuda"), list(range(8)), compiler.build
    flow.synchronize()  # not a read, after which some versions of JAX decline to donate

    def build_broken(variant):
        build(variant)
        executable = variant.executable

        def fail(*arguments):
            if consumed:
                executable(*arguments)
            raise jax.errors.JaxRuntimeError("INTERNAL: the device fell off the bus")

        variant.executable = fail
        return False

    with monkeypatch.context() as patch:
        patch.setattr(compiler, "build", build_broken)
        patch.setattr(cache, "entries", {})
        y = x.add_(1) * 2
        with pytest.raises(LostTensorError, match="fell off the bus"):
            y.tolist()
    with pytest.raises(LostTensorError, match="this tensor was lost"):
        y.tolist()
    if consumed:
        with pytest.raises(LostTensorError, match="this tensor was lost"):
            x.tolist()
        x.copy_(before)
    assert (x * 1).tolist() == before


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda x: x + x[0, :2], RuntimeError, r"add: .*\(2, 3\) and \(2,\)"),
        (lambda x: x @ x, RuntimeError, r"matmul: .*2, 3.*2, 3"),
        (lambda x: x @ x.t().double(), RuntimeError, "float32 and float64"),
        (lambda x: x.sum(2), IndexError, r"\[-2, 1\], but got 2"),
        (lambda x: x[2], IndexError, "index 2 .* size 2"),
        (lambda x: x[0, 0, 0], IndexError, r"3 for a tensor of shape \(2, 3\)"),
        (lambda x: x[x], IndexError, "float32"),
        (lambda x: x[x[0] > 0], IndexError, r"\(3,\) .* \(2,\)"),
        (lambda x: x[::-1], RuntimeError, "-1"),
        (lambda x: x.view(4), RuntimeError, r"\(4,\) .* 6 elements"),
        (lambda x: x.t().view(6), RuntimeError, "reshape"),
        (lambda x: x.expand(4, 3), RuntimeError, r"\(2, 3\) to \(4, 3\)"),
        (lambda x: x[0].add_(x), RuntimeError, r"\(2, 3\) .* \(3,\)"),
        (lambda x: x.long().mul_(0.5), RuntimeError, "float32 .* int64"),
        (lambda x: x[0].expand(2, 3).add_(1), RuntimeError, "expanded"),
        (lambda x: x.copy_(x.t()), RuntimeError, r"\(3, 2\) .* \(2, 3\)"),
        (lambda x: x.cpu() + x.cuda(), RuntimeError, "cuda:0 and cpu:0"),
        (lambda x: x.to("cuda:99"), RuntimeError, "cuda:99 is not available"),
        (lambda x: x.to("tpu"), RuntimeError, "unknown device 'tpu'"),
        (lambda x: x.item(), RuntimeError, r"\(2, 3\)"),
        (lambda x: x + 2**70, RuntimeError, str(2**70)),
        (lambda x: x.byte().fill_(300), RuntimeError, "300 .* uint8"),
        (lambda x: x.add("one"), TypeError, "str"),
        (lambda x: x.sum(axes=1), TypeError, "axes"),
    ],
)
def test_bad_input_raises_at_the_line_and_not_from_jax(device, action, error, message):
    x = flow.ones(2, 3, device=device)
    with pytest.raises(error, match=message) as caught:
        action(x)
    assert not any("jax" in entry.path.parts for entry in caught.traceback)
    assert x.tolist() == [[1] * 3] * 2
