"""Measurements that need forward passes only: the headroom, and the probes of a spike."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from talweg.dynamics.critical_rate import UpdateSnapshot
from talweg.dynamics.examples import Subset, find_worst_examples
from talweg.dynamics.previous_weights import PreviousWeights
from talweg.dynamics.step_hooks import get_trainable_parameters
from talweg.objective import Objective

# On a GPU, a step's loss reaches the host a step or two later. Its batches are kept that long.
_RETAINED_STEPS = 3


class ForwardProbes:
    """Each `measure_` and `find_` method is collective."""

    def __init__(self, objective: Objective, optimizers: Sequence[Optimizer]) -> None:
        self._objective, self._optimizers = objective, optimizers
        self._previous_weights: PreviousWeights | None = None
        self._reference = Subset(1).apply(objective)
        self._recent_batches: deque[tuple[int, Sequence[Any]]] = deque(maxlen=_RETAINED_STEPS)
        self._spike_batches: dict[int, Objective] = {}
        self._snapshot: UpdateSnapshot | None = None
        self._critical_rate = 0.0

    def retain_batches(self, step: int, batches: Sequence[Any]) -> None:
        self._recent_batches.append((step, batches))

    def release_batches(self) -> None:
        self._recent_batches.clear()
        self._spike_batches.clear()

    def request_snapshot(self, is_requested: bool) -> None:
        """Free the current snapshot, and say whether to take one of the next update."""
        self._snapshot = UpdateSnapshot() if is_requested else None

    @property
    def is_snapshot_requested(self) -> bool:
        return self._snapshot is not None

    def before_update(self, optimizer: Optimizer) -> None:
        if self._snapshot:
            self._snapshot.save_before(get_trainable_parameters([optimizer]))

    def after_update(self, optimizer: Optimizer) -> None:
        if self._snapshot:
            self._snapshot.save_after(get_trainable_parameters([optimizer]))

    def measure_reference_loss(self) -> float:
        return self._reference.value()

    def save_weights(self, optimizer: Optimizer, step: int) -> None:
        if self._previous_weights is None or not self._previous_weights.covers(optimizer):
            self._previous_weights = PreviousWeights(self._optimizers)
        self._previous_weights.save(optimizer, step)

    def release_weights(self) -> None:
        self._previous_weights = None

    def measure_previous_reference_loss(self, step: int) -> float | None:
        """Return the reference loss at the weights before the update of `step`, if saved."""
        weights = self._previous_weights
        is_available = weights is not None and weights.is_available(step)
        if not self._objective.communicator.all_reduce_min(is_available) or weights is None:
            return None
        with weights.apply():
            return self._reference.value()

    def measure_headroom(self, step: int, learning_rate: float) -> dict[str, float]:
        """Return nothing unless both the update of `step` and its batches are available."""
        snapshot, self._snapshot = self._snapshot, None
        objective = self._create_objective(step, bool(snapshot and snapshot.is_current()))
        if objective is None or snapshot is None:
            return {}
        initial = self._critical_rate / learning_rate if learning_rate > 0 else 1.0
        if (headroom := snapshot.measure_headroom(objective, initial)) is None:
            return {}
        self._critical_rate = headroom * learning_rate if learning_rate > 0 else 0.0
        return {
            "critical_learning_rate": headroom * learning_rate,
            "learning_rate_headroom": headroom,
        }

    def measure_repeated_batch_loss(self, step: int) -> float | None:
        """Return the loss of the batches of `step` at the current weights, and keep them."""
        objective = self._create_objective(step)
        if objective is None:
            return None
        self._spike_batches[step] = objective
        return objective.value()

    def find_worst_examples(self, step: int | None) -> list[dict[str, Any]]:
        objective = None if step is None else self._spike_batches.get(step)
        return [] if objective is None else find_worst_examples(objective)

    def _create_objective(self, step: int, is_available: bool = True) -> Objective | None:
        batches = dict(self._recent_batches).get(step)
        if not self._objective.communicator.all_reduce_min(is_available and bool(batches)):
            return None
        return self._objective.replace(batches=batches).pinned()
