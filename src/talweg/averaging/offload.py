"""Updating an average on the CPU from CUDA weights without blocking the training loop."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

import torch
from torch import Tensor

from talweg.memory import count_bytes


class OffloadWorker:
    """Runs one update at a time in a background thread."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="talweg-offload")
        self._pending: Future[None] | None = None

    def submit(self, tensors: Sequence[Tensor], update: Callable[[list[Tensor]], None]) -> None:
        """Call `update` with CPU copies of the values that `tensors` have now."""
        self.wait()
        indices_by_device = defaultdict(list)
        for index, tensor in enumerate(tensors):
            indices_by_device[tensor.device].append(index)
        copies: dict[int, Tensor] = {}
        events = []
        for device, indices in indices_by_device.items():
            device_copies, event = _start_transfer([tensors[index] for index in indices], device)
            copies.update(zip(indices, device_copies, strict=True))
            events.append(event)

        def run_update() -> None:
            for event in filter(None, events):
                event.synchronize()
            update([copies.pop(index) for index in sorted(copies)])

        self._pending = self._executor.submit(run_update)

    def wait(self) -> None:
        """Block until the pending update is complete, and raise its exception if it failed."""
        if self._pending:
            pending, self._pending = self._pending, None
            pending.result()


def _start_transfer(
    tensors: list[Tensor], device: torch.device
) -> tuple[list[Tensor], torch.cuda.Event | None]:
    """Return copies in page-locked memory, and the event after which they are complete."""
    if device.type != "cuda":
        return [tensor.to("cpu", copy=True) for tensor in tensors], None
    stream = torch.cuda.current_stream(device)
    # A transfer on another stream would race with the next write to the weights, so it needs a
    # copy on the device. Without memory for that, training waits for the transfer instead.
    if count_bytes(tensors) <= _get_unreserved_memory(device) // 2:
        training_stream, stream = stream, _get_transfer_stream(device)
        # Blocks of the transfer stream's pool do not fragment the training stream's, and the
        # allocator releases them before it reports that the device is out of memory.
        with torch.cuda.stream(stream):
            staged = [torch.empty_like(tensor) for tensor in tensors]
        training_stream.wait_stream(stream)
        for target, tensor in zip(staged, tensors, strict=True):
            target.copy_(tensor)
        stream.wait_stream(training_stream)
        tensors = staged
    with torch.cuda.stream(stream):
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    return copies, stream.record_event(torch.cuda.Event(blocking=True))


def _get_unreserved_memory(device: torch.device) -> int:
    """Exclude the allocator's cached blocks, which the next training step reuses."""
    return torch.cuda.mem_get_info(device)[0]


@cache
def _get_transfer_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
