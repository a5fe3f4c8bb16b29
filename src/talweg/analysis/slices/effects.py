"""The sensitivity of each example's and class's predictions to a direction in weight space."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from talweg._pytree import collect_tensors
from talweg.analysis.slices.directions import normalize_directions
from talweg.analysis.slices.evaluation import (
    PADDING_LABEL,
    Array,
    Origin,
    check_positive,
    get_logits_and_labels,
    open_point_evaluator,
)
from talweg.curvature import Curvature
from talweg.errors import InputError, NonFiniteError
from talweg.objective import Evaluation
from talweg.objective.loaders import preserve_loader_state

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class Effects:
    """How fast predictions change along a unit direction.

    A classifier's predictions are its probabilities, with one for each token or pixel if the loss
    has. Any other model's are the rows of its output, and the fields about classes are None.
    """

    movement: Array
    """The norm of each prediction's derivative, in the order of the batches. 0 for padding."""
    labels: NDArray[np.int64] | None
    """The true class of each, or −1 for padding."""
    class_shifts: Array | None
    """The mean change of each class's probability. They sum to zero."""
    class_names: Sequence[str] | None
    mode: str

    @property
    def shares(self) -> Array:
        """Each example's fraction of the squared movement."""
        squares = self.movement**2
        return squares / (squares.sum() or 1)

    @property
    def class_shares(self) -> Array | None:
        """The fraction of the squared movement due to the examples of each class."""
        if self.labels is None or self.class_shifts is None:
            return None
        is_scored = self.labels != PADDING_LABEL
        sums = np.bincount(self.labels[is_scored], self.shares[is_scored], len(self.class_shifts))
        return sums.astype(np.float64)

    def most_moved(self, count: int = 10) -> list[int]:
        """The indices of the examples that move most."""
        return np.argsort(-self.movement, kind="stable")[:count].tolist()

    def class_name(self, label: int) -> str:
        return f"class {label}" if self.class_names is None else str(self.class_names[label])

    def __repr__(self) -> str:
        return f"Effects({len(self.movement)} examples, most on {self.most_moved(5)})"

    def plot(self, ax: Axes | None = None) -> Axes:
        from talweg.plots.slices import plot_class_shares, plot_concentration

        if (shares := self.class_shares) is None or self.class_shifts is None:
            return plot_concentration(self.shares, ax)
        top = np.argsort(-shares)[:10]
        names = [self.class_name(label) for label in top]
        return plot_class_shares(names, shares[top], self.class_shifts[top], ax)


def direction_effects(
    operator: Curvature,
    vector: Tensor,
    *,
    distance: float = 0.005,
    class_names: Sequence[str] | None = None,
) -> Effects:
    """Compare the predictions at `distance` to either side of the model, along `vector`.

    `vector` is over the parameters of `operator`, such as `pairs.vectors[:, 0]`. The result has
    each example's `movement`, `most_moved()`, `class_shares` and `class_shifts`.
    """
    check_positive("distance", distance)
    direction = normalize_directions(operator, vector).squeeze()
    if direction.ndim > 1:
        raise InputError("Pass one direction, such as pairs.vectors[:, 0].")
    movements, labels, shifts = [], [], []
    with open_point_evaluator(operator.objective, refresh=False) as evaluator:
        origin, objective = Origin(operator.parameters.values()), evaluator.objective
        with preserve_loader_state(objective.batches, objective.seed) as batches:
            for index, batch in enumerate(batches):
                predictions = []
                for step in (distance, -distance):
                    origin.displace(direction, step)
                    with objective.isolate_state(index):
                        predictions.append(_compute_predictions(objective.evaluate(batch)))
                (forward, classes), (backward, _) = predictions
                derivative = (forward - backward) / (2 * distance)
                if classes is not None:
                    derivative[classes == PADDING_LABEL] = 0
                    labels.append(classes.cpu().numpy())
                    shifts.append(derivative.sum(0).cpu().double().numpy())
                movements.append(derivative.norm(dim=1).cpu().double().numpy())
    if not movements:
        raise InputError("There is nothing to measure: the batches are empty.")
    movement = np.concatenate(movements)
    if not np.isfinite(movement).all():
        raise NonFiniteError("The model's output is not finite. Check the weights and the data.")
    if not labels:
        return Effects(movement, None, None, None, operator.mode)
    all_labels = np.concatenate(labels)
    class_shifts = np.sum(shifts, axis=0) / max((all_labels != PADDING_LABEL).sum(), 1)
    if class_names is not None and len(class_names) != len(class_shifts):
        raise InputError(f"There are {len(class_shifts)} classes, but {len(class_names)} names.")
    return Effects(movement, all_labels, class_shifts, class_names, operator.mode)


def _compute_predictions(evaluation: Evaluation) -> tuple[Tensor, Tensor | None]:
    if classified := get_logits_and_labels(evaluation):
        return classified[0].softmax(1), classified[1]
    outputs = [tensor for tensor in collect_tensors(evaluation.output) if tensor.ndim]
    if not outputs:
        raise InputError("The model returns only a loss, so there are no per-example predictions.")
    # A copy, because the output may be a view of a parameter that is about to change.
    return torch.clone(outputs[0].reshape(len(outputs[0]), -1)), None
