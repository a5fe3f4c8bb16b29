"""Callbacks for Lightning: `Trainer(callbacks=[AveragingCallback(talweg.EMA(0.999))])`."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn

from talweg._patching import patch_attribute
from talweg.averaging import write_average
from talweg.errors import InputError
from talweg.integrations.averaging_adapter import AveragingAdapter, get_saved_average
from talweg.integrations.context import Metrics, State
from talweg.integrations.lightning_context import create_context, estimate_total_steps
from talweg.integrations.tracking_adapter import TrackingAdapter, copy_containers
from talweg.storage.checkpoints import load_torch_file

_AVERAGING_KEY = "talweg.AveragingCallback"


class _CallbackBase(Callback):
    """Drives an adapter, with one step for each batch on which any optimizer stepped."""

    _start: Any
    _step: Any
    _get_state: Any
    _loaded_state: State | None = None
    _position: tuple[int, int] | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        position = (id(trainer), trainer.global_step)
        # A second fit() of the same trainer continues the first.
        is_continuation = trainer.global_step and position == self._position
        saved = self.state_dict() if self._loaded_state or is_continuation else None
        self._start(create_context(trainer, pl_module), saved)
        self._loaded_state, self._position = None, position

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # A state that test(ckpt_path=...) loaded must not resume a later fit().
        if stage != TrainerFn.FITTING:
            self._loaded_state = None

    def state_dict(self) -> dict[str, Any]:
        return dict(self._loaded_state) if self._loaded_state else self._get_state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded_state = state_dict

    def _advance_position(self, trainer: Trainer) -> bool:
        """Return whether an optimizer has stepped since the previous call."""
        previous, self._position = self._position, (id(trainer), trainer.global_step)
        return previous != self._position


class AveragingCallback(AveragingAdapter, _CallbackBase):
    """Validation sees the average, and the model holds it when `fit` returns."""

    @property
    def state_key(self) -> str:
        return _AVERAGING_KEY

    @cached_property
    def _fit_scope(self) -> ExitStack:
        return ExitStack()

    @cached_property
    def _validation_scope(self) -> ExitStack:
        return ExitStack()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        # Lightning calls no callback hook for a weights-only checkpoint.
        save = partial(self._save_checkpoint, trainer.save_checkpoint)
        self._fit_scope.enter_context(patch_attribute(trainer, "save_checkpoint", save))

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._advance_position(trainer):
            if self.averager and not pl_module.automatic_optimization:
                self._revise_total_steps(estimate_total_steps(trainer, self.averager.steps + 1))
            _log_metrics(trainer, self._step())

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != TrainerFn.FITTING:
            self.on_test_start(trainer, pl_module)
        elif self.averager and not trainer.sanity_checking:
            _log_metrics(trainer, self._compare())
            self._validation_scope.enter_context(self.averager.applied())

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validation_scope.close()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self.averager is not None
        _log_metrics(trainer, self._finish())
        self.averager.apply()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._loaded_state:
            # The resumed run was already complete, so Lightning skipped the training hooks. It
            # has also moved the model to the CPU, where NCCL cannot reach it.
            device = pl_module.device
            pl_module.to(trainer.strategy.root_device)
            self.on_train_start(trainer, pl_module)
            assert self.averager is not None
            self._set_optimizers_to_eval()
            self.averager.apply()
            pl_module.to(device)
        self._fit_scope.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._validation_scope.close()
        self._fit_scope.close()

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Use the average of a `ckpt_path` checkpoint, since validation scored that average."""
        if self._loaded_state:
            write_average(pl_module, self._loaded_state["average"])

    on_predict_start = on_test_start

    def _save_checkpoint(
        self,
        save: Callable[..., None],
        filepath: Any,
        weights_only: bool | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Store the average in a weights-only checkpoint, from which no run can resume."""
        with self.averager.applied() if self.averager and weights_only else nullcontext():
            save(filepath, weights_only, *args, **kwargs)


class TrackingCallback(TrackingAdapter, _CallbackBase):
    """Tracks `training_step`'s loss, and logs the measurements as "curvature/…"."""

    @property
    def state_key(self) -> str:
        return "talweg.TrackingCallback"

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        with self._time_overhead():
            self._batch = copy_containers(batch)
        self._backward_loss: Tensor | None = None

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if pl_module.automatic_optimization:
            return
        loss = loss.detach()
        if scaler := getattr(trainer.precision_plugin, "scaler", None):
            # Unlike get_scale(), this does not synchronize with the device.
            loss = loss / scaler.scale(torch.ones_like(loss, dtype=torch.float32))
        self._backward_loss = loss if self._backward_loss is None else self._backward_loss + loss

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any
    ) -> None:
        # Lightning clips after this hook, and the Tracker sees only the clipped gradients.
        if trainer.gradient_clip_val:
            with self._time_overhead():
                gradients = [p.grad for p in pl_module.parameters() if p.grad is not None]
                self._record_gradient_norm(nn.utils.get_total_norm(gradients))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *_: Any
    ) -> None:
        # The hooks of a batch are skipped, except this one, if the loader yields None.
        if batch is not None:
            loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
            if (loss := self._backward_loss if loss is None else loss) is not None:
                # Lightning divides by this factor even in an epoch's shorter last window.
                with self._time_overhead():
                    self._record_micro_batch(self._batch, loss * trainer.accumulate_grad_batches)
        self._batch = None
        if self._advance_position(trainer) and (metrics := self._step()):
            with self._time_overhead():
                _log_metrics(trainer, metrics)

    def on_train_end(self, trainer: Trainer, *_: Any) -> None:
        self._flush()

    def on_exception(self, trainer: Trainer, *_: Any) -> None:
        self._flush()

    def _reduce_losses(self, losses: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(losses)).float().mean()


def load_average(
    model: nn.Module, checkpoint: str | os.PathLike[str], *, name: str | None = None
) -> None:
    """Write a checkpoint's average into `model`. `name` selects one of several rules."""
    path = Path(checkpoint)
    # A sharded checkpoint is a directory, with the callbacks' states in this file.
    saved = load_torch_file(path / "meta.pt" if path.is_dir() else path)
    if _AVERAGING_KEY not in saved.get("callbacks", {}):
        raise InputError(
            f"{checkpoint} has no state of an AveragingCallback. If it was saved with "
            "save_weights_only=True and that callback, its weights are already the average."
        )
    write_average(model, get_saved_average(saved["callbacks"][_AVERAGING_KEY], name))


def _log_metrics(trainer: Trainer, metrics: Metrics) -> None:
    if not metrics:
        return
    # The step at which `self.log` records this batch: under manual optimization, its index.
    is_automatic = trainer.lightning_module.automatic_optimization
    step = trainer.global_step - 1 if is_automatic else trainer.fit_loop.total_batch_idx
    for logger in trainer.loggers:
        logger.log_metrics(metrics, step=step)
