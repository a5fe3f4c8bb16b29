"""Adam, AdamW and AMSGrad."""

from torch import Tensor
from torch.optim import Adam

from talweg.dynamics.optimizers.adapter import (
    AdaptiveOptimizerAdapter,
    GroupThreshold,
    ParameterGroup,
    ParameterState,
)


class AdamAdapter(AdaptiveOptimizerAdapter):
    optimizer_class = Adam

    def get_threshold(self, group: ParameterGroup) -> GroupThreshold:
        rate, decay, momentum = map(float, (group["lr"], group["weight_decay"], group["betas"][0]))
        gain = (1 - momentum) / (1 + momentum)
        if group["decoupled_weight_decay"]:
            return GroupThreshold(rate, (2 - rate * decay) / gain, 0.0)
        return GroupThreshold(rate, 2 / gain, decay)

    def get_second_moment(self, group: ParameterGroup, state: ParameterState) -> Tensor:
        return state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"]

    def get_bias_corrections(self, group: ParameterGroup, step: float) -> tuple[float, float]:
        beta1, beta2 = group["betas"]
        return 1 - float(beta1) ** step, 1 - float(beta2) ** step
