"""The curvature at which an optimiser turns unstable (Cohen et al. 2021, 2022).

On a quadratic with Hessian H, and with its preconditioner P held fixed, an optimiser diverges
once the top eigenvalue of P^(-1/2) (H + weight decay) P^(-1/2) passes its threshold.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from talweg.distributed.shards import get_real_shard
from talweg.dynamics.optimizers import find_adapter
from talweg.dynamics.optimizers.adapter import (
    AdaptiveOptimizerAdapter,
    GroupThreshold,
    OptimizerAdapter,
    ParameterGroup,
    ParameterState,
)
from talweg.dynamics.step_hooks import GroupSettings
from talweg.linalg import LinearOperator
from talweg.linalg.operator import Matvec


@dataclass(frozen=True)
class StabilityThreshold:
    """An optimiser's threshold, and the matrix S·H·S + shift to which it applies."""

    threshold: float
    scale: Tensor | None = None
    """The diagonal of S. None where the threshold applies to H itself."""
    shift: Tensor | None = None

    def precondition(self, hessian: LinearOperator) -> LinearOperator:
        scale, shift = self.scale, self.shift
        if scale is None:
            return hessian

        def wrap_matvec(matvec: Matvec) -> Matvec:
            def preconditioned_matvec(vector: Tensor) -> Tensor:
                result = scale * matvec(scale * vector)
                return result if shift is None else result.addcmul_(shift, vector)

            return preconditioned_matvec

        return hessian.wrap_matvecs(wrap_matvec)


@dataclass(frozen=True)
class _UpdateRule:
    """How one parameter is updated."""

    adapter: OptimizerAdapter
    group: ParameterGroup
    state: ParameterState
    limit: GroupThreshold


def compute_stability_threshold(
    groups: Sequence[GroupSettings], parameters: Sequence[Tensor]
) -> StabilityThreshold | None:
    """Return the threshold for the Hessian over `parameters`, or None if none is known.

    If the groups' thresholds differ, the lowest is returned and S accounts for the differences.
    """
    rules = _find_update_rules(groups, set(parameters))
    limits = {rule.limit for rule in rules.values()}
    threshold = min((limit.threshold for limit in limits), default=0.0)
    if threshold <= 0:
        return None
    decay = max(limit.coupled_weight_decay for limit in limits)
    is_uniform = len(limits) == 1 and len(rules) == len(parameters)
    is_adaptive = any(isinstance(r.adapter, AdaptiveOptimizerAdapter) for r in rules.values())
    if is_uniform and not is_adaptive and decay < threshold:
        return StabilityThreshold(threshold - decay)
    return _fold_into_preconditioner(parameters, rules, threshold, has_decay=decay != 0)


def _find_update_rules(
    groups: Sequence[GroupSettings], parameters: set[Tensor]
) -> dict[Tensor, _UpdateRule]:
    """Return the rule of each parameter that is updated, or nothing if any rule is unknown."""
    rules = {}
    for settings in groups:
        group, adapter = settings.group, find_adapter(settings.optimizer)
        for parameter in filter(parameters.__contains__, group["params"]):
            if adapter is None or group.get("maximize") or parameter in rules:
                return {}
            state, limit = settings.optimizer.state.get(parameter, {}), adapter.get_threshold(group)
            # A fused step that a gradient scaler skipped creates the state, with a count of 0.
            is_initialized = (
                not isinstance(adapter, AdaptiveOptimizerAdapter) or state.get("step", 0) > 0
            )
            if limit.learning_rate > 0 and is_initialized:
                rules[parameter] = _UpdateRule(adapter, group, state, limit)
    return rules


def _fold_into_preconditioner(
    parameters: Sequence[Tensor],
    rules: Mapping[Tensor, _UpdateRule],
    threshold: float,
    has_decay: bool,
) -> StabilityThreshold:
    sizes = [get_real_shard(parameter).numel() for parameter in parameters]
    dtype = functools.reduce(torch.promote_types, (p.dtype for p in parameters), torch.float32)
    gain = torch.zeros(sum(sizes), dtype=dtype, device=parameters[0].device)
    shift = torch.zeros_like(gain) if has_decay else None
    # √v̂, and NaN where the optimiser has no second moment.
    roots = torch.full_like(gain, math.nan)
    for parameter, stop, size in zip(parameters, accumulate(sizes), sizes, strict=True):
        if (rule := rules.get(parameter)) is None:
            continue
        span = slice(stop - size, stop)
        gain[span] = threshold / rule.limit.threshold
        if isinstance(rule.adapter, AdaptiveOptimizerAdapter):
            factor, divisor = rule.adapter.get_bias_corrections(
                rule.group, float(rule.state["step"])
            )
            variance = rule.adapter.compute_variance(rule.group, rule.state)
            roots[span] = (flatten_local_shards([variance]) / divisor).sqrt()
            gain[span] /= factor * (roots[span] + rule.group["eps"])
        if shift is not None:
            shift[span] = rule.limit.coupled_weight_decay
    # Where the gradient is only rounding error, as for a bias before BatchNorm, so is the
    # curvature, and 1/ε would amplify it beyond the true eigenvalues.
    gain.masked_fill_(roots <= 4 * torch.finfo(dtype).eps * roots.nan_to_num().max(), 0)
    shift = None if shift is None else shift.mul_(gain)
    return StabilityThreshold(threshold, gain.sqrt_(), shift)


def flatten_local_shards(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate the local shards in the layout of a Hessian's vectors."""
    parts = [get_real_shard(tensor).to_dense().reshape(-1) for tensor in tensors]
    return torch.cat([part.to(parts[0].device) for part in parts])
