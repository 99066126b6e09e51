"""Stochastic gradient descent."""

from __future__ import annotations

from jflow.core import functions
from jflow.core.tensor import Tensor
from jflow.optim.optimizer import (
    Optimizer,
    ParamGroup,
    Params,
    refuse_differentiable,
    require_nonnegative,
)


class SGD(Optimizer):
    """Gradient descent with optional momentum. `foreach`, `fused` and `contiguous_params` have no effect."""

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        maximize: bool = False,
        contiguous_params: bool = False,
        fused: bool | None = False,
        *,
        foreach: bool | None = None,
        differentiable: bool = False,
    ) -> None:
        refuse_differentiable(differentiable)
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError(
                f"Nesterov needs a momentum and no dampening, but got {momentum=} and {dampening=}"
            )
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
        }
        super().__init__(params, defaults)

    def _check(self, group: ParamGroup) -> None:
        require_nonnegative(group, "lr", "momentum", "weight_decay")

    def _update(self, group: ParamGroup, parameters: list[Tensor], gradients: list[Tensor]) -> None:
        momentum, dampening = group.setting("momentum"), group.setting("dampening")
        velocities: list[Tensor] = []
        counts: list[Tensor] = []
        count_of: tuple[int, ...] = ()
        if momentum != 0:
            states = [self.state[parameter] for parameter in parameters]
            if "step" in states[0] or dampening != 0:
                for state in states:
                    state.setdefault("step", int("momentum_buffer" in state))
                counts, count_of = self._counts.of(states, parameters[0].device)
            [velocities] = self._buffers(parameters, states, ("momentum_buffer",))
        functions.sgd_step(
            parameters,
            gradients,
            velocities,
            counts,
            count_of,
            group.setting("lr"),
            momentum,
            dampening,
            group.setting("weight_decay"),
            group["nesterov"],
            group["maximize"],
        )
