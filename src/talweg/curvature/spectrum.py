"""The spectrum as the literature measures it: the Ritz values of one Lanczos run."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from talweg.curvature import measures
from talweg.curvature.operators import Curvature, Progress
from talweg.linalg.lanczos import Array
from talweg.linalg.quadrature import run_lanczos
from talweg.objective.state import Mode

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class Spectrum:
    """Ritz `values`, descending. Each lies within its entry of `residuals` of an eigenvalue.

    Sums over them grow with `steps`, so compare them only between runs of equal steps.
    """

    values: Array
    weights: Array
    """The fraction of all eigenvalues that each value represents."""
    residuals: Array
    steps: int
    mode: Mode
    precision: str = "highest"
    """What the later steps used, as is `method`. `residuals` include its error."""
    method: str = "exact"

    @property
    def sharpness(self) -> float:
        return float(self.values[0])

    @property
    def most_negative(self) -> float:
        """The smallest value."""
        return float(self.values[-1])

    @property
    def bulk_width(self) -> float:
        return abs(self.most_negative)

    @property
    def outliers(self) -> Array:
        return self.values[self.values > self.bulk_width]

    @property
    def bulk(self) -> Array:
        return self.values[self.values <= self.bulk_width]

    def effective_parameters(self, alpha: float = 1.0) -> float:
        """N_eff = Σ λ / (λ + α), over the positive values."""
        return float(measures.compute_effective_dimension(self.values, alpha).sum())

    def sane(
        self, epsilon: float = measures.SANE_EPSILON, reference: int = measures.SANE_REFERENCE
    ) -> float:
        """SANE = Σ |λ| / (|λ| + ε·|λ|ₖ), where |λ|ₖ is the `reference`-th largest magnitude."""
        return measures.compute_sane(self.values, epsilon, reference)

    def compression_bound(self, scale: float = 1.0) -> float:
        """M = ½ Σ log(1 + scale·λ), over the outliers."""
        return measures.compression_bound(self.outliers, scale)

    def __repr__(self) -> str:
        return (
            f"Spectrum ({self.steps} Lanczos steps, {self.mode} mode)\n"
            f"  sharpness      {self.sharpness:.5g}\n"
            f"  most negative  {self.most_negative:.5g}\n"
            f"  outliers       {len(self.outliers)}\n"
            f"  N_eff          {self.effective_parameters():.4g}\n"
            f"  SANE           {self.sane():.4g}"
        )

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        from talweg.plots.spectra import plot_eigenvalues

        return plot_eigenvalues(self.values, self.bulk_width, ax=ax)


def spectrum(
    operator: Curvature, steps: int = 100, *, seed: int = 0, progress: Progress | None = None
) -> Spectrum:
    """One reorthogonalized Lanczos run. With no more parameters than `steps` it is exact."""
    with operator.as_linear_operator(steps + 1, progress, steps, split=True) as linear_operator:
        result = run_lanczos(linear_operator, steps, seed)
    values, weights, residuals = result.runs[0].compute_rule()
    return Spectrum(
        values, weights, residuals, len(values), operator.mode, result.precision, result.method
    )
