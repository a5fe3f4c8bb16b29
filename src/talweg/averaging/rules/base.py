"""The base class of averaging rules.

Steps count calls of `Averager.step()`; step 0 is the weights at construction. If the run's length
is known, as in the callbacks, `start`, `period` and `every` may be fractions of it.
"""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from talweg.averaging.means import Mean, RunningMean
from talweg.averaging.tensors import TensorGroup
from talweg.errors import InputError

# The fields that are measured in steps, with their minimum values.
_MINIMUM_STEPS = {"start": 0, "period": 1, "every": 1}


class Rule:
    """Samples the weights at steps start, start + every, start + 2·every, …

    A subclass is a frozen dataclass, and overrides `compute_weight` or `create_means`.
    """

    start: Any
    every: Any
    # The fields that identify the rule in stored states, in order.
    _stored_fields: ClassVar[tuple[str, ...]]
    # Whether `start=None` is valid, and means a first sample at step `every`.
    _has_optional_start: ClassVar[bool] = False
    _logs_samples: ClassVar[bool] = True

    def __post_init__(self) -> None:
        for name, value in self._get_step_fields().items():
            if not is_fraction(value):
                self._coerce_integer(name, _MINIMUM_STEPS[name])

    def __repr__(self) -> str:
        return self._format_fields(self._stored_fields)

    @property
    def label(self) -> str:
        """The `repr` without the fields that have their default values."""
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return self._format_fields([f.name for f in fields if getattr(self, f.name) != f.default])

    @property
    def first_step(self) -> int:
        return self.every if self.start is None else self.start

    def samples_at(self, step: int) -> bool:
        return step >= self.first_step and (step - self.first_step) % self.every == 0

    def in_steps(self, total: float | None) -> Self:
        """Return this rule for a run of `total` steps, with its fractions converted to steps."""
        steps = self._get_step_fields()
        fractions = {name: value for name, value in steps.items() if is_fraction(value)}
        if not fractions:
            return self
        if total is None or not 0 < total < math.inf:
            raise InputError(
                f"{self} has a fraction of the run in it, but the run's length is not known. "
                "Pass integer step counts, or call rule.in_steps(total_steps)."
            )
        for name, fraction in fractions.items():
            steps[name] = max(round(fraction * total), _MINIMUM_STEPS[name])
        if "period" in fractions:
            # A period must end on a sample.
            steps["period"] = max(steps["period"] // steps["every"], 1) * steps["every"]
        return dataclasses.replace(self, **steps)  # type: ignore[type-var]

    def compute_weight(self, count: Tensor, step: int) -> Tensor:
        """Return w in m ← m + w·(x − m) for sample number `count`, taken at `step`.

        `count` is a floating-point scalar on the device. Reading its value would block the host.
        """
        return count.reciprocal()

    def create_means(
        self, groups: Sequence[TensorGroup], device: torch.device | None
    ) -> list[Mean]:
        """Return the means that each sample updates. The first one is the average."""
        return [RunningMean(groups, device, self.compute_weight)]

    def _get_step_fields(self) -> dict[str, Any]:
        steps = {name: getattr(self, name) for name in _MINIMUM_STEPS if hasattr(self, name)}
        if self.start is None and self._has_optional_start:
            del steps["start"]
        return steps

    def _format_fields(self, names: Sequence[str]) -> str:
        values = {name: getattr(self, name) for name in names}
        # A function's repr has its address, which differs in the process that resumes.
        fields = (f"{n}={'<function>' if callable(x) else repr(x)}" for n, x in values.items())
        return f"{type(self).__name__}({', '.join(fields)})"

    def _coerce_integer(self, name: str, minimum: int) -> None:
        object.__setattr__(self, name, check_integer(name, getattr(self, name), minimum))


def is_fraction(value: Any) -> bool:
    return isinstance(value, float) and 0 < value <= 1


def check_integer(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, numbers.Real) and not value < minimum and value % 1 == 0:
        return int(value)  # type: ignore[call-overload]
    raise InputError(f"{name} must be an integer of at least {minimum}, got {value!r}.")
