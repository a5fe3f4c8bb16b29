"""Detecting that a model or its data have changed since their graphs were built."""

import hashlib
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from talweg._pytree import collect_tensors
from talweg._torch_compat import get_version
from talweg.distributed.shards import get_local_shard
from talweg.objective import Objective

_INTEGER_DTYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Smaller tensors are copied. A larger one is summed as a matrix by rows and by columns, so that a
# permutation changes its checksums. The width is prime, to avoid the tensor's own strides.
_MAX_COPIED_ELEMENTS, _CHECKSUM_WIDTH = 1 << 14, 1021
_SCALAR_TYPES = (bool, int, float, str, type(None))


class Fingerprint:
    """Includes checksums, since writing through `.data` leaves a tensor's version unchanged."""

    def __init__(self, objective: Objective) -> None:
        owners = [objective.model]
        if isinstance(objective.loss, nn.Module):
            owners.append(objective.loss)
        # In eval mode, measurements set the training flags themselves.
        ignored = () if objective.mode == "train" else ("training",)
        attributes = [
            pair
            for owner in owners
            for module in owner.modules()
            for pair in vars(module).items()
            if pair[0][0] != "_" and pair[0] not in ignored
        ]
        self._scalars = [pair for pair in attributes if isinstance(pair[1], _SCALAR_TYPES)]
        batches = objective.batches if isinstance(objective.batches, list | tuple) else ()
        parameters = list(objective.model.parameters())
        others = [*objective.model.buffers(), *collect_tensors(batches)]
        # Held, so that no other tensor reuses an identity.
        self._tensors = [*parameters, *others]
        self._versions = list(map(get_version, self._tensors))
        self._weight_checksums = _compute_checksums(parameters)
        self._checksums = [*self._weight_checksums, *_compute_checksums(others)]

    def matches(self, other: "Fingerprint") -> bool:
        return (
            (self._scalars, self._versions) == (other._scalars, other._versions)
            and all(map(operator.is_, self._tensors, other._tensors))
            and len(self._checksums) == len(other._checksums)
            and all(
                left.device == right.device and left.equal(right)
                for left, right in zip(self._checksums, other._checksums, strict=True)
            )
        )

    def compute_weight_digest(self) -> bytes:
        digest = hashlib.sha256()
        for checksums in self._weight_checksums:
            digest.update(checksums.cpu().numpy().tobytes())
        return digest.digest()


def _compute_checksums(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return one tensor for each device and element size."""
    groups: dict[Any, list[Tensor]] = {}
    for tensor in map(get_local_shard, tensors):
        if tensor.layout != torch.strided or tensor.itemsize not in _INTEGER_DTYPES:
            continue
        dtype = _INTEGER_DTYPES[tensor.itemsize]
        bits, group = tensor.reshape(-1).view(dtype), groups.setdefault((tensor.device, dtype), [])
        if len(bits) > _MAX_COPIED_ELEMENTS:
            length = len(bits) - len(bits) % _CHECKSUM_WIDTH
            matrix, bits = bits[:length].view(-1, _CHECKSUM_WIDTH), bits[length:]
            group += [matrix.sum(dim, dtype=dtype) for dim in (0, 1)]
        group.append(bits)
    return [torch.cat(group) for group in groups.values()]
