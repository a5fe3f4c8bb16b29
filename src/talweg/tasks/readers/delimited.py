"""The rows of a CSV or TSV file."""

import csv
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from talweg.errors import InputError
from talweg.tasks.readers.text import MAX_ROW_CHARACTERS, open_text


def read_delimited_rows(path: Path, delimiters: str) -> Iterator[tuple[str, Any]]:
    previous_limit = csv.field_size_limit(MAX_ROW_CHARACTERS)
    try:
        with open_text(path) as file:
            header_line = next((line for line in file if line.strip()), "")
            delimiter = max(delimiters, key=header_line.count)
            file.seek(0)
            # TSV is written both with quoting (pandas) and without it (GLUE).
            is_quoted = delimiters != "\t" or _has_valid_quoting(file)
            file.seek(0)
            reader = csv.reader(
                file,
                delimiter=delimiter,
                quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
                skipinitialspace=f"{delimiter} " in header_line,
                strict=True,
            )
            try:
                yield from _label_fields(reader, path)
            except csv.Error as error:
                raise InputError(
                    f"{path}, line {reader.line_num} is not valid CSV ({error}). Check the quotes."
                ) from None
    finally:
        csv.field_size_limit(previous_limit)


def _has_valid_quoting(file: TextIO) -> bool:
    try:
        deque(csv.reader(file, delimiter="\t", strict=True), maxlen=0)
    except csv.Error:
        return False
    return True


def _label_fields(reader: Any, path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    rows = (row for row in reader if any(map(str.strip, row)))
    header: list[str] = next(rows, [])
    header_line_number, names = reader.line_num, list(filter(None, map(str.strip, header)))
    if len(set(names)) < len(names):
        raise InputError(f"{path}, line {header_line_number} repeats a column name: {names}.")
    for row in rows:
        if len(row) < len(header) or any(row[len(header) :]):
            raise InputError(
                f"{path}, line {reader.line_num} has {len(row)} fields, but the header on line "
                f"{header_line_number} has {len(header)}. The header must be the first row, and a "
                "field that contains the delimiter must be quoted."
            )
        # Concatenated files repeat the header.
        if row != header:
            fields = zip(header, row, strict=False)
            yield f"line {reader.line_num}", {name: text for name, text in fields if name.strip()}
