"""The segment between two solutions, and the plane through three."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor, nn

from talweg.analysis.slices.evaluation import (
    Array,
    BatchNormData,
    Progress,
    check_count,
    find_model_derived_state,
    open_point_evaluator,
    unpack_measurements,
)
from talweg.errors import InputError, NonFiniteError
from talweg.objective import Objective
from talweg.storage.checkpoints import Source, open_checkpoint, read_state
from talweg.storage.checkpoints.loading import collect_model_tensors

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class Segment:
    """The loss at (1 − t)·a + t·b, for each t in `positions`."""

    positions: Array
    losses: Array
    errors: Array | None
    """The error rate, if the model is a classifier."""
    length: float
    names: tuple[str, ...]
    mode: str

    @property
    def chord(self) -> Array:
        """The straight line through the losses of the two solutions."""
        first, second = self.losses[np.isin(self.positions, (0, 1))]
        return (1 - self.positions) * first + self.positions * second

    @property
    def between(self) -> np.ndarray:
        return (self.positions >= 0) & (self.positions <= 1)

    @property
    def barrier(self) -> float:
        """The maximum of the loss above the chord, between the two solutions."""
        return float((self.losses - self.chord)[self.between].max())

    def __repr__(self) -> str:
        return f"Segment(length={self.length:.4g}, barrier={self.barrier:.4g}, mode={self.mode!r})"

    def plot(self, ax: Axes | None = None, *, errors: bool = False) -> Axes:
        from talweg.plots.slices import plot_segment, select_metric

        values, label = select_metric(self.losses, self.errors, errors)
        return plot_segment(self.positions, self.length, values, label, self.names, ax)


@dataclass(frozen=True, eq=False, repr=False)
class Plane:
    """`losses[i, j]` is the loss at (`x[j]`, `y[i]`). Distances are those of weight space."""

    x: Array
    y: Array
    losses: Array
    errors: Array | None
    corners: Array
    """The (x, y) of each solution. The first is the origin, and the second is on the x axis."""
    corner_losses: Array
    mean_loss: float
    """The loss at the mean of the three solutions."""
    names: tuple[str, ...]
    mode: str

    def __repr__(self) -> str:
        corners = ", ".join(f"{loss:.4g}" for loss in self.corner_losses)
        return f"Plane(losses {corners}; at their mean {self.mean_loss:.4g}, mode={self.mode!r})"

    def plot(self, ax: Axes | None = None, *, errors: bool = False) -> Axes:
        from talweg.plots.slices import plot_plane, select_metric

        values, label = select_metric(self.losses, self.errors, errors)
        return plot_plane(self.x, self.y, values, label, self.corners, self.names, ax)


def segment(
    objective: Objective,
    a: Source,
    b: Source,
    *,
    points: int = 21,
    margin: float = 0.25,
    batchnorm_data: BatchNormData = None,
    progress: Progress = None,
) -> Segment:
    """The loss at `points` positions from `a` to `b`, and `margin` of their distance past each.

    A solution is a checkpoint, a state dict or a model. BatchNorm statistics are recomputed at
    each position from `batchnorm_data`, or else from the objective's own batches. Spectral-norm
    vectors are recomputed too. Masks, quantisation scales and counters are the nearest solution's,
    and quantised weights that differ are refused. Between adapters, the factors are interpolated.

    The result has `losses`, a classifier's `errors`, `length`, `plot()`, and `barrier`: the highest
    rise above the chord.
    """
    check_count("points", points, 3)
    _check_margin(margin)
    margin_count = round(margin * (points - 1))
    positions = np.arange(-margin_count, points + margin_count) / (points - 1)
    with open_point_evaluator(objective, batchnorm_data, progress) as evaluator:
        span, evaluator.total = _AffineSpan(evaluator.model, [a, b]), len(positions)
        length, measurements = math.sqrt(span.compute_gram()[0, 0]), []
        for position in positions:
            span.load([1 - position, position])
            measurements.append(evaluator.evaluate())
    losses, errors = unpack_measurements(measurements)
    span.check_finite(losses[np.isin(positions, (0, 1))])
    return Segment(positions, losses, errors, length, span.names, objective.mode or "eval")


def plane(
    objective: Objective,
    a: Source,
    b: Source,
    c: Source,
    *,
    points: int = 15,
    margin: float = 0.25,
    batchnorm_data: BatchNormData = None,
    progress: Progress = None,
) -> Plane:
    """The loss on a grid of `points` by `points` around three solutions. See `segment`.

    The result also has `corner_losses` and `mean_loss`.
    """
    check_count("points", points, 2)
    _check_margin(margin)
    with open_point_evaluator(objective, batchnorm_data, progress) as evaluator:
        span, evaluator.total = _AffineSpan(evaluator.model, [a, b, c]), points**2 + 4
        gram = span.compute_gram()
        if not np.linalg.det(gram) > 1e-8 * gram[0, 0] * gram[1, 1]:
            raise InputError("The three solutions lie on one line, so use segment.")
        # Its rows are b − a and c − a, in orthonormal coordinates of their plane.
        edges = np.linalg.cholesky(gram)
        corners = np.vstack([np.zeros(2), edges])
        padding = margin * np.ptp(corners, axis=0)
        x, y = np.linspace(corners.min(0) - padding, corners.max(0) + padding, points).T

        def evaluate_combination(coefficients: Sequence[float]) -> tuple[float, float]:
            span.load(coefficients)
            return evaluator.evaluate()

        def evaluate_point(*coordinates: float) -> tuple[float, float]:
            weight_b, weight_c = np.linalg.solve(edges.T, coordinates)
            return evaluate_combination([1 - weight_b - weight_c, weight_b, weight_c])

        corner_losses = np.array(
            [evaluate_combination(coefficients)[0] for coefficients in np.eye(3).tolist()]
        )
        span.check_finite(corner_losses)
        mean_loss, _ = evaluate_combination([1 / 3] * 3)
        losses, errors = unpack_measurements([[evaluate_point(u, v) for u in x] for v in y])
    mode = objective.mode or "eval"
    return Plane(x, y, losses, errors, corners, corner_losses, mean_loss, span.names, mode)


def _check_margin(margin: float) -> None:
    if not 0 <= margin <= 10:
        raise InputError(f"margin must be from 0 to 10, got {margin}.")


class _AffineSpan:
    """Affine combinations of some solutions. Only the tensors that differ are stored."""

    def __init__(self, model: nn.Module, sources: Sequence[Source]) -> None:
        opened = [open_checkpoint(source) for source in sources]
        paths = [checkpoint.path for checkpoint in opened]
        self.names = tuple(path.name if path else "abc"[i] for i, path in enumerate(paths))
        if len(set(self.names)) < len(self.names):
            self.names = tuple("abc"[: len(paths)])
        states = [read_state(model, checkpoint) for checkpoint in opened]
        derived_state = find_model_derived_state(model)
        self._differing: list[tuple[Tensor, list[Tensor]]] = []
        # Masks, scales and counters have no meaningful interpolation.
        self._nearest: list[tuple[Tensor, list[Tensor]]] = []
        # A tied tensor counts once.
        for name, target in {
            id(t): (n, t) for n, t in collect_model_tensors(model).items()
        }.values():
            # An adapter covers only part of the model. And a solution may be the model itself.
            values = [s.get(name, target).to("cpu", target.dtype, copy=True) for s in states]
            if all(value.equal(values[0]) for value in values[1:]):
                target.copy_(values[0])
            elif name in derived_state.quantized:
                raise InputError(
                    f"The solutions differ in {name!r}, which is quantised and cannot be "
                    "interpolated. Use the checkpoints from before quantisation."
                )
            elif name in derived_state.names or not target.is_floating_point():
                self._nearest.append((target, values))
            else:
                self._differing.append((target, values))

    def load(self, coefficients: Sequence[float]) -> None:
        # Statistics are not extrapolated: a variance could turn negative.
        convex = np.clip(coefficients, 0, None) / np.clip(coefficients, 0, None).sum()
        for target, values in self._nearest:
            target.copy_(values[int(np.argmax(coefficients))])
        for target, values in self._differing:
            weights = coefficients if isinstance(target, nn.Parameter) else convex.tolist()
            target.zero_()
            for value, weight in zip(values, weights, strict=True):
                target.add_(value.to(target.device), alpha=weight)

    def compute_gram(self) -> Array:
        """Return the inner products of the other solutions' displacements from the first."""
        gram = np.zeros((len(self.names) - 1,) * 2)
        for target, (first, *others) in self._differing:
            if isinstance(target, nn.Parameter):
                edges = np.stack([(other.double() - first).flatten().numpy() for other in others])
                gram += edges @ edges.T
        if not np.isfinite(gram).all():
            raise NonFiniteError("One of the solutions has a NaN or an infinity in its weights.")
        return gram

    def check_finite(self, losses: Array) -> None:
        for name, loss in zip(self.names, losses, strict=True):
            if not math.isfinite(loss):
                raise NonFiniteError(f"The loss of the solution {name!r} is not finite.")
