"""When the stability threshold applies to a run, and what the ratio to it then shows."""

from typing import Literal

import numpy as np

from talweg.storage.runs import Run

Regime = Literal["full batch", "minibatch", "clipped", "unknown"]

# The optimiser's gradient counts as the objective's above this cosine and within this tolerance.
MIN_EXACT_COSINE, SCALE_TOLERANCE = 0.999, 0.02
# Sharpness is accurate to 1%. Below MAX_STABLE_RATIO, the quadratic model rules out the rate.
AT_THRESHOLD, MAX_STABLE_RATIO = 0.99, 0.9
# Until Adam has this many gradients, its preconditioner puts even a healthy run over the threshold.
SETTLING_STEPS = 5

_VIOLATED_ASSUMPTIONS = {
    "minibatch": "the optimiser's gradients were noisy (minibatches or dropout)",
    "clipped": "the optimiser's gradients were clipped or rescaled",
    "unknown": "the optimiser's own gradients were not seen",
}


def infer_regime(run: Run) -> Regime:
    """Return whether the optimiser used the objective's exact gradient, as thresholds assume."""
    _, cosines = run.series("training_gradient_cosine")
    _, scales = run.series("training_gradient_scale")
    if not len(cosines):
        return "unknown"
    if np.median(cosines) < MIN_EXACT_COSINE:
        return "minibatch"
    rescaled = (cosines >= MIN_EXACT_COSINE) & (np.abs(scales - 1) > SCALE_TOLERANCE)
    return "clipped" if rescaled.any() else "full batch"


def get_settling_steps(run: Run) -> int:
    """Return the step up to which the stability ratio is uninformative."""
    metadata = run.facts.get("tracker", {})
    # The first release stored only the optimiser's class name.
    is_adaptive = metadata.get(
        "adaptive", metadata.get("optimizer") in ("Adam", "AdamW", "RMSprop")
    )
    return SETTLING_STEPS if is_adaptive else 0


def assess_stability_ratio(
    run: Run, regime: Regime, ratio: float | None, is_dense: bool
) -> tuple[bool | None, str]:
    """Return whether `ratio`, the highest during a rise, blames the learning rate, and why."""
    if ratio is None:
        if "stability_ratio" not in run:
            return None, "No threshold was logged."
        return None, "Sharpness was not measured during the rise."
    reached = f"Sharpness reached {ratio:.3g} times the threshold"
    if regime != "full batch":
        return (
            None,
            f"{reached}, but that assumes exact gradients and {_VIOLATED_ASSUMPTIONS[regime]}.",
        )
    if ratio >= AT_THRESHOLD:
        return True, f"{reached}: the learning rate was too high for the curvature there."
    if run.facts.get("tracker", {}).get("reduced"):
        return None, f"{reached}, but only some of the parameters were measured."
    if not is_dense:
        return None, f"{reached}, but it may have gone higher between measurements."
    if ratio >= MAX_STABLE_RATIO:
        return None, f"{reached}, which is too near it to rule the learning rate in or out."
    return False, f"{reached} and no more, so the learning rate was not the cause."
