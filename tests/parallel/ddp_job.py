"""What each rank checks of DistributedDataParallel. PyTorch's own runs beside it, in the same processes."""

import contextlib
import copy
import gc
import io
import os
import pickle
import sys
import warnings
import weakref
from unittest import mock

import numpy as np
import pytest
import torch

import jflow as flow
from jflow import nn
from jflow.compile import UncompiledWarning
from jflow.engine import watchdog
from jflow.nn.parallel import DistributedDataParallel as DDP
from jflow.parallel.groups import ProcessGroup
from jflow.utils.checkpoint import checkpoint

RANK, SIZE = flow.env.get_rank(), flow.env.get_world_size()
DEVICE = sys.argv[1]
CHECKS = []


def check(function):
    CHECKS.append(function)


def device_of(lib):
    return DEVICE if lib is flow else "cpu"


def make(lib, norm=True):
    """A model with frozen, tied and optional parts, whose weights differ from rank to rank."""

    class Net(lib.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm = lib.nn.Linear(4, 4), lib.nn.BatchNorm1d(4) if norm else lib.nn.Identity()
            self.tied, self.optional, self.never = (lib.nn.Linear(4, 4) for _ in range(3))
            self.tied.weight = self.first.weight
            self.first.bias.requires_grad_(False)

        def forward(self, x, optional=True):
            x = self.norm(self.first(x)).tanh()
            return self.tied(self.optional(x) if optional else x)

    net, rng = Net(), np.random.default_rng(RANK)
    with lib.no_grad():
        for parameter in net.parameters():
            parameter.copy_(lib.tensor(rng.normal(size=tuple(parameter.shape)).astype("float32") / 2))
    return net.to(device_of(lib))


def wrapped(lib, **options):
    return lib.nn.parallel.DistributedDataParallel(make(lib), find_unused_parameters=lib is torch, **options)


def sgd(lib, model):
    return lib.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)


def batch(lib, step, rows=4, rank=RANK):
    rng = np.random.default_rng([step, rank])
    x, y = rng.normal(size=(rows, 4)).astype("float32"), rng.integers(4, size=rows)
    return lib.tensor(x, device=device_of(lib)), lib.tensor(y, device=device_of(lib))


def loss_of(lib, model, x, y, *args):
    return lib.nn.functional.cross_entropy(model(x, *args), y)


def array(tensor):
    return tensor.detach().cpu().double().numpy()


def assert_identical(tensors):
    found = [None] * SIZE
    torch.distributed.all_gather_object(found, [array(tensor).tobytes() for tensor in tensors])
    assert all(each == found[0] for each in found)


def assert_same(ours, theirs):
    """The replicas are identical, and equal PyTorch's, once it has sent its buffers."""
    with torch.no_grad():
        theirs.eval()(torch.zeros(2, 4))
    theirs.train()
    assert_identical(list(ours.state_dict().values()))
    expected = theirs.module.state_dict()
    assert list(ours.state_dict()) == list(expected)
    for name, tensor in ours.state_dict().items():
        np.testing.assert_allclose(array(tensor), array(expected[name]), atol=2e-5, err_msg=name)
    for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert (own.grad is None) == (other.grad is None)
        if own.grad is not None:
            np.testing.assert_allclose(array(own.grad), array(other.grad), atol=2e-5)


def follows_pytorch(loop):
    """`loop(lib, model, optimizer)` leaves both libraries in one state."""

    def run():
        models = [wrapped(lib) for lib in (flow, torch)]
        for lib, model in zip((flow, torch), models):
            loop(lib, model, sgd(lib, model))
        assert_same(*models)

    run.__name__ = loop.__name__
    check(run)


@contextlib.contextmanager
def collectives_made(count):
    before = watchdog.watchdog.counts.total()
    yield
    assert watchdog.watchdog.counts.total() - before == count


@follows_pytorch
def unused_parameters_unequal_batches_and_clipping(lib, model, optimizer):
    for step, users in enumerate([range(SIZE), [SIZE - 1], [], [0]]):
        optimizer.zero_grad()
        loss_of(lib, model, *batch(lib, step, 4 + RANK * (step == 3)), RANK in users).backward()
        assert (model.module.optional.weight.grad is None) == (not users)
        lib.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()


@follows_pytorch
def accumulation(lib, model, optimizer):
    with model.no_sync():
        loss_of(lib, model, *batch(lib, 0), RANK == 0).backward()
    loss_of(lib, model, *batch(lib, 1), False).backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    for step in range(3):
        model.require_backward_grad_sync = step > 0
        loss_of(lib, model, *batch(lib, step)).backward()
    optimizer.step()


@follows_pytorch
def several_forward_passes(lib, model, optimizer):
    for step in range(2):
        optimizer.zero_grad()
        # PyTorch 2.11 refuses the backward pass if it has sent a buffer that it had saved.
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            loss = loss_of(lib, model, *batch(lib, step)) + loss_of(lib, model, *batch(lib, step + 2))
        loss.backward()
        optimizer.step()


def follows_pytorch_compiled(prepare):
    """`prepare()` gives a model and its step. Once that replays, the model's Python no longer runs."""

    def run():
        theirs = wrapped(torch)
        optimizer = sgd(torch, theirs)
        model, step = prepare()
        for at in range(8):
            optimizer.zero_grad()
            loss = loss_of(torch, theirs, *batch(torch, at), RANK == 0)
            loss.backward()
            optimizer.step()
            with counting_forward_calls(model) as calls:
                assert step(*batch(flow, at)).item() == pytest.approx(loss.item(), abs=1e-4)
        assert not calls
        if not isinstance(step, nn.Graph):
            return assert_same(model, theirs)
        optimizer.zero_grad()
        assert_same(model, theirs)

    run.__name__ = prepare.__name__
    check(run)


@contextlib.contextmanager
def counting_forward_calls(model):
    calls, code = [], type(model.module.first).forward.__code__
    sys.settrace(lambda frame, *_: calls.append(1) if frame.f_code is code else None)
    try:
        yield calls
    finally:
        sys.settrace(None)


def step_of(model, *args):
    optimizer = sgd(flow, model)

    def step(x, y):
        optimizer.zero_grad()
        loss = loss_of(flow, model, x, y, *args)
        loss.backward()
        optimizer.step()
        return loss

    return step


@follows_pytorch_compiled
def compiled_whole_step():
    model = wrapped(flow)
    return model, flow.oneflow_compile(step_of(model, RANK == 0))


@follows_pytorch_compiled
def compiled_outside():
    model = flow.oneflow_compile(wrapped(flow))
    assert isinstance(model, DDP)
    return model, step_of(model, RANK == 0)


@follows_pytorch_compiled
def compiled_inside():
    model = DDP(flow.oneflow_compile(make(flow)))
    return model, step_of(model, RANK == 0)


@follows_pytorch_compiled
def compiled_function_around_it():
    model = wrapped(flow)
    forward = flow.oneflow_compile(lambda x, optional: model(x, optional))
    optimizer = sgd(flow, model)

    def step(x, y):
        optimizer.zero_grad()
        loss = loss_of(flow, forward, x, y, RANK == 0)
        loss.backward()
        optimizer.step()
        return loss

    return model, step


@follows_pytorch_compiled
def graph():
    class Training(nn.Graph):
        def __init__(self, model):
            super().__init__()
            self.model = model
            self.add_optimizer(sgd(flow, model))

        def build(self, x, y):
            loss = loss_of(flow, self.model, x, y, RANK == 0)
            loss.backward()
            return loss

    model = wrapped(flow)
    return model, Training(model)


@check
def a_compiled_step_with_no_sync_and_one_rank_uncompiled():
    def train(compile):
        model = wrapped(flow)
        optimizer = sgd(flow, model)

        @compile
        def step(x, y):
            optimizer.zero_grad()
            with model.no_sync():
                loss_of(flow, model, x, y).backward()
            loss_of(flow, model, -x, y).backward()
            optimizer.step()

        for at in range(6):
            with collectives_made(1):
                step(*batch(flow, at))
        return list(model.state_dict().values())

    ours, eager = train(flow.oneflow_compile(use_graph=RANK == 0)), train(lambda step: step)
    assert_identical(ours)
    for own, expected in zip(ours, eager):
        np.testing.assert_allclose(array(own), array(expected), atol=1e-5)


@check
def a_compiled_step_whose_unused_parameters_vary_runs_uncompiled():
    model = DDP(make(flow), find_unused_parameters=True)
    step = flow.oneflow_compile(lambda optional: model(batch(flow, 0)[0], optional).sum().backward())
    with pytest.warns(UncompiledWarning, match="static_graph=True"):
        for users in [[], [], [], [], [0], []]:
            model.zero_grad()
            step(RANK in users)
            assert (model.optional.weight.grad is None) == (not users)


def mean_gradients(model, loss):
    """Of a plain copy of `model`, where `loss(model, rank)` is one rank's."""
    plain = copy.deepcopy(model.module)
    plain.zero_grad()
    sum(loss(plain, rank) / SIZE for rank in range(SIZE)).backward()
    return [parameter.grad for parameter in plain.parameters()]


def assert_gradients(model, expected, tolerance=1e-5):
    assert_identical([each.grad for each in model.parameters() if each.grad is not None])
    for parameter, grad in zip(model.parameters(), expected, strict=True):
        assert (parameter.grad is None) == (grad is None)
        if grad is not None:
            np.testing.assert_allclose(array(parameter.grad), array(grad), atol=tolerance, rtol=tolerance)


def plain_loss(model, rank=RANK):
    return loss_of(flow, model, *batch(flow, 0, rank=rank))


@check
def every_way_into_the_parameters_is_averaged_once():
    model = DDP(make(flow, norm=False))
    expected = mean_gradients(model, plain_loss)

    class Reentrant(flow.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x.detach()
            return model.module(x)

        @staticmethod
        def backward(ctx, grad):
            for _ in range(2):
                with flow.enable_grad():
                    model.module(ctx.x).backward(grad / 2)

    trained = [each for each in model.parameters() if each.requires_grad]
    for backward in (
        lambda: plain_loss(model.module).backward(),
        lambda: plain_loss(model.forward).backward(),
        lambda: plain_loss(lambda x: checkpoint(model, x)).backward(),
        lambda: plain_loss(lambda x: Reentrant.apply(x.requires_grad_())).backward(),
        lambda: plain_loss(model).backward(create_graph=True),
        lambda: plain_loss(model).backward(inputs=trained),
    ):
        model.zero_grad()
        with collectives_made(1):
            backward()
        assert_gradients(model, expected)


@check
def gradients_keep_their_identity_and_their_aliases():
    model = DDP(make(flow, norm=False))
    expected = mean_gradients(model, plain_loss)
    flat = flow.zeros(20, device=DEVICE)
    model.first.weight.grad = flat[2:18].view(4, 4)
    kept = model.tied.bias.grad = flow.zeros(4, device=DEVICE)
    plain_loss(model).backward()
    assert_gradients(model, expected)
    assert model.tied.bias.grad is kept
    assert flat[2:18].tolist() == model.first.weight.grad.flatten().tolist()


@check
def parameters_that_thaw_or_are_replaced_after_wrapping():
    model = DDP(DDP(make(flow, norm=False).requires_grad_(False)))
    model.first.bias.requires_grad_(True)
    plain_loss(model).backward()
    assert_gradients(model, mean_gradients(model, plain_loss))
    model.first.bias = nn.Parameter(flow.ones(4, device=DEVICE))
    plain_loss(model).backward()
    assert_gradients(model, mean_gradients(model, plain_loss))


@check
def parameters_that_the_wrapper_has_never_been_called_with():
    for change in (
        lambda model: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True),
        lambda model: model.add_module("0", copy.deepcopy(model[0])),
    ):
        model = DDP(nn.Sequential(nn.Linear(4, 4)).to(DEVICE))
        change(model)
        plain_loss(model.module).backward()
        assert_gradients(model, mean_gradients(model, plain_loss))


@check
def a_forward_pass_with_no_backward_pass_decides_nothing():
    model = DDP(make(flow))
    with model.no_sync():
        plain_loss(model)
    plain_loss(model.module).backward()
    assert_gradients(model, mean_gradients(model, plain_loss))
    kept = plain_loss(model)
    with collectives_made(0), model.no_sync():
        for way in (model.module, model) if RANK == 0 else ():
            plain_loss(way).backward()
    model.zero_grad()
    with collectives_made(1), model.no_sync():
        kept.backward()
    assert_gradients(model, mean_gradients(model, plain_loss))
    model.zero_grad()
    plain_loss(model)
    with model.no_sync():
        RANK or plain_loss(model).backward()
    with collectives_made(2):  # the buffers first
        plain_loss(model).backward()


@check
def a_replayed_forward_pass_outside_no_sync_is_averaged():
    model = DDP(make(flow, norm=False))
    forward, expected = flow.oneflow_compile(lambda x: model(x)), mean_gradients(model, plain_loss)
    for _ in range(6):
        model.zero_grad()
        with counting_forward_calls(model) as calls:
            loss = plain_loss(forward)
        with model.no_sync():
            loss.backward()
        assert_gradients(model, expected)
    assert not calls


@check
def many_dtypes_devices_and_buckets():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            dtypes = flow.bfloat16, flow.float32, flow.float16, flow.float64, flow.float32, flow.bfloat16
            shapes = (3,), (2, 9), (), (5,), (0,), (40,)
            self.weights = nn.ParameterList(
                nn.Parameter(
                    flow.full(shape, RANK + 1, dtype=dtype, device="cpu" if shape == (5,) else DEVICE)
                )
                for shape, dtype in zip(shapes, dtypes)
            )
            self.register_buffer("mask", flow.tensor([True, RANK > 0], device=DEVICE))
            self.register_buffer("exact", flow.tensor([2**60 + 1 + RANK], device=DEVICE))
            self.register_buffer("large", flow.full((20,), RANK + 3.0, device=DEVICE))
            self.register_buffer("signed", flow.tensor([-0.0, -np.inf, RANK], device=DEVICE))

        def forward(self, scale):
            self.mask.fill_(RANK > 0)
            self.exact += RANK + 1
            return sum((each * each).sum().float().cpu() for each in self.weights) * scale

    model = DDP(Mixed(), bucket_cap_mb=64 / 2**20)
    model(15000.0 * (1 + RANK % 2)).backward()  # whose float16 sum would overflow
    mean = 30000 * np.mean([1 + rank % 2 for rank in range(SIZE)])
    assert_gradients(model, [flow.full(each.shape, mean) for each in model.weights], 1e-2)
    assert [each.grad.dtype for each in model.weights] == [each.dtype for each in model.weights]
    assert (model.mask.tolist(), model.exact.item()) == ([False, False], 2**60 + 2)
    assert model.large.tolist() == [3.0] * 20
    assert repr(model.signed.tolist()) == "[-0.0, -inf, 0.0]"


@check
def reading_a_norm_on_one_rank_changes_no_bit():
    flow.manual_seed(RANK)
    model = DDP(nn.Linear(64, 64).to(DEVICE))
    optimizer = flow.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(3):
        optimizer.zero_grad()
        model(flow.randn(8, 64, device=DEVICE)).square().sum().backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        assert RANK or norm.item() > 0.1
        optimizer.step()
    assert_identical([*model.parameters(), *(state["exp_avg"] for state in optimizer.state.values())])


@check
def one_ranks_overflow_skips_everyones_step():
    model = DDP(make(flow, norm=False))
    optimizer, scaler = sgd(flow, model), flow.amp.GradScaler(init_scale=4.0)
    before = array(model.first.weight).copy()
    scaler.scale(plain_loss(model) * (np.inf if RANK == 1 else 1.0)).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0
    np.testing.assert_array_equal(array(model.first.weight), before)


@check
def the_switches_for_broadcasting():
    class Remembering(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(flow.tensor(float(RANK)))
            self.register_buffer("last", flow.tensor(RANK + 1))

        def forward(self):
            seen = self.last.item()
            self.last.fill_(10 + RANK)
            return seen

    for options, weight, seen in [
        ({}, 0, [1, 10]),
        ({"broadcast_buffers": False}, 0, [RANK + 1, 10 + RANK]),
        ({"forward_sync_buffers": False}, 0, [1, 10 + RANK]),
        ({"broadcast_parameters": False}, RANK, [1, 10]),
        ({"init_sync": False}, RANK, [1, 10]),
    ]:
        model = DDP(Remembering(), **options)
        assert (model.weight.item(), [model(), model()]) == (weight, seen)


@check
def one_rank_alone_can_evaluate_read_copy_and_load():
    model = DDP(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(DEVICE))
    step, x = step_of(model), batch(flow, 0)[0]
    step(*batch(flow, 0))
    with collectives_made(0):
        if RANK == 1:
            with flow.no_grad():
                expected = model.eval()(x).tolist()
            flow.autograd.grad(model(x).sum(), [model[0].weight])
            for twin in (
                copy.deepcopy(model),
                pickle.loads(pickle.dumps(model)),
                copy.deepcopy(model.module),
            ):
                assert twin(x).tolist() == expected
            twin(x).sum().backward()  # a copy of `.module` is no replica
            with model.no_sync():
                model(x).sum().backward()
            model.load_state_dict(copy.deepcopy(model.state_dict()))
            print(model.train(), model[0].weight.grad, file=io.StringIO())
    for each in (model, copy.deepcopy(model)):
        with collectives_made(1):
            step_of(each)(*batch(flow, 1))
        assert_identical(list(each.state_dict().values()))


@check
def a_bad_label_sends_nothing_and_changes_nothing():
    for compile in (lambda step: step, flow.oneflow_compile):
        model = wrapped(flow)
        step = compile(step_of(model))
        for at in range(6):
            x, y = batch(flow, at)
            if RANK == 1 and at == 4:
                with collectives_made(0), pytest.raises(IndexError, match="out of bounds"):
                    step(x, y + 4)
            step(x, y)
        assert_identical(list(model.state_dict().values()))


@check
def two_models_reached_in_any_order():
    models = [DDP(make(flow, norm=False)), DDP(nn.Linear(4, 4).to(DEVICE))]
    sum(map(plain_loss, models[:: 1 if RANK else -1])).backward()
    for model in models:
        assert_gradients(model, mean_gradients(model, plain_loss))


@check
def models_that_differ_are_refused_on_every_rank():
    odd = RANK == SIZE - 1
    for model, complaint in [
        (
            nn.Linear(2 + odd, 3 - odd, bias=False),
            r"weight, a trained float32\[2, 3\] on cpu where rank 0 has",
        ),
        (nn.Linear(2, 2, bias=not odd), "nothing more where rank 0 has bias"),
        (nn.Linear(2, 2).requires_grad_(not odd), "weight, a fixed"),
    ]:
        no_pickle = mock.patch("pickle.loads", side_effect=AssertionError("it unpickles a peer's bytes"))
        with pytest.raises(RuntimeError, match=f"rank {SIZE - 1} has {complaint}"), no_pickle:
            DDP(model)


@check
def steps_compile_nothing_new_and_a_model_is_freed_at_once():
    model = wrapped(flow)
    step = step_of(model)
    step(*batch(flow, 0)).item()
    before = flow.runtime.report()
    for at in range(3):
        step(*batch(flow, at)).item()
    assert (flow.runtime.report().compiled, flow.runtime.report().loaded) == (before.compiled, before.loaded)
    weight = weakref.ref(model.first.weight)
    gc.disable()
    del model, step
    assert weight() is None
    gc.enable()


def convolutional(lib, **options):
    norms = lib.nn.BatchNorm2d(3, **options), lib.nn.BatchNorm1d(12, momentum=None, affine=False)
    net = lib.nn.Sequential(lib.nn.Conv2d(2, 3, 1), norms[0], lib.nn.Tanh(), lib.nn.Flatten(), norms[1])
    with lib.no_grad():
        for parameter in net.parameters():
            drawn = np.random.default_rng(0).normal(size=tuple(parameter.shape))
            parameter.copy_(lib.tensor(drawn.astype("float32")))
    return net.to(device_of(lib))


def follows_one_batch_norm(rows, ranks, compile_model=None, compile_step=None, **options):
    """In each step, rank r has `rows[step][r]` samples. PyTorch has all of them in one batch."""
    group = None if len(ranks) == SIZE else ProcessGroup(tuple(ranks))
    ours = nn.SyncBatchNorm.convert_sync_batchnorm(convolutional(flow, **options), group)
    ours, theirs = DDP(ours, process_group=group, broadcast_buffers=False), convolutional(torch, **options)
    forward = compile_model(ours) if compile_model else ours

    def step(x, weights):
        ours.zero_grad()
        x = x.clone().requires_grad_()
        output = forward(x)
        (output * weights).sum().backward()
        return output, x.grad

    step = compile_step(step) if compile_step else step
    for at, counts in enumerate(rows):
        rng, start = np.random.default_rng(at), sum(counts[: ranks.index(RANK)])
        own = slice(start, start + counts[ranks.index(RANK)])
        x, weights = (
            rng.normal(3, size=(sum(counts), *shape)).astype("float32") for shape in [(2, 2, 2), [12]]
        )
        theirs.zero_grad()
        whole = torch.tensor(x, requires_grad=True)
        expected = theirs(whole)
        (expected * torch.tensor(weights)).sum().backward()
        output, grad = step(*(flow.tensor(each[own], device=DEVICE) for each in (x, weights)))
        pairs = [(output, expected[own]), (grad, whole.grad[own]), *zip(ours.buffers(), theirs.buffers())]
        pairs += [(a.grad * len(ranks), b.grad) for a, b in zip(ours.parameters(), theirs.parameters())]
        for found, wanted in pairs:
            np.testing.assert_allclose(array(found), array(wanted), atol=2e-3, rtol=1e-3)
    return ours


@check
def sync_batch_norm_with_unequal_and_empty_batches():
    model = follows_one_batch_norm([[5, 1, 3][:SIZE], [0, 6, 3][:SIZE]], range(SIZE))
    assert_identical(list(model.state_dict().values()))
    with collectives_made(0):
        model.eval()(flow.ones(1, 2, 2, 2, device=DEVICE)).tolist()


@check
def sync_batch_norm_in_a_subgroup_without_running_statistics():
    if RANK in (ranks := [SIZE - 2, SIZE - 1]):
        follows_one_batch_norm([[5, 3]], ranks, track_running_stats=False)


@check
def sync_batch_norm_compiled_and_checkpointed():
    rows, compile = [[5, 1, 3][:SIZE]] * 5, flow.oneflow_compile

    def checkpointed(model):
        return lambda x: checkpoint(model, x)

    follows_one_batch_norm(rows, range(SIZE), compile_model=compile)
    follows_one_batch_norm(rows, range(SIZE), compile_step=compile)
    follows_one_batch_norm(rows[:1], range(SIZE), checkpointed)
    follows_one_batch_norm(rows, range(SIZE), checkpointed, compile)


@check
def many_sync_batch_norms_on_one_line_are_no_storm_of_compiles():
    layers = [(nn.Linear(width, width + 1), nn.SyncBatchNorm(width + 1)) for width in range(1, 11)]
    with warnings.catch_warnings(action="error"):
        nn.Sequential(*sum(layers, ()), nn.Tanh()).to(DEVICE)(
            flow.randn(2, 1, device=DEVICE)
        ).sum().backward()


@check
def sync_batch_norm_of_bfloat16_far_from_zero():
    x = 1000 + 8 * np.random.default_rng(0).normal(size=(SIZE, 16, 3)).astype("float32")
    whole = torch.tensor(x).bfloat16().flatten(0, 1)
    output = nn.SyncBatchNorm(3, device=DEVICE)(flow.tensor(x[RANK], device=DEVICE).bfloat16())
    assert output.dtype is flow.bfloat16
    expected = torch.nn.BatchNorm1d(3)(whole.float()).chunk(SIZE)[RANK]
    np.testing.assert_allclose(array(output), array(expected), atol=1e-2)


if __name__ == "__main__":
    warnings.simplefilter("error", UncompiledWarning)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/meeting", rank=RANK, world_size=SIZE)
    for each in CHECKS:
        if not sys.argv[2:] or any(word in each.__name__ for word in sys.argv[2:]):
            each()
            os.write(1, f"passed {each.__name__}.\n".encode())
    torch.distributed.destroy_process_group()
