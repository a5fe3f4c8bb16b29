"""Norms, errors and random values over lists of tensors."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from talweg.hvp.graph import OptionalTensors


def compute_norm(tensors: Iterable[Tensor]) -> float:
    return float(torch.nn.utils.get_total_norm([tensor.detach() for tensor in tensors]))


def divide_norms(error_norm: float, expected_norm: float) -> float:
    """Return 0 if `error_norm` is 0, and infinity if the ratio is undefined."""
    if error_norm == 0:
        return 0.0
    ratio = error_norm / expected_norm if expected_norm else math.inf
    return ratio if math.isfinite(ratio) else math.inf


def compute_relative_error(actual: OptionalTensors, expected: OptionalTensors) -> float:
    differences = [
        right if left is None else left if right is None else left - right
        for left, right in zip(actual, expected, strict=True)
    ]
    error_norm, expected_norm = (
        compute_norm(t for t in tensors if t is not None) for tensors in (differences, expected)
    )
    return divide_norms(error_norm, expected_norm)


def scale_loss(loss: Tensor, weight: float) -> float:
    """Return weight·loss. A batch that holds only padding has zero weight and a loss of 0/0."""
    return weight * float(loss.detach()) if weight else 0.0


def get_tolerance(dtype: torch.dtype) -> float:
    """Return the relative error within which two HVPs count as equal."""
    return torch.finfo(dtype).eps ** 0.5


def get_loss_tolerance(dtype: torch.dtype) -> float:
    """Return the relative difference between one loss computed by rules and by torch's kernels."""
    return 16 * torch.finfo(dtype).eps


def create_random_tensors(templates: Sequence[Tensor], seed: int) -> list[Tensor]:
    """Return uniform values in ±0.5, without using a global generator."""
    generator = torch.Generator(templates[0].device).manual_seed(seed)
    return [
        torch.empty(t.shape, dtype=t.dtype, device=generator.device)
        .uniform_(-0.5, 0.5, generator=generator)
        .to(t.device)
        for t in templates
    ]
