"""Which dtype each op's float tensors are cast to under `autocast`. The lists are PyTorch's."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jflow.ops.arrays import kind
from jflow.ops.declare import OPS, Op

_FLOAT32 = np.dtype("float32")


class Mode(NamedTuple):
    enabled: bool
    dtype: str  # a name, whose hash is cached: every op looks up its call by it


class Autocast(NamedTuple):
    """A thread's mode for each type of device."""

    cpu: Mode
    cuda: Mode


class Situation(NamedTuple):
    low: np.dtype  # the mode's dtype
    dtypes: Sequence[np.dtype]  # those of the tensors that may be cast
    arguments: Mapping[str, Any]  # a static one's value, a number's type, or a tensor's signature


Policy = Callable[[Situation], np.dtype | None]


def is_eligible(dtype: np.dtype) -> bool:
    return kind(dtype) == "f" and dtype.itemsize <= 4


def _lower(situation: Situation) -> np.dtype:
    return situation.low


def _full(situation: Situation) -> np.dtype:
    return _FLOAT32


def _widest(situation: Situation) -> np.dtype | None:
    return _FLOAT32 if len(set(situation.dtypes)) > 1 else None


def _refused(situation: Situation) -> None:
    raise RuntimeError(
        "binary_cross_entropy and BCELoss are unsafe to autocast, as their gradient can overflow 16 bits; "
        "give the logits to binary_cross_entropy_with_logits or BCEWithLogitsLoss"
    )


# PyTorch builds the next four ops from others, whose policy they have for some arguments only.


def _lower_if_contracting(situation: Situation) -> np.dtype | None:
    inputs, arrow, output = situation.arguments["equation"].partition("->")
    terms = inputs.split(",")
    summed = {name for name in inputs if (name.isalpha() or (arrow and name == ".")) and name not in output}
    return situation.low if any(sum(name in term for term in terms) > 1 for name in summed) else None


def _full_if_copying_edges(situation: Situation) -> np.dtype | None:
    mode, widths = situation.arguments["mode"], situation.arguments["pad"]
    return _FLOAT32 if mode == "replicate" or (mode == "reflect" and len(widths) < 6) else None


def _full_if_no_indices(situation: Situation) -> np.dtype | None:
    return None if situation.arguments["return_indices"] else _FLOAT32


def _full_if_reciprocal(situation: Situation) -> np.dtype | None:
    return _FLOAT32 if isinstance(situation.arguments["input"], type) else None


def _table(names: Mapping[Policy, str]) -> dict[str, Policy]:
    return {name: policy for policy, listed in names.items() for name in listed.split()}


_PRODUCTS = "addmm baddbmm bmm conv1d conv2d conv3d linear matmul mm prelu scaled_dot_product_attention"
_LOSSES = """binary_cross_entropy_with_logits cross_entropy huber_loss kl_div l1_loss mse_loss nll_loss
    smooth_l1_loss"""

POLICIES = {
    "cpu": _table(
        {
            _lower: _PRODUCTS,
            _full: f"""{_LOSSES} adaptive_avg_pool3d adaptive_max_pool3d avg_pool3d binary_cross_entropy
                prod trace""",
            _lower_if_contracting: "einsum",
            _full_if_copying_edges: "pad",
            _full_if_no_indices: "max_pool3d",
        }
    ),
    "cuda": _table(
        {
            _lower: f"{_PRODUCTS} einsum mv",
            _full: f"""{_LOSSES} acos asin cosh cumprod cumsum erfinv exp expm1 group_norm layer_norm log
                log10 log1p log2 log_softmax logsumexp norm normalize pow prod reciprocal rms_norm rsqrt sinh
                softmax softplus square sum tan vector_norm""",
            _widest: "addcdiv addcmul atan2 dot scatter_add",
            _full_if_reciprocal: "div",
            _refused: "binary_cross_entropy",
        }
    ),
}


def policy_of(op: Op, device_type: str) -> Policy | None:
    """A user's op has none, whatever its name."""
    return POLICIES[device_type].get(op.name) if OPS.get(op.name) is op else None
