"""Write a sample of every stored format with the talweg that is importable.

    python -m tests.formats.write_samples tests/formats/version-N

Run it once for each release that changes a format. Existing samples are never rewritten:
`version-1` was written by commit 692a311 with torch 2.13.
"""

import contextlib
import copy
import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed.checkpoint as dcp

import talweg
from tests.formats import training_runs as runs

SAVE_STEP = 7


def write_averager_states():
    Path("averager").mkdir()
    for name, case in runs.AVERAGING_CASES.items():
        run = runs.LoopRun(case).train_until(SAVE_STEP)
        sample = {"live": copy.deepcopy(run.state_dict()), "result_at_save": run.get_result()}
        with run.averager.applied():
            sample["applied"] = copy.deepcopy(run.state_dict())
        sample["result"] = runs.LoopRun(case).train_until(runs.TOTAL_STEPS).get_result()
        torch.save(sample, f"averager/{name}.pt")
    run = runs.LoopRun(runs.AVERAGING_CASES["ema"]).train_until(SAVE_STEP)
    dcp.save({"averager": run.averager.state_dict()}, checkpoint_id="averager/ema-dcp")


def write_run_logs():
    """Write an uninterrupted log, and one that was interrupted at step 5, resumed from step 3,
    saved at SAVE_STEP and interrupted again at step 9 in the middle of a line."""
    case = runs.AVERAGING_CASES["pswa-guard"]
    runs.LoopRun(case, "tracker/uninterrupted").train_until(runs.TOTAL_STEPS)
    run = runs.LoopRun(case, "tracker/interrupted").train_until(3)
    state = copy.deepcopy(run.state_dict())
    run.train_until(5)
    run = runs.LoopRun(case, "tracker/interrupted").load_state_dict(state).train_until(SAVE_STEP)
    torch.save(run.state_dict(), "tracker/state.pt")
    run.train_until(9)
    with Path("tracker/interrupted/run.jsonl").open("a") as file:
        file.write("[0, 10, 0.12")
    contents = {}
    for name in "uninterrupted", "interrupted":
        log = talweg.load_run(f"tracker/{name}")
        tables = {"steps": log, "layer_shares": log.layer_shares, "spectra": log.spectra}
        contents[name] = {
            "tables": {
                table: {column: values.tolist() for column, values in columns.items()}
                for table, columns in tables.items()
            },
            "events": [[event.step, event.kind, event.details] for event in log.events],
            "facts": log.facts,
        }
    torch.save(contents, "tracker/contents.pt")


def write_callback_states():
    for name, train in ("lightning", runs.run_lightning), ("transformers", runs.run_transformers):
        torch.save(train(Path(name), save=True), f"{name}/result.pt")
    shutil.rmtree("transformers/checkpoint-12")
    Path("transformers/checkpoint-6/training_args.bin").unlink()


def write_study_directories():
    with tempfile.TemporaryDirectory() as data_directory:
        runs.write_cifar10(Path(data_directory))
        for name in runs.STUDY_ARGUMENTS:
            runs.run_study_command(name, data_directory, f"studies/{name}")
        # Interrupt seed 1 in its DSWA run. Each epoch has 2 steps and writes a checkpoint.
        step, remaining_steps = torch.optim.SGD.step, iter(range(22 + 6 + 8 + 3))

        def step_until_interrupt(optimizer):
            if next(remaining_steps, None) is None:
                raise InterruptedError
            return step(optimizer)

        with (
            patch("talweg.studies.training.SECONDS_BETWEEN_SAVES", -1),
            patch.object(torch.optim.SGD, "step", step_until_interrupt),
            contextlib.suppress(InterruptedError, AssertionError),
        ):
            runs.run_study_command("toy-cnn", data_directory, "studies/toy-cnn-interrupted")
    for name in runs.STUDY_ARGUMENTS:
        shutil.rmtree(f"studies/{name}/plots")
        Path(f"studies/{name}/report.html").unlink()


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    output_directory.mkdir()
    with contextlib.chdir(output_directory):
        write_averager_states()
        write_run_logs()
        write_callback_states()
        write_study_directories()
