"""A Transformers Trainer's run as a TrainingContext, and reversible overrides of its methods."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial, update_wrapper
from typing import Any

from torch import nn
from transformers import Trainer

from talweg._patching import patch_attribute
from talweg.errors import TalwegError
from talweg.integrations.context import SelectBatches, TrainingContext
from talweg.objective.batches import count_examples, run_model

_SCOPE_ATTRIBUTE = "_talweg_scope"


class TrainingScope(ExitStack):
    """The overrides of one `train()` call, which are undone when it returns or raises.

    The callbacks share it: they wrap the same methods, so must be unwrapped in reverse order.
    """

    def __init__(self, trainer: Any) -> None:
        super().__init__()
        self.trainer_state = trainer.state
        vars(trainer)[_SCOPE_ATTRIBUTE] = self
        self.callback(delattr, trainer, _SCOPE_ATTRIBUTE)
        # No hook reports an exception.
        if hasattr(trainer, "_run_epoch"):
            self.wrap_method(trainer, "_run_epoch", self._close_on_exception)

    def wrap_method(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Route calls of the method to `wrapper(original_method, *args, **kwargs)`."""
        method = getattr(owner, name)
        wrapped = update_wrapper(partial(wrapper, method), method)
        self.enter_context(patch_attribute(owner, name, wrapped))

    def _close_on_exception(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except BaseException:
            self.close()
            raise


def get_training_scope(trainer: Any) -> TrainingScope:
    scope: TrainingScope | None = vars(trainer).get(_SCOPE_ATTRIBUTE)
    if scope is not None and scope.trainer_state is trainer.state:
        return scope
    if scope is not None:
        # An earlier train() raised before its first epoch.
        scope.close()
    return TrainingScope(trainer)


def find_calling_trainer() -> tuple[Trainer, str | None]:
    """Return the Trainer whose `train` is on the call stack, and its `resume_from_checkpoint`."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        names = frame.f_locals
        if isinstance(names.get("self"), Trainer) and "resume_from_checkpoint" in names:
            return names["self"], names["resume_from_checkpoint"]
    raise TalwegError("This callback works only inside transformers.Trainer.train().")


def create_context(trainer: Any, train_loader: Iterable[Any]) -> TrainingContext:
    return TrainingContext(
        trainer.model,
        [trainer.optimizer],
        trainer.state.global_step,
        trainer.state.max_steps,
        partial(_read_batches, train_loader),
        partial(_compute_trainer_loss, trainer) if _has_custom_loss(trainer) else _run_model,
        partial(_get_batch_weight, trainer) if _weights_by_item_count(trainer) else None,
    )


def _read_batches(
    train_loader: Iterable[Any], source: Iterable[Any] | None, select: SelectBatches
) -> Iterator[Any]:
    yield from select(train_loader if source is None else source)


def _has_custom_loss(trainer: Any) -> bool:
    is_overridden = getattr(trainer.compute_loss, "__func__", None) is not Trainer.compute_loss
    return bool(is_overridden or trainer.compute_loss_func or trainer.label_smoother)


def _run_model(model: nn.Module, batch: Any) -> tuple[Any, Any]:
    output, target = run_model(model, batch)
    # The Trainer takes the first element of a tuple as the loss.
    return output[0] if isinstance(output, tuple | list) else output, target


def _compute_trainer_loss(trainer: Any, model: nn.Module, batch: Any) -> tuple[Any, None]:
    """Return the loss of `batch` as a whole accumulation window on a single process."""
    item_count = _count_items(trainer, batch)
    with (
        patch_attribute(trainer.args, "average_tokens_across_devices", False),
        patch_attribute(trainer, "log", lambda *_, **__: None),
    ):
        return trainer.compute_loss(model, dict(batch), num_items_in_batch=item_count), None


def _count_items(trainer: Any, batch: Any) -> Any:
    """Return the Trainer's `num_items_in_batch` for this process alone, or None."""
    with (
        patch_attribute(trainer.args, "average_tokens_across_devices", False),
        # Under DataParallel the count would be divided among replicas, and measurements use one.
        patch_attribute(trainer.args, "_n_gpu", min(trainer.args.n_gpu, 1)),
    ):
        return trainer.get_batch_samples(iter([batch]), 1, trainer.args.device)[1]


def _weights_by_item_count(trainer: Any) -> bool:
    """Whether the Trainer divides a window's summed loss by its `num_items_in_batch`."""
    if (declared := getattr(trainer, "loss_is_scaled_for_ga", None)) is not None:
        return bool(declared)
    return bool(trainer.compute_loss_func or trainer.model_accepts_loss_kwargs)


def _get_batch_weight(trainer: Any, batch: Any) -> float:
    # The Trainer has no count for a batch without "labels", or for another format than its own.
    item_count = _count_items(trainer, batch) if isinstance(batch, Mapping) else None
    return float(count_examples(batch) if item_count is None else item_count)
