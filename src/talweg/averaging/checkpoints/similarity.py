"""How far apart checkpoints are, estimated from a sample of each weight matrix."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from talweg.averaging.checkpoints.history import TensorHistory, is_continuous

# Independent initialisations correlate near 0, and consecutive checkpoints of one run near 1.
UNRELATED = 0.3
_SAMPLE_SIZE = 2048


def compute_correlations(histories: Iterable[TensorHistory], checkpoint_count: int) -> Tensor:
    """Return the correlation of each pair of checkpoints, over their trained weight matrices."""
    correlations, sizes = [], []
    for size, samples in _sample_trained_matrices(histories):
        correlation = torch.corrcoef(samples)
        # The correlation of a matrix that is still zero is undefined.
        if correlation.isfinite().all():
            correlations.append(correlation)
            sizes.append(size)
    # A single layer has no hidden units that another initialisation would permute.
    if len(sizes) < 2:
        return torch.ones(checkpoint_count, checkpoint_count)
    stacked = torch.stack(correlations)
    mean = torch.tensordot(torch.tensor(sizes) / sum(sizes), stacked, dims=1)
    # One large pretrained embedding would otherwise hide that all other layers are unrelated.
    return torch.minimum(mean, stacked.quantile(0.5, dim=0))


def find_connected_checkpoints(correlation: Tensor, index: int) -> list[int]:
    """Return checkpoint `index`, and all that a chain of correlated checkpoints links to it."""
    is_linked = correlation > UNRELATED
    is_reached = torch.arange(len(is_linked)) == index
    for _ in range(len(is_linked)):
        is_reached |= is_linked[is_reached].any(0)
    return is_reached.nonzero().flatten().tolist()


def compute_variance_loss(
    histories: Iterable[TensorHistory], coefficients: Sequence[float]
) -> float:
    """Return the fraction of the activations' variance that averaging the weights removes.

    For isotropic inputs, a layer's output variance is proportional to ‖W‖². The mean of the
    weights has a smaller norm than the checkpoints have on average, and the ratios multiply.
    """
    weights, log_ratio = torch.tensor(coefficients), 0.0
    for _, samples in _sample_trained_matrices(histories):
        ratio = (weights @ samples).square().sum() / (weights @ samples.square().sum(1))
        if ratio.isfinite():
            log_ratio += float(ratio.log())
    return -math.expm1(log_ratio)


def _sample_trained_matrices(histories: Iterable[TensorHistory]) -> Iterator[tuple[int, Tensor]]:
    """Yield each matrix's size and samples, with one row for each checkpoint."""
    for history in histories:
        shape, size = history.newest.shape, math.prod(history.newest.shape)
        if len(shape) < 2 or size < 2 or not is_continuous(history.newest.dtype):
            continue
        if any(tensor.shape != shape or tensor.is_sparse for tensor in history.tensors):
            continue
        samples = torch.stack([_sample_matrix(tensor.read()) for tensor in history.tensors])
        # Frozen weights would hide a difference in the trained ones.
        if not (samples == samples[0]).all():
            yield size, samples


def _sample_matrix(tensor: Tensor) -> Tensor:
    """Use the middle rows, because an embedding's first and last rows are often never trained."""
    row_size = tensor.numel() // len(tensor)
    row_count = min(math.ceil(_SAMPLE_SIZE / row_size), len(tensor))
    rows = tensor.narrow(0, (len(tensor) - row_count) // 2, row_count)
    return rows.flatten()[:_SAMPLE_SIZE].real.to(torch.float32, copy=True)
