"""A sampled estimate, with its standard error."""

from dataclasses import dataclass

import numpy as np
import scipy
from numpy.typing import NDArray


@dataclass(frozen=True)
class Estimate:
    """`value` ± 2·`error` covers the exact answer about 95% of the time."""

    value: float
    error: float

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        return f"{self.value:.4g} ± {self.error:.2g}"


def estimate_mean(samples: NDArray[np.float64]) -> Estimate:
    """The mean, with a standard error scaled by Student's t for the sample count."""
    count = len(samples)
    t_factor = scipy.special.stdtrit(count - 1, 0.975) / 1.96
    return Estimate(float(samples.mean()), float(t_factor * samples.std(ddof=1) / count**0.5))
