"""How the vectors that users hold are divided among the ranks for a solver."""

from collections.abc import Sequence

from torch import Tensor

from talweg.distributed.communicator import Communicator
from talweg.linalg.operator import VectorShard


class VectorLayout:
    """Users and solvers hold full vectors on every rank."""

    def __init__(self, communicator: Communicator, dimension: int) -> None:
        self._communicator, self._dimension = communicator, dimension
        self.size = dimension
        """The length of a solver's vector on this rank."""
        self.shard: VectorShard | None = None

    def _set_spans(self, spans: list[slice]) -> None:
        communicator = self._communicator
        self.size = sum(span.stop - span.start for span in spans)
        self.shard = VectorShard(
            spans, self._dimension, communicator.all_reduce_sum, communicator.all_reduce_min
        )

    def scatter(self, vectors: Tensor) -> Tensor:
        """Convert a user's vectors to a solver's."""
        return vectors

    def gather(self, vectors: Tensor) -> Tensor:
        """Convert a solver's vectors to a user's."""
        return vectors

    def reduce(self, partial_sum: Tensor) -> Tensor:
        """Return the sum of every rank's `partial_sum`, as a solver's vector."""
        return self._communicator.all_reduce_sum(partial_sum)

    def get_local_length(self, span: slice) -> int:
        """Return how many entries of that span of a user's vector the solver has on this rank."""
        return span.stop - span.start


class SplitLayout(VectorLayout):
    """Users hold full vectors, and each rank's solver holds one span of them."""

    def __init__(self, communicator: Communicator, dimension: int) -> None:
        super().__init__(communicator, dimension)
        self._span = communicator.get_local_span(dimension)
        self._set_spans([self._span])

    def scatter(self, vectors: Tensor) -> Tensor:
        return vectors[self._span]

    def gather(self, vectors: Tensor) -> Tensor:
        return self._communicator.all_gather_rows(vectors, self._dimension)

    def reduce(self, partial_sum: Tensor) -> Tensor:
        return self._communicator.reduce_scatter_sum(partial_sum)

    def get_local_length(self, span: slice) -> int:
        return max(min(span.stop, self._span.stop) - max(span.start, self._span.start), 0)


class ShardedLayout(VectorLayout):
    """Users and solvers hold this rank's rows of each FSDP2 parameter."""

    def __init__(self, communicator: Communicator, parameters: Sequence[Tensor]) -> None:
        super().__init__(communicator, sum(parameter.numel() for parameter in parameters))
        spans, start = [], 0
        for parameter in parameters:
            rows, width = communicator.get_local_span(len(parameter)), parameter.shape[1:].numel()
            spans.append(slice(start + rows.start * width, start + rows.stop * width))
            start += parameter.numel()
        self._set_spans(spans)

    def reduce(self, partial_sum: Tensor) -> Tensor:
        """The backward pass has already reduce-scattered it."""
        return partial_sum
