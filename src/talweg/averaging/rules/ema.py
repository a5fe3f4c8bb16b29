"""The exponential moving average."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from talweg.averaging.means import Mean, RunningMean
from talweg.averaging.rules.base import Rule
from talweg.averaging.tensors import TensorGroup
from talweg.errors import InputError


@dataclass(frozen=True, repr=False)
class EMA(Rule):
    """A sample's weight is multiplied by `decay` each step, or halves every `half_life` steps.

    Debiased, the average is a weighted mean of the samples alone, the first at step `every`.
    With `debias=False` it is the usual recursion, initialised with the weights at step 0.

    `decay` may be a function of the step, which counts from 1, with values from 0 to 1.
    """

    decay: float | Callable[[int], float] | None = None
    _: KW_ONLY
    half_life: float | None = None
    start: int | float | None = None
    every: int | float = 1
    debias: bool = True

    _stored_fields = ("decay", "half_life", "start", "every", "debias")
    _has_optional_start = True
    _logs_samples = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.decay is None) == (self.half_life is None):
            raise InputError("EMA takes one of decay, such as 0.999, and half_life, in steps.")
        if callable(self.decay):
            return
        if self.decay is not None and not 0 <= self.decay < 1:
            raise InputError(f"decay must be at least 0 and less than 1, got {self.decay}.")
        if self.half_life is not None and not 0 < self.half_life < 1e15:
            raise InputError(f"half_life must be positive and finite, got {self.half_life}.")
        name = "half_life" if self.decay is None else "decay"
        object.__setattr__(self, name, float(getattr(self, name)))

    @property
    def first_step(self) -> int:
        return 0 if self.start is None and not self.debias else super().first_step

    @property
    def decay_per_sample(self) -> float:
        if self.half_life is not None:
            return 0.5 ** (self.every / self.half_life)
        if not isinstance(self.decay, float):
            raise InputError(f"{self} has no constant decay.")
        return self.decay**self.every

    def compute_weight(self, count: Tensor, step: int) -> Tensor:
        decay = self.decay_per_sample
        if not self.debias or decay == 0:
            return torch.where(count == 1, count, 1 - decay)
        # On MPS `count` is float32, in which 1 − decay**count would lose most of its digits.
        return torch.where(count == 1, count, (decay - 1) / (count * math.log(decay)).expm1_())

    def create_means(
        self, groups: Sequence[TensorGroup], device: torch.device | None
    ) -> list[Mean]:
        if callable(self.decay):
            return [ScheduledMean(groups, device, self.decay, int(self.every), self.debias)]
        return super().create_means(groups, device)


class ScheduledMean(RunningMean):
    """An EMA whose decay is a function of the step, so its normaliser has no closed form."""

    def __init__(
        self,
        groups: Sequence[TensorGroup],
        device: torch.device | None,
        schedule: Callable[[int], float],
        every: int,
        debias: bool,
    ) -> None:
        super().__init__(groups, device)
        self._schedule, self._every, self._debias = schedule, every, debias
        self._total_weight = torch.zeros_like(self.count)

    def get_counters(self) -> dict[str, Any]:
        return {**super().get_counters(), "total_weight": float(self._total_weight)}

    def set_counters(self, counters: Mapping[str, Any]) -> None:
        super().set_counters(counters)
        self._total_weight.fill_(counters["total_weight"])

    def _accumulate(self, sample: Sequence[Tensor], is_valid: Tensor, step: int) -> None:
        steps = range(max(step - self._every, 0) + 1, step + 1)
        decay = math.prod(map(self._evaluate_schedule, steps))
        # Positive, so that a first sample with a decay of 1 still initialises the mean.
        weight = max(1 - decay, 1e-30)
        total_weight = self._total_weight * decay + weight
        self._update_buffers(sample, is_valid, (total_weight / weight).reciprocal_())
        is_valid = is_valid.to(self.count.device)
        self._total_weight.copy_(
            torch.where(is_valid, total_weight if self._debias else 1.0, self._total_weight)
        )

    def _evaluate_schedule(self, step: int) -> float:
        if not 0 <= (decay := float(self._schedule(step))) <= 1:
            raise InputError(f"decay({step}) must be between 0 and 1, got {decay}.")
        return decay
