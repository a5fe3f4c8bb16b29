"""The signals of every step: collected on the device, and read once their copy has arrived."""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from talweg.distributed.communicator import Communicator
from talweg.dynamics.optimizers.adapter import upcast
from talweg.dynamics.spikes import Array
from talweg.dynamics.step_hooks import GroupSettings, copy_group_settings, get_trainable_parameters
from talweg.dynamics.tensor_statistics import ParameterBlock, create_blocks
from talweg.objective.batches import get_model_device


@dataclass
class StepSignals:
    step: int
    values: dict[str, float]
    """By column name. Unlike in the log, a value may be NaN or infinite."""
    squared_gradient_norms: Array | None = None
    """Indexed like `SignalCollector.parameter_names`. None if this step was not sampled."""


@dataclass
class _PendingStep:
    step: int
    scalars: dict[str, Any]
    blocks: list[tuple[ParameterBlock, list[int]]]
    tables: list[Tensor]
    events: list[torch.Event] = field(default_factory=list)


class SignalCollector:
    """Call `before_update` and `after_update` from the optimisers' hooks, then `finish_step`."""

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer], communicator: Communicator
    ) -> None:
        named_parameters = dict(model.named_parameters())
        self.parameter_names = list(named_parameters)
        self._indices = {id(p): index for index, p in enumerate(named_parameters.values())}
        self._model, self._optimizers, self._communicator = model, optimizers, communicator
        self.is_sampling = True
        """Whether the next update's tensor statistics are computed."""
        self.latest_host_loss = math.nan
        """NaN if the latest loss is on a device, or is a mean over ranks."""
        self._blocks: dict[Optimizer, tuple[object, list[tuple[ParameterBlock, list[int]]]]] = {}
        self._settings: dict[Optimizer, list[GroupSettings]] = {}
        self._updated: set[Optimizer] = set()
        self._readings: dict[Optimizer, list[Any]] = {}
        self._tables: dict[Optimizer, list[Tensor]] = {}
        self._previous_moments: Array | None = None
        self._pending: deque[_PendingStep] = deque()

    @property
    def has_pending_steps(self) -> bool:
        return bool(self._pending)

    def get_group_settings(self) -> list[GroupSettings]:
        """Return each group as of its latest update, or as it is now if none has been seen."""
        return [
            settings
            for optimizer in self._optimizers
            for settings in self._settings.get(optimizer) or copy_group_settings(optimizer)
        ]

    def reset(self) -> None:
        self._previous_moments = None
        for per_optimizer in (self._settings, self._updated, self._readings, self._tables):
            per_optimizer.clear()

    @torch.no_grad()
    def before_update(self, optimizer: Optimizer) -> None:
        if self.is_sampling and optimizer not in self._readings:
            blocks = self._get_blocks(optimizer)
            self._readings[optimizer] = [block.read_before_update() for block, _ in blocks]

    def after_update(self, optimizer: Optimizer) -> None:
        self._settings[optimizer] = copy_group_settings(optimizer)
        self._updated.add(optimizer)
        if optimizer in self._readings and optimizer not in self._tables:
            pairs = zip(self._blocks[optimizer][1], self._readings[optimizer], strict=True)
            with torch.no_grad():
                self._tables[optimizer] = [
                    block.read_after_update(reading) for (block, _), reading in pairs
                ]

    def finish_step(
        self, step: int, loss: SupportsFloat | None, gradient_norm: SupportsFloat | None
    ) -> None:
        """Start copying this step's signals to the host. Collective."""
        scalars = {"training_loss": loss, "unclipped_gradient_norm": gradient_norm}
        for index, settings in enumerate(self.get_group_settings()):
            # No rate was used if a gradient scaler skipped the update.
            if settings.optimizer in self._updated or settings.optimizer not in self._settings:
                scalars[f"learning_rate/{index}"] = settings.learning_rate
        pending = _PendingStep(
            step,
            {name: _detach_scalar(value) for name, value in scalars.items() if value is not None},
            [block for optimizer in self._tables for block in self._blocks[optimizer][1]],
            [table for tables in self._tables.values() for table in tables],
        )
        self._updated, self._readings, self._tables = set(), {}, {}
        if self._communicator.world_size > 1:
            self._reduce_over_ranks(pending)
        loss = pending.scalars.get("training_loss")
        self.latest_host_loss = loss if isinstance(loss, float) else math.nan
        _start_host_copy(pending)
        self._pending.append(pending)

    def pop_signals(self, wait: bool) -> Iterator[StepSignals]:
        """Yield the steps whose copies have arrived, in order; with `wait`, all steps."""
        while self._pending and (wait or all(event.query() for event in self._pending[0].events)):
            pending = self._pending.popleft()
            for event in pending.events if wait else ():
                event.synchronize()
            yield self._decode(pending)

    def _get_blocks(self, optimizer: Optimizer) -> list[tuple[ParameterBlock, list[int]]]:
        """Return the blocks with their tensors' indices, rebuilt if the parameters changed."""
        key = [(id(p), p.device, p.dtype) for p in get_trainable_parameters([optimizer])]
        if optimizer not in self._blocks or self._blocks[optimizer][0] != key:
            self._blocks[optimizer] = (
                key,
                [
                    (block, [self._indices.get(id(p), -1) for p in block.parameters])
                    for block in create_blocks(optimizer)
                ],
            )
        return self._blocks[optimizer][1]

    def _reduce_over_ranks(self, pending: _PendingStep) -> None:
        """Average the loss and sum the tables, in one collective call."""
        device = get_model_device(self._model)
        loss = pending.scalars.pop("training_loss", None)
        parts = [torch.as_tensor(0.0 if loss is None else loss), *pending.tables]
        flat = torch.cat([part.to(device, non_blocking=True).flatten() for part in parts])
        total, *tables = self._communicator.all_reduce_sum(flat).split([p.numel() for p in parts])
        pending.tables = [flat.view_as(t) for flat, t in zip(tables, pending.tables, strict=True)]
        if loss is not None:
            pending.scalars["training_loss"] = total / self._communicator.world_size

    def _decode(self, pending: _PendingStep) -> StepSignals:
        values = {name: float(value) for name, value in pending.scalars.items()}
        rates = [value for name, value in values.items() if name.startswith("learning_rate/")]
        if rates:
            values["learning_rate"] = max(rates)
            if sum(len(optimizer.param_groups) for optimizer in self._optimizers) == 1:
                del values["learning_rate/0"]
        if not pending.tables:
            return StepSignals(pending.step, values)
        with np.errstate(all="ignore"):
            squared_gradient_norms = self._decode_tables(pending, values)
        return StepSignals(pending.step, values, squared_gradient_norms)

    def _decode_tables(self, pending: _PendingStep, values: dict[str, float]) -> Array:
        """Add the tensor statistics to `values`, and return the squared gradient norms."""
        # The extra last element takes the tensors that are not parameters of the model.
        gradients, ratios, moments = np.zeros((3, len(self.parameter_names) + 1))
        update_square = weight_square = np.float64(0)
        for (block, indices), table in zip(pending.blocks, pending.tables, strict=True):
            statistics = block.decode(table.numpy().astype(np.float64))
            np.add.at(gradients, indices, statistics.squared_gradient_norms)
            np.fmax.at(ratios, indices, statistics.second_moment_ratios)
            np.fmax.at(moments, indices, statistics.mean_second_moments)
            update_square += statistics.squared_update_norms.sum()
            weight_square += statistics.squared_weight_norms.sum()
        values["training_gradient_norm"] = math.sqrt(gradients.sum())
        values["update_ratio"] = math.sqrt(update_square / weight_square)
        if 0 < ratios.max() < math.inf:
            values["second_moment_ratio"] = float(ratios.max())
            values["second_moment_tensor"] = float(ratios.argmax())
            previous, self._previous_moments = self._previous_moments, moments
            if previous is not None and (is_updated := (previous > 0) & (moments > 0)).any():
                values["second_moment_change"] = float((moments / previous)[is_updated].min())
        return gradients[:-1]


def _detach_scalar(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return float(value)
    # The norm of sharded gradients is a tensor subclass, which all ranks must read together.
    if not value.ndim and (value.is_cpu or type(value) is not Tensor):
        return value.item()
    # mean() also copies, so the caller may reuse its tensor.
    return upcast(value.detach()).mean()


def _start_host_copy(pending: _PendingStep) -> None:
    tensors = itertools.chain(pending.scalars.values(), pending.tables)
    devices = {t.device for t in tensors if isinstance(t, Tensor) and not t.is_cpu}
    if not devices:
        return
    pending.tables = [table.to("cpu", non_blocking=True) for table in pending.tables]
    for name, value in pending.scalars.items():
        if isinstance(value, Tensor):
            pending.scalars[name] = value.to("cpu", non_blocking=True)
    pending.events = [torch.accelerator.current_stream(d).record_event() for d in devices]
