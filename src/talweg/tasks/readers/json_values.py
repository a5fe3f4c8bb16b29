"""The rows of a JSON or JSON Lines file, streamed."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from talweg.errors import InputError
from talweg.tasks.readers.text import CHUNK_CHARACTERS, MAX_ROW_CHARACTERS, open_text

# Keys under which a JSON document may hold its list of rows.
_WRAPPER_KEYS = ("data", "rows", "records", "examples", "items")
_SEPARATORS = re.compile(r"[\s,:\ufeff]*")


def read_json_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield the items of the file's array of rows, or else each top-level value."""
    with open_text(path) as file:
        stream = _JsonStream(file, path)
        if not (is_wrapped := path.suffix.lower() == ".json" and _seek_wrapped_array(stream)):
            file.seek(0)
            stream = _JsonStream(file, path)
        if stream.peek() == "[":
            stream.advance(1)
            yield from _number_rows(stream.decode_until("]"))
            if is_wrapped:
                list(stream.decode_until("}"))
            if stream.peek():
                raise InputError(f"{path}, line {stream.line_number} follows the end of the array.")
        while stream.peek():
            position, value = f"line {stream.line_number}", stream.decode()
            if _is_column_oriented(value):
                indices = next(iter(value.values()))
                yield from _number_rows({k: v.get(i) for k, v in value.items()} for i in indices)
            else:
                yield position, value


def _number_rows(rows: Iterator[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"row {number}", row) for number, row in enumerate(rows, start=1))


def _seek_wrapped_array(stream: "_JsonStream") -> bool:
    """Advance to the array under one of the first object's `_WRAPPER_KEYS`, if it has one."""
    if stream.peek() != "{":
        return False
    stream.advance(1)
    while stream.peek() == '"':
        key = stream.decode()
        if stream.peek() == "[" and key in _WRAPPER_KEYS:
            return True
        stream.decode()
    return False


def _is_column_oriented(value: Any) -> bool:
    """pandas writes {column: {row index: value}} by default."""
    return (
        isinstance(value, dict)
        and bool(value)
        and all(isinstance(c, dict) and "".join(c).isdecimal() for c in value.values())
    )


class _JsonStream:
    """Decodes consecutive JSON values with `json`, holding only a window of the file."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path, self._decoder = file, path, json.JSONDecoder()
        self._window, self._offset = "", 0
        self.line_number = 1

    def advance(self, length: int) -> None:
        self.line_number += self._window.count("\n", self._offset, self._offset + length)
        self._offset += length

    def peek(self) -> str:
        """Skip separators and return the next character, or "" at the end of the file."""
        while True:
            match = _SEPARATORS.match(self._window, self._offset)
            self.advance(len(match[0]) if match else 0)
            if self._offset < len(self._window) or not self._extend_window():
                return self._window[self._offset : self._offset + 1]

    def decode(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._window, self._offset)
            except (ValueError, RecursionError) as error:
                location = f"{self._path}, line {self.line_number}"
                reason = getattr(error, "msg", type(error).__name__)
                if len(self._window) - self._offset > MAX_ROW_CHARACTERS:
                    raise InputError(
                        f"{location} is not JSON ({reason}), or is longer than "
                        f"{MAX_ROW_CHARACTERS:,} characters. Put one object on each line."
                    ) from None
                if not self._extend_window():
                    raise InputError(f"{location} is not JSON ({reason}).") from None
            else:
                self.advance(end - self._offset)
                return value

    def decode_until(self, bracket: str) -> Iterator[Any]:
        """Yield the values before a closing `bracket`, and skip it."""
        while self.peek() != bracket:
            yield self.decode()
        self.advance(1)

    def _extend_window(self) -> bool:
        remainder = self._window[self._offset :]
        chunk = self._file.read(max(CHUNK_CHARACTERS, len(remainder)))
        self._window, self._offset = remainder + chunk, 0
        return bool(chunk)
