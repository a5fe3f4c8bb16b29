"""A surrogate for the loss of any weighted mean, from one pass for each checkpoint.

To second order, an average's loss is its checkpoints' mean loss less ½ tr(HΣ). For cross-entropy
that term is twice the variance of √probability across the checkpoints, summed over the classes.
For a squared error it is the variance of an example's √loss, which serves for other losses too.
The factor is refitted to each candidate that is measured.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from talweg.analysis.advice.result import Weights
from talweg.analysis.advice.scores import Array, Scores


class SurrogateModel:
    def __init__(self, checkpoint_scores: Sequence[Scores]) -> None:
        self.checkpoint_losses = np.array([scores.mean for scores in checkpoint_scores])
        features, term_count, self._prior_factor = _stack_features(checkpoint_scores)
        features -= features[self.checkpoint_losses.argmin()].clone()
        self._gram = (features @ features.T).double().numpy() / term_count
        self.measured_losses: dict[Weights, float] = {}

    def predict_losses(self, candidates: Sequence[Weights]) -> Array:
        weights = np.array(candidates)
        gains = self._interpolate_factor(weights) * self._compute_variance(weights)
        return weights @ self.checkpoint_losses - gains

    def _compute_variance(self, weights: Array) -> Array:
        return weights @ self._gram.diagonal() - self._compute_squared_norm(weights)

    def _compute_squared_norm(self, vectors: Array) -> Array:
        return ((vectors @ self._gram) * vectors).sum(-1)

    def _interpolate_factor(self, weights: Array) -> Array | float:
        """Inverse-distance weighting of the factors of the measured candidates."""
        if not self.measured_losses:
            return self._prior_factor
        measured = np.array(list(self.measured_losses))
        gains = measured @ self.checkpoint_losses - list(self.measured_losses.values())
        factors = gains / self._compute_variance(measured).clip(1e-30)
        proximity = self._compute_squared_norm(measured - weights[:, None]).clip(1e-30) ** -2
        return proximity @ factors / proximity.sum(1)


def _stack_features(checkpoint_scores: Sequence[Scores]) -> tuple[Tensor, float, float]:
    """Return a row for each checkpoint, the number of terms in a row, and the prior factor."""
    first = checkpoint_scores[0]
    if sketches := [s.sketch for s in checkpoint_scores if s.sketch is not None]:
        return torch.from_numpy(np.stack(sketches)), float(first.counts.sum()), 2.0
    if predictions := [
        s.predictions.ravel() for s in checkpoint_scores if s.predictions is not None
    ]:
        return torch.from_numpy(np.stack(predictions)).sqrt_(), len(first.totals), 2.0
    terms = torch.from_numpy(np.stack([scores.terms for scores in checkpoint_scores]))
    return terms.sub_(min(float(terms.min()), 0)).sqrt_(), terms.shape[1], 1.5
