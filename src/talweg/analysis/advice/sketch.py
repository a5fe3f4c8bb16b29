"""A small random projection of √softmax(logits), for logits that are too large to keep.

Inner products between the sketches of two models on the same batch are unbiased estimates of the
inner products between their √probabilities, summed over tokens.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_ROW_COUNT, _COLUMN_COUNT = 256, 16
_MAX_CHUNK_ELEMENTS = 1 << 21


def split_scored_rows(logits: Tensor, is_scored: Tensor) -> Sequence[Tensor]:
    """Return the indices of the scored rows, in chunks whose logits take a few megabytes."""
    return is_scored.nonzero().flatten().split(max(_MAX_CHUNK_ELEMENTS // logits.shape[1], 1))


def sketch_predictions(logits: Tensor, is_scored: Tensor) -> NDArray[np.float32]:
    """Project the scored rows of `logits`, of shape (tokens, classes), along both axes."""
    projection = _create_signs(logits.shape[1], _COLUMN_COUNT, logits.device)
    projected = torch.cat(
        [
            logits[indices].float().softmax(1).sqrt_() @ projection
            for indices in split_scored_rows(logits, is_scored)
        ]
    ).cpu()
    if len(projected) > _ROW_COUNT:
        signs = _create_signs(len(projected), 1, projected.device)
        buckets = torch.arange(len(projected)) % _ROW_COUNT
        projected = projected.new_zeros(_ROW_COUNT, _COLUMN_COUNT).index_add_(
            0, buckets, projected * signs
        )
    return projected.flatten().numpy()


def _create_signs(row_count: int, column_count: int, device: torch.device) -> Tensor:
    """Return a seeded Rademacher matrix whose rows have unit norm."""
    bits = np.random.default_rng(column_count).integers(
        2, size=(row_count, column_count), dtype=bool
    )
    return (2 * torch.from_numpy(bits).to(device, torch.float32) - 1) / column_count**0.5
