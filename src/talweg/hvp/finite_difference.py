"""HVPs as central differences of the gradient, through the model's own kernels.

The gradients are taken at perturbed copies of the weights. Only FSDP2's hooks need the model's own
weights, which are then restored from a copy.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from talweg._torch_compat import use_non_reentrant_checkpointing
from talweg.distributed.gradient import can_run_fsdp_backward, compute_fsdp_gradient
from talweg.errors import ConvergenceError, DerivativeError
from talweg.hvp.backend import Batch
from talweg.hvp.linearization import add_backward, add_terms
from talweg.hvp.mode import DoubleBackwardMode
from talweg.hvp.numerics import compute_norm, divide_norms, scale_loss
from talweg.hvp.parameters import LeafParameters
from talweg.hvp.precision import Precision
from talweg.hvp.problem import Problem, Recording


@dataclass(frozen=True)
class _Arithmetic:
    radius: float
    """The first step to try, along a unit vector."""
    tolerance: float


_FLOAT64 = _Arithmetic(1e-6, 1e-6)
_FLOAT32: dict[Precision, _Arithmetic] = {
    "highest": _Arithmetic(4e-3, 2e-4),
    "tf32": _Arithmetic(1e-2, 1e-2),
    "bfloat16": _Arithmetic(4e-2, 5e-2),
}
_RADIUS_FACTORS = [4.0**exponent for exponent in (0, 1, -1, 2, -2, 3, -3, 4, -4, -5, -6)]
# Smaller models use float64, which costs them little and is accurate to float32's last digit.
_MAX_FLOAT64_DIMENSION = 10_000_000
# No float32 step is short enough to cross none of their kinks.
_KINKED_FUNCTIONS = ("relu", "max_pool", "topk", "hardtanh", "hardswish", "hardsigmoid")


class FiniteDifferenceBackend:
    uses_rules = is_capturable = is_stochastic = False

    def __init__(self, problem: Problem, precision: Precision, allow_float64: bool = True) -> None:
        self._problem, self._precision = problem, precision
        subset = problem.subset
        self._can_widen = allow_float64 and precision == "highest" and subset.device.type != "mps"
        self._leaves = LeafParameters(subset, subset.dtype)
        self._radius = self._get_arithmetic().radius
        self._is_verified = self._uses_fsdp_hooks = False
        self.checks_error = True
        """Whether each HVP estimates its error and adapts the radius, at twice the cost."""

    def _get_arithmetic(self) -> _Arithmetic:
        return _FLOAT64 if self._leaves.dtype == torch.float64 else _FLOAT32[self._precision]

    @property
    def relative_error(self) -> float:
        return self._get_arithmetic().tolerance

    def linearize(self, batch: Batch) -> "FiniteDifferenceLinearization":
        recording, function_names = self._evaluate(batch)
        if not self._is_verified:
            has_kinks = any(part in name for name in function_names for part in _KINKED_FUNCTIONS)
            if has_kinks or self._problem.subset.dimension <= _MAX_FLOAT64_DIMENSION:
                self._try_float64(batch)
            self._try_fsdp_hooks(batch)
            if has_kinks and self._leaves.dtype != torch.float64:
                raise ConvergenceError(
                    "Finite differences across ReLU, max-pooling or top-k routing need float64, "
                    'which this model, device or precision= rules out. Use method="exact".'
                )
            self._is_verified = self._verify_gradient(batch, recording)
        return FiniteDifferenceLinearization(self, batch, recording)

    def _try_float64(self, batch: Batch) -> bool:
        if not self._can_widen or self._leaves.dtype == torch.float64:
            return False
        narrow, self._can_widen = self._leaves, False
        try:
            self._leaves = LeafParameters(self._problem.subset, torch.float64)
            self._compute_gradient(batch)
        except (RuntimeError, TypeError, AssertionError):  # A kernel lacks float64, or memory.
            self._leaves = narrow
            return False
        self._radius, self._uses_fsdp_hooks = _FLOAT64.radius, False
        return True

    def _try_fsdp_hooks(self, batch: Batch) -> None:
        """Use them if they give the same gradient, which a mixed-precision policy does not."""
        problem = self._problem
        is_possible = self._leaves.dtype == problem.subset.dtype and can_run_fsdp_backward(
            problem.objective.model
        )
        if problem.model_group.all_reduce_min(is_possible):
            self._uses_fsdp_hooks = False
            difference = self._compute_gradient(batch)
            norm = self._compute_norm(difference)
            self._add_fsdp_gradient(batch, difference, -1.0)
            tolerance = 0.1 * self._get_arithmetic().tolerance
            self._uses_fsdp_hooks = self._compute_norm(difference) < tolerance * norm

    def _add_fsdp_gradient(self, batch: Batch, out: Sequence[Tensor], scale: float) -> None:
        objective = self._problem.objective

        def run_backward() -> None:
            with objective.isolate_state(batch.index):
                evaluation = objective.evaluate(batch.data)
                (evaluation.weight * evaluation.loss).backward()

        parameters = list(self._problem.subset.parameters.values())
        values = self._leaves.variables
        add_terms(
            out, compute_fsdp_gradient(objective.model, parameters, values, run_backward), scale
        )

    def _evaluate(
        self, batch: Batch, out: Sequence[Tensor] | None = None, scale: float = 1.0
    ) -> tuple[Recording, set[str]]:
        """Run the forward pass, and add `scale` times the gradient to `out` if it is given."""
        mode = DoubleBackwardMode(
            self._leaves, use_bfloat16=self._precision == "bfloat16", is_first_order=True
        )
        with (
            torch.set_grad_enabled(out is not None),
            use_non_reentrant_checkpointing(),
            self._problem.run_forward(batch, mode) as (recording, evaluation),
        ):
            del evaluation
            if out is not None:
                # Inside the block, since activation checkpointing reruns the model.
                loss, scale = recording.loss, scale * recording.gradient_scale
                add_backward(self._leaves, [loss], [torch.ones_like(loss)], out, scale)
        return recording, mode.function_names

    def add_gradient(self, batch: Batch, out: Sequence[Tensor], scale: float) -> None:
        if self._uses_fsdp_hooks:
            self._add_fsdp_gradient(batch, out, scale)
        else:
            self._evaluate(batch, out, scale)

    def _compute_gradient(self, batch: Batch) -> list[Tensor]:
        gradient = [torch.zeros_like(variable) for variable in self._leaves.variables]
        self._evaluate(batch, gradient)
        return gradient

    def _compute_norm(self, tensors: Sequence[Tensor]) -> float:
        return math.hypot(*self._problem.model_group.all_gather_object(compute_norm(tensors)))

    def _shift(self, direction: Sequence[Tensor], step: float) -> list[Tensor]:
        pairs = zip(self._leaves.variables, direction, strict=True)
        return [torch.add(variable.data, part, alpha=step) for variable, part in pairs]

    def _verify_gradient(self, batch: Batch, recording: Recording) -> bool:
        """Raise unless the gradient is the derivative of the loss. Return False if untestable."""
        gather = self._problem.model_group.all_gather_object

        def get_total(recording: Recording) -> float:
            return sum(gather(scale_loss(recording.loss, recording.weight)))

        gradient, loss = self._compute_gradient(batch), get_total(recording)
        norm, arithmetic = self._compute_norm(gradient), self._get_arithmetic()
        # Below this, the change of the loss is lost in rounding.
        if not norm * arithmetic.radius > 0.1 * arithmetic.tolerance**2 * abs(loss):
            return False
        for factor in _RADIUS_FACTORS[:5]:
            radius, losses = arithmetic.radius * factor, []
            for sign in (1, -1):
                with self._leaves.substitute_values(self._shift(gradient, sign * radius / norm)):
                    losses.append(get_total(self._evaluate(batch)[0]))
            slope = (losses[0] - losses[1]) / (2 * radius)
            if abs(slope - norm) <= max(0.01, 2 * arithmetic.tolerance) * norm:
                return True
        raise DerivativeError(
            f"The gradient is not the derivative of the loss: its norm is {norm:.4g}, and the "
            f"loss has a slope of {slope:.4g} along it. Finite differences cannot measure a "
            "straight-through estimator or a detached term. Write the backward of each custom "
            'autograd.Function with differentiable operations, and use method="exact".'
        )

    def _compute_difference(
        self, batch: Batch, tangents: Sequence[Tensor], step: float
    ) -> list[Tensor]:
        difference = [torch.zeros_like(variable) for variable in self._leaves.variables]
        for sign in (1, -1):
            with self._leaves.substitute_values(self._shift(tangents, sign * step)):
                self.add_gradient(batch, difference, sign)
        return [part.div_(2 * step) for part in difference]

    def compute_hvp(self, batch: Batch, tangents: Sequence[Tensor]) -> Sequence[Tensor]:
        if not (norm := self._compute_norm(tangents)):
            return tangents
        if not self.checks_error:
            return self._compute_difference(batch, tangents, self._radius / norm)
        smallest_error, zero_result = math.inf, None
        for radius in [self._radius * factor for factor in _RADIUS_FACTORS]:
            fine = self._compute_difference(batch, tangents, radius / norm / 2)
            coarse = self._compute_difference(batch, tangents, radius / norm)
            gaps = [left.sub_(right) for left, right in zip(coarse, fine, strict=True)]
            fine_norm = self._compute_norm(fine)
            error = divide_norms(self._compute_norm(gaps), fine_norm)
            if not fine_norm and not error:
                # Either the HVP is zero, or the step is below the weights' resolution.
                zero_result = fine
            elif error <= self.relative_error:
                self._radius = radius
                # Richardson extrapolation removes the term in radius².
                return [part.sub_(gap, alpha=1 / 3) for part, gap in zip(fine, gaps, strict=True)]
            else:
                smallest_error = min(smallest_error, error)
        if zero_result is not None and smallest_error == math.inf:
            return zero_result
        if self._try_float64(batch):
            return self.compute_hvp(batch, tangents)
        raise ConvergenceError(
            f"Finite differences reached a relative error of {smallest_error:.1e} at best, and the "
            f'tolerance is {self.relative_error:.0e}. Use method="exact", or a higher precision=.'
        )


class FiniteDifferenceLinearization:
    """Holds no graph: each HVP runs the model again."""

    size_bytes = 0

    def __init__(
        self, backend: FiniteDifferenceBackend, batch: Batch, recording: Recording
    ) -> None:
        self._backend, self._batch = backend, batch
        self.loss, self.weight, self.is_sum = recording.loss, recording.weight, recording.is_sum

    def measure_retained_bytes(self) -> int:
        return 0

    def add_gradient(self, out: Sequence[Tensor], scale: float) -> None:
        self._backend.add_gradient(self._batch, out, scale)

    def add_hvp(self, tangents: Sequence[Tensor], out: Sequence[Tensor], scale: float) -> None:
        add_terms(out, self._backend.compute_hvp(self._batch, tangents), scale)
