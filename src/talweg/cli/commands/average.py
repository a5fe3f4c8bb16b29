"""`talweg average`."""

import dataclasses
import warnings
from pathlib import Path
from typing import Annotated

import typer

from talweg.cli.output import JsonOption, print_json, print_table, show_progress
from talweg.cli.task import TaskOptions, add_task_options
from talweg.errors import InputError

CheckpointsArgument = Annotated[
    list[Path], typer.Argument(help="Checkpoints, or a run's directory.")
]
ForceOption = Annotated[bool, typer.Option("--force", help="Replace an existing output.")]
LoraRankOption = Annotated[
    int | None, typer.Option(help="Truncate LoRA updates to this rank by SVD.", metavar="N")
]
KeyOption = Annotated[
    str | None, typer.Option(help="The weight set to use, in checkpoints that have several.")
]


@add_task_options
def average(
    checkpoints: CheckpointsArgument,
    out: Annotated[Path, typer.Option(help="The file or directory to write.")],
    task_options: TaskOptions,
    last: Annotated[
        int | None, typer.Option(help="Average only the newest N.", metavar="N")
    ] = None,
    weights: Annotated[
        str | None,
        typer.Option(help="One for each checkpoint, in the order given.", metavar="1,2,4"),
    ] = None,
    decay: Annotated[
        float | None, typer.Option(help="Each coefficient is this fraction of the next.")
    ] = None,
    key: KeyOption = None,
    relative_std: Annotated[
        float | None,
        typer.Option(help="Reconstruct this EMA length from a snapshot directory.", metavar="X"),
    ] = None,
    step: Annotated[
        int | None, typer.Option(help="With --relative-std: the snapshot's step.", metavar="N")
    ] = None,
    lora_rank: LoraRankOption = None,
    allow_unrelated: Annotated[
        bool, typer.Option("--allow-unrelated", help="Accept unrelated initialisations.")
    ] = False,
    allow_stale_batchnorm: Annotated[
        bool,
        typer.Option(
            "--allow-stale-batchnorm", help="Average the statistics of distant checkpoints."
        ),
    ] = False,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Average checkpoints. With --data or --task, recompute BatchNorm statistics on its batches."""
    if relative_std is not None:
        options = {
            "last": last,
            "weights": weights,
            "decay": decay,
            "key": key,
            "lora-rank": lora_rank,
        }
        if conflicts := [name for name, value in options.items() if value is not None]:
            raise InputError(f"--{conflicts[0]} does not apply with --relative-std.")
        if len(checkpoints) != 1:
            raise InputError(
                f"--relative-std takes one snapshot directory, got {len(checkpoints)}."
            )
        _write_reconstruction(checkpoints[0], out, relative_std, step, task_options, force, as_json)
        return
    if step is not None:
        raise InputError("--step needs --relative-std.")
    try:
        coefficients = None if weights is None else [float(part) for part in weights.split(",")]
    except ValueError:
        raise InputError(f"--weights is {weights!r}, not numbers with commas between.") from None
    from talweg.averaging import average_checkpoints
    from talweg.storage.checkpoints import check_output, find_checkpoints

    data = None
    if task_options.is_given:
        sources = find_checkpoints(checkpoints)
        check_output(out, [*sources, *task_options.input_paths], force=force)
        data = task_options.load(Path(str(sources[-1]))).objective
    with show_progress("Averaging") as progress, warnings.catch_warnings():
        # The library's notes are printed below, without a line of source.
        warnings.filterwarnings("ignore", module=__name__)
        result = average_checkpoints(
            checkpoints,
            out,
            last=last,
            weights=coefficients,
            decay=decay,
            key=key,
            batchnorm_data=data,
            lora_rank=lora_rank,
            allow_unrelated=allow_unrelated,
            allow_stale_batchnorm=allow_stale_batchnorm,
            force=force,
            progress=progress,
        )
    for note in result.notes:
        typer.echo(f"Note: {note}", err=True)
    if as_json:
        print_json(dataclasses.asdict(result) | {"path": str(result.path)})
        return
    print_table(["Checkpoint", "Weight"], zip(result.checkpoints, result.weights, strict=True))
    if result.lora_error is not None:
        typer.echo(f"The truncated LoRA updates have a relative error of {result.lora_error:.2%}.")
    _print_output_path(out, result.refreshed)


def _write_reconstruction(
    directory: Path,
    out: Path,
    relative_std: float,
    step: int | None,
    task_options: TaskOptions,
    force: bool,
    as_json: bool,
) -> None:
    from talweg import reconstruct_ema
    from talweg.averaging.batchnorm import create_refresh_objective, find_stale_layers
    from talweg.averaging.checkpoints.statistics import recalibrate_checkpoint
    from talweg.storage.checkpoints import check_output, write_checkpoint

    check_output(out, [directory, *task_options.input_paths], force=force)
    result = reconstruct_ema(directory, relative_std, step=step)
    checkpoint, refreshed = result.checkpoint, False
    data = task_options.load(directory).objective if task_options.is_given else None
    if data is not None and (layers := find_stale_layers(data.model)):
        data = create_refresh_objective(data.model, data, distributed=False)
        recalibrate_checkpoint(checkpoint, data, layers)
        refreshed = True
    write_checkpoint(out, checkpoint, checkpoint, replace_directory=force)
    if as_json:
        fields = "relative_std", "step", "fit_error", "snapshot_count"
        summary = {name: getattr(result, name) for name in fields}
        print_json({"path": str(out), **summary, "refreshed": refreshed})
        return
    typer.echo(str(result))
    _print_output_path(out, refreshed)


def _print_output_path(out: Path, refreshed: bool) -> None:
    typer.echo(f"Wrote {out}{', with recomputed BatchNorm statistics' if refreshed else ''}.")
