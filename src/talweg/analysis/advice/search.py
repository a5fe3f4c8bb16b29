"""Finding the best average on the selection split, while building only a few."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from talweg.analysis.advice.evaluator import CandidateEvaluator, NonFiniteLossError
from talweg.analysis.advice.loading import Entry
from talweg.analysis.advice.result import Candidate, EMASweep, Kind, Weights
from talweg.analysis.advice.surrogate import SurrogateModel
from talweg.averaging.checkpoints.average import compute_decay_coefficients
from talweg.averaging.checkpoints.history import collect_tensor_histories
from talweg.averaging.checkpoints.similarity import compute_correlations, find_connected_checkpoints
from talweg.errors import InputError
from talweg.storage.checkpoints import Checkpoint
from talweg.storage.checkpoints.adapters import find_lora_layers

# A candidate's label and kind.
Description = tuple[str, Kind]

DECAYS = (0.3, 0.5, 0.7, 0.9)


class SearchBudget(NamedTuple):
    average_count: int
    """How many averages are built and measured."""
    finalist_count: int | None
    """How many checkpoints, besides the last, pass screening. None disables screening."""


THOROUGH_SEARCH = SearchBudget(average_count=7, finalist_count=None)
# With ten checkpoints and the confirmation, this is about seven passes over the held-out data.
ECONOMICAL_SEARCH = SearchBudget(average_count=2, finalist_count=2)
# Every reconstructed EMA is measured, and no mean of them is built.
EMA_SEARCH = SearchBudget(average_count=0, finalist_count=None)


@dataclass(frozen=True)
class Finalists:
    average: Candidate
    best_single: Candidate
    last: Candidate
    candidates: list[Candidate]
    related: bool
    ema_sweep: EMASweep | None = None


def create_uniform_weights(indices: Collection[int], length: int) -> Weights:
    return tuple(1 / len(indices) if index in indices else 0.0 for index in range(length))


def score_entries(
    evaluator: CandidateEvaluator, entries: Sequence[Entry]
) -> tuple[list[Entry], list[str]]:
    """Screen each entry. Return those with a finite loss, and a note on each of the others."""
    indices, notes = [], []
    for index, entry in enumerate(entries):
        try:
            evaluator.score_screening(create_uniform_weights([index], len(entries)))
            indices.append(index)
        except NonFiniteLossError:
            notes.append(f"{entry.name} is left out: its loss is not finite.")
    if len(indices) < 2:
        raise InputError(" ".join([*notes, "Advice needs at least two checkpoints."]))
    evaluator.combiner.retain(indices)
    return [entries[index] for index in indices], notes


def search_averages(
    evaluator: CandidateEvaluator, names: Sequence[str], budget: SearchBudget
) -> Finalists:
    count = len(names)
    descriptions: dict[Weights, Description] = {
        create_uniform_weights([index], count): (name, "single") for index, name in enumerate(names)
    }
    single_weights = list(descriptions)
    screening_scores = [evaluator.score_screening(weights) for weights in single_weights]
    surrogate = SurrogateModel(screening_scores)
    example_count = len(evaluator.score_selection(single_weights[-1]).totals)
    is_screened = len(screening_scores[-1].totals) < example_count
    ranked = surrogate.checkpoint_losses.argsort().tolist()
    finalist_indices = {count - 1, *ranked[: budget.finalist_count if is_screened else None]}
    losses = {
        single_weights[index]: evaluator.score_selection(single_weights[index]).mean
        for index in sorted(finalist_indices, reverse=True)
    }
    best_index = min(sorted(finalist_indices), key=lambda index: losses[single_weights[index]])

    correlations = _correlate_checkpoints(evaluator.combiner.checkpoints)
    unrelated = set(range(count)) - set(find_connected_checkpoints(correlations, count - 1))
    averages = dict(_enumerate_windows_and_decays(count, count - 1 - max(unrelated, default=-1)))
    soup_indices = find_connected_checkpoints(correlations, best_index)
    for _ in range(budget.average_count):
        options = dict(_propose_soup(surrogate, soup_indices)) | averages
        if not (unmeasured := [weights for weights in options if weights not in losses]):
            break
        best = unmeasured[surrogate.predict_losses(unmeasured).argmin()]
        averages[best], losses[best] = options[best], evaluator.score_selection(best).mean
        surrogate.measured_losses[best] = evaluator.score_screening(best).mean
    if not (related := bool(averages)):
        # Reported but never chosen, even where shrinking an overconfident model lowers its loss.
        weights = create_uniform_weights(range(count), count)
        averages[weights] = f"the last {count}", "window"
        losses[weights] = evaluator.score_selection(weights).mean

    candidates = _create_candidates(evaluator, surrogate, descriptions | averages, losses)
    average = _select_average(evaluator, [c for c in candidates[count:] if c.measured])
    return Finalists(average, candidates[best_index], candidates[count - 1], candidates, related)


def _correlate_checkpoints(checkpoints: Sequence[Checkpoint]) -> Tensor:
    """LoRA factors are ignored: their products are averaged, whatever their initialisations."""
    histories = collect_tensor_histories(checkpoints)
    factors = {name for layer in find_lora_layers(histories) for name in (layer.down, layer.up)}
    others = (history for name, history in histories.items() if name not in factors)
    return compute_correlations(others, len(checkpoints))


def _create_candidates(
    evaluator: CandidateEvaluator,
    surrogate: SurrogateModel,
    descriptions: Mapping[Weights, Description],
    measured_losses: Mapping[Weights, float],
) -> list[Candidate]:
    """Predictions are shifted from the screening data to the whole selection split."""
    offset = np.mean(
        [loss - evaluator.score_screening(w).mean for w, loss in measured_losses.items()]
    )
    predictions = (surrogate.predict_losses(list(descriptions)) + offset).tolist()
    return [
        Candidate(label, kind, w, measured_losses.get(w, prediction), w in measured_losses)
        for (w, (label, kind)), prediction in zip(descriptions.items(), predictions, strict=True)
    ]


def _enumerate_windows_and_decays(
    count: int, max_window: int
) -> Iterator[tuple[Weights, Description]]:
    for size in range(2, max_window + 1):
        weights = create_uniform_weights(range(count - size, count), count)
        yield weights, (f"the last {size}", "window")
    for decay in DECAYS if max_window > 1 else ():
        weights = (0.0,) * (count - max_window) + (*compute_decay_coefficients(decay, max_window),)
        yield weights, (f"the last {max_window} with a decay of {decay}", "decay")


def _propose_soup(
    surrogate: SurrogateModel, indices: Sequence[int]
) -> Iterator[tuple[Weights, Description]]:
    """From the best checkpoint down, add each that lowers the loss (Wortsman et al., 2022).

    Predictions are cheap, so a local search then adds and removes members while the loss falls.
    """
    losses = surrogate.checkpoint_losses

    def select_lowest(soups: Sequence[set[int]]) -> set[int]:
        candidates = [create_uniform_weights(soup, len(losses)) for soup in soups]
        return soups[int(surrogate.predict_losses(candidates).argmin())]

    ranked = sorted(indices, key=lambda index: losses[index])
    members = {ranked[0]}
    for index in ranked[1:]:
        members = select_lowest([members, members | {index}])
    # Bounded, because rounding can make each of two soups seem lower than the other.
    for _ in range(2 * len(ranked)):
        neighbors = filter(None, (members ^ {index} for index in indices))
        if (best := select_lowest([members, *neighbors])) is members:
            break
        members = best
    if len(members) > 1:
        yield create_uniform_weights(members, len(losses)), (f"a soup of {len(members)}", "soup")


def _select_average(evaluator: CandidateEvaluator, averages: Sequence[Candidate]) -> Candidate:
    """Return the lowest loss, after crediting one standard error to averages broader than it.

    The minimum of many losses is biased low, and the more so the fewer checkpoints it averages.
    """
    lowest = min(averages, key=lambda candidate: candidate.loss)

    def compute_adjusted_loss(candidate: Candidate) -> float:
        if np.linalg.norm(candidate.weights) >= np.linalg.norm(lowest.weights):
            return candidate.loss
        scores, lowest_scores = (evaluator.score_selection(c.weights) for c in (candidate, lowest))
        return candidate.loss - scores.estimate_difference(lowest_scores).error

    return min(averages, key=compute_adjusted_loss)
