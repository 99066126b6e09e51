import copy
import gc
import warnings
import weakref

import jax
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jflow as flow
from jflow import nn
from jflow.compile import UncompiledWarning
from jflow.parallel import axis_index, axis_size, pmap, shard_map
from jflow.sbp import broadcast, partial_sum, split

pytestmark = [
    pytest.mark.skipif(flow.cuda.device_count() < 8, reason="needs 8 devices"),
    pytest.mark.filterwarnings("ignore:the work that runs at this line keeps changing"),
]

LINE = flow.placement("cuda", [0, 1, 2, 3])
GRID = flow.placement("cuda", [[0, 1, 2], [3, 4, 5]])
RING = [(i, (i + 1) % 4) for i in range(4)]


def normal(*shape, seed=0, **options):
    return flow.tensor(np.random.default_rng(seed).standard_normal(shape, "float32"), **options)


def close(found, expected):
    np.testing.assert_allclose(np.asarray(found), np.asarray(expected), rtol=1e-4, atol=1e-5)


def in_place(collective, *args, **kwargs):
    def run(x):
        x = x.clone()
        collective(x, *args, **kwargs)
        return x

    return run


# Arguments and results


def test_nested_arguments_and_results():
    x, w = normal(8, 4), normal(4, 4, seed=1)

    def body(batch, scale, *, shift):
        assert batch["x"].shape == (2, 4) and batch["ws"][0].shape == (4, 1) and batch["x"].is_local
        return {"y": batch["x"] * scale + shift, "w": batch["ws"][0], "tag": batch["tag"]}

    mapped = shard_map(
        body,
        LINE,
        ({"x": split(0), "ws": split(-1), "tag": None}, broadcast),
        {"y": split(0), "w": split(1), "tag": None},
    )
    found = mapped({"x": x, "ws": [w], "tag": "kept"}, 3, shift=w[0])
    assert (found["y"].placement, found["y"].sbp, found["w"].sbp) == (LINE, (split(0),), (split(1),))
    assert found["tag"] == "kept"
    close(found["y"], x * 3 + w[0])
    close(found["w"], w)


SBPS = st.tuples(*[st.sampled_from([split(0), split(1), broadcast, partial_sum])] * 2)


@settings(max_examples=10, derandomize=True, deadline=None)
@given(SBPS, SBPS)
def test_a_linear_function_commutes_with_any_sbp(before, sbp):
    x, weights = normal(6, 6, requires_grad=True), normal(6, 6, seed=1)
    y = shard_map(lambda piece: piece * 2, GRID, sbp, sbp)(x.to_global(GRID, before))
    assert y.sbp == sbp
    close(y, x * 2)
    (y.to_local().cpu() * weights).sum().backward()
    close(x.grad, weights * 2)


def test_a_matmul_on_a_grid_sums_along_one_axis():
    a, b = normal(4, 6, requires_grad=True), normal(6, 5, seed=1, requires_grad=True)

    def body(a, b):
        assert (axis_size(0), axis_size(1), axis_size(), flow.env.get_world_size()) == (2, 3, 6, 6)
        product = a @ b
        flow.comm.all_reduce(product, group=1)
        return product, flow.stack([axis_index(0), axis_index(1), flow.env.get_rank()]).view(1, 3)

    rows = [split(0), broadcast]
    mapped = shard_map(body, GRID, ([split(0), split(1)], [broadcast, split(0)]), (rows, [split(0)] * 2))
    product, places = mapped(a, b)
    assert places.tolist() == [[i, j, 3 * i + j] for i in range(2) for j in range(3)]
    close(product, a @ b)
    found = flow.autograd.grad(product.square().sum(), [a, b])
    for grad, expected in zip(found, flow.autograd.grad((a @ b).square().sum(), [a, b])):
        close(grad, expected)


def test_pmap_drops_and_stacks_a_dimension():
    x, w = normal(5, 3), normal(5, seed=1)
    dots, scaled = pmap(lambda x, w: (x @ w, x * w), (1, None), (0, -1))(x, w)
    assert dots.placement == flow.placement("cuda", [0, 1, 2])
    close(dots, w @ x)
    close(scaled, x * w[:, None])
    close(pmap(lambda dot: dot + 1)(dots), w @ x + 1)
    assert pmap(flow.env.get_rank, placement=GRID)().tolist() == list(range(6))


def test_views_and_writes_reach_the_argument():
    def body(x, same):
        x.t()[0] += axis_index()
        total = flow.zeros(2)
        total += same[:, 0]
        total[1] = 7
        return total

    for x in (flow.zeros(8, 2), flow.zeros(8, 2, placement=LINE, sbp=split(0))):
        assert shard_map(body, LINE, split(0), split(0))(x, x).tolist() == [0, 7, 1, 7, 2, 7, 3, 7]
        assert x.tolist() == [[i // 2, 0] for i in range(8)]


def test_a_write_to_an_argument_is_differentiated():
    x = normal(4, 3, requires_grad=True)
    y = x * 2
    z = pmap(lambda piece: piece.relu_() * 3)(y)
    (y.sum() + z.sum().to_local().cpu()).backward()
    close(x.grad, (x > 0) * 8.0)


def test_each_device_draws_its_own_numbers_from_the_seed():
    mapped = pmap(lambda x: nn.functional.dropout(x, 0.5))
    first, second = mapped(flow.ones(4, 64)).numpy(), mapped(flow.ones(4, 64)).numpy()
    assert len({row.tobytes() for row in (*first, *second)}) == 8
    flow.manual_seed(0)
    x = flow.ones(4, 64, requires_grad=True)
    mapped(x).sum().backward()
    assert np.array_equal(x.grad.numpy(), first)


# Collectives


def all_gather(x):
    rows = [None] * 4
    flow.comm.all_gather(rows, x)
    return rows[1] - rows[3]


def gather(x):
    rows = [None] * 4
    flow.comm.gather(x, rows, dst=2)
    return rows[0] * rows[2]


def all_gather_into_tensor(x):
    whole = flow.empty(16)
    flow.comm.all_gather_into_tensor(whole, x)
    return whole[3:7]


def all_to_all(x):
    found = flow.empty(4)
    flow.comm.all_to_all(list(found.unbind()), list(x.unbind()))
    return found


def into_one(collective, listed, **options):
    def run(x):
        found = flow.empty(1)
        collective(found, list(x.split(1)) if listed else x, **options)
        flow.comm.barrier()
        return found

    return run


def each(row):
    return row.expand(4, -1)


COLLECTIVES = {
    "sum": (in_place(flow.comm.all_reduce), lambda x: each(x.sum(0))),
    "avg": (in_place(flow.distributed.all_reduce, flow.distributed.ReduceOp.AVG), lambda x: each(x.mean(0))),
    "max": (in_place(flow.comm.all_reduce, op="max"), lambda x: each(x.amax(0))),
    "min": (in_place(flow.comm.all_reduce, op="min"), lambda x: each(x.amin(0))),
    "product": (in_place(flow.comm.all_reduce, op="product"), lambda x: each(x.prod(0))),
    "broadcast": (in_place(flow.comm.broadcast, 2), lambda x: each(x[2])),
    "reduce": (in_place(flow.comm.reduce, 3), lambda x: flow.cat([x[:3], x.sum(0, keepdim=True)])),
    "all_gather": (all_gather, lambda x: each(x[1] - x[3])),
    "gather": (gather, lambda x: each(x[0] * x[2])),
    "all_gather_into_tensor": (all_gather_into_tensor, lambda x: each(x.flatten()[3:7])),
    "all_to_all": (all_to_all, lambda x: x.t()),
    "scatter": (into_one(flow.comm.scatter, True, src=1), lambda x: x[1, :, None]),
    "reduce_scatter": (into_one(flow.comm.reduce_scatter, True), lambda x: x.sum(0)[:, None]),
    "scattered max": (
        into_one(flow.comm.reduce_scatter_tensor, False, op="max"),
        lambda x: x.amax(0)[:, None],
    ),
    "ring": (lambda x: flow.comm.ppermute(x, RING), lambda x: x[[3, 0, 1, 2]]),
    "one pair": (lambda x: flow.comm.ppermute(x, [(3, 0)]), lambda x: flow.cat([x[3:], flow.zeros(3, 4)])),
}


@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_collective_has_the_values_and_gradients_of_its_whole_form(name):
    inside, whole = COLLECTIVES[name]
    x = normal(4, 4, requires_grad=True)
    found, expected = pmap(inside)(x), whole(x)
    weights = normal(*expected.shape, seed=1)
    (grad,) = flow.autograd.grad(found, x, weights)
    close(found, expected)
    close(grad, flow.autograd.grad(expected, x, weights)[0])


def test_collectives_keep_dtypes_and_bits():
    big, flags = flow.tensor([2**40 + 1, 2, 4, 6]), flow.tensor([False, True, False, False])
    signed = flow.tensor([1.0, -0.0, float("nan"), 3.0], dtype=flow.bfloat16)

    def body(big, flag, signed):
        reduce = flow.comm.all_reduce
        return [
            *(in_place(reduce, op=op)(big) for op in ("sum", "bxor")),
            *(in_place(reduce, op=op)(flag) for op in ("sum", "min")),
            *(in_place(flow.comm.broadcast, 1)(each) for each in (big, flag, signed)),
            in_place(reduce, op="max")(signed),
        ]

    found = pmap(body, out_dims=None)(big, flags, signed)
    assert repr([each.item() for each in found]) == repr(
        [2**40 + 13, 2**40 + 1, True, False, 2, True, -0.0, np.nan]
    )


def test_pytorchs_forms_see_the_devices():
    def body(x):
        rows, turned = [flow.empty(4) for _ in range(flow.distributed.get_world_size())], flow.empty(4)
        flow.distributed.all_gather(rows, x)
        flow.distributed.all_to_all_single(turned, x)
        return rows[2], turned

    x = normal(4, 4)
    row, turned = pmap(body, out_dims=(None, 0))(x)
    close(row, x[2])
    close(turned, x.t())


def test_ppermute_is_a_collective_permute():
    mapped = pmap(lambda x: flow.comm.ppermute(x, RING))
    x = flow.ones(4, 2, placement=LINE, sbp=split(0))
    flow.synchronize()
    mapped(x).numpy()
    entry = max(flow.engine.cache.entries.values(), key=lambda each: each.last_used)
    assert "collective-permute" in entry.variants[0].executable.as_text()


def test_ppermute_between_ranks_and_shard_map_across_them(run_ranks):
    def work():
        rank = flow.env.get_rank()
        x = flow.full((2,), rank + 1.0, requires_grad=True)
        y = flow.comm.ppermute(x, [(0, 1), (1, 2)])
        (y * (rank + 1)).sum().backward()
        assert y.tolist() == [rank] * 2 and x.grad.tolist() == [[2, 3, 0][rank]] * 2

        ranks, rows = flow.placement.all("cpu"), flow.sbp.split(0)
        x = flow.arange(3.0, placement=ranks, sbp=rows, requires_grad=True)
        y = flow.parallel.shard_map(lambda x: flow.comm.ppermute(x, [(2, 0)]) * x.exp(), ranks, rows, rows)(x)
        y.sum().backward()
        assert y.tolist() == [2, 0, 0] and x.grad.tolist() == [2, 0, 1]

    run_ranks(work, 3)


# Gradients


@pytest.mark.parametrize("home", ["cpu", "cuda:5", "broadcast", "split"])
def test_gradients_reach_captured_tensors_wherever_they_are(home):
    x, plain = normal(8, 4), normal(4, 4, seed=1, requires_grad=True)
    sbp = {"broadcast": broadcast, "split": split(1)}.get(home)
    w = (plain.detach().to_global(LINE, sbp) if sbp else plain.detach().to(home, copy=True)).requires_grad_()
    seen = []
    w.register_hook(seen.append)
    doubled = w * 2

    def loss(x, w, doubled):
        return (x @ w.t() @ doubled).tanh().sum()

    shard_map(lambda x: loss(x, w, doubled), LINE, split(0), partial_sum)(x).backward()
    loss(x, plain, plain * 2).backward()
    assert w.grad.device is w.device and len(seen) == 1
    close(w.grad, plain.grad)


def test_second_derivatives():
    x, w = normal(4, 3, requires_grad=True), normal(3, seed=1, requires_grad=True)

    def penalty(y):
        grads = flow.autograd.grad(y.sum(), [x, w], create_graph=True)
        return flow.autograd.grad(sum(grad.square().sum() for grad in grads), [x, w])

    found = penalty(pmap(lambda x: (flow.comm.ppermute(x.sin(), RING) * x * w).tanh())(x))
    for grad, expected in zip(found, penalty((x.sin()[[3, 0, 1, 2]] * x * w).tanh())):
        close(grad, expected)


def test_a_custom_function_may_communicate_in_its_backward():
    class Shift(flow.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return flow.comm.ppermute(grad, RING)

    x = flow.zeros(4, requires_grad=True)
    y = pmap(Shift.apply)(x)
    y.backward(flow.arange(4.0))
    assert x.grad.tolist() == [3, 0, 1, 2]
    with pytest.raises(RuntimeError, match="second time"):
        y.backward(flow.arange(4.0))


def test_backward_inside_fills_a_pieces_grad_and_the_arguments():
    x = normal(4, 3, requires_grad=True)

    def body(piece):
        (piece * flow.comm.ppermute(piece, RING)).sum().backward()
        return piece.grad

    expected = x[[3, 0, 1, 2]] + x[[1, 2, 3, 0]]
    close(pmap(body)(x), expected)
    close(x.grad, expected)


def test_backward_inside_goes_on_through_a_captured_tensors_history():
    w, x = flow.ones(3, requires_grad=True), normal(4, 3)
    spread = (w * 2).to_global(LINE, broadcast)

    def body(x):
        (x @ spread + flow.zeros_like(spread).sum()).backward()
        flow.comm.all_reduce(w.grad)

    pmap(body)(x)
    close(w.grad, 2 * x.sum(0))


def test_a_kept_tensors_gradient_is_not_dropped_in_silence():
    kept, x = [], normal(4, 3, requires_grad=True)
    pmap(lambda x: kept.extend([x + 1, in_place(flow.comm.all_reduce)(x)]))(x)
    for result in (pmap(lambda: kept[0], placement=LINE)(), kept[1]):
        with pytest.raises(RuntimeError, match="made inside shard_map or pmap, and kept"):
            result.sum().backward()


def test_transforms_work_inside():
    x, w = normal(4, 5, 3), normal(3, seed=1)
    each_sample = flow.func.vmap(flow.func.grad(lambda w, x: (w @ x).sin()), (None, 0))
    close(pmap(each_sample, (None, 0))(w, x), (x @ w).cos()[..., None] * x)
    with pytest.raises(RuntimeError, match="ppermute cannot be used inside vmap"):
        pmap(flow.func.vmap(lambda row: flow.comm.ppermute(row, RING)))(x)
    with pytest.raises(RuntimeError, match="cannot run inside pmap"):
        pmap(pmap(flow.sin))(normal(4, 4))


# Training


def models(home):
    plain = nn.Sequential(nn.Linear(6, 8), nn.ReLU(inplace=True), nn.Linear(8, 3))
    twin = copy.deepcopy(plain)
    return plain, twin.to_global(LINE, broadcast) if home == "global" else twin.to(home)


def batch(seed):
    return normal(4, 2, 6, seed=seed), flow.tensor(np.random.default_rng(seed).integers(3, size=(4, 2)))


def stepper(model, *, is_mapped):
    optimizer = flow.optim.Adam(model.parameters(), lr=0.01)

    def step(x, y):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x.view(-1, 6)), y.view(-1))
        loss.backward()
        for parameter in model.parameters():
            flow.comm.all_reduce(parameter.grad, op="avg")
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        flow.comm.all_reduce(loss, op="avg")
        return loss

    return optimizer, pmap(step, out_dims=None) if is_mapped else step


def assert_same_state(model, plain):
    for found, expected in zip(model.state_dict().values(), plain.state_dict().values(), strict=True):
        close(found, expected)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("home", ["cpu", "cuda", "global"])
def test_a_training_step_follows_one_device(home, compiled):
    plain, model = models(home)
    (first, reference), (second, step) = stepper(plain, is_mapped=False), stepper(model, is_mapped=True)
    step(*batch(9)), reference(*batch(9))
    run = flow.oneflow_compile(step) if compiled else step
    with warnings.catch_warnings():
        warnings.simplefilter("error", UncompiledWarning)
        for seed in range(6):
            first.param_groups[0]["lr"] = second.param_groups[0]["lr"] = 0.01 / (1 + seed)
            close((step if seed == 4 else run)(*batch(seed)), reference(*batch(seed)))
    assert not compiled or run.replayer.replays >= 2
    assert_same_state(model, plain)
    close(second.state_dict()["state"][0]["exp_avg"], first.state_dict()["state"][0]["exp_avg"])
    close(model[0].weight.grad, plain[0].weight.grad)
    close(model(batch(0)[0].to(model[0].weight.device)), plain(batch(0)[0]))


@pytest.mark.parametrize("home", ["cuda", "global"])
def test_a_warm_step_is_one_launch_that_traces_nothing_and_donates(home, activity, monkeypatch):
    _, model = models(home)
    _, step = stepper(model, is_mapped=True)
    for seed in range(3):
        step(*batch(seed)).item()
    value = model[0].weight._storage.value
    array = getattr(value, "whole", value).array
    del value
    assert len(array.devices()) == 4
    activity.restart()
    monkeypatch.delattr(jax, "shard_map")
    step(*batch(3)).item()
    assert (activity.runs, activity.built) == (1, 0) and array.is_deleted()


def test_parameters_changed_outside_are_seen_inside():
    plain, model = models("cuda")
    (_, reference), (_, step) = stepper(plain, is_mapped=False), stepper(model, is_mapped=True)
    saved = copy.deepcopy(plain.state_dict())
    step(*batch(0)), reference(*batch(0))
    assert "tensor([" in repr(model[2].bias)
    for each in (plain, model):
        each[0].weight.data.copy_(saved["0.weight"])
        each[0].bias.data[1:3].mul_(2)
    close(step(*batch(1)), reference(*batch(1)))


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_accumulate_on_each_device_across_calls(set_to_none):
    w, x = flow.ones(3, requires_grad=True), normal(4, 3)
    accumulate = pmap(lambda x: (x @ w).backward())
    for _ in range(2):
        accumulate(x), accumulate(x)
        with pytest.raises(RuntimeError, match="left by pmap with a value for each device"):
            w.grad.numpy()
        pmap(lambda: flow.comm.all_reduce(w.grad), placement=LINE)()
        close(w.grad, 2 * x.sum(0))
        flow.optim.SGD([w]).zero_grad(set_to_none)


@pytest.mark.parametrize("home", ["cuda", "global"])
def test_a_compiled_forward_pass_is_differentiated_outside(home):
    plain, model = models(home)
    mapped = pmap(lambda x: flow.comm.ppermute(model(x), RING))
    compiled = flow.oneflow_compile(mapped)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UncompiledWarning)
        for seed in range(4):
            x, twin = (batch(seed)[0].requires_grad_() for _ in range(2))
            compiled(x)[0].square().sum().backward()
            plain(twin)[3].square().sum().backward()
            close(x.grad, twin.grad)
    assert compiled.replayer.replays
    close(model[0].weight.grad, plain[0].weight.grad)


def test_a_compiled_function_draws_anew():
    mapped = pmap(lambda x: x + flow.rand(3))
    compiled = flow.oneflow_compile(mapped)
    found = [compiled(flow.zeros(4, 3)).numpy() for _ in range(4)]
    flow.manual_seed(0)
    close(found, [mapped(flow.zeros(4, 3)).numpy() for _ in range(4)])


# Writes to tensors from outside


@pytest.mark.parametrize("divergent", ["error", "mean", "first"])
def test_a_parameter_on_which_devices_would_differ_is_left_unchanged(divergent):
    layer = nn.Linear(3, 1).cuda()
    w, before = layer.weight, layer.weight.tolist()
    optimizer = flow.optim.Adam([w])

    def forgets_to_reduce(x):
        layer(x).sum().backward()
        optimizer.step()

    for body in (forgets_to_reduce, lambda x: w.data.add_(x), lambda x: w.detach()[0].copy_(x)):
        with pytest.raises(RuntimeError, match="from outside pmap, a parameter"):
            pmap(body, divergent=divergent)(normal(4, 3))
    assert w.tolist() == before and not optimizer.state[w]["exp_avg"].any()
    w.requires_grad_(False)
    pmap(w.copy_, divergent="first")(flow.arange(12.0).view(4, 1, 3))
    assert w.tolist() == [[0, 1, 2]]


def test_an_optax_step_needs_reduced_gradients_too():
    w = flow.ones(3, requires_grad=True)
    optimizer = flow.optim.Optax([w], optax.sgd(1.0))
    with pytest.raises(RuntimeError, match="a parameter"):
        pmap(lambda x: ((x @ w).backward(), optimizer.step()), divergent="mean")(normal(4, 3))
    assert w.tolist() == [1, 1, 1]


def test_a_write_on_which_devices_differ_is_refused_and_changes_nothing():
    w = flow.ones(3)
    for body in (w.add_, lambda x: w[1:].copy_(x[1:]), lambda x: setattr(w, "data", x)):
        with pytest.raises(RuntimeError, match="its own version of a tensor from outside pmap"):
            pmap(body)(normal(4, 3))
    assert w.tolist() == [1, 1, 1]


@pytest.mark.parametrize("divergent", ["mean", "first"])
def test_batch_norm_statistics_follow_the_rule(divergent):
    layer, x = nn.BatchNorm1d(3).to_global(LINE, broadcast), normal(4, 5, 3)
    alone = [nn.BatchNorm1d(3) for _ in range(4)]
    for _ in range(2):
        close(pmap(layer, divergent=divergent)(x), flow.stack([each(part) for each, part in zip(alone, x)]))
    variances = flow.stack([each.running_var for each in alone])
    close(layer.running_var, variances.mean(0) if divergent == "mean" else variances[0])
    assert layer.num_batches_tracked.item() == 2 and layer.running_var.sbp == (broadcast,)


def test_sync_batch_norm_sees_the_whole_batch():
    layer, plain, x = nn.SyncBatchNorm(3), nn.BatchNorm1d(3), normal(4, 5, 3, requires_grad=True)
    found, expected, weights = pmap(layer)(x), plain(x.view(20, 3)).view(4, 5, 3), normal(4, 5, 3, seed=1)
    close(found, expected)
    close(*(flow.autograd.grad(each, x, weights)[0] for each in (found, expected)))
    assert_same_state(layer, plain)


def test_a_split_tensor_from_outside_is_whole_inside_and_keeps_its_sbp():
    table = flow.zeros(8, placement=LINE, sbp=split(0))
    pmap(lambda x: table.add_(in_place(flow.comm.all_reduce)(x)).sum(), out_dims=None)(flow.ones(4, 8))
    assert table.tolist() == [4] * 8 and table.sbp == (split(0),)


def test_a_compiled_function_may_set_data():
    w = flow.ones(2)
    compiled = flow.oneflow_compile(pmap(lambda x: setattr(w, "data", w + in_place(flow.comm.all_reduce)(x))))
    for _ in range(4):
        compiled(flow.ones(4, 2))
    assert w.tolist() == [17, 17] and compiled.replayer.replays


def test_integers_have_no_mean():
    count = flow.zeros((), dtype=flow.int64)
    with pytest.raises(RuntimeError, match="has no mean"):
        pmap(count.add_, divergent="mean")(flow.arange(4))
    assert count.item() == 0


def test_what_all_devices_share_can_be_read_and_kept():
    kept = []

    def body(x):
        kept.append(in_place(flow.comm.all_reduce)(x))
        kept.append(kept[0] * 2)
        return x * 10 if kept[0] > 5 else x

    assert pmap(body)(flow.arange(4)).tolist() == [0, 10, 20, 30]
    assert (kept[1] + 1).item() == 13


def test_a_call_keeps_nothing_alive():
    w, x = normal(3, requires_grad=True), normal(4, 3, placement=LINE, sbp=split(0))
    pmap(lambda x, w=w: (x * w).sin())(x).sum().backward()
    flow.synchronize()
    references = [weakref.ref(each._read()) for each in (w, x)]
    gc.disable()
    try:
        del w, x
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


# Errors


@pytest.mark.parametrize(
    "read", [lambda x: x.sum().item(), lambda x: bool(x[0] > 0), lambda x: x[x > 0], lambda x: x.numpy()]
)
def test_a_value_for_each_device_cannot_be_read(read):
    with pytest.raises(RuntimeError, match="a value for each device"):
        pmap(read)(normal(4, 3))
    assert flow.env.get_world_size() == 1


@pytest.mark.parametrize("home", ["cuda", "global"])
def test_a_bad_label_on_one_device_stops_the_update_on_all(home):
    plain, model = models(home)
    (_, reference), (_, step) = stepper(plain, is_mapped=False), stepper(model, is_mapped=True)
    step(*batch(0)), reference(*batch(0))
    x, y = batch(1)
    y[2, 1] = 7
    with pytest.raises(IndexError, match="index 7 is out of bounds"):
        step(x, y).item()
    close(step(*batch(2)), reference(*batch(2)))
    assert_same_state(model, plain)


def test_a_failed_write_outside_keeps_what_the_devices_wrote():
    w = flow.zeros(2, device="cuda")
    pmap(lambda x: w.add_(in_place(flow.comm.all_reduce)(x)))(flow.ones(4, 2))
    with pytest.raises(IndexError, match="index 9"):
        w.copy_(flow.ones(3, device="cuda")[flow.tensor([0, 9])]).tolist()
    assert w.tolist() == [4, 4]


def test_a_devices_index_is_checked():
    table = flow.arange(3.0)
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        pmap(lambda: table[axis_index()], placement=LINE)().numpy()


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda x: shard_map(flow.sin, LINE, split(1), split(1))(x), ValueError, "does not divide by 4"),
        (lambda x: shard_map(flow.sin, LINE, split(0), broadcast)(x), ValueError, "may differ"),
        (lambda x: shard_map(flow.sum, LINE, split(0), split(0))(x), IndexError, "0 dimensions"),
        (lambda x: shard_map(flow.sin, LINE, (split(0), None), split(0))(x), ValueError, "in_sbp cannot"),
        (lambda x: shard_map(flow.sin, GRID, split(0), split(0)), ValueError, "needs 2 sbp"),
        (lambda x: shard_map(flow.sin, "cuda", split(0), split(0)), TypeError, "takes a placement"),
        (lambda x: shard_map(flow.sin, LINE, split(0), split(0))(x.numpy()), TypeError, "only tensors"),
        (lambda x: pmap(flow.sin, divergent="last"), ValueError, "divergent must be"),
        (lambda x: pmap(flow.add)(x, x[:2]), ValueError, "one size"),
        (lambda x: pmap(flow.sin)(x.flatten()), ValueError, "12 slices"),
        (lambda x: pmap(lambda x: flow.comm.send(x, 1))(x), RuntimeError, "use y = jflow.comm.ppermute"),
        (lambda x: pmap(lambda x: flow.comm.ppermute(x, [(0, 4)]))(x), ValueError, "from 0 to 3"),
        (lambda x: pmap(lambda x: flow.comm.ppermute(x, [(0, 1), (2, 1)]))(x), ValueError, "at most once"),
        (lambda x: pmap(lambda x: flow.comm.broadcast(x, 4))(x), ValueError, "src must be"),
        (lambda x: pmap(lambda x: flow.comm.all_reduce(x, group=1))(x), ValueError, "a group is an axis"),
        (lambda x: pmap(lambda x: flow.comm.all_gather([x], x))(x), ValueError, "each of 4 devices"),
        (lambda x: axis_index(), RuntimeError, "only inside"),
    ],
)
def test_misuse_is_explained(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt(normal(4, 3))
