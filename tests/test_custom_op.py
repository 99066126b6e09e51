import collections
import copy
import dataclasses
import functools
import gc
import numbers
import operator
import pickle
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental import pallas as pl

import jflow as flow
from jflow import nn

pytestmark = pytest.mark.filterwarnings("error::jflow.compile.UncompiledWarning")


def close(found, expected):
    np.testing.assert_allclose(np.asarray(found), np.asarray(expected), rtol=1e-5, atol=1e-6)


def gradient(y, x, **options):
    return flow.autograd.grad(y.sum(), x, **options)[0]


@flow.custom_op
def scaled_sine(x, scale=1.0):
    """The sine, times a number."""
    return jnp.sin(x) * scale


def doubling_kernel(x):
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] * 2

    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)


def test_it_joins_the_program_of_its_neighbours_and_of_the_gradient(device, activity):
    x = flow.randn(5, device=device, requires_grad=True)
    flow.synchronize()
    activity.restart()
    y = scaled_sine(x * 2, scale=3.0).exp()
    y.sum().backward()
    flow.synchronize()
    assert activity.runs == 1 and y.device == x.device
    assert scaled_sine(x).grad_fn.name() == "scaled_sine_backward"
    close(x.grad, gradient((flow.sin(x * 2) * 3).exp(), x))
    assert scaled_sine.__doc__ == "The sine, times a number."


def test_gradients_of_gradients_views_and_complex_numbers():
    x = flow.randn(3, 4, requires_grad=True)
    close(gradient(gradient(scaled_sine(x.T[1]), x, create_graph=True), x)[:, 1], -x.sin()[:, 1])
    z = flow.tensor([1 + 2j, 0.5j], requires_grad=True)
    close(gradient(scaled_sine(z).abs(), z), gradient(z.sin().abs(), z))


@dataclasses.dataclass
class Pair:
    first: object
    second: object


def test_arguments_and_results_nest():
    Extremes = collections.namedtuple("Extremes", "top where")

    @flow.custom_op
    def several(pair, *rest, table, mode="plain"):
        total = pair.first * pair.second + sum(rest) + table["z"][0]
        return {"z": Pair(total, None), "a": [Extremes(total.max(), total.argmax()), mode]}

    x = flow.tensor([1.0, 3.0], requires_grad=True)
    found = several(Pair(x, 2), np.float32([1, 1]), jnp.ones(2), table={"z": (x,)}, mode="other")
    assert list(found) == ["z", "a"] and found["z"].second is None and found["a"][1] == "other"
    assert found["z"].first.tolist() == [5, 11]
    top, where = found["a"][0].top, found["a"][0].where
    assert where.item() == 1 and not where.requires_grad
    assert gradient(top, x).tolist() == [0, 3]


def test_an_unused_result_adds_no_nan_to_the_gradient():
    x = flow.zeros(2, requires_grad=True)
    doubled, _ = flow.custom_op(lambda x: (x * 2, jnp.sqrt(x)))(x)
    assert gradient(doubled, x).tolist() == [2, 2]


def test_numbers_compile_nothing_unless_their_values_are_needed(activity):
    op = flow.custom_op(lambda x, axis, shift, scale: (x.sum(axis) + shift) * scale)
    x = flow.ones(2, 3, dtype=flow.float16)
    op(x, 0, 0, scale=0.0).tolist()
    activity.restart()
    for number in range(1, 4):
        result = op(x, 0, number, scale=number / 2)
        assert result.tolist() == [(2 + number) * number / 2] * 3 and result.dtype is flow.float16
    assert activity.built == 0
    assert op(x, 1, 1, scale=1.0).tolist() == [4, 4]


@flow.custom_op
def branching(x, count, flag, low):
    repeated = jnp.tile(x, count) if flag else x + count
    return repeated if low > 0 else repeated - low


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(1, 2), st.booleans(), st.sampled_from([-1, -1.0, 2.0]))
def test_any_order_of_static_and_dynamic_numbers_gives_what_jax_does(count, flag, low):
    expected = branching(jnp.arange(2), count, flag, low)
    found = branching(flow.arange(2, dtype=flow.int32), count, flag, low)
    assert isinstance(expected, jax.Array) and found.numpy().dtype == expected.dtype
    close(found, expected)


def test_static_arguments():
    @flow.custom_op(static_argnames="n")
    def op(x, n, dtype, activation):
        return activation(x * (2 if isinstance(n, int) else 0)).astype(dtype)

    x = flow.ones(1)
    assert op(x, 1, flow.int8, jnp.negative).tolist() == [-2]
    assert op(x, n=1, dtype=flow.int8, activation=lambda x: x + 1).dtype is flow.int8
    with pytest.raises(ValueError, match=r"static_argnames has \['m'\]"):
        flow.custom_op(static_argnames=["m"])(lambda x, n: x)


def test_code_that_names_no_dtype_gives_float32():
    @flow.custom_op
    def op(x, labels):
        noise = jax.random.normal(jax.random.key(0), x.shape)
        return x * jax.nn.one_hot(labels, 3) + jnp.arange(3) / 3 + jnp.linspace(0, 1, 3) * np.ones(3) + noise

    x = flow.ones(3, requires_grad=True)
    found = op(x, flow.tensor(1))
    assert found.dtype is flow.float32 and gradient(found, x).tolist() == [0, 1, 0]
    close(found, op(jnp.ones(3), 1))
    assert "f64" not in flow.codegen(op, x, flow.tensor(1)).stablehlo


def test_64_bit_arguments_keep_their_precision():
    assert flow.custom_op(lambda x, y: x + y)(flow.ones(1).double(), 1e-12).item() == 1 + 1e-12
    big = flow.tensor([2**20])
    square, half = flow.custom_op(lambda n: (n * n, n * jnp.ones(1) / 2))(big)
    assert square.tolist() == [2**40] and half.dtype is flow.float32
    assert flow.custom_op(x64=True)(lambda n: n * n / 2)(big).tolist() == [2**39]
    with pytest.raises(OverflowError, match=rf"{2**40} does not fit.*x64=True"):
        flow.custom_op(lambda n: n / 2)(square).tolist()


def test_matrix_products_follow_the_precision_switch(monkeypatch):
    op, x = flow.custom_op(lambda x: x @ x), flow.ones(2, 2)
    assert "HIGHEST" in flow.codegen(op, x).stablehlo
    monkeypatch.setattr(flow.backends.cuda.matmul, "allow_tf32", True)
    assert "HIGHEST" not in flow.codegen(op, x).stablehlo


def test_a_kernel_with_no_derivative_fails_only_when_one_is_needed():
    op, x = flow.custom_op(doubling_kernel), flow.ones(4, requires_grad=True)
    y = op(x)
    assert y.tolist() == [2] * 4
    with pytest.raises(RuntimeError, match=r"doubling_kernel has no usable derivative.*\.gradient"):
        y.sum().backward()
    op.gradient(lambda grad: op(grad))
    assert gradient(op(x), x).tolist() == [2] * 4
    assert gradient(gradient(op(x) ** 2, x, create_graph=True), x).tolist() == [8] * 4


def test_custom_vjp_is_used_with_32_bit_defaults_and_what_it_closed_over_at_the_call():
    factor = 3

    @jax.custom_vjp
    def ramp(x):
        return x

    ramp.defvjp(lambda x: (x, None), lambda _, grad: (grad * jnp.arange(2) / 1 * factor,))
    op, x = flow.custom_op(ramp), flow.ones(2, requires_grad=True)
    early = op(x)
    factor = 5
    assert gradient(early, x).tolist() == [0, 3] and gradient(op(x), x).tolist() == [0, 5]


def test_a_rule_names_what_it_reads_and_has_broadcasts_undone():
    @flow.custom_op
    def op(x, weights, unused, power=2):
        return x * weights["b"] + weights["a"], x.argmax()

    @op.gradient
    def _(grads, weights, output, x, power):
        return grads[0] * weights["b"] * power, {"b": grads[0] * x, "a": output[0]}

    x, a, b = (flow.full(shape, 3.0, requires_grad=True) for shape in ((2,), (), (1,)))
    op(x, {"a": a, "b": b}, x.detach())[0].sum().backward()
    assert (x.grad.tolist(), a.grad.item(), b.grad.tolist()) == ([6, 6], 24, [6])
    with pytest.raises(RuntimeError, match="no gradient for `unused`"):
        op(x, {"a": a, "b": b}, x)[0].sum().backward()
    with pytest.raises(TypeError, match=r"this one takes \['y'\]"):
        op.gradient(lambda grad, y: grad)


def test_a_rule_is_conjugated_as_in_pytorch_and_serves_plain_jax_too():
    op = flow.custom_op(lambda z: z * z)
    op.gradient(lambda grad, z: grad * 2 * z.conj())
    z = flow.tensor([1 + 2j], requires_grad=True)
    close(gradient(op(z).imag, z), gradient((z * z).imag, z))
    close(jax.grad(lambda z: op(z).imag)(jnp.asarray(1 + 2j)), jax.grad(lambda z: (z * z).imag)(1 + 2j))


def test_redefinition_and_two_functions_of_one_name():
    notebook, x = {"flow": flow, "__name__": "__main__"}, flow.ones(1)
    exec("def helper(x): return x + 1\n@flow.custom_op\ndef exp(x): return helper(x)", notebook)
    first = notebook["exp"]
    assert first(x).item() == 2
    exec("@flow.custom_op\ndef exp(x): return helper(x) * 10", notebook)
    assert (first(x) + notebook["exp"](x)).item() == 22
    exec("def helper(x): return x + 2", notebook)
    assert (first(x) + notebook["exp"](x)).item() == 33
    close(flow.exp(x), [np.e])


@pytest.mark.parametrize("compiled", [False, True])
def test_what_it_closes_over_is_never_stale(compiled):
    config, table, array = types.SimpleNamespace(scale=1, unrelated=0), np.zeros(1, np.float32), jnp.zeros(1)
    op = flow.custom_op(lambda x: x * config.scale + table + array)
    run = flow.oneflow_compile(lambda x: op(x)) if compiled else op

    def results():
        return {run(flow.ones(1)).item() for _ in range(3)}

    assert results() == {1}
    config.scale = 2
    assert results() == {2}
    table[0] = 10
    assert results() == {12}
    array = jnp.full(1, 100.0)
    assert results() == {112}


def test_changes_that_do_not_matter_compile_nothing(activity):
    class Model:
        def __init__(self):
            self.scale, self.steps = 1, 0

        def helper(self, x):
            return x * self.scale

        @flow.custom_op
        def op(self, x):
            return self.helper(x)

    model, x = Model(), flow.ones(1)
    for scale in (1, 2):
        model.scale = scale
        assert model.op(x).item() == scale
    activity.restart()
    for model.steps, model.scale in enumerate((1, 2, 1)):
        assert model.op(x).item() == model.scale
    assert activity.built == 0


@pytest.mark.parametrize("size", [2, 2**15])
def test_pending_work_keeps_the_array_that_it_was_called_with(size):
    table = np.zeros(size, np.float32)
    op = flow.custom_op(lambda x: x + table)
    pending = op(flow.ones(1))
    table[:] = 5
    assert (pending + op(flow.ones(1)))[-1].item() == 7


def test_a_large_array_is_an_input_and_no_constant_of_the_program(device):
    weights = jnp.arange(2.0**15)
    op, x = flow.custom_op(lambda x: (x * weights).max()), flow.ones((), device=device, requires_grad=True)
    assert len(flow.codegen(op, x).stablehlo) < 2**13
    compiled = flow.oneflow_compile(lambda x: op(x))
    for run in (op, *[compiled] * 4):
        assert gradient(run(x), x).item() == 2**15 - 1
    assert compiled.replayer.replays


def test_a_change_inside_a_large_array_is_seen():
    table = np.zeros(2**19, np.float32)
    op = flow.custom_op(lambda x: x + table[-1])
    assert op(flow.ones(1)).item() == 1
    table[-1] = 5
    assert op(flow.ones(1)).item() == 6


@pytest.mark.parametrize("use", [lambda x, w: x * w, lambda x, w: x * w.numpy(), lambda x, w: jnp.dot(x, w)])
def test_a_tensor_that_is_no_argument_is_refused(use):
    weight = flow.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="pass each tensor that it needs as an argument"):
        flow.custom_op(lambda x: use(x, weight))(flow.ones(2))


def test_bad_calls_raise_at_their_line():
    with pytest.raises(RuntimeError, match=r"matmul\(float32\[2\], float32\[3\]\) is not valid"):
        flow.custom_op(jnp.matmul)(flow.ones(2), flow.ones(3))
    with pytest.raises(RuntimeError, match="on one device"):
        flow.custom_op(jnp.add)(flow.ones(2), flow.ones(2, device="cuda"))
    with pytest.raises(RuntimeError, match="at least one array"):
        flow.custom_op(lambda x: None)(flow.ones(2))
    with pytest.raises(RuntimeError, match="cannot have dtype uint32"):
        flow.custom_op(lambda x: x.astype("uint32"))(flow.ones(2))
    assert flow.custom_op(jnp.add)(flow.tensor(1.0), flow.ones(2, device="cuda")).tolist() == [2, 2]


def test_ops_call_each_other_and_leave_their_arguments_alone():
    x = flow.ones(2)
    ones = flow.custom_op(functools.partial(jnp.ones, dtype="float32"))
    close(flow.custom_op(lambda x: scaled_sine(x, 2.0) + ones(2))(x), 2 * x.sin() + ones(2))
    flow.custom_op(lambda x: x)(x).add_(1)
    assert x.tolist() == [1, 1]


def test_host_callbacks_are_not_mixed_up_by_the_caches():
    def calling(function):
        return flow.custom_op(lambda x: jax.pure_callback(lambda x: function(np.asarray(x)), x, x))

    x = flow.full((2,), 4.0)
    assert [calling(each)(x).tolist() for each in (np.sqrt, np.negative)] == [[2, 2], [-4, -4]]


def test_a_generator_arrives_as_a_new_key_even_in_a_replay():
    noise = flow.custom_op(lambda x, key: x + jax.random.uniform(key, x.shape))

    def draw(x):
        return noise(x, flow.default_generator)

    def draws(function):
        flow.manual_seed(1)
        return [function(flow.zeros(())).item() for _ in range(5)]

    compiled = flow.oneflow_compile(draw)
    assert draws(compiled) == draws(draw) and len(set(draws(draw))) == 5 and compiled.replayer.replays
    close(noise(flow.zeros(2), jax.random.key(3)), jax.random.uniform(jax.random.key(3), (2,)))


def test_a_compiled_step_replays_it(device):
    def losses(wrap):
        flow.manual_seed(0)
        model, x = nn.Linear(3, 2).to(device), flow.randn(4, 3, device=device)
        optimizer, op = flow.optim.SGD(model.parameters(), lr=0.1), flow.custom_op(doubling_kernel)
        op.gradient(lambda grad: grad * 2)

        @wrap
        def step(x):
            loss = scaled_sine(op(model(x)), 2.0).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss

        return [step(x).item() for _ in range(6)], step

    found, step = losses(flow.oneflow_compile)
    close(found, losses(lambda step: step)[0])
    assert step.replayer.replays >= 2


def test_it_works_under_transforms_and_in_plain_jax():
    x = flow.randn(3, 2)
    close(flow.func.vmap(flow.func.grad(lambda x: scaled_sine(x, 2.0).sum()))(x), 2 * x.cos())
    close(flow.func.jvp(scaled_sine, (x,), (x,))[1], x.cos() * x)

    class Sine(nn.Module):
        def forward(self, x):
            return scaled_sine(x, 2.0)

    apply, state = flow.functional(Sine())
    close(jax.jit(jax.grad(lambda x: apply(state, x)[0].sum()))(x.jax()), 2 * x.cos())


def test_it_is_pickled_and_copied_like_a_function():
    assert pickle.loads(pickle.dumps(scaled_sine)) is copy.deepcopy(scaled_sine) is scaled_sine


def test_an_array_that_it_no_longer_closes_over_is_freed():
    weights = jnp.ones(2**15)
    op, old = flow.custom_op(lambda x: x * weights), weakref.ref(weights)
    assert op(flow.ones(1))[0].item() == 1
    weights = weights + 1
    assert op(flow.ones(1))[0].item() == 2
    gc.collect()
    assert old() is None


def test_nothing_outlives_the_op():
    class Config:
        scale = 2

    def use():
        config, x = Config(), flow.ones(3, requires_grad=True)
        op = flow.custom_op(lambda x: x * config.scale)
        op(x).sum().backward()
        assert x.grad.tolist() == [2] * 3
        return [weakref.ref(each) for each in (config, x, op)]

    references = use()
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_what_the_methods_of_a_rule_read_is_never_stale():
    class Clipper:
        def clip(self, grad):
            return jnp.minimum(grad, self.limit)

    clipper, op, x = Clipper(), flow.custom_op(lambda x: x), flow.ones(1, requires_grad=True)
    op.gradient(lambda grad: clipper.clip(grad))
    for clipper.limit in (0.5, 0.25):
        assert gradient(op(x), x).item() == clipper.limit


def test_a_compiled_function_sees_what_the_methods_of_an_op_read():
    class Scaler:
        def __init__(self):
            self.scale = 1

        def helper(self, x):
            return x * self.scale

    scaler = Scaler()
    op = flow.custom_op(lambda x: scaler.helper(x))
    compiled = flow.oneflow_compile(lambda x: op(x))
    for scaler.scale in (1, 2, 3):
        assert {compiled(flow.ones(1)).item() for _ in range(4)} == {scaler.scale}


def _matching(x, n):
    match n:
        case float():
            return x * n
    return x


def _indexing(x, n):
    try:
        return x * operator.index(n)
    except TypeError:
        return x


@functools.singledispatch
def _factor(n):
    return 1


_factor.register(float, lambda n: n)
_SCALARS = int | float


@pytest.mark.parametrize(
    ("function", "number"),
    [
        (lambda x, n: x * n if isinstance(n, int) else x, 2),
        (lambda x, n: x * n if isinstance(n, _SCALARS) else x, 2.0),
        (lambda x, n: x * n if isinstance(n, numbers.Real) else x, 2.0),
        (lambda x, n: x if isinstance(n, jax.Array) else x * n, 2.0),
        (lambda x, n: x * n if type(n) is float else x, 2.0),
        (lambda x, n: x * n if np.isscalar(n) else x, 2.0),
        (lambda x, n: x if hasattr(n, "shape") else x * n, 2.0),
        (lambda x, n: x * _factor(n), 2.0),
        (_matching, 2.0),
        (_indexing, 2),
    ],
)
def test_a_number_has_its_own_type_where_the_function_asks(function, number):
    op = flow.custom_op(function)
    assert [op(flow.ones(1), number * times).item() for times in (1, 2)] == [2, 4]


def test_asking_for_an_int_leaves_floats_as_inputs(activity):
    op = flow.custom_op(lambda x, axis, scale: x.sum(axis if isinstance(axis, int) else None) * scale)
    x = flow.ones(2, 1)
    assert op(x, 1, 1.0).tolist() == [1, 1]
    activity.restart()
    assert op(x, 1, 3.0).tolist() == [3, 3] and activity.built == 0


def test_what_only_a_library_reads_of_a_pytree_is_never_stale():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Weights:
        bias: object

    weights = Weights(jnp.ones(1))
    op = flow.custom_op(lambda x: x + sum(jax.tree.leaves(weights)))
    for total in (2, 3):
        assert op(flow.ones(1)).item() == total
        weights.bias += 1


def test_a_rule_may_return_a_list():
    product, a = flow.custom_op(lambda a, b: a * b), flow.ones(2, requires_grad=True)
    product.gradient(lambda grad, a, b: [grad * b, grad * a])
    assert gradient(product(a, a * 3), a).tolist() == [6, 6]
    joined = flow.custom_op(lambda parts: parts[0] + parts[1])
    joined.gradient(lambda grad: [grad, grad * 2])
    assert gradient(joined([a, a]), a).tolist() == [3, 3]


@pytest.mark.parametrize("wrap", [lambda op: op, flow.func.vmap])
def test_a_rule_need_give_only_the_gradients_that_jax_asks_for(wrap):
    rounded = flow.custom_op(lambda x, step: jnp.round(x / step) * step)
    rounded.gradient(lambda grad: grad)
    model = nn.Linear(2, 1, bias=False)
    model.forward = lambda x: (wrap(rounded)(model.weight[0], x.abs()) * x).sum()
    apply, state = flow.functional(model)
    close(jax.grad(lambda state: apply(state, jnp.array([2.0, 3.0]))[0])(state).params["weight"], [[2, 3]])
    with pytest.raises(RuntimeError, match="no gradient for `step`"):
        jax.grad(lambda x: apply(state, x)[0])(jnp.ones(2))


def test_a_key_is_drawn_only_if_the_function_or_its_rule_reads_it():
    ignoring, noisy = flow.custom_op(lambda x, key: x), flow.custom_op(lambda x, key: x)
    noisy.gradient(lambda grad, key: jax.random.uniform(key, grad.shape))
    x, state = flow.ones((), requires_grad=True), flow.get_rng_state().tolist()
    ignoring(x, flow.default_generator)
    assert flow.get_rng_state().tolist() == state
    assert len({gradient(noisy(x, flow.default_generator), x).item() for _ in range(2)}) == 2
