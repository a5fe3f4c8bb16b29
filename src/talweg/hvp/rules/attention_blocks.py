"""Partitioning the scores of attention into blocks, without those that the mask excludes."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from talweg.hvp.rules.dispatcher import RuleDispatcher

# The queries and the scores in a block. A CPU's blocks stay in its cache, and a GPU's hide the
# latency of kernel launches.
_BLOCK_SIZES = {"cpu": (128, 1 << 19), "cuda": (256, 1 << 26)}
_MAX_STORED_NOISE = 1 << 16
# A row of smaller biases absorbs the scores in rounding, and with them the log-sum-exp from which
# the fused kernels recompute P.
_MIN_FUSABLE_BIAS = -1e2


@dataclass(frozen=True)
class AttentionMask:
    bias: Tensor
    """Additive, with four dimensions, and zero in the `empty_rows`."""
    empty_rows: Tensor | None
    """True for the queries that attend to no key, whose output is zero."""
    key_ranges: Tensor
    """On the CPU: the start and the stop of the keys that each query position attends to."""
    is_fusable: bool


def prepare_mask(dispatcher: RuleDispatcher, mask: Tensor) -> AttentionMask:
    """Convert `mask` once for all the layers that share it."""
    if prepared := dispatcher.get_annotation(mask, AttentionMask):
        return prepared
    bias, dtype = mask[(None,) * (4 - mask.ndim)], dispatcher.matmul_dtype
    # Broadcast dimensions would be materialized otherwise.
    bias = bias[tuple(slice(1 if stride == 0 else None) for stride in bias.stride()[:-1])]
    if bias.dtype == torch.bool:
        bias = torch.full_like(bias, -math.inf, dtype=dtype).masked_fill_(bias, 0)
    row_maxima = bias.amax(-1, keepdim=True)
    empty_rows = row_maxima == -math.inf
    lowest = torch.finfo(dtype).min
    is_attended = (bias - row_maxima > lowest / 2).any(1).any(0).byte()
    is_fusable = bool(((row_maxima > _MIN_FUSABLE_BIAS) | empty_rows).all())
    bias = bias.masked_fill(empty_rows, 0).clamp_(min=lowest).to(dtype)
    starts, stops = is_attended.argmax(1), bias.shape[-1] - is_attended.flip(1).argmax(1)
    key_ranges = torch.stack([starts, stops]).cpu()
    prepared = AttentionMask(bias, empty_rows if empty_rows.any() else None, key_ranges, is_fusable)
    dispatcher.annotate(mask, prepared)
    return prepared


class AttentionBlocks:
    """Iterates over the blocks of one attention call, with the same dropout masks each time."""

    def __init__(
        self,
        dispatcher: RuleDispatcher,
        query: Tensor,
        key: Tensor,
        mask: AttentionMask | None,
        is_causal: bool,
        dropout: float,
    ) -> None:
        self.mask, self.is_causal, self.dropout = mask, is_causal, dropout
        batch_size, head_count, query_count, _ = query.shape
        self.shape = (batch_size, head_count, query_count, key.shape[2])
        self.group_size = head_count // key.shape[1]
        self.device, self.dtype = query.device, dispatcher.matmul_dtype
        max_queries, max_scores = _BLOCK_SIZES.get(self.device.type, _BLOCK_SIZES["cpu"])
        if dispatcher.is_probe:
            max_queries = min(max_queries, math.ceil(query_count / 3))
        self._indices = [
            (batches, heads, queries, keys)
            for queries in _split_range(query_count, max_queries)
            for keys in [self._find_keys(queries)]
            for batches, heads in _split_heads(
                batch_size,
                key.shape[1],
                max_scores // (self.group_size * max_queries * max(keys.stop - keys.start, 1)),
            )
        ]
        if is_causal:
            self.causal_bias = query.new_full((max_queries,) * 2, -math.inf, dtype=self.dtype)
            self.causal_bias.triu_(1)
        self._full_noise, self._seed = None, 0
        # Drawn in one call, the mask is that of the unfused formula, which validation compares.
        if dropout and (dispatcher.is_probe or math.prod(self.shape) <= _MAX_STORED_NOISE):
            self._full_noise = F.dropout(query.new_ones(self.shape, dtype=self.dtype), dropout)
        elif dropout:
            self._seed = int(torch.randint(1 << 62, (), device="cpu"))

    def _find_keys(self, queries: slice) -> slice:
        key_count = self.shape[-1]
        if self.is_causal:
            return slice(0, min(queries.stop, key_count))
        if self.mask is None or self.mask.bias.shape[-1] == 1:
            return slice(0, key_count)
        ranges = self.mask.key_ranges.expand(2, self.shape[2])[:, queries]
        return slice(int(ranges[0].min()), int(ranges[1].max()))

    def __iter__(self) -> Iterator["AttentionBlock"]:
        generator = None
        if self.dropout and self._full_noise is None:
            generator = torch.Generator(self.device).manual_seed(self._seed)
        for indices in self._indices:
            block = AttentionBlock(self, *indices)
            if self._full_noise is not None:
                block.noise = block.read_queries(self._full_noise)[..., block.keys]
            elif generator is not None:
                keep = 1 - self.dropout
                noise = torch.empty(block.shape, dtype=self.dtype, device=self.device)
                block.noise = noise.bernoulli_(keep, generator=generator).div_(keep or 1)
            yield block


@dataclass
class AttentionBlock:
    """Its matrices have shape (examples · key heads, query heads of a group · queries, columns)."""

    owner: AttentionBlocks
    examples: slice
    key_heads: slice
    queries: slice
    keys: slice
    noise: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        spans = self.examples, self.key_heads, self.queries, self.keys
        examples, heads, queries, keys = (span.stop - span.start for span in spans)
        return examples * heads, self.owner.group_size * queries, keys

    def _select_queries(self, tensor: Tensor) -> Tensor:
        size = self.owner.group_size
        heads = slice(self.key_heads.start * size, self.key_heads.stop * size)
        return tensor[self.examples, heads, self.queries]

    def read_queries(self, tensor: Tensor) -> Tensor:
        return self._select_queries(tensor).reshape(*self.shape[:2], -1)

    def write_queries(self, tensor: Tensor, values: Tensor) -> None:
        destination = self._select_queries(tensor)
        destination.copy_(values.view(destination.shape))

    def read_keys(self, tensor: Tensor) -> Tensor:
        """Return a view of a contiguous `tensor`."""
        selected = tensor[self.examples, self.key_heads, self.keys]
        return selected.view(self.shape[0], *selected.shape[2:])

    def drop(self, scores: Tensor) -> Tensor:
        return scores if self.noise is None else scores * self.noise

    def compute_probabilities(self, query: Tensor, key: Tensor) -> Tensor:
        owner = self.owner
        scores = self.read_queries(query) @ self.read_keys(key).mT
        if owner.mask is not None:
            bias = self._select_queries(owner.mask.bias.expand(owner.shape))[..., self.keys]
            scores.view(bias.shape).add_(bias)
        elif owner.is_causal:
            query_count = self.queries.stop - self.queries.start
            diagonal = scores.view(-1, query_count, scores.shape[-1])[..., self.queries.start :]
            diagonal.add_(owner.causal_bias[:query_count, : diagonal.shape[-1]])
        return scores.softmax(-1)


def _split_range(length: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def _split_heads(batch_size: int, head_count: int, max_heads: int) -> Iterator[tuple[slice, slice]]:
    """Yield whole examples, or some heads of one example, so that each block is a strided view."""
    return itertools.product(
        _split_range(batch_size, max(max_heads // head_count, 1)),
        _split_range(head_count, max(max_heads, 1)),
    )
