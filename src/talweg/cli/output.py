"""Results go to stdout, as a table or as JSON. Progress goes to stderr."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
ProgressCallback = Callable[[int, int | None], None]

_LOG_INTERVAL_SECONDS = 30


def print_json(result: Any) -> None:
    typer.echo(json.dumps(result, indent=2, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for title in header:
        table.add_column(Text(title), overflow="fold")
    for row in rows:
        # `Text` prevents brackets in users' names from being parsed as markup.
        table.add_row(*(Text(_format_cell(cell)) for cell in row))
    Console().print(table)


def _format_cell(cell: object) -> str:
    return f"{cell:.4g}" if isinstance(cell, float) else str(cell)


@contextmanager
def show_progress(description: str) -> Iterator[ProgressCallback]:
    """Yield a function `(completed, total)` that updates a bar. `total` is None if unknown."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield _create_progress_logger(description)
        return
    with Progress(console=console, transient=True) as bar:
        task = bar.add_task(description, total=None)
        yield lambda completed, total: bar.update(task, completed=completed, total=total)


def _create_progress_logger(description: str) -> ProgressCallback:
    """A batch job's log cannot redraw a bar, so it gets a line at intervals."""
    last_time = time.monotonic()

    def log_progress(completed: int, total: int | None) -> None:
        nonlocal last_time
        if time.monotonic() - last_time >= _LOG_INTERVAL_SECONDS:
            last_time = time.monotonic()
            suffix = f" of {total:,}" if total else ""
            typer.echo(f"{description}: {completed:,}{suffix}", err=True)

    return log_progress
