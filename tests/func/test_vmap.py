"""vmap, against a loop over the samples and against torch.func."""

import jax
import pytest
import torch

import jflow as flow
from jflow.func import grad, vmap
from tests.func.test_derivatives import agree

pytestmark = pytest.mark.filterwarnings("ignore:the work that runs at this line keeps changing")


def filled(x):
    result = x.new_zeros(2, 4)
    result[1, 1:] = x[:3]
    result[0].add_(x * 2).clamp_(max=1)
    return result


def doubled_in_place(t, x, y):
    t.func.vmap(lambda column: column.mul_(2).sum(), 1)(x)
    return x


PROGRAMS = {
    "dims": lambda t, x, y: t.func.vmap(t.outer, (1, None), -1)(x, y),
    "trees": lambda t, x, y: t.func.vmap(
        lambda d, n, k: {"p": d["a"] * d["b"][0] * n + k, "q": (y + 1, d["a"])},
        ({"a": 0, "b": [None]}, None),
        {"p": 1, "q": (None, 0)},
    )({"a": x, "b": [y]}, 2, k=y),
    "a shared result": lambda t, x, y: t.func.vmap(lambda row: y * 2)(x),
    "nested": lambda t, x, y: t.func.vmap(lambda a: t.func.vmap(lambda b: a * b + a.sum())(y))(x),
    "chunks": lambda t, x, y: t.func.vmap(lambda row: (row.softmax(0), row @ y), chunk_size=2)(x),
    "views and writes": lambda t, x, y: t.func.vmap(filled)(x),
    "a write to the input": doubled_in_place,
    "an index for each": lambda t, x, y: t.func.vmap(lambda row: (row[row.argsort()], y[row.argsort()]))(x),
    "a shared value is read": lambda t, x, y: t.func.vmap(lambda row: row * y.sum().item())(x),
    "a change of device": lambda t, x, y: t.func.vmap(lambda row: row[1:].cpu().exp().to(y.device) * y[1:])(
        x
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_vmap_agrees_with_pytorch(name, device):
    agree(PROGRAMS[name], (3, 4), 4, device=device)


def test_a_lone_index_for_each_sample():
    x = flow.arange(12.0).reshape(3, 4)
    assert vmap(lambda row, at: row[at])(x, flow.tensor([3, 0, -1])).tolist() == [3, 4, 11]
    assert vmap(lambda at: x[1:, at])(flow.tensor([3, 0])).tolist() == [[7, 11], [4, 8]]


def test_a_lone_index_acts_as_an_integer_does():
    def pick(x, at):
        x = x.clone()
        x[at, 1] += 100
        return x[at, :, flow.tensor([1, 0])]

    x, at = flow.arange(24).reshape(2, 3, 4), flow.tensor([1, 0])
    assert vmap(pick, (None, 0))(x, at).tolist() == [pick(x, each).tolist() for each in at]


def test_changes_to_an_input_reach_the_caller_and_changes_of_its_shape_do_not():
    x = flow.ones(2, 3, requires_grad=True)
    assert vmap(lambda row: row.unsqueeze_(0))(y := x.detach() + 1).shape == (2, 1, 3)
    vmap(lambda row: flow.no_grad()(row.mul_)(3))(x)
    assert (y.tolist(), x.tolist(), x.is_leaf) == ([[2] * 3] * 2, [[3] * 3] * 2, True)
    vmap(lambda row: row[1:].square_())(z := x * 1)
    z.sum().backward()
    assert x.grad.tolist() == [[1, 6, 6]] * 2


def test_backward_sums_over_samples_for_shared_tensors_and_runs_each_hook_once():
    def program(t, x, weight):
        seen, kept = [], []
        x.requires_grad_(), weight.requires_grad_()
        doubled = weight * 2
        doubled.register_hook(lambda grad: seen.append(grad) or grad * 3)

        def sample(row):
            kept.append(weight.exp())
            return (row * doubled + kept[0]).sin() * weight

        (t.func.vmap(sample)(x).sum() + kept[0].square().sum()).backward()
        return x.grad, weight.grad, seen

    agree(program, (3, 4), 4)


def test_backward_twice_needs_retain_graph():
    x = flow.ones(2, 2, requires_grad=True)
    total = vmap(flow.exp)(x).sum()
    total.backward(retain_graph=True)
    total.backward()
    with pytest.raises(RuntimeError, match="retain_graph"):
        total.backward()


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_randomness(chunk_size, device):
    def rows(randomness):
        draw = lambda row: flow.nn.functional.dropout(row) + flow.rand_like(row)  # noqa: E731
        found = vmap(draw, randomness=randomness, chunk_size=chunk_size)(flow.ones(4, 16, device=device))
        return {tuple(row) for row in found.tolist()}

    assert len(rows("same")) == 1
    assert len(rows("different") | rows("different")) == 8
    with pytest.raises(RuntimeError, match="randomness='different'"):
        rows("error")


def test_each_samples_gradient_has_its_own_dropout_mask():
    def both(x):
        return flow.func.grad_and_value(lambda x: flow.nn.functional.dropout(x).sum())(x)

    grads, values = vmap(vmap(both, randomness="different"), randomness="different")(flow.ones(2, 2, 32))
    assert grads.sum(-1).tolist() == values.tolist()
    assert len({tuple(row) for row in grads.flatten(0, 1).tolist()}) == 4


def test_a_bad_index_in_one_sample_raises(device):
    x = flow.ones(3, 4, device=device)
    with pytest.raises(IndexError, match=r"index 7 .* size 4"):
        vmap(lambda row, at: row[at])(x, flow.tensor([0, 7, 1], device=device)).tolist()


def test_no_samples():
    assert vmap(lambda row: row.softmax(0)[row.argsort()])(flow.ones(0, 3)).numpy().shape == (0, 3)


def test_a_tensor_from_outside_is_never_spoilt():
    total, norm, weight = flow.zeros(2), flow.nn.BatchNorm1d(2), flow.ones(2, requires_grad=True)
    for mistake in (lambda x: total.add_(x[0]), lambda x: total[:1].copy_(x[0, 0]), norm):
        with pytest.raises(RuntimeError, match="one tensor from outside"):
            vmap(mistake)(flow.ones(3, 2, 2))
    with pytest.raises(RuntimeError, match="one tensor from outside"):
        vmap(lambda x: (x * weight).sum().backward())(flow.ones(3, 2))
    assert total.tolist() == norm.running_mean.tolist() == [0, 0] and weight.grad is None


def test_a_sample_that_escapes_is_refused():
    kept = []
    vmap(lambda row: kept.append(row * 2) or row)(flow.ones(3, 2))
    assert repr(kept[0]) == "tensor(<float32[2] inside vmap>)"
    for use in (flow.Tensor.tolist, flow.Tensor.jax, lambda x: x + 1, lambda x: x.cuda()):
        with pytest.raises(RuntimeError, match="made inside vmap"):
            use(kept[0])


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: vmap(flow.add)(x, x.t()), ValueError, r"sizes \[2, 3\]"),
        (lambda x: vmap(flow.sin, None)(x), ValueError, "at least one"),
        (lambda x: vmap(flow.sin, 2)(x), ValueError, r"2 for a tensor of shape \(2, 3\)"),
        (lambda x: vmap(flow.add)(x, 1), ValueError, "None in in_dims"),
        (lambda x: vmap(flow.add, (0,))(x, x), ValueError, "in_dims"),
        (lambda x: vmap(flow.sin, 0, None)(x), ValueError, "differs from sample to sample"),
        (lambda x: vmap(lambda row: 1.0)(x), ValueError, "not float"),
        (lambda x: vmap(lambda row: row if row[0] > 0 else -row)(x), RuntimeError, "jflow.where"),
        (lambda x: vmap(lambda row: row[row > 0])(x), RuntimeError, "masked_fill"),
        (lambda x: vmap(grad(flow.sum), randomness="any"), ValueError, "'any'"),
        (lambda x: vmap(flow.sin, chunk_size=0), ValueError, "above 0"),
    ],
)
def test_a_mistake_is_explained(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(flow.ones(2, 3))


def _returned_view(t, x, view, dim=0):
    t.func.vmap(view, dim)(x).mul_(3)
    return x


def _results_that_share(t, x):
    whole, part = t.func.vmap(lambda row: (doubled := row * 2, doubled[1:]))(x)
    part.mul_(3)
    return whole


ALIASING = {
    "twice": lambda t, x: (t.func.vmap(lambda a, b: (a.add_(1), b.mul_(2))[0] * 1)(x, x), x),
    "slice": lambda t, x: _returned_view(t, x, lambda row: row[1:]),
    "flat": lambda t, x: _returned_view(t, x, lambda row: row.view(-1)[1::2]),
    "strided": lambda t, x: _returned_view(t, x, lambda row: row.T[1], 1),
    "results": _results_that_share,
    "disjoint": lambda t, x: (t.func.vmap(lambda a, b: a.mul_(2) + b)(x[:, 0], x[:, 1]), x),
}


@pytest.mark.parametrize("name", ALIASING)
def test_samples_and_results_share_elements_as_in_pytorch(name):
    def run(t):
        leaf = t.arange(12.0).reshape(2, 3, 2).clone().requires_grad_()
        results = jax.tree.leaves(ALIASING[name](t, leaf.clone()))
        sum(each.square().sum() for each in results).backward()
        return [each.tolist() for each in (*results, leaf.grad)]

    assert run(flow) == run(torch)


def test_a_write_is_seen_through_whatever_overlaps_it():
    def run(t, x):
        return t.func.vmap(lambda a, b: (a.add_(1), b.mul_(2), a + x.sum())[2])(
            x, x[:, 1:]
        ).tolist(), x.tolist()

    assert run(flow, flow.ones(2, 2)) == run(torch, torch.ones(2, 2))
    with pytest.raises(RuntimeError, match="overlaps another"):
        run(flow, flow.ones(2, 2, requires_grad=True).clone())
    leaf = flow.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf"):
        vmap(lambda a: a.add_(1))(leaf)
    assert leaf.tolist() == [1, 1]


def test_a_differentiated_write_to_a_tensor_that_is_closed_over_is_refused():
    weight = flow.ones(3, requires_grad=True)
    hidden = flow.ones(2, 3) * weight
    with pytest.raises(RuntimeError, match="overlaps another"):
        flow.func.vmap(lambda row: row.mul_(weight) + hidden.sum())(hidden)
