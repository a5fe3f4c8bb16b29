"""HVPs by torch's own double backward, and the rules that an operator's graphs use."""

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import talweg
from talweg.hvp.graph import find_rules, iterate_nodes
from tests.curvature.reference import create_direction


class Tensors(nn.Module):
    """A model whose loss is a function of its parameters alone."""

    def __init__(self, function, *tensors):
        super().__init__()
        self.function, self.tensors = function, nn.ParameterList(tensors)

    def forward(self, _):
        return self.function(*self.tensors)


def create_hessian(model, **options):
    return talweg.Hessian(talweg.Objective(model, [torch.ones(1)]), **options)


def compute_reference_hvp(model, compute_loss, vector):
    parameters = [p for p in model.parameters() if p.requires_grad]
    with sdpa_kernel(SDPBackend.MATH):
        loss = compute_loss(model)
    gradients = torch.autograd.grad(loss, parameters, create_graph=True, materialize_grads=True)
    flat = torch.cat([gradient.flatten() for gradient in gradients])
    terms = torch.autograd.grad(flat @ vector.to(flat), parameters, materialize_grads=True)
    return torch.cat([term.flatten() for term in terms])


def list_rule_names(operator):
    linearizations = operator._engine._cache.linearizations.values()
    rules = find_rules(iterate_nodes(*(each.loss for each in linearizations))).values()
    return {type(rule).__name__ for rule in rules}


def check_tensor_function(model, rule_name):
    hessian = create_hessian(model)
    vector = create_direction(hessian.shape[0])
    expected = compute_reference_hvp(model, lambda m: m(None), vector)
    torch.testing.assert_close(hessian @ vector, expected, rtol=1e-9, atol=1e-10)
    torch.testing.assert_close(hessian.loss(), model(None).item())
    assert rule_name in list_rule_names(hessian)
