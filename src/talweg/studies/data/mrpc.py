"""The MRPC corpus: as a paraphrase task, and as plain text for a language model."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from talweg.errors import InputError
from talweg.studies.data.downloads import fetch_mrpc
from talweg.studies.study import Trial
from talweg.studies.task import Task, TensorPair, sample_batch_indices

BATCH_SIZE, MAX_TOKENS = 32, 128


def _read_records(data_directory: Path, split: str) -> list[list[str]]:
    """The corpus has unbalanced quotation marks, so a CSV reader would merge records."""
    lines = (fetch_mrpc(data_directory) / f"{split}.tsv").read_text("utf-8-sig").split("\n")[1:]
    return [line.split("\t") for line in lines if line.strip()]


class _TokenizedSplit:
    """Sentence pairs on the device. Each batch is trimmed to its longest pair."""

    def __init__(self, trial: Trial, split: str, tokenizer: Any) -> None:
        records = _read_records(trial.data_directory, split)[: trial.size.max_examples]
        labels, _, _, first_sentences, second_sentences = map(list, zip(*records, strict=True))
        encoding = tokenizer(
            first_sentences,
            second_sentences,
            padding=True,
            padding_side="right",
            truncation=True,
            max_length=MAX_TOKENS,
            return_tensors="pt",
        )
        self.lengths = encoding["attention_mask"].sum(1)
        self._inputs = dict(encoding.to(trial.device))
        self._labels = torch.tensor(list(map(int, labels)), device=trial.device)

    def get_batch(self, indices: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        length = int(self.lengths[indices].max())
        indices = indices.to(self._labels.device)
        inputs = {name: tensor[indices, :length] for name, tensor in self._inputs.items()}
        return inputs, self._labels[indices]


def create_mrpc_task(trial: Trial, tokenizer: Any) -> Task:
    training, test = (_TokenizedSplit(trial, split, tokenizer) for split in ("train", "dev"))
    example_count = len(training.lengths)
    return Task(
        lambda: map(training.get_batch, sample_batch_indices(example_count, BATCH_SIZE)),
        math.ceil(example_count / BATCH_SIZE),
        [test.get_batch(indices) for indices in torch.arange(len(test.lengths)).split(BATCH_SIZE)],
        lambda model, batch: (model(**batch[0]).logits, batch[1]),
    )


def load_byte_sequences(trial: Trial, split: str, length: int, default_count: int) -> TensorPair:
    """Return sequences of `length` bytes from each pair's first sentence, and the next bytes."""
    text = " ".join(record[3] for record in _read_records(trial.data_directory, split))
    tokens = torch.tensor(list(text.encode()), device=trial.device)
    if len(tokens) <= length:
        raise InputError(f"MRPC's {split}.tsv has {len(tokens)} bytes of text, under {length + 1}.")
    windows = tokens.unfold(0, length + 1, length)[: trial.size.max_examples or default_count]
    return windows[:, :-1].contiguous(), windows[:, 1:].contiguous()
