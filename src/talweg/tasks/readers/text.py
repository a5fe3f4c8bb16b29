"""Opening a text file, and reading a plain one in passages."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from talweg.errors import InputError

CHUNK_CHARACTERS, PASSAGE_CHARACTERS = 1 << 20, 1 << 16
MAX_ROW_CHARACTERS = 50_000_000
_ENCODING_ADVICE = "Save it as UTF-8 text, uncompressed."


def read_passages(path: Path) -> Iterator[str]:
    """Yield a plain file in pieces of about PASSAGE_CHARACTERS that end with a line."""
    with open_text(path) as file:
        while passage := file.read(PASSAGE_CHARACTERS) + file.readline(PASSAGE_CHARACTERS):
            yield passage


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            if "\0" in file.read(4096):
                raise InputError(f"{path} holds NUL characters, as UTF-16 does. {_ENCODING_ADVICE}")
            file.seek(0)
            yield file
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 ({error.reason}). {_ENCODING_ADVICE}") from None
