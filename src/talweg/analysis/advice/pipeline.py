"""`advise` as a pipeline: load, score, search, confirm, explain."""

from collections.abc import Iterable
from typing import Any

from talweg.analysis.advice.combiner import CheckpointCombiner
from talweg.analysis.advice.confirmation import confirm_finalists
from talweg.analysis.advice.ema_search import search_ema_lengths
from talweg.analysis.advice.evaluator import CandidateEvaluator
from talweg.analysis.advice.explanation import (
    compute_ablation,
    estimate_explanation_passes,
    explain_average,
)
from talweg.analysis.advice.loading import load_entries
from talweg.analysis.advice.progress import ProgressCallback, ProgressCounter
from talweg.analysis.advice.result import Advice, Criterion
from talweg.analysis.advice.scoring import Metric
from talweg.analysis.advice.search import (
    ECONOMICAL_SEARCH,
    EMA_SEARCH,
    THOROUGH_SEARCH,
    SearchBudget,
    score_entries,
    search_averages,
)
from talweg.analysis.advice.splits import ValidationSplits, count_batches, split_objective
from talweg.analysis.weights import restore_weights_on_exit
from talweg.distributed.fsdp import find_sharded_modules
from talweg.errors import CapacityError, DerivativeError, InputError, NonFiniteError
from talweg.objective import Objective
from talweg.storage.checkpoints import (
    Sources,
)

# From this size on, the search is economical and the explanation is computed only on request.
LARGE_PARAMETER_COUNT = 50_000_000


def advise(
    objective: Objective,
    checkpoints: Sources,
    *,
    batchnorm_data: Iterable[Any] | Objective | None = None,
    metric: Metric | None = None,
    by: Criterion = "loss",
    explain: bool | None = None,
    key: str | None = None,
    lora_rank: int | None = None,
    progress: ProgressCallback | None = None,
) -> Advice:
    """Say whether to average the checkpoints, and which, from the held-out `objective`.

    A surrogate fitted to the checkpoints' predictions ranks every trailing window, four decays and
    a greedy soup, and the best seven are measured on the selection split. The choice has the lowest
    loss over both splits, but is never an average that the confirmation split finds two errors
    worse, or one of different initialisations. From 50M parameters on, two averages are measured,
    and all checkpoints but the last and the best two are scored on half of the selection split.

    Given a snapshot directory, it tries the tracked lengths and twelve from 0.01 to 0.25 whose fit
    error is at most 2%, and chooses by the lowest loss, or with `by="metric"` the highest metric.

    `batchnorm_data` is training batches; without it, averages get their statistics from the inputs
    of the selection split. `metric(output, target)`, a mean over examples for which higher is
    better, is reported in place of accuracy. `lora_rank` truncates each average of LoRA adapters
    before it is measured.

    `explain` adds `explanation` and `ablation`, by default under 50M parameters. It takes 30 HVPs,
    one more for each checkpoint, and several copies of the model. Snapshots and truncated adapters
    have no explanation. The model's weights are restored from a copy, or from the newest checkpoint
    if that has them.
    """
    if find_sharded_modules(objective.model):
        raise InputError("advise needs the whole model on each rank, and this one is under FSDP.")
    if lora_rank is not None and lora_rank < 1:
        raise InputError(f"lora_rank must be at least 1, got {lora_rank}.")
    entries = load_entries(checkpoints, objective.model, key)
    is_ema = entries[0].relative_std is not None
    if by != "loss" and not (by == "metric" and is_ema):
        raise InputError(f"by must be 'loss', or for a snapshot directory 'metric', got {by!r}.")
    is_large = sum(p.numel() for p in objective.model.parameters()) >= LARGE_PARAMETER_COUNT
    budget = EMA_SEARCH if is_ema else ECONOMICAL_SEARCH if is_large else THOROUGH_SEARCH
    should_explain = not is_ema and (not is_large if explain is None else explain)

    with (
        objective.communicator.propagate_errors(),
        restore_weights_on_exit(objective.model, entries[-1].checkpoint),
    ):
        splits = split_objective(objective, halve_selection=budget.finalist_count is not None)
        batch_count = _estimate_batch_count(splits, len(entries), budget, should_explain)
        statistics_data = splits.selection if batchnorm_data is None else batchnorm_data
        evaluator = CandidateEvaluator(
            splits,
            CheckpointCombiner(objective, entries, statistics_data, lora_rank),
            metric,
            ProgressCounter(progress, batch_count),
            with_selection_metric=is_ema,
        )

        entries, notes = score_entries(evaluator, entries)
        if is_ema:
            finalists = search_ema_lengths(evaluator, entries, by)
        else:
            finalists = search_averages(evaluator, [entry.name for entry in entries], budget)
        confirmation = confirm_finalists(evaluator, finalists, by)

        explanation = ablation = None
        if should_explain:
            try:
                ablation = compute_ablation(evaluator)
                explanation = explain_average(evaluator, finalists, ablation)
            except (DerivativeError, CapacityError, InputError, NonFiniteError) as error:
                notes.append(f"There is no explanation. {error}")
        elif explain is None and not is_ema:
            notes.append("To explain a model of this size, pass --explain, or explain=True.")
        evaluator.progress.finish()
    return Advice(
        choice=confirmation.choice,
        average=finalists.average,
        best_single=finalists.best_single,
        last=finalists.last,
        candidates=finalists.candidates,
        loss=confirmation.loss,
        metric=confirmation.metric,
        related=finalists.related,
        names=[entry.name for entry in entries],
        examples=confirmation.example_counts,
        mode=objective.mode or "eval",
        notes=notes,
        explanation=explanation,
        ablation=ablation,
        ema_sweep=finalists.ema_sweep,
        by=by,
        checkpoints=[entry.source for entry in entries],
        _write=evaluator.combiner.write,
    )


def _estimate_batch_count(
    splits: ValidationSplits, checkpoint_count: int, budget: SearchBudget, should_explain: bool
) -> int:
    """Return about how many batches `advise` evaluates, counting an HVP as one evaluation."""
    first, *others = map(count_batches, splits.selection_parts)
    confirmation_passes = 3 + should_explain * estimate_explanation_passes(checkpoint_count)
    return (
        (checkpoint_count + budget.average_count) * first
        + ((budget.finalist_count or 0) + 1 + budget.average_count) * sum(others)
        + confirmation_passes * count_batches(splits.confirmation)
    )
