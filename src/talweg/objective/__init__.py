"""A model, a loss and data, evaluated without changing any of them."""

from talweg.objective.objective import Evaluation, Objective

__all__ = ["Evaluation", "Objective"]
