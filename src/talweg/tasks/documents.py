"""The documents of a `--text` file."""

import sys
from pathlib import Path

from talweg.errors import InputError
from talweg.tasks.readers.text import open_text
from talweg.tasks.records import is_plain_text, sample_records

MAX_FILE_BYTES = 20_000_000


def read_documents(path: Path) -> list[str]:
    """Return the whole of a plain file, or the "text" of each row of a structured one."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over {MAX_FILE_BYTES // 10**6} MB. Use --data, which samples.")
    if is_plain_text(path):
        with open_text(path) as file:
            if content := file.read().strip():
                return [content]
        raise InputError(f"{path} is empty.")
    records = sample_records(path, sys.maxsize).items
    for record in records:
        if not isinstance(record.values.get("text"), str):
            raise InputError(
                f'{record.location} must be a string, or a row with a string under "text". '
                "For other columns use --data."
            )
    return [record.get_text("text") for record in records]
