"""Choosing the length of a post-hoc EMA on the selection split."""

from collections.abc import Sequence

import numpy as np

from talweg.analysis.advice.evaluator import CandidateEvaluator
from talweg.analysis.advice.loading import Entry
from talweg.analysis.advice.result import Candidate, Criterion, EMASweep, Kind
from talweg.analysis.advice.search import Finalists, create_uniform_weights
from talweg.errors import InputError


def search_ema_lengths(
    evaluator: CandidateEvaluator, entries: Sequence[Entry], by: Criterion
) -> Finalists:
    """Select the lowest loss or the highest metric. The last entry is the unaveraged weights."""
    if entries[-1].relative_std is not None:
        raise InputError("The held-out loss of the run's last weights is not finite.")
    candidates, metrics = [], []
    for index, entry in enumerate(entries):
        weights = create_uniform_weights([index], len(entries))
        loss, metric = evaluator.score_selection_with_metric(weights)
        kind: Kind = "single" if entry.relative_std is None else "ema"
        candidates.append(Candidate(entry.name, kind, weights, loss.mean, True, entry.relative_std))
        metrics += [metric.mean] if metric else []
    *emas, last = candidates
    losses = [ema.loss for ema in emas]
    if by == "loss":
        best = emas[int(np.argmin(losses))]
    elif metrics:
        # Accuracies often tie, and then the loss decides.
        best = emas[int(np.lexsort((losses, np.negative(metrics[:-1])))[0])]
    else:
        raise InputError("by='metric' needs a classification loss, or metric=(output, target).")
    sweep = EMASweep(
        relative_stds=[ema.relative_std for ema in emas if ema.relative_std is not None],
        losses=losses,
        last_loss=last.loss,
        metric_name=evaluator.metric_name if metrics else None,
        metrics=metrics[:-1] or None,
        last_metric=metrics[-1] if metrics else None,
    )
    return Finalists(best, last, last, candidates, related=True, ema_sweep=sweep)
