"""The examples on which curvature is measured under a budget, and the expected cost."""

from collections.abc import Mapping, Sized
from math import isclose
from typing import Any

from talweg.dynamics.examples import Subset, choose_subset
from talweg.dynamics.schedule import Budget, OverheadTimer
from talweg.objective import Evaluation, Objective

# The approximate cost of one eigenvalue from a cold start, in forward passes.
FORWARD_PASSES_PER_SOLVE = 64


class CurvaturePlanner:
    """Chooses a subset of the objective once per run, so that its values stay comparable."""

    def __init__(self, objective: Objective, timer: OverheadTimer, solve_count: int) -> None:
        self.subset: Subset | None = None
        """None stands for the whole objective."""
        self.is_decided = False
        self.cost_seconds: float | None = None
        self._objective, self._timer = objective, timer
        self._forward_passes = FORWARD_PASSES_PER_SOLVE * solve_count
        self._proposal: Subset | None = None
        self._objective_loss: float | None = None

    def propose_subset(self, budget: Budget) -> None:
        """Call once the duration of a step is known. Collective."""
        objective, evaluations = self._objective, list[Evaluation]()
        first = Subset(1).apply(objective)
        seconds = self._time_forward_pass(first, evaluations)
        affordable_count = budget.target_curvature_seconds / (self._forward_passes * seconds)
        proposal = None
        if evaluations and affordable_count < _count_batches(objective):
            proposal = choose_subset(
                affordable_count, next(iter(first.batches)), evaluations[0].count
            )
        may_be_full_batch = seconds * _count_batches(objective) <= self._timer.step_seconds
        decisions = objective.communicator.all_gather_object((proposal, may_be_full_batch))
        self._proposal, may_be_full_batch = decisions[0]
        if self._proposal and may_be_full_batch:
            self._objective_loss = objective.value()

    def decide_subset(self, next_training_loss: float | None) -> Objective:
        """Call at the following step. Return the objective to measure on. Collective."""
        # Full-batch training keeps its whole objective, since only there is the threshold exact.
        is_full_batch = (
            self._objective_loss is not None
            and next_training_loss is not None
            and isclose(self._objective_loss, next_training_loss, rel_tol=1e-5)
        )
        if not self.is_decided:
            self.subset, self.is_decided = None if is_full_batch else self._proposal, True
        objective = self.subset.apply(self._objective) if self.subset else self._objective
        seconds = self._time_forward_pass(Subset(1).apply(objective), [])
        self.cost_seconds = self._forward_passes * seconds * _count_batches(objective)
        return objective

    def state_dict(self) -> dict[str, Any]:
        subset = self.subset
        counts = None if subset is None else (subset.batch_count, subset.part_count)
        return {"subset": counts, "is_subset_decided": self.is_decided}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # The first release stored neither key, and always measured on the whole objective.
        self.subset = Subset(*counts) if (counts := state.get("subset")) else None
        self.is_decided = state.get("is_subset_decided", True)

    def _time_forward_pass(self, objective: Objective, evaluations: list[Evaluation]) -> float:
        start = self._timer.read_clock()
        objective.value(evaluations.append)
        return max(self._timer.read_clock() - start, 1e-9)


def _count_batches(objective: Objective) -> int:
    assert isinstance(objective.batches, Sized)
    return len(objective.batches)
