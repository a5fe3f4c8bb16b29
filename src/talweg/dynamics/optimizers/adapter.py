"""The interface through which the tracker reads an optimiser's update rule."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

ParameterGroup = Mapping[str, Any]
ParameterState = Mapping[str, Any]


@dataclass(frozen=True)
class GroupThreshold:
    """Stability threshold of one parameter group."""

    learning_rate: float
    rate_times_threshold: float
    coupled_weight_decay: float
    """Weight decay that is added to the gradient, and therefore to the Hessian's diagonal."""

    @property
    def threshold(self) -> float:
        rate = self.learning_rate
        return self.rate_times_threshold / rate if rate > 0 else math.inf


class OptimizerAdapter(ABC):
    """Describes `optimizer_class`, and each subclass of it that inherits its `step`."""

    optimizer_class: ClassVar[type[Optimizer]]

    @abstractmethod
    def get_threshold(self, group: ParameterGroup) -> GroupThreshold: ...


class AdaptiveOptimizerAdapter(OptimizerAdapter):
    """An optimiser that divides its update by the diagonal preconditioner P = c·(√v̂ + ε)."""

    @abstractmethod
    def get_second_moment(self, group: ParameterGroup, state: ParameterState) -> Tensor:
        """Return the stored average of squared gradients, without a copy or bias correction."""

    def get_bias_corrections(self, group: ParameterGroup, step: float) -> tuple[float, float]:
        """Return c, and the divisor that turns the stored second moment into v̂."""
        return 1.0, 1.0

    def compute_variance(self, group: ParameterGroup, state: ParameterState) -> Tensor:
        """Return v̂ without bias correction, in at least float32."""
        return upcast(self.get_second_moment(group, state))


def upcast(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
