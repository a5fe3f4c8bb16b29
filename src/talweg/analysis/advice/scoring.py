"""Decomposing an objective's loss and a metric into per-example scores."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from talweg._pytree import map_tensors
from talweg.analysis.advice.scores import MAX_TERMS_PER_EXAMPLE, Array, BatchTerms, Scores
from talweg.analysis.advice.sketch import sketch_predictions, split_scored_rows
from talweg.errors import InputError
from talweg.objective import Evaluation, Objective
from talweg.objective.batches import count_examples
from talweg.objective.counting import LossCall

Metric = Callable[[Any, Any], Any]
LossAndMetric = tuple[Scores, Scores | None]
Decomposer = Callable[[Evaluation], BatchTerms]

_MAX_TRANSPOSED_CLASSES = 32


class Scorer:
    """Scores the current weights of an objective's model, always on the same examples."""

    def __init__(self, objective: Objective, metric: Metric | None, *, with_metric: bool) -> None:
        self.objective = objective
        compute_metric = partial(_compute_user_metric, metric) if metric else _compute_accuracy
        self._compute_metric = compute_metric if with_metric else None
        self._decomposers: dict[int, Decomposer] = {}

    def score_model(self, on_batch: Callable[[], None] = lambda: None) -> LossAndMetric | None:
        """Return the loss and the metric, or None if the loss is not finite."""
        local_results: list[LossAndMetric] | None
        try:
            local_results = list(self._score_batches(on_batch))
        except _NonFiniteBatchError:
            local_results = None
        gathered = self.objective.communicator.all_gather_object(local_results)
        if None in gathered:
            return None
        results = [result for rank_results in gathered for result in rank_results or ()]
        if not results:
            raise InputError("The held-out batches are empty, or hold too little besides padding.")
        return concatenate_results(results)

    def _score_batches(self, on_batch: Callable[[], None]) -> Iterator[LossAndMetric]:
        for index, batch in enumerate(self.objective.batches):
            if result := self._score_batch(index, batch):
                yield result
            on_batch()

    @torch.no_grad()
    def _score_batch(self, index: int, batch: Any) -> LossAndMetric | None:
        """A function of its own, so that the logits are freed before the next batch runs."""
        with self.objective.isolate_state(index):
            evaluation = self.objective.evaluate(batch)
        if not evaluation.count:
            return None
        if not math.isfinite(evaluation.loss):
            raise _NonFiniteBatchError
        loss = Scores.from_batches([self._decompose_loss(index, evaluation)], evaluation.summed)
        metric = self._compute_metric(evaluation) if self._compute_metric else None
        return _attach_predictions(loss, evaluation), metric and Scores.from_batches([metric])

    def _decompose_loss(self, index: int, evaluation: Evaluation) -> BatchTerms:
        """Use the finest decomposition that sums to the batch's loss, and reuse it from then on."""
        total = _compute_total(evaluation)
        if index in self._decomposers:
            terms, counts = self._decomposers[index](evaluation)
            if math.isclose(terms.sum(), total, rel_tol=1e-6):
                return terms, counts
            # An auxiliary term can be negligible at the first weights and not at later ones.
            remainder = (total - terms.sum()) * counts / counts.sum()
            return terms + remainder[:, None] / terms.shape[1], counts
        for create_decomposer in (
            _create_term_decomposer,
            partial(_create_example_decomposer, self.objective.loss),
            _create_batch_decomposer,
        ):
            if decompose := create_decomposer(evaluation):
                terms, counts = decompose(evaluation)
                if math.isclose(terms.sum(), total, rel_tol=1e-4):
                    self._decomposers[index] = decompose
                    break
        return terms, counts


class _NonFiniteBatchError(Exception):
    """Ends a rank's pass over its batches early."""


def concatenate_results(results: Sequence[LossAndMetric]) -> LossAndMetric:
    losses, metrics = zip(*results, strict=True)
    return Scores.concatenate(losses), Scores.concatenate(metrics) if all(metrics) else None


def _compute_total(evaluation: Evaluation) -> float:
    return evaluation.weight * float(evaluation.loss)


def _create_term_decomposer(first: Evaluation) -> Decomposer | None:
    """Call torch's loss function again with `reduction="none"`."""
    if (call := _get_main_call(first)) is None or not call.count():
        return None

    def compute_terms(evaluation: Evaluation) -> Array:
        return _group_by_example(_compute_unreduced_loss(evaluation.loss_calls[0]), evaluation)

    if (labels := _get_labels(call)) is None:
        counts = np.ones(len(compute_terms(first)))
    else:
        term_weights = labels != call.arguments["ignore_index"]
        if (class_weights := call.arguments["weight"]) is not None:
            term_weights = class_weights[labels * term_weights] * term_weights
        counts = _group_by_example(term_weights, first).sum(1)
    counts *= first.count / counts.sum()
    scale = first.count / call.count() if call.reduction == "mean" else 1.0
    return lambda evaluation: (scale * compute_terms(evaluation), counts)


def _create_example_decomposer(loss: Metric | None, first: Evaluation) -> Decomposer | None:
    if loss is None or (values := _apply_per_example(loss, first)) is None:
        return None
    counts = np.full(len(values), first.count / len(values))
    scale = np.ones_like(counts) if first.summed else counts
    return lambda evaluation: (
        (scale * np.array(_apply_per_example(loss, evaluation)))[:, None],
        counts,
    )


def _create_batch_decomposer(first: Evaluation) -> Decomposer:
    counts = np.array([first.count], dtype=np.float64)
    return lambda evaluation: (np.array([[_compute_total(evaluation)]]), counts)


def _get_main_call(evaluation: Evaluation) -> LossCall | None:
    calls = evaluation.loss_calls
    return calls[0] if len(calls) == 1 and calls[0].reduction in ("mean", "sum") else None


def _get_labels(call: LossCall) -> Tensor | None:
    target = call.arguments["target"]
    has_classes = call.function in (F.cross_entropy, F.nll_loss) and not target.is_floating_point()
    return target.long() if has_classes else None


def _compute_unreduced_loss(call: LossCall) -> Tensor:
    function = partial(call.function, **{**call.arguments, "reduction": "none"})
    logits, labels = call.arguments["input"], _get_labels(call)
    if labels is None or logits.ndim != 2:
        return function()
    if logits.shape[1] <= _MAX_TRANSPOSED_CLASSES:
        return function(input=_transpose_logits(logits)[None], target=labels[None])[0]
    # In chunks, because a log-softmax of all rows would be a second copy of the logits.
    losses = logits.new_zeros(len(logits))
    for indices in split_scored_rows(logits, labels != call.arguments["ignore_index"]):
        losses[indices] = function(input=logits[indices], target=labels[indices])
    return losses


def _attach_predictions(loss: Scores, evaluation: Evaluation) -> Scores:
    """Add a classifier's probabilities, or else a sketch of each token's, for the surrogate."""
    call = _get_main_call(evaluation)
    if call is None or (labels := _get_labels(call)) is None or labels.ndim != 1:
        return loss
    logits = call.arguments["input"]
    if len(logits) == len(loss.totals) and logits.shape[1] <= MAX_TERMS_PER_EXAMPLE:
        probabilities = _transpose_logits(logits).float().softmax(0).T
        return replace(loss, predictions=probabilities.cpu().numpy())
    is_scored = labels != call.arguments["ignore_index"]
    return replace(loss, sketch=sketch_predictions(logits, is_scored))


def _transpose_logits(logits: Tensor) -> Tensor:
    """On a CPU, a softmax over a few classes is vectorized only if examples are contiguous."""
    return logits.T.contiguous()


def _compute_accuracy(evaluation: Evaluation) -> BatchTerms | None:
    """Return the accuracy where the loss is over classes: per token, for a language model."""
    call = _get_main_call(evaluation)
    if call is None or (labels := _get_labels(call)) is None:
        return None
    logits = call.arguments["input"]
    is_correct = logits.max(min(1, logits.ndim - 1)).indices == labels
    is_scored = labels != call.arguments["ignore_index"]
    return (
        _group_by_example(is_correct & is_scored, evaluation),
        _group_by_example(is_scored, evaluation).sum(1),
    )


def _compute_user_metric(metric: Metric, evaluation: Evaluation) -> BatchTerms:
    value = torch.as_tensor(metric(evaluation.output, evaluation.target))
    if value.ndim:
        terms = _group_by_example(value, evaluation)
    else:
        values = _apply_per_example(metric, evaluation)
        if values is None or not math.isclose(values.mean(), value, rel_tol=1e-4, abs_tol=1e-7):
            raise InputError(
                "The metric is not a mean over examples, so it has no paired error. Have it "
                "return one value for each example."
            )
        terms = values[:, None]
    if not np.isfinite(terms).all():
        raise InputError("The metric is NaN or infinite for some examples.")
    return terms, np.full(len(terms), float(terms.shape[1]))


def _group_by_example(values: Tensor, evaluation: Evaluation) -> Array:
    """Reshape to (examples, terms): language models flatten the tokens of all their sequences."""
    batch_size = count_examples(evaluation.target, values)
    array = values.cpu().double().numpy()
    return array.reshape(batch_size if array.size % batch_size == 0 else len(array), -1)


def _apply_per_example(function: Metric, evaluation: Evaluation) -> Array | None:
    """Apply `function` to each example as a batch of one. Return None if it raises on those."""
    arguments = evaluation.output, evaluation.target
    batch_size = count_examples(arguments[::-1])

    def apply(index: Tensor) -> Tensor:
        example = map_tensors(lambda t: t[index] if t.shape[:1] == (batch_size,) else t, arguments)
        return torch.as_tensor(function(*example)).reshape(())

    def apply_in_loop(indices: Tensor) -> Tensor:
        return torch.stack([apply(index) for index in indices])

    for apply_to_all in torch.vmap(apply), apply_in_loop:
        try:
            return apply_to_all(torch.arange(batch_size)[:, None]).cpu().double().numpy()
        except Exception:  # The user's function has already accepted the whole batch.
            continue
    return None
