"""`talweg report`"""

from pathlib import Path
from typing import Annotated

import typer


def report(
    runs: Annotated[list[Path], typer.Argument(help="Directories that were passed as run=.")],
    out: Annotated[Path, typer.Option(help="The output HTML file.")] = Path("report.html"),
    title: Annotated[str, typer.Option(help="The page heading.")] = "Training report",
) -> None:
    """Write one HTML file for a run, or for several compared."""
    from talweg.report import write_report

    typer.echo(write_report(*runs, out=out, title=title))
