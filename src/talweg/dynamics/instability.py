"""One instability of a run, with its diagnosis."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from talweg.dynamics.diagnosis import LOWER_THE_RATE, Cause, Diagnosis, diagnose_spike
from talweg.dynamics.evidence import EFFECT_STEPS, Evidence, SeriesIndex, collect_evidence
from talweg.dynamics.regime import (
    MIN_EXACT_COSINE,
    Regime,
    assess_stability_ratio,
    get_settling_steps,
)
from talweg.dynamics.spikes import Array, Spike
from talweg.storage.runs import Run

# An oscillation grows for some steps before it shows in the loss.
LEAD_STEPS = 5
# The largest spacing, in steps, at which samples cannot miss an instability.
DENSE_SPACING = 5


@dataclass(frozen=True)
class ExampleLoss:
    index: int
    """In the step's batch, or through its micro-batches in order."""
    loss: float
    rank: int


@dataclass(frozen=True)
class Instability:
    """The loss rose from step `start` to step `peak`, and cooled until step `end`."""

    start: int
    peak: int
    end: int
    loss_before: float
    loss_peak: float
    height: float
    """The ratio of the loss at the peak to the loss before."""
    stability_ratio: float | None
    """The highest ratio of sharpness to threshold during the rise."""
    rotation: float | None
    """The top eigenvector's largest rotation between two measurements, in degrees."""
    layers: dict[str, float]
    """Mean shares of the top eigenvector during the rise, largest first."""
    diverged: bool
    learning_rate_to_blame: bool | None
    """None if the log cannot tell."""
    explanation: str
    cause: Cause = "unknown"
    cause_step: int | None = None
    """The step of the batch, or at which the rate or the optimiser's state was seen to change."""
    remedy: str = ""
    evidence: dict[str, float] = field(default_factory=dict)
    """The measurements behind `cause`."""
    suspect_layers: tuple[str, ...] = ()
    """The tensor with the stale second moment, then those whose gradient norm grew most."""
    worst_examples: tuple[ExampleLoss, ...] = ()
    """If the cause is a batch that was passed to `Tracker.step`: its examples of highest loss."""

    def __str__(self) -> str:
        rise = f"rose from {self.loss_before:.3g} to {self.loss_peak:.3g}"
        if self.diverged:
            rise = f"diverged from {self.loss_before:.3g}"
        parts = [f"Steps {self.start:,} to {self.end:,}: the loss {rise}.", self.explanation]
        if examples := [f"{each.index} ({each.loss:.3g})" for each in self.worst_examples]:
            parts.append(f"The examples of highest loss were {', '.join(examples)}.")
        if self.suspect_layers:
            parts.append(f"The tensors most affected were {', '.join(self.suspect_layers)}.")
        if self.rotation is not None:
            parts.append(f"The top eigenvector turned by up to {self.rotation:.0f}°.")
        if leading := [f"{name} ({share:.0%})" for name, share in list(self.layers.items())[:3]]:
            parts.append(f"The sharpest direction lay most in the layers {', '.join(leading)}.")
        return " ".join([*parts, self.remedy]).strip()


class InstabilityBuilder:
    def __init__(self, run: Run, regime: Regime) -> None:
        self._run, self._regime, self._index = run, regime, SeriesIndex(run)
        self._event_details = {(event.kind, event.step): event.details for event in run.events}

    def build(self, spike: Spike, diverged: bool) -> Instability:
        start, peak, end = spike.start, spike.peak, spike.end
        _, ratios = self._index.get_range("stability_ratio", start - LEAD_STEPS, peak)
        ratio = float(ratios.max()) if len(ratios) else None
        is_dense = len(ratios) * DENSE_SPACING > peak - max(start - LEAD_STEPS, 0)
        evidence = collect_evidence(self._index, spike)
        blame, diagnosis = self._diagnose(spike, evidence, ratio, is_dense)
        _, alignments = self._index.get_range("eigenvector_alignment", start, end)
        examples = self._find_event("worst_examples", spike.onset).get("examples", ())
        return Instability(
            start=start,
            peak=peak,
            end=end,
            loss_before=spike.loss_before,
            loss_peak=spike.loss_peak,
            height=spike.height,
            stability_ratio=ratio,
            rotation=math.degrees(math.acos(min(alignments.min(), 1))) if len(alignments) else None,
            layers=self._average_layer_shares(start, peak)
            or self._average_layer_shares(start - LEAD_STEPS, end),
            diverged=diverged,
            learning_rate_to_blame=blame,
            explanation=diagnosis.explanation,
            cause=diagnosis.cause,
            cause_step=diagnosis.step,
            remedy=diagnosis.remedy,
            evidence=evidence.values,
            suspect_layers=self._find_suspect_layers(spike, evidence, diagnosis.cause),
            worst_examples=tuple(
                ExampleLoss(each["index"], each["loss"], each["rank"])
                for each in examples
                if diagnosis.cause == "batch"
            ),
        )

    def _diagnose(
        self, spike: Spike, evidence: Evidence, ratio: float | None, is_dense: bool
    ) -> tuple[bool | None, Diagnosis]:
        """Return `learning_rate_to_blame` and the diagnosis."""
        settling_steps = get_settling_steps(self._run)
        if 0 < spike.peak <= settling_steps:
            explanation = (
                "It came in the first steps of an adaptive optimiser, which move each weight by "
                "about the whole learning rate or more. The threshold says little there, but the "
                "rate is the first suspect: warm it up, or lower it."
            )
            return None, Diagnosis("unknown", None, explanation, "")
        regime = self._regime
        _, cosines = self._index.get_range(
            "training_gradient_cosine", spike.start - LEAD_STEPS, spike.peak
        )
        if regime == "full batch" and (cosines < MIN_EXACT_COSINE).any():
            # One corrupt batch, for example, in a run that is otherwise exact.
            regime = "minibatch"
        blame, assessment = assess_stability_ratio(self._run, regime, ratio, is_dense)
        diagnosis = diagnose_spike(evidence, spike.onset, is_adaptive=settling_steps > 0)
        if blame and not (diagnosis and diagnosis.cause == "optimizer_state"):
            return True, Diagnosis("learning_rate", spike.start, assessment, LOWER_THE_RATE)
        if diagnosis and not (blame is False and diagnosis.cause == "learning_rate"):
            return diagnosis.cause == "learning_rate", diagnosis
        if "reference_rise" in evidence.values:
            fraction = evidence["reference_rise"]
            probe = f"Other data showed {fraction:.0%} of the rise, which leaves the cause open."
            remedy = "Resume from before it with another order of the data, or half the rate."
        else:
            probe = (
                "The log does not compare the rise with other data, so it cannot tell the cause."
            )
            remedy = "Resume from before it with Tracker(every=1) and step(loss, batch=batch)."
        return blame, Diagnosis("unknown", None, f"{assessment} {probe}", remedy)

    def _find_suspect_layers(
        self, spike: Spike, evidence: Evidence, cause: Cause
    ) -> tuple[str, ...]:
        suspects = list(self._find_event("gradient_growth", spike.onset).get("tensors", ()))
        if cause == "optimizer_state":
            step = evidence.steps["second_moment_ratio"]
            (index,) = self._index.get_range("second_moment_tensor", step, step)[1].astype(int)
            suspects[:0] = self._run.facts["tracker"]["parameter_names"][index : index + 1]
        return tuple(dict.fromkeys(suspects))

    def _find_event(self, kind: str, onset: int) -> dict[str, Any]:
        """Return the details of the event nearest to `onset`, or nothing."""
        offsets = sorted(range(-EFFECT_STEPS, EFFECT_STEPS + 1), key=abs)
        details = (self._event_details.get((kind, onset + offset)) for offset in offsets)
        return next(filter(None, details), {})

    def _average_layer_shares(self, first: int, last: int) -> dict[str, float]:
        table = self._run.layer_shares
        rows = slice(*np.searchsorted(table["step"], [first, last + 1]))
        if rows.start == rows.stop:
            return {}
        shares = {
            name: float(np.nansum(column[rows]) / (rows.stop - rows.start))
            for name, column in table.items()
            if name != "step"
        }
        return dict(sorted(shares.items(), key=lambda item: -item[1]))


def settled_ratios(run: Run) -> tuple[NDArray[np.int64], Array]:
    """Return the steps after `get_settling_steps` that have a stability ratio, and the ratios."""
    steps, ratios = run.series("stability_ratio")
    is_settled = steps > get_settling_steps(run)
    return steps[is_settled], ratios[is_settled]
