"""Post-hoc EMA: a power-function EMA of any length, as a linear combination of snapshots."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from talweg.averaging.checkpoints.derived import SpectralNormState, find_derived_state
from talweg.averaging.rules.power_ema import (
    MAX_RELATIVE_STD,
    check_relative_std,
    compute_exponent,
)
from talweg.errors import InputError
from talweg.storage.checkpoints import Checkpoint, LazyTensor, check_output, write_checkpoint
from talweg.storage.snapshots import LazyTensors, SnapshotSeries, open_snapshots

__all__ = ["MAX_FIT_ERROR", "MAX_RELATIVE_STD", "Reconstruction", "reconstruct_ema"]

# A profile is identified by its last step and its relative standard deviation.
Profile = tuple[int, float]
# Below this, a profile changes the result by less than float32 rounding, so it is not read.
_MIN_COEFFICIENT = 1e-8
# The largest `fit_error` that is reported without a warning.
MAX_FIT_ERROR = 0.02
# Bounds the coefficients of nearly dependent profiles, which would amplify float32 rounding.
_RIDGE = 1e-13


@dataclass(frozen=True)
class Reconstruction:
    """A reconstructed EMA. `checkpoint` computes each tensor when it is read."""

    checkpoint: Checkpoint
    path: Path | None
    relative_std: float
    step: int
    fit_error: float
    """The expected error, as a fraction of the distance from the last weights to the true EMA."""
    coefficients: dict[Profile, float]
    """The coefficient of each stored profile, by its step and its relative standard deviation."""

    @property
    def snapshot_count(self) -> int:
        return len({step for step, _ in self.coefficients})

    def state_dict(self) -> dict[str, Tensor]:
        """Compute all tensors, for `model.load_state_dict`."""
        _warn_if_inaccurate(self)
        return {name: tensor.read() for name, tensor in self.checkpoint.tensors.items()}

    def __str__(self) -> str:
        text = (
            f"EMA with relative_std {self.relative_std:g} at step {self.step}, from "
            f"{self.snapshot_count} snapshots. Fit error: {self.fit_error:.2%}."
        )
        if self.fit_error > MAX_FIT_ERROR:
            text += (
                " The snapshots are too far apart to fit this length closely. Train with a smaller"
                " snapshot_every, or with this value in PowerEMA(relative_stds=...)."
            )
        return text if self.path is None else f"{text}\nWrote {self.path}."


def reconstruct_ema(
    snapshots: str | os.PathLike[str] | SnapshotSeries,
    relative_std: float,
    *,
    step: int | None = None,
    out: str | os.PathLike[str] | None = None,
    force: bool = False,
) -> Reconstruction:
    """Build the EMA that `PowerEMA(relative_std)` would have had at `step`, by default the last.

    `out` receives the whole model, as safetensors (written one tensor at a time) or as a torch
    state dict, by its suffix. An existing `out` is replaced only with `force=True`.
    """
    relative_std, series = check_relative_std(relative_std), open_snapshots(snapshots)
    step = series.steps[-1] if step is None else step
    if step not in series.steps:
        nearest = min(series.steps, key=lambda candidate: abs(candidate - step))
        raise InputError(
            f"{series.directory} has no snapshot of {step=}. The nearest is {nearest}."
        )
    # Up to `step`, a later profile is proportional to the stored one of `step`, so it adds nothing.
    headers = [header for header in series.headers.values() if header.step <= step]
    profiles = [(header.step, std) for header in headers for std in header.relative_stds]
    coefficients, fit_error = fit_profile(profiles, (step, relative_std))
    checkpoint = _combine_snapshots(series, step, coefficients)
    result = Reconstruction(checkpoint, None, relative_std, step, fit_error, coefficients)
    if out is None:
        return result
    check_output(out, [series.directory], force=force)
    _warn_if_inaccurate(result)
    write_checkpoint(out, checkpoint.tensors, checkpoint)
    return replace(result, path=Path(out))


def _warn_if_inaccurate(result: Reconstruction) -> None:
    if result.fit_error > MAX_FIT_ERROR:
        warnings.warn(str(result), stacklevel=3)


def fit_profile(profiles: Sequence[Profile], target: Profile) -> tuple[dict[Profile, float], float]:
    """Return the coefficients, with a sum of 1, that best give `target`, and the `fit_error`.

    Karras et al. fit the profiles' densities, which is optimal for independent weights at each
    step. Fitting their cumulative distributions is optimal for weights that follow a random walk.
    """
    if target in profiles:
        return {profile: float(profile == target) for profile in profiles}, 0.0
    gram = _compute_gram_matrix([*profiles, target])
    # The inner products of the profiles' differences from the target.
    differences = gram[:-1, :-1] - gram[:-1, -1:] - gram[-1:, :-1] + gram[-1, -1]
    identity = np.eye(len(profiles))
    solution = np.linalg.solve(differences + _RIDGE * identity, np.ones(len(profiles)))
    solution /= solution.sum()
    error = np.sqrt(max(solution @ differences @ solution, 0) / gram[-1, -1])
    return dict(zip(profiles, solution.tolist(), strict=True)), float(error)


def _compute_gram_matrix(profiles: Sequence[Profile]) -> NDArray[np.float64]:
    """Return ∫₀¹ F_a·F_b, with F(τ) = min(τ/t, 1)^(γ + 1) and the last step scaled to 1."""
    t_a = np.array([[step] for step, _ in profiles]) / max(step for step, _ in profiles)
    power_a = np.array([[compute_exponent(std) + 1] for _, std in profiles])
    t_min, t_max = np.minimum(t_a, t_a.T), np.maximum(t_a, t_a.T)
    later_power = np.where(t_a < t_a.T, power_a.T, power_a)
    overlap = t_min * (t_min / t_max) ** later_power
    # The integrals up to t_min, between t_min and t_max, and after t_max.
    return overlap / (power_a + power_a.T + 1) + (t_max - overlap) / (later_power + 1) + 1 - t_max


def _combine_snapshots(
    series: SnapshotSeries, step: int, coefficients: dict[Profile, float]
) -> Checkpoint:
    paths = {header.step: path for path, header in series.headers.items()}
    newest = series.open_contents(paths[step])
    terms: list[tuple[float, LazyTensors]] = []
    for path, header in series.headers.items():
        weights = [coefficients.get((header.step, std), 0) for std in header.relative_stds]
        if max(map(abs, weights)) < _MIN_COEFFICIENT:
            continue
        profiles = series.open_profiles(path)
        if newest.dtypes.keys() - profiles[0].keys():
            # A parameter that was unfrozen later had no average yet.
            unaveraged = series.open_contents(path).unaveraged
            profiles = [newest.profiles[0] | unaveraged | profile for profile in profiles]
        terms += zip(weights, profiles, strict=True)
    averaged = {
        name: LazyTensor(
            newest.profiles[0][name].shape, dtype, partial(_combine, terms, name, dtype)
        )
        for name, dtype in newest.dtypes.items()
    }
    tensors = newest.unaveraged | averaged
    for norm in find_derived_state(tensors, trainable=averaged).spectral_norms:
        for name in (norm.u, norm.v):
            read = partial(_recompute_vector, norm, tensors, name)
            averaged[name] = LazyTensor(tensors[name].shape, tensors[name].dtype, read)
    return newest.create_checkpoint(f"the EMA of {series.directory}", averaged)


def _combine(terms: Sequence[tuple[float, LazyTensors]], name: str, dtype: torch.dtype) -> Tensor:
    shape = terms[-1][1][name].shape
    total = torch.zeros(shape, dtype=torch.promote_types(dtype, torch.float32))
    for coefficient, tensors in terms:
        if tensors[name].shape != shape:
            raise InputError(
                f"The snapshots have {name!r} as both {tensors[name].shape} and {shape}. "
                "They must come from one run."
            )
        total.add_(tensors[name].read(), alpha=coefficient)
    if name.endswith("running_var"):
        total.clamp_(min=0)  # Some coefficients are negative.
    return total.to(dtype)


def _recompute_vector(norm: SpectralNormState, tensors: LazyTensors, name: str) -> Tensor:
    return norm.recompute(tensors)[name]
