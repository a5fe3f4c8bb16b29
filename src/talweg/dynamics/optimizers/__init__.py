"""Optimiser adapters. A new optimiser is one module here and one entry in `ADAPTERS`."""

from torch.optim import Optimizer

from talweg.averaging.optimizers import has_update_of
from talweg.dynamics.optimizers.adam import AdamAdapter
from talweg.dynamics.optimizers.adapter import AdaptiveOptimizerAdapter, OptimizerAdapter
from talweg.dynamics.optimizers.rmsprop import RMSpropAdapter
from talweg.dynamics.optimizers.sgd import SGDAdapter

ADAPTERS: list[OptimizerAdapter] = [SGDAdapter(), AdamAdapter(), RMSpropAdapter()]


def find_adapter(optimizer: Optimizer) -> OptimizerAdapter | None:
    return next((a for a in ADAPTERS if has_update_of(optimizer, a.optimizer_class)), None)


def is_adaptive(optimizer: Optimizer) -> bool:
    return isinstance(find_adapter(optimizer), AdaptiveOptimizerAdapter)
