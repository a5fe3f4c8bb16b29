"""Matrix products that accumulate in place."""

import torch
from torch import Tensor

from talweg._torch_compat import HAS_ONEDNN_LINEAR, run_onednn_linear
from talweg.hvp.parameters import Accumulator

# Torch multiplies float32 matrices with MKL, which does not use AVX-512 on AMD processors and
# takes twice as long there as oneDNN.
_USE_ONEDNN = HAS_ONEDNN_LINEAR and torch.backends.cpu.get_cpu_capability() == "AVX512"
_MIN_ONEDNN_MULTIPLICATIONS = 1 << 22


def add_matmul(
    total: Tensor | None,
    left: Tensor,
    right: Tensor,
    bias: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """Return total + scale·left·right in the storage of `total`, or else left·right + bias."""
    if (
        _USE_ONEDNN
        and left.is_cpu
        and left.dtype == torch.float32
        and left.numel() * right.shape[1] >= _MIN_ONEDNN_MULTIPLICATIONS
    ):
        # oneDNN reads its right factor in either order, and its left factor only by rows.
        right = right if right.T.is_contiguous() else right.contiguous()
        product = run_onednn_linear(left.contiguous(), right.T)
        if total is None:
            return product if bias is None else product.add_(bias)
        return total.add_(product, alpha=scale)
    if total is None:
        return left @ right if bias is None else torch.addmm(bias, left, right)
    if total.dtype != left.dtype:
        return total.add_(left @ right, alpha=scale)
    return total.addmm_(left, right, alpha=scale)


def add_weight_term(
    accumulator: Accumulator | None, total: Tensor | None, left: Tensor, right: Tensor
) -> Tensor | None:
    """Add left·right to the accumulator's buffer if it has one, and otherwise to `total`."""
    if accumulator is None or accumulator.buffer is None:
        return add_matmul(total, left, right)
    add_matmul(accumulator.buffer, left, right, scale=accumulator.scale)
    return total
