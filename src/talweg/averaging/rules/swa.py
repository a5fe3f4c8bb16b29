"""Stochastic weight averaging, and its periodic form."""

import math
from dataclasses import KW_ONLY, dataclass

from talweg.averaging.rules.base import Rule
from talweg.errors import InputError


@dataclass(frozen=True, repr=False)
class SWA(Rule):
    """The uniform mean of all samples, including the one at `start` (Izmailov et al. 2018)."""

    start: int | float = 0
    every: int | float = 1

    _stored_fields = ("start", "every")


@dataclass(frozen=True, repr=False)
class PSWA(Rule):
    """Consecutive SWA periods of `period` steps, each starting from the previous one's average.

    `periods=2` is DSWA and `periods=3` TSWA. `restart=False` does not modify the live weights.
    `count_start=False` excludes each period's initial weights from its mean.
    """

    start: int | float
    period: int | float
    every: int | float = 1
    _: KW_ONLY
    periods: int | None = None
    restart: bool = True
    count_start: bool = True

    _stored_fields = ("start", "period", "every", "periods", "restart", "count_start")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.periods is not None:
            self._coerce_integer("periods", 1)
        if type(self.every) is type(self.period) and self.every > self.period:
            raise InputError(f"{self} takes no sample within a period: every exceeds period.")

    def samples_at(self, step: int) -> bool:
        elapsed = step - self.first_step
        if elapsed <= 0 or elapsed > self.period * (self.periods or math.inf):
            return elapsed == 0 and self.count_start
        return ((elapsed - 1) % self.period + 1) % self.every == 0

    def period_ending_at(self, step: int) -> int | None:
        """Return the 1-based number of the period that ends at `step`, if one does."""
        number, remainder = divmod(step - self.first_step, int(self.period))
        return number if remainder == 0 and 1 <= number <= (self.periods or math.inf) else None
