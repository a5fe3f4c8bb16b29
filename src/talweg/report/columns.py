"""Column selection, and display names of columns and runs."""

import re
from collections.abc import Sequence
from pathlib import PurePath

import numpy as np

from talweg.dynamics import Instability, Phases
from talweg.storage.runs import Run

TITLES = {
    "loss": "Loss",
    "training_loss": "Training batch loss",
    "held_out_loss": "Held-out loss",
    "live_loss": "Live model",
    "average_loss": "Average",
    "learning_rate": "Learning rate",
    "reference_loss": "Reference batch loss",
    "gradient_norm": "Objective's gradient norm",
    "training_gradient_norm": "Gradient norm (as applied)",
    "unclipped_gradient_norm": "Gradient norm (pre-clip)",
    "update_ratio": "Update / weights",
    "second_moment_ratio": "Second-moment ratio",
    "learning_rate_headroom": "Learning-rate headroom",
    "sharpness": "Sharpness",
    "preconditioned_sharpness": "Preconditioned sharpness",
    "batch_sharpness": "Batch sharpness",
    "threshold": "Threshold",
    "stability_ratio": "Sharpness / threshold",
    "most_negative": "Most negative eigenvalue",
    "gradient_eigenvector_alignment": "Gradient along the eigenvector",
    "sane": "SANE",
    "sane_v1": "SANE (earlier definition)",
    "effective_parameters": "N_eff",
}
CAPTIONS = {
    "loss": "“Loss” is that of the tracker's objective, on fixed data.",
    "training_loss": "The loss of each step's own batch.",
    "learning_rate_headroom": (
        "The critical learning rate over the rate in use. Under 1, the update raised the loss of "
        "its own batch."
    ),
    "training_gradient_norm": "As the optimiser received it, so flat wherever it was clipped.",
    "update_ratio": "‖Δθ‖ / ‖θ‖ of each step.",
    "second_moment_ratio": (
        "The largest √mean(g²/v̂) of any tensor. Far above 1, the optimiser's second moment is out "
        "of date."
    ),
    "stability_ratio": (
        "Above 1, exact gradient steps overshoot and grow. Minibatch or clipped steps can be "
        "stable far above it."
    ),
    "sharpness": "The Hessian's largest eigenvalue.",
    "sane_v1": "Logged before the run was resumed. It is not comparable with the later SANE.",
}
CAUSE_TITLES = {
    "batch": "Bad batch",
    "learning_rate": "Learning rate too high",
    "optimizer_state": "Stale optimiser state",
    "unknown": "Cause unknown",
}
MIN_MEASUREMENT_COUNT = 5
_UNTITLED_COLUMNS = (
    "step",
    "training_gradient_cosine",
    "training_gradient_scale",
    "critical_learning_rate",
    "curvature_examples",
    "second_moment_tensor",
    "second_moment_change",
    "repeated_batch_loss",
)
_QUALIFIED_PATTERN = re.compile(r"learning_rate/\d+|average_loss/.+", re.DOTALL)
_ALIGNMENT_PATTERN = re.compile(
    r"(?P<vector>gradient|eigenvector(_\d+)?)_(?P<measure>(mis)?alignment)"
)


def get_column_title(column: str) -> str:
    if match := _ALIGNMENT_PATTERN.fullmatch(column):
        vector = match["vector"]
        return "Top eigenvector" if vector == "eigenvector" else vector.replace("_", " ").title()
    return TITLES.get(column, column)


def get_series_title(run: Run, column: str) -> str:
    """Return the title of a column whose meaning depends on the run's metadata, or of any other."""
    if column == "sane" and not run.sane_definition.is_current:
        return TITLES["sane_v1"]
    groups = run.facts.get("tracker", {}).get("parameter_groups") or ()
    group_titles = {
        f"learning_rate/{index}": f"Rate of {name}" for index, name in enumerate(groups)
    }
    return group_titles.get(column) or get_column_title(column)


def find_learning_rate_columns(run: Run) -> list[str]:
    """Return a column for each distinct schedule, or the largest rate's if there are too many."""
    distinct = {
        run[name].tobytes(): name for name in reversed(run) if name.startswith("learning_rate/")
    }
    return [*reversed(distinct.values())] if 1 < len(distinct) <= 4 else ["learning_rate"]


def select_gradient_norm_column(run: Run) -> str:
    """Prefer the norm before clipping, since clipping flattens the spikes."""
    preferred = ("unclipped_gradient_norm", "training_gradient_norm")
    return next((name for name in preferred if name in run), "gradient_norm")


def get_spectrum_steps(run: Run) -> int | None:
    return run.facts.get("tracker", {}).get("spectrum_steps")


def find_alignment_columns(run: Run, measure: str) -> list[str]:
    """Return the "alignment" or "misalignment" column of each tracked vector."""
    matches = (_ALIGNMENT_PATTERN.fullmatch(name) for name in run)
    return [match.string for match in matches if match and match["measure"] == measure]


def find_user_columns(run: Run) -> list[str]:
    """Return the columns logged through `Tracker.log` under user-defined names."""
    return [
        name
        for name in run
        if name not in (*TITLES, *_UNTITLED_COLUMNS)
        and not (_ALIGNMENT_PATTERN.fullmatch(name) or _QUALIFIED_PATTERN.fullmatch(name))
    ]


def select_loss_column(run: Run) -> str:
    """Return the objective's loss column, unless it is much sparser than the training loss."""
    is_sparse = len(run.series("training_loss")[0]) > 2 * len(run.series("loss")[0])
    return "training_loss" if is_sparse else "loss"


def select_phase_column(run: Run, phases: Phases) -> str:
    """Return the loss column from which `phases` was computed."""
    return "loss" if np.array_equal(phases.steps, run.series("loss")[0]) else "training_loss"


def sort_by_height(phases: Phases) -> list[Instability]:
    """Sort by descending height, with a divergence first."""
    return sorted(phases.instabilities, key=lambda item: (not item.diverged, -item.height))


def select_sharpness_column(run: Run) -> str:
    """Return the sharpness column to which the threshold applies."""
    return "preconditioned_sharpness" if "preconditioned_sharpness" in run else "sharpness"


def get_run_names(runs: Sequence[Run]) -> list[str]:
    """Return the shortest path suffixes that distinguish the run directories."""
    paths, depth = [run.path for run in runs], 1
    while len({path.parts[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return [PurePath(*path.parts[-depth:]).as_posix() for path in paths]
