"""A rule for any function, which keeps only its inputs and reruns it in each pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from talweg.hvp.graph import OptionalTensors, run_backward
from talweg.hvp.rules.base import DerivativeRule


class Recompute(DerivativeRule):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function = function

    def cast(self, tensor: Any) -> Any:
        return tensor

    def expand_inputs(self, tensors: OptionalTensors) -> Sequence[Any]:
        """Convert the rule's inputs, or their tangents, to those of `function`."""
        return tensors

    def reduce_term(self, index: int, term: Tensor | None, input: Tensor) -> Tensor | None:
        """Apply the transpose of `expand_inputs` to the term for one input."""
        # The caller adds to it in place, and autograd may return a view of its cotangent.
        return None if term is None else term.clone()

    def forward(self, *inputs: Tensor) -> Tensor:
        self.inputs = inputs
        return self.function(*self.expand_inputs(inputs))

    def _rerun(self) -> tuple[Tensor, list[Tensor]]:
        pairs = zip(self.expand_inputs(self.inputs), self.needs_input_grad, strict=True)
        inputs = [tensor.detach().requires_grad_(needed) for tensor, needed in pairs]
        with torch.enable_grad():
            return self.function(*inputs), [tensor for tensor in inputs if tensor.requires_grad]

    def _reduce_terms(self, terms: OptionalTensors, variables: list[Tensor]) -> OptionalTensors:
        remaining = zip(terms, variables, strict=True)
        return [
            self.reduce_term(index, *next(remaining)) if needed else None
            for index, needed in enumerate(self.needs_input_grad)
        ]

    def vjp(self, cotangent: Tensor, required: Sequence[bool]) -> OptionalTensors:
        output, variables = self._rerun()
        return self._reduce_terms(run_backward([output], variables, [cotangent]), variables)

    def jvp(self, *tangents: Tensor | None) -> Tensor:
        """Jᵀδ is linear in δ, so its derivative by δ along the tangents is the JVP."""
        pairs = zip(self.expand_inputs(tangents), self.needs_input_grad, strict=True)
        variable_tangents = [tangent for tangent, needed in pairs if needed]
        output, variables = self._rerun()
        cotangent = self.cotangent.detach().requires_grad_()
        gradients = run_backward([output], variables, [cotangent], create_graph=True)
        targets = [cotangent, *variables] if self.include_second_order else [cotangent]
        output_tangent, *terms = run_backward(gradients, targets, variable_tangents)
        if self.include_second_order:
            self._terms = self._reduce_terms(terms, variables)
        return torch.zeros_like(output) if output_tangent is None else output_tangent

    def hvp(self, output_tangent: Tensor, *tangents: Tensor | None) -> OptionalTensors:
        return vars(self).pop("_terms")
