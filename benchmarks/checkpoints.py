"""Averaging eight checkpoints of 500 MB, beside a script that loads each and sums."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from benchmarks.timing import describe_hardware, measure_interleaved, print_table
from talweg import average_checkpoints

CHECKPOINT_COUNT = 8
FORMATS = {".pt": (torch.load, torch.save), ".safetensors": (load_file, save_file)}


def create_gpt2_weights(dtype: torch.dtype, layer_count: int) -> dict[str, torch.Tensor]:
    shapes = {"embedding": (50257, 768), "positions": (1024, 768)}
    for layer in range(layer_count):
        for i, shape in enumerate([(768, 2304), (768, 768), (768, 3072), (3072, 768)]):
            shapes |= {f"{layer}.{i}.weight": shape, f"{layer}.{i}.bias": shape[1:]}
    return {name: torch.rand(shape, dtype=dtype) for name, shape in shapes.items()}


def load_and_sum(paths: list[Path], out: Path) -> None:
    load, save = FORMATS[out.suffix]
    first = load(paths[0])
    total = {name: tensor.float() for name, tensor in first.items()}
    for path in paths[1:]:
        for name, tensor in load(path).items():
            total[name] += tensor
    save({name: t.div_(len(paths)).to(first[name].dtype) for name, t in total.items()}, out)


def measure_peak_megabytes(function: str, directory: Path, suffix: str) -> int:
    """Return what one call adds to the peak memory of a fresh interpreter, on Linux."""
    script = f"""
from benchmarks.checkpoints import *
from benchmarks.timing import get_peak_megabytes
before, directory = get_peak_megabytes(), Path({str(directory)!r})
{function}(sorted(directory.glob("step-*")), directory / "{function}{suffix}")
print(round(get_peak_megabytes() - before))
"""
    return int(subprocess.check_output([sys.executable, "-c", script]))


def compare_with_script(suffix: str, dtype: torch.dtype, layer_count: int) -> list[object]:
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, weights = Path(temporary_directory), create_gpt2_weights(dtype, layer_count)
        paths = [directory / f"step-{step}{suffix}" for step in range(CHECKPOINT_COUNT)]
        for path in paths:
            FORMATS[suffix][1]({name: t.add_(0.01) for name, t in weights.items()}, path)
        del weights
        os.sync()
        out = directory / f"mean{suffix}"
        jobs = {
            "script": lambda: (load_and_sum(paths, out), out.unlink()),
            "talweg": lambda: (average_checkpoints(paths, out), out.unlink()),
        }
        times = measure_interleaved(jobs)
        peaks = [
            measure_peak_megabytes(f, directory, suffix)
            for f in ("load_and_sum", "average_checkpoints")
        ]
        name = f"{suffix}, {dtype}, {paths[0].stat().st_size // 10**6} MB".replace("torch.", "")
        return [name, *times.values(), times["script"] / times["talweg"], *peaks]


def main() -> None:
    print(f"{describe_hardware()}; the files are in the page cache\n")
    cases = [(".pt", torch.float32, 12), (".safetensors", torch.float32, 12)]
    cases.append((".safetensors", torch.bfloat16, 30))
    header = ["Checkpoints", "Script, s", "talweg, s", "Speed-up", "Script, MB", "talweg, MB"]
    print_table(header, (compare_with_script(*case) for case in cases))


if __name__ == "__main__":
    main()
