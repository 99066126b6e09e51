"""Seeded random tensors. A draw depends on its generator's seed and count alone, and not on the device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from jflow.core import dtypes, factories
from jflow.core.derive import deliver, method
from jflow.core.dispatch import apply
from jflow.core.factories import Device, create, like, number_of, shape_of, shaped_like
from jflow.core.mutation import assign
from jflow.core.tensor import Tensor
from jflow.core.views import broadcast_shapes
from jflow.engine import devices
from jflow.engine.levels import stack
from jflow.engine.random import RandomState
from jflow.ops import random as kernels
from jflow.ops.arrays import is_inexact, kind

__all__ = [
    "Generator", "bernoulli", "default_generator", "get_rng_state", "initial_seed", "manual_seed",
    "multinomial", "normal", "rand", "rand_like", "randint", "randint_like", "randn", "randn_like",
    "randperm", "seed", "set_rng_state",
]  # fmt: skip


class Generator:
    """A stream of random draws. It serves every device."""

    def __init__(self, device: Device = "cpu") -> None:
        self.device = devices.device("cpu" if device is None else device)
        self._state = RandomState()

    def manual_seed(self, seed: int) -> Generator:
        """Start again from `seed`."""
        self._state.reset(int(seed))
        return self

    def seed(self) -> int:
        """Start again from an unpredictable seed, and return it."""
        self._state.reset(RandomState().seed)
        return self._state.seed

    def initial_seed(self) -> int:
        """The seed that the stream started from."""
        return self._state.seed

    def get_state(self) -> Tensor:
        """The position in the stream, as bytes."""
        return factories.tensor(np.frombuffer(self._state.to_bytes(), np.uint8))

    def set_state(self, new_state: Tensor) -> Generator:
        """Go back to a position that `get_state` gave."""
        expected = self.get_state()
        if (new_state.dtype, new_state.shape) != (expected.dtype, expected.shape):
            raise RuntimeError(
                f"a random state is {expected._spec}, as get_state gives, not {new_state._spec}"
            )
        self._state.load_bytes(new_state._fetch().tobytes())
        return self


default_generator = Generator()
manual_seed, seed = default_generator.manual_seed, default_generator.seed
initial_seed = default_generator.initial_seed
get_rng_state, set_rng_state = default_generator.get_state, default_generator.set_state


def next_key(generator: Generator | None = None) -> tuple[Any, Any]:
    """Two words: integers or, inside a transform, maybe 0-d tensors."""
    state = (generator or default_generator)._state
    for level in stack.levels:
        state = level.random or state
    key = state.next_key()
    for level in stack.levels:
        key = level.key(key)
    return key


def _draw(
    op: Any, shape: Sequence[int], *parameters: Any, generator: Generator | None = None, **options: Any
) -> Tensor:
    def arguments(dtype: np.dtype) -> Sequence[Any]:
        if op is not kernels.draw_bernoulli and not is_inexact(dtype):
            raise RuntimeError(f"these random numbers need a floating-point dtype, not {dtype}; use randint")
        return next_key(generator), tuple(shape), dtype, *parameters

    return create(op, arguments, **options)


def _refill(tensor: Tensor, op: Any, generator: Generator | None, *parameters: Any) -> Tensor:
    drawn = _draw(op, tensor.shape, *parameters, generator=generator, **like(tensor, {}))
    return assign(tensor, drawn, overwrites=True)


def _require(holds: Any, message: str) -> None:
    if not holds:
        raise RuntimeError(message)


def rand(*sizes: int | Sequence[int], size: Sequence[int] | None = None, **options: Any) -> Tensor:
    """Uniform numbers in [0, 1)."""
    return _draw(kernels.draw_uniform, shape_of(sizes, size), **options)


def randn(*sizes: int | Sequence[int], size: Sequence[int] | None = None, **options: Any) -> Tensor:
    """Standard normal numbers."""
    return _draw(kernels.draw_normal, shape_of(sizes, size), **options)


def rand_like(input: Tensor, **options: Any) -> Tensor:
    """`rand` with the shape, dtype and device of `input`."""
    return rand(input.shape, **shaped_like(input, options))


def randn_like(input: Tensor, **options: Any) -> Tensor:
    """`randn` with the shape, dtype and device of `input`."""
    return randn(input.shape, **shaped_like(input, options))


def _largest_integer(dtype: np.dtype) -> int:
    """The end of the range of integers that `dtype` holds without gaps."""
    if is_inexact(dtype):
        return 2 ** (ml_dtypes.finfo(dtype).nmant + 1)
    return 1 if kind(dtype) == "b" else int(np.iinfo(dtype).max)


def randint(*args: Any, generator: Generator | None = None, **options: Any) -> Tensor:
    """`randint(low=0, high, size)`: integers from `low` up to `high`."""
    named: dict[str, Any] = {name: options.pop(name) for name in ("low", "high", "size") if name in options}
    unnamed = [name for name in ("low", "high", "size") if name not in named]
    named = {"low": 0} | dict(zip(unnamed[::-1], args[::-1])) | named
    if len(named) < 3 or len(args) > len(unnamed):
        raise TypeError("randint takes (high, size) or (low, high, size)")
    low, high = int(named["low"]), int(named["high"])

    def arguments(dtype: np.dtype) -> Sequence[Any]:
        _require(low < high, f"randint: low must be below high, but they are {low} and {high}")
        largest = _largest_integer(dtype)
        smallest = 0 if dtype.kind in "bu" else -largest - 1
        _require(smallest <= low and high - 1 <= largest, f"randint: {dtype} cannot hold {low} to {high - 1}")
        return next_key(generator), shape_of([named["size"]]), dtype, low, high - 1

    return create(kernels.draw_integers, arguments, dtypes.int64.numpy, **options)


def randint_like(input: Tensor, *bounds: int, **options: Any) -> Tensor:
    """`randint` with the shape, dtype and device of `input`."""
    return randint(*bounds, size=input.shape, **shaped_like(input, options))


def randperm(n: int, *, generator: Generator | None = None, **options: Any) -> Tensor:
    """The integers below `n`, shuffled."""
    (count,) = shape_of([n])

    def arguments(dtype: np.dtype) -> Sequence[Any]:
        _require(count - 1 <= _largest_integer(dtype), f"randperm: {dtype} cannot hold 0 to {count - 1}")
        return next_key(generator), count, dtype

    return create(kernels.draw_permutation, arguments, dtypes.int64.numpy, **options)


def normal(mean: Any = 0.0, std: Any = 1.0, size: Sequence[int] | None = None, **options: Any) -> Tensor:
    """Normal numbers. `mean` and `std` may be tensors, which then give the shape."""
    if not isinstance(std, Tensor):
        _require(std >= 0, f"normal: std must not be negative, but it is {std}")
    tensors = [each for each in (mean, std) if isinstance(each, Tensor)]
    if not tensors:
        return _draw(kernels.draw_normal, shape_of([() if size is None else size]), mean, std, **options)
    out = options.pop("out", None)
    noise = randn(broadcast_shapes(*(t.shape for t in tensors), size or ()), **like(tensors[0], options))
    mean, std = (each.detach() if isinstance(each, Tensor) else each for each in (mean, std))
    return deliver(noise * std + mean, out, "normal")


@method
def bernoulli(
    input: Tensor, p: float | None = None, *, generator: Generator | None = None, out: Tensor | None = None
) -> Tensor:
    """1 with the probability in `input`, or with probability `p`, and otherwise 0."""
    return deliver(_coins(input, input if p is None else p, generator), out, "bernoulli")


def _coins(tensor: Tensor, p: float | Tensor, generator: Generator | None) -> Tensor:
    if isinstance(p, Tensor):
        p = p.to(tensor.device).expand_as(tensor)
    else:
        _require(0 <= p <= 1, f"bernoulli: p must be in [0, 1], but it is {p}")
    return _draw(kernels.draw_bernoulli, tensor.shape, p, generator=generator, **like(tensor, {}))


@method
def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Positions drawn from each row of `input`, in proportion to its weights."""
    _require(
        input.ndim in (1, 2) and input.is_floating_point(),
        f"multinomial takes a float vector or matrix, not {input._spec}",
    )
    _require(
        num_samples > 0 and (replacement or num_samples <= input.shape[-1]),
        f"multinomial cannot draw {num_samples} samples of {input.shape[-1]} categories with {replacement=}",
    )
    return apply(kernels.draw_categories, (next_key(generator), input, num_samples, replacement))


@method
def uniform_(self: Tensor, a: float = 0.0, b: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with uniform numbers in [a, b)."""
    _require(a <= b, f"uniform_: the lower bound {a} is above the upper bound {b}")
    return _refill(self, kernels.draw_uniform, generator, number_of(a), number_of(b))


@method
def normal_(
    self: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    """Fill with normal numbers."""
    _require(std >= 0, f"normal_: std must not be negative, but it is {std}")
    return _refill(self, kernels.draw_normal, generator, number_of(mean), number_of(std))


@method
def exponential_(self: Tensor, lambd: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with exponential numbers of rate `lambd`."""
    _require(lambd > 0, f"exponential_: the rate must be above 0, but it is {lambd}")
    return _refill(self, kernels.draw_exponential, generator, number_of(lambd))


@method
def bernoulli_(self: Tensor, p: float | Tensor = 0.5, *, generator: Generator | None = None) -> Tensor:
    """Fill with 1 with probability `p`, and otherwise 0."""
    return assign(self, _coins(self, p, generator), overwrites=True)


@method
def random_(self: Tensor, *bounds: int, generator: Generator | None = None) -> Tensor:
    """Fill with integers: below one bound, between two, or from 0 as far as the dtype goes."""
    bounds = bounds or (_largest_integer(self._spec.dtype) + 1,)
    return assign(self, randint_like(self, *bounds, generator=generator), overwrites=True)
