"""RMSprop, centred or not."""

from torch import Tensor
from torch.optim import RMSprop

from talweg.dynamics.optimizers.adapter import (
    AdaptiveOptimizerAdapter,
    GroupThreshold,
    ParameterGroup,
    ParameterState,
    upcast,
)


class RMSpropAdapter(AdaptiveOptimizerAdapter):
    optimizer_class = RMSprop

    def get_threshold(self, group: ParameterGroup) -> GroupThreshold:
        rate, decay = float(group["lr"]), float(group["weight_decay"])
        return GroupThreshold(rate, 2 + 2 * group["momentum"], decay)

    def get_second_moment(self, group: ParameterGroup, state: ParameterState) -> Tensor:
        return state["square_avg"]

    def compute_variance(self, group: ParameterGroup, state: ParameterState) -> Tensor:
        second_moment = super().compute_variance(group, state)
        if group["centered"]:
            return (second_moment - upcast(state["grad_avg"]) ** 2).clamp_(min=0)
        return second_moment
