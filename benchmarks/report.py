"""Page size, log read time and report write time for long runs."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.timing import describe_hardware, measure_seconds, print_table
from talweg import load_run, write_report
from talweg.storage.runs import RunLog

MEASURES = ["loss", "sharpness", "threshold", "stability_ratio", "gradient_norm"]
MEASURES += [f"{v}_{m}alignment" for v in ("gradient", "eigenvector") for m in ("", "mis")]


def write_log(directory: Path, steps: int) -> None:
    """Write a synthetic run: 50 spikes, a measurement every 10 steps, a spectrum every 500."""
    generator = np.random.default_rng(0)
    losses = (2 + 8 / (1 + np.arange(steps) / 1000)) * generator.lognormal(0, 0.05, steps)
    losses[generator.integers(steps, size=50)] *= 4
    log = RunLog(directory, "tracker")
    for step, loss in enumerate(losses.tolist(), start=1):
        log.record_values(step, {"training_loss": loss})
        if step % 10 == 0:
            log.record_values(step, {name: generator.uniform(0.5, 0.6) for name in MEASURES})
            shares = generator.dirichlet(np.ones(8))
            log.record_values(step, {f"layer{i}": x for i, x in enumerate(shares)}, "layer_shares")
        if step % 500 == 0:
            log.record_values(step, {"sane": generator.uniform(40, 50)})
            values = np.sort(generator.exponential(size=100) - 0.2)[::-1]
            log.record_values(step, {str(i): x for i, x in enumerate(values, start=1)}, "spectra")


def measure_report(temporary_directory: Path, steps: int) -> list[object]:
    directory, out = temporary_directory / str(steps), temporary_directory / "report.html"
    write_log(directory, steps)
    read_seconds = measure_seconds(partial(load_run, directory))
    write_seconds = measure_seconds(partial(write_report, load_run(directory), out=out))
    sizes = [path.stat().st_size / 1e6 for path in (directory / "run.jsonl", out)]
    return [f"{steps:,}", *sizes, read_seconds, write_seconds]


def main() -> None:
    print(describe_hardware())
    with tempfile.TemporaryDirectory() as temporary_directory:
        # Warm-up, so that no row includes import time.
        measure_report(Path(temporary_directory), 100)
        print_table(
            ["Steps", "Log (MB)", "Page (MB)", "Reading (s)", "Writing (s)"],
            (measure_report(Path(temporary_directory), steps) for steps in (10_000, 1_000_000)),
        )


if __name__ == "__main__":
    main()
