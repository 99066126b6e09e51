"""The op table: a row for each op."""

import operator

import torch

from jflow.core import functions
from tests.op_table.checks import is_inexact
from tests.op_table.row import Elsewhere, Row, sample

F = "nn.functional."


def plain(names, prefix="", **options):
    return [Row(prefix + name, **options) for name in names.split()]


def method(name):
    return lambda library, self, *args, **kwargs: getattr(self, name)(*args, **kwargs)


def attribute(name):
    return lambda library, self: getattr(self, name)


def binary_operator(name, ops, function):
    def call(library, first, second, **keywords):  # an operator has no way to take them
        return function(first, second)

    return Row(name, ops, call, with_numbers, label=f"operator.{function.__name__}")


def with_numbers(make):
    return [sample(make(7), 3), sample(2, make(7)), sample(make(7), make(7))]


def with_number(make):
    return [sample(make(7), 3)]


def exponents(make):
    return [sample(make(9), exponent) for exponent in (2, 3, 0.5, -0.5, -1.0, -2.0, 0, 1.7)] + [
        sample(2, make(9))
    ]


def bounds(make):
    return [
        sample(make(30), -1, 1),
        sample(make(30), min=0),
        sample(make(30), max=1.5),
        sample(make(30), 1, -1),
    ]


def set_item(library, self, index):
    result = self.clone()
    result[index] = self[index] * self[index]
    return result


def batch_norm(library, input, mean, variance, *args, **kwargs):
    running = [each if each is None else each.detach().clone() for each in (mean, variance)]
    result = library.nn.functional.batch_norm(input, *running, *args, **kwargs)
    return result, [each for each in running if each is not None]


def topk(library, input, *args):
    """PyTorch leaves open which of equal elements it takes, and their order with sorted=False."""
    dim = args[1] if len(args) > 1 else -1
    values, indices = library.topk(input, *args[:3])
    return values.detach(), input.detach().gather(dim, indices), indices.dtype == library.int64


def stably(name):
    def call(library, input, dim=-1, descending=False, stable=None):
        return getattr(library, name)(input, dim=dim, descending=descending, stable=True)

    return call


def vector_norm(library, *args, **kwargs):
    return (torch.linalg if library is torch else functions).vector_norm(*args, **kwargs)


def embedding(library, weight, indices, **kwargs):
    weight = weight.clone()  # max_norm shrinks it in place
    return library.nn.functional.embedding(indices, weight, **kwargs), weight.detach()


def has_tensor(position, name):
    return lambda sample: isinstance(sample.get(position, name), torch.Tensor)


def truncates_factor(sample):
    return isinstance(sample.kwargs.get("alpha"), float) and not is_inexact(sample.args[0])


def truncates_bounds(sample):
    dtype = sample.kwargs.get("dtype", torch.float32)
    return not dtype.is_floating_point and any(bound % 1 for bound in sample.args[:3])


def has(name):
    return lambda sample: bool(sample.kwargs.get(name))


VIEW = {"ops": "view", "host": True}
NO_LAYOUTS = {"there are no memory formats": lambda sample: "memory_format" in sample.kwargs}
TRUNCATED = {"for integers, PyTorch truncates the bounds before it spaces the steps": truncates_bounds}

ARITHMETIC = [
    Row("add", extra=with_number),
    Row("sub", extra=with_number),
    Row("mul", extra=with_number),
    Row("div.no_rounding_mode", extra=with_number),
    Row("div.trunc_rounding", "trunc_divide"),
    Row("div.floor_rounding", "floor_divide"),
    *plain("floor_divide remainder fmod"),
    Row(
        "pow",
        extra=exponents,
        skip={
            "PyTorch's float16 alone drops the sign of 0 ** -0.5": lambda s: (
                isinstance(s.args[1], float) and (s.args[0].dtype, s.args[1]) == (torch.float16, -0.5)
            )
        },
    ),
    *plain("neg abs square reciprocal addcmul addcdiv lerp"),
    binary_operator("add", "add", operator.add),
    binary_operator("sub", "sub", operator.sub),
    binary_operator("div.no_rounding_mode", "div", operator.truediv),
    binary_operator("floor_divide", "floor_divide", operator.floordiv),
    binary_operator("remainder", "remainder", operator.mod),
    binary_operator("pow", "pow", operator.pow),
    binary_operator("le", "le", operator.le),
]

POINTWISE = [
    *plain("exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sigmoid erf erfc erfinv"),
    *plain("sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh"),
    *plain("floor ceil trunc frac sign round round.decimals_3 round.decimals_neg_3"),
    *plain("real imag conj angle complex"),
    *plain("eq ne lt le gt ge isnan isinf isfinite isclose"),
    *plain("equal allclose", ops=""),
    *plain("and or xor not", "logical_"),
    *plain("and or xor not left_shift right_shift", "bitwise_"),
    Row("where", call=lambda library, x, condition, y: library.where(condition, x, y)),
    Row("where", call=method("where"), label="Tensor.where"),
    *plain("masked_fill maximum minimum clamp_min clamp_max"),
    Row("max.binary", "maximum"),
    Row("min.binary", "minimum"),
    Row("clamp", extra=bounds),
    Row("nan_to_num", extra=lambda make: [sample(make(40), 1.0, 2.0, -3.0)]),
]

REDUCTIONS = [
    *plain("sum nansum mean prod logsumexp any all count_nonzero cumsum cumprod"),
    *plain("amax amin argmax argmin"),
    Row("max.reduction_no_dim", "amax"),
    Row("min.reduction_no_dim", "amin"),
    Row("max.reduction_with_dim", "max_along"),
    Row("min.reduction_with_dim", "min_along"),
    *plain("var var.unbiased std std.unbiased norm norm.fro norm.inf"),
    Row("var_mean", special=False),  # PyTorch's running mean turns an infinity into NaN
    Row("linalg.vector_norm", call=vector_norm),
    Row("sort", call=stably("sort")),
    Row("argsort", call=stably("argsort")),
    Row("topk", call=topk, label="topk.values"),
]

PRODUCTS = [
    *plain("matmul mm bmm mv dot outer addmm"),
    Row("baddbmm", skip={"PyTorch truncates a float factor on integers, which is refused": truncates_factor}),
    Row("einsum", call=lambda library, operands, equation: library.einsum(equation, *operands)),
]

REARRANGING = [
    *plain("cat stack flip roll tile tril triu diag trace gather scatter scatter_add index_select index_add"),
    Row("repeat", call=method("repeat")),
    Row(
        "repeat_interleave",
        skip={"tensor counts would make the shape depend on data": has_tensor(1, "repeats")},
    ),
]

NETWORKS = [
    *plain("relu relu6 hardtanh leaky_relu elu celu selu silu softplus mish softsign", F),
    *plain("hardsigmoid hardswish logsigmoid glu", F),
    *plain("softmax softmax.with_dtype log_softmax log_softmax.with_dtype"),
    *plain("linear one_hot", F),
    # Whether an infinity meets a zero, and becomes NaN, depends on the algorithm.
    *plain("conv1d conv2d conv3d gelu binary_cross_entropy_with_logits", F, special=False),
    Row(F + "scaled_dot_product_attention", skip={"the draws differ": has("dropout_p")}, special=False),
    *plain("max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d", F),
    *plain("avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d", F + "adaptive_"),
    *plain("pad.constant pad.reflect pad.replicate pad.circular", F),
    Row(
        F + "batch_norm",
        "batch_norm batch_norm_eval",
        batch_norm,
        skip={"no channels": lambda s: s.args[0].ndim < 2},
        special=False,
    ),
    Row(F + "layer_norm", slack=4),  # for a row of one element, PyTorch's gradient is magnified rounding
    Row(F + "group_norm", special=False),
    Row(F + "prelu", order=1),  # at 0, PyTorch's second derivative takes the other side than its first
    *plain("rms_norm normalize", F),
    Row(
        F + "embedding", "embedding embedding_renorm", embedding, skip={"no sparse gradients": has("sparse")}
    ),
    *plain(
        "nll_loss cross_entropy mse_loss l1_loss smooth_l1_loss huber_loss kl_div binary_cross_entropy", F
    ),
]

VIEWS = [
    *plain(
        "reshape flatten unflatten squeeze squeeze.multiple unsqueeze transpose t permute movedim", **VIEW
    ),
    *plain("broadcast_to broadcast_tensors narrow select split split.list_args chunk tensor_split", **VIEW),
    *plain("unbind diagonal", **VIEW),
    *[
        Row(name, call=method(name), **VIEW)
        for name in ("view", "expand", "unfold", "as_strided", "contiguous")
    ],
    *[Row(name, call=attribute(name), **VIEW) for name in ("T", "mT")],
    Row("clone", "copy"),
    *[Row(name, "convert", method(name), skip=NO_LAYOUTS) for name in ("bool", "half", "double", "cfloat")],
    # C leaves open which integer an infinity becomes.
    *[Row(name, "convert", method(name), skip=NO_LAYOUTS, special=False) for name in ("byte", "long")],
]

INDEXING = [
    Row("__getitem__", "index view", method("__getitem__"), host=True),
    Row("__getitem__", "write_view put_indexed put_masked", set_item, label="__setitem__"),
    Row("index_put", "put_indexed"),
    Row("masked_select", "index"),
    Row("nonzero", ""),
]

FACTORIES = [
    *plain("zeros ones zeros_like ones_like", ops="constant", order=0),
    *plain("full full_like", ops="filled", order=0),
    Row("new_full", "filled", method("new_full"), order=0),
    Row(
        "arange",
        "progression",
        skip=TRUNCATED,
    ),
    *plain("linspace logspace", ops="spaced", skip=TRUNCATED),
    Row("eye", "identity_matrix"),
]

ROWS = [
    *ARITHMETIC,
    *POINTWISE,
    *REDUCTIONS,
    *PRODUCTS,
    *REARRANGING,
    *NETWORKS,
    *VIEWS,
    *INDEXING,
    *FACTORIES,
]

ELSEWHERE = [
    Elsewhere("sgd_step adam_step", "optim/test_optimizers.py"),
    Elsewhere("total_norm clip_total_norm clip_values", "nn/test_clipping.py"),
    Elsewhere("unscale_gradients update_scale", "amp/test_scaler.py"),
    Elsewhere("batch_part_moments batch_norm_by_parts", "parallel/ddp_job.py"),
    Elsewhere("derive_key", "func/test_vmap.py"),
    Elsewhere("dropout", "nn/test_functional.py"),
    Elsewhere("draw_uniform draw_normal draw_exponential draw_integers", "core/test_random.py"),
    Elsewhere("draw_permutation draw_bernoulli draw_categories", "core/test_random.py"),
]
