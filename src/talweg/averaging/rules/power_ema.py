"""The power-function EMA (Karras et al. 2024), from which any EMA length can be reconstructed."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from talweg.averaging.means import Mean, RunningMean
from talweg.averaging.rules.base import Rule
from talweg.averaging.tensors import TensorGroup
from talweg.errors import InputError

# The relative standard deviation of the uniform mean, whose exponent is 0.
MAX_RELATIVE_STD = 12**-0.5
# This profile's width is one step in a run of a million steps.
_MIN_RELATIVE_STD = 1e-6


@dataclass(frozen=True, repr=False)
class PowerEMA(Rule):
    """Weights step τ in proportion to τ^γ, so that the average's length grows with the run.

    Each of `relative_stds` defines one profile: its standard deviation as a fraction of the steps
    so far. The first is the average. With `Averager(snapshot_directory=...)`, `reconstruct_ema`
    builds any other length from snapshots of all the profiles.
    """

    relative_stds: Sequence[float] | float = (0.05, 0.10)
    every: int | float = 1

    start = None
    _stored_fields = ("relative_stds", "every")
    _has_optional_start = True
    _logs_samples = False

    def __post_init__(self) -> None:
        super().__post_init__()
        values = tuple(map(check_relative_std, np.ravel(self.relative_stds).tolist()))
        if not values or len(set(values)) < len(values):
            raise InputError(f"relative_stds must be one or more distinct values, got {values}.")
        object.__setattr__(self, "relative_stds", values)

    def create_means(
        self, groups: Sequence[TensorGroup], device: torch.device | None
    ) -> list[Mean]:
        exponents = map(compute_exponent, np.ravel(self.relative_stds))
        return [
            RunningMean(groups, device, partial(self._compute_profile_weight, exponent))
            for exponent in exponents
        ]

    def _compute_profile_weight(self, exponent: float, count: Tensor, step: int) -> Tensor:
        decay = (1 - self.every / step) ** (exponent + 1)
        return torch.where(count == 1, count, 1 - decay)


def check_relative_std(value: object) -> float:
    if isinstance(value, numbers.Real) and _MIN_RELATIVE_STD <= float(value) <= MAX_RELATIVE_STD:
        return float(value)
    raise InputError(
        f"relative_std must be between {_MIN_RELATIVE_STD} and 0.288, such as 0.07, got {value!r}."
    )


def compute_exponent(relative_std: float) -> float:
    """Return γ, the largest real root of γ³ + 7γ² + (16 − σ⁻²)γ + 12 − σ⁻²."""
    precision = relative_std**-2
    return float(np.roots([1, 7, 16 - precision, 12 - precision]).real.max())
