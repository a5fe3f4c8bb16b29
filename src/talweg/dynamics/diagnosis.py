"""The rules that name a spike's cause. docs/tracking.md lists them."""

from dataclasses import dataclass
from typing import Literal

from talweg.dynamics.evidence import Evidence

Cause = Literal["batch", "learning_rate", "optimizer_state", "unknown"]

MIN_RATE_FACTOR = 2.0
# Other data is unchanged if it shows between these fractions of the spike's rise.
MIN_UNCHANGED_RISE, MAX_UNCHANGED_RISE = -0.3, 0.1
# Of the spike's rise: other data shows at most the first under a bad batch, and at least the
# second under bad weights. A bad batch keeps at least the third after its own update.
MAX_BATCH_REFERENCE_RISE, MIN_WEIGHTS_REFERENCE_RISE, MIN_REPEATED_RISE = 0.2, 0.25, 0.6
# Where other data varies by this fraction of the spike anyway, a batch is blamed only if that
# data is unchanged.
MAX_BATCH_REFERENCE_SPREAD = 0.25
# An unstable mode grows over several steps. A loss that jumps by this factor had no such lead-up.
ABRUPT_FACTOR = 2.0
MAX_STALE_CHANGE, MIN_STALE_RATIO = 0.3, 2.0
# The second-moment ratio alone must reach this, and this multiple of its usual value.
MIN_LEADING_RATIO, MIN_LEADING_FACTOR = 4.0, 3.0
# Gradients also outgrow v̂ at a rate that is too high, where other data already varies this much.
MAX_LEADING_REFERENCE_SPREAD = 0.5

LOWER_THE_RATE = "Lower the learning rate, or warm it up for longer if this was early in the run."


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause
    step: int | None
    explanation: str
    remedy: str


def diagnose_spike(evidence: Evidence, onset: int, is_adaptive: bool) -> Diagnosis | None:
    """Apply the rules in order. The first two see a cause act before the loss responds."""
    return (
        _detect_rate_jump(evidence)
        or _detect_stale_second_moment(evidence)
        or _detect_bad_batch(evidence, onset)
        or _detect_oversized_updates(evidence, onset, is_adaptive)
    )


def _detect_rate_jump(evidence: Evidence) -> Diagnosis | None:
    factor = evidence["learning_rate_factor"]
    is_coincidence = _is_reference_unchanged(evidence) and _is_confined_to_batch(evidence)
    if not factor >= MIN_RATE_FACTOR or is_coincidence:
        return None
    step = evidence.steps["learning_rate_factor"]
    return Diagnosis(
        "learning_rate",
        step,
        f"The learning rate rose by a factor of {factor:.3g} at step {step:,}, and the loss "
        f"followed.{_describe_reference(evidence)}",
        f"Check the schedule at step {step:,}, and any resume there. Lower that rate or warm up.",
    )


def _detect_stale_second_moment(evidence: Evidence) -> Diagnosis | None:
    usual, change = evidence["usual_second_moment_ratio"], evidence["second_moment_change"]
    if change <= MAX_STALE_CHANGE and evidence["second_moment_ratio"] >= MIN_STALE_RATIO:
        step = evidence.steps["second_moment_change"]
        return Diagnosis(
            "optimizer_state",
            step,
            f"By step {step:,} the optimiser's second moment v̂ had fallen to {change:.2g} of its "
            f"previous value in one tensor, and √mean(g²/v̂) reached "
            f"{evidence['second_moment_ratio']:.3g}, where 1 means that v̂ is up to date."
            f"{_describe_reference(evidence)}",
            "Check whether the optimiser's state was reset or loaded wrongly. After a reset, warm "
            "the rate up again. If the gradients had vanished for a while, raise eps.",
        )
    ratio = evidence["leading_second_moment_ratio"]
    was_unstable = evidence["reference_spread"] > MAX_LEADING_REFERENCE_SPREAD
    if ratio >= MIN_LEADING_RATIO and ratio >= MIN_LEADING_FACTOR * usual and not was_unstable:
        step = evidence.steps["leading_second_moment_ratio"]
        return Diagnosis(
            "optimizer_state",
            step,
            f"At step {step:,}, before the loss rose, one tensor's √mean(g²/v̂) jumped from "
            f"{usual:.3g} to {ratio:.3g}: the optimiser's second moment v̂ was out of date."
            f"{_describe_reference(evidence)}",
            "Lower β₂ (to 0.95, for example), raise eps, or clip the update as Adafactor does.",
        )
    return None


def _detect_bad_batch(evidence: Evidence, onset: int) -> Diagnosis | None:
    if not _is_confined_to_batch(evidence):
        return None
    repeated = evidence["repeated_batch_loss"]
    step = evidence.steps["spike_loss"] if evidence.has_same_weights else onset
    return Diagnosis(
        "batch",
        step,
        f"The batch of step {evidence.steps['spike_loss']:,} had a loss of "
        f"{evidence['spike_loss']:.3g}, against the usual {evidence['usual_loss']:.3g}."
        + (
            f" After its update it still had {repeated:.3g}."
            if "repeated_batch_loss" in evidence.values
            else ""
        )
        + _describe_reference(evidence),
        f"Inspect the batch of step {step:,} for corrupt or mislabelled examples, and filter them.",
    )


def _detect_oversized_updates(
    evidence: Evidence, onset: int, is_adaptive: bool
) -> Diagnosis | None:
    is_state_checked = not is_adaptive or "second_moment_ratio" in evidence.values
    if not (evidence["reference_rise"] >= MIN_WEIGHTS_REFERENCE_RISE and is_state_checked):
        return None
    is_batch_cleared = evidence.has_same_weights or _has_batch_recovered(evidence)
    if evidence["onset_factor"] >= ABRUPT_FACTOR and not is_batch_cleared:
        # A bad batch whose update damaged the weights would give the same evidence.
        return None
    headroom = ""
    if (step := evidence.steps.get("learning_rate_headroom")) is not None:
        headroom = f" The headroom was {evidence['learning_rate_headroom']:.3g} at step {step:,}."
    return Diagnosis(
        "learning_rate",
        onset,
        "The updates made the model worse on all data, with no sign of a bad batch or a stale "
        "optimiser state: the learning rate was too high."
        f"{_describe_reference(evidence)}{headroom}",
        LOWER_THE_RATE,
    )


def _has_batch_recovered(evidence: Evidence) -> bool:
    """Return whether the batch's loss fell by more than one update can teach a bad batch."""
    usual = evidence["usual_loss"]
    max_loss = usual + MIN_REPEATED_RISE * (evidence["spike_loss"] - usual)
    return evidence["repeated_batch_loss"] < max_loss


def _is_confined_to_batch(evidence: Evidence) -> bool:
    if not evidence["reference_rise"] <= MAX_BATCH_REFERENCE_RISE or _has_batch_recovered(evidence):
        return False
    is_volatile = evidence["reference_spread"] > MAX_BATCH_REFERENCE_SPREAD
    return not is_volatile or _is_reference_unchanged(evidence)


def _is_reference_unchanged(evidence: Evidence) -> bool:
    """Return whether other data did not rise, and no update can have repaired it unseen."""
    is_conclusive = evidence.has_same_weights or "repeated_batch_loss" in evidence.values
    # A loss far below the expected one shows only that the expectation is too high.
    return is_conclusive and MIN_UNCHANGED_RISE <= evidence["reference_rise"] <= MAX_UNCHANGED_RISE


def _describe_reference(evidence: Evidence) -> str:
    if "reference_rise" not in evidence.values:
        return ""
    moment = f"after step {evidence.steps['reference_loss']:,}"
    if evidence.has_same_weights:
        moment = f"at the weights of step {evidence.steps['spike_loss']:,}"
    return (
        f" On other data the loss was {evidence['reference_loss']:.3g} {moment}, where "
        f"{evidence['expected_reference_loss']:.3g} was expected."
    )
