"""Time `advise` on the run that `benchmarks.advice_finetune` writes, beside a plain script.

The script evaluates every checkpoint, then every last-k average. It is efficient for its kind: its
batches are sorted by length, and it updates one running mean.
"""

import argparse
import importlib
import json
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.advice_finetune import (
    IGNORE_INDEX,
    collate_examples,
    encode_conversation,
)
from benchmarks.timing import describe_hardware, measure_time_and_memory, print_table
from talweg.cli.app import app
from talweg.storage.checkpoints import find_checkpoints

BATCH_SIZE = 8


class PlainScript:
    def __init__(self, checkpoints: list[Path], held_out: Path) -> None:
        self.checkpoints, self.held_out = checkpoints, held_out

    def load_model_and_data(self) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(self.checkpoints[-1]).eval()
        tokenizer = AutoTokenizer.from_pretrained(self.checkpoints[-1])
        lines = self.held_out.read_text("utf-8").splitlines()
        examples = [encode_conversation(tokenizer, json.loads(line)["messages"]) for line in lines]
        examples.sort(key=lambda example: len(example["input_ids"]))
        starts = range(0, len(examples), BATCH_SIZE)
        self.batches = [collate_examples(examples[i : i + BATCH_SIZE]) for i in starts]

    @torch.no_grad()
    def evaluate_state(self, state: dict[str, torch.Tensor]) -> float:
        self.model.load_state_dict(state, strict=False)  # The file omits the tied output layer.
        counts = [int((batch["labels"] != IGNORE_INDEX).sum()) for batch in self.batches]
        losses = [self.model(**batch, use_cache=False).loss.item() for batch in self.batches]
        return sum(c * loss for c, loss in zip(counts, losses, strict=True)) / sum(counts)

    def evaluate_checkpoints(self) -> dict[str, float]:
        self.load_model_and_data()
        return {
            path.name: self.evaluate_state(load_file(path / "model.safetensors"))
            for path in self.checkpoints
        }

    def evaluate_windows(self) -> dict[str, float]:
        newest, *older = (path / "model.safetensors" for path in reversed(self.checkpoints))
        mean, losses = {name: t.clone() for name, t in load_file(newest).items()}, {}
        for size, path in enumerate(older, start=2):
            for name, tensor in load_file(path).items():
                mean[name].lerp_(tensor, 1 / size)
            losses[f"the last {size}"] = self.evaluate_state(mean)
        return losses


def run_advise(directory: Path, held_out: Path) -> None:
    app(["advise", str(directory), "--data", str(held_out)], standalone_mode=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="holds out/ and held_out.jsonl")
    stage_names = ["advise", "checkpoints", "windows"]
    parser.add_argument("--stages", nargs="+", choices=stage_names, default=stage_names)
    options = parser.parse_args()
    checkpoints = [Path(str(source)) for source in find_checkpoints(options.directory / "out")]
    held_out = options.directory / "held_out.jsonl"
    script = PlainScript(checkpoints, held_out)
    # Not timed: imports, and the first read of the files.
    for module in "talweg.analysis", "talweg.tasks.loading":
        importlib.import_module(module)
    script.load_model_and_data()
    for path in checkpoints:
        (path / "model.safetensors").read_bytes()
    stages = {
        "advise": partial(run_advise, options.directory / "out", held_out),
        "checkpoints": script.evaluate_checkpoints,
        "windows": script.evaluate_windows,
    }
    model_megabytes = (checkpoints[-1] / "model.safetensors").stat().st_size / 1e6
    print(f"{describe_hardware()}\n")
    results = {name: measure_time_and_memory(stages[name]) for name in options.stages}
    print_table(
        ["Stage", "Seconds", "Peak memory, in models"],
        ([name, r.seconds, r.megabytes / model_megabytes] for name, r in results.items()),
    )
    for result in results.values():
        for label, loss in (result.answer or {}).items():
            print(f"{label}: {loss:.4f}")


if __name__ == "__main__":
    main()
