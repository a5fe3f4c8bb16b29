"""Sums over the linearizations of all batches, of which those that fit stay in memory."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from talweg.distributed.communicator import Communicator
from talweg.hvp.backend import Batch, HVPBackend, Linearization
from talweg.hvp.numerics import scale_loss

# The allocator leaves gaps between a graph's tensors.
_FRAGMENTATION_FACTOR = 1.25
# For a larger graph, traversing it takes a negligible part of the time of building it.
_MIN_MEASURED_BYTES = 1 << 28


class GraphCache:
    """Keeps the linearizations that fit in `capacity_bytes`, and rebuilds the others in each pass.

    The ranks of `model_group` keep the same ones, since building one communicates.
    """

    def __init__(
        self,
        backend: HVPBackend,
        batches: Sequence[Any],
        capacity_bytes: float,
        model_group: Communicator,
    ) -> None:
        self.backend, self._batches = backend, batches
        self._capacity_bytes, self._model_group = capacity_bytes, model_group
        self.linearizations: dict[int, Linearization] = {}
        self.size_bytes = self.largest_graph_bytes = 0
        losses, self.weights, self.is_sum = [], [], False
        for index in range(len(batches)):
            linearization = self._linearize(index)
            self.try_insert(index, linearization)
            losses.append(linearization.loss.detach())
            self.weights.append(linearization.weight)
            self.is_sum |= linearization.is_sum
            del linearization
        self.weighted_losses = list(map(scale_loss, losses, self.weights))

    @property
    def is_complete(self) -> bool:
        return len(self.linearizations) == len(self._batches)

    def _linearize(self, index: int) -> Linearization:
        return self.backend.linearize(Batch(self._batches[index], index))

    def try_insert(self, index: int, linearization: Linearization) -> None:
        size, count = linearization.size_bytes, len(self._batches)
        is_tight = count > 1 and (count + 1) * size > self._capacity_bytes
        if is_tight or size >= _MIN_MEASURED_BYTES:
            size = min(size, int(_FRAGMENTATION_FACTOR * linearization.measure_retained_bytes()))
        self.largest_graph_bytes = max(self.largest_graph_bytes, size)
        # One graph at a time has to exist anyway, so that of a single batch is always kept. Beside
        # the kept ones there must be room for one more, and for an HVP's temporaries.
        overflows = count > 1 and self.size_bytes + 2.5 * size > self._capacity_bytes
        if not self._model_group.all_reduce_max(overflows):
            self.linearizations[index] = linearization
            self.size_bytes += size

    def _visit(self, visit: Callable[[Linearization], None]) -> None:
        for index in range(len(self._batches)):
            visit(self.linearizations.get(index) or self._linearize(index))

    def add_gradient(self, out: Sequence[Tensor], scale: float) -> None:
        self._visit(lambda linearization: linearization.add_gradient(out, scale))

    def add_hvps(
        self, tangents: Sequence[Sequence[Tensor]], out: Sequence[Sequence[Tensor]], scale: float
    ) -> None:
        """A linearization that is not kept is built once for all the vectors."""

        def add(linearization: Linearization) -> None:
            for parts, buffers in zip(tangents, out, strict=True):
                linearization.add_hvp(parts, buffers, scale)

        self._visit(add)
