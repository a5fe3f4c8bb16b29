"""`talweg rank`: compare the curvature of several models."""

from pathlib import Path
from typing import Annotated

import typer

from talweg.cli.commands.average import KeyOption
from talweg.cli.output import JsonOption, print_json, print_table, show_progress
from talweg.cli.task import TaskOptions, add_task_options
from talweg.errors import InputError


@add_task_options
def rank(
    paths: Annotated[
        list[Path], typer.Argument(help="Checkpoints, their directory, or run directories.")
    ],
    task_options: TaskOptions,
    held_out: Annotated[
        str | None,
        typer.Option(help="Held-out data: FILE.py:FUNC beside --task, or else a data file."),
    ] = None,
    by: Annotated[
        str | None,
        typer.Option(help="sane, effective_parameters, sharpness, loss or held_out_loss."),
    ] = None,
    best: Annotated[
        bool, typer.Option("--best", help="Take each of several runs at its lowest held-out loss.")
    ] = False,
    steps: Annotated[
        int, typer.Option(min=0, help="Lanczos steps for each checkpoint; 0 gives only the loss.")
    ] = 100,
    last_layers: Annotated[
        int | None, typer.Option(min=1, help="Measure only this many layers before the output.")
    ] = None,
    key: KeyOption = None,
    json: JsonOption = False,
) -> None:
    """List checkpoints or tracked runs by sharpness, N_eff and SANE."""
    from talweg.analysis.rank import rank as rank_models
    from talweg.storage.checkpoints import list_checkpoints
    from talweg.storage.runs.file import FILE_NAME

    if not task_options.is_given:
        if held_out or not all(p.name == FILE_NAME or (p / FILE_NAME).exists() for p in paths):
            raise InputError(
                "Checkpoints need --task FILE.py:FUNC, --data PATH or --text FILE. Without any, "
                f"each path must be a run directory, with its {FILE_NAME}."
            )
        ranking = rank_models(paths, by=by, at="best" if best else "last")
    else:
        task = task_options.load(Path(str(list_checkpoints(paths)[0])))
        held_out_objective = None if held_out is None else task_options.load_other(held_out, task)
        with show_progress("Measuring checkpoints") as progress:
            ranking = rank_models(
                task.objective,
                paths,
                held_out=held_out_objective,
                by=by,
                steps=steps,
                last_layers=last_layers,
                key=key,
                progress=progress,
            )
    if json:
        print_json(ranking.as_dict())
    else:
        print_table(*ranking.table())
        for note in ranking.notes:
            typer.echo(f"Note: {note}", err=True)
