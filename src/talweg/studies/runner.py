"""Runs a study's trials, and aggregates them over the seeds."""

import math
import multiprocessing
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

import torch

import talweg
from talweg.errors import InputError
from talweg.report.pictures import save_figure
from talweg.studies import sane, swa
from talweg.studies.formats import decode_outcome, encode_outcome, open_study_directory
from talweg.studies.results import Results, aggregate_outcomes
from talweg.studies.study import Outcome, Size, Study, Sweep, Trial, write_json

STUDIES: dict[str, Study] = swa.STUDIES | sane.STUDIES
Progress = Callable[[int, int | None], None]


def run_study(
    name: str,
    *,
    data_directory: Path,
    output_directory: Path,
    seed_count: int = 3,
    device: str = "cpu",
    size: Size | None = None,
    only: Sequence[str] = (),
    process_count: int = 1,
    timeout: float | None = None,
    progress: Progress = lambda completed, total: None,
) -> Results:
    """Run the trials that `output_directory` lacks, and write the results and the report there.

    After `timeout` seconds, the next save raises StudyTimeoutError.
    """
    if name not in STUDIES:
        raise InputError(f"There is no study {name!r}. Choose from {', '.join(STUDIES)}.")
    study, size = STUDIES[name], size or Size()
    cases = [case for case in study.cases if all(_contains_word(case, word) for word in only)]
    if not cases:
        raise InputError(f"No case has all of {list(only)}. They are: {'; '.join(study.cases)}.")
    _check_device(device)
    settings = open_study_directory(output_directory, name, size)
    deadline = math.inf if timeout is None else time.time() + timeout
    # Ordered by seed, so that an interrupted study has results for every case.
    jobs = []
    for seed in range(seed_count):
        for case in cases:
            directory = output_directory / "trials" / f"{_slugify(case)}-seed-{seed}"
            trial = Trial(seed, size, data_directory, device, directory, deadline)
            jobs.append(_TrialJob(name, case, trial))
    if process_count > 1:
        _run_in_processes(jobs, process_count, progress)
    outcomes: dict[str, list[Outcome]] = {case: [] for case in cases}
    with torch.random.fork_rng(devices=[]):
        for index, job in enumerate(jobs):
            progress(index, len(jobs))
            outcomes[job.case].append(job.get_outcome())
    results = aggregate_outcomes(study, str(size), outcomes)
    write_json(output_directory / "results.json", settings | results.as_dict())
    for case, plot in results.plots:
        file_name = f"{_slugify(case)}-{_slugify(plot.title)}.png"
        save_figure(plot.draw, output_directory / "plots" / file_name)
    talweg.write_report(results, out=output_directory / "report.html", title=study.title)
    return results


@dataclass(frozen=True)
class _TrialJob:
    """Refers to its study by name, so that it can be pickled for a worker process."""

    study_name: str
    case: str
    trial: Trial

    @property
    def function(self) -> Callable[[Trial], Outcome]:
        return STUDIES[self.study_name].cases[self.case]

    def get_outcome(self) -> Outcome:
        trial = self.trial
        record = trial.load_or_compute("outcome", lambda: encode_outcome(self.function(trial)))
        for checkpoint in trial.directory.glob("*.pt"):
            checkpoint.unlink()
        return decode_outcome(record)

    def count_pending_parts(self) -> int:
        if (self.trial.directory / "outcome.json").exists():
            return 0
        return len(self.function.configurations) if isinstance(self.function, Sweep) else 1

    def run_part(self, index: int) -> None:
        """Compute one run of a sweep, or the whole trial of any other case."""
        self.trial.check_deadline()
        if isinstance(self.function, Sweep):
            self.function.get_record(self.trial, index)
        else:
            self.get_outcome()


def _run_in_processes(jobs: list[_TrialJob], process_count: int, progress: Progress) -> None:
    pool = ProcessPoolExecutor(
        process_count,
        # CUDA cannot be initialised in a forked process.
        multiprocessing.get_context("spawn"),
        initializer=torch.set_num_threads,
        initargs=(max(torch.get_num_threads() // process_count, 1),),
    )
    try:
        futures = [
            pool.submit(job.run_part, index)
            for job in jobs
            for index in range(job.count_pending_parts())
        ]
        for completed_count, future in enumerate(as_completed(futures), start=1):
            future.result()
            progress(completed_count, len(futures))
    finally:
        pool.shutdown(cancel_futures=True)


def _check_device(device: str) -> None:
    try:
        torch.empty(0, device=device)
    # A build of torch without CUDA raises AssertionError.
    except (RuntimeError, AssertionError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"--device {device} is not usable: {reason}") from None


def _contains_word(case: str, word: str) -> bool:
    """Match whole words only, so that CIFAR-10 does not select CIFAR-100."""
    return bool(re.search(rf"(?<![\w.]){re.escape(word)}(?![\w.])", case, re.IGNORECASE))


def _slugify(name: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", name.lower()).strip("-")
