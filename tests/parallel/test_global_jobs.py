"""Global tensors across processes."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

import jflow as flow

EXAMPLES = Path(__file__).parents[2] / "examples" / "global_tensors"


def layouts():
    import pickle

    from jflow.sbp import broadcast, partial_sum, split

    rank, whole = flow.env.get_rank(), np.arange(20, dtype=np.float32).reshape(5, 4)
    world, mesh = flow.placement.all("cpu"), flow.placement("cuda", [[0, 1], [2, 3]])
    front, back = flow.placement("cuda", [0, 1]), flow.placement("cpu", [3, 1])

    x = flow.tensor(whole, placement=world, sbp=split(0), requires_grad=True)
    assert np.array_equal(x.to_local().numpy(), np.array_split(whole, 4)[rank])
    on_mesh = x.to_global(mesh, [split(0), split(1)])
    piece = on_mesh.to_local()
    assert piece.device == flow.device("cuda", rank)
    assert np.array_equal(piece.numpy(), np.array_split(np.array_split(whole, 2)[rank // 2], 2, 1)[rank % 2])
    last = (on_mesh.to_global(front, split(1)) * 2).to_global(back)
    assert last.sbp == (split(1),) and last.to_local().shape == ((5, 2) if rank in (1, 3) else (0,))
    loss = (last * last).sum()
    loss.backward()
    assert loss.item() == 4 * (whole**2).sum() and np.array_equal(x.grad.numpy(), 8 * whole)
    assert x.grad.sbp == (split(0),) and repr(last).startswith("tensor([[ 0.,  2.,")

    target = flow.zeros(5, 4, dtype=flow.int64, placement=front, sbp=split(0))
    assert target.copy_(last.detach()).tolist() == (2 * whole).tolist() and target.sbp == (split(0),)
    assert pickle.loads(pickle.dumps(target)).to_local().shape[0] == [3, 2, 0, 0][rank]

    terms = x.detach().to_global(sbp=partial_sum).to_local().numpy()
    assert np.array_equal(terms, whole * (np.array([[0], [0], [1], [2], [3]]) == rank))

    for sbp, value, grad in [
        (split(0), [1, 1, 2, 3, 4], 2 * (rank + 1)),
        (partial_sum, [10], 20),
        (broadcast, [1], 2),
    ]:
        own = flow.full((1 + (rank == 0 and sbp == split(0)),), rank + 1.0, requires_grad=True)
        joined = own.to_global(world, sbp, copy=True)
        (joined * joined).sum().backward()
        assert (joined.tolist(), own.grad[0].item(), own[0].item()) == (value, grad, rank + 1)
    own = flow.tensor([rank])
    assert own.to_global(world, broadcast).tolist() == own.tolist() == [0]
    outsider = flow.ones(2, 3, dtype=flow.int32) * rank if rank in (1, 3) else flow.empty(0)
    assert outsider.to_global(back, split(1)).tolist() == [[3, 3, 3, 1, 1, 1]] * 2

    shared = flow.ones(1, placement=world, sbp=broadcast, requires_grad=True)
    (shared.to_local(grad_sbp=partial_sum) * rank).sum().backward()
    assert shared.grad.item() == 6
    for loss, grad in [
        (lambda: (shared * shared).sum().to_local(), 2),
        (lambda: (3 * shared.to_local()).to_global(world, broadcast, copy=True).sum(), 3),
        (lambda: (5 * shared).to_global(back).to_local().sum(), 5),
    ]:
        assert flow.autograd.grad(loss(), shared)[0].item() == grad
    rows = flow.ones(2, placement=mesh, sbp=[split(0), broadcast], requires_grad=True)
    assert flow.autograd.grad(rows.to_local().sum() * (rank // 2), rows)[0].tolist() == [0, 1]
    with pytest.raises(RuntimeError, match="different gradients"):
        (shared.to_local() * rank).sum().backward()
    with pytest.raises(ValueError, match="grad_sbp must be"):
        shared.to_local(grad_sbp=split(0))

    flow.manual_seed(rank)
    noise = flow.randn(3, placement=world, sbp=broadcast)
    for drawn in (noise, flow.nn.init.trunc_normal_(noise.clone())):
        assert (
            len({tuple(row) for row in drawn.to_local().to_global(world, split(0)).view(4, 3).tolist()}) == 1
        )
    hidden = flow.ones(64, placement=world, sbp=split(0), requires_grad=True)
    dropped = flow.nn.functional.dropout(hidden, 0.5)
    assert flow.autograd.grad(dropped.sum(), hidden)[0].tolist() == dropped.tolist()
    with pytest.raises(RuntimeError, match="made a NaN"), flow.autograd.detect_anomaly():
        (x - 1).log()

    with pytest.raises(RuntimeError, match="earlier ranks have the larger"):
        flow.ones(rank + 1).to_global(world, split(0))
    with pytest.raises(RuntimeError, match="different data"):
        flow.tensor([rank], placement=world, sbp=broadcast)
    with pytest.raises(ValueError, match="no rank 4"):
        flow.placement("cpu", [4])
    with pytest.raises(IndexError, match="index 9"):
        x[flow.tensor([9], placement=world, sbp=broadcast)].tolist()
    assert x.sum().item() == whole.sum()


def test_layouts_and_gradients_on_four_ranks(run_ranks):
    run_ranks(layouts, 4)


def one_rank_differs():
    import warnings

    from jflow.sbp import broadcast, split

    rank, world = flow.env.get_rank(), flow.placement.all("cuda")
    data = np.sin(np.arange(48, dtype=np.float32)).reshape(6, 8)

    def train(deed, wrap, **where):
        """The losses, and the programs that the last step took."""
        flow.manual_seed(0)
        model = flow.nn.Linear(8, 5).cuda()
        if where:
            model.to_global(world, broadcast).to_global(sbp=split(0))
        optimizer, x = (
            flow.optim.SGD(model.parameters(), 0.1),
            flow.tensor(data, **where or {"device": "cuda"}),
        )

        def step(x):
            optimizer.zero_grad()
            hidden = model(x).tanh()
            seen = deed(hidden) if rank == 0 and where else None
            loss = hidden.square().mean()
            loss.backward()
            optimizer.step()
            return loss, seen

        step, losses = wrap(step), []
        for _ in range(5):
            before = flow.runtime.report().runs
            losses.append(step(x)[0].item())
        return losses, flow.runtime.report().runs - before

    expected, _ = train(None, lambda step: step)
    warnings.simplefilter("ignore", flow.compile.UncompiledWarning)
    for deed, wrap, is_fused in [
        (lambda hidden: None, flow.oneflow_compile, True),
        (lambda hidden: hidden.detach(), flow.oneflow_compile, True),
        (lambda hidden: repr(hidden.to_local()), lambda step: step, False),
        (lambda hidden: repr(hidden.to_local()), flow.oneflow_compile, False),
        (lambda hidden: hidden.sbp, flow.oneflow_compile, None),
    ]:
        losses, runs = train(deed, wrap, placement=world, sbp=split(0))
        np.testing.assert_allclose(losses, expected, rtol=1e-5)
        assert is_fused in (None, runs == 1)

    x = flow.tensor(data, placement=world, sbp=split(0))
    total, view = x.sum(), x.T
    if rank == 1:
        assert np.array_equal(view.to_local().numpy(), data[2:4].T) and total.item() == pytest.approx(
            data.sum()
        )
    with pytest.raises(RuntimeError, match=r"ranks? \d.* to something else"):
        x.exp() if rank else x.cos()
    with pytest.raises(RuntimeError, match="something else"):
        x + x if rank else repr(x)
    assert (x - x).abs().sum().item() == 0

    table, w = (flow.tensor(each, placement=world, sbp=broadcast) for each in (data, data[0]))
    for deed in [
        lambda: x * (rank + 1),
        lambda: x.sum() / (rank + 1.0),
        lambda: flow.normal(float(rank), 1.0, (2,), placement=world, sbp=broadcast),
        lambda: w.add_(table[rank]),
        lambda: w.copy_(table[rank]),
        lambda: table[rank].sum(),
        lambda: table[rank].to_global(sbp=split(0)).tolist(),
        lambda: table[rank].to_global(flow.placement("cpu", [0, 1])),
        lambda: (table[:2, :2].T if rank else table[:2, :2]) + 1,
        flow.oneflow_compile(lambda: w.add_(0).mul_(rank)),
        flow.oneflow_compile(lambda: w.mul_(rank).add_(1)),
        flow.oneflow_compile(lambda: (table[rank] + 1).sum()),
    ]:
        with pytest.raises(RuntimeError, match="different Python numbers"):
            deed()
    assert np.array_equal(w.to_local().numpy(), data[0])
    assert np.array_equal(table[rank].to_local().numpy(), data[rank])

    def noisy_step():
        w.grad = None
        noise = flow.rand_like(w)
        (w * noise).sum().to_local().backward()
        return noise

    flow.manual_seed(rank)
    w.requires_grad_()
    compiled = flow.oneflow_compile(noisy_step)
    found = [(compiled().tolist(), w.grad.tolist()) for _ in range(4)]
    flow.manual_seed(0)
    assert found == [(drawn := flow.rand(8).tolist(), drawn) for _ in range(4)] and compiled.replayer.replays


def test_what_one_rank_reads_or_holds_changes_no_result(run_ranks):
    run_ranks(one_rank_differs, 3)


def reads_alone():
    x = flow.ones(4, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
    if flow.env.get_rank() == 0:
        print(x)


def test_a_rank_that_reads_a_split_tensor_alone_ends_the_job(run_ranks):
    done = run_ranks(reads_alone, 2, check=False)
    assert done.returncode and re.search("rank 1 exited while rank 0 waits for it in to_global", done.stderr)


def examples(folder):
    import runpy

    sys.path.insert(0, folder)
    for name in ("tensor_parallel", "zero", "pipeline"):
        runpy.run_path(f"{folder}/{name}.py")


def test_the_examples_follow_the_losses_of_one_device(run_ranks):
    printed = run_ranks(examples, 2, str(EXAMPLES), env={"PYTHONWARNINGS": "error::RuntimeWarning"}).stdout
    alone, spread = (re.findall(rf"{label}: +(.*)", printed) for label in ("one device", "spread"))
    assert len(spread) == 3
    np.testing.assert_allclose(np.loadtxt(spread), np.loadtxt(alone), atol=1e-4)
    shares = [*map(float, re.findall(r"first device: (.*)%", printed))]
    assert shares == pytest.approx([50, 50, 50], abs=2)
