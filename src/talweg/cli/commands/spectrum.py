"""`talweg spectrum`: the curvature of one model."""

from pathlib import Path
from typing import Annotated

import typer

from talweg.cli.output import JsonOption, print_json, print_table, show_progress
from talweg.cli.task import TaskOptions, add_task_options
from talweg.errors import InputError

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


@add_task_options
def spectrum(
    task_options: TaskOptions,
    checkpoint: Annotated[
        Path | None,
        typer.Argument(
            help="Weights to measure, or a run directory for its newest. Default: the task's."
        ),
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="Lanczos steps.")] = 100,
    last_layers: Annotated[
        int | None, typer.Option(min=1, help="Measure only this many layers, from the output back.")
    ] = None,
    gauss_newton: Annotated[
        bool, typer.Option("--gauss-newton", help="Use it in place of the Hessian.")
    ] = False,
    memory: Annotated[
        float | None, typer.Option(min=0, help="Budget in GB. Half of what is free, unless given.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Write the eigenvalues' plot: .png, .svg or .pdf.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Measure a model's sharpness, outliers, N_eff and SANE."""
    if plot is not None and plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise InputError(f"--plot is {plot}. It must end in one of {', '.join(_PLOT_SUFFIXES)}.")
    from talweg import curvature
    from talweg.storage.checkpoints import find_checkpoints, load_weights

    if checkpoint is not None:
        checkpoint = Path(str(find_checkpoints(checkpoint)[-1]))
    objective = task_options.load(checkpoint).objective
    if checkpoint is not None and not task_options.loads_checkpoint:
        load_weights(objective.model, checkpoint)
    operator_class = curvature.GaussNewton if gauss_newton else curvature.Hessian
    operator = operator_class(objective, last_layers=last_layers, memory=memory and memory * 1e9)
    with show_progress("Lanczos steps") as progress:
        result = curvature.spectrum(operator, steps, progress=progress)

    summary = {
        "checkpoint": checkpoint and str(checkpoint),
        "matrix": operator_class.__name__,
        "mode": result.mode,
        "parameters": operator.shape[0],
        "steps": result.steps,
        "loss": operator.loss(),
        "sharpness": result.sharpness,
        "most_negative": result.most_negative,
        "outliers": len(result.outliers),
        "effective_parameters": result.effective_parameters(),
        "sane": result.sane(),
    }
    if json:
        print_json(
            {**summary, "values": result.values.tolist(), "residuals": result.residuals.tolist()}
        )
    else:
        rows = [
            (name.replace("_", " "), value) for name, value in summary.items() if value is not None
        ]
        print_table(["measure", "value"], rows)
    if plot is not None:
        from talweg.report.pictures import save_figure

        save_figure(result.plot, plot)
