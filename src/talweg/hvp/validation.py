"""Comparing the fused backend with autograd's double backward, on a small probe of a batch."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from talweg._pytree import collect_tensors, map_tensors
from talweg.errors import TalwegError
from talweg.hvp.backend import Batch, GraphTooLargeError, Linearization
from talweg.hvp.numerics import compute_norm, create_random_tensors, divide_norms, get_tolerance
from talweg.hvp.parameters import LeafParameters, ParameterRef, ParameterSubset
from talweg.memory import allocate_tensor
from talweg.objective.batches import PROBE_BATCH_SIZE, take_first_examples

_PROBE_LENGTH = 16
_MIN_SAMPLED_SIZE = 1 << 24
# Larger examples, such as photographs, are probed two at a time.
_MAX_SMALL_EXAMPLE_ELEMENTS = 1 << 14
# In elements. It keeps each window aligned for vector instructions.
_WINDOW_STRIDE = 64
# Where rounding moves an input of a ReLU across zero, two correct HVPs differ by up to this much.
# A wrong rule still differs after the weights are perturbed.
_MAX_KINK_ERROR, _PERTURBATION_SIZE, _PERTURBATION_COUNT = 0.2, 1e-3, 3

Linearize = Callable[[Batch], Linearization]


def verify_against_autograd(
    linearize: Linearize, linearize_reference: Linearize, leaves: LeafParameters, batch: Batch
) -> bool:
    """Return whether both give the same HVP on the smallest probe that the model accepts."""
    tangents = _create_tangents(leaves.variables)

    def compute_reference(probe: Batch) -> tuple[list[Tensor], float]:
        buffers = [allocate_tensor(t.shape, t.dtype, t.device).zero_() for t in tangents]
        linearize_reference(probe).add_hvp(tangents, buffers, 1.0)
        return buffers, compute_norm(buffers)

    for data in _iterate_probes(batch.data):
        probe, is_last = Batch(data, batch.index), data is batch.data
        try:
            buffers, norm = compute_reference(probe)
        except (TalwegError, GraphTooLargeError, torch.OutOfMemoryError):
            raise
        except Exception:  # The model may have a fixed length or batch size.
            if is_last:
                raise
            continue
        if is_last or 0 < norm < math.inf:
            break
    for attempt in range(1 + _PERTURBATION_COUNT):
        with perturb_parameters(leaves, attempt) if attempt else nullcontext():
            if attempt:
                buffers, norm = compute_reference(probe)
            linearize(probe).add_hvp(tangents, buffers, -1.0)
        error = divide_norms(compute_norm(buffers), norm)
        del buffers
        if error <= get_tolerance(leaves.dtype) or error > _MAX_KINK_ERROR:
            break
    return error <= get_tolerance(leaves.dtype)


def select_representatives(subset: ParameterSubset) -> ParameterSubset:
    """Return the variables to validate: in a large model, those of one block of each kind.

    The reference takes several parameter-sized vectors, however small the probe. The tangents
    still pass through every block.
    """
    if subset.size < _MIN_SAMPLED_SIZE:
        return subset
    representatives: dict[tuple[Any, ...], Sequence[ParameterRef]] = {}
    for group, shape in zip(subset.groups, subset.shapes, strict=True):
        roles = tuple((re.sub(r"\.\d+\.", ".", ref.name), type(ref.module)) for ref in group)
        representatives.setdefault((roles, shape), group)
    return ParameterSubset(subset.model, list(representatives.values()))


def _create_tangents(variables: list[Tensor]) -> list[Tensor]:
    """Return overlapping windows of one random tensor, which is far smaller than a vector."""
    largest = max(variables, key=Tensor.numel)
    size = largest.numel() + _WINDOW_STRIDE * len(variables)
    (values,) = create_random_tensors([largest.new_empty(size)], 0)
    return [
        values.narrow(0, _WINDOW_STRIDE * index, t.numel()).view(t.shape).to(t.device)
        for index, t in enumerate(variables)
    ]


def perturb_parameters(leaves: LeafParameters, seed: int) -> AbstractContextManager[None]:
    pairs = zip(leaves.variables, create_random_tensors(leaves.variables, seed), strict=True)
    return leaves.substitute_values(
        [noise.mul_(_PERTURBATION_SIZE).add_(1).mul_(leaf.data) for leaf, noise in pairs]
    )


def _iterate_probes(data: Any) -> Iterator[Any]:
    """Yield ever larger parts of a batch, and at last the batch itself."""
    tensors = [tensor for tensor in collect_tensors(data) if tensor.ndim]
    is_small = all(t.shape[1:].numel() <= _MAX_SMALL_EXAMPLE_ELEMENTS for t in tensors)
    examples = take_first_examples(data, PROBE_BATCH_SIZE if is_small else 2)
    sequences = [t for t in tensors if t.ndim == (3 if t.is_floating_point() else 2)]
    longest = max(sequences, key=lambda tensor: tensor.shape[1], default=None)
    if longest is not None and longest.shape[1] > 2 * _PROBE_LENGTH:
        yield _shorten_sequences(data, *longest.shape[:2])
    if examples is not data:
        yield examples
    yield data


def _shorten_sequences(data: Any, batch_size: int, length: int) -> Any:
    """Keep two examples at a few positions, preferring those where the first has a label."""

    def unflatten(tensor: Tensor) -> Tensor:
        is_flattened = tensor.shape[:1] == (batch_size * length,)
        return tensor.unflatten(0, (batch_size, length)) if is_flattened else tensor

    is_ignored = torch.zeros(length, dtype=torch.bool, device="cpu")
    for tensor in map(unflatten, collect_tensors(data)):
        if tensor.shape[1:] == (length,) and not tensor.is_floating_point():
            is_ignored |= (tensor[0] < 0).cpu()
    positions = is_ignored.argsort(stable=True)[:_PROBE_LENGTH].sort().values

    def shorten(original: Tensor) -> Tensor:
        tensor = unflatten(original)
        is_flattened, is_mask = tensor is not original, tensor.shape[-2:] == (length, length)
        tensor = tensor[:2] if tensor.shape[:1] == (batch_size,) else tensor
        dims = (-2, -1) if is_mask and tensor.ndim == 4 else (1,)
        for dim in dims if tensor.ndim > 1 else ():
            if tensor.shape[dim] == length:
                tensor = tensor.index_select(dim, positions.to(tensor.device))
        return tensor.flatten(0, 1) if is_flattened else tensor

    return map_tensors(shorten, data)
