"""Global tensors in one process that owns eight devices."""

import copy
import io
import math
import pickle
import re

import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jflow as flow
from jflow import nn
from jflow.engine import sites
from jflow.sbp import broadcast, partial_sum, split

pytestmark = [
    pytest.mark.skipif(flow.cuda.device_count() < 8, reason="needs eight devices"),
    pytest.mark.filterwarnings("error::jflow.compile.UncompiledWarning"),
]

PAIR, OTHERS = flow.placement("cuda", [0, 1]), flow.placement("cuda", [3, 2])
FOUR, EIGHT = flow.placement("cuda", [0, 1, 2, 3]), flow.placement("cuda", range(8))
MESH = flow.placement("cuda", [[0, 1, 2, 3], [4, 5, 6, 7]])
PLACEMENTS = [PAIR, OTHERS, EIGHT, MESH, flow.placement("cpu", [0, 1, 2]), flow.placement("cuda", [[5], [1]])]


@pytest.fixture(autouse=True)
def _whole_programs(monkeypatch):
    monkeypatch.setattr(sites, "CREDIT", math.inf)


def numbers(*shape):
    return np.arange(1, 1 + math.prod(shape), dtype=np.float32).reshape(shape)


def pieces(tensor):
    return [tensor.to_local(rank).numpy() for rank in tensor.placement.ranks.flat]


def expected_pieces(whole, mesh, sbps):
    found = [whole]
    for count, each in zip(mesh, sbps):
        found = [
            part
            for piece in found
            for part in (
                [piece] * count
                if each == broadcast
                else [piece, *[0 * piece] * (count - 1)]
                if each == partial_sum
                else np.array_split(piece, count, each.dim)
            )
        ]
    return found


def shard_bytes(tensor):
    flow.synchronize()
    return max(shard.data.nbytes for shard in tensor._read().array.addressable_shards)


@st.composite
def layouts(draw):
    where = draw(st.sampled_from(PLACEMENTS))
    return where, tuple(
        draw(st.sampled_from([split(0), split(1), broadcast, partial_sum])) for _ in where.shape
    )


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 19), st.integers(1, 9), layouts(), layouts())
def test_any_layout_becomes_any_other_with_its_value_and_gradient(rows, columns, start, end):
    whole = numbers(rows, columns)
    x = flow.tensor(whole, placement=start[0], sbp=start[1], requires_grad=True)
    y = x.to_global(*end)
    (y * y).sum().backward()
    assert ((x.placement, x.sbp), (y.placement, y.sbp), x.grad.placement) == (start, end, start[0])
    np.testing.assert_array_equal(y.numpy(), whole)
    np.testing.assert_array_equal(x.grad.numpy(), 2 * whole)
    for tensor in [x] if partial_sum in y.sbp else [x, y]:
        for found, wanted in zip(pieces(tensor), expected_pieces(whole, tensor.placement.shape, tensor.sbp)):
            np.testing.assert_array_equal(found, wanted, strict=True)
    joined = flow.parallel.from_pieces([y.to_local(rank) for rank in end[0].members], *end)
    np.testing.assert_array_equal(joined.numpy(), whole)


def test_a_dimension_split_by_both_axes_of_a_two_by_three_mesh():
    mesh, whole = flow.placement("cuda", [[0, 1, 2], [3, 4, 5]]), numbers(6, 6)
    twice, crossed = (split(0), split(0)), (split(1), split(0))
    x, y = (flow.tensor(whole, placement=mesh, sbp=each) for each in (twice, crossed))
    results = x.to_global(sbp=crossed), y.to_global(sbp=twice), x.clone().copy_(y), y.clone().copy_(x)
    assert [each.sbp for each in results] == [crossed, twice, twice, crossed]
    assert all(np.array_equal(each.numpy(), whole) for each in results)
    assert np.array_equal(pieces(results[1]), whole[:, None])


def test_placements_and_sbp_are_values_that_print_as_in_oneflow():
    assert flow.placement("cuda", np.arange(2)) == PAIR != flow.placement("cuda", [[0, 1]])
    assert flow.placement.all("cuda") == flow.env.all_device_placement("cuda") == EIGHT
    assert (MESH.type, MESH.ranks.shape, broadcast(), split(axis=1)) == ("cuda", (2, 4), broadcast, split(1))
    assert pickle.loads(pickle.dumps((MESH, split(1)))) == (MESH, split(1))
    assert repr(flow.ones(2, placement=flow.placement("cpu", [0]), sbp=split(0)) * 2) == (
        'tensor([2., 2.], placement=jflow.placement(type="cpu", ranks=[0]),\n'
        "       sbp=(jflow.sbp.split(dim=0),), dtype=jflow.float32)"
    )


def test_factories_give_the_local_values():
    for make in (
        lambda **where: flow.randn(5, 4, **where),
        lambda **where: flow.randint(9, (5, 4), **where),
        lambda **where: flow.arange(7, **where),
        lambda **where: flow.full((5,), 2**40, **where),
        lambda **where: flow.eye(4, dtype=flow.bfloat16, **where),
        lambda **where: flow.Tensor([1, 2, 3], **where),
        lambda **where: flow.tensor(numbers(300, 100), dtype=flow.float64, **where),
        lambda **where: flow.rand_like(flow.zeros(6, **where)),
    ):
        flow.manual_seed(1)
        made = make(placement=FOUR, sbp=split(0))
        flow.manual_seed(1)
        local = make(device="cuda")
        assert (made.sbp, made.dtype, made.is_global, made.is_cuda) == ((split(0),), local.dtype, True, True)
        np.testing.assert_allclose(made.numpy(), local.numpy(), rtol=1e-6)


def test_the_terms_of_a_partial_sum():
    x = flow.tensor([1.0, 2.0, 3.0], placement=PAIR, sbp=split(0)).to_global(sbp=partial_sum)
    assert x.sbp == (partial_sum,) and np.array_equal(pieces(x), [[1, 2, 0], [0, 0, 3]])
    terms = [flow.tensor([1.0, 2.0], requires_grad=True), flow.tensor([10.0, -20.0], device="cuda:5")]
    total = flow.parallel.from_pieces(terms, PAIR, partial_sum)
    assert np.array_equal(pieces(total), [[1, 2], [10, -20]]) and total.relu().tolist() == [11, 0]
    total.square().sum().backward()
    assert terms[0].grad.tolist() == [22, -36]


def test_a_result_tells_its_sbp_without_running_and_keeps_it(activity):
    def ones(sbp):
        return flow.ones(4, 4, placement=PAIR, sbp=sbp)

    rows, columns, whole = ones(split(0)), ones(split(1)), ones(broadcast)
    results = [
        rows @ whole,
        whole @ columns,
        rows.T,
        rows.sum(1),
        rows.sum(),
        columns @ rows,
        rows.relu() + 1,
    ]
    told = [result.sbp[0] for result in results]
    assert told == [split(0), split(1), split(1), split(0), broadcast, broadcast, split(0)]
    assert activity.runs == 0
    flow.synchronize()
    assert [result.sbp[0] for result in results] == told
    assert pieces(results[1])[0].shape == (4, 2)


def test_an_uneven_split_saves_memory_and_exchanges_only_edges():
    x = flow.ones(801, 16, placement=EIGHT, sbp=split(0))
    assert shard_bytes(x) == shard_bytes(x.exp()) == 101 * 16 * 4
    code = flow.codegen(lambda x: x.exp(), x).hlo
    assert "collective-permute" in code and not re.search("all-gather|all-reduce", code)


def test_a_local_tensor_is_the_whole_and_gradients_come_back(device):
    x = flow.tensor(numbers(5, 2), device=device, requires_grad=True)
    spread = (x * 1).to_global(FOUR, split(0), copy=True)
    whole = (spread * spread).to_local()
    assert whole.device == flow.device("cuda:0") and whole.tolist() == (numbers(5, 2) ** 2).tolist()
    (grad,) = flow.autograd.grad(whole.sum() + spread.to_local(0).sum(), x, create_graph=True)
    np.testing.assert_array_equal(grad.numpy(), 2 * numbers(5, 2) + [[1], [1], [0], [0], [0]])
    grad.sum().backward()
    assert (x.grad == 2).all()


def test_grad_sbp_lays_out_the_gradient():
    x, seen = flow.ones(4, 4, placement=PAIR, sbp=broadcast, requires_grad=True) * 2, []
    x.register_hook(lambda grad: seen.append(grad.sbp))
    x.to_global(sbp=split(0), grad_sbp=split(1)).sum().backward()
    assert seen == [(split(1),)]


@pytest.mark.parametrize("sbp", [split(0), partial_sum])
def test_a_tensor_that_was_never_used_can_be_overwritten(sbp):
    for fill in (flow.Tensor.zero_, lambda x: x.fill_(3), flow.Tensor.normal_, nn.init.xavier_uniform_):
        x, local = flow.tensor(numbers(5, 4), placement=PAIR, sbp=sbp), flow.tensor(numbers(5, 4))
        for each in (x, local):
            flow.manual_seed(0)
            fill(each)
        np.testing.assert_allclose(x.numpy(), local.numpy(), atol=1e-5)
        assert x.sbp == (sbp,)


@pytest.mark.parametrize("sbp", [split(0), split(1), partial_sum])
def test_writes_and_views_keep_the_sbp(sbp):
    def write(x, other):
        view = x.T
        x[1:3] += 1
        view[0].mul_(2)
        x[[0, 4], 1] = -1
        x[x > 17] = 0
        x.add_(other).clamp_(min=1)
        return view

    x, local = flow.tensor(numbers(5, 4), placement=PAIR, sbp=sbp), flow.tensor(numbers(5, 4))
    before = x.to_local(0)
    view = write(x, flow.ones(5, 4, placement=PAIR, sbp=split(1)))
    assert view.tolist() == write(local, flow.ones(5, 4)).tolist() and x.sbp == (sbp,)
    assert before[0, 0] == 1 and x[x > 9].tolist() == local[local > 9].tolist()


@pytest.mark.parametrize("where", [(PAIR, split(1)), (OTHERS, partial_sum), (MESH, [split(0), broadcast])])
def test_copy_crosses_placement_sbp_and_dtype(where):
    target = flow.zeros(5, 4, dtype=flow.float64, placement=PAIR, sbp=split(0))
    source = flow.tensor(numbers(5, 4), placement=where[0], sbp=where[1], requires_grad=True)
    assert target.copy_(source) is target
    assert (target.placement, target.sbp, target.dtype) == (PAIR, (split(0),), flow.float64)
    assert np.array_equal(pieces(target)[1], numbers(5, 4)[3:])
    (target * target).sum().backward()
    assert np.array_equal(source.grad.numpy(), 2 * numbers(5, 4))
    counts = flow.arange(4, placement=flow.placement("cpu", [0]), sbp=broadcast)
    assert target.detach().copy_(counts)[4].tolist() == [0, 1, 2, 3]
    assert target.detach().copy_(numbers(5, 4))[0].tolist() == [1, 2, 3, 4] and target.sbp == (split(0),)


def test_a_moved_tensor_survives_the_update_of_its_source():
    local = flow.ones(4, device="cuda") * 1
    first = local.to_global(PAIR, broadcast)
    second = first.to_global(flow.placement("cuda", [0, 2]))
    piece = second.to_local(0, copy=True)
    for number, each in enumerate((local, first, second, piece)):
        each.add_(number + 1)
        flow.synchronize()
    assert [each[0].item() for each in (local, first, second, piece)] == [2, 3, 4, 5]


def test_conversions_and_copies():
    x = flow.tensor(numbers(5, 2), placement=PAIR, sbp=split(0), requires_grad=True)
    assert x.cpu().placement == flow.placement("cpu", [0, 1]) and x.cpu().cuda().placement == x.device == PAIR
    for twin in (x.cpu(), x.half(), x.clone(), copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
        assert twin.sbp == (split(0),) and twin.requires_grad and twin.tolist() == x.tolist()
    on_host = x.detach().cpu()
    on_host.numpy()[:] = 0
    assert on_host.tolist() == x.tolist()
    array = x.to_global(sbp=split(1)).jax()
    assert array.addressable_shards[1].data.shape == (5, 1) and np.array_equal(array, x.jax())


@pytest.mark.parametrize(
    ("deed", "error", "message"),
    [
        (lambda x: x + flow.ones(4), RuntimeError, "to_global"),
        (lambda x: flow.ones(4, device="cuda") + x, RuntimeError, "one placement"),
        (lambda x: x + x.to_global(OTHERS), RuntimeError, "one placement"),
        (lambda x: x.copy_(flow.ones(4)), RuntimeError, "global and the other local"),
        (lambda x: flow.ones(4).copy_(x), RuntimeError, "global and the other local"),
        (lambda x: x.to_local(0).zero_(), RuntimeError, "copy=True"),
        (lambda x: x.to_local(2), ValueError, r"ranks \[0, 1\]"),
        (lambda x: x.to_local().to_local(), RuntimeError, "is local"),
        (lambda x: x.to_local().sbp, RuntimeError, "is local"),
        (lambda x: x.to_local().to_global(PAIR), ValueError, "both placement and sbp"),
        (lambda x: x.to_global(sbp=split(1)), IndexError, "1 dimensions"),
        (lambda x: x.to_global(MESH), ValueError, "needs 2 sbp"),
        (lambda x: x.to_global(sbp="split"), TypeError, "sbp takes"),
        (lambda x: x.to_global("cuda"), TypeError, "expected a placement"),
        (lambda x: x.to("cuda:1"), RuntimeError, "one device"),
        (lambda x: np.from_dlpack(x), BufferError, "to_local"),
        (lambda x: flow.ones(2, placement=PAIR), ValueError, "together"),
        (lambda x: flow.ones(2, sbp=broadcast), ValueError, "together"),
        (lambda x: flow.placement("cuda", [0, 0]), ValueError, "distinct"),
        (lambda x: flow.placement("cuda", [[0], [1, 2]]), ValueError, "equal length"),
        (lambda x: x.to_global(flow.placement("cuda", [0, 99])), RuntimeError, "not available"),
        (lambda x: x.to_global(flow.placement("cpu", [0, 99])), RuntimeError, "nproc_per_node 100"),
        (
            lambda x: flow.parallel.from_pieces([flow.ones(1), flow.ones(2)], PAIR, split(0)),
            RuntimeError,
            "earlier ranks have the larger",
        ),
    ],
)
def test_mistakes_are_named(deed, error, message):
    with pytest.raises(error, match=message):
        deed(flow.ones(4, placement=PAIR, sbp=split(0)))


def test_a_bad_index_leaves_split_parameters_intact():
    table = nn.Embedding(5, 4).to_global(PAIR, split(0))
    optimizer, before = flow.optim.SGD(table.parameters(), lr=1), table.weight.numpy()
    with pytest.raises(IndexError, match="index 7"):
        table(flow.tensor([1, 7], placement=PAIR, sbp=split(0))).sum().backward()
        optimizer.step()
        flow.synchronize()
    assert np.array_equal(table.weight.numpy(), before)


def network():
    flow.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 3))


def spread_network():
    model = network().to_global(MESH, [broadcast, broadcast])
    model[0].to_global(sbp=[broadcast, split(0)])
    return model


def train(model, make_optimizer, wrap=lambda step: step, activity=None, **where):
    optimizer, scaler = make_optimizer(model.parameters()), flow.amp.GradScaler(init_scale=4.0)

    def step(x):
        optimizer.zero_grad()
        loss = flow.utils.checkpoint.checkpoint(model, x, use_reentrant=False).square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        return loss

    step, losses = wrap(step), []
    for number in range(5):
        if activity and number == 4:
            activity.restart()
        losses.append(step(flow.tensor(np.sin(numbers(10, 6) + number), **where)).item())
    return losses, optimizer


@pytest.mark.parametrize(
    ("make_optimizer", "wrap"),
    [
        (lambda parameters: flow.optim.SGD(parameters, 0.1, 0.9), lambda step: step),
        (lambda parameters: flow.optim.Optax(parameters, optax.sgd(0.1, 0.9)), flow.oneflow_compile),
    ],
)
def test_a_training_step_on_a_mesh_is_one_program_with_the_local_losses(make_optimizer, wrap, activity):
    expected, _ = train(network().cuda(), make_optimizer, device="cuda")
    model = spread_network()
    losses, optimizer = train(
        model, make_optimizer, wrap, activity, placement=MESH, sbp=[split(0), broadcast]
    )
    assert (activity.runs, activity.built) == (1, 0)
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    weight = model[0].weight
    state = [
        each for entries in optimizer.state.values() for each in entries.values() if each.shape == (16, 6)
    ]
    assert [shard_bytes(each) for each in (weight, weight.grad, *state)] == [weight.nbytes // 4] * 3


def test_checkpoints_go_between_local_and_global_models():
    local, spread = network(), spread_network()
    optimizers = [flow.optim.Adam(model.parameters()) for model in (local, spread)]
    local(flow.randn(4, 6)).square().sum().backward()
    optimizers[0].step()
    spread.load_state_dict(local.state_dict())
    optimizers[1].load_state_dict(optimizers[0].state_dict())
    for model, optimizer in zip((local, spread), optimizers):
        for parameter in model.parameters():
            parameter.grad = flow.ones_like(parameter)
        optimizer.step()
    weight = spread[0].weight
    assert weight.sbp == optimizers[1].state[weight]["exp_avg"].sbp == (broadcast, split(0))
    again = network()
    again.load_state_dict(pickle.loads(pickle.dumps(spread.state_dict())))
    for model in (again, spread.to_local()):
        np.testing.assert_allclose(model[0].weight.numpy(), local[0].weight.numpy(), atol=1e-6)


def test_a_compiled_function_follows_the_sbp_of_its_argument():
    @flow.oneflow_compile
    def first_piece(x):
        y = (x * 2).to_global(OTHERS, x.exp().sbp)
        return y.to_local(3) + 1

    for sbp, shape in [(split(0), (2, 4)), (split(1), (4, 2))] * 4:
        x = flow.tensor(numbers(4, 4), placement=PAIR, sbp=sbp, requires_grad=True)
        piece = first_piece(x)
        piece.sum().backward()
        assert np.array_equal(piece.numpy(), 2 * numbers(4, 4)[: shape[0], : shape[1]] + 1)
        assert x.grad.sum().item() == 16 and x.grad[0, 0].item() == 2
    assert first_piece.replayer.replays >= 3


def test_the_disk_cache_tells_placements_apart_and_a_graph_file_leaves_them_out():
    def run(where):
        model, file = nn.Linear(3, 5).to_global(where, split(0)), io.BytesIO()
        x = flow.ones(2, 3, placement=where, sbp=broadcast)
        compiled, again = flow.oneflow_compile(model), flow.oneflow_compile(model)
        with flow.no_grad():
            y = compiled(x)
            compiled.save_graph(file)
            again.load_graph(file)
            np.testing.assert_allclose(
                y.numpy(), (model.weight.numpy().sum(1) + model.bias.numpy())[None].repeat(2, 0), atol=1e-6
            )
            assert again(x).tolist() == y.tolist()
        assert {shard.device for shard in y._read().array.addressable_shards} == {*where.mesh.devices}

    run(flow.placement("cuda", [0, 6]))
    run(flow.placement("cuda", [0, 7]))


def test_transforms_and_custom_ops_take_global_tensors():
    x = flow.tensor(numbers(4, 2), placement=PAIR, sbp=split(0))
    rows = flow.vmap(flow.func.grad(lambda row: row.square().sum()))(x)
    assert (
        rows.tolist() == flow.custom_op(lambda array: 2 * array)(x).tolist() == (2 * numbers(4, 2)).tolist()
    )
