"""Intercepting the torch calls of a forward pass, so that it can be differentiated twice."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from talweg._patching import patch_attribute
from talweg._torch_compat import (
    disable_autocast,
    get_view_base,
    is_autocast_enabled,
    run_multi_head_attention,
)
from talweg.hvp import substitutions
from talweg.hvp.backend import GraphTooLargeError
from talweg.hvp.graph import measure_graph_bytes
from talweg.hvp.parameters import LeafParameters
from talweg.hvp.rules.dispatcher import RuleDispatcher
from talweg.hvp.rules.logits import TRACKED_FUNCTIONS, propagate_source
from talweg.hvp.rules.table import RULES

# The peak of an HVP, for each byte that the forward pass allocates or that its graph saves.
_PEAK_PER_ALLOCATED_BYTE, _PEAK_PER_SAVED_BYTE = 4, 3

_CASTS = {Tensor.half: torch.float16, Tensor.bfloat16: torch.bfloat16, Tensor.float: torch.float32}
_METADATA_GETTERS = frozenset({"__get__", "size", "dim", "numel", "__len__"})
# These return a view of a tensor that they have allocated.
_ALLOCATING_VIEWS = frozenset({F.linear, torch.matmul, Tensor.matmul, torch.einsum})


class DoubleBackwardMode(TorchFunctionMode):
    """Substitutes leaf parameters, derivative rules and twice-differentiable functions.

    Arithmetic narrower than the dtype of `leaves` is widened to it, unless `use_bfloat16`.
    `is_first_order` keeps the model's own kernels, for a graph that is differentiated only once.
    """

    def __init__(
        self,
        leaves: LeafParameters,
        dispatcher: RuleDispatcher | None = None,
        *,
        use_bfloat16: bool = False,
        is_first_order: bool = False,
        max_graph_bytes: float = math.inf,
    ) -> None:
        super().__init__()
        self.leaves, self.dispatcher, self.use_bfloat16 = leaves, dispatcher, use_bfloat16
        self.is_first_order = is_first_order
        self._narrow_dtypes = {t for t in _CASTS.values() if t.itemsize < leaves.dtype.itemsize}
        if use_bfloat16:
            self._narrow_dtypes.discard(torch.bfloat16)
        self._substitutions = (
            substitutions.FIRST_ORDER_SUBSTITUTIONS
            if is_first_order
            else substitutions.SUBSTITUTIONS
        )
        self._max_graph_bytes = self._next_measurement = max_graph_bytes
        self.graph_bytes = 0
        """An upper estimate of the peak memory of an HVP through the graph so far."""
        self.function_names: set[str] = set()
        self.has_dropout = False
        self.recorder: Any = None
        """If set, a function that wraps each call, as `recorder(run, func, args, kwargs)`."""
        self._is_suspended = False

    def autocast(self) -> AbstractContextManager[Any]:
        if not self.use_bfloat16:
            return nullcontext()
        return torch.autocast(self.leaves.device.type, torch.bfloat16, cache_enabled=False)

    @contextmanager
    def suspend(self) -> Iterator[None]:
        """Let calls through unchanged, for talweg's own code in a module's hook."""
        with patch_attribute(self, "_is_suspended", True), disable_autocast():
            yield

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._is_suspended:
            return func(*args, **kwargs)
        if func is F.multi_head_attention_forward:
            with self:
                return self._run_multi_head_attention(args, kwargs)
        if self.recorder:
            return self.recorder(self.dispatch, func, args, kwargs)
        return self.dispatch(func, args, kwargs)

    def _run_multi_head_attention(self, args: Any, kwargs: dict[str, Any]) -> Any:
        output, weights = run_multi_head_attention(*args, **kwargs)
        dropout = args[10] if kwargs.get("training", True) else 0
        if self.dispatcher and weights is not None and not dropout:
            # Modules return the weights by default, and callers rarely use them. Computed apart,
            # the output leaves their graph free to be released.
            output, _ = run_multi_head_attention(*args, **{**kwargs, "need_weights": False})
        return output, weights

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.__name__ in _METADATA_GETTERS:
            args = [self.leaves.by_id.get(id(arg), arg) for arg in args]
            return self._propagate(func, args, kwargs, func(*args, **kwargs))
        if _CASTS.get(func) in self._narrow_dtypes:
            func, args, kwargs = Tensor.to, (args[0], self.leaves.dtype), {}
        frozen_index = self._find_frozen_weight(func, args)
        args = [
            self.leaves.by_id.get(id(arg), arg) if index == frozen_index else self._prepare(arg)
            for index, arg in enumerate(args)
        ]
        kwargs = {name: self._prepare(arg) for name, arg in kwargs.items()}
        self._note_call(func, args, kwargs)
        has_autocast, result = is_autocast_enabled(), NotImplemented
        if self.dispatcher and func in RULES and _may_apply_rule(func, args, kwargs):
            with disable_autocast() if has_autocast else nullcontext():
                result = RULES[func](self.dispatcher, *args, **kwargs)
        if result is NotImplemented:
            with disable_autocast() if has_autocast and not self.use_bfloat16 else nullcontext():
                if frozen_index is None:
                    result = self._substitutions.get(func, func)(*args, **kwargs)
                else:
                    read_weight = substitutions.FROZEN_WEIGHT_READERS[func][1]
                    result = self._prepare(read_weight(*args, **kwargs))
        self._add_graph_bytes(func, args, result)
        return self._propagate(func, args, kwargs, result)

    def _find_frozen_weight(self, func: Any, args: Any) -> int | None:
        index, _ = substitutions.FROZEN_WEIGHT_READERS.get(func, (len(args), None))
        if index >= len(args):
            return None
        weight = self.leaves.by_id.get(id(args[index]), args[index])
        is_narrow = type(weight) is Tensor and weight.dtype in self._narrow_dtypes
        return index if is_narrow and weight.ndim == 2 and not weight.requires_grad else None

    def _prepare(self, argument: Any) -> Any:
        if isinstance(argument, Tensor):
            argument = self.leaves.by_id.get(id(argument), argument)
            is_narrow = argument.dtype in self._narrow_dtypes
            return argument.to(self.leaves.dtype) if is_narrow else argument
        if type(argument) in (list, tuple):
            return type(argument)(map(self._prepare, argument))
        if isinstance(argument, torch.dtype) and argument in self._narrow_dtypes:
            return self.leaves.dtype
        return argument

    def _note_call(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        self.function_names.add(func.__name__)
        if "dropout" in func.__name__:
            self.has_dropout |= bool(kwargs.get("training", True) and kwargs.get("p", 1))
        elif func is F.scaled_dot_product_attention:
            self.has_dropout |= bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))

    def _propagate(self, func: Any, args: list[Any], kwargs: dict[str, Any], result: Any) -> Any:
        if self.dispatcher and func in TRACKED_FUNCTIONS:
            propagate_source(self.dispatcher, func, args, kwargs, result)
        return result

    def _add_graph_bytes(self, func: Any, args: list[Any], result: Any) -> None:
        output = result[0] if isinstance(result, tuple) and result else result
        if not isinstance(output, Tensor) or not output.requires_grad:
            return
        element_count = _count_allocated_elements(func, args, result, output)
        self.graph_bytes += _PEAK_PER_ALLOCATED_BYTE * element_count * output.element_size()
        if self.graph_bytes > self._next_measurement:
            # The running estimate also counts tensors that have been freed since.
            saved_bytes = measure_graph_bytes([output], self.leaves.by_id.values())
            self.graph_bytes = _PEAK_PER_SAVED_BYTE * saved_bytes + output.nbytes
            if self.graph_bytes > self._max_graph_bytes:
                raise GraphTooLargeError
            self._next_measurement = max(self._max_graph_bytes, 1.25 * self.graph_bytes)


def _may_apply_rule(func: Any, args: list[Any], kwargs: dict[str, Any]) -> bool:
    tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)]
    # Frozen layers need no derivative. A detached output of a rule still has that rule's layout.
    if "out" in kwargs or not (func is Tensor.view or any(t.requires_grad for t in tensors)):
        return False
    return all(
        type(t) is Tensor and t.layout == torch.strided and not t.is_nested and not t.is_complex()
        for t in tensors
    )


def _count_allocated_elements(func: Any, args: list[Any], result: Any, output: Tensor) -> int:
    """Estimate what the call allocated, including tensors that it does not return."""
    if func is F.scaled_dot_product_attention and len(args) > 1:
        return output.numel() + 2 * output.shape[:-1].numel() * args[1].shape[-2]
    if func in substitutions.RECURRENT_FUNCTIONS:
        return output.numel() * 12 * len(result[1])
    if func is F.cross_entropy:
        return output.numel() + args[0].numel()
    is_view = get_view_base(output) is not None and func not in _ALLOCATING_VIEWS
    return 0 if args and (output is args[0] or is_view) else output.numel()
