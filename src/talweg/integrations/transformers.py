"""Callbacks for the Transformers Trainer: `Trainer(..., callbacks=[AveragingCallback(rule)])`.

The Trainer has no hook before it evaluates or saves, and its hooks receive neither the batch, the
loss nor the checkpoint that it resumed from. So the callbacks find the Trainer on the call stack,
and wrap some of its methods until training ends.
"""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PrinterCallback, ProgressCallback, TrainerCallback

from talweg._patching import patch_attribute
from talweg.averaging import write_average
from talweg.errors import InputError
from talweg.integrations.averaging_adapter import AveragingAdapter, get_saved_average
from talweg.integrations.context import Metrics, State
from talweg.integrations.tracking_adapter import TrackingAdapter, copy_containers
from talweg.integrations.trainer_context import (
    create_context,
    find_calling_trainer,
    get_training_scope,
)
from talweg.storage.atomic import write_atomically

AVERAGING_FILE, TRACKING_FILE = "talweg-averaging.pt", "talweg-tracking.pt"

Method = Callable[..., Any]


class _CallbackBase(TrainerCallback):
    """Drives an adapter, and stores its state as a file in each checkpoint directory."""

    _start: Any
    _get_state: Any
    _file_name: str

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer, checkpoint = find_calling_trainer()
        callbacks = trainer.callback_handler.callbacks
        if sum(getattr(other, "_file_name", None) == self._file_name for other in callbacks) > 1:
            raise InputError(
                f"The Trainer has several {type(self).__name__}s, which would overwrite each "
                f"other's {self._file_name}. Use one; an AveragingCallback takes a list of rules."
            )
        saved = _read_state(checkpoint, self._file_name) if checkpoint else None
        self._start(create_context(trainer, kwargs["train_dataloader"]), saved)
        self._trainer: Any = trainer
        self._scope = get_training_scope(trainer)
        self._scope.wrap_method(trainer, "save_model", self._save_model)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._scope.close()

    def _save_model(
        self, save_model: Method, output_dir: str | None = None, _internal_call: bool = False
    ) -> None:
        """Write the state first, so that no checkpoint is complete without it.

        `on_save` is too late: by then the previous checkpoint may have been deleted.
        """
        if _internal_call and output_dir:
            state = self._get_state()
            if self._trainer.args.should_save:
                with write_atomically(Path(output_dir, self._file_name)) as staged:
                    torch.save(state, staged)
        save_model(output_dir, _internal_call=_internal_call)

    def _log_metrics(self, metrics: Metrics) -> None:
        """Log to the history and the loggers, but not the terminal. Preserves `should_log`."""
        if not metrics:
            return
        handler, printers = self._trainer.callback_handler, (PrinterCallback, ProgressCallback)
        loggers = [callback for callback in handler.callbacks if not isinstance(callback, printers)]
        with (
            patch_attribute(handler, "callbacks", loggers),
            patch_attribute(self._trainer.control, "should_log", True),
        ):
            self._trainer.log(metrics)


class AveragingCallback(AveragingAdapter, _CallbackBase):
    """Evaluation sees the average, and the model holds it when `train` returns."""

    _file_name = AVERAGING_FILE

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        super().on_train_begin(args, state, control, **kwargs)
        for name in ("evaluate", "predict"):
            self._scope.wrap_method(self._trainer, name, self._call_with_average)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._log_metrics(self._step())

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # The final summary is the last hook before the best checkpoint replaces the weights.
        if "train_runtime" in kwargs["logs"] and args.load_best_model_at_end:
            self._save_snapshots()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        super().on_train_end(args, state, control, **kwargs)
        assert self.averager is not None
        if not (args.load_best_model_at_end and state.best_model_checkpoint):
            self._log_metrics(self._finish())
            self.averager.apply()
        elif best := _read_state(state.best_model_checkpoint, self._file_name):
            # The Trainer has just loaded that checkpoint's live weights.
            self._set_optimizers_to_eval()
            write_average(self.averager.model, best["average"])

    def _call_with_average(self, method: Method, *args: Any, **kwargs: Any) -> Any:
        assert self.averager is not None
        self._set_optimizers_to_eval()
        self._log_metrics(self._compare())
        with self.averager.applied():
            return method(*args, **kwargs)


class TrackingCallback(TrackingAdapter, _CallbackBase):
    """Tracks the training loss, and logs the measurements as "curvature/…"."""

    _file_name = TRACKING_FILE

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        super().on_train_begin(args, state, control, **kwargs)
        self._scope.wrap_method(self._trainer, "training_step", self._record_training_step)
        self._scope.wrap_method(self._trainer.accelerator, "clip_grad_norm_", self._clip_and_record)
        self._scope.callback(self._flush)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # This precedes on_step_end, where a PSWA restart would overwrite the updated weights.
        self._metrics = self._step()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # `global_step` has now been incremented.
        with self._time_overhead():
            self._log_metrics(self._metrics)

    def _record_training_step(
        self, training_step: Method, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        with self._time_overhead():
            batch = copy_containers(inputs)
        loss = training_step(model, inputs, *args, **kwargs)
        self._record_micro_batch(batch, loss)
        return loss

    def _clip_and_record(self, clip_grad_norm: Method, *args: Any, **kwargs: Any) -> Any:
        self._record_gradient_norm(norm := clip_grad_norm(*args, **kwargs))
        return norm

    def _reduce_losses(self, losses: Sequence[Tensor]) -> Tensor:
        # The Trainer has already scaled each for the actual length of the accumulation window.
        return torch.stack(list(losses)).float().sum()


def load_average(
    model: nn.Module, checkpoint: str | os.PathLike[str], *, name: str | None = None
) -> None:
    """Write a checkpoint's average into `model`. `name` selects one of several rules."""
    saved = _read_state(checkpoint, AVERAGING_FILE)
    if saved is None:
        raise InputError(f"{checkpoint} has no {AVERAGING_FILE}, which AveragingCallback writes.")
    write_average(model, get_saved_average(saved, name))


def _read_state(directory: str | os.PathLike[str], file_name: str) -> State | None:
    path = Path(directory, file_name)
    if not path.exists():
        return None
    state: State = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    return state
