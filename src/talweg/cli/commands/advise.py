"""`talweg advise`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from talweg.cli.commands.average import ForceOption, KeyOption, LoraRankOption
from talweg.cli.output import JsonOption, print_json, print_table, show_progress
from talweg.cli.task import TaskOptions, add_task_options, load_objective

if TYPE_CHECKING:
    from talweg.analysis.advice import Advice


@add_task_options
def advise(
    checkpoints: Annotated[
        list[Path], typer.Argument(help="Checkpoints, a run's directory, or a snapshot directory.")
    ],
    task_options: TaskOptions,
    batchnorm_task: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.py:FUNC", help="Like --task, with training batches for BatchNorm."
        ),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Save the chosen model here.")] = None,
    force: ForceOption = False,
    report: Annotated[Path | None, typer.Option(help="Write an HTML report here.")] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Plot the candidates, or the loss against the EMA length.")
    ] = None,
    by: Annotated[
        Literal["loss", "metric"],
        typer.Option(help="What chooses an EMA length: the loss, or the accuracy."),
    ] = "loss",
    explain: Annotated[
        bool | None,
        typer.Option(
            help="Measure the curvature and the ablation.", show_default="under 50M parameters"
        ),
    ] = None,
    lora_rank: LoraRankOption = None,
    key: KeyOption = None,
    as_json: JsonOption = False,
) -> None:
    """Say whether to average a run's checkpoints, which ones, and why; or choose its EMA length."""
    import talweg
    from talweg.analysis.advice.loading import find_snapshot_directory
    from talweg.storage.checkpoints import check_output, find_checkpoints

    snapshot_directory = find_snapshot_directory(checkpoints)
    sources = [snapshot_directory] if snapshot_directory else find_checkpoints(checkpoints)
    for path, can_replace in (out, force), (report, True), (plot, True):
        if path is not None:
            check_output(path, [*sources, *task_options.input_paths], force=can_replace)
    task = task_options.load(Path(str(sources[-1])))
    batchnorm_data = None if batchnorm_task is None else load_objective(batchnorm_task)
    with show_progress("Measuring") as progress:
        advice = talweg.advise(
            task.objective,
            sources,
            batchnorm_data=batchnorm_data,
            metric=task.metric,
            by=by,
            explain=explain,
            key=key,
            lora_rank=lora_rank,
            progress=progress,
        )
    # Printed first, so that a failed write does not lose the result.
    if as_json:
        print_json(advice.as_dict())
    else:
        _print_advice(advice)
    if out is not None:
        for note in advice.save(out, force=force):
            typer.echo(f"Note: {note}", err=True)
        typer.echo(f"Wrote {out}.", err=True)
    if report is not None:
        talweg.write_report(advice, out=report)
        typer.echo(f"Wrote {report}.", err=True)
    if plot is not None:
        from talweg.report.pictures import save_figure

        save_figure(advice.plot, plot)
        typer.echo(f"Wrote {plot}.", err=True)


def _print_advice(advice: "Advice") -> None:
    from talweg.analysis.advice.result import format_estimate

    typer.echo(f"{advice.verdict}\n")
    outcomes = [advice.loss, *filter(None, [advice.metric])]
    rows = [
        (f"Average of {advice.average.label}", *(o.average for o in outcomes)),
        (f"Best checkpoint, {advice.best_single.label}", *(o.best_single for o in outcomes)),
        (f"Last checkpoint, {advice.last.label}", *(o.last for o in outcomes)),
        ("The average's gain over the best", *(format_estimate(o.gain) for o in outcomes)),
        (
            "The average's gain over the last",
            *(format_estimate(o.gain_over_last) for o in outcomes),
        ),
    ]
    if advice.ema_sweep:
        # The only unaveraged weights are the last, which are therefore also the best.
        rows = rows[::2]
    print_table([f"On {advice.examples[1]:,} fresh examples", *(o.name for o in outcomes)], rows)
    if advice.average.kind == "soup":
        members = zip(advice.names, advice.average.weights, strict=True)
        typer.echo(f"\nThe soup is {', '.join(name for name, weight in members if weight)}.")
    if advice.explanation:
        typer.echo("\n" + "\n".join(advice.explanation.text))
    for note in advice.notes:
        typer.echo(f"Note: {note}", err=True)
