"""The critical learning rate (Kalra et al.), by a line search along the latest update."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from talweg.distributed.shards import get_local_shard
from talweg.memory import count_bytes, get_free_memory
from talweg.objective import Objective

# The searched range, in multiples of the update. A headroom below it may be reported as 0.
MIN_HEADROOM, MAX_HEADROOM = 1 / 16, 4096
RELATIVE_TOLERANCE, MAX_REFINEMENTS = 0.03, 4
_LINEAR_TOLERANCE = 0.05
# A copy of the weights stays on the device only if this multiple of its size is free there.
_FREE_MEMORY_FACTOR = 8


def find_headroom(compute_loss: Callable[[float], float], initial: float = 1.0) -> float | None:
    """Return the multiple of the update at which the loss first exceeds `compute_loss(0)`.

    None if the loss does not depend on the update, or stays lower up to `MAX_HEADROOM`.
    """
    base_loss = compute_loss(0.0)

    def compute_slope(scale: float) -> float:
        # Linear in `scale` on a quadratic, so interpolation finds its root in few evaluations.
        slope = (compute_loss(scale) - base_loss) / scale
        return math.inf if math.isnan(slope) else slope

    scale = min(max(initial, 1.0), MAX_HEADROOM)
    if not math.isfinite(base_loss) or (slope := compute_slope(scale)) == 0:
        return None
    bracket = {slope > 0: (scale, slope)}
    factor = 0.5 if slope > 0 else 2.0
    while len(bracket) < 2:
        scale, previous_slope = min(scale * factor, max(2 * scale, MAX_HEADROOM)), slope
        if not MIN_HEADROOM / 2 <= scale <= 2 * MAX_HEADROOM:
            return 0.0 if slope > 0 else None
        slope = compute_slope(scale)
        bracket[slope > 0] = scale, slope
        if factor > 1:
            # During a warm-up the root is far away, and the slope hardly changes until near it.
            factor = 8.0 if abs(slope - previous_slope) < _LINEAR_TOLERANCE * abs(slope) else 2.0
    while bracket[True][0] > 2 * bracket[False][0]:
        scale = math.sqrt(bracket[False][0] * bracket[True][0])
        slope = compute_slope(scale)
        bracket[slope > 0] = scale, slope

    root = _interpolate_root(*bracket[False], *bracket[True])
    for _ in range(MAX_REFINEMENTS):
        low, high = bracket[False][0], bracket[True][0]
        # Away from the ends, so that the bracket shrinks even where the loss is far from quadratic.
        scale = min(max(root, low + 0.2 * (high - low)), high - 0.2 * (high - low))
        slope = compute_slope(scale)
        bracket[slope > 0] = scale, slope
        previous, root = root, _interpolate_root(*bracket[False], *bracket[True])
        if abs(root / previous - 1) <= RELATIVE_TOLERANCE:
            break
    return root


def _interpolate_root(low: float, low_slope: float, high: float, high_slope: float) -> float:
    if math.isinf(high_slope - low_slope):
        return (low + high) / 2
    return low + (high - low) * low_slope / (low_slope - high_slope)


class UpdateSnapshot:
    """Copies of the weights before and after one step's update."""

    def __init__(self) -> None:
        self._before: dict[Tensor, Tensor] = {}
        self._after: dict[Tensor, Tensor] = {}

    def save_before(self, parameters: Sequence[Tensor]) -> None:
        self._before |= _copy_shards([p for p in parameters if p not in self._before])

    def save_after(self, parameters: Sequence[Tensor]) -> None:
        self._after |= _copy_shards(
            [p for p in parameters if p in self._before and p not in self._after]
        )

    def is_current(self) -> bool:
        """Return whether an update was saved and nothing, such as a restart, has replaced it."""
        return len(self._before) == len(self._after) > 0 and all(
            torch.equal(get_local_shard(parameter), saved.to(parameter.device))
            for parameter, saved in self._after.items()
        )

    def measure_headroom(self, objective: Objective, initial: float) -> float | None:
        """Search on `objective`, which must hold the update's own batch. Collective."""

        def compute_loss(scale: float) -> float:
            with objective.communicator.propagate_errors():
                for parameter, after in self._after.items():
                    shard = get_local_shard(parameter)
                    before = self._before[parameter].to(shard.device)
                    torch.lerp(before, after.to(shard.device), scale, out=shard)
            return objective.value()

        with self._restore_weights():
            return find_headroom(compute_loss, initial)

    @contextmanager
    def _restore_weights(self) -> Iterator[None]:
        try:
            yield
        finally:
            # From the copy, because undoing the interpolation would round.
            for parameter, saved in self._after.items():
                get_local_shard(parameter).copy_(saved)


def _copy_shards(parameters: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    shards = [get_local_shard(parameter) for parameter in parameters]
    required_bytes = _FREE_MEMORY_FACTOR * count_bytes(shards)
    destinations = {
        device: device
        if device.type == "cpu" or get_free_memory(device) >= required_bytes
        else torch.device("cpu")
        for device in {shard.device for shard in shards}
    }
    copies = [shard.to(destinations[shard.device], copy=True) for shard in shards]
    return dict(zip(parameters, copies, strict=True))
