"""Callback overhead on a small transformer: time in the hooks divided by the remaining time."""

import logging
import tempfile
import time
import warnings
from unittest import mock

import lightning
import torch
import transformers
from torch.utils.data import DataLoader

import talweg
from benchmarks.timing import describe_hardware, measure_seconds, print_table
from talweg.dynamics.task_runner import TaskRunner
from talweg.integrations import lightning as for_lightning
from talweg.integrations import transformers as for_trainer

STEP_COUNT, BATCH_SIZE, SEQUENCE_LENGTH, LEARNING_RATE = 1000, 8, 64, 3e-4


def create_bert():
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=4000,
        hidden_size=128,
        num_hidden_layers=4,
        num_attention_heads=4,
        intermediate_size=512,
        max_position_embeddings=SEQUENCE_LENGTH,
    )
    return transformers.BertForSequenceClassification(config)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = create_bert()

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), LEARNING_RATE, fused=True)


def prepare_lightning(data, callbacks, output_directory):
    trainer = lightning.Trainer(
        max_steps=STEP_COUNT,
        callbacks=callbacks,
        default_root_dir=output_directory,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    return lambda: trainer.fit(Module(), DataLoader(data, BATCH_SIZE))


def prepare_trainer(data, callbacks, output_directory):
    arguments = transformers.TrainingArguments(
        output_directory,
        max_steps=STEP_COUNT,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=LEARNING_RATE,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        create_bert(), arguments, train_dataset=data, callbacks=callbacks
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer.train


def wrap_with_timer(function, durations):
    def call(*args, **kwargs):
        started = time.perf_counter()
        function(*args, **kwargs)
        durations.append(time.perf_counter() - started)

    return call


def instrument_hooks(callback):
    """Return a list that receives the duration of every hook call on `callback`."""
    durations = []
    for name in dir(callback):
        if name.startswith("on_") and getattr(callback, name).__module__.startswith("talweg"):
            setattr(callback, name, wrap_with_timer(getattr(callback, name), durations))
    return durations


def measure_overhead(name, module, prepare):
    tokens = torch.randint(4000, (STEP_COUNT * BATCH_SIZE, SEQUENCE_LENGTH))
    data = [{"input_ids": row, "labels": row[0] % 2} for row in tokens]
    records = []
    callbacks = [
        module.AveragingCallback(talweg.EMA(0.999)),
        module.TrackingCallback(log_to=lambda _, record: records.append(record)),
    ]
    durations = [instrument_hooks(callback) for callback in callbacks]
    # The Tracker also works inside optimizer.step().
    optimizer_hooks = {
        hook: wrap_with_timer(getattr(TaskRunner, hook), durations[1])
        for hook in ("before_update", "after_update")
    }
    with (
        mock.patch.multiple(TaskRunner, **optimizer_hooks),
        tempfile.TemporaryDirectory() as output_directory,
    ):
        total = measure_seconds(prepare(data, callbacks, output_directory))
    averaging, tracking = map(sum, durations)
    training = total - averaging - tracking
    return (
        name,
        1000 * training / STEP_COUNT,
        *(f"{x / training:.1%}" for x in (averaging, tracking)),
        sum("sharpness" in record for record in records),
    )


def main():
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore", UserWarning)
    size = create_bert().num_parameters() / 1e6
    print(
        f"{STEP_COUNT} steps of a {size:.1f}M-parameter BERT, set-up included "
        f"({describe_hardware()})\n"
    )
    runs = [
        ("Lightning", for_lightning, prepare_lightning),
        ("Trainer", for_trainer, prepare_trainer),
    ]
    header = ["Framework", "Step (ms)", "EMA adds", "Tracker adds (budget 5%)", "Sharpnesses"]
    print_table(header, (measure_overhead(*run) for run in runs))


if __name__ == "__main__":
    main()
