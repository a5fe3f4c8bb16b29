"""Collectives over `torch.distributed` that raise on every rank when one rank fails."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from talweg.errors import TalwegError

# Tags of the collectives that exchange no tensor. Those that do use its element count.
_OBJECT_TAG, _SCALAR_TAG = -1, -2


class Communicator:
    """All processes if `distributed` and a process group exists; otherwise this process alone.

    Each collective starts with a status check. A rank that fails in `propagate_errors()` reports
    its error in the next status check, whichever collective the other ranks have reached.
    """

    def __init__(self, distributed: bool = True) -> None:
        is_initialized = distributed and dist.is_available() and dist.is_initialized()
        self.world_size = dist.get_world_size() if is_initialized else 1
        self.rank = dist.get_rank() if is_initialized else 0

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.world_size > 1 and not hasattr(error, "_is_propagated"):
                self._check_rank_status(failure=f"{type(error).__name__}: {error}")
                error._is_propagated = True  # type: ignore[attr-defined]
            raise
        if self.world_size > 1:
            self._check_rank_status()

    def _check_rank_status(
        self, tag: int = 0, number: float = 0, failure: str | None = None
    ) -> float:
        """Return the maximum of `number`. All ranks must pass the same `tag`."""
        status = torch.tensor(
            [failure is not None, tag, -tag, number], dtype=torch.float64, device="cpu"
        )
        statuses = status.new_empty(self.world_size, len(status))
        # An all-gather takes half the round trips of an all-reduce.
        dist.all_gather(list(statuses), status, _get_host_group(dist.group.WORLD))
        has_failed, max_tag, negated_min_tag, maximum = statuses.amax(0).tolist()
        if has_failed:
            failures = self._exchange_objects(failure)
            if failure is not None:
                return maximum
            rank = next(rank for rank, text in enumerate(failures) if text is not None)
            message = f"Rank {rank} failed with {failures[rank]}"
        elif max_tag != -negated_min_tag:
            message = "The ranks are out of step. Each must make the same calls on the same model."
        else:
            return maximum
        error = TalwegError(message)
        error._is_propagated = True  # type: ignore[attr-defined]
        raise error

    def _exchange_objects[T](self, value: T) -> list[T]:
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value, _get_host_group(dist.group.WORLD))
        return values

    def all_gather_object[T](self, value: T) -> list[T]:
        """Return every rank's small `value`, in rank order."""
        if self.world_size == 1:
            return [value]
        self._check_rank_status(_OBJECT_TAG)
        return self._exchange_objects(value)

    def gather_results[T](self, job: Callable[[], T], shards: Sequence[nn.Module] = ()) -> list[T]:
        """Return every rank's result of `job`, in rank order.

        `job` may run forward passes through the FSDP2 modules `shards`, equally many on each rank.
        A status check precedes each of their all-gathers, which would wait for a failed rank.
        """

        def check_status(*_: Any) -> None:
            self.all_reduce_max(0)

        with self.propagate_errors(), ExitStack() as stack:
            for module in shards:
                stack.enter_context(module.register_forward_pre_hook(check_status, prepend=True))
            return self.all_gather_object(job())

    def all_reduce_max(self, number: float) -> float:
        return number if self.world_size == 1 else self._check_rank_status(_SCALAR_TAG, number)

    def all_reduce_min(self, number: float) -> float:
        return -self.all_reduce_max(-number)

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over the ranks, in place."""
        if self.world_size > 1:
            self._check_rank_status(tensor.numel())
            dist.all_reduce(tensor, group=_select_group(tensor))
        return tensor

    def all_reduce_and(self, flag: Tensor) -> Tensor:
        """Reduce a boolean scalar in place, with no status check and no wait for its device."""
        if self.world_size > 1:
            dist.all_reduce(flag.view(torch.uint8), dist.ReduceOp.MIN, _select_group(flag))
        return flag

    def get_local_span(self, row_count: int) -> slice:
        """Return this rank's rows of a tensor, split as FSDP2 splits its first dimension."""
        shard_size = math.ceil(row_count / self.world_size)
        start = self.rank * shard_size
        return slice(min(start, row_count), min(start + shard_size, row_count))

    def all_gather_rows(self, shard: Tensor, row_count: int) -> Tensor:
        """Return the full tensor of `row_count` rows, from each rank's span of it."""
        padded = _pad_rows(shard, math.ceil(row_count / self.world_size))
        gathered = padded.new_empty(self.world_size, *padded.shape)
        self._check_rank_status(gathered.numel())
        dist.all_gather(list(gathered), padded, _select_group(padded))
        return gathered.flatten(0, 1)[:row_count]

    def reduce_scatter_sum(self, tensor: Tensor) -> Tensor:
        """Return this rank's span of the sum of `tensor` over the ranks."""
        shard_size = math.ceil(len(tensor) / self.world_size)
        shards = _pad_rows(tensor, shard_size * self.world_size).split(shard_size)
        total, span = torch.empty_like(shards[0]), self.get_local_span(len(tensor))
        self._check_rank_status(tensor.numel())
        dist.reduce_scatter(total, list(shards), group=_select_group(total))
        return total[: span.stop - span.start]


@functools.lru_cache(maxsize=1)
def _get_host_group(world: Any) -> Any:
    """Status checks use gloo, so that they never wait for a GPU."""
    return world if "gloo" in dist.get_backend(world) else dist.new_group(backend="gloo")


def _select_group(tensor: Tensor) -> Any:
    """NCCL rejects CPU tensors, such as the shards that FSDP2 offloads."""
    return _get_host_group(dist.group.WORLD) if tensor.is_cpu else None


def _pad_rows(tensor: Tensor, row_count: int) -> Tensor:
    if len(tensor) == row_count:
        return tensor.contiguous()
    return torch.cat([tensor, tensor.new_zeros(row_count - len(tensor), *tensor.shape[1:])])
