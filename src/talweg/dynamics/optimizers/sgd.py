"""Gradient descent, with heavy-ball or Nesterov momentum."""

from torch.optim import SGD

from talweg.dynamics.optimizers.adapter import GroupThreshold, OptimizerAdapter, ParameterGroup


class SGDAdapter(OptimizerAdapter):
    optimizer_class = SGD

    def get_threshold(self, group: ParameterGroup) -> GroupThreshold:
        momentum = float(group["momentum"])
        # PyTorch ignores dampening when momentum is 0.
        gain = 1 + 2 * momentum if group["nesterov"] else 1 - group["dampening"] * (momentum > 0)
        rate, decay = float(group["lr"]), float(group["weight_decay"])
        return GroupThreshold(rate, (2 + 2 * momentum) / gain, decay)
