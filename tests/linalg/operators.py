"""Operators with a known spectrum."""

import numpy as np
import torch

from talweg.linalg import LinearOperator


def create_diagonal(values, dtype=torch.float32, **options):
    """A random start makes a diagonal matrix as hard as any with its spectrum."""
    values = torch.as_tensor(values, dtype=dtype)
    return LinearOperator(lambda v: values * v, len(values), dtype, torch.device("cpu"), **options)


def create_spectrum(outliers, size=3000):
    bulk = np.random.default_rng(0).standard_normal(size) ** 3 / 50
    return np.sort([*outliers, *bulk])[::-1].copy()
