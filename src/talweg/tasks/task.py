"""What `load_task` takes and returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from talweg.objective import Objective


@dataclass(frozen=True)
class DataSettings:
    columns: Sequence[str] | None
    max_length: int | None
    sample_size: int
    chat_template: str | None
    seed: int


@dataclass(frozen=True)
class TaskSummary:
    """How the model and the data were interpreted. `str()` formats it."""

    task: str
    columns: tuple[str, ...]
    example_count: int
    """The number of examples in the objective."""
    total_count: int | None = None
    """The number of examples in the data, if only a sample is used. For a plain file, estimated."""
    scored_token_count: int | None = None
    truncated_count: int = 0
    skipped_count: int = 0
    """The number of sampled examples that have no token to score."""
    max_length: int | None = None

    def __str__(self) -> str:
        examples = f"{self.example_count:,}"
        if self.total_count is not None:
            examples += f", sampled from {self.total_count:,}"
        if self.skipped_count:
            examples += f" ({self.skipped_count:,} skipped: no token to score)"
        lines = [f"Task: {self.task}"]
        if self.columns:
            lines.append(f"Columns: {', '.join(self.columns)}")
        lines.append(f"Examples: {examples}")
        if self.scored_token_count is not None:
            lines.append(f"Scored tokens: {self.scored_token_count:,}")
        if self.max_length is not None:
            lines.append(f"Truncated: {self.truncated_count:,} (at {self.max_length:,} tokens)")
        return "\n".join(lines)


@dataclass(frozen=True)
class Task:
    """An objective with its metric, for `advise`, `rank` or `Hessian`."""

    objective: Objective
    metric: Callable[[Any, Any], Tensor] | None = None
    """For a classifier, `metric(output, target)` is 1 for each correct example and else 0."""
    summary: TaskSummary | None = None
    processor: Any = None
    """The tokenizer, image processor or image transform."""


def accuracy(output: Any, target: Tensor) -> Tensor:
    """Named as a noun because results show a metric's `__name__`."""
    return (getattr(output, "logits", output).argmax(-1) == target).float()
