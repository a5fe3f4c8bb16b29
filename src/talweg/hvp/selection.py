"""The choice of a backend, and of the cheaper settings in which a solver may iterate."""

from dataclasses import dataclass, replace
from typing import Literal

import torch

from talweg.hvp.autograd import AutogradBackend
from talweg.hvp.backend import HVPBackend
from talweg.hvp.finite_difference import FiniteDifferenceBackend
from talweg.hvp.fused import FusedBackend
from talweg.hvp.parameters import LeafParameters
from talweg.hvp.precision import RELATIVE_ERRORS, Precision, has_tensor_cores
from talweg.hvp.problem import Problem
from talweg.hvp.state import ValidationState

Method = Literal["exact", "finite_difference"]

# Below this, an HVP is bound by kernel launches or by set-up, which no approximation shortens.
_MIN_APPROXIMATED_GRAPH_BYTES = 1e9


@dataclass(frozen=True)
class Setting:
    precision: Precision
    method: Method
    is_approximation: bool = False
    """Whether a solver certifies the result in another setting."""


@dataclass(frozen=True)
class CheaperSetting:
    """The last three fields are priors, as in `talweg.linalg.Approximation`."""

    setting: Setting
    relative_error: float
    relative_cost: float
    switch_cost: float


# TF32 runs through the float32 graph, and bfloat16 needs its own.
_TF32 = CheaperSetting(Setting("tf32", "exact", True), RELATIVE_ERRORS["tf32"], 0.45, 0)
_BFLOAT16 = CheaperSetting(Setting("bfloat16", "exact", True), RELATIVE_ERRORS["bfloat16"], 0.3, 1)
LOWER_PRECISIONS: dict[Precision, CheaperSetting] = {"tf32": _TF32, "bfloat16": _BFLOAT16}
# Two gradients, where plain double backward takes four or more.
_DIFFERENCES = CheaperSetting(Setting("highest", "finite_difference", True), 1e-3, 0.5, 2)


def select_backend(problem: Problem, setting: Setting, state: ValidationState) -> HVPBackend:
    if setting.method == "finite_difference":
        return FiniteDifferenceBackend(problem, setting.precision, not setting.is_approximation)
    leaves = LeafParameters(problem.subset, problem.subset.dtype)
    # Validation probes differ in shape between ranks, so rules cannot run in lockstep.
    backend_class = AutogradBackend if leaves.shards else FusedBackend
    return backend_class(problem, leaves, state, use_bfloat16=setting.precision == "bfloat16")


def select_approximations(
    problem: Problem,
    setting: Setting,
    backend: HVPBackend,
    graph_bytes: int,
    *,
    may_lower_precision: bool,
    may_use_differences: bool,
) -> list[CheaperSetting]:
    """Return the settings that are cheaper than `setting`, cheapest first."""
    subset = problem.subset
    if setting.method == "finite_difference":
        error = max(_DIFFERENCES.relative_error, 2 * backend.relative_error)
        return [CheaperSetting(replace(setting, is_approximation=True), error, 0.5, 0)]
    if graph_bytes < _MIN_APPROXIMATED_GRAPH_BYTES:
        return []
    if may_lower_precision and subset.dtype == torch.float32 and has_tensor_cores(subset.device):
        # Dropout masks depend on the dtype, so in bfloat16 the function would be another.
        return [_TF32] if backend.is_stochastic else [_BFLOAT16, _TF32]
    is_slow = setting.precision == "highest" and not backend.uses_rules
    return [_DIFFERENCES] if may_use_differences and is_slow else []
