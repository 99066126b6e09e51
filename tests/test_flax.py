import copy
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jflow as flow
from jflow import nn

nnx = pytest.importorskip("flax.nnx", reason="this Flax does not support this JAX", exc_type=ImportError)

from examples import flax_and_optax  # noqa: E402
from jflow.interop.flax import FromFlax, ToFlax  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::jflow.compile.UncompiledWarning")
X = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)


@pytest.fixture(autouse=True)
def _full_precision_references():
    with jax.default_matmul_precision("highest"):
        yield


def close(found, expected):
    np.testing.assert_allclose(np.asarray(found), np.asarray(expected), rtol=1e-4, atol=1e-5)


class Block(nnx.Module):
    def __init__(self, rate=0.0):
        rngs = nnx.Rngs(0)
        self.layers = nnx.List([nnx.Linear(3, 4, use_bias=False, rngs=rngs)])
        self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(rate, rngs=rngs)

    def encode(self, x, times=1):
        return {"code": self.layers[0](x) * times}

    def __call__(self, x):
        return self.dropout(self.norm(self.encode(x)["code"]))


@nnx.jit
def flax_step(model, optimizer, x):
    optimizer.update(model, nnx.grad(lambda model: jnp.sin(model(x)).mean())(model))


def stepper(model):
    optimizer = flow.optim.SGD(model.parameters(), lr=0.5)

    def step(x):
        optimizer.zero_grad()
        loss = model(x).sin().mean()
        loss.backward()
        optimizer.step()
        return loss

    return step


def test_importing_jflow_imports_no_flax_optax_or_pallas():
    script = "import sys, jflow; print(*{'flax', 'optax', 'jax.experimental.pallas'} & {*sys.modules})"
    assert not subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout.strip()


def test_a_flax_module_trains_as_it_does_in_flax(device, activity):
    block = Block()
    model, x = FromFlax(block).to(device), flow.tensor(X, device=device)
    assert {name for name, _ in model.named_parameters()} == {"layers.0.kernel", "norm.scale", "norm.bias"}
    assert {name for name, _ in model.named_buffers()} == {"norm.mean", "norm.var"}
    step, optimizer = stepper(model), nnx.Optimizer(block, optax.sgd(0.5), wrt=nnx.Param)
    for number in range(3):
        if number == 1:
            activity.restart()
        step(x)
        flax_step(block, optimizer, X)
    assert (activity.runs, activity.built) == (2, 0)
    close(model.layers[0].kernel, block.layers[0].kernel[...])
    close(model.norm.var, block.norm.var[...])
    block.eval()
    close(model.eval()(x), block(X))
    close(model.unwrap()(X), block(X))


def test_modes_start_as_in_flax_and_can_be_set_for_a_part():
    block = Block(0.5)
    block.norm.eval()
    model, x = FromFlax(block), flow.tensor(X)
    assert (model(x) == 0).any() and not model.norm.mean.any()
    model.train().dropout.eval()
    assert (model(x) != 0).all() and model.norm.mean.all()


def test_dropout_follows_the_seed_and_its_gradient_has_the_same_mask():
    model, x = FromFlax(nnx.Dropout(0.5, rngs=nnx.Rngs(0))), flow.ones(64, requires_grad=True)
    flow.manual_seed(3)
    first, second = model(x), model(x)
    first.sum().backward()
    flow.manual_seed(3)
    assert model(x).tolist() == first.tolist() == x.grad.tolist() != second.tolist()


def test_streams_given_at_the_call_do_not_repeat():
    model, rngs = FromFlax(nnx.Dropout(0.5)), nnx.Rngs(0)
    assert model(flow.ones(64), rngs=rngs).tolist() != model(flow.ones(64), rngs=rngs).tolist()


def test_a_compiled_step_replays_with_new_masks_statistics_and_modes(device):
    def run(wrap):
        flow.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3), FromFlax(Block(0.3))).to(device)
        step, x = wrap(stepper(model)), flow.tensor(X, device=device)
        losses = [step(x).item() for _ in range(6)]
        model[1].norm.eval()
        return [*losses, step(x).item(), *model[1].norm.var.tolist()], step

    found, step = run(flow.oneflow_compile)
    close(found, run(lambda step: step)[0])
    assert step.replayer.replays >= 2


def test_state_dicts_copies_and_other_methods():
    model, x = FromFlax(Block()), flow.tensor(X)
    twin = copy.deepcopy(model)
    twin.load_state_dict({name: tensor * 2 for name, tensor in model.state_dict().items()})
    close(twin.call_method("encode", x)["code"], model.call_method("encode", x, times=2)["code"])
    assert twin.double()(x.double()).dtype is flow.float64


def test_ties_odd_names_counters_and_integer_inputs():
    class Odd(nnx.Module):
        def __init__(self):
            self.type = self.tied = nnx.Embed(5, 2, rngs=nnx.Rngs(0))
            self.training = nnx.Variable(jnp.uint32(2**32 - 2))
            self.offset = nnx.data(jnp.ones(2))

        def __call__(self, tokens):
            self.training[...] += 1
            return self.type(tokens) + self.tied(tokens) + self.offset + jnp.arange(2) / 2

    odd = Odd()
    model = FromFlax(odd)
    assert set(model.state_dict()) == {"tied.embedding", "training_", "offset"}
    found = model(flow.tensor([4]))
    found.sum().backward()
    assert found.dtype is flow.float32 and model.tied.embedding.grad[4].tolist() == [2, 2]
    close(found, odd(jnp.array([4])))
    assert model.unwrap().training[...].item() == 2**32 - 1


def test_stacked_layers_each_get_a_mask():
    class Stack(nnx.Module):
        def __init__(self):
            self.layers = nnx.vmap(lambda key: nnx.Dropout(0.5, rngs=nnx.Rngs(key)))(
                jax.random.split(jax.random.key(0))
            )

        def __call__(self, x):
            return nnx.vmap(lambda layer: layer(x))(self.layers)

    first, second = FromFlax(Stack())(flow.ones(64)).tolist()
    assert first != second


def jflow_block(rate=0.0):
    return nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(rate))


def test_a_jflow_module_trains_in_flax_as_it_does_in_jflow():
    block = jflow_block()
    block[1].bias.requires_grad_(False)
    twin, model = copy.deepcopy(block), nnx.Sequential(ToFlax(block))
    step, optimizer = stepper(twin), nnx.Optimizer(model, optax.sgd(0.5), wrt=nnx.Param)
    for _ in range(3):
        step(flow.tensor(X))
        flax_step(model, optimizer, X)
    expected = twin.eval()(flow.tensor(X))
    close(nnx.view(model, deterministic=True, use_running_average=True)(X), expected)
    model.eval()
    close(nnx.jit(lambda model: model(X))(model), expected)
    assert block.training and model.layers[0].unwrap() is block
    for name, tensor in twin.state_dict().items():
        close(block.state_dict()[name], tensor)


def test_its_dropout_draws_from_a_flax_stream():
    model, call = ToFlax(nn.Dropout(0.5), rngs=nnx.Rngs(0)), nnx.jit(lambda model: model(jnp.ones(64)))
    assert call(model).tolist() != call(model).tolist()
    with pytest.raises(RuntimeError, match="key"):
        call(ToFlax(nn.Dropout(0.5)))


def test_there_and_back_again():
    block, x = jflow_block(), flow.tensor(X)
    close(FromFlax(ToFlax(block))(x), block(x))
    close(ToFlax(FromFlax(Block()), rngs=nnx.Rngs(0))(X), Block()(X))


def test_the_wrong_kind_of_module_is_refused():
    with pytest.raises(TypeError, match=r"expected a flax\.nnx\.Module"):
        FromFlax(nn.ReLU())
    with pytest.raises(TypeError, match=r"expected a jflow\.nn\.Module"):
        ToFlax(Block())


def test_the_example_learns_both_ways():
    assert min(flax_and_optax.main()) > 0.95


def test_a_custom_op_follows_the_weights_of_a_stock_layer():
    layer, x = nnx.Linear(1, 1, rngs=nnx.Rngs(0)), flow.zeros(1)
    ops = flow.custom_op(layer), flow.custom_op(lambda x: layer(x))
    assert [op(x).item() for op in ops] == [0, 0]
    layer.bias.set_value(jnp.ones(1))
    assert [op(x).item() for op in ops] == [1, 1]
    nnx.update(layer, {"bias": jnp.full(1, 2.0)})
    assert [op(x).item() for op in ops] == [2, 2]


@pytest.mark.parametrize("compiled", [False, True])
def test_python_state_is_never_stale(compiled):
    closure, argument = {"scale": 1}, types.SimpleNamespace(scale=1)

    class Scaled(nnx.Module):
        default = 1

        def __init__(self):
            self.temp, self.scales = 1, [1]

        def __call__(self, x, argument):
            return x * closure["scale"] * argument.scale * self.temp * self.scales[0] * self.default

    model = FromFlax(nnx.Sequential(Scaled()))
    run, part = flow.oneflow_compile(model) if compiled else model, model.layers[0]

    def results():
        return {run(flow.ones(1), argument).item() for _ in range(3)}

    assert results() == {1}
    closure["scale"] = 2
    assert results() == {2}
    argument.scale = 3
    assert results() == {6}
    twin = copy.deepcopy(model)
    part.temp += 4
    assert results() == {30} and twin(flow.ones(1), argument).item() == 6
    part.scales[0] = 7
    assert results() == {210}
    part.default = -1
    assert results() == {-210} and model.unwrap().layers[0].temp == 5


def test_what_would_change_the_flax_structure_is_refused():
    model = FromFlax(Block())
    for part, name, value in [
        (model, "dropout", nn.Identity()),
        (model, "dropout", None),
        (model.dropout, "rate", flow.ones(())),
        (model.layers[0], "bias", nn.Parameter(flow.ones(4))),
    ]:
        with pytest.raises(AttributeError, match="structure of the Flax module"):
            setattr(part, name, value)


def test_lists_and_dicts_have_all_their_items():
    linear = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
    source = nnx.Sequential(linear, nnx.relu, linear)
    source.heads = nnx.Dict(a=nnx.Dropout(0.5), b=nnx.tanh)
    model = FromFlax(source)
    first = model.layers[0]
    assert list(model.layers) == [first, nnx.relu, first] and len(model.layers) == 3
    assert model.layers[-1] is first and model.layers[1:] == [nnx.relu, first]
    assert {*model.heads} == {"a", "b"} and model.heads["a"].rate == 0.5


def test_mixed_flags_last_until_a_mode_is_set():
    class Flags(nnx.Module):
        def __init__(self):
            self.use_running_average, self.deterministic = True, False

        def __call__(self, x):
            return x * (10 * self.use_running_average + self.deterministic)

    model, x = FromFlax(Flags()), flow.ones(1)
    assert [model(x).item(), model.eval()(x).item(), model.train()(x).item()] == [10, 11, 0]
    model.deterministic = True
    assert [model(x).item(), model.train()(x).item()] == [1, 0]
    undecided = Flags()
    undecided.deterministic = None
    assert FromFlax(undecided)(x).item() == 11


def test_dropout_draws_a_key_only_in_training():
    model, x = FromFlax(nnx.Dropout(0.5, rngs=nnx.Rngs(0))), flow.ones(2, 64)
    first, second = flow.func.vmap(model, randomness="different")(x).tolist()
    assert first != second
    apply, state = flow.functional(model)
    close(apply(state, X, training=False)[0], X)
    before = flow.get_rng_state().tolist()
    close(flow.func.vmap(model.eval())(x), x)
    assert flow.get_rng_state().tolist() == before


def test_keywords_go_to_the_jflow_module_and_any_stream_serves():
    module = nn.Dropout(1.0)
    module.forward = lambda query, key, training: query + key * training + flow.rand(1) * 0
    assert ToFlax(module, rngs=nnx.Rngs(params=0))(jnp.ones(1), key=jnp.ones(1), training=2).item() == 3


def test_modes_are_its_own_and_clones_unwrap_apart():
    block = jflow_block()
    block[1].eval()
    model = ToFlax(block)
    block.eval()
    model(X)
    assert not model.buffers["1.running_mean"][...].any()
    assert [part.training for part in model.unwrap()] == [True, False, True]
    clone = nnx.clone(model)
    clone.params["1.bias"][...] += 1
    clone.eval()
    other = clone.unwrap()
    assert other[1].bias.all() and not other.training and not block[1].bias.any() and block.training
