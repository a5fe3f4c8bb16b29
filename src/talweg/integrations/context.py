"""The framework-independent description of a training run, from which the callbacks start."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from talweg.objective.batches import Forward

State = Mapping[str, Any]
Metrics = dict[str, float]
SelectBatches = Callable[[Iterable[Any]], Sequence[Any]]


@dataclass(frozen=True)
class TrainingContext:
    """A framework's run at the moment that it starts or resumes."""

    model: nn.Module
    optimizers: Sequence[Optimizer]
    step: int
    total_steps: float
    read_batches: Callable[[Iterable[Any] | None, SelectBatches], Iterable[Any]]
    """Lazily yields the selected batches of a loader (None: the training loader), for `forward`."""
    forward: Forward | None
    """Computes the training loss. None where the framework has no side-effect-free way to."""
    count: Callable[[Any], float] | None = None
    """The number of terms in a batch's mean loss, where the framework weights batches by it."""
    autocast: Callable[[], AbstractContextManager[Any]] | None = None
    """The precision context of training, where the model does not enter it itself."""
