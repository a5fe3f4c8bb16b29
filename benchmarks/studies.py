"""The training throughput of each study architecture at full width, and the studies' duration.

    python -m benchmarks.studies --device cuda --bfloat16
    python -m benchmarks.studies --examples 16

Images and sentences are random, and RoBERTa is randomly initialised, so it downloads nothing.
"""

import argparse
import dataclasses
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from talweg.cli.output import print_table
from talweg.studies.data.cifar import create_cifar_task
from talweg.studies.models.convnets import ARCHITECTURES, create_toy_cnn
from talweg.studies.study import Size, Trial
from talweg.studies.swa.backbone import create_sgd
from talweg.studies.task import Task
from talweg.studies.training import train

CIFAR_EXAMPLES, MRPC_EXAMPLES = 50_000, 3668
# The epochs that one seed of one case trains, over all its runs.
CIFAR_EPOCHS = {"cifar100": 210, "dswa-script": 150, "pswa": 390, "flatness, converged": 340}
MRPC_EPOCHS = 55
# About the length of the longest pair in a batch of 32.
MRPC_TOKENS = 80


def time_epoch(trial: Trial, task: Task, model: nn.Module) -> float:
    """Return the seconds of the second epoch. The first includes warm-up and graph capture."""
    end_times = []

    def record_time(epoch: int) -> dict[str, float]:
        if trial.uses_cuda:
            torch.cuda.synchronize()
        end_times.append(time.perf_counter())
        return {}

    train(trial, None, task, model, create_sgd(model, 1e-3), range(2), on_epoch_end=record_time)
    return end_times[1] - end_times[0]


def write_random_cifar100(data_directory: Path, image_count: int) -> None:
    (directory := data_directory / "cifar-100-binary").mkdir()
    records = np.random.default_rng(0).integers(100, size=(image_count, 3074), dtype=np.uint8)
    for split in "train", "test":
        records.tofile(directory / f"{split}.bin")


def time_roberta_epoch(trial: Trial, example_count: int) -> float:
    from transformers import RobertaConfig, RobertaForSequenceClassification

    batches = [
        ({"input_ids": tokens, "attention_mask": tokens > 50}, tokens[:, 0] % 2)
        for tokens in torch.randint(
            5, 1000, (example_count, MRPC_TOKENS), device=trial.device
        ).split(32)
    ]
    task = Task(
        lambda: batches, len(batches), [], lambda model, batch: (model(**batch[0]).logits, batch[1])
    )
    model = trial.create_model(lambda: RobertaForSequenceClassification(RobertaConfig()))
    return time_epoch(trial, task, model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--examples", type=int, default=1280, help="timed per architecture")
    parser.add_argument("--bfloat16", action="store_true")
    arguments, rows = parser.parse_args(), []
    example_count = arguments.examples
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        write_random_cifar100(directory, example_count)
        eager_trial = Trial(0, Size(), directory, arguments.device, directory)
        trial = dataclasses.replace(eager_trial, size=Size(bfloat16=arguments.bfloat16))
        task = create_cifar_task(trial, 100)
        eager_task = dataclasses.replace(task, is_capturable=False)
        for name, factory in {"Toy CNN": create_toy_cnn, **ARCHITECTURES}.items():
            model = trial.create_model(partial(factory, 100, trial.size))
            rate = eager_rate = example_count / time_epoch(eager_trial, eager_task, model)
            if trial.uses_cuda or arguments.bfloat16:
                rate = example_count / time_epoch(trial, task, model)
            hours = [CIFAR_EXAMPLES * count / rate / 3600 for count in CIFAR_EPOCHS.values()]
            rows.append([name, eager_rate, rate, *hours])
        study_columns = (f"{name}, hours" for name in CIFAR_EPOCHS)
        print_table(["Images/s", "float32 eager", "as the study runs", *study_columns], rows)
        rate = example_count / time_roberta_epoch(trial, example_count)
        hours = MRPC_EXAMPLES * MRPC_EPOCHS / rate / 3600
        print(f"RoBERTa: {rate:.3g} pairs/s, {hours:.3g} hours for mrpc")


if __name__ == "__main__":
    main()
