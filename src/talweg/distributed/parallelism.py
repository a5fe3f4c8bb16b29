"""One interface over replicated and FSDP2-sharded parameters."""

from collections.abc import Callable, Hashable, Sequence

from torch import Tensor, nn

from talweg.distributed.communicator import Communicator
from talweg.distributed.layout import ShardedLayout, SplitLayout, VectorLayout
from talweg.distributed.shards import is_sharded
from talweg.errors import InputError


class Parallelism:
    """One process, or ranks that each hold the full model."""

    def __init__(self, communicator: Communicator, parameters: Sequence[Tensor]) -> None:
        self.communicator, self._parameters = communicator, parameters
        self.model_group = Communicator(distributed=False)
        """The ranks that run each forward and backward pass in lockstep."""

    def create_layout(self, split: bool) -> VectorLayout:
        """With `split`, each rank's solver holds only a part of each vector."""
        is_split = split and self.communicator.world_size > 1
        dimension = sum(parameter.numel() for parameter in self._parameters)
        return (SplitLayout if is_split else VectorLayout)(self.communicator, dimension)

    def check_weights(self, compute_digest: Callable[[], Hashable]) -> None:
        """Raise unless the ranks hold one model."""
        communicator = self.communicator
        if communicator.world_size > 1 and (
            len(set(communicator.all_gather_object(compute_digest()))) > 1
        ):
            raise InputError(
                "The ranks hold different weights. To measure each rank's own model, pass "
                "Objective(..., distributed=False)."
            )


class ShardedParallelism(Parallelism):
    """FSDP2: each rank holds some rows of each parameter."""

    def __init__(self, communicator: Communicator, parameters: Sequence[Tensor]) -> None:
        super().__init__(communicator, parameters)
        self.model_group = communicator
        if not all(map(is_sharded, parameters)):
            raise InputError(
                "Some parameters of this FSDP2 model are not sharded. Call fully_shard on the "
                "root module too, or exclude them with params=."
            )

    def create_layout(self, split: bool) -> VectorLayout:
        return ShardedLayout(self.communicator, self._parameters)

    def check_weights(self, compute_digest: Callable[[], Hashable]) -> None:
        """Shards differ by design."""


def detect_parallelism(
    model: nn.Module, parameters: Sequence[Tensor], communicator: Communicator
) -> Parallelism:
    """`parameters` are those of `model` that vectors are taken over."""
    is_fsdp = any(map(is_sharded, model.parameters()))
    return (ShardedParallelism if is_fsdp else Parallelism)(communicator, parameters)
