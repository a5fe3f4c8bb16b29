"""Finding the weighting under which the losses of several batches give the combined batch's loss.

A few examples are evaluated in parts and together. Each number that the loss was seen to divide
by is a hypothesis, and so is a plain sum.
"""

import itertools
import math
import pickle
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from talweg._pytree import collect_tensors, map_tensors
from talweg.distributed.communicator import Communicator
from talweg.distributed.fsdp import WeightGatherMode, reshard
from talweg.errors import InputError
from talweg.objective.batches import (
    concatenate_batches,
    count_examples,
    get_batch_signature,
    move_to_device,
    select_examples,
    split_batch,
)
from talweg.objective.loaders import preserve_loader_state
from talweg.objective.probing import ProbeMode, perturb_zero_parameters
from talweg.objective.weighting import COUNT_ADVICE, CountKey, LossTrace, Weighting

if TYPE_CHECKING:
    from talweg.objective.objective import Objective

_MAX_SAMPLED_BATCHES = 4
_MAX_SAMPLED_EXAMPLES = 12
_PART_COUNT = 3
# An auxiliary term may shift the combined loss by this fraction before it needs its own weights.
_NEGLIGIBLE_ERROR = 1e-4
_DECISIVE_RATIO = 1e-3
_SUMMED = Weighting(summed=True)


@dataclass(frozen=True)
class _Measurement:
    """The numbers of a LossTrace, without its tensors."""

    loss: float
    counts: dict[CountKey, float]
    results: dict[CountKey, float]
    """The value of each scalar normalisation."""
    is_torch_loss: bool
    tolerance: float

    def get_distance(self, key: CountKey) -> float:
        """Return the log ratio of a normalisation's value to the loss: the main term's is least."""
        return _compute_log_distance(self.results.get(key, math.nan), self.loss)


def find_weighting(objective: "Objective", batches: Iterable[Any]) -> Weighting | None:
    """Return the weighting that all ranks use, or None if no batch can be evaluated."""
    communicator = objective.communicator
    reshard(objective.model)
    with communicator.propagate_errors():
        samples = _sample_batches(batches, objective.seed)
        if communicator.world_size > 1:
            samples = _broadcast_samples(communicator, samples)
        with torch.no_grad(), perturb_zero_parameters(objective.model):
            weighting = _verify_weighting(objective, samples) if samples else None
        weightings = [item for item in communicator.all_gather_object(weighting) if item]
    return next((item for item in weightings if item != Weighting()), next(iter(weightings), None))


def _sample_batches(batches: Iterable[Any], seed: int) -> list[Any]:
    if isinstance(batches, Sequence):
        return [batches[i] for i in _spread_indices(len(batches), _MAX_SAMPLED_BATCHES)]
    with preserve_loader_state(batches, seed) as loader:
        first_batches = itertools.islice(loader, _MAX_SAMPLED_BATCHES)
        return [map_tensors(Tensor.clone, batch) for batch in first_batches]


def _broadcast_samples(communicator: Communicator, samples: list[Any]) -> list[Any]:
    """A forward pass may have collectives, so every rank must run the same verification."""
    samples = move_to_device(samples, torch.device("cpu"))
    try:
        is_usable = bool(samples and pickle.dumps(map_tensors(lambda t: t.new_empty(0), samples)))
    except Exception:  # A batch may be any object.
        is_usable = False
    if not any(flags := communicator.all_gather_object(is_usable)):
        return samples
    source = flags.index(True)
    # Pickling a view would send the whole dataset that it belongs to.
    payload = map_tensors(Tensor.clone, samples) if communicator.rank == source else []
    return communicator.all_gather_object(payload)[source]


def _spread_indices(length: int, count: int) -> list[int]:
    count = min(count, length)
    return [index * (length - 1) // max(count - 1, 1) for index in range(count)]


def _verify_weighting(objective: "Objective", samples: list[Any]) -> Weighting | None:
    # Eval mode removes the coupling by BatchNorm, but some models have a loss only in train mode.
    for mode in dict.fromkeys(("eval", objective.mode or "eval")):
        if weighting := _compare_with_combined(objective.replace(mode=mode), samples):
            return weighting
    try:
        trace = _trace_batch(objective, samples[0], ProbeMode(deterministic=False))
    except Exception:  # The caller's own pass raises it again.
        return None
    if trace.is_torch_loss:
        return Weighting()
    if objective.loss is not None:
        # A graph cannot be split, but the predictions for its nodes can.
        loss_only = objective.replace(forward=lambda _, pair: pair)
        if weighting := _compare_with_combined(loss_only, [(trace.output, trace.target)]):
            return weighting
    return _infer_from_trace(trace)


def _trace_batch(objective: "Objective", batch: Any, mode: ProbeMode, index: int = 0) -> LossTrace:
    gathering = WeightGatherMode() if reshard(objective.model) else None
    with objective.isolate_state(index, gathering), mode:
        return objective.trace_loss(batch)


def _measure_batch(objective: "Objective", batch: Any, index: int = 0) -> _Measurement:
    trace = _trace_batch(objective, batch, mode := ProbeMode(deterministic=True), index)
    return _Measurement(
        float(trace.loss),
        {key: counter() for key, counter in trace.get_counters().items()},
        {k: float(n.result) for k, n in trace.get_normalizations().items() if not n.result.ndim},
        trace.is_torch_loss,
        mode.tolerance,
    )


def _combine_examples(samples: list[Any]) -> Any:
    """Return one batch of examples from `samples`, or None if they have no example dimension."""
    if (signature := get_batch_signature(samples[0])) is None:
        return None
    batch_size = min(max(count_examples(samples[0]), 2), _MAX_SAMPLED_EXAMPLES)
    compatible = [batch for batch in samples if get_batch_signature(batch) == signature]

    def select_spread(batch: Any) -> Any:
        indices = _spread_indices(count_examples(batch), batch_size)
        return select_examples(batch, torch.tensor(indices, dtype=torch.long, device="cpu"))

    combined = select_spread(concatenate_batches(list(map(select_spread, compatible))))
    return combined if count_examples(combined) > 1 else concatenate_batches([combined] * 2)


def _compare_with_combined(objective: "Objective", samples: list[Any]) -> Weighting | None:
    """Return None if the comparison cannot be run, and raise if it refutes every hypothesis."""
    if (combined := _combine_examples(samples)) is None:
        return None
    try:
        parts = []
        for batch in split_batch(combined, _PART_COUNT):
            parts.append(_measure_batch(objective, batch))
            if parts[-1].is_torch_loss:
                return Weighting()
        whole = _measure_batch(objective, combined)
    except Exception:  # For example, the model has a fixed batch size.
        return None
    predictions = _predict_combined_loss(parts, whole)
    if not predictions or not math.isfinite(whole.loss):
        return None
    errors = {weighting: abs(loss - whole.loss) for weighting, loss in predictions.items()}
    min_error, rounding_error = min(errors.values()), whole.tolerance * abs(whole.loss)
    # Hypotheses tie where the examples have no padding. They are ordered by plausibility.
    best = next(w for w, error in errors.items() if error <= 2 * min_error + rounding_error)
    first = next(iter(errors))
    is_match = min_error <= max(_NEGLIGIBLE_ERROR * abs(whole.loss), rounding_error)
    # Where examples are coupled, a less plausible hypothesis can come close by chance.
    if is_match and (best == first or min_error <= _DECISIVE_RATIO * errors[first]):
        return best
    is_separable, tolerance = False, 0.01 * (errors[first] if is_match else min_error)
    with suppress(Exception):
        is_separable = _is_separable(objective, combined, whole.loss, tolerance)
    if not is_separable:
        return _choose_for_coupled_examples(predictions, whole)
    if is_match:
        return best
    raise InputError(
        f"The loss of {count_examples(combined)} examples is {whole.loss:.6g}, which is neither "
        "the sum nor a known weighted mean of its values on parts of them. It may have terms that "
        f"are averaged over different counts. {COUNT_ADVICE}"
    )


def _predict_combined_loss(
    parts: list[_Measurement], whole: _Measurement
) -> dict[Weighting, float]:
    predictions = {}
    for key in sorted(whole.counts, key=whole.get_distance):
        counts = [part.counts.get(key, math.nan) for part in parts]
        # A count is additive, unlike a constant. The margin allows for count.clamp(min=1).
        if (
            min(counts) >= 0
            and sum(counts) > 0
            and math.isclose(sum(counts), whole.counts[key], rel_tol=0.2)
        ):
            total = sum(n * part.loss for n, part in zip(counts, parts, strict=True) if n)
            predictions[Weighting(key)] = total / sum(counts)
    predictions[_SUMMED] = sum(part.loss for part in parts)
    return {weighting: loss for weighting, loss in predictions.items() if math.isfinite(loss)}


def _is_separable(objective: "Objective", batch: Any, loss: float, tolerance: float) -> bool:
    """Whether the loss is deterministic, and a sum of terms that each depend on one example.

    Such a loss is affine in the number of copies of a batch, where a contrastive loss is not. And
    replacing inputs leaves its counts as they are, so the effects of doing so in two disjoint sets
    of examples add up.
    """
    if abs(_measure_batch(objective, batch, index=1).loss - loss) > tolerance:
        return False
    part = split_batch(batch, _PART_COUNT)[-1]
    once, twice, thrice = (
        _measure_batch(objective, concatenate_batches([part] * count)).loss for count in (1, 2, 3)
    )
    if abs(once - 2 * twice + thrice) > tolerance:
        return False
    # Labels and masks have few distinct values, or negative ones for padding.
    inputs = max(
        collect_tensors(batch),
        key=lambda t: (t.is_floating_point() or bool(t.min() >= 0), len(t.unique())),
    )
    indices = torch.arange(len(inputs), device=inputs.device)

    def compute_loss(is_replaced: Tensor) -> float:
        replaced = inputs[indices.flip(0).where(is_replaced, indices)]
        changed = map_tensors(lambda tensor: replaced if tensor is inputs else tensor, batch)
        return _measure_batch(objective, changed).loss

    expected = loss + compute_loss(indices >= 0)
    return all(
        abs(compute_loss(mask) + compute_loss(~mask) - expected) <= tolerance
        for mask in (indices < len(indices) // 2, indices % 2 == 0)
    )


def _choose_for_coupled_examples(
    predictions: dict[Weighting, float], whole: _Measurement
) -> Weighting:
    """The batches are part of such a loss, so no combined batch defines their weights."""
    first = next(iter(predictions))
    if first.count_key and whole.get_distance(first.count_key) < math.log(4):
        return first
    nearest = min(predictions, key=lambda w: _compute_log_distance(predictions[w], whole.loss))
    return _SUMMED if nearest.summed else first


def _compute_log_distance(left: float, right: float) -> float:
    return abs(math.log(left / right)) if left * right > 0 else math.inf


def _infer_from_trace(trace: LossTrace) -> Weighting:
    """For batches that cannot be combined: refuse a sum unless its divisor is a known count."""
    counters = trace.get_counters()
    if not trace.observer.has_sum or any(name.endswith("mean") for name, _ in counters):
        return Weighting()
    divisors = {counter() for (name, _), counter in counters.items() if name == "division"}
    for key, counter in counters.items():
        if key[0] != "division" and key[1] is None and counter() in divisors:
            return Weighting(key)
    raise InputError(
        "The loss is computed from a sum, and its batches cannot be combined to verify whether "
        f"it is a mean. {COUNT_ADVICE} For a sum, return a built-in loss with reduction='sum'."
    )
