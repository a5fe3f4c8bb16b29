"""The papers' learning-rate schedules for averaging. Step them after each optimiser step.

Rates are those of the optimiser's first group. The other groups keep their ratio to it.
"""

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from talweg.averaging.rules import Rule
from talweg.errors import InputError


class BackboneLR(LRScheduler):
    """Constant for `hold` of the run, then a linear decay to `floor` times that at `until`."""

    def __init__(
        self,
        optimizer: Optimizer,
        steps: int,
        *,
        hold: float = 0.5,
        until: float = 0.9,
        floor: float = 0.01,
    ) -> None:
        if not (steps > 0 and 0 <= hold < until and floor >= 0):
            raise InputError(
                "BackboneLR needs steps > 0, 0 ≤ hold < until and floor ≥ 0, got "
                f"{steps=}, {hold=}, {until=} and {floor=}."
            )
        # Attribute names are the keys of `state_dict()`, here and in CyclicalLR.
        self.first, self.last, self.floor = hold * steps, until * steps, floor
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        progress = min(max((self.last_epoch - self.first) / (self.last - self.first), 0), 1)
        return [rate * (1 - progress + progress * self.floor) for rate in self.base_lrs]


class CyclicalLR(LRScheduler):
    """From `rule.start` on, a linear decay from `high` to `low` between consecutive samples.

    Step i of a cycle of c = `rule.every` has the rate (1 − i/c)·high + (i/c)·low, so each sample
    follows a step at the minimum. Before `rule.start` another scheduler may set the rate: step
    that one first.
    """

    def __init__(self, optimizer: Optimizer, rule: Rule, high: float, low: float) -> None:
        rule = rule.in_steps(None)
        if not high >= low >= 0:
            raise InputError(f"The rates must satisfy high ≥ low ≥ 0, got {high=} and {low=}.")
        if high > low and getattr(rule, "period", 0) % rule.every:
            raise InputError(f"The period of {rule} is not a whole number of cycles of `every`.")
        first_group = optimizer.param_groups[0]
        if not first_group.get("initial_lr", first_group["lr"]) > 0:
            raise InputError("The first parameter group's lr must be positive: it sets the scale.")
        self.start, self.cycle = rule.start or 0, rule.every
        self.high, self.low = float(high), float(low)
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        if self.last_epoch < self.start:
            return [group["lr"] for group in self.optimizer.param_groups]
        progress = ((self.last_epoch - self.start) % self.cycle + 1) / self.cycle
        rate = (1 - progress) * self.high + progress * self.low
        return [rate * (base / self.base_lrs[0]) for base in self.base_lrs]


class HighConstantLR(CyclicalLR):
    """The constant `rate` from `rule.start` on."""

    def __init__(self, optimizer: Optimizer, rule: Rule, rate: float) -> None:
        super().__init__(optimizer, rule, rate, rate)
