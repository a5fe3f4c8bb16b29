"""Free memory, tensor sizes, and the budget that caches and solvers share."""

import ctypes
import mmap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from torch import Tensor

# An HVP's input, its output, and the terms that autograd returns separately.
_WORKSPACE_VECTOR_COUNT = 3
# What a solver cannot do without, the HVP's input and output included.
_MIN_VECTOR_COUNT = 5
# The rest is lost to fragmentation.
_USABLE_FRACTION = 0.9
_CGROUP = Path("/sys/fs/cgroup")
# From this size on, glibc maps each allocation anew, and every page of it faults.
MIN_MAPPED_BYTES = 1 << 25
_FENCE_CHUNK_BYTES, _MAX_FENCE_BYTES = 1 << 21, 1 << 28


def get_free_memory(device: torch.device) -> int:
    """Bytes that new tensors on `device` can take."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free: int = psutil.virtual_memory().available
    # In a container, the host's figure is not the one that gets a process killed.
    limit_file = _CGROUP / "memory.max"
    if limit_file.exists() and (limit := limit_file.read_text().strip()) != "max":
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        free = min(free, int(limit) - int(usage["anon"]))
    return free


@dataclass(frozen=True)
class MemoryBudget:
    """Divides a device's memory between cached graphs, cached batches and a solver's vectors."""

    cache_bytes: float
    """For everything that is kept between two HVPs."""
    peak_graph_bytes: float
    """For the graph of one batch, which has to exist even if it is not kept."""

    @classmethod
    def measure(
        cls, device: torch.device, vector_bytes: int, requested_bytes: float | None = None
    ) -> "MemoryBudget":
        """`requested_bytes` defaults to half of the free memory of `device`."""
        free_bytes = get_free_memory(device)
        total = free_bytes / 2 if requested_bytes is None else requested_bytes
        return cls(
            total - _WORKSPACE_VECTOR_COUNT * vector_bytes,
            _USABLE_FRACTION * free_bytes - _MIN_VECTOR_COUNT * vector_bytes,
        )

    @property
    def batch_bytes(self) -> float:
        """For materialized or concatenated batches."""
        return self.cache_bytes / 4

    def get_graph_cache_bytes(self, solver_bytes: float) -> float:
        """Return the bytes left for cached graphs if a solver requests `solver_bytes`."""
        return self.cache_bytes - min(solver_bytes, self.cache_bytes / 2)


def allocate_tensor(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, in huge pages on Linux, whose first write takes a sixth of the time."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    is_mapped = type(tensor) is Tensor and tensor.is_cpu and tensor.nbytes >= MIN_MAPPED_BYTES
    if is_mapped and hasattr(mmap, "MADV_HUGEPAGE"):
        offset = -tensor.data_ptr() % mmap.PAGESIZE
        address, size = tensor.data_ptr() + offset, tensor.nbytes - offset
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE
        )
    return tensor


def allocate_heap_fence(size: int) -> Tensor | None:
    """A tensor that lies above about `size` bytes of free heap. Neither is touched.

    glibc hands the top of its heap back to the system whenever enough of it is free. Without a
    fence each HVP faults its temporaries in again, which takes a quarter of its time.
    """
    count = min(size, _MAX_FENCE_BYTES) // _FENCE_CHUNK_BYTES
    chunks = [
        torch.empty(_FENCE_CHUNK_BYTES, dtype=torch.uint8, device="cpu") for _ in range(count)
    ]
    return max(chunks, key=Tensor.data_ptr, default=None)


def count_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(t.numel() * t.element_size() for t in tensors if t.layout == torch.strided)


def format_gigabytes(size: float) -> str:
    return f"{size / 1e9:.3g} GB"
