"""Batch sharpness (Andreyev and Beneventano, 2024): the curvature that reaches 2/η under SGD."""

import math
from statistics import fmean
from typing import Any

import torch

from talweg.curvature import Hessian
from talweg.distributed.fsdp import find_sharded_modules
from talweg.objective import Objective


def compute_batch_sharpness(full_hessian: Hessian) -> float:
    """Return the mean of gᵀHg / ‖g‖² over the batches, with g and H computed per batch.

    FSDP2 forward passes are collective, so there a batch consists of one batch from each rank.
    """
    full_hessian.release()
    rank_results = full_hessian.objective.communicator.gather_results(
        lambda: _compute_local_curvatures(full_hessian)
    )
    curvatures = [curvature for local in rank_results for curvature in local]
    return fmean(curvatures) if curvatures else math.nan


def _compute_local_curvatures(full_hessian: Hessian) -> list[float]:
    # Reuse one operator over a mutable list, so that its backend is verified only once.
    current_batches: list[Any] = []
    is_sharded = bool(find_sharded_modules(full_hessian.objective.model))
    objective = full_hessian.objective.replace(batches=current_batches, distributed=is_sharded)
    hessian = Hessian(objective, params=full_hessian.parameters.values())
    curvatures = []
    for batch in full_hessian.objective.batches:
        current_batches[:] = [batch]
        hessian.release()
        if not is_sharded and not _has_nonzero_weight(objective, batch):
            continue
        with hessian.as_linear_operator(vectors=2) as operator:
            gradient = hessian.gradient()
            if norm := float(operator.norm(gradient)):
                gradient /= norm
                curvatures.append(float(operator.inner(gradient, operator.matvec(gradient))))
    return curvatures


@torch.no_grad()
def _has_nonzero_weight(objective: Objective, batch: Any) -> bool:
    """Return False for a batch that contains only padding."""
    with objective.isolate_state():
        return bool(objective.evaluate(batch).weight)
