"""The signals around one instability, as stacked plots on a shared step axis."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from talweg.dynamics import Instability, Phases
from talweg.plots.series import Array, create_step_axes, plot_series, widen_flat_range
from talweg.plots.style import (
    GREY,
    INK,
    add_legend,
    create_palette,
    escape_label,
    set_log_scale_if_wide,
)
from talweg.report.columns import (
    find_learning_rate_columns,
    get_series_title,
    select_gradient_norm_column,
    select_phase_column,
)
from talweg.storage.runs import Run

PEAK_COLOR, COOLING_COLOR = "#fbdcc6", "#dfeffa"
# The context on each side of an instability, in samples of the loss.
MIN_MARGIN = 25
# Columns whose value 1 separates stable from unstable, with that line's label.
REFERENCE_LINES = {"learning_rate_headroom": "Critical rate", "stability_ratio": "Threshold"}


@dataclass(frozen=True)
class Series:
    column: str
    label: str
    steps: Array
    values: Array


def select_window(phases: Phases, instability: Instability) -> tuple[int, int]:
    """Return the first and last step to plot, which include the step of the cause."""
    start = min(instability.start, instability.cause_step or instability.start)
    first, last = map(int, np.searchsorted(phases.steps, [start, instability.end]))
    margin = max((last - first) // 2, MIN_MARGIN)
    window = phases.steps[max(first - margin, 0) : last + margin]
    return int(window[0]), max(int(window[-1]), instability.end)


def read_series(run: Run, column: str, window: tuple[int, int]) -> Series:
    rows = slice(*np.searchsorted(run["step"], [window[0], window[1] + 1]))
    steps = run["step"][rows]
    values = run[column][rows] if column in run else np.full(len(steps), np.nan)
    is_present = ~np.isnan(values)
    return Series(column, get_series_title(run, column), steps[is_present], values[is_present])


def select_signal_rows(run: Run, phases: Phases, instability: Instability) -> list[list[Series]]:
    """Return the series of each plot, without those that have no value near the instability."""
    window = select_window(phases, instability)
    loss_columns = [select_phase_column(run, phases), "training_loss", "reference_loss"]
    column_groups = [
        list(dict.fromkeys(loss_columns)),
        find_learning_rate_columns(run),
        [select_gradient_norm_column(run)],
        ["update_ratio"],
        ["second_moment_ratio"],
        ["learning_rate_headroom"],
        ["stability_ratio"],
    ]
    rows = ([read_series(run, column, window) for column in group] for group in column_groups)
    return [present for row in rows if (present := [item for item in row if len(item.steps)])]


def plot_signals(
    rows: Sequence[Sequence[Series]], instability: Instability, *, axes: Sequence[Axes]
) -> None:
    """Draw each row on its Axes. The first legend also names the marks that all rows share."""
    for index, (row, ax) in enumerate(zip(rows, axes, strict=True)):
        create_step_axes(ax, "")
        ax.yaxis.set_major_locator(MaxNLocator(3))
        for series, color in zip(row, create_palette(len(row)), strict=True):
            # A line would suggest that the steps between sparse samples were measured.
            is_sparse = 2 * len(series.steps) < len(rows[0][0].steps)
            style = {"linestyle": "", "marker": "o"} if is_sparse else {}
            label = escape_label(series.label, 40)
            plot_series(ax, series.steps, series.values, color, label, **style)
        if reference := REFERENCE_LINES.get(row[0].column):
            ax.axhline(1, color=GREY, linestyle="--", linewidth=0.9, label=reference)
        ax.yaxis.set_major_formatter("{x:g}")
        widen_flat_range(ax, 0.2)
        set_log_scale_if_wide(ax, max_ticks=4)
        _mark_instability(ax, instability, is_labelled=index == 0)
        add_legend(ax)
        ax.label_outer()


def _mark_instability(ax: Axes, instability: Instability, *, is_labelled: bool) -> None:
    # Half a step on each side keeps a one-step instability visible.
    span = ax.axvspan(instability.start - 0.5, instability.end + 0.5, color=PEAK_COLOR, zorder=0)
    span.set(alpha=0.6, linewidth=0, label="Instability" if is_labelled else None)
    if instability.cause_step is not None:
        line = ax.axvline(instability.cause_step, color=INK, linestyle=":", linewidth=0.9)
        line.set_label("Cause" if is_labelled else "")
