"""Initialisers. Each fills a tensor in place, outside autograd, and returns it."""

from __future__ import annotations

import math

import numpy as np

from jflow.autograd import no_grad
from jflow.core import factories
from jflow.core.dtypes import float64
from jflow.core.random import Generator
from jflow.core.tensor import Tensor

_LINEAR = ["linear", "sigmoid", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3))]
_GAINS = dict.fromkeys(_LINEAR, 1.0) | {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that makes up for the variance that an activation loses. `param` is a leaky ReLU's slope."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ValueError(f"no gain is known for {nonlinearity!r}; choose from {[*_GAINS, 'leaky_relu']}")
    return _GAINS[nonlinearity]


def _require_dims(tensor: Tensor, least: int, most: float = math.inf) -> None:
    if not least <= tensor.ndim <= most:
        wanted = least if least == most else f"at least {least}" if most == math.inf else f"{least} to {most}"
        raise ValueError(f"this initialiser needs {wanted} dimensions, but got shape {tuple(tensor.shape)}")


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    _require_dims(tensor, 2)
    outputs, inputs, *window = tensor.shape
    return inputs * math.prod(window), outputs * math.prod(window)


def _xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / max(sum(_calculate_fan_in_and_fan_out(tensor)), 1))


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    fans = dict(zip(("fan_in", "fan_out"), _calculate_fan_in_and_fan_out(tensor)))
    if mode not in fans:
        raise ValueError(f"mode must be 'fan_in' or 'fan_out', not {mode!r}")
    return calculate_gain(nonlinearity, a) / math.sqrt(max(fans[mode], 1))


def _host_draws(*shape: int) -> Tensor:
    """A blank to draw into, for initialisers that finish in NumPy and so compile nothing."""
    return factories.empty(shape, dtype=float64, device="cpu")


@no_grad()
def _fill(tensor: Tensor, values: np.ndarray) -> Tensor:
    values = values.reshape(tensor.shape)
    if tensor.device.spans_processes:  # each rank has drawn its own, and the first rank's count
        own, where = factories.tensor(values, tensor.dtype), tensor.placement
        return tensor.copy_(own.to_global(where, where.everywhere, copy=True))
    return tensor.copy_(values)


@no_grad()
def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Draw uniformly from [a, b)."""
    return tensor.uniform_(a, b, generator=generator)


@no_grad()
def normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Draw from a normal distribution."""
    return tensor.normal_(mean, std, generator=generator)


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Draw from the part of a normal distribution that lies in [a, b]."""
    from scipy.special import ndtr, ndtri  # slow to import, and seldom needed

    if not (a < b and std > 0):
        raise ValueError(f"trunc_normal_ needs a < b and std > 0, but got a={a}, b={b}, std={std}")
    scale = -std if a > mean else std  # the distribution function is precise only in the lower tail
    low, high = ndtr((a - mean) / scale), ndtr((b - mean) / scale)
    draws = uniform_(_host_draws(tensor.numel()), generator=generator).numpy()
    return _fill(tensor, np.clip(mean + scale * ndtri(low + draws * (high - low)), a, b))


@no_grad()
def constant_(tensor: Tensor, val: float) -> Tensor:
    """Set every element to `val`."""
    return tensor.fill_(val)


def ones_(tensor: Tensor) -> Tensor:
    """Set every element to 1."""
    return constant_(tensor, 1)


def zeros_(tensor: Tensor) -> Tensor:
    """Set every element to 0."""
    return constant_(tensor, 0)


def eye_(tensor: Tensor) -> Tensor:
    """Make a matrix the identity."""
    _require_dims(tensor, 2, 2)
    return _fill(tensor, np.eye(tensor.shape[0], tensor.shape[1], dtype="float32"))


def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """Make a convolution's weight pass as many channels through unchanged as it can."""
    _require_dims(tensor, 3, 5)
    outputs, inputs, *window = tensor.shape
    if outputs % groups:
        raise ValueError(f"{outputs} output channels do not divide into {groups} groups")
    values = np.zeros(tensor.shape, "float32")
    centres = values.T[tuple(size // 2 for size in reversed(window))].T
    centres[:] = np.tile(np.eye(outputs // groups, inputs), (groups, 1))
    return _fill(tensor, values)


def xavier_uniform_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Draw uniformly, with variance `gain ** 2` over the mean of the two fans."""
    bound = math.sqrt(3) * _xavier_std(tensor, gain)
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Draw normally, with variance `gain ** 2` over the mean of the two fans."""
    return normal_(tensor, 0.0, _xavier_std(tensor, gain), generator)


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Draw uniformly, with variance the squared gain over one fan."""
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Draw normally, with variance the squared gain over one fan."""
    return normal_(tensor, 0.0, _kaiming_std(tensor, a, mode, nonlinearity), generator)


def orthogonal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Draw a matrix with orthonormal rows or columns, times `gain`. Trailing dimensions count as one."""
    _require_dims(tensor, 2)
    rows, columns = tensor.shape[0], math.prod(tensor.shape[1:])
    draws = normal_(_host_draws(max(rows, columns), min(rows, columns)), generator=generator).numpy()
    q, r = np.linalg.qr(draws)
    q *= gain * np.sign(np.diagonal(r))  # without these signs, not every such matrix is equally likely
    return _fill(tensor, q.T if rows < columns else q)


def sparse_(tensor: Tensor, sparsity: float, std: float = 0.01, generator: Generator | None = None) -> Tensor:
    """Draw a matrix normally, and zero a fraction `sparsity` of each column."""
    _require_dims(tensor, 2, 2)
    values = normal_(_host_draws(*tensor.shape), 0.0, std, generator).numpy()
    ranks = uniform_(_host_draws(*tensor.shape), generator=generator).numpy().argsort(0)
    return _fill(tensor, np.where(ranks < math.ceil(sparsity * len(values)), 0, values))
