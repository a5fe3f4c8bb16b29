"""A copy of the weights from before the latest update, at which its training loss was computed."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from talweg._torch_compat import foreach_copy
from talweg.distributed.shards import get_local_shard
from talweg.dynamics.step_hooks import get_trainable_parameters
from talweg.memory import count_bytes, get_free_memory

# The copy exists during a training step, so this multiple of its size must be free at the peak.
_FREE_MEMORY_FACTOR = 4


class PreviousWeights:
    """Allocates its buffers once. It holds no copy if a device is short of memory."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._steps: dict[Optimizer, int | None] = dict.fromkeys(optimizers)
        self._parameters = {each: get_trainable_parameters([each]) for each in optimizers}
        self._buffers: dict[Optimizer, list[Tensor]] = {}
        shards = {each: _get_shards(self._parameters[each]) for each in optimizers}
        if _has_free_memory([shard for part in shards.values() for shard in part]):
            self._buffers = {each: list(map(torch.empty_like, shards[each])) for each in optimizers}

    def covers(self, optimizer: Optimizer) -> bool:
        """Return False once layers have been unfrozen or added, which the buffers lack."""
        current, known = get_trainable_parameters([optimizer]), self._parameters[optimizer]
        return len(current) == len(known) and all(map(operator.is_, current, known))

    def save(self, optimizer: Optimizer, step: int) -> None:
        """Call before the update of `step`."""
        if self._buffers and self._steps[optimizer] != step:
            if buffers := self._buffers[optimizer]:
                with torch.no_grad():
                    foreach_copy(buffers, _get_shards(self._parameters[optimizer]))
            self._steps[optimizer] = step

    def is_available(self, step: int) -> bool:
        return set(self._steps.values()) == {step}

    @contextmanager
    def apply(self) -> Iterator[None]:
        """Give the model the saved weights, and restore the current ones exactly on exit."""
        shards = [get_local_shard(p) for part in self._parameters.values() for p in part]
        current = [shard.clone() for shard in shards]
        try:
            foreach_copy(shards, [buffer for part in self._buffers.values() for buffer in part])
            yield
        finally:
            foreach_copy(shards, current)


def _get_shards(parameters: Sequence[Tensor]) -> list[Tensor]:
    # On a small model, detaching each parameter would take longer than the copy.
    return [p if type(p) is nn.Parameter else get_local_shard(p) for p in parameters]


def _has_free_memory(shards: Sequence[Tensor]) -> bool:
    def count_free_bytes(device: torch.device) -> int:
        if device.type != "cuda":
            return get_free_memory(device)
        activations = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
        return get_free_memory(device) - activations

    required_bytes = _FREE_MEMORY_FACTOR * count_bytes(shards)
    return all(count_free_bytes(device) >= required_bytes for device in {s.device for s in shards})
