"""The loss along lines from one solution: random rays, and eigenvectors of its curvature."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import scipy
import torch
from torch import Tensor

from talweg.analysis.slices.evaluation import (
    Array,
    BatchNormData,
    Origin,
    Progress,
    check_count,
    check_positive,
    open_point_evaluator,
    unpack_measurements,
)
from talweg.curvature import Curvature, Eigenpairs
from talweg.errors import InputError, NonFiniteError
from talweg.linalg.estimate import Estimate, estimate_mean
from talweg.objective import Objective
from talweg.storage.checkpoints import Source, load_weights

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The most doublings or halvings of the initial guess when bracketing a ray's width.
_MAX_BRACKETING_STEPS = 20


@dataclass(frozen=True, eq=False, repr=False)
class Rays:
    """`losses` has a row for each ray, and a column for each of `distances`."""

    distances: Array
    losses: Array
    errors: Array | None
    widths: Array
    """Along each ray, the distance at which the loss has risen by `rise`. Infinite if never."""
    rise: float
    mode: str

    @property
    def width(self) -> Estimate:
        """The mean of `widths`."""
        bounded = np.isfinite(self.widths).all()
        return estimate_mean(self.widths) if bounded else Estimate(math.inf, math.inf)

    def __repr__(self) -> str:
        return f"Rays(width={self.width}, for a rise of {self.rise:g}, mode={self.mode!r})"

    def plot(self, ax: Axes | None = None, *, errors: bool = False) -> Axes:
        from talweg.plots.slices import plot_rays, select_metric

        values, label = select_metric(self.losses, self.errors, errors)
        return plot_rays(self.distances, values, label, self.width.value, ax)


@dataclass(frozen=True, eq=False, repr=False)
class Eigenlines:
    """`losses` has a row for each of the eigenvalues `values`, at the signed `distances`."""

    distances: Array
    losses: Array
    errors: Array | None
    values: Array
    predicted: Array
    """L + t·gᵀv + ½·λ·t², in the shape of `losses`."""
    mode: str

    def __repr__(self) -> str:
        return f"Eigenlines({len(self.values)} lines, to ±{self.distances[-1]:.3g})"

    def plot(self, ax: Axes | None = None) -> Axes:
        from talweg.plots.slices import plot_eigenlines

        return plot_eigenlines(self.distances, self.losses, self.predicted, self.values, ax)


def rays(
    objective: Objective,
    solution: Source | None = None,
    *,
    count: int = 10,
    rise: float = 0.1,
    distance: float | None = None,
    points: int = 11,
    seed: int = 0,
    batchnorm_data: BatchNormData = None,
    progress: Progress = None,
) -> Rays:
    """The loss along `count` random unit directions from `solution`, or from the model as it is.

    The result's `width` is the mean distance at which the loss has risen by `rise`, solved to 1%
    independently of `points`. The rays extend to `distance`, by default 1.5 widths.
    BatchNorm is refreshed as in `segment`.
    """
    check_count("count", count, 2)
    check_count("points", points, 2)
    check_positive("rise", rise)
    check_positive("distance", distance)
    seeds = np.random.SeedSequence(seed).generate_state(count).tolist()
    with open_point_evaluator(objective, batchnorm_data, progress) as evaluator:
        if solution is not None:
            load_weights(evaluator.model, solution)
        origin = Origin(p for p in evaluator.model.parameters() if p.requires_grad)
        center = evaluator.evaluate()
        if not math.isfinite(center[0]):
            raise NonFiniteError("The loss of the solution is not finite.")

        # Regenerated when needed, because each is as large as the model.
        @functools.lru_cache(maxsize=1)
        def sample_direction(ray: int) -> Tensor:
            generator = torch.Generator().manual_seed(seeds[ray])
            samples = torch.randn(len(origin.weights), generator=generator).to(origin.weights)
            # A float32 norm loses digits on a large model, and a pairwise sum does not.
            return samples.div_(samples.square().sum().sqrt())

        def evaluate_ray(ray: int, step: float) -> tuple[float, float]:
            origin.displace(sample_direction(ray), step)
            return evaluator.evaluate()

        def compute_excess(ray: int, step: float) -> float:
            return min((evaluate_ray(ray, step)[0] - center[0]) / rise - 1, 1e6)

        # Far below the weights' norm, so that bracketing finds the nearest crossing.
        guess, roots = float(origin.weights.norm()) / 64 or 1.0, []
        for ray in range(count):
            roots.append(_find_root(functools.partial(compute_excess, ray), guess))
            guess = min((width / 1.5 for width in roots if 0 < width < math.inf), default=guess)
        widths = np.array(roots)
        if distance is None:
            bounded = widths[np.isfinite(widths)]
            distance = 1.5 * float(np.median(bounded)) if len(bounded) else 64 * guess
        distances = np.linspace(0, distance, points)
        measurements = [
            [center, *(evaluate_ray(ray, t) for t in distances[1:])] for ray in range(count)
        ]
    return Rays(
        distances, *unpack_measurements(measurements), widths, rise, objective.mode or "eval"
    )


def _find_root(excess: Callable[[float], float], guess: float) -> float:
    """Return a distance at which `excess`, which is negative at 0, changes sign."""
    excess = functools.cache(excess)
    factor = 2 if excess(guess) < 0 else 0.5
    for _ in range(_MAX_BRACKETING_STEPS):
        previous, guess = guess, guess * factor
        if (excess(previous) < 0) != (excess(guess) < 0):
            return scipy.optimize.brentq(excess, previous, guess, xtol=0.005 * min(previous, guess))
    return math.inf if factor == 2 else 0.0


def eigenlines(
    operator: Curvature,
    pairs: Eigenpairs,
    *,
    distance: float | None = None,
    points: int = 21,
    batchnorm_data: BatchNormData = None,
    progress: Progress = None,
) -> Eigenlines:
    """The loss to either side of the model along each eigenvector, beside its parabola.

    By default the lines extend until the sharpest parabola has doubled the loss. BatchNorm
    statistics stay as `operator` has them, unless `batchnorm_data` is given.
    """
    check_count("points", points, 3)
    check_positive("distance", distance)
    vectors = normalize_directions(operator, pairs.vectors).T
    values = pairs.values.cpu().double().numpy()
    loss, slopes = operator.loss(), (vectors @ operator.gradient()).cpu().double().numpy()
    if distance is None:
        max_curvature = np.abs(values).max()
        distance = math.sqrt(2 * abs(loss) / max_curvature) if loss and max_curvature else 1.0
    distances = np.linspace(-distance, distance, points)
    predicted = loss + np.outer(slopes, distances) + np.outer(values, distances**2) / 2
    refresh = batchnorm_data is not None
    with open_point_evaluator(
        operator.objective, batchnorm_data, progress, refresh=refresh
    ) as evaluator:
        origin, evaluator.total = Origin(operator.parameters.values()), predicted.size

        def evaluate_line(vector: Tensor, step: float) -> tuple[float, float]:
            origin.displace(vector, step)
            return evaluator.evaluate()

        measurements = [[evaluate_line(vector, step) for step in distances] for vector in vectors]
    return Eigenlines(
        distances, *unpack_measurements(measurements), values, predicted, operator.mode
    )


def normalize_directions(operator: Curvature, vectors: Tensor) -> Tensor:
    """Check a vector, or a matrix of column vectors, against `operator` and normalize it."""
    if not isinstance(operator, Curvature):
        raise InputError("The first argument must be the vectors' Hessian or GaussNewton.")
    if vectors.shape[:1] != operator.shape[:1]:
        raise InputError(
            f"The vectors have shape {tuple(vectors.shape)}, but the operator {operator.shape}."
        )
    vectors = vectors.detach().to(operator.device, operator.dtype)
    normalized = vectors / vectors.norm(dim=0)
    if not normalized.isfinite().all():
        raise InputError("A direction must be finite, and not zero.")
    return normalized
