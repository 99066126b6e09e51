"""Learning-rate schedulers. They work on Python numbers, and a new rate never needs a new program."""

from __future__ import annotations

import inspect
import itertools
import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from jflow.optim.optimizer import Optimizer


def _require(holds: bool, rule: str, value: object) -> None:
    if not holds:
        raise ValueError(f"{rule}, but got {value!r}")


def _per_group(value: Any, optimizer: Optimizer, name: str) -> list[Any]:
    count = len(optimizer.param_groups)
    values = list(value) if isinstance(value, list | tuple) else [value] * count
    _require(len(values) == count, f"{name} must be one value, or one for each of {count} groups", value)
    return values


def _half_cosine(progress: float) -> float:
    """Falls from 1 to 0 as `progress` goes from 0 to 1."""
    return (1 + math.cos(math.pi * progress)) / 2


class LRScheduler:
    """Sets each group's rate at every `step()`.

    A subclass defines `get_lr(self)`, giving all the rates at `self.last_step`, or
    `get_lr(self, base_lr, step)`, giving one. `last_step`, or `last_epoch`, resumes after that many steps.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        last_step: int = -1,
        verbose: bool = False,
        *,
        last_epoch: int | None = None,
    ) -> None:
        self._attach(optimizer, verbose)
        self.last_step = last_step if last_epoch is None else last_epoch
        if self.last_step != -1 and any("initial_lr" not in group for group in optimizer.param_groups):
            raise KeyError("resuming needs 'initial_lr' in each group; load the optimizer's state dict first")
        self.base_lrs = [
            group.setdefault("initial_lr", float(group["lr"])) for group in optimizer.param_groups
        ]
        self.step() if self.last_step == -1 else self._jump(self.last_step + 1)

    def _attach(self, optimizer: Optimizer, verbose: bool) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"a scheduler needs an Optimizer, not {type(optimizer).__name__}")
        if any("lr" not in group for group in optimizer.param_groups):
            raise ValueError(
                "a scheduler needs 'lr' in each group; an Optax transformation has one if it is made with "
                "optax.inject_hyperparams and a number as its learning_rate"
            )
        self.optimizer, self.verbose = optimizer, verbose
        self._last_lr = self._current()

    @property
    def last_epoch(self) -> int:
        return self.last_step

    @last_epoch.setter
    def last_epoch(self, step: int) -> None:
        self.last_step = step

    def step(self, epoch: Any = None) -> None:
        """Go on by one step, or to step `epoch`."""
        if epoch is None:
            self.last_step += 1
            self._set(self._next_rates())
        else:
            self._jump(epoch)

    def get_lr(self, *args: Any) -> Any:
        """The rates for `last_step`."""
        raise NotImplementedError(f"{type(self).__name__} does not define get_lr()")

    def get_last_lr(self) -> list[float]:
        """The rate that each group was last given."""
        return self._last_lr

    def _next_rates(self) -> list[float]:
        get_lr: Any = self.get_lr
        if get_lr.__code__.co_argcount == 3:
            return [get_lr(base, self.last_step) for base in self.base_lrs]
        return get_lr()

    def _jump(self, step: int) -> None:
        self.last_step = step
        self._set(self._next_rates())

    def _current(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def _set(self, rates: Iterable[float]) -> None:
        for i, (group, rate) in enumerate(zip(self.optimizer.param_groups, rates)):
            group["lr"] = rate
            if self.verbose:
                print(f"Step {self.last_step}: the learning rate of group {i} is {rate:.4e}")
        self._last_lr = self._current()

    def state_dict(self) -> dict[str, Any]:
        """Everything needed to resume, without the optimizer."""
        state = {name: value for name, value in vars(self).items() if name != "optimizer"}
        return state | {"last_epoch": self.last_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume. The optimizer gets the saved rates too, unless something else has just set its rates."""
        untouched = self._current() == self._last_lr
        for name, value in state_dict.items():
            setattr(self, name, value)
        if untouched:
            self._set(self._last_lr)


_LRScheduler = LRScheduler


class _Scaling(LRScheduler):
    """Puts the rate a fraction `_factor(step)` of the way from `eta_min` to the base rate.

    Each step rescales the current rate, so several schedulers, and changes by hand, combine.
    """

    eta_min = 0.0

    def _factor(self, step: int) -> float:
        raise NotImplementedError

    def get_lr(self) -> list[float]:
        floor, now = self.eta_min, self._factor(self.last_step)
        before = self._factor(self.last_step - 1) if self.last_step else 1.0
        if now == before:
            return self._current()
        if before == 0:
            return [rate + (base - floor) * now for rate, base in zip(self._current(), self.base_lrs)]
        return [floor + (rate - floor) * (now / before) for rate in self._current()]

    def _jump(self, step: int) -> None:
        self.last_step = step
        self._set(self.eta_min + (base - self.eta_min) * self._factor(step) for base in self.base_lrs)


class StepLR(_Scaling):
    """Multiplies the rate by `gamma` every `step_size` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        step_size: int,
        gamma: float = 0.1,
        last_step: int = -1,
        verbose: bool = False,
        *,
        last_epoch: int | None = None,
    ) -> None:
        _require(step_size > 0, "step_size must be positive", step_size)
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_step, verbose, last_epoch=last_epoch)

    def _factor(self, step: int) -> float:
        return self.gamma ** (step // self.step_size)


class MultiStepLR(_Scaling):
    """Multiplies the rate by `gamma` at each milestone."""

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_step: int = -1,
        verbose: bool = False,
        *,
        last_epoch: int | None = None,
    ) -> None:
        self.milestones, self.gamma = sorted(milestones), gamma
        super().__init__(optimizer, last_step, verbose, last_epoch=last_epoch)

    def _factor(self, step: int) -> float:
        return self.gamma ** bisect_right(self.milestones, step)


class ExponentialLR(_Scaling):
    """Multiplies the rate by `gamma` at every step."""

    def __init__(
        self,
        optimizer: Optimizer,
        gamma: float,
        last_step: int = -1,
        verbose: bool = False,
        *,
        last_epoch: int | None = None,
    ) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_step, verbose, last_epoch=last_epoch)

    def _factor(self, step: int) -> float:
        return self.gamma**step


class ConstantLR(_Scaling):
    """Holds the rate at `factor` of its value for the first `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1 / 3,
        total_iters: int = 5,
        last_step: int = -1,
        verbose: bool = False,
        *,
        last_epoch: int | None = None,
    ) -> None:
        _require(0 <= factor <= 1, "factor must be in [0, 1]", factor)
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_step, verbose, last_epoch=last_epoch)

    def _factor(self, step: int) -> float:
        return self.factor if step < self.total_iters else 1.0


class LinearLR(_Scaling):
    """Scales the rate by a factor that goes from `start_factor` to `end_factor` in `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_step: int = -1,
        verbose: bool = False,
        *,
        last_epoch: int | None = None,
    ) -> None:
        factors = (start_factor, end_factor)
        _require(all(0 <= each <= 1 for each in factors), "both factors must be in [0, 1]", factors)
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_step, verbose, last_epoch=last_epoch)

    def _factor(self, step: int) -> float:
        if step >= self.total_iters:
            return self.end_factor
        return self.start_factor + (self.end_factor - self.start_factor) * step / self.total_iters


class CosineAnnealingLR(_Scaling):
    """Follows a cosine, which first reaches `eta_min` at step `T_max`."""

    def __init__(
        self,
        optimizer: Optimizer,
        T_max: int,
        eta_min: float = 0.0,
        last_step: int = -1,
        verbose: bool = False,
        *,
        last_epoch: int | None = None,
    ) -> None:
        _require(T_max > 0, "T_max must be positive", T_max)
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_step, verbose, last_epoch=last_epoch)

    def _factor(self, step: int) -> float:
        return _half_cosine(step / self.T_max)


class CosineAnnealingWarmRestarts(LRScheduler):
    """Falls to `eta_min` along half a cosine, again and again. `step(epoch)` takes fractions.

    The first cycle has `T_0` steps. Each is `T_mult` times as long as the last, and starts from `decay_rate`
    times its rate. If `restart_limit` is set, the rate rests at `eta_min` after that many cycles.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        decay_rate: float = 1.0,
        restart_limit: int = 0,
        last_step: int = -1,
        verbose: bool = False,
        *,
        last_epoch: int | None = None,
    ) -> None:
        _require(T_0 > 0, "T_0 must be positive", T_0)
        _require(T_mult >= 1, "T_mult must be at least 1", T_mult)
        self.T_0, self.T_mult, self.eta_min = T_0, T_mult, eta_min
        self.decay_rate, self.restart_limit = decay_rate, restart_limit
        super().__init__(optimizer, last_step, verbose, last_epoch=last_epoch)

    def get_lr(self) -> list[float]:
        _require(self.last_step >= 0, "the step must be at least 0", self.last_step)
        length = self.T_0
        cycle, into = divmod(self.last_step, length) if self.T_mult == 1 else (0, self.last_step)
        while into >= length:
            cycle, into, length = cycle + 1, into - length, length * self.T_mult
        height = 0 if 0 < self.restart_limit <= cycle else _half_cosine(into / length)
        peak = self.decay_rate**cycle
        return [self.eta_min + (base * peak - self.eta_min) * height for base in self.base_lrs]


class LambdaLR(LRScheduler):
    """Sets the rate to its base times `lr_lambda(step)`. There may be a function for each group."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_step: int = -1,
        verbose: bool = False,
        *,
        last_epoch: int | None = None,
    ) -> None:
        self.lr_lambdas = _per_group(lr_lambda, optimizer, "lr_lambda")
        super().__init__(optimizer, last_step, verbose, last_epoch=last_epoch)

    def get_lr(self) -> list[float]:
        return [base * factor(self.last_step) for base, factor in zip(self.base_lrs, self.lr_lambdas)]

    def state_dict(self) -> dict[str, Any]:
        """The state, with a callable object's attributes. Functions cannot be saved, and are left out."""
        attributes = [None if inspect.isroutine(each) else dict(vars(each)) for each in self.lr_lambdas]
        return super().state_dict() | {"lr_lambdas": attributes}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for function, attributes in zip(self.lr_lambdas, state_dict["lr_lambdas"], strict=True):
            if attributes:
                vars(function).update(attributes)
        super().load_state_dict(state_dict | {"lr_lambdas": self.lr_lambdas})


class OneCycleLR(LRScheduler):
    """Climbs to `max_lr` and then falls far below the start, while the momentum does the opposite."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: Literal["cos", "linear"] = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_step: int = -1,
        verbose: bool = False,
        *,
        last_epoch: int | None = None,
    ) -> None:
        if total_steps is None:
            total_steps = (epochs or 0) * (steps_per_epoch or 0)
        _require(total_steps > 0, "total_steps, or epochs * steps_per_epoch, must be positive", total_steps)
        _require(0 <= pct_start <= 1, "pct_start must be in [0, 1]", pct_start)
        _require(
            anneal_strategy in ("cos", "linear"), "anneal_strategy is 'cos' or 'linear'", anneal_strategy
        )
        if cycle_momentum and not {"momentum", "betas"} & optimizer.defaults.keys():
            raise ValueError(
                f"{type(optimizer).__name__} has no momentum or betas; pass cycle_momentum=False"
            )
        self.total_steps, self.pct_start, self.three_phase = total_steps, pct_start, three_phase
        self.anneal_strategy, self.cycle_momentum = anneal_strategy, cycle_momentum
        peaks = _per_group(max_lr, optimizer, "max_lr")
        lows = _per_group(base_momentum, optimizer, "base_momentum")
        highs = _per_group(max_momentum, optimizer, "max_momentum")
        for group, peak, low, high in zip(optimizer.param_groups, peaks, lows, highs):
            start = peak / div_factor
            group.update(initial_lr=start, max_lr=peak, min_lr=start / final_div_factor)
            group.update(base_momentum=low, max_momentum=high)
        super().__init__(optimizer, last_step, verbose, last_epoch=last_epoch)

    def _along(self, first: float, peak: float, last: float) -> float:
        """The value at this step, on the path through these three."""
        climb = self.pct_start * self.total_steps - 1
        points = [
            (0, first),
            (climb, peak),
            *[(2 * climb, first)] * self.three_phase,
            (self.total_steps - 1, last),
        ]
        phases = list(itertools.pairwise(points))
        (start, origin), (end, goal) = next(
            (each for each in phases if self.last_step <= each[1][0]), phases[-1]
        )
        progress = (self.last_step - start) / (end - start) if end != start else 1.0
        left = _half_cosine(progress) if self.anneal_strategy == "cos" else 1 - progress
        return goal + (origin - goal) * left

    def get_lr(self) -> list[float]:
        if self.last_step > self.total_steps:
            raise ValueError(
                f"this is step {self.last_step}, but the cycle has total_steps={self.total_steps}"
            )
        groups = self.optimizer.param_groups
        return [self._along(group["initial_lr"], group["max_lr"], group["min_lr"]) for group in groups]

    def _set(self, rates: Iterable[float]) -> None:
        super()._set(rates)
        for group in self.optimizer.param_groups if self.cycle_momentum else ():
            momentum = self._along(group["max_momentum"], group["base_momentum"], group["max_momentum"])
            group.update(
                {"betas": (momentum, group["betas"][1])} if "betas" in group else {"momentum": momentum}
            )


class ReduceLROnPlateau(LRScheduler):
    """Multiplies the rate by `factor` when a metric has not improved for more than `patience` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: Literal["min", "max"] = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: Literal["rel", "abs"] = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0.0,
        eps: float = 1e-8,
        verbose: bool = False,
    ) -> None:
        _require(factor < 1, "factor must be less than 1", factor)
        _require(mode in ("min", "max"), "mode must be 'min' or 'max'", mode)
        _require(threshold_mode in ("rel", "abs"), "threshold_mode must be 'rel' or 'abs'", threshold_mode)
        self._attach(optimizer, verbose)
        _per_group(min_lr, optimizer, "min_lr")
        self.mode, self.threshold, self.threshold_mode = mode, threshold, threshold_mode
        self.factor, self.patience, self.cooldown = factor, patience, cooldown
        self.min_lr, self.eps = min_lr, eps
        self.best = math.inf if mode == "min" else -math.inf
        self.last_step = self.num_bad_epochs = self.cooldown_counter = 0

    def _improves(self, metric: float) -> bool:
        margin = -self.threshold if self.mode == "min" else self.threshold
        bar = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        return metric < bar if self.mode == "min" else metric > bar

    def step(self, metrics: Any) -> None:  # type: ignore[override]
        """Take note of the metric, a number or a tensor of one element."""
        metric = float(metrics)
        self.last_step += 1
        self.num_bad_epochs += 1
        if self._improves(metric):
            self.best, self.num_bad_epochs = metric, 0
        if self.cooldown_counter > 0:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        self._last_lr = rates = self._current()
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            floors = _per_group(self.min_lr, self.optimizer, "min_lr")
            reduced = [max(rate * self.factor, floor) for rate, floor in zip(rates, floors)]
            self._set(new if old - new > self.eps else old for old, new in zip(rates, reduced))


class _Combined(LRScheduler):
    def __init__(self, optimizer: Optimizer | None, schedulers: Sequence[LRScheduler], verbose: bool) -> None:
        _require(len(schedulers) > 0, "there must be at least one scheduler", schedulers)
        self._attach(optimizer or schedulers[0].optimizer, verbose)
        for scheduler in schedulers:
            if scheduler.optimizer is not self.optimizer:
                raise ValueError("schedulers can be combined only if they all have the same optimizer")
            if isinstance(scheduler, ReduceLROnPlateau):
                raise ValueError(
                    "ReduceLROnPlateau cannot be combined, as it needs a metric; step it yourself"
                )
        self.schedulers = list(schedulers)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"schedulers": [each.state_dict() for each in self.schedulers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        rates = self._current()
        for scheduler, state in zip(self.schedulers, state_dict["schedulers"], strict=True):
            scheduler.load_state_dict(state)
        for group, rate in zip(self.optimizer.param_groups, rates):  # no one part knows the combined rate
            group["lr"] = rate
        super().load_state_dict(state_dict | {"schedulers": self.schedulers})


class SequentialLR(_Combined):
    """Hands over from each scheduler to the next at a milestone.

    The next one starts from its own step 0, or with `interval_rescaling=False` from the overall step.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[LRScheduler],
        milestones: Sequence[int],
        interval_rescaling: bool | Sequence[bool] = True,
        last_step: int = -1,
        verbose: bool = False,
        *,
        last_epoch: int | None = None,
    ) -> None:
        super().__init__(optimizer, schedulers, verbose)
        count = len(schedulers) - 1
        _require(len(milestones) == count, f"{count + 1} schedulers need {count} milestones", milestones)
        restarts = (
            [interval_rescaling] * count if isinstance(interval_rescaling, bool) else interval_rescaling
        )
        _require(len(restarts) == count, f"interval_rescaling must be a bool or {count} of them", restarts)
        self.milestones = list(milestones)
        self.offsets = [0, *(milestone if restart else 0 for milestone, restart in zip(milestones, restarts))]
        self._jump((last_step if last_epoch is None else last_epoch) + 1)

    def step(self, epoch: Any = None) -> None:
        if epoch is not None or self.last_step + 1 in self.milestones:
            self._jump(self.last_step + 1 if epoch is None else epoch)
        else:
            self.last_step += 1
            self.schedulers[bisect_right(self.milestones, self.last_step)].step()
            self._set(self._current())

    def _jump(self, step: int) -> None:
        self.last_step, turn = step, bisect_right(self.milestones, step)
        self.schedulers[turn]._jump(step - self.offsets[turn])
        self._set(self._current())


class ChainedScheduler(_Combined):
    """Steps all its schedulers, each on the rate that the one before left."""

    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None) -> None:
        super().__init__(optimizer, schedulers, verbose=False)
        self.last_step = schedulers[0].last_step

    def step(self, epoch: Any = None) -> None:
        if epoch is not None:
            self._jump(epoch)
            return
        self.last_step += 1
        for scheduler in self.schedulers:
            scheduler.step()
        self._set(self._current())

    def _jump(self, step: int) -> None:
        # A combined rate has no closed form, so replay the steps.
        for group in self.optimizer.param_groups:
            group["lr"] = group["initial_lr"]
        for scheduler in (self, *self.schedulers):
            scheduler.last_step = -1
        for _ in range(step + 1):
            self.step()
