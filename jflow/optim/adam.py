"""Adam and AdamW."""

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

_BUFFERS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


class Adam(Optimizer):
    """Steps by the gradient's running mean over its running root mean square.

    `foreach`, `fused`, `capturable` and `contiguous_params` have no effect.
    """

    _always_decoupled = False

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        do_bias_correction: bool = True,
        contiguous_params: bool = False,
        fused: bool | None = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        refuse_differentiable(differentiable)
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "do_bias_correction": do_bias_correction,
            "maximize": maximize,
            "decoupled_weight_decay": decoupled_weight_decay or self._always_decoupled,
        }
        super().__init__(params, defaults)

    def _check(self, group: ParamGroup) -> None:
        require_nonnegative(group, "lr", "eps", "weight_decay")
        if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
            raise ValueError(f"betas must be two numbers in [0, 1), but got {group['betas']}")

    def _update(self, group: ParamGroup, parameters: list[Tensor], gradients: list[Tensor]) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for state in states:
            state.setdefault("step", 0)
        means, squares, *peaks = self._buffers(parameters, states, _BUFFERS[: 3 if group["amsgrad"] else 2])
        counts, count_of = self._counts.of(states, parameters[0].device)
        beta1, beta2 = group.setting("betas")
        functions.adam_step(
            parameters,
            gradients,
            means,
            squares,
            peaks[0] if peaks else [],
            counts,
            count_of,
            group.setting("lr"),
            beta1,
            beta2,
            group.setting("eps"),
            group.setting("weight_decay"),
            group["decoupled_weight_decay"] or self._always_decoupled,
            group["do_bias_correction"],
            group["maximize"],
        )


class AdamW(Adam):
    """Adam whose weight decay shrinks the parameters directly. As in OneFlow, that decay is 0 unless set."""

    _always_decoupled = True
