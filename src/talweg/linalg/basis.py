"""Storage for a solver's vectors: on the device, then on the host, then on disk."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from talweg.errors import CapacityError
from talweg.linalg.operator import LinearOperator
from talweg.memory import MIN_MAPPED_BYTES, allocate_tensor, format_gigabytes, get_free_memory

_HOST = torch.device("cpu")
# Rows are combined in chunks of columns, which bounds both the temporaries and the kernel launches.
_MIN_CHUNK_COLUMNS, _MAX_CHUNK_COUNT = 1 << 16, 256


class Basis:
    """`capacity` vectors, as the rows of one array that is stored in several blocks.

    `result_count` is the number of rows that `extract` will return.
    """

    def __init__(self, operator: LinearOperator, capacity: int, result_count: int = 0) -> None:
        self._operator = operator
        on_device = int(min(capacity, max(operator.memory, 0) / operator.vector_bytes))
        on_host = 0
        if on_device < capacity and operator.device != _HOST:
            on_host = min(
                capacity - on_device, get_free_memory(_HOST) // 2 // operator.vector_bytes
            )
        on_disk = capacity - on_device - on_host
        # A block of their own lets large results outlive the basis without a copy.
        is_separate = result_count <= on_device and operator.vector_bytes >= MIN_MAPPED_BYTES
        self._result_count = result_count if is_separate else 0
        row_counts = self._result_count, on_device - self._result_count, on_host
        self._blocks = [
            allocate_tensor((count, operator.size), operator.dtype, device)
            for count, device in zip(
                row_counts, (operator.device, operator.device, _HOST), strict=True
            )
            if count
        ]
        if on_disk:
            self._blocks.append(_allocate_memory_map(operator, on_disk))

    def __getitem__(self, index: int) -> Tensor:
        """One row, on the device that stores it."""
        return self._get_blocks(index, index + 1)[0][0]

    def _get_blocks(self, start: int, stop: int) -> list[Tensor]:
        """Rows `start:stop`, as one view for each block that holds some."""
        views = []
        for block in self._blocks:
            row_count = block.shape[0]
            if start < row_count and stop > 0:
                views.append(block[max(start, 0) : stop])
            start, stop = start - row_count, stop - row_count
        return views

    def store_normalized(self, index: int, vector: Tensor) -> Tensor:
        """Store `vector` over its norm as row `index`, and return the norm. May overwrite it."""
        row, norm = self[index], self._operator.norm(vector)
        divisor = norm.clamp_min(torch.finfo(norm.dtype).tiny)
        if row.device == vector.device:
            torch.div(vector, divisor, out=row)
        else:
            row.copy_(vector.div_(divisor))
        return norm

    def inner(self, vector: Tensor, start: int, stop: int) -> Tensor:
        """The inner products of `vector` with rows `start:stop`."""
        partials = [
            self._operator.local_inner(rows, vector.to(rows.device)).to(vector.device)
            for rows in self._get_blocks(start, stop)
        ]
        return self._operator.all_reduce_sum(_concatenate(partials))

    def subtract_rows(self, vector: Tensor, coefficients: Tensor, start: int) -> None:
        """Subtract `coefficients` @ the rows from index `start` from `vector`, in place."""
        blocks = self._get_blocks(start, start + coefficients.shape[0])
        for rows, part in zip(blocks, _split_like(coefficients, blocks), strict=True):
            if rows.device == vector.device:
                vector.addmv_(rows.T, part, alpha=-1)
            else:
                vector.sub_((part.to(rows.device) @ rows).to(vector.device))

    def project_out(self, vector: Tensor, start: int, stop: int) -> Tensor:
        """Subtract the projection on rows `start:stop` from `vector`. Returns its coefficients."""
        if start == stop:
            return vector.new_zeros(0)
        coefficients = self.inner(vector, start, stop)
        self.subtract_rows(vector, coefficients, start)
        return coefficients

    def combine(self, weights: NDArray[np.float64]) -> Tensor:
        """Return `weights` @ the first rows, on the device."""
        operator = self._operator
        result = allocate_tensor((len(weights), operator.size), operator.dtype, operator.device)
        for columns, combined in self._iterate_combinations(weights):
            result[:, columns] = combined
        return result

    def extract(self, weights: NDArray[np.float64]) -> Tensor:
        """As `combine`, but it may overwrite the basis."""
        if len(weights) != self._result_count:
            return self.combine(weights)
        self.rotate(weights)
        return self._blocks[0]

    def rotate(self, weights: NDArray[np.float64], first: int = 0) -> None:
        """Replace the rows from index `first` by `weights` @ those rows, in place."""
        blocks = self._get_blocks(first, first + len(weights))
        for columns, combined in self._iterate_combinations(weights, first):
            for rows, part in zip(blocks, _split_like(combined, blocks), strict=True):
                rows[:, columns] = part

    def _iterate_combinations(
        self, weights: NDArray[np.float64], first: int = 0
    ) -> Iterator[tuple[slice, Tensor]]:
        operator = self._operator
        blocks = self._get_blocks(first, first + weights.shape[1])
        matrices = _split_like(operator.to_tensor(np.ascontiguousarray(weights.T)), blocks)
        chunk_size = _MIN_CHUNK_COLUMNS  # On the CPU, its temporaries stay in the cache.
        if operator.device != _HOST:
            chunk_size = max(chunk_size, operator.size // _MAX_CHUNK_COUNT)
        for start in range(0, operator.size, chunk_size):
            columns = slice(start, start + chunk_size)
            parts = (rows[:, columns].to(operator.device) for rows in blocks)
            combined = matrices[0].T @ next(parts)
            for matrix, part in zip(matrices[1:], parts, strict=True):
                combined.addmm_(matrix.T, part)
            yield columns, combined


def _split_like(tensor: Tensor, blocks: list[Tensor]) -> Sequence[Tensor]:
    return [tensor] if len(blocks) == 1 else tensor.split([len(block) for block in blocks])


def _concatenate(parts: list[Tensor]) -> Tensor:
    """`torch.cat`, without the copy for one part."""
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _allocate_memory_map(operator: LinearOperator, row_count: int) -> Tensor:
    size = row_count * operator.vector_bytes
    if size > (free := shutil.disk_usage(tempfile.gettempdir()).free):
        raise CapacityError(
            f"The solver's vectors need {format_gigabytes(size)} of temporary files beyond the "
            f"memory budget, and {format_gigabytes(free)} is free. Request fewer steps or "
            "eigenpairs, use last_layers= or params=, or set TMPDIR to a larger disk."
        )
    # The file is unlinked, so its space is freed even if the process is killed.
    with tempfile.TemporaryFile() as file:
        mapped = np.memmap(
            file, dtype=np.uint8, mode="w+", shape=(row_count, operator.vector_bytes)
        )
    return torch.from_numpy(mapped).view(operator.dtype)[:, : operator.size]
