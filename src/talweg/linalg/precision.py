"""Choosing among an operator's approximations, and respecting the noise of its own matvec."""

from collections.abc import Callable

from torch import Tensor

from talweg.errors import ConvergenceError, DerivativeError, NonFiniteError
from talweg.linalg.operator import Approximation, LinearOperator

# An approximation that raises one of these is skipped. The operator's own matvec then decides.
APPROXIMATION_ERRORS = (ConvergenceError, DerivativeError, NonFiniteError)


def rank_approximations(
    operator: LinearOperator, matvec_count: float, overhead: Callable[[Approximation], float]
) -> list[LinearOperator]:
    """Return the approximations that reduce the cost of `matvec_count` matvecs, best first.

    `overhead` gives the cost of verifying one, in units of the operator's own matvec.
    """

    def compute_saving(approximation: Approximation) -> float:
        saving = matvec_count * (1 - approximation.relative_cost)
        return saving - approximation.switch_cost - overhead(approximation)

    if operator.is_approximation_requested and matvec_count > 0:
        return list(map(operator.with_approximation, operator.approximations))
    ranked = sorted(operator.approximations, key=compute_saving, reverse=True)
    return [operator.with_approximation(each) for each in ranked if compute_saving(each) > 0]


def measure_relative_error(operator: LinearOperator, vector: Tensor, expected: Tensor) -> float:
    """Return ‖Ãv − Av‖/‖Av‖, given Av as `expected`. It is not finite if Ãv is not."""
    return float(operator.norm(operator.matvec(vector).sub_(expected)) / operator.norm(expected))


def check_noise_floor(operator: LinearOperator, tolerance: float, noise_floor: float) -> None:
    """Raise if `tolerance` is below `noise_floor`, the best that the operator's matvec allows."""
    if tolerance < noise_floor:
        raise ConvergenceError(
            f"tolerance={tolerance:g} is below the noise floor of about {noise_floor:.2g} that "
            f"precision={operator.precision!r} and method={operator.method!r} have. Pass a "
            'tolerance above that floor, or use method="exact".'
        )
