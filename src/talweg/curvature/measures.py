"""Spectral sums, each defined by the contribution of one eigenvalue."""

import numpy as np

from talweg.errors import InputError
from talweg.linalg.lanczos import Array

SANE_EPSILON = 0.1
SANE_REFERENCE = 2


def compute_effective_dimension(eigenvalues: Array, regularizer: float) -> Array:
    """Return λ / (λ + regularizer) for each λ > 0, and 0 for the others.

    N_eff sums this over the signed eigenvalues, and SANE over their magnitudes.
    """
    if not regularizer >= 0:
        raise InputError(f"alpha must be non-negative, got {regularizer}.")
    is_positive = eigenvalues > 0
    return np.divide(
        eigenvalues, eigenvalues + regularizer, out=np.zeros(len(eigenvalues)), where=is_positive
    )


def compute_sane_regularizer(eigenvalues: Array, epsilon: float, reference: int) -> float:
    """Return ε·|λ|ₖ, where |λ|ₖ is the `reference`-th largest magnitude, or 0 if there is none."""
    if not epsilon >= 0:
        raise InputError(f"epsilon must be non-negative, got {epsilon}.")
    if reference < 1:
        raise InputError(f"reference must be at least 1 (the largest magnitude), got {reference}.")
    if reference > len(eigenvalues):
        return 0.0
    return epsilon * float(np.sort(np.abs(eigenvalues))[-reference])


def compute_sane(
    eigenvalues: Array, epsilon: float = SANE_EPSILON, reference: int = SANE_REFERENCE
) -> float:
    """Return Σ |λ| / (|λ| + ε·|λ|ₖ), with k = `reference`. `eigenvalues` may be in any order."""
    regularizer = compute_sane_regularizer(eigenvalues, epsilon, reference)
    return float(compute_effective_dimension(np.abs(eigenvalues), regularizer).sum())


def compression_bound(outliers: Array, scale: float) -> float:
    """Return ½ Σ log(1 + scale·λ)."""
    if scale <= 0:
        raise InputError(f"scale must be positive, got {scale}.")
    return float(np.log1p(scale * outliers).sum() / 2)
