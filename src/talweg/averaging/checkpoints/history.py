"""One tensor across several checkpoints, and its weighted mean."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from talweg.errors import InputError, NonFiniteError
from talweg.storage.checkpoints import Checkpoint, LazyTensor
from talweg.storage.checkpoints.base import view_as_bytes
from talweg.storage.checkpoints.names import format_names, map_unwrapped_names

# Half-precision values are converted in chunks of this size, which stay in the CPU's cache.
_CHUNK_SIZE = 1 << 18
_ARCHITECTURE_HINT = "Checkpoints to average must come from one architecture."


class MismatchError(InputError):
    """The checkpoints' tensors differ in name, shape or kind of dtype."""


@dataclass(frozen=True)
class TensorHistory:
    """One tensor in each checkpoint, oldest first."""

    name: str
    sources: Sequence[str]
    tensors: Sequence[LazyTensor]

    @property
    def newest(self) -> LazyTensor:
        return self.tensors[-1]

    def is_constant(self) -> bool:
        if any(tensor.shape != self.newest.shape for tensor in self.tensors):
            return False
        newest = _read_for_comparison(self.newest)
        return all(
            all(map(torch.equal, _read_for_comparison(tensor), newest))
            for tensor in self.tensors[:-1]
        )

    def create_mean(self, coefficients: Sequence[float]) -> LazyTensor:
        """Return the lazy mean, or the newest value of a counter or an index."""
        if not is_continuous(self.newest.dtype):
            return self.newest
        if self.newest.is_sparse:
            if not self.is_constant():
                raise InputError(
                    f"{self.sources[-1]} has {self.name!r} as a sparse tensor that differs between "
                    "the checkpoints. Save it as a dense tensor."
                )
            return self.newest
        read = partial(self._compute_mean, coefficients)
        return LazyTensor(self.newest.shape, self.newest.dtype, read)

    def create_non_finite_error(self, source: str) -> NonFiniteError:
        return NonFiniteError(f"{source} has a NaN or an infinity in {self.name!r}. Leave it out.")

    def _compute_mean(self, coefficients: Sequence[float]) -> Tensor:
        dtype = torch.promote_types(self.newest.dtype, torch.float32)
        # Negative coefficients go last, so that the running total stays positive.
        (first, total), *terms = sorted(
            zip(self.tensors, coefficients, strict=True), key=lambda term: term[1] <= 0
        )
        mean = _copy_tensor(first.read(), dtype)
        for tensor, coefficient in terms:
            total += coefficient
            _lerp_in_place(mean, tensor.read(), coefficient / total)
        if not mean.sum().isfinite():
            self._restore_infinities(mean)
        return mean if dtype == self.newest.dtype else _copy_tensor(mean, self.newest.dtype)

    def _restore_infinities(self, mean: Tensor) -> None:
        """An infinity at the same index of every checkpoint is a mask. Any other one raises."""
        newest = self.newest.read()
        for source, lazy_tensor in zip(self.sources, self.tensors, strict=True):
            tensor = lazy_tensor.read()
            is_valid = tensor.isfinite() & newest.isfinite() | (tensor == newest)
            if not is_valid.all():
                is_source_finite = tensor[~is_valid].isfinite().all()
                raise self.create_non_finite_error(self.sources[-1] if is_source_finite else source)
        torch.where(newest.isinf(), newest.to(mean.dtype), mean, out=mean)


def _read_for_comparison(lazy_tensor: LazyTensor) -> list[Tensor]:
    """`torch.equal` supports neither sparse tensors nor floats of 8 bits or fewer."""
    tensor = lazy_tensor.read()
    if lazy_tensor.is_sparse:
        coalesced = tensor.to_sparse_coo().coalesce()
        return [coalesced.indices(), coalesced.values()]
    is_narrow_float = tensor.is_floating_point() and tensor.itemsize == 1
    return [view_as_bytes(tensor) if is_narrow_float else tensor]


def _copy_tensor(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """NumPy allocates it: NumPy requests huge pages, and torch's alignment fragments the heap."""
    memory = torch.from_numpy(np.empty(max(tensor.numel(), 1) * dtype.itemsize, np.uint8))
    return memory.view(dtype)[: tensor.numel()].view(tensor.shape).copy_(tensor)


def _lerp_in_place(mean: Tensor, sample: Tensor, weight: float) -> None:
    """Unlike a sum, a running mean reproduces a frozen tensor bit for bit."""
    if sample.dtype == mean.dtype:
        mean.lerp_(sample, weight)
        return
    for mean_chunk, sample_chunk in zip(
        mean.view(-1).split(_CHUNK_SIZE), sample.flatten().split(_CHUNK_SIZE), strict=True
    ):
        mean_chunk.lerp_(sample_chunk.to(mean.dtype), weight)


def is_continuous(dtype: torch.dtype) -> bool:
    """Integers count or index, and 8-bit floats are meaningless without their scales."""
    return (dtype.is_floating_point or dtype.is_complex) and dtype.itemsize > 1


def collect_tensor_histories(checkpoints: Sequence[Checkpoint]) -> dict[str, TensorHistory]:
    """Align the checkpoints' selected tensors, under the names of the newest checkpoint."""
    newest = checkpoints[-1]
    name_maps = [map_unwrapped_names(checkpoint.tensors) for checkpoint in checkpoints]
    for checkpoint, names in zip(checkpoints, name_maps, strict=True):
        for owner, other, unmatched in (
            (newest, checkpoint, name_maps[-1].keys() - names.keys()),
            (checkpoint, newest, names.keys() - name_maps[-1].keys()),
        ):
            if unmatched:
                raise MismatchError(
                    f"{owner.name} has {format_names(sorted(unmatched))}, but {other.name} has "
                    f"not.\n{_ARCHITECTURE_HINT}"
                )
    sources = [checkpoint.name for checkpoint in checkpoints]
    return {
        stored_name: TensorHistory(
            stored_name,
            sources,
            [c.tensors[names[name]] for c, names in zip(checkpoints, name_maps, strict=True)],
        )
        for name, stored_name in name_maps[-1].items()
    }


def check_compatible(histories: Iterable[TensorHistory]) -> None:
    """Raise unless each tensor keeps its shape, and is continuous in all checkpoints or none."""
    for history in histories:
        newest = history.newest
        for source, tensor in zip(history.sources, history.tensors, strict=True):
            if tensor.shape != newest.shape:
                expected, actual = str(newest.shape), str(tensor.shape)
            elif is_continuous(tensor.dtype) != is_continuous(newest.dtype):
                expected, actual = str(newest.dtype), str(tensor.dtype)
            else:
                continue
            raise MismatchError(
                f"{history.sources[-1]} has {history.name!r} as {expected}, but {source} has it as "
                f"{actual}.\n{_ARCHITECTURE_HINT}"
            )
