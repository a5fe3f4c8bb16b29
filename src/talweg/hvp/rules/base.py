"""The interface of a derivative rule, and the pair of autograd nodes that runs it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from talweg.hvp.graph import OptionalTensors
from talweg.hvp.parameters import Accumulator


class DerivativeRule(ABC):
    """An operation y = f(inputs) with Jacobian J, at fixed inputs.

    With δ = ∂loss/∂y, an HVP passes each operation twice. Towards the loss, `jvp` maps the input
    tangents t to J·t, and `hvp` computes ∇²(δ·f)·t. On the way back, `vjp` applies Jᵀ to the
    tangent of δ, and the two terms are added. None stands for zero throughout.
    """

    dtype: torch.dtype
    """Inputs, tangents and cotangents are cast to it."""
    needs_input_grad: Sequence[bool]
    accumulators: Sequence[Accumulator | None]
    """For each input that is a variable itself."""
    cotangent: Tensor
    uncast_inputs: tuple[int, ...] = ()
    """The inputs that the rule receives in their own dtype, as it does their tangents."""
    needs_output_tangent = True
    """False if nothing reads the result of `jvp`, because δ is constant."""
    include_second_order = True
    """False omits `hvp`, as the Gauss-Newton matrix does."""
    include_cross_terms = True
    """False lets a layer omit the mixed derivative by its first two inputs."""

    @abstractmethod
    def forward(self, *inputs: Any, **_: Any) -> Tensor: ...

    @abstractmethod
    def vjp(self, cotangent: Tensor, required: Sequence[bool]) -> OptionalTensors:
        """Return Jᵀ·cotangent for each `required` input, in new tensors."""

    @abstractmethod
    def jvp(self, *tangents: Any, **_: Any) -> Tensor | None:
        """Return J·tangents."""

    @abstractmethod
    def hvp(self, output_tangent: Any, *tangents: Any, **_: Any) -> OptionalTensors:
        """Return ∇²(δ·f)·tangents for each input, in new tensors. Called directly after `jvp`."""

    def add_deferred_terms(self, terms: OptionalTensors) -> OptionalTensors:
        """Add what `hvp` omitted from its `terms`, so as not to hold it until the way back."""
        return terms

    def save_cotangent(self, cotangent: Tensor, input_cotangents: OptionalTensors) -> None:
        """Receive δ and Jᵀδ, and precompute whatever does not depend on the tangents."""
        self.cotangent = cotangent

    def add_vjp(self, cotangent: Tensor, terms: OptionalTensors) -> OptionalTensors:
        """Return `terms` + Jᵀ·cotangent. Rules override it to fuse the addition."""
        pairs = zip(terms, self.vjp(cotangent, self.needs_input_grad), strict=True)
        return [total if term is None else accumulate(total, term) for total, term in pairs]

    def cast(self, tensor: Any) -> Any:
        return tensor if tensor is None or tensor.dtype == self.dtype else tensor.to(self.dtype)

    def cast_inputs(self, tensors: OptionalTensors) -> list[Any]:
        return [t if i in self.uncast_inputs else self.cast(t) for i, t in enumerate(tensors)]

    def flush(self, terms: OptionalTensors) -> OptionalTensors:
        """Add the variables' terms to their accumulators, and return the other terms."""
        remaining = list(terms)
        for index, accumulator in enumerate(self.accumulators):
            term = remaining[index]
            if accumulator and accumulator.buffer is not None and term is not None:
                accumulator.buffer.add_(term, alpha=accumulator.scale)
                remaining[index] = None
        return remaining


class RuleForward(torch.autograd.Function):
    """Returns y and an empty token, which orders this node after `RuleBackward` in an HVP.

    Autograd thus saves neither the inputs nor y: the rule alone decides what stays in memory.
    """

    @staticmethod
    def forward(ctx: Any, rule: DerivativeRule, *inputs: Tensor | None) -> tuple[Tensor, Tensor]:
        ctx.derivative_rule, ctx.has_cotangent = rule, False
        ctx.set_materialize_grads(False)
        rule.needs_input_grad = ctx.needs_input_grad[1:]
        # Detached on both sides, since a rule that referenced its own node would never be freed.
        detached = [None if tensor is None else tensor.detach() for tensor in inputs]
        output = rule.forward(*rule.cast_inputs(detached)).detach()
        token = output.new_empty(0)
        ctx.save_for_backward(token)
        return output, token

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None, _: None) -> Any:
        rule = ctx.derivative_rule
        pending = vars(rule).pop("pending_terms", None)
        terms = rule.add_deferred_terms(pending) if pending else [None] * len(rule.needs_input_grad)
        if cotangent is None:
            return None, *terms
        if not torch.is_grad_enabled():
            return None, *rule.flush(rule.add_vjp(rule.cast(cotangent), terms))
        if ctx.has_cotangent:
            raise NotImplementedError("A rule saves one cotangent, and this model needs two.")
        ctx.has_cotangent = True
        return None, *RuleBackward.apply(rule, cotangent, *ctx.saved_tensors)


class RuleBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rule: DerivativeRule, cotangent: Tensor, token: Tensor) -> Any:
        ctx.derivative_rule = rule
        ctx.set_materialize_grads(False)
        rule.needs_output_tangent = ctx.needs_input_grad[1]
        discarded = {
            index: accumulator.variable
            for index, accumulator in enumerate(rule.accumulators)
            if accumulator and accumulator.is_discarded
        }
        required = [
            is_needed and index not in discarded
            for index, is_needed in enumerate(rule.needs_input_grad)
        ]
        cotangent = rule.cast(cotangent.detach())
        results = list(rule.vjp(cotangent, required))
        rule.save_cotangent(cotangent, results)
        for index, variable in discarded.items():
            if results[index] is None:
                results[index] = variable.new_zeros(()).expand(variable.shape)
        return tuple(None if result is None else result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError("Rules provide no third derivatives.")
        if all(tangent is None for tangent in tangents):
            return None, None, None
        rule = ctx.derivative_rule
        tangents = tuple(rule.cast_inputs(tangents))
        output_tangent = rule.jvp(*tangents)
        if rule.include_second_order:
            rule.pending_terms = rule.flush(rule.hvp(output_tangent, *tangents))
        return None, output_tangent, None


def accumulate(total: Tensor | None, term: Tensor) -> Tensor:
    """Return total + term, in the storage of `total` if there is one."""
    return term if total is None else total.add_(term)


def accumulate_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Return total + left ⊙ right, in the storage of `total` if there is one."""
    return left * right if total is None else total.addcmul_(left, right)
