"""The largest and smallest eigenvalues of a curvature matrix, with their vectors."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from talweg.curvature.operators import Curvature, Progress
from talweg.linalg.extremes import (
    compute_extreme_eigenpairs,
    count_useful_vectors,
    estimate_matvec_count,
)
from talweg.objective.state import Mode

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class Eigenpairs:
    """`values` descend, and `vectors` has a unit column for each. `residuals` are ‖Hv − λv‖.

    `precision` and `method` are those that the iterations used. The values and residuals are
    always from the operator's own HVP.
    """

    values: Tensor
    vectors: Tensor
    residuals: Tensor
    num_products: int
    mode: Mode
    layers: dict[str, slice]
    precision: str = "highest"
    method: str = "exact"

    def layer_shares(self, index: int = 0) -> dict[str, float]:
        """Each layer's fraction of one eigenvector's squared norm. For FSDP2, sum over ranks."""
        squares = self.vectors[:, index].square()
        shares = torch.stack([squares[span].sum() for span in self.layers.values()])
        return dict(zip(self.layers, shares.tolist(), strict=True))

    def __repr__(self) -> str:
        pairs = zip(self.values.tolist(), self.residuals.tolist(), strict=True)
        lines = [f"  {value:>12.6g}  residual {residual:.1e}" for value, residual in pairs]
        return "\n".join([f"Eigenpairs ({self.num_products} products, {self.mode} mode)", *lines])

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        from talweg.plots.spectra import plot_eigenvalues

        return plot_eigenvalues(self.values.cpu().numpy(), ax=ax)


def eigenpairs(
    operator: Curvature,
    top: int = 1,
    bottom: int = 0,
    *,
    tolerance: float = 1e-3,
    start: Tensor | None = None,
    trust_start: bool = False,
    max_products: int = 2000,
    seed: int = 0,
    progress: Progress | None = None,
) -> Eigenpairs:
    """The `top` largest and `bottom` smallest eigenpairs, repeated eigenvalues included.

    Each has ‖Hv − λv‖ ≤ `tolerance`·|λ|, which bounds the value's relative error. Values within
    `tolerance`·‖H‖ of zero are held to the same absolute error as one of that size.

    `start` is a vector, or several as columns, such as an earlier result's `vectors`. It may lack
    a direction that has since become the sharpest, so the rest of the space is then searched for
    one. `trust_start=True` skips that search, which is where a warm start saves the most.
    """
    layout = operator.layout(split=True)
    count = top + bottom
    expected = count if trust_start else estimate_matvec_count(count)
    with operator.as_linear_operator(
        count_useful_vectors(count), progress, split=True, expected=expected
    ) as linear_operator:
        if start is not None:
            start = layout.scatter(operator.as_vectors(start))
            start = start if start.ndim == 1 else start.sum(1)
        result = compute_extreme_eigenpairs(
            linear_operator,
            top,
            bottom,
            tolerance=tolerance,
            start=start,
            trust_start=trust_start,
            max_products=max_products,
            seed=seed,
        )
        vectors = layout.gather(result.vectors)
    values, residuals = (
        linear_operator.to_tensor(numbers) for numbers in (result.values, result.residuals)
    )
    return Eigenpairs(
        values,
        vectors,
        residuals,
        result.num_products,
        operator.mode,
        operator.layers,
        result.precision,
        result.method,
    )


def sharpness_by_layer(operator: Curvature, *, tolerance: float = 1e-3) -> dict[str, float]:
    """The largest eigenvalue of each layer's own block, with the other layers held fixed."""
    operator.release()
    return {
        name: float(eigenpairs(operator.block(name), tolerance=tolerance).values[0])
        for name in operator.layers
    }
