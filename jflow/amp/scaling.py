"""Loss scaling. The scale and the verdict on each step stay on the device, so nothing waits for them."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from jflow.autograd import no_grad
from jflow.core import dtypes, factories, functions
from jflow.core.tensor import Tensor, compute
from jflow.core.trees import map_leaves
from jflow.engine import devices, schedule
from jflow.engine.capture import outside
from jflow.engine.conditions import skipping_if
from jflow.engine.interrupts import uninterrupted
from jflow.nn.utils.gradients import with_gradients
from jflow.ops.optimizers import LARGEST_SCALE
from jflow.optim.optimizer import Optimizer


def _checked(scale: float) -> float:
    if not 0 < scale <= LARGEST_SCALE:
        raise ValueError(f"the scale must be above 0 and at most 2**126, but got {scale}")
    return float(scale)


class GradScaler:
    """Scales the loss up, so that float16 gradients do not vanish, and skips a step in which they overflow.

    It takes `init_scale=65536.0, growth_factor=2.0, backoff_factor=0.5, growth_interval=2000, enabled=True`,
    with or without PyTorch's `device` before them. An overflow multiplies the scale by `backoff_factor`, and
    `growth_interval` steps in a row with none multiply it by `growth_factor`.
    """

    _enabled: bool

    def __init__(self, *args: Any, device: str | devices.device | None = None, **kwargs: Any) -> None:
        if args and isinstance(args[0], str | devices.device):
            device, args = args[0], args[1:]
        self._configure(*args, **kwargs)
        if device is not None and devices.device(device).type == "cuda" and not devices.backend()["cuda"]:
            if self._enabled:
                warnings.warn('there is no GPU, so this GradScaler for "cuda" is disabled', stacklevel=2)
            self._enabled = False

    def _configure(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        self._enabled = bool(enabled)
        self.set_growth_factor(growth_factor)
        self.set_backoff_factor(backoff_factor)
        self.set_growth_interval(growth_interval)
        self._scale = factories.tensor(_checked(init_scale), dtype=dtypes.float32)
        self._streak = factories.tensor(0, dtype=dtypes.int32)
        self._has_scaled = False
        # Since the last update: whether each optimizer's gradients overflowed, and which have stepped.
        self._overflows: dict[Optimizer, Tensor | None] = {}
        self._stepped: list[Optimizer] = []

    def scale(self, outputs: Any) -> Any:
        """A loss times the scale, or each of several."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, Tensor):
            if not self._has_scaled:
                self._settle_on(outputs.device)
            return outputs * self._scale.to(outputs.device)
        return map_leaves(self._scale_leaf, outputs)

    def _scale_leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return self.scale(leaf)
        if isinstance(leaf, str) or not isinstance(leaf, Iterable):
            raise ValueError(f"scale() takes a tensor or an iterable of tensors, not {type(leaf).__name__}")
        return map(self.scale, leaf)

    def _settle_on(self, device: devices.device) -> None:
        with outside():
            self._scale, self._streak = self._scale.to(device), self._streak.to(device)
            compute([self._scale, self._streak])  # so that the first step is the same program as the rest
        self._has_scaled = True

    def _require_scaled(self, method: str) -> None:
        if not self._has_scaled:
            raise RuntimeError(f"{method}() comes before any scale(); call scaler.scale(loss).backward()")

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide the optimizer's gradients by the scale now, as for clipping. Otherwise `step` does it."""
        if not self._enabled:
            return
        self._require_scaled("unscale_")
        if optimizer in self._stepped:
            raise RuntimeError("unscale_() is being called after step(); call update() first")
        if optimizer in self._overflows:
            raise RuntimeError("unscale_() has already been called on this optimizer since the last update()")
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        groups = [gradients for _, gradients in with_gradients(parameters)]
        if any(each._storage.spec.dtype == dtypes.float16.numpy for group in groups for each in group):
            raise ValueError(
                "float16 gradients would vanish when unscaled; keep the parameters in float32, and leave "
                "the casts to autocast"
            )
        with uninterrupted():
            overflowed = None
            for gradients in groups:
                found = functions.unscale_gradients(gradients, self._scale.to(gradients[0].device))
                found = found.to(self._scale.device)
                overflowed = found if overflowed is None else overflowed | found
            self._overflows[optimizer] = overflowed

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Unscale the gradients, and step the optimizer unless one is infinite or NaN."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if kwargs.pop("closure", None) is not None or (args and callable(args[0])):
            raise RuntimeError(
                "a closure would compute gradients that are not unscaled; call backward before step()"
            )
        self._require_scaled("step")
        if optimizer in self._stepped:
            raise RuntimeError("step() has already been called on this optimizer since the last update()")
        if optimizer not in self._overflows:
            self.unscale_(optimizer)
        overflowed = self._overflows[optimizer]
        if overflowed is None:
            del self._overflows[optimizer]
            raise RuntimeError("none of this optimizer's parameters has a gradient; call backward first")
        result = None
        if getattr(optimizer.step, "__func__", None) is Optimizer.step:
            with uninterrupted(), skipping_if(overflowed._read()):
                optimizer._record_step(**kwargs)
        elif not overflowed.item():  # the user's own step may keep state in Python, which no program can undo
            result = optimizer.step(*args, **kwargs)
        self._stepped.append(optimizer)
        return result

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Adjust the scale, or set it to `new_scale`, and launch the step."""
        if not self._enabled:
            return
        self._require_scaled("update")
        with uninterrupted():
            try:
                self._adjust() if new_scale is None else self._set_scale(new_scale)
            finally:  # even if the step's results were lost, the next one can begin
                self._overflows.clear()
                self._stepped.clear()
            schedule.run_pending()

    def _adjust(self) -> None:
        overflows = [each for each in self._overflows.values() if each is not None]
        if not overflows:
            raise RuntimeError("no gradients were checked since the last update(); call step() first")
        functions.update_scale(
            self._scale, self._streak, overflows, self._growth, self._backoff, self._interval
        )

    def _set_scale(self, scale: float | Tensor) -> None:
        if not isinstance(scale, Tensor):
            self._scale.fill_(_checked(scale))
        elif scale.numel() != 1 or scale.requires_grad:
            raise ValueError("new_scale must be a number, or a tensor of one element that needs no gradient")
        else:
            with no_grad():
                self._scale.copy_(scale.reshape(()))

    def is_enabled(self) -> bool:
        return self._enabled

    def get_scale(self) -> float:
        """The scale, which is 1 if the scaler is disabled. This waits for the device."""
        return self._scale.item() if self._enabled else 1.0

    def get_growth_factor(self) -> float:
        return self._growth

    def set_growth_factor(self, new_factor: float) -> None:
        if not new_factor >= 1:
            raise ValueError(f"growth_factor must be at least 1, but got {new_factor}")
        self._growth = float(new_factor)

    def get_backoff_factor(self) -> float:
        return self._backoff

    def set_backoff_factor(self, new_factor: float) -> None:
        if not 0 < new_factor <= 1:
            raise ValueError(f"backoff_factor must be above 0 and at most 1, but got {new_factor}")
        self._backoff = float(new_factor)

    def get_growth_interval(self) -> int:
        return self._interval

    def set_growth_interval(self, new_interval: int) -> None:
        if not new_interval >= 1:
            raise ValueError(f"growth_interval must be at least 1, but got {new_interval}")
        self._interval = int(new_interval)

    def state_dict(self) -> dict[str, Any]:
        """The settings and the state as Python numbers, under PyTorch's keys. Empty if it is disabled."""
        if not self._enabled:
            return {}
        return {
            "scale": self.get_scale(),
            "growth_factor": self._growth,
            "backoff_factor": self._backoff,
            "growth_interval": self._interval,
            "_growth_tracker": self._streak.item(),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the settings and the state. A bad state dict changes nothing."""
        if not self._enabled:
            return
        if not state_dict:
            raise RuntimeError("the state dict is empty, as that of a disabled GradScaler is; do not load it")
        settings = [
            state_dict[key] for key in ("scale", "growth_factor", "backoff_factor", "growth_interval")
        ]
        saved, streak = GradScaler(*settings), int(state_dict["_growth_tracker"])
        self._growth, self._backoff, self._interval = saved._growth, saved._backoff, saved._interval
        self._scale.fill_(saved.get_scale())
        self._streak.fill_(streak)
        compute([self._scale, self._streak])


class StaticGradScaler(GradScaler):
    """A scaler whose scale stays at `scale_factor`. It too skips a step in which the gradients overflow."""

    def __init__(self, scale_factor: float, enabled: bool = True) -> None:
        super().__init__(scale_factor, growth_factor=1.0, backoff_factor=1.0, enabled=enabled)
