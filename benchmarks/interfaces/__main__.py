"""python -m benchmarks.interfaces [--groups ...] [--only ...] [--small]"""

import argparse
import importlib
import logging
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import chdir
from functools import partial
from pathlib import Path
from types import ModuleType

import torch
import transformers

from benchmarks.timing import describe_hardware, measure_seconds, print_table

GROUPS = ("curvature", "training", "checkpoints", "data", "logs")
# A shorter job is run again, because its first call also pays for imports and caches.
_MAX_REPEATED_SECONDS = 0.5


def time_jobs(group: ModuleType, size: int, pattern: str) -> Iterator[tuple[str, float]]:
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        torch.manual_seed(0)
        for index, (name, job) in enumerate(group.create_jobs(size).items()):
            if index == 0 or re.search(pattern, name):
                seconds = measure_seconds(job)
                if seconds < _MAX_REPEATED_SECONDS or size == group.SIZES[0]:
                    seconds = min(seconds, measure_seconds(job))
                yield name, seconds


def create_rows(group: ModuleType, pattern: str, is_small_only: bool) -> Iterator[list[object]]:
    small = dict(time_jobs(group, group.SIZES[0], pattern))
    baseline = None
    for name, large in (
        small.items() if is_small_only else time_jobs(group, group.SIZES[1], pattern)
    ):
        baseline = baseline or large
        yield [name, small[name], large, large / baseline]


def time_startup() -> Iterator[list[object]]:
    imports = "import torch", "from talweg import Averager, Tracker", "import talweg.tasks.loading"
    commands = {line: ["-c", line] for line in imports}
    commands["talweg --help"] = [str(Path(sys.executable).with_name("talweg")), "--help"]
    for name, arguments in commands.items():
        run = partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)
        yield [name, measure_seconds(run)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    choices = ["startup", *GROUPS]
    parser.add_argument("--groups", nargs="+", choices=choices, default=choices)
    parser.add_argument("--only", default="", help="a regular expression for the jobs' names")
    parser.add_argument("--small", action="store_true", help="skip the large size")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    # The models are too narrow to gain from a second thread.
    torch.set_num_threads(1)
    print(describe_hardware())
    for name in options.groups:
        print()
        if name == "startup":
            print_table(["New process", "Seconds"], time_startup())
            continue
        group = importlib.import_module(f"{__package__}.{name}")
        sizes = [f"{size:,} {group.UNIT}, s" for size in group.SIZES]
        if options.small:
            sizes[1] = sizes[0]
        header = [name.title(), *sizes, "Over the first row"]
        print_table(header, create_rows(group, options.only, options.small))


if __name__ == "__main__":
    main()
