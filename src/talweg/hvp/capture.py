"""Replaying an HVP as a CUDA graph or a tape, where launching its kernels dominates its time."""

import functools
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from talweg._torch_compat import abort_cuda_capture
from talweg.hvp.numerics import compute_relative_error, get_tolerance
from talweg.hvp.tape import record_tape
from talweg.linalg.operator import Matvec
from talweg.memory import get_free_memory

logger = logging.getLogger("talweg")

# By device type: the HVPs that amortize a capture, and the bytes of a graph whose kernels run long
# enough to hide their launches.
_BREAK_EVEN_COUNTS = {"cuda": 4, "cpu": 24}
_MAX_GRAPH_BYTES = {"cuda": 2e9, "cpu": 3e7}
# Kernels select their algorithms and workspaces in their first call, which must not be captured.
_WARM_UP_COUNT = 2


class CaptureStream:
    """The stream on which graphs are built and used. Without CUDA it does nothing.

    A backward pass runs on the stream of its forward pass, and the default one cannot be captured.
    """

    def __init__(self, device: torch.device) -> None:
        self.stream = _get_side_stream(device) if device.type == "cuda" else None

    @contextmanager
    def activate(self) -> Iterator[None]:
        if self.stream is None:
            yield
            return
        outer = torch.cuda.current_stream(self.stream.device)
        self.stream.wait_stream(outer)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            outer.wait_stream(self.stream)


@functools.cache
def _get_side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each device, since freed memory is reused only on the stream that freed it."""
    return torch.cuda.Stream(device)


def should_capture(device: torch.device, graph_bytes: int) -> bool:
    return graph_bytes <= _MAX_GRAPH_BYTES.get(device.type, -1) and (
        device.type == "cpu" or graph_bytes <= get_free_memory(device) / 2
    )


class CapturedMatvec:
    """Captures a matvec once that is amortized, and replays it if it is right on another vector."""

    def __init__(self, device: torch.device) -> None:
        self._capture = capture_cuda_graph if device.type == "cuda" else record_tape
        self._break_even_count = self._countdown = _BREAK_EVEN_COUNTS[device.type]
        self._recording: tuple[Tensor, Callable[[], None], Tensor] | None = None
        self.is_verified = False

    def expect(self, matvec_count: int) -> None:
        """Capture early in a solve that is known to be long."""
        if matvec_count >= self._break_even_count:
            self._countdown = min(self._countdown, _WARM_UP_COUNT)

    def multiply(self, matvec: Matvec, vector: Tensor) -> Tensor:
        """Call it on the `CaptureStream`, with the same `matvec` each time."""
        if self._recording is None:
            self._countdown -= 1
            if self._countdown == 0 and (result := self._try_capture(matvec, vector)) is not None:
                return result
            return matvec(vector)
        if self.is_verified:
            return self.replay(vector)
        expected = matvec(vector)
        # Neither would reveal that the recording has kept a value which it should compute.
        if vector.any() and not vector.equal(self._captured_vector):
            self._verify(vector, expected)
        return expected

    def _try_capture(self, matvec: Matvec, vector: Tensor) -> Tensor | None:
        self._captured_vector, input_buffer = vector.clone(), vector.clone()
        try:
            run, output_buffer = self._capture(matvec, input_buffer)
        except RuntimeError as error:
            logger.info("The HVP is not replayed: %r", error)
            return None
        self._recording = input_buffer, run, output_buffer
        return output_buffer.clone()

    def replay(self, vector: Tensor) -> Tensor:
        assert self._recording is not None
        input_buffer, run, output_buffer = self._recording
        input_buffer.copy_(vector)
        run()
        return output_buffer.clone()

    def _verify(self, vector: Tensor, expected: Tensor) -> None:
        with suppress(RuntimeError, TypeError):
            error = compute_relative_error([self.replay(vector)], [expected])
            self.is_verified = error <= get_tolerance(expected.dtype)
        del self._captured_vector
        if not self.is_verified:
            logger.info("The HVP is not replayed: its recording gives another result.")
            self._recording = None


def _check_asynchronous(matvec: Matvec, vector: Tensor) -> None:
    """Raise if `matvec` waits for the device, which would invalidate a capture."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        # The mode is global, so "error" would also raise in the user's other threads.
        torch.cuda.set_sync_debug_mode("warn")
        try:
            matvec(vector)
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
    if any("called a synchronizing" in str(warning.message) for warning in caught):
        raise RuntimeError("An operation synchronizes with the host.")


def capture_cuda_graph(matvec: Matvec, input_buffer: Tensor) -> tuple[Callable[[], None], Tensor]:
    _check_asynchronous(matvec, input_buffer)
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    device_index = input_buffer.get_device()
    # A failed capture leaves the generator's state unusable for good, so it gets a copy.
    generator = torch.cuda.default_generators[device_index]
    state = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        # Not torch.cuda.graph, which empties the allocator's cache under the training loop.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            output_buffer = matvec(input_buffer)
        finally:
            try:
                graph.capture_end()
            except RuntimeError:
                abort_cuda_capture(device_index, pool)
                raise
    finally:
        generator.graphsafe_set_state(state)
    graph.replay()
    return graph.replay, output_buffer
