"""Cross-entropy, alone or fused with the linear layer that computes its logits.

For one row with p = softmax(z) and the smoothed one-hot target q, the gradient is p − q and the
Hessian is diag(p) − p·pᵀ.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from talweg._torch_compat import compute_softmax_vjp, get_version
from talweg.hvp.graph import OptionalTensors
from talweg.hvp.rules.base import DerivativeRule, accumulate
from talweg.hvp.rules.dispatcher import RuleDispatcher
from talweg.hvp.rules.logits import LogitSource
from talweg.hvp.rules.matmul import add_matmul

# Logits in one block. With fewer rows, updating the weight's term is bound by memory bandwidth.
_BLOCK_ELEMENTS = {"cpu": 1 << 21, "cuda": 1 << 27}
_MIN_BLOCK_ROWS = 256
# Tensor cores need leading dimensions that are aligned, which a vocabulary's size often is not.
_ALIGNMENTS = {"cuda": 64}


def _subtract_targets(probabilities: Tensor, target: Tensor, smoothing: float) -> Tensor:
    """Turn p into p − q, in place. `target` has one column."""
    if smoothing:
        probabilities -= smoothing / probabilities.shape[1]
    return probabilities.scatter_(1, target, probabilities.gather(1, target) - (1 - smoothing))


class CrossEntropy(DerivativeRule):
    """The loss of each row of logits."""

    def __init__(self, target: Tensor, smoothing: float) -> None:
        self.target, self.smoothing = target[:, None], smoothing

    def forward(self, x: Tensor) -> Tensor:
        self.probabilities = x.softmax(1)
        target = self.target[:, 0]
        return F.cross_entropy(x, target, reduction="none", label_smoothing=self.smoothing)

    def _compute_residual(self) -> Tensor:
        return _subtract_targets(self.probabilities.clone(), self.target, self.smoothing)

    def vjp(self, cotangent: Tensor, required: Sequence[bool]) -> OptionalTensors:
        return (self._compute_residual().mul_(cotangent[:, None]),)

    def jvp(self, x: Tensor) -> Tensor | None:
        if not self.needs_output_tangent:
            return None
        return torch.linalg.vecdot(x, self._compute_residual())

    def hvp(self, output_tangent: Any, x: Tensor) -> OptionalTensors:
        return (compute_softmax_vjp(x, self.probabilities, 1).mul_(self.cotangent[:, None]),)


class LinearCrossEntropy(DerivativeRule):
    """The loss of each row of x·Wᵀ + b. Logits are recomputed in blocks of rows, and not kept.

    With R = p − q, U the tangent of the logits, R′ = p ⊙ (U − Σ p ⊙ U) and c each row's cotangent,
    the second-order terms are c·(R′W + RW′) for x, and R′ᵀ(c·x) + Rᵀ(c·x′) for W.
    Logits soft-capped to `cap`·t, with t = tanh(x·Wᵀ + b), have the slope D = cap·(1 − t²).
    U then includes D, R becomes D ⊙ R, and R′ becomes D ⊙ R′ − 2t ⊙ R ⊙ U.
    """

    uncast_inputs = (1,)

    def __init__(
        self, target: Tensor, smoothing: float, cap: float | None, losses: Tensor, block_rows: int
    ) -> None:
        self.target, self.smoothing, self.cap = target[:, None], smoothing, cap
        self._losses, self.block_rows = losses, block_rows

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self.x, self.weight, self.bias = x, weight, bias
        return vars(self).pop("_losses")

    def _pad(self, parameter: Any) -> Any:
        """Cast a weight or a bias, and align its class dimension."""
        parameter = self.cast(parameter)
        row_count = -len(self.weight) % _ALIGNMENTS.get(self.weight.device.type, 1)
        if parameter is None or not row_count:
            return parameter
        return F.pad(parameter, [0, 0] * (parameter.ndim - 1) + [0, row_count])

    def _iterate_blocks(self, weight: Tensor) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
        """Yield each block's rows and probabilities, and t if the logits are soft-capped."""
        bias = self._pad(self.bias)
        for start in range(0, len(self.x), self.block_rows):
            rows = slice(start, start + self.block_rows)
            logits = add_matmul(None, self.x[rows], weight.T, bias)
            tanh = None
            if self.cap is not None:
                tanh = logits.tanh_()
                logits = tanh * self.cap
            if len(weight) > len(self.weight):
                logits[:, len(self.weight) :] = -math.inf
            logits = logits.softmax(1)
            yield rows, logits, tanh

    def _apply_slope(self, values: Tensor, tanh: Tensor | None) -> Tensor:
        if tanh is None or self.cap is None:
            return values
        return torch.ops.aten.tanh_backward.default(values, tanh).mul_(self.cap)

    def _subtract_targets(self, probabilities: Tensor, rows: slice) -> Tensor:
        _subtract_targets(probabilities[:, : len(self.weight)], self.target[rows], self.smoothing)
        return probabilities

    def _get_weight_buffer(self, weight: Tensor) -> tuple[Tensor, float, Tensor | None]:
        """Return where to sum the weight's term, its scale, and the term to pass to autograd."""
        accumulator = self.accumulators[1]
        if accumulator and accumulator.buffer is not None and len(weight) == len(self.weight):
            return accumulator.buffer, accumulator.scale, None
        buffer = torch.zeros_like(weight, dtype=torch.promote_types(self.dtype, torch.float32))
        return buffer, 1.0, buffer[: len(self.weight)]

    def vjp(self, cotangent: Tensor, required: Sequence[bool]) -> OptionalTensors:
        weight, weight_term, bias_term = self._pad(self.weight), None, None
        x_term = torch.zeros_like(self.x) if required[0] else None
        if required[1]:
            buffer, scale, weight_term = self._get_weight_buffer(weight)
        for rows, probabilities, tanh in self._iterate_blocks(weight):
            residual = self._subtract_targets(probabilities, rows).mul_(cotangent[rows, None])
            residual = self._apply_slope(residual, tanh)
            if x_term is not None:
                add_matmul(x_term[rows], residual, weight)
            if required[1]:
                add_matmul(buffer, residual.T, self.x[rows], scale=scale)
            if required[2]:
                bias_term = accumulate(bias_term, residual.sum(0)[: len(self.weight)])
        return x_term, weight_term, bias_term

    def jvp(self, x: Tensor | None, weight: Tensor | None, bias: Tensor | None) -> Tensor | None:
        """Also computes the second-order terms, which need the same blocks."""
        primal_weight, weight, bias = self._pad(self.weight), self._pad(weight), self._pad(bias)
        needs_x, needs_weight, needs_bias = self.needs_input_grad
        x_term = torch.zeros_like(self.x) if needs_x else None
        weight_term = bias_term = None
        if needs_weight:
            buffer, scale, weight_term = self._get_weight_buffer(primal_weight)
        loss_tangents = []
        for rows, probabilities, tanh in self._iterate_blocks(primal_weight):
            cotangent = self.cotangent[rows, None]
            tangent = None if weight is None else add_matmul(None, self.x[rows], weight.T)
            if x is not None:
                tangent = add_matmul(tangent, x[rows], primal_weight.T)
            if bias is not None:
                tangent = accumulate(tangent, bias.expand_as(probabilities))
            assert tangent is not None
            tangent = self._apply_slope(tangent, tanh)
            residual_tangent = compute_softmax_vjp(tangent, probabilities, 1)
            residual = self._subtract_targets(probabilities, rows)
            if self.needs_output_tangent:
                loss_tangents.append(torch.linalg.vecdot(residual, tangent))
            if tanh is not None:
                residual_tangent = self._apply_slope(residual_tangent, tanh)
                residual_tangent.addcmul_(tangent.mul_(tanh), residual, value=-2)
                residual = self._apply_slope(residual, tanh)
            del tangent
            if x_term is not None:
                add_matmul(x_term[rows], residual_tangent, primal_weight)
                if weight is not None and self.include_cross_terms:
                    add_matmul(x_term[rows], residual, weight)
            if needs_weight:
                add_matmul(buffer, residual_tangent.T, cotangent * self.x[rows], scale=scale)
                if x is not None and self.include_cross_terms:
                    add_matmul(buffer, residual.T, cotangent * x[rows], scale=scale)
            if needs_bias:
                term = residual_tangent.T @ cotangent[:, 0]
                bias_term = accumulate(bias_term, term[: len(self.weight)])
            del residual, residual_tangent, probabilities
        if x_term is not None:
            x_term *= self.cotangent[:, None]
        self._terms = x_term, weight_term, bias_term
        return torch.cat(loss_tangents) if loss_tangents else None

    def hvp(self, output_tangent: Any, *tangents: Any) -> OptionalTensors:
        return vars(self).pop("_terms")


def cross_entropy(
    dispatcher: RuleDispatcher,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **legacy_options: Any,
) -> Any:
    if (
        any(option is not None for option in legacy_options.values())
        or (weight is not None and label_smoothing)
        or input.ndim < 2
        or (target.dtype, target.shape) != (torch.int64, input.shape[:1] + input.shape[2:])
        or not input.requires_grad
        or not dispatcher.should_apply(input.numel())
    ):
        return NotImplemented
    is_counted = target != ignore_index
    classes = torch.where(is_counted, target, 0)
    source = dispatcher.get_annotation(input, LogitSource)
    if source and source.class_dim == 1 and source.x_version == get_version(source.x):
        losses = _apply_fused_rule(dispatcher, source, input, classes, is_counted, label_smoothing)
    elif input.ndim == 2:
        dtype = torch.promote_types(input.dtype, torch.float32)
        losses = dispatcher.apply(CrossEntropy(classes, label_smoothing), input, dtype=dtype)
    else:
        return NotImplemented
    weights = is_counted if weight is None else weight[classes] * is_counted
    losses = torch.where(is_counted, losses if weight is None else losses * weights, 0)
    if reduction == "none":
        return losses
    return losses.sum() / weights.sum() if reduction == "mean" else losses.sum()


def _apply_fused_rule(
    dispatcher: RuleDispatcher,
    source: LogitSource,
    logits: Tensor,
    classes: Tensor,
    is_counted: Tensor,
    smoothing: float,
) -> Tensor:
    """Return each target's loss, with a graph that bypasses `logits` and the ignored targets."""
    device_elements = _BLOCK_ELEMENTS.get(logits.device.type, _BLOCK_ELEMENTS["cpu"])
    block_rows = max(device_elements // logits.shape[1], _MIN_BLOCK_ROWS)
    if dispatcher.is_probe:
        block_rows = min(block_rows, math.ceil(classes.numel() / 3))
    dtype = torch.promote_types(logits.dtype, torch.float32)
    flat_logits = logits.detach().movedim(1, -1).flatten(0, -2)
    blocks = zip(flat_logits.split(block_rows), classes.flatten().split(block_rows), strict=True)
    all_losses = torch.cat(
        [
            F.cross_entropy(block.to(dtype), targets, reduction="none", label_smoothing=smoothing)
            for block, targets in blocks
        ]
    )
    (positions,) = is_counted.flatten().nonzero(as_tuple=True)
    x = source.x.index_select(0, source.row_indices.flatten()[positions])
    weight = source.weight.T if source.is_transposed else source.weight
    bias = source.bias
    if source.scale != 1:
        x, bias = x * source.scale, None if bias is None else bias * source.scale
    rule = LinearCrossEntropy(
        classes.flatten()[positions], smoothing, source.cap, all_losses[positions], block_rows
    )
    losses = dispatcher.apply(rule, x, weight, bias, dtype=dispatcher.matmul_dtype)
    return torch.zeros_like(all_losses).index_copy(0, positions, losses).view(classes.shape)
