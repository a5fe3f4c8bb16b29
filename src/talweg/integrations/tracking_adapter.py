"""The framework-independent part of TrackingCallback."""

import time
import warnings
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from talweg._pytree import collect_tensors, map_tensors
from talweg.averaging.batchnorm import take_first_batches
from talweg.distributed.shards import gather_full_tensor
from talweg.dynamics import Tracker
from talweg.integrations.context import Metrics, State, TrainingContext
from talweg.objective import Objective
from talweg.objective.batches import Forward


class TrackingAdapter:
    """Keeps a Tracker of the training loss. `options` are Tracker's.

    Curvature is measured on `batches`, which may be an Objective, or on the first training batch.
    """

    def __init__(self, batches: Iterable[Any] | Objective | None = None, **options: Any) -> None:
        self._batches, self._options = batches, options
        self.tracker: Tracker | None = None

    def _start(self, context: TrainingContext, saved: State | None) -> None:
        start_seconds = time.perf_counter()
        if self.tracker:
            self.tracker.close()
        if isinstance(self._batches, Objective):
            objective = self._batches.replace(model=context.model)
        else:
            is_default = self._batches is None
            objective = Objective(
                context.model,
                context.read_batches(
                    self._batches, partial(take_first_batches, limit=1 if is_default else None)
                ),
                forward=_create_forward(context),
                # Without a count, frameworks weight micro-batches and ranks equally.
                count=context.count or ((lambda batch: 1.0) if is_default else None),
            )
        self.tracker = Tracker(objective, **{"optimizer": context.optimizers, **self._options})
        if saved:
            self.tracker.load_state_dict(saved)
        else:
            self.tracker.steps = context.step
        # A user's Objective may expect another batch format than training has.
        self._accepts_batches = None if isinstance(self._batches, Objective) else True
        self._micro_batches: list[Any] = []
        self._losses: list[Tensor] = []
        self._gradient_norm: Tensor | float | None = None
        timer = self.tracker.timer
        timer.add_seconds("setup", time.perf_counter() - start_seconds - timer.total_seconds)

    def _time_overhead(self) -> AbstractContextManager[None]:
        """Count the callback's own work against the Tracker's budget."""
        assert self.tracker is not None
        return self.tracker.timer.time_overhead("logging")

    def _record_micro_batch(self, batch: Any, loss: Tensor) -> None:
        """Record one contribution to the next update."""
        self._micro_batches.append(batch)
        self._losses.append(loss.detach())

    def _record_gradient_norm(self, norm: Any) -> None:
        """Record the norm before clipping. That of sharded gradients is a partial result."""
        self._gradient_norm = gather_full_tensor(norm)

    def _reduce_losses(self, losses: Sequence[Tensor]) -> Tensor:
        """Return a step's loss from the losses of its micro-batches."""
        raise NotImplementedError

    def _step(self) -> Metrics:
        """Step the Tracker, and return the metrics that it measured."""
        assert self.tracker is not None
        with self._time_overhead():
            loss = self._reduce_losses(self._losses) if self._losses else None
            batches, gradient_norm = self._micro_batches, self._gradient_norm
            self._micro_batches, self._losses, self._gradient_norm = [], [], None
            if self._accepts_batches is None:
                self._accepts_batches = _check_batch_format(self.tracker.objective, batches)
        batches = batches if self._accepts_batches else []
        record = self.tracker.step(loss, batches=batches or None, gradient_norm=gradient_norm) or {}
        return {f"curvature/{name}": value for name, value in record.items() if name != "step"}

    def _flush(self) -> None:
        if self.tracker:
            self.tracker.flush()

    def _get_state(self) -> dict[str, Any]:
        return self.tracker.state_dict() if self.tracker else {}


def copy_containers(value: Any) -> Any:
    """Copy the lists and dicts in `value` but not its tensors, so that `pop` leaves it intact."""
    return map_tensors(lambda tensor: tensor, value)


def _check_batch_format(objective: Objective, batches: Sequence[Any]) -> bool:
    """Return whether `batches` have the same tensors as the objective's own, on every rank."""
    formats = {
        tuple(
            sorted((tensor.ndim, tensor.is_floating_point()) for tensor in collect_tensors(batch))
        )
        for batch in (*islice(objective.batches, 1), *batches[:1])
    }
    if all(objective.communicator.all_gather_object(len(formats) <= 1)):
        return True
    warnings.warn(
        "The training batches have another format than the batches of TrackingCallback's "
        "Objective, so the learning-rate headroom is not measured.",
        stacklevel=2,
    )
    return False


def _create_forward(context: TrainingContext) -> Forward | None:
    forward, autocast = context.forward, context.autocast
    if forward is None or autocast is None:
        return forward

    def run_forward(model: nn.Module, batch: Any) -> Any:
        # Derivatives need full precision. Forward-only probes run at the speed of training.
        with nullcontext() if torch.is_grad_enabled() else autocast():
            return forward(model, batch)

    return run_forward
