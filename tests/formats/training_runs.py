"""Deterministic training runs that use public names only, so every release can execute them.

`write_samples.py` stores their intermediate states, and the tests resume from those states.
"""

import sys
from dataclasses import dataclass, field
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import talweg

TOTAL_STEPS = 12
MEASURES = ["default", "sane", "effective_parameters", "spectrum", "most_negative"]


def create_values(*shape, phase):
    """Return pseudorandom values that do not depend on torch's generator."""
    indices = torch.arange(int(np.prod(shape)), dtype=torch.float64)
    return torch.sin(1.7 * indices**2 + phase).reshape(shape).float()


def create_batch(index):
    inputs = create_values(8, 3, phase=index)
    return inputs, (inputs[:, 0] + inputs[:, 1] > 0).long()


def create_model(batchnorm=True):
    normalization = nn.BatchNorm1d(4) if batchnorm else nn.Identity()
    model = nn.Sequential(nn.Linear(3, 4, bias=False), normalization, nn.Tanh(), nn.Linear(4, 2))
    for index, parameter in enumerate(model.parameters()):
        parameter.data.copy_(create_values(*parameter.shape, phase=100 + index))
    return model


def create_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)


def create_objective(model, index=50):
    return talweg.Objective(model, [create_batch(index)], loss=F.cross_entropy)


@dataclass(frozen=True)
class AveragingCase:
    rule: object
    batchnorm: bool = True
    guard: bool = False
    options: dict = field(default_factory=dict)


AVERAGING_CASES = {
    "swa": AveragingCase(talweg.SWA(2, 2)),
    "swa-before-start": AveragingCase(talweg.SWA(9, 1)),
    "swa-no-batchnorm": AveragingCase(talweg.SWA(), batchnorm=False),
    "ema": AveragingCase(talweg.EMA(0.8)),
    "ema-half-life": AveragingCase(talweg.EMA(half_life=3, start=1, every=2)),
    "ema-biased": AveragingCase(talweg.EMA(0.8, debias=False)),
    "ema-running-statistics": AveragingCase(talweg.EMA(0.8), options={"refresh_batchnorm": False}),
    "window": AveragingCase(talweg.Window(5)),
    "window-partly-filled": AveragingCase(talweg.Window(5, 2, start=3)),
    "pswa": AveragingCase(talweg.PSWA(1, 4)),
    "pswa-period-end": AveragingCase(talweg.PSWA(1, 3)),
    "pswa-no-restart": AveragingCase(talweg.PSWA(1, 4, restart=False)),
    "pswa-no-start": AveragingCase(talweg.PSWA(1, 4, 2, count_start=False)),
    "pswa-guard": AveragingCase(talweg.PSWA(1, 4), guard=True),
    "dswa": AveragingCase(talweg.PSWA(1, 4, periods=2)),
    "tswa-finished": AveragingCase(talweg.PSWA(0, 2, periods=3)),
}


class LoopRun:
    """A plain training loop with an Averager and, given a `run_directory`, a Tracker and a log."""

    def __init__(self, case, run_directory=None):
        self.model = create_model(case.batchnorm)
        self.optimizer = create_optimizer(self.model)
        self.averager = talweg.Averager(
            self.model,
            case.rule,
            optimizer=self.optimizer,
            batchnorm_data=[create_batch(0), create_batch(1)],
            guard=create_objective(self.model) if case.guard else None,
            run=run_directory,
            **case.options,
        )
        self.components = {
            "model": self.model,
            "optimizer": self.optimizer,
            "averager": self.averager,
        }
        self.tracker = None
        if run_directory:
            self.tracker = self.components["tracker"] = talweg.Tracker(
                create_objective(self.model, 0),
                self.optimizer,
                every=2,
                measures=MEASURES,
                spectrum_steps=8,
                spectrum_every=4,
                run=run_directory,
            )

    def train_until(self, last_step):
        for step in range(self.averager.steps, last_step):
            inputs, targets = create_batch(step)
            self.optimizer.zero_grad()
            loss = F.cross_entropy(self.model(inputs), targets)
            loss.backward()
            self.optimizer.step()
            self.averager.step()
            if self.tracker and self.tracker.step(loss):
                self.tracker.log(held_out_loss=create_objective(self.model).value())
        return self

    def state_dict(self):
        return {name: component.state_dict() for name, component in self.components.items()}

    def load_state_dict(self, state):
        for name, component in self.components.items():
            component.load_state_dict(state[name])
        return self

    def get_result(self):
        return get_averaging_result(self.averager)


def get_averaging_result(averager):
    """Return the live weights, the average and the counters, as `assert_close` compares them."""
    averager.restore()
    return {
        "live": {name: value.clone() for name, value in averager.model.state_dict().items()},
        "average": averager.average(),
        "counts": [averager.steps, averager.num_samples, averager.num_skipped],
        "periods": [
            [period.step, period.restarted, period.live_loss, period.average_loss]
            for period in averager.periods
        ],
    }


def create_callbacks(integration, run_directory):
    return [
        integration.AveragingCallback(talweg.PSWA(1, 1 / 3, restart=False), run=run_directory),
        integration.TrackingCallback(every=2, run=run_directory),
    ]


def run_lightning(directory, *, resume_from=None, save=False):
    """Train 4 epochs of 3 steps. `save` writes `epoch-2.ckpt` to `directory`."""
    import lightning

    from talweg.integrations import lightning as integration

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = create_model()

        def training_step(self, batch):
            return F.cross_entropy(self.network(batch[0]), batch[1])

        def configure_optimizers(self):
            return create_optimizer(self)

    class EpochCheckpoint(lightning.pytorch.callbacks.Checkpoint):
        def on_train_epoch_end(self, trainer, module):
            if save and trainer.current_epoch == 1:
                trainer.save_checkpoint(directory / "epoch-2.ckpt")

    callbacks = create_callbacks(integration, directory / "run")
    trainer = lightning.Trainer(
        max_epochs=4,
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[*callbacks, EpochCheckpoint()],
    )
    loader = torch.utils.data.DataLoader([create_batch(i) for i in range(3)], batch_size=None)
    trainer.fit(Module(), loader, ckpt_path=resume_from)
    if save:
        # After fit() the model holds the average, so this state is saved inside applied().
        trainer.save_checkpoint(directory / "applied.ckpt")
    return get_averaging_result(callbacks[0].averager)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = create_model()

    def forward(self, inputs, labels):
        logits = self.network(inputs)
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


def run_transformers(directory, *, resume_from=None, save=False):
    """Train 4 epochs of 3 steps. `save` writes `checkpoint-6` and `checkpoint-12`."""
    from transformers import Trainer, TrainingArguments

    from talweg.integrations import transformers as integration

    arguments = TrainingArguments(
        str(directory),
        max_steps=TOTAL_STEPS,
        optim="sgd",
        learning_rate=0.2,
        per_device_train_batch_size=8,
        train_sampling_strategy="sequential",
        save_strategy="steps" if save else "no",
        save_steps=6,
        use_cpu=True,
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    examples = [
        {"inputs": inputs, "labels": label}
        for index in range(3)
        for inputs, label in zip(*create_batch(index), strict=True)
    ]
    callbacks = create_callbacks(integration, directory / "run")
    trainer = Trainer(Classifier(), arguments, train_dataset=examples, callbacks=callbacks)
    trainer.train(resume_from_checkpoint=resume_from and str(resume_from))
    return get_averaging_result(callbacks[0].averager)


STUDY_ARGUMENTS = {
    "toy-cnn": ["--length", "0.1", "--width", "0.1", "--seeds", "2"],
    "phases": ["--length", "0.005", "--rows", "40", "--only", "0.2", "--seeds", "1"],
}


def write_cifar10(data_directory):
    """Write 250 training and 200 test images whose brightness depends on their label."""
    directory = data_directory / "cifar-10-batches-bin"
    directory.mkdir(parents=True)
    counts = {f"data_batch_{index}": 50 for index in range(1, 6)} | {"test_batch": 200}
    for phase, (name, count) in enumerate(counts.items()):
        labels = torch.arange(count)[:, None] % 10
        pixels = 40 + 19 * labels + 40 * create_values(count, 3072, phase=phase)
        torch.cat([labels, pixels], 1).byte().numpy().tofile(directory / f"{name}.bin")


def run_study_command(name, data_directory, output_directory, *extra_arguments):
    from talweg.cli.app import main

    paths = ["--data", str(data_directory), "--out", str(output_directory)]
    arguments = ["talweg", "study", name, *paths, *STUDY_ARGUMENTS[name], *extra_arguments]
    with patch.object(sys, "argv", arguments):
        try:
            main()
        except SystemExit as system_exit:
            assert not system_exit.code
