"""Displacing a model in weight space, and evaluating its loss at each point."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from talweg._patching import patch_attribute
from talweg._pytree import map_tensors
from talweg.averaging.batchnorm import (
    derive_refresh_objective,
    find_stale_layers,
    refresh_batchnorm,
)
from talweg.averaging.checkpoints.derived import DerivedState, find_derived_state
from talweg.errors import InputError, NonFiniteError
from talweg.objective import Evaluation, Objective
from talweg.objective.batches import run_model
from talweg.objective.concatenation import concatenate_verified
from talweg.objective.materialization import materialize_batches
from talweg.storage.checkpoints import preserve_weights
from talweg.storage.checkpoints.loading import collect_model_tensors

Array = NDArray[np.float64]
BatchNormData = Iterable[Any] | Objective | None
Progress = Callable[[int, int | None], None] | None

PADDING_LABEL = -1
_HALF_DTYPES = (torch.float16, torch.bfloat16)


class PointEvaluator:
    """The loss and the error rate at the model's weights, after refreshing dependent state."""

    def __init__(
        self,
        objective: Objective,
        batchnorm_objective: Objective | None,
        derived_state: DerivedState | None,
        progress: Progress,
    ) -> None:
        self.objective, self.model = objective, objective.model
        self.total: int | None = None
        """The expected number of evaluations, for the progress bar."""
        self._batchnorm_objective, self._derived_state = batchnorm_objective, derived_state
        self._progress, self._completed = progress, itertools.count(1)

    def evaluate(self) -> tuple[float, float]:
        """Return (loss, error rate). A non-finite loss is inf; a non-classifier's rate is NaN."""
        counts = np.zeros(2)

        def count_errors(evaluation: Evaluation) -> None:
            if classified := get_logits_and_labels(evaluation):
                logits, labels = classified
                is_scored = labels != PADDING_LABEL
                counts[:] += (
                    int((is_scored & (logits.max(1).indices != labels)).sum()),
                    int(is_scored.sum()),
                )

        if self._derived_state and self._derived_state.spectral_norms:
            tensors = collect_model_tensors(self.model)
            for name, value in self._derived_state.recompute(tensors).items():
                tensors[name].copy_(value)
        try:
            if self._batchnorm_objective:
                refresh_batchnorm(
                    self.model,
                    self._batchnorm_objective,
                    max_batches=None,
                    distributed=self.objective.distributed,
                )
            loss = self.objective.value(observe=count_errors)
        except NonFiniteError:
            loss = math.inf
        if self._progress:
            self._progress(next(self._completed), self.total)
        if not math.isfinite(loss):
            return math.inf, math.nan
        error_count, total = sum(self.objective.communicator.all_gather_object(counts), np.zeros(2))
        return loss, error_count / total if total else math.nan


@contextmanager
def open_point_evaluator(
    objective: Objective,
    batchnorm_data: BatchNormData = None,
    progress: Progress = None,
    *,
    refresh: bool = True,
) -> Iterator[PointEvaluator]:
    """Yield an evaluator whose model may be modified, and restore the weights on exit.

    With `refresh`, BatchNorm statistics and spectral-norm vectors are recomputed at each point.
    """
    if not isinstance(objective, Objective):
        raise InputError(
            "A slice takes an Objective first: talweg.Objective(model, batches, loss)."
        )
    objective, model, batchnorm_objective = objective.pinned(), objective.model, None
    objective = objective.replace(
        batches=concatenate_verified(objective, materialize_batches(objective.batches))
    )
    if refresh and objective.mode != "train" and find_stale_layers(model):
        batches = objective if batchnorm_data is None else batchnorm_data
        batchnorm_objective = derive_refresh_objective(objective, batches)
    with ExitStack() as stack:
        # Half precision would round away most of a step that is spread over all the weights.
        if half_tensors := [
            t for t in (*model.parameters(), *model.buffers()) if t.dtype in _HALF_DTYPES
        ]:
            for tensor in half_tensors:
                stack.enter_context(patch_attribute(tensor, "data", tensor.data.float()))
            objective = _cast_batches_to_float32(objective)
            batchnorm_objective = batchnorm_objective and _cast_batches_to_float32(
                batchnorm_objective
            )
        stack.enter_context(preserve_weights(model))
        stack.enter_context(torch.no_grad())
        derived_state = find_model_derived_state(model) if refresh else None
        yield PointEvaluator(objective, batchnorm_objective, derived_state, progress)


def find_model_derived_state(model: nn.Module) -> DerivedState:
    tensors = collect_model_tensors(model)
    trainable = [name for name, tensor in tensors.items() if tensor.requires_grad]
    return find_derived_state(tensors, trainable=trainable)


def _cast_batches_to_float32(objective: Objective) -> Objective:
    def forward(model: nn.Module, batch: Any) -> Any:
        batch = map_tensors(lambda t: t.float() if t.dtype in _HALF_DTYPES else t, batch)
        return run_model(model, batch, objective.forward)

    return objective.replace(forward=forward)


class Origin:
    """The current values of some parameters, from which `displace` sets them along a line."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self._parameters = list(parameters)
        if not self._parameters:
            raise InputError("The model has no trainable parameter to displace.")
        self._sizes = [parameter.numel() for parameter in self._parameters]
        self.weights = torch.cat([parameter.detach().flatten() for parameter in self._parameters])

    def displace(self, direction: Tensor, distance: float) -> None:
        starts, steps = self.weights.split(self._sizes), direction.split(self._sizes)
        for parameter, start, step in zip(self._parameters, starts, steps, strict=True):
            parameter.copy_(start.add(step.to(start), alpha=distance).view(parameter.shape))


def get_logits_and_labels(evaluation: Evaluation) -> tuple[Tensor, Tensor] | None:
    """Return the logits and the label of each example, token or pixel. None without classes."""
    calls = [c for c in evaluation.loss_calls if c.function in (F.cross_entropy, F.nll_loss)]
    if not calls:
        return None
    arguments = calls[0].arguments
    logits, labels = torch.atleast_2d(arguments["input"]), arguments["target"]
    if labels.is_floating_point():
        labels = torch.atleast_2d(labels).argmax(1)
    labels = labels.flatten().long()
    labels = labels.masked_fill(labels == arguments["ignore_index"], PADDING_LABEL)
    return logits.movedim(1, -1).flatten(0, -2), labels


def unpack_measurements(measurements: Sequence[Any]) -> tuple[Array, Array | None]:
    """Unpack (loss, error rate) pairs. The rates are None where the model has no classes."""
    losses, errors = np.moveaxis(np.array(measurements, dtype=np.float64), -1, 0)
    return losses, None if np.isnan(errors).all() else errors


def check_count(name: str, count: int, minimum: int) -> None:
    if not isinstance(count, int | np.integer) or count < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, got {count!r}.")


def check_positive(name: str, value: float | None) -> None:
    if value is not None and not 0 < value < math.inf:
        raise InputError(f"{name} must be positive and finite, got {value}.")
