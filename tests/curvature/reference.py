"""Curvature reached without talweg: dense float64 matrices, and differences of gradients."""

import copy
import itertools

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parameters_to_vector


def create_small_net(seed=0, widths=(5, 7, 3), activation=nn.Tanh):
    torch.manual_seed(seed)
    layers = [f for pair in itertools.pairwise(widths) for f in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1]).double()


def create_small_data(batch_size=20, features=5, classes=3, seed=1):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(batch_size, features, generator=generator, dtype=torch.float64)
    return x, torch.randint(classes, (batch_size,), generator=generator)


def get_trainable_parameters(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def create_flat_function(model, x):
    """The model's output as a function of its flattened trainable weights, and those weights."""
    named = get_trainable_parameters(model)

    def output(flat):
        parts = flat.split([p.numel() for p in named.values()])
        weights = {n: part.view_as(p) for (n, p), part in zip(named.items(), parts, strict=True)}
        return functional_call(model, weights, (x,))

    return output, parameters_to_vector(named.values()).detach()


def compute_dense_hessian(model, x, y, loss=F.cross_entropy):
    output, weights = create_flat_function(model, x)
    return torch.autograd.functional.hessian(lambda w: loss(output(w), y), weights)


def compute_dense_gauss_newton(model, x, y, loss=F.cross_entropy):
    output, weights = create_flat_function(model, x)
    at = output(weights)
    jacobian = torch.autograd.functional.jacobian(output, weights).reshape(at.numel(), -1)
    middle = torch.autograd.functional.hessian(lambda z: loss(z, y), at)
    return jacobian.T @ middle.reshape(at.numel(), -1) @ jacobian


def to_dense(operator):
    return operator @ torch.eye(operator.shape[0], dtype=operator.dtype, device=operator.device)


def create_direction(size, dtype=torch.float64):
    return torch.randn(size, generator=torch.Generator().manual_seed(2), dtype=dtype)


def compute_difference_hvp(model, compute_loss, vector, step=1e-5):
    """Fourth-order central differences of the gradient of `compute_loss(model)`, in float64."""
    model = copy.deepcopy(model).double()
    parameters = list(get_trainable_parameters(model).values())
    center, vector = parameters_to_vector(parameters).detach(), vector.double()

    def compute_gradient(distance):
        nn.utils.vector_to_parameters(center + distance * vector, parameters)
        torch.manual_seed(0)
        actual = torch.autograd.grad(compute_loss(model), parameters, materialize_grads=True)
        return torch.cat([part.to_dense().reshape(-1) for part in actual])

    near, far = (compute_gradient(h) - compute_gradient(-h) for h in (step, 2 * step))
    return (8 * near - far) / (12 * step)


def compute_relative_error(actual, expected):
    return float((actual.double() - expected).norm() / expected.norm())


class Sine(torch.autograd.Function):
    """Its backward is differentiable by the cotangent, but not by the input."""

    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * ctx.slope


class OnceDifferentiableSine(Sine):
    backward = staticmethod(torch.autograd.function.once_differentiable(Sine.backward))
