"""The whole spectrum, by stochastic Lanczos quadrature."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from talweg.curvature import measures
from talweg.curvature.operators import Curvature, Progress
from talweg.errors import InputError
from talweg.linalg.estimate import Estimate
from talweg.linalg.lanczos import Array
from talweg.linalg.quadrature import estimate_spectral_sum, sample_lanczos_runs
from talweg.linalg.tridiagonal import Tridiagonal
from talweg.objective.state import Mode

if TYPE_CHECKING:
    from collections.abc import Callable

    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class Density:
    """The distribution of all `dimension` eigenvalues, from one Lanczos run per probe."""

    runs: list[Tridiagonal]
    dimension: int
    mode: Mode
    precision: str = "highest"
    """What the runs used, as is `method`. Each total's error includes its measured bias."""
    method: str = "exact"
    _reference_run: Tridiagonal | None = None

    @property
    def steps(self) -> int:
        return len(self.runs[0].diagonal)

    @property
    def probes(self) -> int:
        return len(self.runs)

    def nodes(self) -> tuple[Array, Array]:
        """The quadrature nodes, and the estimated number of eigenvalues that each represents."""
        values, weights, _ = np.concatenate([run.compute_rule() for run in self.runs], axis=1)
        exact = self.steps == self.dimension
        return values, np.ones_like(values) if exact else weights * self.dimension / self.probes

    def total(self, function: "Callable[[Array], Array]") -> Estimate:
        """Σ function(λ) over all eigenvalues. The error covers sampling and bias."""
        return estimate_spectral_sum(self.runs, function, self._reference_run)

    def total_effective_parameters(self, alpha: float = 1.0) -> Estimate:
        return self.total(lambda values: measures.compute_effective_dimension(values, alpha))

    def total_sane(
        self, epsilon: float = measures.SANE_EPSILON, reference: int = measures.SANE_REFERENCE
    ) -> Estimate:
        """Σ |λ| / (|λ| + ε·|λ|ₖ) over all eigenvalues, with k = `reference`."""
        # By interlacing, each run's k-th largest magnitude is a lower bound on the true one.
        regularizer = max(
            measures.compute_sane_regularizer(run.compute_rule()[0], epsilon, reference)
            for run in self.runs
        )
        return self.total(
            lambda values: measures.compute_effective_dimension(np.abs(values), regularizer)
        )

    def __repr__(self) -> str:
        return (
            f"Density ({self.probes} probes of {self.steps} steps, {self.mode} mode)\n"
            f"  total N_eff  {self.total_effective_parameters()}\n"
            f"  total SANE   {self.total_sane()}"
        )

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        from talweg.plots.spectra import plot_density

        return plot_density(*self.nodes(), ax=ax)


def density(
    operator: Curvature,
    steps: int = 100,
    probes: int = 4,
    *,
    seed: int = 0,
    progress: Progress | None = None,
) -> Density:
    """Estimate the spectrum's density, at `steps`·`probes` HVPs."""
    if probes < 2:
        raise InputError(f"probes must be at least 2 to estimate the error, got {probes}.")
    seeds = np.random.SeedSequence(seed).generate_state(probes).tolist()
    with operator.as_linear_operator(
        steps + 1, progress, steps * probes, split=True
    ) as linear_operator:
        result = sample_lanczos_runs(linear_operator, steps, seeds)
    return Density(
        result.runs,
        operator.shape[0],
        operator.mode,
        result.precision,
        result.method,
        result.reference,
    )
