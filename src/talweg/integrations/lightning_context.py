"""A Lightning run as a TrainingContext: its length, its batches and its loss."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from talweg._patching import patch_attribute
from talweg.errors import InputError
from talweg.integrations.context import SelectBatches, TrainingContext
from talweg.objective.batches import move_to_device


def create_context(trainer: Trainer, module: LightningModule) -> TrainingContext:
    step = trainer.global_step
    if not module.automatic_optimization:
        # `global_step` counts the steps of every optimizer.
        step = min(step, trainer.fit_loop.total_batch_idx + 1)
    # Under manual optimization, training_step would update the weights.
    has_loss = module.automatic_optimization and not _takes_iterator(module)
    return TrainingContext(
        module,
        trainer.optimizers,
        step,
        estimate_total_steps(trainer, step),
        partial(_read_batches, trainer, module),
        _run_training_step if has_loss else None,
        autocast=trainer.precision_plugin.forward_context,
    )


def _takes_iterator(module: LightningModule) -> bool:
    """Whether training_step reads its own batches, which callbacks then do not see."""
    return is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True)


def estimate_total_steps(trainer: Trainer, step: int) -> float:
    """Return the number of batches on which an optimizer will step, `step` of them so far.

    `estimated_stepping_batches` assumes one optimizer and a constant accumulation factor.
    """
    epoch_count, batch_count = trainer.max_epochs, trainer.num_training_batches
    if epoch_count in (None, -1) or math.isinf(batch_count):
        epoch_count, batch_count = 1, math.inf
    assert epoch_count is not None
    max_steps = math.inf if trainer.max_steps == -1 else trainer.max_steps
    if trainer.lightning_module.automatic_optimization:
        return min(_count_accumulation_windows(trainer, epoch_count, batch_count), max_steps)
    # Only training_step knows which optimizers step on a batch, so extrapolate the past.
    batches_per_step = (trainer.fit_loop.total_batch_idx + 1) / step if step else 1
    updates_per_step = trainer.global_step / step if step else max(len(trainer.optimizers), 1)
    total = min(epoch_count * batch_count / batches_per_step, max_steps / updates_per_step)
    return total if math.isinf(total) else round(total)


def _count_accumulation_windows(trainer: Trainer, epoch_count: int, batch_count: float) -> float:
    if math.isinf(batch_count):
        return math.inf
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, GradientAccumulationScheduler):
            factors = map(callback.get_accumulate_grad_batches, range(epoch_count))
            return sum(math.ceil(batch_count / factor) for factor in factors)
    return epoch_count * math.ceil(batch_count / trainer.accumulate_grad_batches)


def _read_batches(
    trainer: Trainer, module: LightningModule, source: Iterable[Any] | None, select: SelectBatches
) -> Iterator[Any]:
    if source is None:
        combined = CombinedLoader(trainer.train_dataloader, "min_size")
        if any(isinstance(loader, Iterator) for loader in combined.flattened):
            raise InputError(
                "The training data is an iterator, which can be read only once. Pass "
                "batchnorm_data= to AveragingCallback, and batches= to TrackingCallback."
            )
        combined.flattened = [select(loader) for loader in combined.flattened]
        source = (batch for batch, _, _ in combined)
    for batch in select(source):
        batch = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
        yield move_to_device(trainer.strategy.batch_to_device(batch), torch.device("cpu"))


def _run_training_step(module: LightningModule, batch: Any) -> tuple[Any, None]:
    """Run `training_step` with logging disabled. The Objective restores the module's state."""
    trainer = module.trainer
    with ExitStack() as stack:
        for name in ("log", "log_dict"):
            stack.enter_context(patch_attribute(module, name, lambda *_, **__: None))
        if trainer.loggers:
            stack.enter_context(patch_attribute(trainer, "loggers", [DummyLogger()]))
        if trainer.precision == "64-true":
            # Tensors that training_step creates must be float64 too.
            stack.enter_context(trainer.precision_plugin.forward_context())
        takes_index = is_param_in_hook_signature(module.training_step, "batch_idx", min_args=2)
        return module.training_step(*((batch, 0) if takes_index else (batch,))), None
