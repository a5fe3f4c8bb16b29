"""The Tracker and the Averager in a loop and in both callbacks. A usual fine-tune is 300 steps.

The model is a gated MLP under AdamW, and one batch in 500 is corrupt. Its steps are so
short that the time added is nearly all the fixed cost of a step.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from types import ModuleType

import lightning
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import talweg
from benchmarks.interfaces.common import Jobs
from talweg.integrations import lightning as for_lightning
from talweg.integrations import transformers as for_trainer

SIZES, UNIT = (100, 3000), "steps"
BATCH_SIZE, WIDTH, SNAPSHOT_COUNT = 32, 32, 40
Batch = dict[str, Tensor]
CallbackFactory = Callable[[ModuleType, str], list]


class GatedMLP(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.head = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, 4)

    def forward(self, inputs: Tensor, labels: Tensor) -> Batch:
        logits = self.head(F.glu(self.hidden(inputs)))
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}

    def training_step(self, batch: Batch) -> Tensor:
        return self(**batch)["loss"]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 3e-3)


def create_batches(count: int) -> list[Batch]:
    inputs = torch.randn(count, BATCH_SIZE, WIDTH)
    labels = inputs[..., :4].argmax(-1)
    labels[499::500] = 3 - labels[499::500]
    return [{"inputs": x, "labels": y} for x, y in zip(inputs, labels, strict=True)]


def create_rules() -> dict[str, object]:
    return {"EMA": talweg.EMA(0.99), "power": talweg.PowerEMA()}


def run_loop(batches: list[Batch], feature: str | None) -> None:
    model, steps = GatedMLP(), []
    optimizer = model.configure_optimizers()
    with tempfile.TemporaryDirectory() as directory:
        if feature == "tracking":
            objective = talweg.Objective(model, batches[:1])
            tracker = talweg.Tracker(objective, optimizer, run=directory, on_instability=str)
            steps = [lambda loss, batch: tracker.step(loss, batch=batch)]
        elif feature == "averaging":
            snapshots = {
                "snapshot_directory": f"{directory}/snapshots",
                "total_steps": len(batches),
            }
            options = {"power": snapshots | {"snapshot_every": 1 / SNAPSHOT_COUNT}, "EMA": {}}
            averagers = [
                talweg.Averager(model, rule, name=name, run=directory, **options[name])
                for name, rule in create_rules().items()
            ]
            steps = [lambda *_, averager=averager: averager.step() for averager in averagers]
        elif feature == "teacher":
            averager = talweg.Averager(model, talweg.EMA(lambda step: 1 - 1 / step))
            teacher = averager.module
            steps = [lambda _, batch: teacher(**batch), lambda *_: averager.step()]
        for batch in batches:
            optimizer.zero_grad()
            (loss := model.training_step(batch)).backward()
            optimizer.step()
            for step in steps:
                step(loss, batch)


def run_lightning(batches: list[Batch], create_callbacks: CallbackFactory) -> None:
    with tempfile.TemporaryDirectory() as directory:
        lightning.Trainer(
            max_epochs=1,
            callbacks=create_callbacks(for_lightning, directory),
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(GatedMLP(), torch.utils.data.DataLoader(batches, None))


def run_trainer(batches: list[Batch], create_callbacks: CallbackFactory) -> None:
    with tempfile.TemporaryDirectory() as directory:
        arguments = transformers.TrainingArguments(
            directory,
            num_train_epochs=1,
            per_device_train_batch_size=1,
            learning_rate=3e-3,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            GatedMLP(),
            arguments,
            train_dataset=batches,
            data_collator=lambda items: items[0],
            callbacks=create_callbacks(for_trainer, f"{directory}/run"),
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


def create_jobs(step_count: int) -> Jobs:
    batches, held_out = create_batches(step_count), create_batches(4)

    def create_averaging_callbacks(module: ModuleType, directory: str) -> list:
        options = {
            "snapshot_directory": f"{directory}/snapshots",
            "snapshot_every": 1 / SNAPSHOT_COUNT,
        }
        return [
            module.AveragingCallback(create_rules(), held_out=held_out, run=directory, **options)
        ]

    factories: dict[str, CallbackFactory] = {
        "": lambda *_: [],
        ", tracking": lambda module, run: [module.TrackingCallback(run=run, on_instability=str)],
        ", averaging": create_averaging_callbacks,
    }
    jobs: Jobs = {"Plain loop": partial(run_loop, batches, None)}
    for feature in "tracking", "averaging", "teacher":
        jobs[f"Loop, {feature}"] = partial(run_loop, batches, feature)
    for name, run in ("Lightning", run_lightning), ("Trainer", run_trainer):
        jobs |= {name + suffix: partial(run, batches, f) for suffix, f in factories.items()}
    return jobs
