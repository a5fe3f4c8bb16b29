"""Deciding where a derivative rule is worth its overhead, for one forward pass."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from talweg._torch_compat import get_version
from talweg.hvp.parameters import Accumulator
from talweg.hvp.rules.base import DerivativeRule, RuleForward

# Below this, autograd's C++ nodes finish before a rule's Python code has started.
MIN_ELEMENTS = 1 << 11


@dataclass
class RuleDispatcher:
    accumulators: Mapping[int, Accumulator]
    matmul_dtype: torch.dtype
    """For the rules of linear layers, convolutions, attention and LayerNorm."""
    replayed_decisions: Iterator[bool] | None = None
    """A full batch's `decisions`, so that a small probe takes the same code paths."""
    always_apply_linear: bool = False
    """Applies the linear rule even where it is no faster, so that it can omit its cross terms."""
    fuse_loss: bool = True
    """Whether the loss may bypass the logits in the graph."""
    decisions: list[bool] = field(default_factory=list)
    signatures: set[Hashable] = field(default_factory=set)
    """The variants of rules that have been applied."""
    _annotations: Any = field(default_factory=WeakIdKeyDictionary)

    @property
    def is_probe(self) -> bool:
        return self.replayed_decisions is not None

    def should_apply(self, size: int, threshold: int = MIN_ELEMENTS) -> bool:
        if self.replayed_decisions is not None:
            return next(self.replayed_decisions, True) and size > 0
        self.decisions.append(size >= threshold)
        return size >= threshold

    def apply(self, rule: DerivativeRule, *inputs: Any, dtype: torch.dtype | None = None) -> Tensor:
        """Run `rule` in `dtype`, by default that of its first input."""
        rule.dtype = dtype or inputs[0].dtype
        rule.accumulators = [self.accumulators.get(id(tensor)) for tensor in inputs]
        output = RuleForward.apply(rule, *inputs)[0]
        self.signatures.add((type(rule), rule.needs_input_grad, inputs[0].shape[-1:], output.ndim))
        return output

    def annotate(self, tensor: Tensor, annotation: object) -> None:
        """Attach `annotation` to `tensor` until it is freed or modified in place."""
        self._annotations[tensor] = annotation, get_version(tensor)

    def get_annotation[T](self, tensor: Tensor, annotation_class: type[T]) -> T | None:
        annotation, version = self._annotations.get(tensor, (None, 0))
        is_valid = isinstance(annotation, annotation_class) and version == get_version(tensor)
        return annotation if is_valid else None
