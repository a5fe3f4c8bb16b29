"""Timing talweg against the fastest peer that reaches the same accuracy."""

import math
import resource
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from unittest import mock

import psutil
import torch

from benchmarks.curvature.jobs import Job, Run
from benchmarks.timing import Result, measure_time_and_memory

# Short jobs are repeated, interleaved, for about this long.
REPEAT_SECONDS = 3
MAX_ROUNDS = 9
# A peer whose first run is this much slower than the fastest is not repeated.
REPEAT_MARGIN = 1.3
# A long job skips the peers whose trial run is this much slower than an accurate peer's.
LONG_JOB_SECONDS, TRIAL_MARGIN = 5, 1.1


@dataclass(frozen=True)
class Comparison:
    talweg: Result
    error: float
    """talweg's relative error against the reference."""
    peer_name: str | None = None
    """The fastest accurate peer. None if no installed peer is accurate."""
    peer: Result | None = None


def limit_memory() -> None:
    """A peer that allocates too much then gets an error, and the benchmark is not killed."""
    limit = int(0.8 * psutil.virtual_memory().total)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))


@contextmanager
def abort_after(timeout: float) -> Iterator[None]:
    """Abandon a peer's run after `timeout` seconds, or when it is out of memory.

    Every peer's HVP calls autograd, where an exception leaves torch's state consistent.
    """
    grad, deadline = torch.autograd.grad, time.perf_counter() + timeout

    def grad_with_deadline(*args: Any, **kwargs: Any) -> Any:
        if time.perf_counter() > deadline:
            raise TimeoutError
        return grad(*args, **kwargs)

    with (
        suppress(TimeoutError, MemoryError),
        mock.patch.object(torch.autograd, "grad", grad_with_deadline),
    ):
        try:
            yield
        except RuntimeError as error:
            if "memory" not in str(error):
                raise


def _find_accurate_run(job: Job, name: str, timeout: float) -> tuple[Run, Result] | None:
    for run in job.peers[name]:
        result = None
        with abort_after(timeout):
            result = measure_time_and_memory(run)
        if result is None:
            break
        if job.compute_error(result.answer) <= job.tolerance:
            return run, result
    return None


def _run_peers(job: Job, is_long: bool) -> Iterator[tuple[str, Run, Result]]:
    trial_seconds = dict.fromkeys(job.peers, 0.0)
    if is_long and job.trials:
        trial_seconds = {
            name: measure_time_and_memory(runs[0]).seconds for name, runs in job.trials.items()
        }
    best_seconds = best_trial_seconds = math.inf
    for name in sorted(trial_seconds, key=trial_seconds.__getitem__):
        if trial_seconds[name] > TRIAL_MARGIN * best_trial_seconds:
            return
        # A slower peer need not finish. The extra second covers a first call's overhead.
        if accurate := _find_accurate_run(job, name, timeout=best_seconds + 1):
            best_seconds = min(best_seconds, accurate[1].seconds)
            best_trial_seconds = min(best_trial_seconds, trial_seconds[name])
            yield name, *accurate


def compare_with_peers(job: Job) -> Comparison:
    first = measure_time_and_memory(job.prepare_talweg())
    runs, results = {}, {"talweg": [first]}
    accurate = list(_run_peers(job, is_long=first.seconds >= LONG_JOB_SECONDS))
    best_seconds = min((result.seconds for *_, result in accurate), default=0)
    for name, run, result in accurate:
        # The constant covers a first call's overhead, which can exceed a short job.
        if result.seconds <= REPEAT_MARGIN * best_seconds + 0.5:
            runs[name], results[name] = run, [result]
    round_seconds = sum(samples[0].seconds for samples in results.values())
    # At least three rounds: a process's first run faults in memory that later runs reuse.
    min_repeats = 2 if round_seconds < 2 * LONG_JOB_SECONDS else 0
    for _ in range(min(max(int(REPEAT_SECONDS / round_seconds), min_repeats), MAX_ROUNDS)):
        for name, run in {"talweg": job.prepare_talweg(), **runs}.items():
            results[name].append(measure_time_and_memory(run))
    medians = {
        name: Result(
            statistics.median(sample.seconds for sample in samples),
            statistics.median(sample.megabytes for sample in samples),
        )
        for name, samples in results.items()
    }
    talweg = medians.pop("talweg")
    fastest = min(medians.items(), key=lambda item: item[1].seconds, default=(None, None))
    return Comparison(talweg, job.compute_error(first.answer), *fastest)
