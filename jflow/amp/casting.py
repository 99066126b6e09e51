"""Turning autocast on and off. `ops/autocast.py` says what it does to each op."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from jflow.core import dtypes
from jflow.core.tensor import Tensor
from jflow.core.trees import map_leaves
from jflow.engine.scope import threads
from jflow.ops.autocast import Autocast, Mode, is_eligible

_OFF = Autocast(cpu=Mode(False, "bfloat16"), cuda=Mode(False, "float16"))


def is_autocast_available(device_type: str) -> bool:
    """Whether `autocast` knows this type of device."""
    return device_type in Autocast._fields


def _checked(device_type: str) -> str:
    if not isinstance(device_type, str):
        raise ValueError(f"device_type must be a str such as device.type, not {type(device_type).__name__}")
    name = device_type.partition(":")[0]
    if not is_autocast_available(name):
        raise RuntimeError(f'autocast needs the device type "cpu" or "cuda", but got {device_type!r}')
    return name


def _mode(device_type: str) -> Mode:
    return getattr(threads.autocast or _OFF, _checked(device_type))


def _switch(device_type: str, mode: Mode) -> None:
    modes = (threads.autocast or _OFF)._replace(**{device_type: mode})
    threads.autocast = None if modes == _OFF else modes


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    """Whether this thread autocasts the ops on that type of device."""
    return _mode(device_type).enabled


def get_autocast_dtype(device_type: str) -> dtypes.dtype:
    """The 16-bit dtype that autocast uses, or would use, on that type of device."""
    return getattr(dtypes, _mode(device_type).dtype)


class autocast:
    """In this block or function, matrix products run in 16 bits, and ops that need the range in float32.

    `dtype` defaults to that of an enclosing block, or else to bfloat16 on "cpu" and float16 on "cuda".
    `cache_enabled` has no effect, since XLA merges repeated casts.
    """

    def __init__(
        self,
        device_type: str,
        dtype: dtypes.dtype | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        self.device_type = _checked(device_type)
        self.dtype = get_autocast_dtype(device_type) if dtype is None else dtypes.of(dtype)
        # As in PyTorch, float32 serves to turn it off from a script's one dtype setting.
        self.enabled = bool(enabled) and self.dtype is not dtypes.float32
        if self.enabled and self.dtype not in (dtypes.float16, dtypes.bfloat16):
            raise ValueError(f"autocast casts to float16 or bfloat16, not to {self.dtype}")
        self._outer: list[Mode] = []

    def __enter__(self) -> autocast:
        outer = _mode(self.device_type)
        self._outer.append(outer)
        is_low = self.dtype in (dtypes.float16, dtypes.bfloat16)
        _switch(self.device_type, Mode(self.enabled, self.dtype.numpy.name if is_low else outer.dtype))
        return self

    def __exit__(self, *_: object) -> None:
        _switch(self.device_type, self._outer.pop())

    def __call__(self, function: Callable[..., Any]) -> Any:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with autocast(self.device_type, self.dtype, self.enabled):  # each thread needs its own
                return function(*args, **kwargs)

        return call


def custom_fwd(
    fwd: Callable[..., Any] | None = None, *, device_type: str, cast_inputs: dtypes.dtype | None = None
) -> Any:
    """Decorate a `Function`'s forward, so that `custom_bwd` can give its backward the same autocast.

    With `cast_inputs`, a call under autocast gets its float tensors in that dtype, and runs without autocast.
    """
    device_type = _checked(device_type)
    if fwd is None:
        return partial(custom_fwd, device_type=device_type, cast_inputs=cast_inputs)

    def cast(leaf: Any) -> Any:
        is_here = isinstance(leaf, Tensor) and leaf.device.type == device_type
        return leaf.to(cast_inputs) if is_here and is_eligible(leaf.dtype.numpy) else leaf

    @wraps(fwd)
    def forward(ctx: Any, *args: Any) -> Any:
        enabled = is_autocast_enabled(device_type)
        ctx._autocast = get_autocast_dtype(device_type), enabled and cast_inputs is None
        with autocast(device_type, *ctx._autocast):
            return fwd(ctx, *(map_leaves(cast, args) if enabled and cast_inputs is not None else args))

    return forward


def custom_bwd(bwd: Callable[..., Any] | None = None, *, device_type: str) -> Any:
    """Decorate a `Function`'s backward, so that it runs with the autocast that its forward ran with."""
    device_type = _checked(device_type)
    if bwd is None:
        return partial(custom_bwd, device_type=device_type)

    @wraps(bwd)
    def backward(ctx: Any, *grads: Any) -> Any:
        if not hasattr(ctx, "_autocast"):
            raise RuntimeError("custom_bwd needs the Function's forward to be decorated with custom_fwd")
        with autocast(device_type, *ctx._autocast):
            return bwd(ctx, *grads)

    return backward
