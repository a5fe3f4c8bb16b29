"""Padded batches of tokenised examples."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from talweg.objective.batches import IGNORE_INDEX

# Lists of tokens by model argument. "labels" is a number for a classifier.
Example = dict[str, Any]

# Padded tokens in a batch. More is no faster, and the logits take tokens × vocabulary.
_CPU_BATCH_TOKENS, _ACCELERATOR_BATCH_TOKENS = 1024, 4096


def group_by_length(
    examples: Sequence[Example], device: torch.device, max_batch_size: int
) -> Iterator[list[Example]]:
    max_tokens = _CPU_BATCH_TOKENS if device.type == "cpu" else _ACCELERATOR_BATCH_TOKENS
    group: list[Example] = []
    for example in sorted(examples, key=_get_length):
        size = len(group) + 1
        if group and (size > max_batch_size or size * _get_length(example) > max_tokens):
            yield group
            group = []
        group.append(example)
    yield group


def _get_length(example: Example) -> int:
    return max(len(value) for value in example.values() if isinstance(value, list))


def collate_examples(examples: Sequence[Example], padding_id: int) -> dict[str, Tensor]:
    """Pad on the right, so that padding changes no token's position."""
    padding_values = {"input_ids": padding_id, "labels": IGNORE_INDEX}
    examples = [{**e, "attention_mask": [1] * len(e["input_ids"])} for e in examples]
    batch = {}
    for name, first in examples[0].items():
        values = [torch.tensor(example[name]) for example in examples]
        batch[name] = (
            pad_sequence(values, batch_first=True, padding_value=padding_values.get(name, 0))
            if isinstance(first, list)
            else torch.stack(values)
        )
    return batch


def trim_prompt_labels(batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """Drop the labels before the position that predicts the batch's first scored token."""
    first_scored = int((batch["labels"][:, 1:] != IGNORE_INDEX).any(0).nonzero()[0])
    return batch | {"labels": batch["labels"][:, first_scored:].contiguous()}


def run_on_labelled_positions(model: nn.Module, batch: dict[str, Tensor]) -> tuple[Any, Tensor]:
    """Compute a causal model's logits only at the last positions, one for each label."""
    return model(**batch, logits_to_keep=batch["labels"].shape[1]), batch["labels"]
