"""An optimizer with the mode switches of the schedulefree package."""

import torch


class ScheduleFreeSGD(torch.optim.SGD):
    """`train()` and `eval()` interpolate the weights in place, here towards the constant z = 1."""

    def __init__(self, parameters, lr=0.05):
        super().__init__(parameters, lr=lr)
        self.param_groups[0]["train_mode"] = True

    def train(self):
        self._set_mode(True, 0.1)

    def eval(self):
        self._set_mode(False, 1 - 1 / 0.9)

    @torch.no_grad()
    def _set_mode(self, train_mode, weight):
        (group,) = self.param_groups
        if group["train_mode"] != train_mode:
            group["train_mode"] = train_mode
            for parameter in group["params"]:
                parameter.lerp_(torch.ones_like(parameter), weight)
