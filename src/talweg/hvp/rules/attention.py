"""Scaled dot-product attention, with no tensor of queries × keys kept.

With S = s·QKᵀ, P = softmax(S), O = PV, G the cotangent of O, a prime for a tangent, and Σ a sum
over each row, the terms at a fixed G are:

    S′ = s(Q′Kᵀ + QK′ᵀ)     P′ = P⊙(S′ − ΣP⊙S′)      O′ = P′V + PV′
    A = GVᵀ − ΣG⊙O          A′ = GV′ᵀ − ΣG⊙O′
    B = P⊙A                 B′ = P′⊙A + P⊙A′
    dQ = sBK                dK = sBᵀQ                dV = PᵀG
    dQ′ = s(B′K + BK′)      dK′ = s(B′ᵀQ + BᵀQ′)     dV′ = P′ᵀG

A fused kernel computes O, dQ, dK and dV where one applies. The rest is computed in blocks.
"""

import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn.attention import SDPBackend, sdpa_kernel

from talweg._torch_compat import compute_softmax_vjp
from talweg.hvp.graph import OptionalTensors, run_backward
from talweg.hvp.rules.attention_blocks import AttentionBlocks, prepare_mask
from talweg.hvp.rules.base import DerivativeRule
from talweg.hvp.rules.dispatcher import RuleDispatcher
from talweg.hvp.rules.softmax import Softmax

# Fewer scores cost less to keep than to recompute.
_MIN_SCORE_COUNT = 1 << 20
_MIN_KEY_COUNT = 128
_FUSED_KERNELS = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.CUDNN_ATTENTION,
]


class Attention(DerivativeRule):
    """For inputs of shape (batch, heads, length, features)."""

    def __init__(self, blocks: AttentionBlocks, scale: float) -> None:
        self.blocks, self.scale = blocks, scale

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.inputs = [(query * self.scale).contiguous(), key.contiguous(), value.contiguous()]
        self.fused_output = self._run_fused_kernel()
        if self.fused_output is not None:
            self.output = self.fused_output.detach()
            return self.output
        query, key, value = self.inputs
        self.output = query.new_empty(*query.shape[:-1], value.shape[-1])
        for block in self.blocks:
            probabilities = block.compute_probabilities(query, key)
            block.write_queries(self.output, block.drop(probabilities) @ block.read_keys(value))
        return self.output

    def _run_fused_kernel(self) -> Tensor | None:
        """Return the output with a graph of its own, or None if no kernel takes these inputs."""
        group_size, mask = self.blocks.group_size, self.blocks.mask
        if self.blocks.dropout or (mask is not None and not mask.is_fusable):
            return None
        query, key, value = (tensor.requires_grad_() for tensor in self.inputs)
        self._edges = [get_gradient_edge(tensor) for tensor in self.inputs]
        with torch.enable_grad(), sdpa_kernel(_FUSED_KERNELS), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Each kernel warns why it does not apply.
            # Some kernels require as many key heads as query heads.
            for repeats in sorted({1, group_size}):
                keys, values = (
                    t.repeat_interleave(repeats, 1) if repeats > 1 else t for t in (key, value)
                )
                with suppress(RuntimeError):
                    return F.scaled_dot_product_attention(
                        query,
                        keys,
                        values,
                        attn_mask=None if mask is None else mask.bias,
                        is_causal=self.blocks.is_causal,
                        scale=1.0,
                        enable_gqa=repeats < group_size,
                    )
        return None

    def vjp(self, cotangent: Tensor, required: Sequence[bool]) -> OptionalTensors:
        if self.fused_output is None:
            terms: Sequence[Any] = self._compute_blockwise_vjp(cotangent)
        else:
            terms = run_backward([self.fused_output], self._edges, [cotangent])
        return self._select_terms(terms, required)

    def _select_terms(self, terms: Sequence[Tensor], required: Sequence[bool]) -> OptionalTensors:
        terms[0].mul_(self.scale)
        return [term if needed else None for term, needed in zip(terms, required, strict=True)]

    def _compute_blockwise_vjp(self, cotangent: Tensor) -> list[Tensor]:
        query, key, value = self.inputs
        terms = query_term, key_term, value_term = [torch.zeros_like(t) for t in self.inputs]
        for block in self.blocks:
            p, g = block.compute_probabilities(query, key), block.read_queries(cotangent)
            b = compute_softmax_vjp(block.drop(g @ block.read_keys(value).mT), p, -1)
            block.write_queries(query_term, b @ block.read_keys(key))
            block.read_keys(key_term).baddbmm_(b.mT, block.read_queries(query))
            block.read_keys(value_term).baddbmm_(block.drop(p).mT, g)
        return terms

    def save_cotangent(self, cotangent: Tensor, input_cotangents: OptionalTensors) -> None:
        if self.include_second_order:
            self.cotangent = cotangent.contiguous()
            self.row_sums = torch.linalg.vecdot(cotangent, self.output)[..., None]

    def jvp(self, *tangents: Tensor | None) -> Tensor:
        """Also computes the second-order terms, which need the same blocks."""
        query, key, value = self.inputs
        query_tangent, key_tangent, value_tangent = (
            torch.zeros_like(primal) if tangent is None else tangent.contiguous()
            for tangent, primal in zip(tangents, self.inputs, strict=True)
        )
        # Concatenated, the two products in S′ take one pass over the scores.
        query_pair = torch.cat([query_tangent * self.scale, query], -1)
        key_pair, width = torch.cat([key, key_tangent], -1), key.shape[-1]
        output_tangent = torch.empty_like(self.output)
        query_term, key_term, value_term = terms = [torch.zeros_like(t) for t in self.inputs]
        for block in self.blocks:
            queries, keys = block.read_queries(query_pair), block.read_keys(key_pair)
            q_tangent, q = queries[..., :width], queries[..., width:]
            k, k_tangent = keys[..., :width], keys[..., width:]
            v, v_tangent = block.read_keys(value), block.read_keys(value_tangent)
            p = block.compute_probabilities(query, key)
            p_tangent = compute_softmax_vjp(queries @ keys.mT, p, -1)
            dropped_tangent = block.drop(p_tangent)
            o_tangent = (dropped_tangent @ v).baddbmm_(block.drop(p), v_tangent)
            block.write_queries(output_tangent, o_tangent)
            if not self.include_second_order:
                continue
            g = block.read_queries(self.cotangent)
            block.read_keys(value_term).baddbmm_(dropped_tangent.mT, g)
            a = block.drop(g @ v.mT).sub_(block.read_queries(self.row_sums))
            a_tangent = block.drop(g @ v_tangent.mT).sub_((g * o_tangent).sum(-1, keepdim=True))
            b_tangent = a_tangent.mul_(p).addcmul_(p_tangent, a)
            b = a.mul_(p)
            block.write_queries(query_term, (b_tangent @ k).baddbmm_(b, k_tangent))
            block.read_keys(key_term).baddbmm_(b_tangent.mT, q).baddbmm_(b.mT, q_tangent)
            del p, p_tangent, dropped_tangent, a, a_tangent, b, b_tangent
        if self.include_second_order:
            self._terms = self._select_terms(terms, self.needs_input_grad)
        return output_tangent

    def hvp(self, output_tangent: Tensor, *tangents: Any) -> OptionalTensors:
        return vars(self).pop("_terms")


def attention(
    dispatcher: RuleDispatcher,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    score_count = query.shape[:-1].numel() * key.shape[-2]
    if not dispatcher.should_apply(score_count):
        return NotImplemented
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    if (
        query.ndim == key.ndim == value.ndim in (3, 4)
        and key.shape[:-1] == value.shape[:-1]
        and query.shape[: -3 if enable_gqa else -2] == key.shape[: -3 if enable_gqa else -2]
        and (attn_mask is None or not (attn_mask.requires_grad or is_causal))
        and dispatcher.should_apply(score_count, _MIN_SCORE_COUNT)
        and dispatcher.should_apply(key.shape[-2], _MIN_KEY_COUNT)
    ):
        inputs = [t if t.ndim == 4 else t[None] for t in (query, key, value)]
        mask = None if attn_mask is None else prepare_mask(dispatcher, attn_mask)
        blocks = AttentionBlocks(dispatcher, inputs[0], inputs[1], mask, is_causal, dropout_p)
        output = dispatcher.apply(Attention(blocks, scale), *inputs, dtype=dispatcher.matmul_dtype)
        if mask is not None and mask.empty_rows is not None:
            output = output.masked_fill(mask.empty_rows, 0)
        return output if query.ndim == 4 else output[0]
    query, key, value = (t.to(dispatcher.matmul_dtype) for t in (query, key, value))
    if enable_gqa:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    # Contiguous keys need no further copy to be transposed.
    scores = (query * scale).contiguous() @ key.contiguous().mT
    if is_causal:
        attn_mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, -math.inf)
        scores = scores + attn_mask
    rule = Softmax(-1, is_masked=attn_mask is not None)
    return F.dropout(dispatcher.apply(rule, scores, dtype=value.dtype), dropout_p) @ value
