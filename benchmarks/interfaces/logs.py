"""A run log with a spike every 500 steps. A usual run has 5,000 steps."""

from functools import partial

import torch

import talweg
from benchmarks.interfaces.common import Jobs, create_command_job
from benchmarks.interfaces.training import GatedMLP, create_batches

SIZES, UNIT = (1000, 50_000), "steps"
_MEASUREMENT_COUNT = 10


def create_jobs(step_count: int) -> Jobs:
    objective = talweg.Objective(GatedMLP(), create_batches(1))
    tracker = talweg.Tracker(objective, every=step_count // _MEASUREMENT_COUNT, run="run")
    for step, noise in enumerate(torch.randn(step_count).mul(0.05).exp().tolist(), start=1):
        tracker.step(noise * (5 if step % 500 == 250 else 1))
    tracker.close()
    return {
        "`load_run`": partial(talweg.load_run, "run"),
        "`phases`": partial(talweg.phases, "run"),
        "`talweg rank`": create_command_job("rank run"),
        "`talweg report`": create_command_job("report run"),
    }
