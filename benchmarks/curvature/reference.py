"""Reference values, and the settings at which the peers reach them. None of this is timed."""

import copy
import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypedDict

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor

import talweg
from benchmarks.curvature.models import Case
from talweg.linalg.lanczos import Lanczos
from talweg.memory import get_free_memory

ACCURACY = 1e-3
TRACE_ERROR = 0.01
MAX_LANCZOS_STEPS = 60


def compute_top_eigenvalues(case: Case) -> list[float]:
    """The top ten by ARPACK on double backward, independent of talweg.

    It runs in float64, which no TF32 setting affects.
    """
    model = copy.deepcopy(case.model).double()
    images, labels = (torch.cat(parts) for parts in zip(*case.batches, strict=True))
    parameters = [p for p in model.parameters() if p.requires_grad]
    loss = F.cross_entropy(model(images.double()), labels)
    parts = torch.autograd.grad(loss, parameters, create_graph=True)
    gradient = torch.cat([part.reshape(-1) for part in parts])

    def matvec(vector: np.ndarray) -> np.ndarray:
        tangent = torch.from_numpy(vector).to(gradient)
        parts = torch.autograd.grad(gradient, parameters, tangent, retain_graph=True)
        return torch.cat([part.reshape(-1) for part in parts]).cpu().numpy()

    operator = LinearOperator((len(gradient),) * 2, matvec, dtype=np.float64)
    return eigsh(operator, 10, which="LA", ncv=40, tol=1e-4, rng=0)[0][::-1].tolist()


def compute_error(expected: Sequence[float], values: Iterable[Any]) -> float:
    """The largest relative error among the top `values`."""
    actual = sorted(map(float, values), reverse=True)[: len(expected)]
    return float(np.abs(np.divide(actual, expected) - 1).max())


def find_min_lanczos_steps(hessian: talweg.Hessian, count: int) -> int:
    """hessian-eigenthings takes a fixed number of steps: the minimum at which it converges."""
    start = torch.randn(hessian.shape[0], generator=torch.Generator().manual_seed(0))
    with hessian.as_linear_operator() as operator:
        operator = dataclasses.replace(operator, memory=0.8 * get_free_memory(hessian.device))
        space = Lanczos(operator, start.to(hessian.device), capacity=MAX_LANCZOS_STEPS + 1)
        space.expand(count)
        while space.remaining_capacity:
            space.step()
            ritz = space.compute_ritz_pairs()
            if (ritz.residuals < ACCURACY * ritz.values)[:count].all():
                break
    return space.expanded


class TraceBudget(TypedDict):
    trace: float
    hutchinson_probes: int
    sketch_size: int
    """The probes, and as many deflated directions, that XTrace and Hutch++ need."""


def estimate_trace_budget(hessian: talweg.Hessian) -> TraceBudget:
    """From the estimators' leading variance, 2‖A‖²/probes, for the A that each one samples."""
    trace = talweg.trace(hessian, seed=99).value
    generator = torch.Generator().manual_seed(0)

    def draw_probes(count: int) -> Tensor:
        return torch.randn(hessian.shape[0], count, generator=generator).to(hessian.device)

    def count_probes(squared_norm: Tensor) -> int:
        return math.ceil(2 * float(squared_norm) / (TRACE_ERROR * trace) ** 2)

    sketch = hessian @ draw_probes(8)
    while True:
        basis = torch.linalg.qr(sketch).Q
        probes = draw_probes(2)
        remainder = hessian @ (probes - basis @ (basis.T @ probes))
        remainder -= basis @ (basis.T @ remainder)
        if count_probes(remainder.square().sum() / 2) <= (count := sketch.shape[1]):
            hutchinson_probes = count_probes(sketch.square().sum() / count)
            return TraceBudget(trace=trace, hutchinson_probes=hutchinson_probes, sketch_size=count)
        sketch = torch.cat([sketch, hessian @ draw_probes(max(count // 8, 2))], dim=1)
