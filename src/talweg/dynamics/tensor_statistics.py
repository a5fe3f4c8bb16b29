"""Per-tensor statistics of one update, computed on the device without host synchronisation.

The gradient norm is exact. The other statistics would each take several passes over the model, so
they use at most `SAMPLE_SIZE` evenly spaced elements of each tensor.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from talweg._torch_compat import compute_norms
from talweg.distributed.shards import get_real_shard
from talweg.dynamics.optimizers import find_adapter
from talweg.dynamics.optimizers.adapter import AdaptiveOptimizerAdapter, ParameterGroup, upcast
from talweg.dynamics.spikes import Array

SAMPLE_SIZE = 1024


class TensorSampler:
    """Gathers fixed elements of tensors shaped like `parameters` into one zero-padded matrix."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        shards = [get_real_shard(parameter) for parameter in parameters]
        sizes = [shard.numel() for shard in shards]
        strides = [_choose_stride(size) for size in sizes]
        counts = [math.ceil(size / stride) for size, stride in zip(sizes, strides, strict=True)]
        self._views = [((n,), (stride,)) for n, stride in zip(counts, strides, strict=True)]
        self._zeros = shards[0].new_zeros(max(*counts, 1))
        self._paddings = [self._zeros[count:] for count in counts]
        self._is_plain = all(
            type(parameter) is nn.Parameter and not parameter.is_complex()
            for parameter in parameters
        )
        scales = [size / max(count, 1) for size, count in zip(sizes, counts, strict=True)]
        constants = torch.tensor([sizes, scales], dtype=torch.float32, device="cpu")
        self.sizes, self.scales = constants.to(self._zeros.device, non_blocking=True)

    def get_shards(self, tensors: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        if self._is_plain:
            return tensors
        return [None if tensor is None else get_real_shard(tensor) for tensor in tensors]

    def sample(self, shards: Sequence[Tensor | None]) -> Tensor:
        """Return one row per tensor, in at least float32. None gives a row of zeros."""
        parts = []
        for shard, view, padding in zip(shards, self._views, self._paddings, strict=True):
            if shard is None:
                parts.append(self._zeros)
            else:
                parts += shard.contiguous().as_strided(*view), padding
        return upcast(torch.cat(parts)).view(len(shards), -1)


def _choose_stride(size: int) -> int:
    stride = max(math.ceil(size / SAMPLE_SIZE), 1)
    # A stride that shares a factor with the row length would visit only some of the columns.
    while size and math.gcd(stride, size) > 1:
        stride += 1
    return stride


@dataclass(frozen=True)
class TensorStatistics:
    """Arrays with one element per tensor."""

    squared_gradient_norms: Array
    squared_update_norms: Array
    squared_weight_norms: Array
    second_moment_ratios: Array
    """√mean(g²/v̂). NaN for an optimiser without a second moment."""
    mean_second_moments: Array


class ParameterBlock:
    """Those parameters of one optimiser that share a device, a dtype and an `eps`."""

    def __init__(
        self, optimizer: Optimizer, parameters: Sequence[Tensor], group_indices: Sequence[int]
    ) -> None:
        self.parameters = parameters
        self._optimizer, self._group_indices = optimizer, group_indices
        adapter = find_adapter(optimizer)
        self._adapter = adapter if isinstance(adapter, AdaptiveOptimizerAdapter) else None
        self._sampler = TensorSampler(parameters)

    def read_before_update(self) -> tuple[Tensor, Tensor | None, Tensor]:
        """Return the gradient norms, and samples of the gradients and the weights."""
        sampler = self._sampler
        gradients = [p.grad for p in self.parameters]
        shards = sampler.get_shards(
            [g.to_dense() if g is not None and g.is_sparse else g for g in gradients]
        )
        weights = sampler.sample(sampler.get_shards(self.parameters))
        zero = weights.new_zeros(1, dtype=get_real_shard(self.parameters[0]).dtype)
        norms = compute_norms([zero if g is None else g for g in shards], weights.dtype)
        samples = sampler.sample(shards) if self._adapter else None
        # A fused optimiser receives gradients that GradScaler has not unscaled.
        if (loss_scale := getattr(self._optimizer, "grad_scale", None)) is not None:
            loss_scale = loss_scale.to(norms.device, non_blocking=True)
            norms, samples = norms / loss_scale, None if samples is None else samples / loss_scale
        return norms, samples, weights

    def read_after_update(self, before: tuple[Tensor, Tensor | None, Tensor]) -> Tensor:
        """Return a table for `decode`, whose entries add up over the ranks' shards."""
        (norms, gradients, old_weights), sampler = before, self._sampler
        weights = sampler.sample(sampler.get_shards(self.parameters))
        update_sums = weights.sub_(old_weights).square_().sum(1) * sampler.scales
        weight_sums = old_weights.square_().sum(1) * sampler.scales
        rows = [sampler.sizes, norms.square_(), update_sums, weight_sums]
        if self._adapter and gradients is not None:
            groups = self._get_groups()
            states = [self._optimizer.state.get(parameter) for parameter in self.parameters]
            moments = [
                self._adapter.get_second_moment(group, state) if state else None
                for group, state in zip(groups, states, strict=True)
            ]
            floor = max(groups[0]["eps"] ** 2, torch.finfo(weights.dtype).tiny)
            samples = sampler.sample(sampler.get_shards(moments))
            moment_sums = samples.sum(1) * sampler.scales
            ratio_sums = gradients.square_().div_(samples.clamp_(min=floor)).sum(1) * sampler.scales
            rows += ratio_sums, moment_sums, self._stack_steps(states) * sampler.sizes
        return torch.stack(rows)

    def decode(self, table: Array) -> TensorStatistics:
        sizes = table[0].clip(min=1)
        # Replicated tensors were counted once per rank, and sharded ones once in total.
        replica_counts = sizes / [max(p.numel(), 1) * (1 + p.is_complex()) for p in self.parameters]
        ratios = moments = np.full(len(sizes), np.nan)
        if self._adapter:
            means, moments, steps = table[4:] / sizes
            divisors = [
                self._adapter.get_bias_corrections(group, step)[1]
                for group, step in zip(self._get_groups(), steps.tolist(), strict=True)
            ]
            ratios = np.sqrt(means * divisors)
        gradients, updates, weights = table[1:4] / replica_counts
        return TensorStatistics(gradients, updates, weights, ratios, moments)

    def _get_groups(self) -> list[ParameterGroup]:
        # Looked up each time, because load_state_dict replaces the groups.
        return [self._optimizer.param_groups[index] for index in self._group_indices]

    def _stack_steps(self, states: Sequence[dict[str, Tensor] | None]) -> Tensor:
        """The counts stay tensors, because a fused optimiser keeps them on the device."""
        sizes = self._sampler.sizes
        steps = [state["step"] if state else None for state in states]
        zero = torch.zeros_like(next((step for step in steps if step is not None), sizes[0]))
        stacked = torch.stack([zero if step is None else step for step in steps])
        return stacked.to(sizes, non_blocking=True)


def create_blocks(optimizer: Optimizer) -> list[ParameterBlock]:
    members: dict[object, tuple[list[Tensor], list[int]]] = {}
    for index, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            if parameter.requires_grad:
                key = parameter.device, parameter.dtype, str(group.get("eps"))
                parameters, indices = members.setdefault(key, ([], []))
                parameters.append(parameter)
                indices.append(index)
    return [ParameterBlock(optimizer, *block) for block in members.values()]
