"""Timing, peak memory, hardware description and Markdown tables for all benchmarks."""

import ctypes
import gc
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch


def measure_seconds(job: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    job()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start_time


def measure_interleaved(
    jobs: Mapping[str, Callable[[], object]], rounds: int = 5
) -> dict[str, float]:
    """Median seconds of each job. They are interleaved, so that noise affects all equally."""
    times = [{name: measure_seconds(job) for name, job in jobs.items()} for _ in range(rounds)]
    return {name: statistics.median(row[name] for row in times) for name in jobs}


@dataclass(frozen=True)
class Result:
    seconds: float
    megabytes: float
    answer: Any = None


def measure_time_and_memory(run: Callable[[], Any]) -> Result:
    """Time, and peak memory above that at the start. On the CPU this needs Linux and glibc."""
    gc.collect()
    torch.manual_seed(0)
    answers = []
    if on_gpu := torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    before = get_peak_megabytes(on_gpu)
    elapsed = measure_seconds(lambda: answers.append(run()))
    return Result(elapsed, get_peak_megabytes(on_gpu) - before, answers[0])


def get_peak_megabytes(on_gpu: bool = False) -> float:
    if on_gpu:
        return torch.cuda.max_memory_allocated() / 1e6
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def describe_hardware(device: str = "cpu") -> str:
    if device != "cpu":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    name = next(names, platform.processor())
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print Markdown, each row as soon as it is measured."""
    print(f"| {' | '.join(header)} |\n|{' --- |' * len(header)}", flush=True)
    for row in rows:
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)
