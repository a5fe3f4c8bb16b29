"""A symmetric matrix defined by its matvec, and operations on its vectors."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from talweg.memory import allocate_tensor

# A float32 dot product of 8e7 terms has a relative error of 2e-3; in chunks of this size, 1e-6.
_CHUNK_SIZE = 1 << 18
# An accelerator sums in parallel, which is more accurate, and pays for each kernel launch.
_ACCELERATOR_CHUNK_SIZE = 1 << 22

Matvec = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class VectorShard:
    """The part of each vector that one process holds."""

    spans: Sequence[slice]
    """The indices of its entries in the full vector, in order."""
    dimension: int
    all_reduce_sum: Callable[[Tensor], Tensor]
    """Sums a tensor over the processes."""
    all_reduce_min: Callable[[float], float]
    """The minimum of a number over the processes."""


@dataclass(frozen=True)
class Approximation:
    """A cheaper, less accurate matvec Ã. It may be slightly nonlinear and asymmetric."""

    matvec: Matvec
    precision: str
    method: str
    relative_error: float
    """A prior for ‖Ãv − Av‖/‖Av‖: about 1e-2 for bfloat16, and 1e-3 for TF32."""
    relative_cost: float = 0.5
    """Its time over that of the operator's own matvec."""
    switch_cost: float = 2.0
    """Of a switch to or from the operator's own matvec, in units of that. It may rebuild graphs."""


@dataclass(frozen=True)
class LinearOperator:
    """`matvec` maps a vector of length `size` to a new one, which the caller may overwrite."""

    matvec: Matvec
    size: int
    dtype: torch.dtype
    device: torch.device
    _: KW_ONLY
    memory: float = math.inf
    """The bytes on `device` that a solver's vectors may occupy."""
    shard: VectorShard | None = None
    precision: str = "highest"
    method: str = "exact"
    relative_error: float = 0.0
    """The noise of `matvec` beyond the rounding of `dtype`, as in `Approximation`."""
    approximations: Sequence[Approximation] = ()
    """Cheapest first. A solver switches between matvecs once, unless an approximation fails."""
    is_approximation_requested: bool = False
    """Whether solvers use `approximations` even where they predict no saving."""

    @classmethod
    def from_dense(cls, dense: Tensor) -> "LinearOperator":
        return cls(dense.mv, len(dense), dense.dtype, dense.device)

    def wrap_matvecs(self, wrap: Callable[[Matvec], Matvec]) -> "LinearOperator":
        """Return a copy with `wrap` applied to `matvec` and to that of each approximation."""
        approximations = [
            dataclasses.replace(each, matvec=wrap(each.matvec)) for each in self.approximations
        ]
        return dataclasses.replace(self, matvec=wrap(self.matvec), approximations=approximations)

    def with_approximation(self, approximation: Approximation) -> "LinearOperator":
        """Return the operator whose own matvec is that of `approximation`."""
        return dataclasses.replace(
            self,
            matvec=approximation.matvec,
            precision=approximation.precision,
            method=approximation.method,
            relative_error=approximation.relative_error,
            approximations=(),
            is_approximation_requested=False,
        )

    @property
    def dimension(self) -> int:
        return self.shard.dimension if self.shard else self.size

    @property
    def machine_epsilon(self) -> float:
        return torch.finfo(self.dtype).eps

    @property
    def vector_bytes(self) -> int:
        return max(self.size, 1) * self.dtype.itemsize

    def count_affordable_vectors(self, max_count: int) -> int:
        """How many vectors fit in `memory` on every process, up to `max_count`."""
        return int(self.all_reduce_min(min(max(self.memory, 0) / self.vector_bytes, max_count)))

    def allocate_vector(self) -> Tensor:
        return allocate_tensor((self.size,), self.dtype, self.device)

    def to_tensor(self, array: ArrayLike) -> Tensor:
        # The cast precedes the transfer, because MPS has no float64.
        return torch.as_tensor(array, dtype=self.dtype, device="cpu").to(self.device)

    def all_reduce_sum(self, partial: Tensor) -> Tensor:
        return self.shard.all_reduce_sum(partial) if self.shard else partial

    def all_reduce_min(self, number: float) -> float:
        return self.shard.all_reduce_min(number) if self.shard else number

    def inner(self, rows: Tensor, vector: Tensor) -> Tensor:
        """The inner product of `vector` with another, or with each of several rows."""
        return self.all_reduce_sum(self.local_inner(rows, vector))

    def local_inner(self, rows: Tensor, vector: Tensor) -> Tensor:
        chunk_size = _CHUNK_SIZE if vector.is_cpu else _ACCELERATOR_CHUNK_SIZE
        if self.size <= chunk_size:
            return rows @ vector
        chunks = zip(rows.split(chunk_size, -1), vector.split(chunk_size), strict=True)
        return torch.stack([left @ right for left, right in chunks]).sum(0)

    def norm(self, vector: Tensor) -> Tensor:
        return self.inner(vector, vector).sqrt()

    def sample_normal(self, generator: torch.Generator) -> Tensor:
        """A standard normal vector: identical for every sharding."""
        seeds = torch.randint(
            1 << 62, (math.ceil(self.dimension / _CHUNK_SIZE),), generator=generator
        )
        chunk_generator = torch.Generator(self.device)
        vector = self.allocate_vector()
        buffer = vector.new_empty(min(_CHUNK_SIZE, self.dimension), dtype=torch.float32)
        offset = 0
        for span in self.shard.spans if self.shard else [slice(0, self.size)]:
            for start in range(span.start - span.start % _CHUNK_SIZE, span.stop, _CHUNK_SIZE):
                chunk_generator.manual_seed(int(seeds[start // _CHUNK_SIZE]))
                length = min(_CHUNK_SIZE, self.dimension - start)
                chunk = buffer[:length].normal_(generator=chunk_generator)
                local = chunk[max(span.start - start, 0) : span.stop - start]
                vector[offset : offset + len(local)] = local
                offset += len(local)
        return vector


def create_generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)
