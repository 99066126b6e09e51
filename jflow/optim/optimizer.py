"""The base class of optimizers."""

from __future__ import annotations

import copy
from collections import UserDict, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np

from jflow.autograd import enable_grad
from jflow.core import factories
from jflow.core.tensor import Tensor, compute
from jflow.engine import schedule
from jflow.engine.capture import outside
from jflow.engine.interrupts import uninterrupted
from jflow.engine.scope import threads
from jflow.nn.utils.gradients import clear_gradients, clip_grad_norm_, with_gradients
from jflow.optim.counts import SharedCounts

Params: TypeAlias = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]


def require_nonnegative(options: Mapping[str, Any], *names: str) -> None:
    for name in names:
        if not options[name] >= 0:
            raise ValueError(f"{name} must be at least 0, but got {options[name]}")


def refuse_differentiable(differentiable: bool) -> None:
    if differentiable:
        raise NotImplementedError("step() cannot be differentiated; write the update with tensor ops instead")


def _floats(name: str, group: ParamGroup) -> list[float]:
    """New objects, which multiplying makes: a capture tells them apart by identity."""
    value = group.data[name]
    return [float(part) * 1.0 for part in value] if isinstance(value, tuple | list) else [float(value) * 1.0]


@cache
def _reader(name: str) -> Callable[[ParamGroup], list[float]]:
    return partial(_floats, name)


class ParamGroup(UserDict[str, Any]):
    """Some parameters, under "params", and the settings that they are stepped with."""

    def __getitem__(self, name: str) -> Any:
        if (capture := threads.scope.capture) is not None:
            capture.settings_read.add(name)
        return self.data[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if (capture := threads.scope.capture) is not None:
            capture.settings_read.add(name)
        self.data[name] = value

    def setting(self, name: str) -> Any:
        """A number, or a tuple of them, as a kernel takes it: as floats, so that 0 and 0.5 share a program.

        A compiled step reads it anew at each replay, so the caller may test it only for being zero.
        """
        value, capture = self.data[name], threads.scope.capture
        parts = value if isinstance(value, tuple | list) else [value]
        floats: list[Any]
        if any(isinstance(part, Tensor) for part in parts):
            floats = [part if isinstance(part, Tensor) else float(part) for part in parts]
            if capture is not None:
                capture.settings_read.add(name)
        else:
            is_live = capture is not None and name not in capture.settings_read
            floats = capture.live(self, _reader(name)) if capture and is_live else _floats(name, self)
        return floats if parts is value else floats[0]

    @property
    def parameters(self) -> list[Tensor]:
        return self["params"]

    @property
    def options(self) -> ParamGroup:
        return self


class Optimizer:
    """Updates parameters from their gradients. To write your own, override `step`."""

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        self.defaults = defaults
        self.state: defaultdict[Tensor, dict[str, Any]] = defaultdict(dict)
        self.param_groups: list[ParamGroup] = []
        self._counts = SharedCounts()
        if isinstance(params, Tensor):
            raise TypeError(
                "an optimizer takes an iterable of tensors or of dicts; put a lone tensor in a list"
            )
        listed: list[Any] = _ordered(params)
        if not listed:
            raise ValueError("the optimizer got an empty parameter list")
        for group in listed if isinstance(listed[0], Mapping) else [{"params": listed}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Mapping[str, Any]) -> ParamGroup:
        """Add parameters with settings of their own. The rest come from the optimizer's defaults."""
        if not isinstance(param_group, Mapping) or "params" not in param_group:
            raise TypeError(f"a parameter group must be a dict with the key 'params', not {param_group!r}")
        group = ParamGroup(self.defaults | dict(param_group))
        params = [group["params"]] if isinstance(group["params"], Tensor) else _ordered(group["params"])
        if params and all(isinstance(each, tuple) for each in params):
            group["param_names"], params = map(list, zip(*params))
        for parameter in params:
            if not isinstance(parameter, Tensor):
                raise TypeError(f"an optimizer can only update tensors, not {type(parameter).__name__}")
            if not parameter.is_leaf:
                raise ValueError("cannot optimize a non-leaf tensor; use tensor.detach().requires_grad_()")
        if len({*self._parameters(), *params}) < len(self._parameters()) + len(params):
            raise ValueError("a parameter appears more than once, in one parameter group or in several")
        group["params"] = params
        self._check(group)
        if isinstance(param_group, dict):  # later changes to the user's own dict take effect
            param_group.update(group)
            group.data = param_group
        self.param_groups.append(group)
        return group

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _check(self, group: ParamGroup) -> None:
        """Refuse bad settings."""

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop every parameter's gradient, or fill it with zeros."""
        for group in self.param_groups:
            clear_gradients(group["params"], set_to_none)

    def clip_grad(self, error_if_nonfinite: bool = False) -> None:
        """Clip each group that sets `clip_grad_max_norm`, by the norm `clip_grad_norm_type` (2 if unset)."""
        for group in self.param_groups:
            if "clip_grad_max_norm" in group:
                order = group.get("clip_grad_norm_type", 2.0)
                clip_grad_norm_(group["params"], group["clip_grad_max_norm"], order, error_if_nonfinite)

    def step(self, closure: Callable[[], Any] | None = None, **extra: Any) -> Any:
        """Update the parameters that have gradients, and launch the step. Returns what `closure` does."""
        loss = None
        if closure is not None:
            with enable_grad():
                loss = closure()
        with uninterrupted():
            self._record_step(**extra)
            schedule.run_pending()
        return loss

    def _record_step(self) -> None:
        """All that it changes must be updated in place by ops, since a `GradScaler` calls off only that."""
        for group in self.param_groups:
            for parameters, gradients in with_gradients(group["params"]):
                self._update(group, parameters, gradients)

    def _update(self, group: ParamGroup, parameters: list[Tensor], gradients: list[Tensor]) -> None:
        """Record the update of a group's parameters on one device, as one node."""
        raise NotImplementedError(f"{type(self).__name__} does not define step()")

    def _buffers(
        self, parameters: list[Tensor], states: list[dict[str, Any]], names: Sequence[str]
    ) -> list[list[Any]]:
        """For each name, that buffer of each parameter. Missing ones start as zeros."""
        found = [[state.get(name) for state in states] for name in names]
        fresh: list[Any] = []
        for name, buffers in zip(names, found):
            for at in [at for at, buffer in enumerate(buffers) if buffer is None]:
                with outside():
                    buffers[at] = states[at][name] = factories.zeros_like(parameters[at])
                fresh.append(buffers[at])
            for at in range(len(buffers)) if parameters[0].is_global else ():
                buffers[at] = states[at][name] = following(parameters[at], states[at][name])
        if fresh:
            compute(fresh)  # on their own, so that the first step is the same program as the later ones
        return found

    def state_dict(self) -> dict[str, Any]:
        """The settings, and each parameter's state by its position. It shares the state's tensors."""
        positions = {parameter: i for i, parameter in enumerate(self._parameters())}
        return {
            "state": {
                positions.get(key, key): copy.copy(state) for key, state in self.state.items() if state != {}
            },
            "param_groups": [
                {**group, "params": [positions[parameter] for parameter in group["params"]]}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copy in settings and state, onto each parameter's device. A bad state dict changes nothing."""
        saved_groups = copy.deepcopy(state_dict["param_groups"])
        saved, own = ([len(group["params"]) for group in each] for each in (saved_groups, self.param_groups))
        if saved != own:
            raise ValueError(
                f"the state dict's parameter groups have sizes {saved}, but the optimizer's have sizes {own}"
            )
        owners = dict(zip((key for group in saved_groups for key in group["params"]), self._parameters()))
        state = {
            owners.get(key, key): _restored(entries, owners[key]) if key in owners else copy.deepcopy(entries)
            for key, entries in state_dict["state"].items()
        }
        groups = [
            ParamGroup(group | settings, params=group["params"])
            for group, settings in zip(self.param_groups, saved_groups)
        ]
        for group in groups:
            self._check(group)
        self.state, self.param_groups, self._counts = defaultdict(dict, state), groups, SharedCounts()
        schedule.run_pending()

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__} ("]
        for i, group in enumerate(self.param_groups):
            lines += [
                f"Parameter Group {i}",
                *(f"    {k}: {group[k]}" for k in sorted(group) if k != "params"),
            ]
        return "\n".join([*lines, ")"])


def following(parameter: Tensor, state: Tensor) -> Tensor:
    """A global parameter's state, which is split as its gradient is, wherever it came from."""
    sbps = parameter._sbp_of_likes()
    if state.device is parameter.device and state.sbp == sbps:
        return state
    with outside():
        state = state.to(parameter.device).to_global(sbp=sbps)
        compute([state])
    return state


def _ordered(params: Iterable[Any]) -> list[Any]:
    if isinstance(params, set | frozenset):
        raise TypeError("a state dict names parameters by position, so give them in a list, not a set")
    return list(params)


def _restored(entries: Mapping[str, Any], parameter: Tensor) -> dict[str, Any]:
    """A copy of a parameter's saved state, on its device and with floats in its dtype."""

    def restore(name: str, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            value = factories.tensor(value)
        if not isinstance(value, Tensor):
            return copy.deepcopy(value)
        if name == "step":
            return factories.tensor(value._fetch())
        if value.is_global and parameter.is_local:
            value = factories.tensor(value._fetch())
        follows = value.is_floating_point() and parameter.is_floating_point()
        return value.detach().to(parameter.device, parameter.dtype if follows else value.dtype, copy=True)

    return {name: restore(name, value) for name, value in entries.items() if value is not None}
