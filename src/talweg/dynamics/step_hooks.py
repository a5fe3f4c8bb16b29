"""Callbacks around an optimiser's update, and the settings that the update used."""

import functools
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from talweg._patching import patch_attribute
from talweg._torch_compat import runs_step_hooks
from talweg.dynamics.optimizers.adapter import ParameterGroup

UpdateCallback = Callable[[Optimizer], None]


def register_update_hooks(
    optimizer: Optimizer, before_update: UpdateCallback, after_update: UpdateCallback
) -> ExitStack:
    """Call two bound methods, held weakly, around each update. Closing the result removes them.

    `before_update` runs once the gradients exist, and before the weights change.
    """
    references = weakref.WeakMethod(before_update), weakref.WeakMethod(after_update)

    # The callbacks must run at every step, and not be traced into a compiled optimiser step.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def notify(index: int) -> None:
        if (callback := references[index]()) is not None:
            callback(optimizer)

    def before_step(_: Optimizer, args: Any, kwargs: Any) -> Any:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            notify(0)
            return args, kwargs

        # With a closure, as under Lightning, the gradients are computed inside the step.
        def wrapped_closure() -> Any:
            loss = closure()
            notify(0)
            return loss

        if len(args) > 1:
            return (args[0], wrapped_closure, *args[2:]), kwargs
        return args, {**kwargs, "closure": wrapped_closure}

    stack = ExitStack()
    if runs_step_hooks(optimizer):
        stack.enter_context(optimizer.register_step_pre_hook(before_step))
        stack.enter_context(optimizer.register_step_post_hook(lambda *_: notify(1)))
        return stack

    # A wrapper that skips Optimizer.__init__, such as Lookahead, runs no hooks. Those of the
    # optimiser inside it would see only part of the update.
    step = optimizer.step

    @functools.wraps(step)
    def wrapped_step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = before_step(optimizer, (optimizer, *args), kwargs)
        result = step(*args[1:], **kwargs)
        notify(1)
        return result

    # Bound, because a learning-rate scheduler reads `optimizer.step.__func__`.
    stack.enter_context(patch_attribute(optimizer, "step", wrapped_step.__get__(optimizer)))
    return stack


@dataclass(frozen=True)
class GroupSettings:
    """A parameter group as it was at one update, before any scheduler changed it."""

    optimizer: Optimizer
    group: ParameterGroup

    @property
    def learning_rate(self) -> float | Tensor | None:
        """None for an optimiser that chooses its own rate."""
        # Schedule-free optimisers apply their warm-up internally, and report the result here.
        return self.group.get("scheduled_lr", self.group.get("lr"))


def copy_group_settings(optimizer: Optimizer) -> list[GroupSettings]:
    copies = [dict(group) for group in optimizer.param_groups]
    for group in copies:
        if isinstance(group.get("lr"), Tensor):
            # Schedulers overwrite a tensor rate in place.
            group["lr"] = group["lr"].detach().clone()
    return [GroupSettings(optimizer, group) for group in copies]


def get_trainable_parameters(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return [p for group in groups for p in group["params"] if p.requires_grad]
