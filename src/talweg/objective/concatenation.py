"""Concatenating and splitting batches, where that is verified not to change the loss."""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from talweg._pytree import collect_tensors
from talweg.distributed.fsdp import find_sharded_modules
from talweg.memory import count_bytes
from talweg.objective.batches import (
    PROBE_BATCH_SIZE,
    concatenate_batches,
    count_examples,
    get_batch_signature,
    get_model_device,
    split_batch,
    take_first_examples,
)
from talweg.objective.objective import Evaluation, Objective
from talweg.objective.probing import ProbeMode, perturb_zero_parameters

# Activation bytes of a concatenated batch. A larger one is no faster per example.
_MAX_CPU_BYTES, _MAX_GPU_BYTES = 2.5e7, 5e8
_DEFAULT_MEMORY = 2e8
_MAX_COMPARED_VALUES_PER_EXAMPLE = 1 << 14
# A single output has more rounding error than the loss, which is a mean.
_OUTPUT_TOLERANCE_FACTOR = 10


def concatenate_verified(
    objective: Objective,
    batches: Sequence[Any],
    memory: float = _DEFAULT_MEMORY,
    *,
    decisions: dict[Hashable, Any] | None = None,
) -> Sequence[Any]:
    """Return `batches` with small neighbours concatenated, or `batches` itself if none may be.

    Each distinct group shape is verified at its full size. `memory` limits the bytes of the
    copies, and of one batch's activations. Passing the same `decisions` again, also at other
    weights, skips the forward passes.
    """
    # Ranks whose layers communicate must run the same number of batches.
    if (
        len(batches) < 2
        or objective.communicator.world_size > 1
        or find_sharded_modules(objective.model)
        or get_batch_signature(batches[0]) is None
    ):
        return batches
    decisions = {} if decisions is None else decisions
    flags = tuple(m.training for m in objective.model.modules() if objective.mode == "train")
    if flags not in decisions:
        decisions[flags] = _estimate_activation_ratio(objective, batches[0])
    is_cpu = get_model_device(objective.model).type == "cpu"
    max_bytes = min(_MAX_CPU_BYTES if is_cpu else _MAX_GPU_BYTES, memory) / decisions[flags]
    merged = []
    for signature, neighbours in itertools.groupby(batches, get_batch_signature):
        for group in _group_batches(neighbours, max_bytes if signature else -1):
            if (memory := memory - _count_batch_bytes(group)) < 0:
                return batches
            merged.append(concatenate_batches(group))
            if len(group) > 1:
                key = flags, signature, tuple(map(count_examples, group))
                if key not in decisions:
                    decisions[key] = _verify_concatenation(objective, merged[-1], group)
                if not decisions[key]:
                    return batches
    return merged if len(merged) < len(batches) else batches


def split_verified(objective: Objective, batch: Any, part_count: int) -> list[Any] | None:
    """Return at most `part_count` parts of `batch` whose weighted loss is its loss, or None.

    Dropout is disabled for the comparison. In train mode the parts get other masks than `batch`.
    """
    return _split_if_equivalent(objective, batch, part_count, ProbeMode(deterministic=True))


def are_examples_independent(objective: Objective, batches: Sequence[Any]) -> bool:
    """Whether any subset of a batch's examples may be evaluated alone, also at other weights.

    The first batch with several examples is verified at its full size.
    """
    if not batches or any(get_batch_signature(batch) is None for batch in batches):
        return False
    batch = next((batch for batch in batches if count_examples(batch) > 1), batches[0])
    mode = ProbeMode(deterministic=False)
    return _split_if_equivalent(objective, batch, 2, mode) is not None and not mode.has_routing


def _split_if_equivalent(
    objective: Objective, batch: Any, part_count: int, mode: ProbeMode
) -> list[Any] | None:
    if get_batch_signature(batch) is None or find_sharded_modules(objective.model):
        return None
    if len(parts := split_batch(batch, part_count)) < 2:
        return None
    with suppress(Exception):  # For example, the model has a fixed batch size.
        objective = objective.replace(batches=parts, distributed=False).pinned()
        whole = _compare_partition(objective, batch, parts, mode)
        # A router's load-balancing loss couples the examples by less than rounding can hide.
        if whole is not None and (whole.is_torch_loss or not mode.has_routing):
            return parts
    return None


def _verify_concatenation(objective: Objective, batch: Any, parts: list[Any]) -> bool:
    mode = ProbeMode(deterministic=False)
    with suppress(Exception):  # The batches then run separately, which raises any real error.
        whole = _compare_partition(objective, batch, parts, mode)
        # At other weights, an expert may exceed its capacity or an added term may grow.
        return whole is not None and whole.is_torch_loss and not mode.has_routing
    return False


@dataclass(frozen=True)
class _Summary:
    """What is compared of an Evaluation, so that its logits can be freed."""

    weighted_loss: float
    weight: float
    summed: bool
    is_torch_loss: bool
    outputs: dict[int, Tensor]
    """A sample of each output tensor that has an example dimension."""

    @staticmethod
    def from_evaluation(evaluation: Evaluation, batch_size: int) -> "_Summary":
        outputs = {}
        for index, output in enumerate(collect_tensors(evaluation.output)):
            if type(output) is Tensor and output.shape[:1] == (batch_size,) and output.numel():
                values = output.reshape(batch_size, -1)
                stride = math.ceil(values.shape[1] / _MAX_COMPARED_VALUES_PER_EXAMPLE)
                outputs[index] = (
                    values[:, ::stride].to("cpu", copy=True).double().nan_to_num(0, 0, 0)
                )
        weight = evaluation.weight
        # A batch that is all padding has a loss of 0/0.
        weighted_loss = weight * float(evaluation.loss) if weight else 0.0
        return _Summary(weighted_loss, weight, evaluation.summed, evaluation.is_torch_loss, outputs)


def _compare_partition(
    objective: Objective, batch: Any, parts: list[Any], mode: ProbeMode
) -> _Summary | None:
    """Return the summary of `batch` if `parts` give the same loss, weight and outputs."""

    def summarize(index: int, batch: Any) -> _Summary:
        with objective.isolate_state(index), mode:
            evaluation = objective.evaluate(batch)
        return _Summary.from_evaluation(evaluation, count_examples(batch))

    with torch.no_grad(), perturb_zero_parameters(objective.model):
        whole = summarize(0, batch)
        if mode.has_batch_statistics:
            return None
        summaries = list(itertools.starmap(summarize, enumerate(parts)))
    weighted_loss = sum(summary.weighted_loss for summary in summaries)
    weight = sum(summary.weight for summary in summaries)
    if not math.isclose(weighted_loss, whole.weighted_loss, rel_tol=mode.tolerance) or not (
        whole.summed or math.isclose(weight, whole.weight, rel_tol=max(mode.tolerance, 1e-6))
    ):
        return None
    for index, expected in whole.outputs.items():
        outputs = [summary.outputs.get(index) for summary in summaries]
        if all(part is not None and part.shape[1] == expected.shape[1] for part in outputs):
            error = (torch.cat(outputs) - expected).abs().max()  # type: ignore[arg-type]
            if error > _OUTPUT_TOLERANCE_FACTOR * mode.tolerance * expected.abs().max():
                return None
    return whole


def _estimate_activation_ratio(objective: Objective, batch: Any) -> float:
    """Return the bytes that all modules output per byte of input, or inf if the model fails."""
    sample = take_first_examples(batch, PROBE_BATCH_SIZE)
    sizes = [_count_batch_bytes(sample)]

    def record_size(module: Any, inputs: Any, output: Any) -> None:
        sizes.append(_count_batch_bytes(output))

    with suppress(Exception), ExitStack() as stack, torch.no_grad():
        for module in objective.model.modules():
            stack.enter_context(module.register_forward_hook(record_size))
        with objective.isolate_state():
            objective.evaluate(sample)
        return sum(sizes) / sizes[0]
    return math.inf


def _group_batches(batches: Iterator[Any], max_bytes: float) -> Iterator[list[Any]]:
    group: list[Any] = []
    group_bytes = 0
    for batch in batches:
        batch_bytes = _count_batch_bytes(batch)
        if group and group_bytes + batch_bytes > max_bytes:
            yield group
            group, group_bytes = [], 0
        group.append(batch)
        group_bytes += batch_bytes
    yield group


def _count_batch_bytes(batch: Any) -> int:
    return count_bytes(collect_tensors(batch))
