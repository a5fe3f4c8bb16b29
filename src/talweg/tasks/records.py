"""A sample of the rows of a data file, in any supported format."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from talweg.errors import InputError
from talweg.tasks.readers.delimited import read_delimited_rows
from talweg.tasks.readers.json_values import read_json_rows
from talweg.tasks.readers.text import CHUNK_CHARACTERS, open_text
from talweg.tasks.sampling import Sample, sample_items

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".jsonlines")
_DELIMITERS = {".csv": ",;\t", ".tsv": "\t", ".tab": "\t"}
_PARQUET_SUFFIXES = (".parquet", ".pq")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


@dataclass(frozen=True)
class Record:
    location: str
    """The file, and the line or row, for error messages."""
    values: dict[str, Any]
    """By column name, stripped and in lower case. A bare string is under "text"."""
    class_names: Mapping[str, Sequence[str]]
    """For a column of class indices, the names that the file gives them."""

    def get_value(self, column: str) -> Any:
        value = self.values.get(column)
        if value is None or (isinstance(value, float) and math.isnan(value)):
            raise InputError(f"{self.location} has no value in column {column!r}.")
        return value

    def get_text(self, column: str) -> str:
        value = self.get_value(column)
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            raise InputError(
                f"{self.location} has a {type(value).__name__} in column {column!r}, not text. "
                "Choose the columns with --columns."
            )
        if _SURROGATE.search(text := str(value)):
            raise InputError(f"{self.location} has an unpaired surrogate escape in {column!r}.")
        return text


def sample_records(path: Path, size: int, seed: int = 0) -> Sample[Record]:
    """Return at most `size` rows of a JSON, JSON Lines, CSV, TSV or Parquet file."""
    suffix, class_names = path.suffix.lower(), {}
    if suffix in _PARQUET_SUFFIXES:
        from talweg.tasks.readers.parquet import read_class_names, sample_parquet_rows

        sample = sample_parquet_rows(path, size, seed)
        class_names = {normalize_column(c): names for c, names in read_class_names(path).items()}
    elif suffix in _DELIMITERS:
        sample = sample_items(read_delimited_rows(path, _DELIMITERS[suffix]), size, seed)
    else:
        sample = sample_items(read_json_rows(path), size, seed)
    if not sample.items:
        raise InputError(f"{path} is empty: it has no rows of data.")
    rows = ((f"{path}, {position}", row) for position, row in sample.items)
    records = [Record(location, _get_values(location, row), class_names) for location, row in rows]
    return Sample(records, sample.total_count)


def is_plain_text(path: Path) -> bool:
    """Whether `path` is one document. JSON Lines is recognised under any suffix."""
    if path.suffix.lower() in (*_JSON_SUFFIXES, *_DELIMITERS, *_PARQUET_SUFFIXES):
        return False
    with open_text(path) as file:
        first_line = file.read(CHUNK_CHARACTERS).lstrip().partition("\n")[0]
    try:
        return not isinstance(json.loads(first_line), dict)
    except (ValueError, RecursionError):
        return True


def normalize_column(name: str) -> str:
    return name.strip().lower()


def _get_values(location: str, row: Any) -> dict[str, Any]:
    if isinstance(row, str):
        return {"text": row}
    if isinstance(row, list):
        return {"messages": row}
    if not isinstance(row, dict):
        raise InputError(f"{location} must be an object or a string, got {row!r}.")
    # Translation datasets nest one text for each language.
    if isinstance(row.get("translation"), dict):
        row.update(row.pop("translation"))
    values = {normalize_column(name): value for name, value in row.items()}
    if len(values) < len(row):
        raise InputError(f"{location} has column names that differ only in case: {list(row)}.")
    return values
