"""The reductions in a forward pass, and the number of terms that each is taken over."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from talweg._torch_compat import get_version

# These read only the shape of `input`, which may be a lazy tensor.


def _count_class_targets(arguments: Mapping[str, Any]) -> float:
    """Count the targets that are not `ignore_index`, each with its class's weight."""
    shape, target, weight = arguments["input"].shape, arguments["target"], arguments["weight"]
    if target.is_floating_point():
        return math.prod(shape) / shape[min(1, len(shape) - 1)]
    counted = target != arguments["ignore_index"]
    return float((counted if weight is None else weight.detach()[target[counted].long()]).sum())


def _count_elements(arguments: Mapping[str, Any]) -> float:
    return math.prod(np.broadcast_shapes(arguments["input"].shape, arguments["target"].shape))


def _count_weighted_elements(arguments: Mapping[str, Any]) -> float:
    weight = arguments["weight"]
    return _count_elements(arguments) if weight is None else float(weight.detach().sum())


def _count_score_vectors(arguments: Mapping[str, Any]) -> float:
    return math.prod(arguments["input"].shape[:-1])


_COUNTERS: dict[Callable[..., Any], Callable[[Mapping[str, Any]], float]] = {
    F.cross_entropy: _count_class_targets,
    F.nll_loss: _count_class_targets,
    F.mse_loss: _count_weighted_elements,
    F.l1_loss: _count_weighted_elements,
    F.huber_loss: _count_elements,
    F.smooth_l1_loss: _count_elements,
    F.binary_cross_entropy: _count_elements,
    F.binary_cross_entropy_with_logits: _count_elements,
    F.poisson_nll_loss: _count_elements,
    F.gaussian_nll_loss: _count_elements,
    F.soft_margin_loss: _count_elements,
    F.hinge_embedding_loss: _count_elements,
    F.kl_div: _count_elements,
    F.multi_margin_loss: _count_score_vectors,
    F.multilabel_margin_loss: _count_score_vectors,
    F.multilabel_soft_margin_loss: _count_score_vectors,
}
_SIGNATURES = {function: inspect.signature(function) for function in _COUNTERS}
_REDUCTION_NAMES: dict[Any, str] = {
    **dict.fromkeys((torch.mean, Tensor.mean), "mean"),
    **dict.fromkeys((torch.sum, Tensor.sum), "sum"),
    **dict.fromkeys(
        (torch.div, Tensor.div, Tensor.div_, Tensor.__truediv__, Tensor.__itruediv__), "division"
    ),
}


@dataclass(frozen=True)
class LossCall:
    """One call of a built-in loss function."""

    function: Callable[..., Any]
    arguments: Mapping[str, Any]
    result: Tensor
    result_version: int = 0

    @property
    def reduction(self) -> str:
        return self.arguments["reduction"]

    def count(self) -> float:
        return _COUNTERS[self.function](self.arguments)

    def returned(self, loss: Tensor | None) -> bool:
        """Whether `loss` is this call's result, with no `loss /= n` or `loss += x` since."""
        return loss is self.result and get_version(self.result) == self.result_version


@dataclass(frozen=True)
class Normalization:
    """An operation that may have turned a sum over a batch into a mean."""

    name: str
    result: Tensor
    count: Callable[[], float]
    """Deferred, because it may synchronise with a GPU."""


class LossObserver(TorchFunctionMode):
    """Records built-in loss calls and scalar reductions, however deeply they are nested."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[LossCall] = []
        self.normalizations: list[Normalization] = []
        self.has_sum = False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _COUNTERS:
            bound = _SIGNATURES[func].bind(*args, **(kwargs or {}))
            bound.apply_defaults()
            self.calls.append(call := LossCall(func, bound.arguments, result, get_version(result)))
            self.normalizations.append(
                Normalization(f"{func.__name__}/{call.reduction}", result, call.count)
            )
            self.has_sum |= call.reduction == "sum"
        elif func in _REDUCTION_NAMES and args and not result.ndim:
            self._record_reduction(_REDUCTION_NAMES[func], args, result)
        return result

    def _record_reduction(self, name: str, args: Any, result: Tensor) -> None:
        if name == "sum":
            self.has_sum |= result.is_floating_point()
        elif name == "mean":
            element_count = math.prod(args[0].shape)
            self.normalizations.append(Normalization(name, result, lambda: element_count))
        elif len(args) > 1:
            divisor = args[1].detach() if isinstance(args[1], Tensor) else args[1]
            self.normalizations.append(Normalization(name, result, lambda: float(divisor)))
