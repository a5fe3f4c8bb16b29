"""A sample of the rows of a Parquet file."""

import json
import re
from collections import deque
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import parquet

from talweg.errors import InputError
from talweg.tasks.sampling import Sample, sample_items

_BUFFER_BYTES, _BATCH_SIZE = 1 << 20, 256
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


def sample_parquet_rows(path: Path, size: int, seed: int) -> Sample[tuple[str, Any]]:
    try:
        # By default, pyarrow keeps every row group that it has read in memory.
        with parquet.ParquetFile(path, pre_buffer=False, buffer_size=_BUFFER_BYTES) as file:
            columns = [n for n in file.schema_arrow.names if not _PANDAS_INDEX.fullmatch(n)]
            sample = sample_items(range(file.metadata.num_rows), size, seed)
            pending, start, rows = deque(sample.items), 0, []
            for batch in file.iter_batches(_BATCH_SIZE, columns=columns):
                while pending and pending[0] < start + len(batch):
                    index = pending.popleft()
                    (row,) = batch.slice(index - start, 1).to_pylist(maps_as_pydicts="lossy")
                    rows.append((f"row {index + 1}", {k: _drop_nulls(v) for k, v in row.items()}))
                start += len(batch)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from None
    return Sample(rows, sample.total_count)


def read_class_names(path: Path) -> dict[str, list[str]]:
    """Return the names of each ClassLabel column, which Hugging Face datasets stores as indices."""
    metadata = json.loads((parquet.read_schema(path).metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features", {})
    return {
        column: feature["names"]
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


def _drop_nulls(value: Any) -> Any:
    """A struct has the fields of all rows, so a tool call would get every other's arguments."""
    if isinstance(value, dict):
        return {key: _drop_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_drop_nulls, value)) if isinstance(value, list) else value
