"""BatchNorm, LayerNorm, RMSNorm and GroupNorm: y = γ·x̂ + β with x̂ = (x − μ)·r."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from talweg.hvp.graph import OptionalTensors
from talweg.hvp.rules.base import DerivativeRule, accumulate_product
from talweg.hvp.rules.convolution import fold_scale
from talweg.hvp.rules.dispatcher import RuleDispatcher


class Normalization(DerivativeRule):
    """With μ and r from x, the Jacobian of x̂ is P = r·(I − mean − x̂·mean(x̂ ·)), symmetric."""

    weight: Tensor
    normalized: Tensor
    """x̂."""
    inverse_std: Tensor
    """r, shaped to broadcast against x."""

    @abstractmethod
    def run_backward(self, cotangent: Tensor, weight: Tensor | None, required: Any) -> Any:
        """P(weight·cotangent), Σ cotangent·x̂ and Σ cotangent, where `required`."""

    @abstractmethod
    def broadcast(self, parameter: Tensor) -> Tensor:
        """γ or β, shaped to broadcast against x."""

    @abstractmethod
    def compute_mean(self, values: Tensor) -> Tensor:
        """The mean over what μ is the mean over."""

    def vjp(self, cotangent: Tensor, required: Sequence[bool]) -> OptionalTensors:
        return self.run_backward(cotangent, self.weight, self.needs_input_grad)

    def save_cotangent(self, cotangent: Tensor, input_cotangents: OptionalTensors) -> None:
        self.cotangent = cotangent
        self.x_gradient: Any = input_cotangents[0]
        if self.needs_input_grad[0] and self.include_second_order:
            projection = self.compute_mean(
                cotangent * self.normalized * self.broadcast(self.weight)
            )
            self.tangent_coefficient = -self.inverse_std * projection

    def jvp(self, x: Tensor | None, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        output_tangent = self._apply_affine(self.normalized, weight, bias)
        if x is None:
            return output_tangent
        self.normalized_tangent = self.run_backward(x, None, (True, False, False))[0]
        return output_tangent.addcmul_(self.normalized_tangent, self.broadcast(self.weight))

    def _apply_affine(self, values: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        scaled = values * (0 if weight is None else self.broadcast(weight))
        return scaled if bias is None else scaled.add_(self.broadcast(bias))

    def hvp(
        self, output_tangent: Tensor, x: Tensor | None, weight: Tensor | None, _: Any
    ) -> OptionalTensors:
        x_term = None
        if weight is not None and self.needs_input_grad[0] and self.include_cross_terms:
            x_term = self.run_backward(self.cotangent, weight, (True, False, False))[0]
        if x is None:
            return x_term, None, None
        # With a = γ·δ and t = P·ẋ, P(a) changes by −r·(t·mean(a·x̂) + P(a)·mean(x̂·ẋ) + x̂·mean(a·t)).
        normalized_tangent, r = vars(self).pop("normalized_tangent"), self.inverse_std
        x_term = accumulate_product(x_term, normalized_tangent, self.tangent_coefficient)
        product = normalized_tangent.mul_(self.cotangent)
        weight_term, mean_product = self.reduce_by_weight(product)
        x_term.addcmul_(self.normalized, r * mean_product, value=-1)
        projection = self.compute_mean(torch.mul(x, self.normalized, out=product))
        x_term.addcmul_(self.x_gradient, r * projection, value=-1)
        return (
            x_term,
            weight_term if self.needs_input_grad[1] and self.include_cross_terms else None,
            None,
        )

    @abstractmethod
    def reduce_by_weight(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The sum of `values` for each entry of γ, and mean(γ·values)."""


class LayerNorm(Normalization):
    def __init__(self, epsilon: float, output: Tensor | None = None) -> None:
        """`output` is y, if that was computed in a higher precision than the rule's."""
        self.epsilon, self._output = epsilon, output

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self.x, self.weight = x.contiguous(), weight
        self.normalized, self.mean, self.inverse_std = torch.native_layer_norm(
            self.x, weight.shape, None, None, self.epsilon
        )
        y, self._output = self._output, None
        return self._apply_affine(self.normalized, weight, bias) if y is None else self.cast(y)

    def run_backward(self, cotangent: Tensor, weight: Tensor | None, required: Any) -> Any:
        # The bias is read for its shape alone.
        return torch.ops.aten.native_layer_norm_backward.default(
            cotangent,
            self.x,
            self.weight.shape,
            self.mean,
            self.inverse_std,
            weight,
            weight,
            required,
        )

    def broadcast(self, parameter: Tensor) -> Tensor:
        return parameter

    def compute_mean(self, values: Tensor) -> Tensor:
        return values.mean(-1, keepdim=True)

    def reduce_by_weight(self, values: Tensor) -> tuple[Tensor, Tensor]:
        width = len(self.weight)
        return values.reshape(-1, width).sum(0), (values @ (self.weight / width))[..., None]


class RMSNorm(LayerNorm):
    """With μ = 0, and so without the first mean in P."""

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self.weight = weight
        mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_() / len(weight)
        self.inverse_std = (mean_square + self.epsilon).rsqrt_()
        self.normalized = x * self.inverse_std
        return self.normalized * weight

    def run_backward(self, cotangent: Tensor, weight: Tensor | None, required: Any) -> Any:
        result = self.normalized * cotangent
        weight_term = result.reshape(-1, len(self.weight)).sum(0) if required[1] else None
        if not required[0]:
            return None, weight_term, None
        projection = (
            self.compute_mean(result)
            if weight is None
            else (result @ (weight / len(weight)))[..., None]
        )
        torch.mul(cotangent, self.inverse_std, out=result)
        if weight is not None:
            result *= weight
        result.addcmul_(self.normalized, projection * self.inverse_std, value=-1)
        return result, weight_term, None


class ChannelNorm(Normalization):
    """With a γ for each channel: GroupNorm, or without `groups` BatchNorm on its own statistics.

    Torch's kernels are not used: on channels-last images their float32 sums lose three digits.
    """

    def __init__(self, epsilon: float, groups: int | None = None) -> None:
        self.epsilon, self.groups = epsilon, groups

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self.weight, self.spatial_dims = weight, list(range(2, x.ndim))
        self.reduced_dims = self.spatial_dims if self.groups else [0, *self.spatial_dims]
        self.element_count = x.numel() // (len(x) * self.groups if self.groups else len(weight))
        centered = x - self.compute_mean(x)
        self.inverse_std = (self.compute_mean(centered.square()) + self.epsilon).rsqrt()
        self.normalized = centered.mul_(self.inverse_std)
        return self._apply_affine(self.normalized, weight, bias)

    def _sum_by_channel(self, values: Tensor) -> Tensor:
        """For each channel, and with groups for each example too."""
        return values.sum(self.reduced_dims, keepdim=True)

    def _divide_sums(self, sums: Tensor) -> Tensor:
        if self.groups:
            grouped = sums.reshape(len(sums), self.groups, -1)
            sums = grouped.sum(2, keepdim=True).expand_as(grouped).reshape(sums.shape)
        return sums / self.element_count

    def run_backward(self, cotangent: Tensor, weight: Tensor | None, required: Any) -> Any:
        result = self.normalized * cotangent
        projection, total = self._sum_by_channel(result), self._sum_by_channel(cotangent)
        if required[0]:
            r, scale = self.inverse_std, 1 if weight is None else self.broadcast(weight)
            torch.addcmul(-r * self._divide_sums(total * scale), cotangent, r * scale, out=result)
            result.addcmul_(self.normalized, r * self._divide_sums(projection * scale), value=-1)
        terms = zip(
            (result, projection.sum(0).flatten(), total.sum(0).flatten()), required, strict=True
        )
        return [term if needed else None for term, needed in terms]

    def broadcast(self, parameter: Tensor) -> Tensor:
        return parameter.view(-1, *[1] * len(self.spatial_dims))

    def compute_mean(self, values: Tensor) -> Tensor:
        return self._divide_sums(self._sum_by_channel(values))

    def reduce_by_weight(self, values: Tensor) -> tuple[Tensor, Tensor]:
        sums = self._sum_by_channel(values)
        return sums.sum(0).flatten(), self._divide_sums(sums * self.broadcast(self.weight))


def layer_norm(
    dispatcher: RuleDispatcher,
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    if len(normalized_shape) != 1 or not dispatcher.should_apply(input.numel()):
        return NotImplemented
    weight = input.new_ones(normalized_shape) if weight is None else weight
    output = None
    if dispatcher.matmul_dtype != weight.dtype:
        # Rounded once, as under autocast. Rounding each step raises an HVP's error by half.
        with torch.no_grad():
            output = torch.layer_norm(input.to(weight.dtype), weight.shape, weight, bias, eps)
    rule = LayerNorm(eps, output)
    return dispatcher.apply(rule, input, weight, bias, dtype=dispatcher.matmul_dtype)


def rms_norm(
    dispatcher: RuleDispatcher,
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Any:
    if len(normalized_shape) != 1 or not dispatcher.should_apply(input.numel()):
        return NotImplemented
    weight = input.new_ones(normalized_shape) if weight is None else weight
    rule = RMSNorm(torch.finfo(input.dtype).eps if eps is None else eps)
    return dispatcher.apply(rule, input, weight, None)


def group_norm(
    dispatcher: RuleDispatcher,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    if input.ndim < 3 or input.shape[1] % num_groups or not dispatcher.should_apply(input.numel()):
        return NotImplemented
    weight = input.new_ones(input.shape[1]) if weight is None else weight
    return dispatcher.apply(ChannelNorm(eps, num_groups), input, weight, bias)


def batch_norm(
    dispatcher: RuleDispatcher,
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if not dispatcher.should_apply(input.numel()):
        return NotImplemented
    weight = input.new_ones(input.shape[1]) if weight is None else weight
    if training:
        return dispatcher.apply(ChannelNorm(eps), input, weight, bias)
    scale = weight * (running_var + eps).rsqrt()
    shift = -running_mean * scale if bias is None else bias - running_mean * scale
    folded = fold_scale(dispatcher, input, scale, shift)
    if folded is not NotImplemented:
        return folded
    channels = (-1, *[1] * (input.ndim - 2))
    return input * scale.view(channels) + shift.view(channels)
