"""One batch's autograd graph, kept so that each HVP is a single backward pass through it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from talweg._pytree import collect_tensors
from talweg._torch_compat import get_view_base
from talweg.errors import InputError
from talweg.hvp.graph import (
    OptionalTensors,
    Root,
    compute_leaf_masks,
    find_rules,
    iterate_nodes,
    measure_graph_bytes,
    run_backward,
)
from talweg.hvp.parameters import LeafParameters
from talweg.hvp.problem import Recording
from talweg.objective import Evaluation


@torch.no_grad()
def add_terms(out: Sequence[Tensor], terms: OptionalTensors, scale: float) -> None:
    for buffer, term in zip(out, terms, strict=True):
        if term is not None:
            buffer.add_(term.to(buffer.device), alpha=scale)


def add_backward(
    leaves: LeafParameters,
    outputs: Sequence[Root | None],
    cotangents: OptionalTensors,
    out: Sequence[Tensor],
    scale: float,
) -> None:
    """Add scale·Σ cotangent·∂output/∂variable to the buffer of each variable."""
    if scale:  # A batch that holds only padding has a loss of 0/0.
        with leaves.accumulate_into(out, scale):
            add_terms(out, run_backward(outputs, leaves.variables, cotangents), scale)


class GraphLinearization(ABC):
    includes_second_order = True
    """Whether the matrix includes the second derivatives of the model's own operations."""
    is_diagonal_only = False
    """Whether the matrix equals the Hessian only on its diagonal."""

    def __init__(
        self, recording: Recording, outputs: list[Tensor], leaves: LeafParameters, size_bytes: int
    ) -> None:
        self.loss, self.weight, self.is_sum = recording.loss, recording.weight, recording.is_sum
        self._scale, self._leaves, self.size_bytes = recording.gradient_scale, leaves, size_bytes
        self._roots: list[Root | None] = []

    @staticmethod
    def select_outputs(evaluation: Evaluation) -> list[Tensor]:
        """Return the outputs of the model that the constructor needs. The others are freed."""
        return []

    def _record_backward(self, outputs: Sequence[Tensor], cotangents: Sequence[Tensor]) -> None:
        """Keep the graph of a backward pass, without its parameter-sized results."""
        with self._leaves.discard_gradients():
            results = run_backward(outputs, self._leaves.variables, cotangents, create_graph=True)
        self._roots = [
            get_gradient_edge(t) if t is not None and t.requires_grad else None for t in results
        ]

    def add_gradient(self, out: Sequence[Tensor], scale: float) -> None:
        cotangent = torch.ones_like(self.loss)
        add_backward(self._leaves, [self.loss], [cotangent], out, scale * self._scale)

    @abstractmethod
    def add_hvp(self, tangents: Sequence[Tensor], out: Sequence[Tensor], scale: float) -> None: ...

    def measure_retained_bytes(self) -> int:
        roots = [self.loss, *(root for root in self._roots if root is not None)]
        return measure_graph_bytes(roots, self._leaves.by_id.values())


class HessianLinearization(GraphLinearization):
    def __init__(
        self, recording: Recording, outputs: list[Tensor], leaves: LeafParameters, size_bytes: int
    ) -> None:
        super().__init__(recording, outputs, leaves, size_bytes)
        self._configure_rules()
        self._record_backward([self.loss], [torch.ones_like(self.loss)])

    def _configure_rules(self) -> None:
        """Called before the backward pass is recorded."""

    def add_hvp(self, tangents: Sequence[Tensor], out: Sequence[Tensor], scale: float) -> None:
        add_backward(self._leaves, self._roots, tangents, out, scale * self._scale)


class SameDiagonalLinearization(HessianLinearization):
    """The Hessian, without the terms that pair a layer's weight with the parameters of its input.

    If the two share no parameter, those terms are off the diagonal. They add nothing to the trace,
    but cause most of the variance of its estimate and a third of an HVP's arithmetic.
    """

    is_diagonal_only = True

    def _configure_rules(self) -> None:
        leaf_masks = compute_leaf_masks(self.loss)
        for node, rule in find_rules(leaf_masks).items():
            masks = [leaf_masks.get(source, 0) for source, _ in node.next_functions]
            rule.include_cross_terms = len(masks) < 2 or bool(masks[0] & masks[1])


class GaussNewtonLinearization(GraphLinearization):
    """Jᵀ·∇²ℓ·J, where J is the Jacobian of the model's output and ℓ the loss of that output."""

    includes_second_order = False

    def __init__(
        self, recording: Recording, outputs: list[Tensor], leaves: LeafParameters, size_bytes: int
    ) -> None:
        super().__init__(recording, outputs, leaves, size_bytes)
        self._outputs = outputs
        cotangent = torch.ones_like(self.loss)
        self._loss_gradients = run_backward([self.loss], outputs, [cotangent], create_graph=True)
        for rule in find_rules(iterate_nodes(*outputs)).values():
            rule.include_second_order = False
        # Jᵀu is linear in u, so its derivative by u along v is J·v.
        self._cotangents = [torch.zeros_like(output, requires_grad=True) for output in outputs]
        self._record_backward(outputs, self._cotangents)

    @staticmethod
    def select_outputs(evaluation: Evaluation) -> list[Tensor]:
        returned = collect_tensors(evaluation.output)
        loss_inputs = [call.arguments["input"] for call in evaluation.loss_calls]
        returns_loss = any(
            t is evaluation.loss or t is get_view_base(evaluation.loss) for t in returned
        )
        logits = collect_tensors(getattr(evaluation.output, "logits", returned))
        outputs = loss_inputs if returns_loss else logits
        if not outputs:
            raise InputError(
                "Gauss-Newton needs the model's output separately from its loss. Pass loss=, and "
                "a forward= that returns (output, target)."
            )
        if any(
            call.function is F.nll_loss and any(call.arguments["input"] is t for t in outputs)
            for call in evaluation.loss_calls
        ):
            raise InputError(
                "nll_loss is linear in the model's output, so the Gauss-Newton matrix would be "
                "zero. Pass loss=F.cross_entropy, which gives the same loss on log-probabilities."
            )
        return list({id(t): t for t in outputs if t.requires_grad}.values())

    def add_hvp(self, tangents: Sequence[Tensor], out: Sequence[Tensor], scale: float) -> None:
        output_tangents = run_backward(self._roots, self._cotangents, tangents)
        cotangents = run_backward(self._loss_gradients, self._outputs, output_tangents)
        add_backward(self._leaves, self._outputs, cotangents, out, scale * self._scale)
