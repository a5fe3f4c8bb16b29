"""Held-out data in two splits: one selects the finalists, and the other confirms them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from talweg.errors import InputError
from talweg.objective import Objective
from talweg.objective.batches import count_examples, select_examples
from talweg.objective.concatenation import (
    are_examples_independent,
    concatenate_verified,
)
from talweg.objective.materialization import get_known_length, materialize_batches

# One in this many batches or examples goes to the confirmation split.
CONFIRMATION_PERIOD = 4
# From this many batches on, assigning whole batches samples even sorted data evenly enough.
_BATCH_COUNT_FOR_BATCH_SPLIT = 20
MIN_BATCH_COUNT = 2 * CONFIRMATION_PERIOD


@dataclass(frozen=True)
class ValidationSplits:
    """Both splits are one object where the data cannot be split, as one graph cannot.

    The per-example scores are then split instead.
    """

    selection: Objective
    confirmation: Objective
    selection_parts: tuple[Objective, ...]
    """`selection` itself, or its two halves, of which the first screens the checkpoints."""


def create_confirmation_mask(length: int) -> NDArray[np.bool_]:
    """Mark one random index in each period, so that no order of the data can align with it."""
    starts = np.arange(0, length, CONFIRMATION_PERIOD)
    indices = starts + np.random.default_rng(0).integers(CONFIRMATION_PERIOD, size=len(starts))
    return np.isin(np.arange(length), indices)


def split_objective(objective: Objective, *, halve_selection: bool = False) -> ValidationSplits:
    objective = objective.pinned()
    batches = materialize_batches(objective.batches)
    by_example = len(batches) < _BATCH_COUNT_FOR_BATCH_SPLIT and are_examples_independent(
        objective, batches
    )
    can_split = by_example or len(batches) >= MIN_BATCH_COUNT
    gathered = objective.communicator.all_gather_object((len(batches), can_split))
    if not any(batch_count for batch_count, _ in gathered):
        raise InputError("The held-out batches are empty.")
    if not all(can_rank_split for _, can_rank_split in gathered):
        return ValidationSplits(objective, objective, (objective,))

    def select_batches(mask: NDArray[np.bool_]) -> Sequence[Any]:
        if by_example:
            return list(_select_examples(batches, mask))
        return _BatchSubset(batches, np.flatnonzero(mask).tolist())

    def select(mask: NDArray[np.bool_]) -> Objective:
        return objective.replace(batches=select_batches(mask))

    length = sum(map(count_examples, batches)) if by_example else len(batches)
    is_selection = ~create_confirmation_mask(length)
    confirmation = select(~is_selection)
    if halve_selection:
        is_odd = is_selection.cumsum() % 2 == 1
        halves = select(is_selection & is_odd), select(is_selection & ~is_odd)
        return ValidationSplits(select(is_selection), confirmation, halves)
    selection = objective.replace(
        batches=concatenate_verified(objective, select_batches(is_selection))
    )
    return ValidationSplits(selection, confirmation, (selection,))


@dataclass(frozen=True)
class _BatchSubset(Sequence[Any]):
    """A view of some batches, which leaves spilled batches on the disk."""

    batches: Sequence[Any]
    indices: list[int]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _BatchSubset(self.batches, self.indices[index])
        return self.batches[self.indices[index]]


def _select_examples(batches: Sequence[Any], mask: NDArray[np.bool_]) -> Iterator[Any]:
    batch_masks = torch.from_numpy(mask).split([count_examples(batch) for batch in batches])
    for batch, batch_mask in zip(batches, batch_masks, strict=True):
        if batch_mask.any():
            yield select_examples(batch, batch_mask)


def count_batches(split: Objective) -> int:
    return get_known_length(split.batches) or 0
