"""Derivatives through sharded weights, which are gathered for one operation at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from talweg.distributed.fsdp import ShardSpec, WeightGatherMode
from talweg.hvp.graph import OptionalTensors
from talweg.hvp.parameters import LeafParameters
from talweg.hvp.rules.dispatcher import RuleDispatcher
from talweg.hvp.rules.recompute import Recompute

# These return one tensor and draw no random numbers, so they can be recomputed.
_DETERMINISTIC_FUNCTIONS = frozenset(
    {
        *(F.linear, F.embedding, F.conv1d, F.conv2d, F.conv3d, torch.addmm),
        *(F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
        *(F.layer_norm, F.rms_norm, F.group_norm, F.batch_norm),
        *(torch.matmul, Tensor.matmul, torch.mul, Tensor.mul, torch.add, Tensor.add),
    }
)


class DifferentiableGatherMode(WeightGatherMode):
    """For the forward pass of one batch."""

    def __init__(self, leaves: LeafParameters) -> None:
        super().__init__()
        self._leaves = leaves
        self._dispatcher = RuleDispatcher(leaves.accumulators, leaves.dtype)
        self.weight = 1.0
        """The batch's weight, which is applied before the ranks' terms are summed."""

    def get_shard(self, module: nn.Module, key: str) -> Tensor:
        return self._leaves.shards[module, key]

    def gather(self, shard: ShardSpec) -> Tensor:
        return self._apply(lambda tensor: tensor, [shard])

    def call(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if func not in _DETERMINISTIC_FUNCTIONS:
            return super().call(func, args, kwargs)
        arguments: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        tensors = {
            k: value for k, value in arguments.items() if isinstance(value, Tensor | ShardSpec)
        }
        constants = {key: None if key in tensors else value for key, value in arguments.items()}
        keys, positional_count = list(tensors), len(args)

        def run(*inputs: Tensor) -> Tensor:
            # Frozen weights are gathered in their own dtype.
            dtype = self._leaves.dtype
            widened = [t.to(dtype) if t.is_floating_point() else t for t in inputs]
            merged = {**constants, **dict(zip(keys, widened, strict=True))}
            return func(*[merged.pop(index) for index in range(positional_count)], **merged)

        return self._apply(run, list(tensors.values()))

    def _apply(self, function: Callable[..., Tensor], inputs: list[Any]) -> Tensor:
        row_counts = [each.row_count if isinstance(each, ShardSpec) else None for each in inputs]
        tensors = [each.values if isinstance(each, ShardSpec) else each for each in inputs]
        return self._dispatcher.apply(Regather(function, row_counts, self), *tensors)


class Regather(Recompute):
    """Gathers the inputs that have a row count anew in each pass, and reduces their terms."""

    def __init__(
        self,
        function: Callable[..., Tensor],
        row_counts: list[int | None],
        mode: DifferentiableGatherMode,
    ) -> None:
        super().__init__(function)
        self.row_counts, self.mode = row_counts, mode

    def expand_inputs(self, tensors: OptionalTensors) -> Sequence[Any]:
        gather = self.mode.communicator.all_gather_rows
        pairs = zip(tensors, self.row_counts, strict=True)
        return [t if t is None or count is None else gather(t, count) for t, count in pairs]

    def reduce_term(self, index: int, term: Tensor | None, input: Tensor) -> Tensor | None:
        if self.row_counts[index] is None:
            return super().reduce_term(index, term, input)
        weight = self.mode.weight
        # The terms of a batch with zero weight may be NaN.
        term = term * weight if term is not None and weight else torch.zeros_like(input)
        return self.mode.communicator.reduce_scatter_sum(term)
