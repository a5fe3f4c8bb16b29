"""Optimiser recognition: framework wrappers, lists, update rules, momentum and skipped steps."""

import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from talweg._patching import patch_attribute
from talweg.distributed.shards import get_real_shard
from talweg.errors import InputError

Optimizers = Optimizer | Sequence[Optimizer] | None

# Wrappers that do not change the update. Matched by name, because their packages are optional.
_FRAMEWORK_WRAPPERS = frozenset({"AcceleratedOptimizer", "LightningOptimizer", "_FabricOptimizer"})
_MOMENTUM_KEYS = ("momentum_buffer", "momentum", "exp_avg", "exp_avg_diff")
# Second iterates that pull the weights towards themselves: schedule-free's and Lookahead's.
_ITERATE_KEYS = ("z", "lookahead_slow_buff")


def unwrap_optimizer(optimizer: Any) -> Any:
    """Return the optimiser inside any Accelerate, Lightning or Fabric wrappers."""
    while _FRAMEWORK_WRAPPERS.intersection(base.__name__ for base in type(optimizer).__mro__):
        optimizer = optimizer.optimizer
    return optimizer


def collect_optimizers(optimizers: Optimizers) -> list[Optimizer]:
    """Convert None, one optimiser or a sequence to a list of distinct, unwrapped optimisers."""
    if optimizers is None:
        return []
    items = optimizers if isinstance(optimizers, Sequence) else [optimizers]
    for item in items:
        if not _is_optimizer(item):
            raise InputError(f"The optimizer is a {type(item).__name__}, not a torch optimiser.")
    return list(dict.fromkeys(map(unwrap_optimizer, items)))


def has_update_of(optimizer: Optimizer, optimizer_class: type[Optimizer]) -> bool:
    """Return whether `optimizer` uses the `step` of `optimizer_class`, as AdamW uses Adam's."""
    step = type(unwrap_optimizer(optimizer)).step
    return bool(inspect.unwrap(step) is inspect.unwrap(optimizer_class.step))


def is_schedule_free(optimizer: Optimizer) -> bool:
    """Return whether the optimiser has `train()` and `eval()` methods that rewrite the weights."""
    optimizer = unwrap_optimizer(optimizer)
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


@contextmanager
def defer_mode_switches(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """Postpone the `train()` and `eval()` calls of schedule-free optimisers until a normal exit."""
    calls: list[Callable[[], None]] = []
    with ExitStack() as stack:
        for optimizer in filter(is_schedule_free, optimizers):
            for name in ("train", "eval"):
                enqueue = partial(calls.append, getattr(optimizer, name))
                stack.enter_context(patch_attribute(optimizer, name, enqueue))
        yield
    # Not in a finally block: garbage collection of an open context must not rewrite the weights.
    for call in calls:
        call()


@torch.no_grad()
def reset_momentum(optimizer: Optimizer) -> None:
    """Restart `optimizer` from the current weights with no momentum. Second moments are kept."""
    for nested in _walk_optimizers(optimizer):
        for parameter, state in getattr(nested, "state", {}).items():
            for key, value in state.items() if isinstance(state, dict) else ():
                if key in _MOMENTUM_KEYS and isinstance(value, Tensor):
                    value.zero_()
                elif key in _ITERATE_KEYS and getattr(value, "shape", None) == parameter.shape:
                    value.copy_(parameter)


class OptimizerFinder:
    """Finds a model's optimisers by observing every optimiser step in the process."""

    def __init__(self) -> None:
        seen = self._seen = weakref.WeakSet[Optimizer]()
        handle = register_optimizer_step_post_hook(lambda optimizer, *_: seen.add(optimizer))
        weakref.finalize(self, handle.remove)

    def find_optimizers(self, model: nn.Module) -> list[Optimizer]:
        parameter_ids = set(map(id, model.parameters()))
        return [
            optimizer
            for optimizer in self._seen
            if any(id(p) in parameter_ids for g in optimizer.param_groups for p in g["params"])
        ]


class SkippedStepDetector:
    """Detects the steps that a gradient scaler skipped, without access to the scaler.

    A fused optimiser receives the scaler's `found_inf` tensor. For any other, `step()` is not
    called. A CUDA graph replay does not call it either, so a checksum distinguishes the two.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self._skipped: bool | Tensor | None = None
        self._bypasses_hooks = False
        self._checksum: list[float] | None = None
        self._handles = [
            nested.register_step_post_hook(self._record_step)
            for optimizer in optimizers
            for nested in _walk_optimizers(optimizer)
            if hasattr(nested, "_optimizer_step_post_hooks")
        ]
        self.reset()

    def reset(self) -> None:
        """Use the current weights as the reference, as after loading a checkpoint."""
        self._skipped, self._checksum = None, self._compute_checksum()

    def pop_skipped(self) -> bool | Tensor:
        """Return whether no optimiser updated the weights since the previous call.

        After a fused step the result is a boolean scalar on the device, so the host does not wait.
        """
        skipped, self._skipped = self._skipped, None
        if skipped is not None:
            self._bypasses_hooks, self._checksum = False, None
            return skipped
        if not self._bypasses_hooks:
            previous, self._checksum = self._checksum, self._compute_checksum()
            self._bypasses_hooks = previous is not None and previous != self._checksum
        return not self._bypasses_hooks

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _record_step(self, optimizer: Optimizer, *_: Any) -> None:
        found_inf = getattr(optimizer, "found_inf", None)
        if not isinstance(found_inf, Tensor) or self._skipped is False:
            self._skipped = False
        else:
            skipped = found_inf.reshape(()).bool()
            self._skipped = skipped if self._skipped is None else skipped & self._skipped

    def _compute_checksum(self) -> list[float]:
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        shards = (get_real_shard(p) for group in groups for p in group["params"] if p.requires_grad)
        return [
            float(shard.sum(dtype=torch.promote_types(shard.dtype, torch.float32)))
            for shard in shards
        ]


def _is_optimizer(value: Any) -> bool:
    """Some wrappers, such as schedulefree's, implement the interface without the base class."""
    return hasattr(value, "param_groups") and hasattr(value, "step")


def _walk_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """Return `optimizer` and those it delegates to, as Lookahead, SAM and ZeRO do."""
    optimizers = [optimizer]
    for outer in optimizers:
        for value in vars(outer).values():
            items = list(value.values()) if isinstance(value, dict) else value
            for item in items if isinstance(items, list | tuple) else [items]:
                if isinstance(item, Optimizer) and item not in optimizers:
                    optimizers.append(item)
    return optimizers
