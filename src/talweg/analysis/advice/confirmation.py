"""The finalists' loss and metric on data that did not select them, and the final choice."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from talweg.analysis.advice.evaluator import CandidateEvaluator
from talweg.analysis.advice.result import Candidate, Criterion, Outcome
from talweg.analysis.advice.scores import Array, Scores
from talweg.analysis.advice.search import Finalists


@dataclass(frozen=True)
class Confirmation:
    choice: Candidate
    loss: Outcome
    metric: Outcome | None
    example_counts: tuple[int, int]
    """The sizes of the selection and the confirmation split."""


def confirm_finalists(
    evaluator: CandidateEvaluator, finalists: Finalists, by: Criterion
) -> Confirmation:
    """Choose the best finalist over both splits. The confirmation split can reject the average."""
    candidates = finalists.average, finalists.best_single, finalists.last
    losses, metrics = zip(
        *(evaluator.score_confirmation(c.weights) for c in candidates), strict=True
    )
    selection_losses, selection_metrics = zip(
        *(evaluator.score_selection_with_metric(c.weights) for c in candidates), strict=True
    )
    loss = _create_outcome("loss", losses, higher_is_better=False)
    metric = None
    if all(metrics):
        metric = _create_outcome(evaluator.metric_name, metrics, higher_is_better=True)

    if by == "metric" and metric:
        outcome, costs = metric, -_pool_totals(selection_metrics, metrics)
    else:
        outcome, costs = loss, _pool_totals(selection_losses, losses)
    gains = outcome.gain, outcome.gain_over_last
    if not finalists.related or any(gain.value <= -2 * gain.error for gain in gains):
        costs[0] = np.inf
    # In reverse order, so that a tie goes to a single checkpoint.
    choice = candidates[::-1][int(costs[::-1].argmin())]
    example_counts = len(selection_losses[0].totals), len(losses[0].totals)
    return Confirmation(choice, loss, metric, example_counts)


def _pool_totals(*splits: Sequence[Scores]) -> Array:
    return np.sum([[scores.totals.sum() for scores in split] for split in splits], axis=0)


def _create_outcome(name: str, scores: Sequence[Scores], *, higher_is_better: bool) -> Outcome:
    average, best_single, last = scores
    gain, gain_over_last = (
        average.estimate_difference(baseline)
        if higher_is_better
        else baseline.estimate_difference(average)
        for baseline in (best_single, last)
    )
    return Outcome(name, average.mean, best_single.mean, last.mean, gain, gain_over_last)
