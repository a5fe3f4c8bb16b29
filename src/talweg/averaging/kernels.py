"""Multi-tensor operations whose conditions stay on the device, so the host never waits."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from talweg._torch_compat import compute_norms, foreach_copy, run_fused_sgd

# The number of elements that are cast or moved to another device at a time. On CUDA it is one
# full launch of a multi-tensor kernel: 320 blocks of 2**16 elements.
_CPU_BATCH_SIZE, _CUDA_BATCH_SIZE = 2**21, 320 * 2**16


def check_finite(vectors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Return a boolean scalar on `device`. Each vector is read once, and nothing is written."""
    reductions: list[Tensor] = []
    cuda_vectors = defaultdict(list)
    # In reverse order, so that the update starts with the vectors that are still in the cache.
    for vector in filter(Tensor.numel, reversed(vectors)):
        if vector.is_cuda:
            cuda_vectors[vector.device, vector.dtype].append(vector)
        elif vector.dtype == torch.float16:  # Its sum can overflow.
            reductions += (bound.to(device) for bound in vector.aminmax())
        else:
            reductions.append(vector.sum() if vector.device == device else vector.sum().to(device))
    for batch in cuda_vectors.values():
        reductions.append(_compute_l1_norms(batch).sum().to(device))
    if not reductions:
        return torch.ones((), dtype=torch.bool, device=device)
    if len(reductions) == 1 and cuda_vectors:
        return reductions[0] < math.inf
    return torch.stack(reductions).isfinite().all()


def _split_batches(
    means: Sequence[Tensor], samples: Sequence[Tensor], batch_size: int
) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    """Yield corresponding chunks of `means` and `samples`, at most `batch_size` elements a time."""
    batch: tuple[list[Tensor], list[Tensor]] = [], []
    numel = 0
    for pair in zip(means, samples, strict=True):
        # `split` costs more than the update of a small vector.
        chunks = (x.split(batch_size) if x.numel() > batch_size else [x] for x in pair)
        for mean, sample in zip(*chunks, strict=True):
            if numel + mean.numel() > batch_size:
                yield batch
                batch, numel = ([], []), 0
            batch[0].append(mean)
            batch[1].append(sample)
            numel += mean.numel()
    if numel:
        yield batch


class ConditionalLerp:
    """Applies m ← m + weight·(x − m) in place if `is_valid`, and otherwise changes nothing."""

    def __init__(self, weight: Tensor, is_valid: Tensor) -> None:
        self._weight, self._is_valid = weight, is_valid
        self._learning_rate = weight.neg().float()
        self._found_inf = is_valid.logical_not().float()

    def __call__(self, means: Sequence[Tensor], samples: Sequence[Tensor]) -> None:
        """`means` have one dtype and one device, and so have `samples`."""
        if (samples[0].dtype, samples[0].device) == (torch.float32, means[0].device):
            self._apply(means, samples)
            return
        batch_size = _CUDA_BATCH_SIZE if means[0].is_cuda else _CPU_BATCH_SIZE
        for mean_chunks, sample_chunks in _split_batches(means, samples, batch_size):
            converted = [torch.empty_like(chunk) for chunk in mean_chunks]
            foreach_copy(converted, sample_chunks)
            self._apply(mean_chunks, converted)
            del converted  # The next batch reuses its memory.

    def _apply(self, means: Sequence[Tensor], samples: Sequence[Tensor]) -> None:
        device = means[0].device
        if means[0].dtype == torch.float32 and device.type in ("cpu", "cuda"):
            _fused_lerp(means, samples, self._learning_rate.to(device), self._found_inf.to(device))
            return
        # The cast comes first, because MPS has no float64.
        weight, is_valid = self._weight.to(means[0].dtype).to(device), self._is_valid.to(device)
        for mean, sample in zip(means, samples, strict=True):
            mean.lerp_(torch.where(is_valid, sample, mean), weight)


def _compute_l1_norms(vectors: list[Tensor]) -> Tensor:
    dtype = torch.promote_types(vectors[0].dtype, torch.float32)
    return compute_norms(vectors, dtype, 1)


def _fused_lerp(
    means: Sequence[Tensor], samples: Sequence[Tensor], learning_rate: Tensor, found_inf: Tensor
) -> None:
    # With weight_decay=−1, SGD's m ← m − lr·(x + weight_decay·m) is a lerp by −lr. It is the only
    # multi-tensor kernel in torch that reads both its coefficient and a skip flag from the device.
    run_fused_sgd(
        tuple(means),
        tuple(samples),
        [],
        weight_decay=-1.0,
        lr=learning_rate,
        found_inf=found_inf,
        momentum=0.0,
        dampening=0.0,
        nesterov=False,
        maximize=False,
        is_first_step=False,
    )
