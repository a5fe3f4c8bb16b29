"""What has been verified about a model, kept across operators and sets of weights."""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from talweg.hvp.problem import Problem

_BUILDS_BETWEEN_VALIDATIONS = 50


@dataclass
class ValidationState:
    rule_signatures: set[Hashable] = field(default_factory=set)
    """The variants of rules whose HVP has matched autograd's."""
    are_rules_valid: bool = True
    can_replace_attention: bool = True
    custom_functions: set[type] = field(default_factory=set)
    """The `autograd.Function` classes whose second derivatives are correct."""
    is_twice_differentiable: bool = False
    concatenation_decisions: dict[Any, Any] = field(default_factory=dict)
    build_count: int = 0


_STATES: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, ValidationState]] = (
    weakref.WeakKeyDictionary()
)


def acquire_validation_state(problem: Problem) -> ValidationState:
    """Return the state for one more set of weights. It expires as the weights move on."""
    objective = problem.objective
    # Code objects identify a function without keeping its closure, and so the model, alive.
    functions = [getattr(f, "__code__", type(f)) for f in (objective.loss, objective.forward)]
    key: tuple[Any, ...] = (
        problem.kind,
        objective.mode,
        problem.subset.dtype,
        *problem.subset.parameters,
        *functions,
    )
    states = _STATES.setdefault(objective.model, {})
    if key not in states or states[key].build_count >= _BUILDS_BETWEEN_VALIDATIONS:
        states[key] = ValidationState()
    states[key].build_count += 1
    return states[key]
