"""The result of `advise`, with its text and plots."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from typing import TYPE_CHECKING, Any, Literal

from talweg.linalg.estimate import Estimate

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from talweg.storage.checkpoints import Source

Kind = Literal["single", "window", "decay", "soup", "ema"]
Criterion = Literal["loss", "metric"]
Weights = tuple[float, ...]


@dataclass(frozen=True)
class Candidate:
    label: str
    kind: Kind
    weights: Weights
    """The coefficient of each checkpoint, oldest first."""
    loss: float
    """On the selection split. It is a prediction unless `measured`."""
    measured: bool
    relative_std: float | None = None
    """The length of a post-hoc EMA."""


@dataclass(frozen=True)
class Outcome:
    """The finalists' loss or metric, on the confirmation split."""

    name: str
    average: float
    best_single: float
    last: float
    gain: Estimate
    """From the best single checkpoint to the average: decrease in loss, increase in a metric."""
    gain_over_last: Estimate


@dataclass(frozen=True)
class Explanation:
    """The average's gain over the best single checkpoint is `measured` − `lag`."""

    measured: float
    """The mean loss of the average's checkpoints, minus its own: the variance reduction."""
    lag: float
    """The mean loss of those checkpoints, minus that of the best one."""
    layers: dict[str, float]
    """½ tr(HΣ), split by layer."""
    outliers: float
    """The part of ½ tr(HΣ) along the `num_outliers` sharpest directions."""
    num_outliers: int
    statistics: float
    """The first-order term, which arises because BatchNorm statistics are not averaged."""

    @property
    def bulk(self) -> float:
        return sum(self.layers.values()) - self.outliers

    @property
    def predicted(self) -> float:
        return self.outliers + self.bulk + self.statistics

    @property
    def holds(self) -> bool:
        """Whether the prediction is within a factor of 1.5 of the measurement."""
        return math.isclose(self.predicted, self.measured, rel_tol=1 / 3, abs_tol=1e-6)

    @property
    def text(self) -> list[str]:
        noise_verb = "gains" if self.measured >= 0 else "loses"
        lag_verb = "costs" if self.lag >= 0 else "adds"
        sentences = [
            f"Against its own checkpoints the average {noise_verb} {abs(self.measured):.2g}. Their "
            f"lag behind the best one {lag_verb} {abs(self.lag):.2g}."
        ]
        if not self.holds:
            return [
                *sentences,
                f"Curvature predicts a gain of {self.predicted:.2g} against them: the checkpoints "
                "are too far apart for a quadratic prediction to hold.",
            ]
        statistics = f", and {self.statistics:.2g} from BatchNorm" if self.statistics else ""
        layer = max(self.layers, key=self.layers.__getitem__)
        return [
            *sentences,
            f"Curvature predicts {self.predicted:.2g} from removing noise: {self.outliers:.2g} "
            f"along {self.num_outliers} outlier directions, {self.bulk:.2g} in the bulk"
            f"{statistics}.",
            f"The layer that gains most is {layer!r}, with {self.layers[layer]:.2g}.",
        ]

    def plot(self, ax: Axes | None = None) -> Axes:
        from talweg.plots.advice import plot_gain_decomposition

        components = {"outliers": self.outliers, "bulk": self.bulk, "BatchNorm": self.statistics}
        return plot_gain_decomposition(components, self.measured, self.lag, ax)

    def plot_layers(self, ax: Axes | None = None) -> Axes:
        from talweg.plots.advice import plot_layers

        return plot_layers(self.layers, ax)


@dataclass(frozen=True)
class Ablation:
    """The loss of each checkpoint, beside that of the mean of it and all before it."""

    samples: list[float]
    running: list[float | None]
    """None where a long run's mean was skipped."""

    def plot(self, ax: Axes | None = None) -> Axes:
        from talweg.plots.advice import plot_ablation

        return plot_ablation(self.samples, self.running, ax)


@dataclass(frozen=True)
class EMASweep:
    """Each EMA length's loss and metric on the selection split, and those of the last weights."""

    relative_stds: list[float]
    losses: list[float]
    last_loss: float
    metric_name: str | None
    metrics: list[float] | None
    last_metric: float | None


@dataclass(frozen=True, repr=False)
class Advice:
    choice: Candidate
    average: Candidate
    """The best of the averages, whether or not it is the choice."""
    best_single: Candidate
    last: Candidate
    candidates: list[Candidate]
    loss: Outcome
    metric: Outcome | None
    related: bool
    """False if the checkpoints are as far apart as those of different initialisations."""
    names: list[str]
    examples: tuple[int, int]
    """The sizes of the selection and the confirmation split."""
    mode: str
    notes: list[str]
    explanation: Explanation | None
    ablation: Ablation | None
    ema_sweep: EMASweep | None
    """Set if the advice is on a snapshot directory."""
    by: Criterion
    checkpoints: list[Source]
    _write: Callable[[Weights, str | os.PathLike[str], bool], list[str]] = field(compare=False)

    @property
    def should_average(self) -> bool:
        return self.choice.kind != "single"

    @property
    def chosen(self) -> list[Source]:
        """The checkpoints that go into the choice."""
        return [c for c, w in zip(self.checkpoints, self.choice.weights, strict=True) if w]

    @property
    def relative_std(self) -> float | None:
        """The chosen EMA length. None unless the choice is a post-hoc EMA."""
        return self.choice.relative_std

    @property
    def gain(self) -> Estimate:
        """How far the best average's loss is below the best single checkpoint's."""
        return self.loss.gain

    @property
    def verdict(self) -> str:
        if self.should_average:
            outcome, change = self.loss, "falls"
            if self.by == "metric" and self.metric:
                outcome, change = self.metric, "rises"
            prefix, gain = f"Average {self.average.label}", format_estimate(outcome.gain)
            if outcome.gain.value > 2 * outcome.gain.error:
                return f"{prefix}: held-out {outcome.name} {change} by {gain}."
            return f"{prefix}, but expect little: the gain of {gain} may be chance."
        sentence = f"Do not average: keep {self.choice.label}."
        if self.related:
            return sentence
        return f"{sentence} The checkpoints are as far apart as those of different initialisations."

    def save(self, out: str | os.PathLike[str], *, force: bool = False) -> list[str]:
        """Write the choice, with the BatchNorm statistics that it was measured with.

        A .safetensors file is the model's state dict. Any other name gets the checkpoints' format.
        An existing `out` is replaced only with `force`. Returns notes about the output.
        """
        return self._write(self.choice.weights, out, force)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot the candidates; for snapshots, the loss and the metric against `relative_std`."""
        from talweg.plots.advice import plot_candidates, plot_ema_sweep

        if self.ema_sweep:
            return plot_ema_sweep(**asdict(self.ema_sweep), chosen=self.relative_std, ax=ax)
        points = [(c.kind, c.weights, c.loss, c.measured) for c in self.candidates]
        return plot_candidates(points, self.candidates.index(self.choice), ax)

    def as_dict(self) -> dict[str, Any]:
        def serialize(value: Any) -> Any:
            if isinstance(value, list):
                return [serialize(item) for item in value]
            return asdict(value) if is_dataclass(value) and not isinstance(value, type) else value

        names = [f.name for f in fields(self) if f.name not in ("checkpoints", "_write")]
        names = ["verdict", "should_average", "gain", "relative_std", *names]
        result = {name: serialize(getattr(self, name)) for name in names}
        result["chosen"] = [n for n, w in zip(self.names, self.choice.weights, strict=True) if w]
        if self.explanation:
            for name in "predicted", "bulk", "holds", "text":
                result["explanation"][name] = getattr(self.explanation, name)
        return result

    def __repr__(self) -> str:
        return f"Advice({self.verdict!r})"


def format_estimate(estimate: Estimate) -> str:
    """Format as "0.071 ± 0.008": to the error's first digit, or its second if that is 1."""
    decimals = max(-math.floor(math.log10(estimate.error / 2)), 0) if estimate.error > 0 else 3
    return f"{estimate.value:.{decimals}f} ± {estimate.error:.{decimals}f}"
