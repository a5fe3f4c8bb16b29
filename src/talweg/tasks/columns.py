"""Choosing the columns of a task by their conventional names, or refusing to guess."""

import re
from collections.abc import Sequence

from talweg.errors import InputError
from talweg.tasks.records import Record, normalize_column

Columns = tuple[str, ...]

CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
_TEXT_PAIRS = (
    *(("sentence1", "sentence2"), ("sentence_1", "sentence_2"), ("sentence_a", "sentence_b")),
    *(("text1", "text2"), ("text_1", "text_2"), ("text_a", "text_b"), ("text", "text_pair")),
    *(("question1", "question2"), ("question", "sentence"), ("question", "passage")),
    *(("premise", "hypothesis"), ("query", "passage")),
)
_SOURCE_TARGET_PAIRS = (
    *(("source", "target"), ("src", "tgt"), ("source_text", "target_text")),
    *(("input", "output"), ("input", "target"), ("inputs", "targets")),
    *(("input_text", "target_text"), ("prompt", "completion"), ("question", "answer")),
    *((name, "summary") for name in ("text", "document", "article", "dialogue")),
    ("article", "highlights"),
)
_LABEL_NAMES = ("label", "labels")
_OTHER_LABEL_NAMES = ("target", "class", "category", "sentiment", "score", "y")
_MAX_LISTED_COLUMNS = 20
_METADATA_NAME = re.compile(r"(.*[_ ])?(id|idx|index|uuid)|label_(text|name)|unnamed: \d+")


def choose_language_columns(
    records: Sequence[Record], requested: Sequence[str] | None, *, is_causal: bool
) -> Columns:
    """Return a text or conversation column, or a prompt and a completion column."""
    candidates: list[Columns] = [("text",)]
    if is_causal:
        candidates += [*((name,) for name in CONVERSATION_COLUMNS), ("prompt", "completion")]
    names = [name for name in _get_column_names(records) if not _METADATA_NAME.fullmatch(name)]
    if len(names) == 1:
        candidates = [tuple(names)]
    usages = {1: "TEXT_OR_MESSAGES", 2: "PROMPT,COMPLETION"} if is_causal else {1: "TEXT"}
    return _choose_columns(records, requested, candidates, usages)


def choose_source_target_columns(
    records: Sequence[Record], requested: Sequence[str] | None
) -> Columns:
    return _choose_columns(records, requested, _SOURCE_TARGET_PAIRS, {2: "SOURCE,TARGET"})


def choose_classification_columns(
    records: Sequence[Record], requested: Sequence[str] | None
) -> Columns:
    """Return one or two text columns, followed by the label column."""
    names = _get_column_names(records)
    labels = [name for name in names if name in _LABEL_NAMES] or [
        name for name in names if name in _OTHER_LABEL_NAMES
    ]
    texts = [
        name
        for name in names
        if name not in labels
        and not _METADATA_NAME.fullmatch(name)
        and any(_is_text(record.values.get(name)) for record in records)
    ]
    # Beside "text", other strings are metadata, unless their name suggests a second input.
    if [name for name in texts if re.search("text|title|question|query", name)] == ["text"]:
        texts = ["text"]
    inputs: Sequence[Columns] = [tuple(texts)] if len(texts) == 1 else _TEXT_PAIRS
    candidates = [(*columns, label) for columns in inputs for label in labels]
    return _choose_columns(records, requested, candidates, {2: "TEXT,LABEL", 3: "TEXT,TEXT,LABEL"})


def _is_text(value: object) -> bool:
    """In CSV, a numeric column holds strings too."""
    return isinstance(value, str) and not re.fullmatch(r"\s*[-+\d.,eE:/]*\s*", value)


def _get_column_names(records: Sequence[Record]) -> list[str]:
    return list(dict.fromkeys(name for record in records for name in record.values))


def _choose_columns(
    records: Sequence[Record],
    requested: Sequence[str] | None,
    candidates: Sequence[Columns],
    usages: dict[int, str],
) -> Columns:
    names = _get_column_names(records)
    usage = " or ".join(f"--columns {text}" for text in usages.values())
    available = f"The data has the columns {', '.join(map(repr, names[:_MAX_LISTED_COLUMNS]))}"
    available += ", …" * (len(names) > _MAX_LISTED_COLUMNS)
    if requested is not None:
        columns = tuple(map(normalize_column, requested))
        if len(columns) not in usages:
            raise InputError(f"Got {len(columns)} columns, but this model takes {usage}.")
        if missing := [name for name in columns if name not in names]:
            raise InputError(f"{available}, and not {missing[0]!r}. Pass {usage}.")
        return columns
    matches = [columns for columns in candidates if set(columns) <= set(names)]
    if len(matches) != 1:
        problem = "which is ambiguous" if matches else "which do not identify the task"
        raise InputError(f"{available}, {problem}. Pass {usage}.")
    return matches[0]
