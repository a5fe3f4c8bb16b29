"""Small training problems whose curvature can be written out."""

import torch
import torch.nn.functional as F
from torch import nn

from talweg import Objective


class Quadratic(nn.Module):
    """½ wᵀAw, with w split between the parameters `left` and `right`."""

    def __init__(self, matrix):
        super().__init__()
        self.register_buffer("matrix", matrix.double())
        half = len(matrix) // 2
        self.left = nn.Parameter(torch.ones(half, dtype=torch.float64))
        self.right = nn.Parameter(torch.ones(len(matrix) - half, dtype=torch.float64))

    def forward(self, _=None):
        weights = torch.cat([self.left, self.right])
        return weights @ self.matrix @ weights / 2

    def objective(self):
        return Objective(self, [torch.zeros(1)])


def create_matrix_with_spectrum(values, seed=0):
    source = torch.Generator().manual_seed(seed)
    random = torch.randn(len(values), len(values), generator=source, dtype=torch.float64)
    rotation = torch.linalg.qr(random).Q
    return rotation * torch.as_tensor(values, dtype=torch.float64) @ rotation.T


def create_classifier(seed=0, rows=64):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3)).double()
    inputs = torch.randn(rows, 5, dtype=torch.float64)
    targets = (inputs[:, :3] + torch.randn(rows, 3)).argmax(1)
    return model, (inputs, targets), Objective(model, [(inputs, targets)], F.cross_entropy)


def take_step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


def compute_dense_derivatives(model, batch):
    """The gradient and Hessian of the cross-entropy, by torch.func."""
    names, parameters = zip(*model.named_parameters(), strict=True)

    def loss(flat):
        parts = flat.split([p.numel() for p in parameters])
        weights = {n: v.view_as(p) for n, v, p in zip(names, parts, parameters, strict=True)}
        return F.cross_entropy(torch.func.functional_call(model, weights, batch[0]), batch[1])

    flat = torch.cat([p.detach().flatten() for p in parameters])
    return torch.func.grad(loss)(flat), torch.func.jacrev(torch.func.grad(loss))(flat)
