"""Scores of any weighted mean of the checkpoints, on either split."""

import numpy as np

from talweg.analysis.advice.combiner import CheckpointCombiner, Members
from talweg.analysis.advice.progress import ProgressCounter
from talweg.analysis.advice.result import Weights
from talweg.analysis.advice.scores import Scores
from talweg.analysis.advice.scoring import LossAndMetric, Metric, Scorer, concatenate_results
from talweg.analysis.advice.splits import ValidationSplits, create_confirmation_mask
from talweg.errors import InputError, NonFiniteError
from talweg.objective import Objective

# The fewest scored tokens or examples on which checkpoints are screened.
MIN_SCREENING_TERMS = 256


class NonFiniteLossError(NonFiniteError):
    """A candidate's held-out loss is NaN or infinite."""


class CandidateEvaluator:
    """Loads a candidate into the model and scores it. Each result is computed once."""

    def __init__(
        self,
        splits: ValidationSplits,
        combiner: CheckpointCombiner,
        metric: Metric | None,
        progress: ProgressCounter,
        *,
        with_selection_metric: bool,
    ) -> None:
        self.splits, self.combiner, self.progress = splits, combiner, progress
        name = getattr(metric, "__name__", "metric") if metric else "accuracy"
        self.metric_name = name.replace("<lambda>", "metric")
        self._scorers = {
            split: Scorer(
                split, metric, with_metric=with_selection_metric or split is splits.confirmation
            )
            for split in (*splits.selection_parts, splits.confirmation)
        }
        self._cache: dict[tuple[Objective, Members], LossAndMetric] = {}
        self._loaded: Members | None = None

    def load(self, weights: Weights) -> None:
        if (members := self.combiner.get_members(weights)) != self._loaded:
            self._loaded = None
            self.combiner.load(weights)
            self._loaded = members

    def score_screening(self, weights: Weights) -> Scores:
        """Score half of the selection split if it is halved and large enough; else all of it."""
        if len(self.splits.selection_parts) > 1:
            loss, _ = self.score_batches(self.splits.selection_parts[0], weights)
            if loss.counts.sum() >= MIN_SCREENING_TERMS:
                return loss
        return self.score_selection(weights)

    def score_selection(self, weights: Weights) -> Scores:
        return self.score_selection_with_metric(weights)[0]

    def score_selection_with_metric(self, weights: Weights) -> LossAndMetric:
        results = [self.score_batches(part, weights) for part in self.splits.selection_parts]
        return self._restrict(concatenate_results(results), is_confirmation=False)

    def score_confirmation(self, weights: Weights) -> LossAndMetric:
        result = self.score_batches(self.splits.confirmation, weights)
        return self._restrict(result, is_confirmation=True)

    def score_batches(self, split: Objective, weights: Weights) -> LossAndMetric:
        """Score every example in the batches of `split`, even if both splits share them."""
        members = self.combiner.get_members(weights)
        if (split, members) not in self._cache:
            self.load(weights)
            if (result := self._scorers[split].score_model(self.progress.advance)) is None:
                subject = members[0][0].name if len(members) == 1 else "an average"
                raise NonFiniteLossError(
                    f"The held-out loss of {subject} is not finite. Check the data for a NaN or "
                    "an infinity."
                )
            self._cache[split, members] = result
        return self._cache[split, members]

    def _restrict(self, result: LossAndMetric, *, is_confirmation: bool) -> LossAndMetric:
        def select(scores: Scores) -> Scores:
            return scores.select(create_confirmation_mask(len(scores.totals)) == is_confirmation)

        loss, metric = result
        if self.splits.selection is self.splits.confirmation:
            loss, metric = select(loss), metric and select(metric)
        if np.count_nonzero(loss.counts) < 2:
            raise InputError(
                "There are too few held-out examples for a selection and a confirmation split. "
                "A loss that is not a mean over examples needs at least eight batches."
            )
        return loss, metric
