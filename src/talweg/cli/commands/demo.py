"""`talweg demo`"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from talweg.cli.output import JsonOption, print_json, print_table, show_progress


def demo(
    out: Annotated[
        Path, typer.Option(help="The output directory for the logs and the report.")
    ] = Path("talweg-demo"),
    as_json: JsonOption = False,
) -> None:
    """Train two small networks with tracking and averaging, and write their report."""
    with show_progress("Training on Fashion-MNIST") as progress:
        from talweg.studies.demo import run_demo

        summaries, report = run_demo(out, progress)
    if as_json:
        print_json(
            {"models": [asdict(model) for model in summaries], "report": str(report.resolve())}
        )
        return
    print_table(
        ["", "held-out loss", "accuracy", "sharpness", "2/lr", "SANE"],
        (
            [
                model.name,
                model.held_out_loss,
                f"{model.held_out_accuracy:.1%}",
                model.sharpness,
                model.threshold,
                model.sane,
            ]
            for model in summaries
        ),
    )
    typer.echo(f"\nReport: {report.resolve()}")
