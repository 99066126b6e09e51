"""flow.functional under JAX's own transforms."""

import copy
import dataclasses
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jflow as flow
from jflow import nn
from tests.func.test_derivatives import Clipped

pytestmark = pytest.mark.filterwarnings("error:.*(dtype|tracer)")

X = np.random.default_rng(0).normal(size=(6, 4)).astype("float32")
Y = np.arange(6) % 3


class Lambda(nn.Module):
    def __init__(self, forward, **members):
        super().__init__()
        self.function = forward
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args):
        return self.function(self, *args)


def classifier(*middle):
    def loss(self, x, y):
        logits = self.layers(x) + flow.arange(3, device=x.device).softmax(0, dtype=x.dtype)
        return nn.functional.cross_entropy(logits, y)

    return Lambda(loss, layers=nn.Sequential(nn.Linear(4, 5), *middle, nn.ReLU(), nn.Linear(5, 3)))


def eager_gradients(model, *arrays):
    model = copy.deepcopy(model)
    loss = model(*(flow.tensor(array, device=next(model.parameters()).device) for array in arrays))
    loss.backward()
    return loss.item(), {name: p.grad.numpy() for name, p in model.named_parameters()}, model


def assert_close(found, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), found, expected)


def loss_of(apply, state):
    return lambda params, *args: apply((params, state.buffers), *args)[0]


@pytest.mark.parametrize("x64", [False, True])
def test_jit_and_grad_give_the_eager_loss_gradients_and_buffers(x64, device):
    model = classifier(nn.BatchNorm1d(5)).to(device)
    loss, grads, stepped = eager_gradients(model, X, Y)
    with jax.enable_x64(x64):
        apply, state = flow.functional(model)
        step = jax.jit(jax.value_and_grad(lambda p, *args: apply((p, state.buffers), *args), has_aux=True))
        (found, after), found_grads = step(state.params, X, Y)
    assert_close((found, found_grads), (loss, grads))
    assert_close(after.buffers, {name: buffer.numpy() for name, buffer in stepped.named_buffers()})
    assert model.layers[1].num_batches_tracked.item() == 0 and model.layers[0].weight.grad is None
    assert jax.tree.map(jnp.result_type, after) == jax.tree.map(jnp.result_type, state)


def test_no_tracer_leaks():
    apply, state = flow.functional(Lambda(lambda self, x: setattr(self, "kept", x * 2) or self.kept))
    with jax.checking_leaks():
        assert jax.jit(lambda x: apply(state, x)[0])(1.0) == 2


def test_scan_trains_as_an_eager_loop_does_and_load_writes_back():
    model = classifier(nn.BatchNorm1d(5))
    twin = copy.deepcopy(model)
    apply, state = flow.functional(model)

    def step(state, _):
        grads, after = jax.grad(lambda p: apply((p, state.buffers), X, Y), has_aux=True)(state.params)
        return after._replace(params=jax.tree.map(lambda p, g: p - 0.1 * g, state.params, grads)), None

    train = jax.jit(lambda state: jax.lax.scan(step, state, length=3)[0], donate_argnums=0)
    apply.load(train(state))
    optimizer = flow.optim.SGD(twin.parameters(), 0.1)
    for _ in range(3):
        twin(flow.tensor(X), flow.tensor(Y)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(*({name: t.numpy() for name, t in each.state_dict().items()} for each in (model, twin)))
    assert model.layers[1].num_batches_tracked.dtype is flow.int64


def hooked():
    def forward(self, x):
        x = x * 1
        x.register_hook(lambda grad: grad * 1)
        return x

    return Lambda(forward)


@pytest.mark.parametrize("middle", [nn.Tanh, hooked], ids=["both modes", "reverse only"])
@pytest.mark.parametrize("transform", ["vmap", "scan", "pmap", "shard_map", "grad of shard_map", "explicit"])
def test_gradients_of_a_split_batch(transform, middle):
    model = classifier(middle())
    apply, state = flow.functional(model)
    loss, devices = loss_of(apply, state), jax.devices()[:2]
    parts = X.reshape(len(devices), -1, 4), Y.reshape(len(devices), -1)
    mesh = jax.make_mesh((len(devices),), ("i",), (AxisType.Auto,), devices=devices)
    mean = lambda tree: jax.tree.map(lambda each: each.mean(0), tree)  # noqa: E731
    overall = lambda *args: jax.lax.pmean(loss(*args), "i")  # noqa: E731
    sharded = {"mesh": mesh, "in_specs": (P(), P("i"), P("i")), "out_specs": P()}
    if transform == "vmap":
        grads = mean(jax.jit(jax.vmap(jax.grad(loss), (None, 0, 0)))(state.params, *parts))
    elif transform == "scan":
        scanned = lambda p: jax.lax.scan(lambda _, part: (None, loss(p, *part)), None, parts)[1].mean()  # noqa: E731
        grads = jax.jit(jax.grad(scanned))(state.params)
    elif transform == "pmap":
        found = jax.pmap(jax.grad(loss), in_axes=(None, 0, 0), devices=devices)(state.params, *parts)
        grads = mean(jax.device_get(found))
    elif transform == "explicit":
        rows = jax.NamedSharding(
            jax.make_mesh(mesh.axis_sizes, ("i",), (AxisType.Explicit,), devices=devices), P("i")
        )
        grads = jax.jit(jax.grad(loss))(state.params, *jax.device_put((X, Y), rows))
    elif transform == "shard_map":
        grads = jax.jit(jax.shard_map(jax.grad(overall), **sharded))(state.params, X, Y)
    else:
        grads = jax.jit(jax.grad(jax.shard_map(overall, **sharded)))(state.params, X, Y)
    assert_close(grads, eager_gradients(model, X, Y)[1])


def test_constants_are_computed_inside_the_users_mesh():
    apply, state = flow.functional(Lambda(lambda _, x: x * flow.zeros(8).softmax(0).cumsum(0)))
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("i",))):
        assert jax.jit(apply)(state, jnp.full(8, 8.0))[0].tolist() == list(range(1, 9))


def derivative(function, transform, x):
    apply, state = flow.functional(Lambda(lambda _, x: function(x)))
    return jax.jit(transform(lambda x: apply(state, x)[0]))(np.array(x, "float32")).tolist()


def straight_through(x):
    y = x * 1
    y.data.round_()
    return y.square().sum()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.relu() + x.abs() + x.clamp(0, 2) + x.maximum(-x)).sum(),
        lambda x: (x.detach() * x * x).sum() + flow.no_grad()(flow.exp)(x).sum(),
        straight_through,
    ],
    ids=["ties", "detach", "data"],
)
def test_derivatives_are_the_tapes_in_both_modes(function):
    x = [0.0, 1.25, 2.0]
    for ours, theirs in [("grad", jax.grad), ("grad", jax.jacfwd), ("hessian", jax.hessian)]:
        assert_close(
            derivative(function, theirs, x), getattr(flow.func, ours)(function)(flow.tensor(x)).tolist()
        )


def test_a_function_keeps_its_own_gradient_to_any_order():
    def function(x):
        return (Clipped.apply(x) * x.detach() + x**3).sum()

    assert derivative(function, jax.grad, [0.5, 3.0]) == [1.75, 29]
    assert derivative(function, lambda f: jax.jacrev(jax.grad(f)), [0.5, 3.0]) == [[3, 0], [0, 18]]


def test_tied_weights_and_other_references_are_one_input():
    layer = nn.Linear(1, 1, bias=False)
    model = Lambda(
        lambda self, x: self.b(self.a(x)) * self.listed[0], a=layer, b=layer, listed=[layer.weight]
    )
    apply, state = flow.functional(model)
    grads = jax.grad(lambda p: apply((p, {}), jnp.ones(1))[0].sum())({"a.weight": jnp.full((1, 1), 2.0)})
    assert list(state.params) == ["a.weight"] and grads["a.weight"].item() == 12


def test_draws_follow_the_key_and_nothing_else(device):
    model = Lambda(
        lambda self, x: (self.drop(x), self.drop(x)), drop=nn.Dropout(), w=nn.Parameter(flow.ones(1))
    )
    apply, state = flow.functional(model.to(device))
    x, before = jnp.ones(64), flow.get_rng_state().tolist()
    draw = jax.jit(jax.vmap(lambda key: jnp.stack(apply(state, x, key=key)[0])))
    found = draw(jnp.stack([jax.random.key(seed) for seed in (1, 2, 1)]))
    assert (
        found[0].tolist()
        == found[2].tolist()
        == [a.tolist() for a in apply(state, x, key=jax.random.PRNGKey(1))[0]]
    )
    assert len({tuple(row) for row in found[:2].reshape(4, 64).tolist()}) == 4
    assert (
        jax.grad(lambda x: apply(state, x, key=jax.random.key(1))[0][1].sum())(x).tolist()
        == found[0, 1].tolist()
    )
    assert apply(state, x, training=False)[0][0].tolist() == x.tolist() and model.drop.training
    with pytest.raises(RuntimeError, match=r"key=\.\.\."):
        apply(state, x)
    assert flow.get_rng_state().tolist() == before


def test_a_bad_index_is_never_a_plausible_result():
    model = classifier(nn.BatchNorm1d(5))
    apply, state = flow.functional(model)
    with pytest.raises(IndexError, match=r"index 4 .* size 3"):
        apply(state, X, Y * 2)
    step = jax.jit(jax.value_and_grad(lambda p, y: apply((p, state.buffers), X, y), has_aux=True))
    (loss, after), grads = step(state.params, Y * 2)
    assert np.isnan(loss) and np.isnan(grads["layers.0.weight"]).any()
    assert_close(after, state)
    assert np.isfinite(step(state.params, Y)[0][0])
    error, _ = jax.jit(checkify.checkify(apply))(state, X, Y * 2)
    assert "index 4" in error.get()
    pick, empty = flow.functional(Lambda(lambda _, x, at: x[at]))
    assert jax.jit(pick)(empty, Y, np.array([9]))[0].tolist() == [-(2**31)]
    if jax.default_backend() == "cpu":
        with pytest.raises(Exception, match="index 9"):
            jax.jit(pick)(empty, Y > 0, np.array([9]))[0].tolist()


def test_the_module_is_untouched_even_by_an_error():
    def forward(self, x, fail):
        self.cache, self.count = x * 2, self.count + 1
        self.log.append(x)
        self.weight.data = self.weight.data * 2
        return x.item() if fail else {"y": self.weight * x, "note": "kept"}

    model = Lambda(forward, weight=nn.Parameter(flow.ones(())), log=[])
    model.register_buffer("count", flow.zeros(()))
    attributes, (apply, state) = dict(vars(model)), flow.functional(model)
    output, after = apply(state, jnp.float32(3), False)
    assert (output, after) == ({"y": 6, "note": "kept"}, ({"weight": 2}, {"count": 1}))
    with pytest.raises(RuntimeError, match="no value to read"):
        apply(state, jnp.float32(3), True)
    assert vars(model).keys() == attributes.keys() and all(vars(model)[k] is v for k, v in attributes.items())
    assert (model.weight.item(), model.count.item(), model.log) == (1, 0, []) and model.weight.is_leaf


def test_a_mistake_is_explained():
    outside = flow.zeros(1)
    apply, state = flow.functional(Lambda(lambda _, x: outside.add_(x), weight=nn.Parameter(flow.ones(2))))
    with pytest.raises(RuntimeError, match="make it a buffer"):
        apply(state, jnp.ones(1))
    with pytest.raises(TypeError, match=r"\(params, buffers\)"):
        apply(state.params, jnp.ones(1))
    with pytest.raises(KeyError, match=r"missing \['weight'\]"):
        apply(({}, {}), jnp.ones(1))
    with pytest.raises(ValueError, match=r"weight has shape \(3,\)"):
        apply.load(({"weight": jnp.ones(3)}, {}))
    assert outside.item() == 0


def test_the_example_runs(capsys):
    runpy.run_path("examples/jax_interop.py", run_name="__main__")
    assert "accuracy" in capsys.readouterr().out


def test_arguments_nest_in_dataclasses_and_keep_their_order():
    Batch = dataclasses.make_dataclass("Batch", ["parts"])
    apply, state = flow.functional(Lambda(lambda _, batch: Batch(flow.cat([*batch.parts.values()]))))
    assert apply(state, Batch({"b": jnp.ones(1), "a": jnp.zeros(1)}))[0].parts.tolist() == [1, 0]
