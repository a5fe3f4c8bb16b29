"""What the graph cache needs from a way of computing HVPs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor


@dataclass(frozen=True)
class Batch:
    data: Any
    index: int = 0
    """Selects the dropout masks."""


class Linearization(Protocol):
    """The derivatives of weight·loss for one batch, at fixed parameters.

    Results are added to the caller's buffers, one for each variable, so that an HVP allocates no
    vector of its own.
    """

    loss: Tensor
    weight: float
    is_sum: bool
    """Whether the batches' losses add up, as opposed to being averaged."""
    size_bytes: int
    """An upper estimate of the peak memory during an HVP."""

    def measure_retained_bytes(self) -> int:
        """Return the memory held between two HVPs. This traverses the graph."""

    def add_gradient(self, out: Sequence[Tensor], scale: float) -> None: ...

    def add_hvp(self, tangents: Sequence[Tensor], out: Sequence[Tensor], scale: float) -> None: ...


class HVPBackend(Protocol):
    uses_rules: bool
    """Whether a linearization so far has used a derivative rule."""
    is_capturable: bool
    """Whether every HVP runs the same kernels, on one device."""
    is_stochastic: bool
    """Whether a linearization so far has drawn dropout masks."""

    checks_error: bool
    """False lets a backend skip its error estimates, for HVPs that a solver certifies later."""

    @property
    def relative_error(self) -> float:
        """The error of the method, beyond rounding."""

    def linearize(self, batch: Batch) -> Linearization: ...


class GraphTooLargeError(Exception):
    """A forward pass was stopped because its graph would exceed the memory limit."""
