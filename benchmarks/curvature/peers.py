"""The peers' operators, each built as its documentation says, with its fastest settings."""

import contextlib
import importlib.util
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

Batches = list[tuple[Tensor, Tensor]]

PYHESSIAN, CURVLINOPS, EIGENTHINGS = "PyHessian", "curvlinops", "hessian-eigenthings"
FINITE_DIFFERENCES = "hessian-eigenthings, finite differences"
MODULES = {
    PYHESSIAN: "pyhessian",
    CURVLINOPS: "curvlinops",
    EIGENTHINGS: "hessian_eigenthings",
    FINITE_DIFFERENCES: "hessian_eigenthings",
}


def is_installed(peer: str) -> bool:
    return importlib.util.find_spec(MODULES[peer]) is not None


def import_peer(peer: str) -> Any:
    return importlib.import_module(MODULES[peer])


def _eig(matrix: Tensor, eigenvectors: bool) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh(matrix)
    return torch.stack([values, torch.zeros_like(values)], dim=1), vectors


@contextlib.contextmanager
def use_peer_settings() -> Iterator[None]:
    """What the peers need to run at all: attention with a second derivative, and `torch.eig`."""
    with (
        sdpa_kernel(SDPBackend.MATH),
        mock.patch.object(torch, "eig", _eig, create=True),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


@contextlib.contextmanager
def disable_tf32_convolutions() -> Iterator[None]:
    """cuDNN's default, TF32, has a relative error of about 1e-3: the benchmark's tolerance."""
    convolutions: Any = torch.backends.cudnn.conv
    previous, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = previous


def create_pyhessian_operator(model: nn.Module, batches: Batches) -> Any:
    """On one batch it keeps the graph. It leaves gradients on the model."""
    model.zero_grad()
    data = {"data": batches[0]} if len(batches) == 1 else {"dataloader": batches}
    return import_peer(PYHESSIAN).hessian(
        model, nn.CrossEntropyLoss(), cuda=batches[0][0].is_cuda, **data
    )


def create_curvlinops_operator(model: nn.Module, batches: Batches) -> Any:
    """Without its check for determinism, which costs several HVPs."""
    parameters = [p for p in model.parameters() if p.requires_grad]
    count = sum(len(images) for images, _ in batches)
    return import_peer(CURVLINOPS).HessianLinearOperator(
        model, nn.CrossEntropyLoss(), parameters, batches, check_deterministic=False, num_data=count
    )


def create_eigenthings_operator(
    model: nn.Module, batches: Batches, method: str = "autograd"
) -> Any:
    eigenthings = import_peer(EIGENTHINGS)
    loss = eigenthings.supervised_loss(nn.CrossEntropyLoss())
    return eigenthings.HessianOperator(model, batches, loss, method=method)
