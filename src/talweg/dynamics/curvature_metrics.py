"""Curvature metrics of a model at its current weights."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from talweg.curvature import Hessian, eigenpairs, spectrum
from talweg.dynamics.batch_sharpness import compute_batch_sharpness
from talweg.dynamics.examples import count_objective_examples
from talweg.dynamics.step_hooks import GroupSettings
from talweg.dynamics.thresholds import (
    StabilityThreshold,
    compute_stability_threshold,
    flatten_local_shards,
)
from talweg.errors import InputError
from talweg.linalg import LinearOperator
from talweg.linalg.warm_start import Eigenpair, WarmStartEigensolver
from talweg.objective import Objective

_GRADIENT_ALIGNMENT = ("gradient_alignment", "gradient_misalignment")
_EIGENVECTOR_ALIGNMENT = ("eigenvector_alignment", "eigenvector_misalignment")
_EIGENVECTOR_MEASURES = (*_EIGENVECTOR_ALIGNMENT, "gradient_eigenvector_alignment", "layer_shares")
_STABILITY_MEASURES = ("threshold", "preconditioned_sharpness", "stability_ratio")
_SPECTRUM_MEASURES = ("effective_parameters", "sane", "spectrum")
_HEADROOM_MEASURES = ("critical_learning_rate", "learning_rate_headroom")
_REQUIRED_MEASURES = ("loss", "learning_rate")
DEFAULT_MEASURES = (
    *_REQUIRED_MEASURES,
    *_HEADROOM_MEASURES,
    "gradient_norm",
    "sharpness",
    *_STABILITY_MEASURES,
    *_GRADIENT_ALIGNMENT,
    *_EIGENVECTOR_MEASURES,
)
MEASURES = (*DEFAULT_MEASURES, "batch_sharpness", "most_negative", *_SPECTRUM_MEASURES)


def resolve_measures(requested: str | Iterable[str] | None) -> frozenset[str]:
    """Return the requested measures and those that they imply."""
    names = (
        DEFAULT_MEASURES
        if requested is None
        else [requested]
        if isinstance(requested, str)
        else requested
    )
    selected = {*names, *_REQUIRED_MEASURES}
    if "default" in selected:
        selected = {*selected, *DEFAULT_MEASURES} - {"default"}
    if unknown := selected.difference(MEASURES):
        raise InputError(
            f"There is no measure {', '.join(sorted(map(repr, unknown)))}. "
            f"Choose from: default, {', '.join(MEASURES)}."
        )
    if selected & {"sharpness", "preconditioned_sharpness", "stability_ratio"}:
        selected.update(_STABILITY_MEASURES)
    if selected.intersection(_HEADROOM_MEASURES):
        selected.update(_HEADROOM_MEASURES)
    return frozenset(selected)


@dataclass
class Measurement:
    values: dict[str, float] = field(default_factory=dict)
    layer_shares: dict[str, float] = field(default_factory=dict)
    ritz_values: list[float] = field(default_factory=list)


class CurvatureCollector:
    """Computes the selected measures of one Hessian, and keeps warm-start vectors between calls."""

    def __init__(
        self,
        objective: Objective,
        hessian_options: Mapping[str, Any],
        measures: frozenset[str],
        spectrum_steps: int,
        eigenvectors: int,
    ) -> None:
        self._hessian_options = hessian_options
        self._measures = measures
        self._spectrum_steps = spectrum_steps
        self._eigenvector_count = eigenvectors
        self.set_objective(objective)

    def set_objective(self, objective: Objective) -> None:
        self.hessian = Hessian(objective, **self._hessian_options)
        self._trainable_ids = self._get_trainable_ids()
        self._example_count: int | None = None
        self.reset()

    def reset(self) -> None:
        """Discard the warm-start state, which is invalid after a jump in the weights."""
        self._hessian_solver, self._preconditioned_solver, self._negated_solver = (
            WarmStartEigensolver(),
            WarmStartEigensolver(),
            WarmStartEigensolver(),
        )
        self._gradient: Tensor | None = None
        self._top_eigenvectors: Tensor | None = None

    def measure(
        self, measurement: Measurement, groups: Sequence[GroupSettings], with_spectrum: bool
    ) -> None:
        """Fill `measurement` in order of cost, so that an exception leaves partial results."""
        if self._get_trainable_ids() != self._trainable_ids:
            # Layers were frozen or unfrozen, so the Hessian has another shape.
            self.set_objective(self.hessian.objective)
        if self._example_count is None:
            self._example_count = count_objective_examples(self.hessian.objective)
        measurement.values["curvature_examples"] = self._example_count
        try:
            with self.hessian.hold():
                self._measure_selected(measurement, groups, with_spectrum)
            if "batch_sharpness" in self._measures:
                measurement.values["batch_sharpness"] = compute_batch_sharpness(self.hessian)
        finally:
            # The graph would keep the activations' memory until the next measurement.
            self.hessian.release()

    def _measure_selected(
        self, measurement: Measurement, groups: Sequence[GroupSettings], with_spectrum: bool
    ) -> None:
        values = measurement.values
        values["loss"] = float(self.hessian.loss())
        with self.hessian.as_linear_operator() as operator:
            gradient = self._measure_gradient(operator, values)
            self._measure_top_eigenpair(
                operator, gradient, self._compute_threshold(groups), measurement
            )
            if "most_negative" in self._measures:
                negated = operator.wrap_matvecs(lambda matvec: lambda v: matvec(v).neg_())
                values["most_negative"] = -self._negated_solver.solve(negated).value
            if self._eigenvector_count > 1:
                self._measure_further_eigenvectors(operator, values)
        if with_spectrum and self._is_any_selected(_SPECTRUM_MEASURES):
            results = spectrum(self.hessian, steps=self._spectrum_steps)
            measurement.ritz_values = results.values.tolist()
            self._store_selected(
                values, sane=results.sane(), effective_parameters=results.effective_parameters()
            )

    def compare_with_training_gradient(self, optimizer: Optimizer) -> dict[str, float]:
        """Return the cosine and norm ratio of `.grad` to the last measured gradient."""
        parameters = self.hessian.parameters.values()
        if self._gradient is None:
            return {}
        training_gradient = flatten_local_shards(
            [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        )
        # A fused optimiser receives gradients that GradScaler has not unscaled.
        loss_scale = float(getattr(optimizer, "grad_scale", None) or 1)
        gradient = self._gradient.to(training_gradient.device)
        training_gradient = training_gradient.to(gradient)
        # sum() is pairwise, whereas a float32 dot product loses digits on a large model.
        # The local shard suffices for the comparison.
        sums = torch.stack(
            [
                (training_gradient * gradient).sum(),
                training_gradient.square().sum(),
                gradient.square().sum(),
            ]
        )
        inner, training_square, square = sums.tolist()
        if not 0 < training_square * square < math.inf:
            return {}
        return {
            "training_gradient_cosine": inner / math.sqrt(training_square * square),
            "training_gradient_scale": math.sqrt(training_square / square) / loss_scale,
        }

    def _measure_gradient(self, operator: LinearOperator, values: dict[str, float]) -> Tensor:
        previous, gradient = self._gradient, self.hessian.gradient()
        # Kept on the host, because training may need all of the device's memory.
        self._gradient = gradient.cpu()
        self._store_selected(values, gradient_norm=float(operator.norm(gradient)))
        if previous is not None and self._is_any_selected(_GRADIENT_ALIGNMENT):
            cosine = _compute_cosine(operator, previous.to(gradient), gradient)
            self._store_selected(
                values, gradient_alignment=abs(cosine), gradient_misalignment=1 - cosine
            )
        return gradient

    def _measure_top_eigenpair(
        self,
        operator: LinearOperator,
        gradient: Tensor,
        stability: StabilityThreshold | None,
        measurement: Measurement,
    ) -> None:
        values = measurement.values
        scale = stability.scale if stability else None
        needs_ratio = stability is not None and "stability_ratio" in self._measures
        needs_eigenpair = needs_ratio or self._is_any_selected(_EIGENVECTOR_MEASURES)
        top = None
        if "sharpness" in self._measures or (needs_eigenpair and scale is None):
            top = self._hessian_solver.solve(operator)
            self._store_selected(values, sharpness=top.value)
        if stability and scale is not None and needs_eigenpair:
            # Stability depends on the preconditioned operator, so report its eigenvector.
            top = self._preconditioned_solver.solve(stability.precondition(operator))
            self._store_selected(values, preconditioned_sharpness=top.value)
            gradient = scale * gradient
        if stability:
            self._store_selected(values, threshold=stability.threshold)
        if stability and top:
            self._store_selected(values, stability_ratio=top.value / stability.threshold)
        if top:
            self._measure_eigenvector(operator, top, gradient, measurement)

    def _measure_eigenvector(
        self, operator: LinearOperator, top: Eigenpair, gradient: Tensor, measurement: Measurement
    ) -> None:
        if (cosine := top.cosine) is not None:
            self._store_selected(
                measurement.values,
                eigenvector_alignment=cosine,
                eigenvector_misalignment=1 - cosine,
            )
        if "gradient_eigenvector_alignment" in self._measures:
            cosine = _compute_cosine(operator, gradient, top.vector)
            measurement.values["gradient_eigenvector_alignment"] = abs(cosine)
        if "layer_shares" in self._measures:
            layers, squares = self.hessian.layers, top.vector.square()
            shares = operator.all_reduce_sum(
                torch.stack([squares[span].sum() for span in layers.values()])
            )
            measurement.layer_shares = dict(zip(layers, shares.tolist(), strict=True))

    def _measure_further_eigenvectors(
        self, operator: LinearOperator, values: dict[str, float]
    ) -> None:
        previous = self._top_eigenvectors
        self._top_eigenvectors = eigenpairs(
            self.hessian, top=self._eigenvector_count, start=previous
        ).vectors
        if previous is None:
            return
        for index in range(1, self._eigenvector_count):
            cosine = abs(
                _compute_cosine(operator, previous[:, index], self._top_eigenvectors[:, index])
            )
            values[f"eigenvector_{index + 1}_alignment"] = cosine
            values[f"eigenvector_{index + 1}_misalignment"] = 1 - cosine

    def _compute_threshold(self, groups: Sequence[GroupSettings]) -> StabilityThreshold | None:
        if not self._is_any_selected((*_STABILITY_MEASURES, *_EIGENVECTOR_MEASURES)):
            return None
        return compute_stability_threshold(groups, list(self.hessian.parameters.values()))

    def _get_trainable_ids(self) -> list[int]:
        return [id(p) for p in self.hessian.objective.model.parameters() if p.requires_grad]

    def _is_any_selected(self, names: Iterable[str]) -> bool:
        return not self._measures.isdisjoint(names)

    def _store_selected(self, values: dict[str, float], **results: float) -> None:
        values.update((name, float(x)) for name, x in results.items() if name in self._measures)


def _compute_cosine(operator: LinearOperator, left: Tensor, right: Tensor) -> float:
    """Return NaN if either vector is zero."""
    cosine = operator.inner(left, right) / operator.norm(left) / operator.norm(right)
    return float(cosine.clamp(-1, 1))
