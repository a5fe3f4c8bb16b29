"""The Lanczos process, with thick restarts and multiple start vectors."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from talweg.errors import ConvergenceError, DerivativeError, NonFiniteError
from talweg.linalg.basis import Basis
from talweg.linalg.operator import LinearOperator, create_generator

Array = NDArray[np.float64]

# Steps queued per host synchronization. A breakdown wastes the rest of the queue, and shortens it.
_INITIAL_QUEUE_LENGTH, _MAX_QUEUE_LENGTH = 4, 32


@dataclass(frozen=True)
class RitzPairs:
    """The Ritz pairs of a Krylov space, in descending order of value."""

    values: Array
    coordinates: Array
    """Each column holds a Ritz vector's coordinates in the expanded basis vectors."""
    residual_coordinates: Array
    """Each column holds its residual's coordinates in the pending basis vectors."""
    scale: float
    """A lower bound on the operator's norm."""

    @property
    def residuals(self) -> Array:
        return np.linalg.norm(self.residual_coordinates, axis=0)


class Lanczos:
    """Builds orthonormal vectors Q with A·Q[:expanded] = Q[:vector_count]·`projected`.

    The vectors from `expanded` to `vector_count` are pending: their matvec is not yet computed.
    Standard Lanczos has one, which is random without `start`. `add_vector` inserts more.
    """

    def __init__(
        self,
        operator: LinearOperator,
        start: Tensor | None = None,
        *,
        capacity: int = 32,
        seed: int = 0,
        result_count: int = 0,
    ) -> None:
        self.operator = operator
        self.capacity = min(capacity, operator.dimension + 1)
        self.basis = Basis(operator, self.capacity, result_count)
        self.projected = np.zeros((self.capacity, self.capacity))
        self.expanded = self.vector_count = self.num_products = 0
        self.scale = 0.0
        """The largest ‖A·q‖ seen: a lower bound on the norm of A."""
        self.generator = create_generator(seed)
        self._queue_length = _INITIAL_QUEUE_LENGTH
        if start is not None:
            self.add_vector(start)

    def reset(self, operator: LinearOperator, start: Tensor | None = None) -> None:
        """Start again with `operator`, in the same storage."""
        self.operator, self.scale = operator, 0.0
        self.expanded = self.vector_count = 0
        self.projected[:] = 0
        if start is not None:
            self.add_vector(start)

    def reset_to_ritz_vectors(self, operator: LinearOperator, coordinates: Array) -> None:
        """Start again with `operator`, with those Ritz vectors as the pending vectors."""
        self.basis.rotate(coordinates.T)
        scale = self.scale
        self.reset(operator)
        self.vector_count, self.scale = coordinates.shape[1], scale

    def truncate(self, expanded: int) -> None:
        """Undo the steps after the first `expanded`, in a run with one pending vector."""
        self.expanded, self.vector_count = expanded, expanded + 1
        self.projected[:, expanded:] = 0
        self.scale = float(np.linalg.norm(self.projected, axis=0).max())

    @property
    def is_exhausted(self) -> bool:
        """Whether the basis spans the full space, so that the Ritz pairs are exact."""
        return self.expanded == self.operator.dimension

    @property
    def pending_count(self) -> int:
        return self.vector_count - self.expanded

    @property
    def remaining_capacity(self) -> int:
        """How many steps can be taken before a restart."""
        free = self.capacity - max(self.vector_count, 1)
        return min(free, self.operator.dimension - self.expanded)

    def add_vector(self, vector: Tensor | None = None) -> None:
        """Insert `vector`, or a random one, as the next to be expanded."""
        operator, count = self.operator, self.vector_count
        new = operator.sample_normal(self.generator) if vector is None else vector.clone()
        original_norm = operator.norm(new)
        coefficients = self.basis.project_out(new, 0, count) + self.basis.project_out(new, 0, count)
        norms = torch.stack([self.basis.store_normalized(count, new), original_norm])
        del new
        *pending, remainder, norm = torch.cat([coefficients[self.expanded :], norms]).tolist()
        if remainder > 100 * operator.machine_epsilon * norm and count < operator.dimension:
            self.vector_count += 1
            pending.append(remainder)
        if pending:
            self.prioritize_direction(np.array(pending))
        elif not self.is_exhausted:
            self.add_vector()

    def prioritize_direction(self, direction: Array) -> None:
        """Rotate the pending vectors so that the first has the coordinates `direction`."""
        if len(direction) > 1:
            rotation = np.linalg.qr(direction[:, None], mode="complete").Q.T
            self.basis.rotate(rotation, self.expanded)
            pending = slice(self.expanded, self.vector_count)
            self.projected[pending] = rotation @ self.projected[pending]

    def step(self, max_count: int = 1) -> None:
        """Expand 1 to `max_count` vectors, at one matvec each, with one host synchronization."""
        if not self.vector_count:
            self.add_vector()
        count = min(max_count, self._queue_length, self.remaining_capacity)
        if not self._can_queue or self.vector_count + count > self.operator.dimension:
            count = 1
        queued = [self._queue_step(self.expanded + i, self.vector_count + i) for i in range(count)]
        flat = np.array(torch.cat([part for parts in queued for part in parts]).tolist())
        offsets = np.cumsum([sum(map(len, parts)) for parts in queued])[:-1]
        # Steps queued after a breakdown used a vector that has since been replaced.
        is_valid = all(map(self._record_step, np.split(flat, offsets)))
        self._queue_length = min(2 * self._queue_length, _MAX_QUEUE_LENGTH) if is_valid else 1

    @property
    def _can_queue(self) -> bool:
        # On the CPU, reading a result is free.
        return self.operator.device.type != "cpu"

    def expand(self, count: int) -> None:
        """Expand `count` vectors, or as many as the capacity allows."""
        target = self.expanded + count
        while self.expanded < target and self.remaining_capacity:
            self.step(target - self.expanded)

    def run(self) -> RitzPairs:
        """Expand until the basis is full, and return its Ritz pairs."""
        self.expand(self.capacity)
        return self.compute_ritz_pairs()

    def _queue_step(self, index: int, vector_count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the coefficients of A·q from each of two passes, and its remainder's norm."""
        product = self.operator.matvec(self.basis[index].to(self.operator.device))
        self.num_products += 1
        # In exact arithmetic A·q is orthogonal to the earlier vectors, so this pass skips them.
        local = self.basis.project_out(product, max(index - 1, 0), vector_count)
        # Every step needs this pass: in float32, one step can amplify an error 1,000 times.
        correction = self.basis.project_out(product, 0, vector_count)
        return correction, local, self.basis.store_normalized(vector_count, product)[None]

    def _record_step(self, coefficients: Array) -> bool:
        """Store a step's coefficients. Returns whether its new vector was kept unchanged."""
        check_finite(coefficients)
        index, vector_count = self.expanded, self.vector_count
        coordinates, remainder = coefficients[:vector_count], coefficients[-1]
        correction = np.linalg.norm(coordinates)
        coordinates[max(index - 1, 0) :] += coefficients[vector_count:-1]
        self.scale = max(self.scale, float(np.hypot(np.linalg.norm(coordinates), remainder)))
        asymmetry = np.abs(coordinates[:index] - self.projected[index, :index]).max(initial=0)
        check_symmetry(self.operator, asymmetry, self.scale)
        self.projected[:index, index] = self.projected[index, :index]
        self.projected[index:vector_count, index] = coordinates[index:]
        self.expanded += 1
        if (
            remainder <= self.operator.machine_epsilon * self.scale
            or vector_count == self.operator.dimension
        ):
            if not self.pending_count:
                self.add_vector()
            return False
        self.projected[vector_count, index] = remainder
        self.vector_count += 1
        if correction > remainder:
            # Cancellation amplified the rounding error in the remainder.
            new = self.basis[vector_count].to(self.operator.device)
            self.basis.project_out(new, 0, vector_count)
            self.basis.store_normalized(vector_count, new)
        return bool(correction <= remainder)

    def compute_ritz_pairs(self) -> RitzPairs:
        size = self.expanded
        # Not NumPy's eigh: its threads would spin on the cores that the next matvec needs.
        values, vectors = torch.linalg.eigh(torch.from_numpy(self.projected[:size, :size]))
        coordinates = vectors.flip(1)
        residual_coordinates = (
            torch.from_numpy(self.projected[size : self.vector_count, :size]) @ coordinates
        )
        return RitzPairs(
            values.flip(0).numpy(), coordinates.numpy(), residual_coordinates.numpy(), self.scale
        )

    def compute_vectors(self, coordinates: Array) -> Tensor:
        """Return one column for each column of `coordinates` in the basis."""
        return self.basis.combine(coordinates.T).T

    def restart(self, ritz: RitzPairs, keep: list[int]) -> None:
        """Keep only those Ritz vectors and the pending vectors (Wu and Simon, 2000)."""
        kept, pending = len(keep), self.pending_count
        if kept + pending >= self.capacity:
            raise ConvergenceError("The Krylov basis is full. Increase memory, or omit start.")
        weights = np.zeros((kept + pending, self.vector_count))
        weights[:kept, : self.expanded] = ritz.coordinates[:, keep].T
        weights[kept:, self.expanded :] = np.eye(pending)
        self.basis.rotate(weights)
        self.expanded, self.vector_count = kept, kept + pending
        self.projected[:] = 0
        self.projected[: self.vector_count, :kept] = np.vstack(
            [np.diag(ritz.values[keep]), ritz.residual_coordinates[:, keep]]
        )


def check_finite(coefficients: Array) -> None:
    if not np.isfinite(coefficients).all():
        raise NonFiniteError(
            "A Hessian-vector product is NaN or infinite. Check the weights and the data, and "
            "look for a square root, a norm or a logarithm taken at zero."
        )


def check_symmetry(operator: LinearOperator, asymmetry: float, scale: float) -> None:
    """Raise if |uᵀAv − vᵀAu| = `asymmetry` is more than rounding and the matvec's noise explain."""
    threshold = max(3 * operator.machine_epsilon**0.5, 1e-6, 10 * operator.relative_error)
    if asymmetry > threshold * scale:
        raise DerivativeError(
            f"The curvature is not symmetric: uᵀHv and vᵀHu differ by {asymmetry / scale:.1e} of "
            "its norm. An operation's gradient is not the derivative of its output: look for "
            "detach(), a gradient hook or a custom autograd.Function in the model."
        )
