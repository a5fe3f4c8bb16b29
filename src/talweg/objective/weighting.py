"""The weight of a batch's loss among the batches: a sum, or a mean over some number of terms."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from talweg.errors import InputError
from talweg.objective.batches import IGNORE_INDEX, count_examples
from talweg.objective.counting import LossObserver, Normalization

# A name, and for a normalisation its index from the end among those of that name. An index of
# None is their total, as for a loss that is computed in chunks.
CountKey = tuple[str, int | None]

EXAMPLE_COUNT: CountKey = ("examples", None)
COUNT_ADVICE = (
    "Pass count=lambda batch: ... to talweg.Objective, with the number of terms that a batch's "
    "loss is a mean over."
)


@dataclass(frozen=True)
class LossTrace:
    """One batch's loss, and what was observed while it was computed."""

    loss: Tensor
    output: Any
    target: Any
    batch: Any
    observer: LossObserver

    @property
    def is_torch_loss(self) -> bool:
        return any(call.returned(self.loss) for call in self.observer.calls)

    @property
    def is_torch_sum(self) -> bool:
        calls = self.observer.calls
        return any(call.returned(self.loss) and call.reduction == "sum" for call in calls)

    def get_normalizations(self) -> dict[CountKey, Normalization]:
        normalizations: dict[CountKey, Normalization] = {}
        occurrences: dict[str, int] = defaultdict(int)
        for normalization in reversed(self.observer.normalizations):
            normalizations[normalization.name, occurrences[normalization.name]] = normalization
            occurrences[normalization.name] += 1
        return normalizations

    def get_counters(self) -> dict[CountKey, Callable[[], float]]:
        """Return a function for each number that the loss might be a mean over."""
        normalizations = self.observer.normalizations
        counters = {key: item.count for key, item in self.get_normalizations().items()}
        for name in dict.fromkeys(item.name for item in normalizations):
            counters[name, None] = partial(_sum_counts, normalizations, name)
        labels = self.target
        # A fused kernel is opaque, but follows the same convention for padding.
        if isinstance(labels, Tensor) and labels.ndim and not labels.is_floating_point():
            if labels.ndim == 2:
                counters["shifted labels", None] = partial(_count_labels, labels[:, 1:])
            counters["labels", None] = partial(_count_labels, labels)
        counters[EXAMPLE_COUNT] = partial(count_examples, self.target, self.batch)
        return counters


def _sum_counts(normalizations: list[Normalization], name: str) -> float:
    return sum(item.count() for item in normalizations if item.name == name)


def _count_labels(labels: Tensor) -> float:
    return float((labels.long() != IGNORE_INDEX).sum())


@dataclass(frozen=True)
class Weighting:
    """The default reads the count from built-in losses, or else counts the examples."""

    count_key: CountKey | None = None
    summed: bool = False

    def count_terms(self, trace: LossTrace) -> float:
        if self.count_key is not None:
            if counter := trace.get_counters().get(self.count_key):
                return counter()
            raise InputError(f"The loss is not reduced alike in every batch. {COUNT_ADVICE}")
        means = [call for call in trace.observer.calls if call.reduction == "mean"]
        main_calls = [call for call in means if call.returned(trace.loss)] or means
        if main_calls:
            return max(call.count() for call in main_calls)
        return count_examples(trace.target, trace.batch)
