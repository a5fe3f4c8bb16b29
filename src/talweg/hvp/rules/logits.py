"""Following a linear layer's output through reshapes, slices and soft-capping, up to the loss."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from talweg._torch_compat import get_version
from talweg.hvp.rules.dispatcher import RuleDispatcher

# Smaller logits cost less to keep than to recompute.
MIN_LOGIT_COUNT = 1 << 23

_COPIES = frozenset({Tensor.contiguous, Tensor.float, Tensor.double, Tensor.to, Tensor.clone})
_RESHAPES = frozenset({Tensor.view, Tensor.reshape, torch.reshape, Tensor.flatten, torch.flatten})
_PERMUTATIONS = frozenset(
    {Tensor.transpose, torch.transpose, Tensor.permute, torch.permute, Tensor.movedim}
    | {Tensor.mT.__get__}  # type: ignore[attr-defined]
)
_PRODUCTS, _QUOTIENTS = frozenset({Tensor.mul, torch.mul}), frozenset({Tensor.div, torch.div})
_ELEMENTWISE = _PRODUCTS | _QUOTIENTS | {Tensor.tanh, torch.tanh}
TRACKED_FUNCTIONS = _COPIES | _RESHAPES | _PERMUTATIONS | _ELEMENTWISE | {Tensor.__getitem__}


@dataclass(frozen=True)
class LogitSource:
    """The annotated tensor equals z[row_indices], with the classes along `class_dim`.

    z = scale·(x·Wᵀ + b), or `cap` times the tanh of that.
    """

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    is_transposed: bool
    x_version: int
    row_indices: Tensor
    """Has the shape of the annotated tensor, with size 1 along `class_dim`."""
    class_dim: int
    scale: float = 1.0
    cap: float | None = None


def annotate_logits(
    dispatcher: RuleDispatcher,
    output: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    is_transposed: bool,
) -> None:
    if dispatcher.fuse_loss and dispatcher.should_apply(output.numel(), MIN_LOGIT_COUNT):
        row_indices = torch.arange(len(x), device=x.device).view(*output.shape[:-1], 1)
        source = LogitSource(
            x, weight, bias, is_transposed, get_version(x), row_indices, output.ndim - 1
        )
        dispatcher.annotate(output, source)


def propagate_source(
    dispatcher: RuleDispatcher, func: Any, args: list[Any], kwargs: dict[str, Any], result: Tensor
) -> None:
    """Annotate the `result` of one of `TRACKED_FUNCTIONS`, if it keeps whole rows of logits."""
    if not args or not isinstance(args[0], Tensor):  # As in torch.div(1, x).
        return
    source = dispatcher.get_annotation(args[0], LogitSource)
    if source is None or result is args[0] or not result.requires_grad or not result.ndim:
        return
    if func in _ELEMENTWISE:
        if not kwargs and (composed := _compose_elementwise(source, func, args[1:])):
            dispatcher.annotate(result, composed)
        return
    logits, indices, class_dim = args[0], source.row_indices, source.class_dim
    class_count = logits.shape[class_dim]
    if func in _PERMUTATIONS:
        marker = torch.empty([2 if dim == class_dim else 1 for dim in range(logits.ndim)])
        class_dim = func(marker, *args[1:], **kwargs).shape.index(2)
        indices = func(indices, *args[1:], **kwargs)
    elif func not in _COPIES:
        if class_dim != logits.ndim - 1 or result.shape[-1] != class_count:
            return
        if func in _RESHAPES:
            indices = indices.reshape(*result.shape[:-1], 1)
        elif _indexes_rows_only(args[1], logits.ndim):
            indices = indices[args[1]]
        else:
            return
        class_dim = result.ndim - 1
    if result.device == indices.device:
        dispatcher.annotate(result, replace(source, row_indices=indices, class_dim=class_dim))


def _compose_elementwise(source: LogitSource, func: Any, operands: list[Any]) -> LogitSource | None:
    if not operands:
        return replace(source, cap=1.0) if source.cap is None else None
    if not isinstance(operands[0], int | float) or not operands[0]:
        return None
    factor = operands[0] if func in _PRODUCTS else 1 / operands[0]
    if source.cap is None:
        return replace(source, scale=source.scale * factor)
    return replace(source, cap=source.cap * factor)


def _indexes_rows_only(index: Any, ndim: int) -> bool:
    items = list(index) if isinstance(index, tuple) else [index]
    if items and isinstance(items[-1], slice) and items[-1] == slice(None):
        return True
    if any(item is None or item is Ellipsis or isinstance(item, list) for item in items):
        return False
    masks = [item for item in items if isinstance(item, Tensor) and item.dtype == torch.bool]
    return len(items) + sum(mask.ndim - 1 for mask in masks) < ndim
