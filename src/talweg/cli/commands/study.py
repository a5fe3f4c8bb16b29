"""`talweg study`: the papers' experiments."""

from pathlib import Path
from typing import Annotated

import typer

from talweg.cli.output import JsonOption, print_json, print_table, show_progress
from talweg.errors import InputError


def study(
    name: Annotated[str | None, typer.Argument(help="Omit it to list the studies.")] = None,
    data: Annotated[
        Path, typer.Option(help="The data directory. Missing data sets are downloaded.")
    ] = Path("data"),
    out: Annotated[Path | None, typer.Option(help="By default, runs/NAME.")] = None,
    seeds: Annotated[int, typer.Option(min=1)] = 3,
    device: str = "cpu",
    only: Annotated[
        list[str] | None, typer.Option(help="Run the cases with this word in their name.")
    ] = None,
    length: Annotated[float, typer.Option(help="The fraction of the paper's epochs.")] = 1.0,
    rows: Annotated[
        int | None, typer.Option(help="The maximum number of training and of test examples.")
    ] = None,
    width: Annotated[
        float, typer.Option(help="The fraction of an image network's channels.")
    ] = 1.0,
    pretrained: Annotated[
        str | None, typer.Option(help="A Hugging Face model that replaces the paper's.")
    ] = None,
    bfloat16: Annotated[bool, typer.Option(help="Train in mixed precision.")] = False,
    jobs: Annotated[int, typer.Option(min=1, help="The number of worker processes.")] = 1,
    timeout: Annotated[
        float | None, typer.Option(min=0, help="Save and stop after this many seconds.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Run one of the papers' experiments. The same command resumes it."""
    from talweg.studies.results import HEADER
    from talweg.studies.runner import STUDIES, run_study
    from talweg.studies.study import Size, replace_non_finite

    if name is None:
        titles = {key: definition.title for key, definition in STUDIES.items()}
        return print_json(titles) if as_json else print_table(["Study", "Title"], titles.items())
    output_directory = out or Path("runs", name)
    try:
        with show_progress("Trials") as progress:
            results = run_study(
                name,
                data_directory=data,
                output_directory=output_directory,
                seed_count=seeds,
                device=device,
                size=Size(length, rows, width, pretrained, bfloat16),
                only=only or (),
                process_count=jobs,
                timeout=timeout,
                progress=progress,
            )
    except ModuleNotFoundError as error:
        raise InputError(f"This study needs {error.name}: install talweg[data].") from None
    typer.echo(f"Report: {output_directory / 'report.html'}", err=True)
    if as_json:
        return print_json(replace_non_finite(results.as_dict()))
    return print_table(HEADER, (value.format_row() for value in results.values))
