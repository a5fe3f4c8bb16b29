"""Operations on an objective's examples: counting them, keeping fewer, and ranking them."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch

from talweg.distributed.fsdp import find_sharded_modules
from talweg.objective import Evaluation, Objective
from talweg.objective.batches import count_examples, get_batch_signature, select_examples
from talweg.objective.concatenation import split_verified
from talweg.objective.materialization import PaddingBatch

# A subset keeps at least this many examples, or else this many loss terms (such as tokens).
MIN_EXAMPLES, MIN_LOSS_TERMS = 4, 128
WORST_EXAMPLE_COUNT = 5


@dataclass(frozen=True)
class Subset:
    """The first `batch_count` batches of each rank, or the first of `part_count` parts of one."""

    batch_count: int
    part_count: int = 1

    def apply(self, objective: Objective) -> Objective:
        batches = list(itertools.islice(objective.batches, self.batch_count))
        if batches and self.part_count > 1:
            # A batch whose examples interact is never split.
            batches = (split_verified(objective, batches[0], self.part_count) or batches)[:1]
        return objective.replace(batches=batches)


def choose_subset(batch_count: float, first_batch: Any, loss_term_count: float) -> Subset:
    """Return the subset closest to `batch_count` batches, which may be a fraction of one."""
    if batch_count >= 1:
        return Subset(int(batch_count))
    max_part_count = max(
        count_examples(first_batch) / MIN_EXAMPLES, loss_term_count / MIN_LOSS_TERMS
    )
    return Subset(1, max(min(math.ceil(1 / batch_count), int(max_part_count)), 1))


def count_objective_examples(objective: Objective) -> int:
    """Return the number of examples over all ranks. Collective."""
    batches = (batch for batch in objective.batches if not isinstance(batch, PaddingBatch))
    return sum(objective.communicator.gather_results(lambda: sum(map(count_examples, batches))))


def find_worst_examples(objective: Objective) -> list[dict[str, float]]:
    """Return the index, loss and rank of the examples with the highest loss. Collective.

    Indices run through a rank's batches in order. FSDP2 ranks cannot evaluate different numbers of
    examples, so there the result is empty.
    """
    if find_sharded_modules(objective.model):
        return []
    local = objective.replace(distributed=False)
    rank_losses = objective.communicator.gather_results(lambda: _compute_example_losses(local))
    examples = [
        {"index": index, "loss": loss, "rank": rank}
        for rank, losses in enumerate(rank_losses)
        for index, loss in enumerate(losses)
        if math.isfinite(loss)
    ]
    return sorted(examples, key=lambda example: -example["loss"])[:WORST_EXAMPLE_COUNT]


@torch.no_grad()
def _compute_example_losses(objective: Objective) -> list[float]:
    losses = []
    for batch in objective.batches:
        spans = [slice(index, index + 1) for index in range(count_examples(batch))]
        if objective.loss is not None:
            with objective.isolate_state():
                losses += _split_loss(objective, objective.evaluate(batch), spans)
        elif get_batch_signature(batch) is not None:
            # The model computes its own loss. In eval mode, BatchNorm accepts a single example.
            with objective.replace(mode="eval").isolate_state():
                losses += [float(objective.evaluate(select_examples(batch, s)).loss) for s in spans]
        else:
            losses += [math.nan] * len(spans)
    return losses


def _split_loss(objective: Objective, evaluation: Evaluation, spans: list[slice]) -> list[float]:
    assert objective.loss is not None
    pair = evaluation.output, evaluation.target
    if get_batch_signature(pair) is None or count_examples(pair) != len(spans):
        return [math.nan] * len(spans)
    return [float(objective.loss(*select_examples(pair, span))) for span in spans]
