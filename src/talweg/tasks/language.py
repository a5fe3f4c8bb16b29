"""The tasks of models that take text: language modelling, classification, sequence to sequence."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from talweg.analysis.advice.splits import MIN_BATCH_COUNT
from talweg.errors import InputError
from talweg.objective import Objective
from talweg.objective.batches import IGNORE_INDEX, get_model_device
from talweg.tasks.batching import (
    Example,
    collate_examples,
    group_by_length,
    run_on_labelled_positions,
    trim_prompt_labels,
)
from talweg.tasks.chat import ChatEncoder, is_conversation
from talweg.tasks.columns import (
    CONVERSATION_COLUMNS,
    Columns,
    choose_classification_columns,
    choose_language_columns,
    choose_source_target_columns,
)
from talweg.tasks.documents import read_documents
from talweg.tasks.labels import create_unknown_label_error, find_class_indices, parse_number
from talweg.tasks.models import ModelKind, get_base_model, get_class_names, get_model_kind
from talweg.tasks.readers.text import PASSAGE_CHARACTERS, read_passages
from talweg.tasks.records import Record, is_plain_text, sample_records
from talweg.tasks.sampling import sample_items
from talweg.tasks.task import DataSettings, Task, TaskSummary, accuracy

MASKED_FRACTION = 0.15
_MAX_BATCH_SIZE = 64
# Default limits below a long-context model's own, at which one example's logits fill a GPU.
_DEFAULT_MAX_LENGTH, _DEFAULT_WINDOW_LENGTH = 8192, 1024
# An upper estimate, so that the sampled passages of a plain file yield enough windows.
_CHARACTERS_PER_TOKEN = 6
# The documented layout of `--text`.
_TEXT_WINDOW_LENGTH, _TEXT_BATCH_SIZE = 128, 4


@dataclass(frozen=True)
class _EncodedData:
    task: str
    columns: Columns
    examples: list[Example]
    truncated_count: int = 0
    total_count: int | None = None
    is_chat: bool = False


def create_language_task(
    model: nn.Module, tokenizer: Any, path: Path, settings: DataSettings
) -> Task:
    kind, config = get_model_kind(model), get_base_model(model).config
    if path.is_dir():
        raise InputError(f"{path} is a directory, but a {kind.value} takes a data file.")
    is_plain = is_plain_text(path)
    default_length = _DEFAULT_WINDOW_LENGTH if is_plain else _DEFAULT_MAX_LENGTH
    max_length = _choose_max_length(model, tokenizer, settings.max_length, default_length)
    encoder = _Encoder(kind, config, tokenizer, max_length, settings)
    data = encoder.encode_plain_file(path) if is_plain else encoder.encode_table(path)
    examples, scored_token_count = data.examples, None
    if kind is not ModelKind.CLASSIFIER:
        counts = [_count_scored_tokens(example, kind) for example in examples]
        examples = [example for example, count in zip(examples, counts, strict=True) if count]
        if not (scored_token_count := sum(counts)):
            raise InputError(
                f"{path} has no token to score in the first {max_length} tokens of any example."
                + " Raise --max-length." * bool(data.truncated_count)
            )
    _check_vocabulary(model, examples)
    padding_id = getattr(config.get_text_config(), "pad_token_id", None)
    max_batch_size = _choose_max_batch_size(kind, config.get_text_config(), len(examples))
    groups = group_by_length(examples, get_model_device(model), max_batch_size)
    batches = [collate_examples(group, max(padding_id or 0, 0)) for group in groups]
    if data.is_chat and _can_skip_logits(model):
        batches = list(map(trim_prompt_labels, batches))
        objective = Objective(model, batches, forward=run_on_labelled_positions)
    else:
        objective = Objective(model, batches)
    summary = TaskSummary(
        data.task,
        data.columns,
        len(examples),
        data.total_count,
        scored_token_count,
        data.truncated_count,
        len(data.examples) - len(examples),
        max_length,
    )
    has_classes = kind is ModelKind.CLASSIFIER and not _is_regression(config)
    return Task(objective, accuracy if has_classes else None, summary, tokenizer)


def create_text_task(model: nn.Module, tokenizer: Any, path: Path) -> Task:
    """The task of `--text`: all of a file, in windows of 128 tokens, four to a batch."""
    kind = get_model_kind(model)
    if kind not in (ModelKind.CAUSAL, ModelKind.MASKED):
        raise InputError(f"--text is for language models, and this is a {kind.value}: use --data.")
    length = _choose_max_length(model, tokenizer, None, _TEXT_WINDOW_LENGTH)
    windows = [
        window
        for tokens in tokenizer(read_documents(path), verbose=False)["input_ids"]
        for start in range(0, len(tokens), length)
        if len(window := tokens[start : start + length]) > 1
    ]
    if not windows:
        raise InputError(f"{path} holds too little text: it takes two tokens to predict one.")
    examples = _label_tokens(windows, kind, tokenizer, seed=0)
    _check_vocabulary(model, examples)
    batches = [
        collate_examples(examples[start : start + _TEXT_BATCH_SIZE], tokenizer.pad_token_id or 0)
        for start in range(0, len(examples), _TEXT_BATCH_SIZE)
    ]
    return Task(Objective(model, batches), processor=tokenizer)


@dataclass(frozen=True)
class _Encoder:
    kind: ModelKind
    config: Any
    tokenizer: Any
    max_length: int
    settings: DataSettings

    def encode_plain_file(self, path: Path) -> _EncodedData:
        if self.kind not in (ModelKind.CAUSAL, ModelKind.MASKED) or self.settings.columns:
            raise InputError(
                f"{path} is plain text, which has no columns. Give a .jsonl, .json, .csv, .tsv or "
                ".parquet file."
            )
        size, seed = self.settings.sample_size, self.settings.seed
        passage_count = size * self.max_length * _CHARACTERS_PER_TOKEN / PASSAGE_CHARACTERS
        # Many passages, so that a small sample still covers the whole file.
        passages = sample_items(read_passages(path), max(math.ceil(passage_count), 16), seed)
        is_complete = len(passages.items) == passages.total_count
        documents = ["".join(passages.items)] if is_complete else passages.items
        if not (documents := list(filter(None, map(str.strip, documents)))):
            raise InputError(f"{path} is empty.")
        windows = self.tokenizer(
            documents, truncation=True, max_length=self.max_length, return_overflowing_tokens=True
        )["input_ids"]
        total_count = round(len(windows) * passages.total_count / len(passages.items))
        windows = sample_items(windows, size, seed).items
        examples = _label_tokens(windows, self.kind, self.tokenizer, seed)
        return _EncodedData(
            self.kind.value, (), examples, 0, total_count if total_count > len(windows) else None
        )

    def encode_table(self, path: Path) -> _EncodedData:
        sample = sample_records(path, self.settings.sample_size, self.settings.seed)
        encode = {
            ModelKind.CLASSIFIER: self._encode_labelled_texts,
            ModelKind.SEQUENCE_TO_SEQUENCE: self._encode_sources_and_targets,
        }.get(self.kind, self._encode_texts_or_conversations)
        is_sampled = sample.total_count > len(sample.items)
        return replace(encode(sample.items), total_count=sample.total_count if is_sampled else None)

    def _encode_texts_or_conversations(self, records: Sequence[Record]) -> _EncodedData:
        is_causal = self.kind is ModelKind.CAUSAL
        columns = choose_language_columns(records, self.settings.columns, is_causal=is_causal)
        if is_causal and (
            len(columns) == 2
            or columns[0] in CONVERSATION_COLUMNS
            or is_conversation(records[0].get_value(columns[0]))
        ):
            encoder = ChatEncoder(self.tokenizer, self.settings.chat_template)
            examples = [encoder.encode(record, columns) for record in records]
            return _EncodedData(
                f"chat ({self.kind.value}), scored on the assistant's tokens",
                columns,
                [{name: ids[: self.max_length] for name, ids in e.items()} for e in examples],
                sum(len(example["input_ids"]) > self.max_length for example in examples),
                is_chat=True,
            )
        examples, truncated = self._tokenize(records, {"text": columns[0]})
        tokens = [example["input_ids"] for example in examples]
        examples = _label_tokens(tokens, self.kind, self.tokenizer, self.settings.seed)
        return _EncodedData(self.kind.value, columns, examples, len(truncated))

    def _encode_sources_and_targets(self, records: Sequence[Record]) -> _EncodedData:
        columns = choose_source_target_columns(records, self.settings.columns)
        sources, truncated_sources = self._tokenize(records, {"text": columns[0]})
        targets, truncated_targets = self._tokenize(records, {"text_target": columns[1]})
        examples = [
            {"input_ids": source["input_ids"], "labels": target["input_ids"]}
            for source, target in zip(sources, targets, strict=True)
        ]
        truncated_count = len(truncated_sources | truncated_targets)
        return _EncodedData(self.kind.value, columns, examples, truncated_count)

    def _encode_labelled_texts(self, records: Sequence[Record]) -> _EncodedData:
        columns = choose_classification_columns(records, self.settings.columns)
        labels = _read_labels(records, columns[-1], self.config)
        arguments = dict(zip(("text", "text_pair"), columns[:-1], strict=False))
        inputs, truncated = self._tokenize(records, arguments)
        examples = [
            tokens | {"labels": label} for tokens, label in zip(inputs, labels, strict=True)
        ]
        task = "sequence regression" if _is_regression(self.config) else "sequence classification"
        return _EncodedData(task, columns, examples, len(truncated))

    def _tokenize(
        self, records: Sequence[Record], arguments: dict[str, str]
    ) -> tuple[list[Example], set[int]]:
        """Return the examples and the indices of the truncated ones.

        `arguments` maps the tokenizer's parameters to columns.
        """
        texts = {key: [r.get_text(column) for r in records] for key, column in arguments.items()}
        encoding = self.tokenizer(**texts, return_attention_mask=False, verbose=False)
        truncated = {i for i, ids in enumerate(encoding["input_ids"]) if len(ids) > self.max_length}
        if truncated:
            encoding = self.tokenizer(
                **texts, return_attention_mask=False, truncation=True, max_length=self.max_length
            )
        examples = [{name: rows[i] for name, rows in encoding.items()} for i in range(len(records))]
        if self.kind not in (ModelKind.CAUSAL, ModelKind.MASKED) and "text" in arguments:
            for record, example in zip(records, examples, strict=True):
                if not example["input_ids"]:
                    raise InputError(f"{record.location} has no text in {arguments['text']!r}.")
        return examples, truncated


def _choose_max_length(
    model: nn.Module, tokenizer: Any, requested: int | None, default: int
) -> int:
    base_model = get_base_model(model)
    limit = getattr(base_model.config.get_text_config(), "max_position_embeddings", None)
    if limit is not None:
        # RoBERTa's positions start after the padding index.
        embeddings = getattr(base_model.base_model, "embeddings", None)
        padding_index = getattr(
            getattr(embeddings, "position_embeddings", None), "padding_idx", None
        )
        limit -= 0 if padding_index is None else padding_index + 1
        limit -= _count_virtual_tokens(model)
    if requested is None:
        return min(default, limit or tokenizer.model_max_length)
    if limit is not None and requested > limit:
        raise InputError(f"--max-length is {requested}, but the model has {limit} positions.")
    return requested


def _choose_max_batch_size(kind: ModelKind, config: Any, example_count: int) -> int:
    # A decoder's classification head finds the last token by config.pad_token_id.
    if kind is ModelKind.CLASSIFIER and getattr(config, "pad_token_id", None) is None:
        return 1
    # A router's balancing loss couples a batch's examples, so `advise` can only split by batch.
    if getattr(config, "output_router_logits", False):
        return min(max(example_count // MIN_BATCH_COUNT, 1), _MAX_BATCH_SIZE)
    return _MAX_BATCH_SIZE


def _count_virtual_tokens(model: nn.Module) -> int:
    return getattr(getattr(model, "active_peft_config", None), "num_virtual_tokens", None) or 0


def _can_skip_logits(model: nn.Module) -> bool:
    """Prompt tuning prepends labels for its virtual tokens, so it needs all the logits."""
    parameters = inspect.signature(get_base_model(model).forward).parameters
    return "logits_to_keep" in parameters and not _count_virtual_tokens(model)


def _label_tokens(
    sequences: Sequence[list[int]], kind: ModelKind, tokenizer: Any, seed: int
) -> list[Example]:
    """Label every token for a causal model, and a fixed random subset for a masked one."""
    if kind is ModelKind.CAUSAL:
        return [{"input_ids": tokens, "labels": tokens} for tokens in sequences]
    if tokenizer.mask_token_id is None:
        raise InputError("The tokenizer of this masked language model has no mask token.")
    generator = torch.Generator().manual_seed(seed)
    special_ids = torch.tensor(tokenizer.all_special_ids)
    examples = []
    for sequence in sequences:
        tokens = torch.tensor(sequence, dtype=torch.long)
        candidates = (~torch.isin(tokens, special_ids)).nonzero()[:, 0]
        count = max(round(MASKED_FRACTION * len(candidates)), 1)
        is_masked = torch.zeros_like(tokens, dtype=torch.bool)
        is_masked[candidates[torch.randperm(len(candidates), generator=generator)[:count]]] = True
        examples.append(
            {
                "input_ids": tokens.masked_fill(is_masked, tokenizer.mask_token_id).tolist(),
                "labels": tokens.where(is_masked, IGNORE_INDEX).tolist(),
            }
        )
    return examples


def _count_scored_tokens(example: Example, kind: ModelKind) -> int:
    labels = example["labels"][1:] if kind is ModelKind.CAUSAL else example["labels"]
    return len(labels) - labels.count(IGNORE_INDEX)


def _check_vocabulary(model: nn.Module, examples: Sequence[Example]) -> None:
    vocabulary_size = len(get_base_model(model).get_input_embeddings().weight)
    if (max_id := max(max(example["input_ids"]) for example in examples)) >= vocabulary_size:
        raise InputError(
            f"The tokenizer produced token {max_id}, but the model has {vocabulary_size} "
            "embeddings. Save the tokenizer that the model was trained with beside it."
        )


def _is_regression(config: Any) -> bool:
    return config.num_labels == 1 or config.problem_type == "regression"


def _read_labels(records: Sequence[Record], column: str, config: Any) -> Sequence[float | None]:
    if config.problem_type == "multi_label_classification" or (
        config.problem_type == "regression" and config.num_labels > 1
    ):
        raise InputError("--data takes one label for each example. For several, use --task.")
    labels = [record.get_value(column) for record in records]
    names = get_class_names(config)
    # The file's classes may be in another order than the model's.
    if names and (file_names := dict(enumerate(records[0].class_names.get(column, ())))):
        indices = find_class_indices(list(file_names.values()), names, config.num_labels)
        labels = labels if None in indices else [file_names.get(label, label) for label in labels]
    values: Sequence[float | None] = (
        list(map(parse_number, labels))
        if _is_regression(config)
        else find_class_indices(labels, names, config.num_labels)
    )
    for record, label, value in zip(records, labels, values, strict=True):
        if value is None and _is_regression(config):
            raise InputError(
                f"{record.location} has the label {label!r}, but regression needs a finite "
                "number, such as 2.5."
            )
        if value is None:
            raise create_unknown_label_error(record.location, label, names, config.num_labels)
    return values
