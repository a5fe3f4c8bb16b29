"""Plots of run logs. Each takes runs or their directories, and `ax`, and returns the Axes."""

import os
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex

from talweg import dynamics
from talweg.errors import InputError
from talweg.plots.series import (
    Array,
    create_step_axes,
    plot_series,
    plot_vertical_lines,
    shade_spans,
    split_into_buckets,
    widen_flat_range,
)
from talweg.plots.style import (
    BLUE,
    FAINT,
    GREEN,
    GREY,
    INK,
    PURPLE,
    RED,
    add_legend,
    create_palette,
    escape_label,
    set_log_scale_if_wide,
)
from talweg.report.averagers import read_averagers
from talweg.report.columns import (
    CAUSE_TITLES,
    find_alignment_columns,
    find_learning_rate_columns,
    get_column_title,
    get_run_names,
    get_series_title,
    select_loss_column,
    select_phase_column,
    select_sharpness_column,
    sort_by_height,
)
from talweg.report.signals import (
    COOLING_COLOR,
    PEAK_COLOR,
    REFERENCE_LINES,
    read_series,
    select_window,
)
from talweg.storage.runs import Run, load_run

Source = Run | str | os.PathLike[str]

# With more runs the legend would be taller than the plot. The report's table is the key there.
MAX_LEGEND_RUNS = 12
_CAUSE_MARKERS = {
    "batch": ("o", PURPLE),
    "learning_rate": ("^", RED),
    "optimizer_state": ("s", GREEN),
    "unknown": ("D", GREY),
}


def loss(run: Source, *, ax: Axes | None = None) -> Axes:
    """The objective's loss, with the training and held-out losses if they were logged."""
    run = load_run(run)
    colors = {"training_loss": GREY, "loss": BLUE, "held_out_loss": GREEN}
    return _finalize_axes(
        _plot_columns(
            run, colors if "loss" in run else colors | {"training_loss": BLUE}, "Loss", ax
        ),
        [run],
    )


def sharpness(run: Source, *, ax: Axes | None = None) -> Axes:
    """The sharpness that the optimiser's threshold applies to, against that threshold."""
    run = load_run(run)
    colors = {select_sharpness_column(run): RED, "batch_sharpness": PURPLE}
    ax = _plot_columns(run, colors, "Curvature", ax)
    steps, thresholds = run.series("threshold")
    # A line through one point would be invisible.
    style = {"marker": "_" if len(steps) == 1 else "", "markersize": 14, "linewidth": 0.9}
    plot_series(ax, steps, thresholds, INK, "Threshold", linestyle="--", **style)
    return _finalize_axes(ax, [run], log_scale_ratio=300)


def learning_rate(run: Source, *, ax: Axes | None = None) -> Axes:
    """The rate that each step used, by parameter group where those differ."""
    run = load_run(run)
    columns = find_learning_rate_columns(run)
    colors = dict(zip(columns, create_palette(len(columns)), strict=True))
    ax = _plot_columns(run, colors, "Learning rate", ax)
    return _finalize_axes(ax, [run], log_scale_ratio=np.inf if len(columns) == 1 else 20)


def sane(run: Source, *, ax: Axes | None = None) -> Axes:
    """SANE and N_eff."""
    run = load_run(run)
    ax = _plot_columns(run, {"sane": GREEN, "effective_parameters": GREY}, "Directions", ax)
    return _finalize_axes(ax, [run], log_scale_ratio=np.inf)


def alignment(run: Source, *, ax: Axes | None = None) -> Axes:
    """|cos| between one measurement and the next, of the gradient and the top eigenvector."""
    return _plot_alignment(load_run(run), "alignment", "|cos|", 1, ax)


def misalignment(run: Source, *, ax: Axes | None = None) -> Axes:
    """|1 − cos|, which is 2 for a gradient that reverses."""
    return _plot_alignment(load_run(run), "misalignment", "|1 − cos|", 2, ax)


def phases(run: Source, found: dynamics.Phases | None = None, *, ax: Axes | None = None) -> Axes:
    """The loss with its peak and cooling phases shaded. `found` avoids recomputing them."""
    run = load_run(run)
    found = found or dynamics.phases(run)
    ax = _plot_columns(run, {select_phase_column(run, found): BLUE}, "Loss", ax)
    _shade_phases(ax, found.instabilities)
    _finalize_axes(ax, [run])
    for cause, (marker, color) in _CAUSE_MARKERS.items():
        if peaks := [item.peak for item in found.instabilities if item.cause == cause]:
            ax.plot(
                peaks,
                [0.97] * len(peaks),
                marker,
                color=color,
                markersize=5,
                label=CAUSE_TITLES[cause],
                transform=ax.get_xaxis_transform(),
            )
    add_legend(ax)
    return ax


def instability(
    run: Source, found: dynamics.Phases | None = None, *, rank: int = 1, ax: Axes | None = None
) -> Axes:
    """The `rank`-th largest instability up close: the loss, and sharpness over threshold."""
    run = load_run(run)
    found = found or dynamics.phases(run)
    if not 1 <= rank <= (count := len(found.instabilities)):
        raise InputError(f"rank is {rank}, and the run {run.name!r} has {count} instabilities.")
    window = select_window(found, sort_by_height(found)[rank - 1])
    losses = read_series(run, select_phase_column(run, found), window)
    ratios = read_series(run, "stability_ratio", window)
    ax = create_step_axes(ax, "Loss")
    plot_series(ax, losses.steps, losses.values, BLUE, losses.label)
    _shade_phases(ax, found.instabilities)
    set_log_scale_if_wide(ax)
    twins = []
    if len(ratios.steps):
        twins.append(twin := create_step_axes(ax.twinx(), ratios.label))
        twin.grid(False)
        twin.yaxis.label.set_color(RED)
        plot_series(twin, ratios.steps, ratios.values, RED, ratios.label)
        twin.axhline(1, color=RED, linestyle=":", linewidth=0.9, label="Threshold")
        set_log_scale_if_wide(twin)
    add_legend(ax, twins=twins)
    return ax


def spectrum(run: Source, *, top: int = 10, ax: Axes | None = None) -> Axes:
    """The `top` largest Ritz values over time. Values above the grey bulk are the outliers."""
    run = load_run(run)
    steps, *columns = _require_table(run, run.spectra, "spectrum").values()
    ax = create_step_axes(ax, "Eigenvalue")
    plotted = columns[:top]
    for rank, values in enumerate(plotted, start=1):
        color = to_hex(colormaps["viridis"](0.85 * (rank - 1) / len(plotted)))
        label = f"Eigenvalue {rank}"
        if 1 < rank < len(plotted) > 3:
            label = f"Eigenvalues 2 to {len(plotted) - 1}"
        plot_series(ax, steps[values > 0], values[values > 0], color, label, linewidth=1)
    _finalize_axes(ax, [run], log_scale_ratio=5)
    lowest = np.fmin.reduce(columns)
    if (lowest < 0).any():
        buckets, limits = split_into_buckets(steps), ax.get_ylim()
        width = [np.clip(-np.median(lowest[bucket]), *limits) for bucket in buckets]
        starts = [steps[bucket.start] for bucket in buckets]
        ax.fill_between(starts, limits[0], width, color=FAINT, label="Bulk", zorder=0)
        ax.set_ylim(limits)
        add_legend(ax)
    return ax


def layers(run: Source, *, top: int = 5, ax: Axes | None = None) -> Axes:
    """Each layer's share of the top eigenvector; all but the `top` largest are summed."""
    run = load_run(run)
    shares = _require_table(run, run.layer_shares, "layer_shares")
    steps = shares.pop("step")
    buckets = split_into_buckets(steps, 150)
    starts = np.array([bucket.start for bucket in buckets])
    sizes = np.diff(starts, append=len(steps))
    means = {name: np.add.reduceat(np.nan_to_num(v), starts) / sizes for name, v in shares.items()}
    largest = sorted(means, key=lambda name: -means[name].sum())[:top]
    bands = [
        (escape_label(name or "model", 22), means.pop(name)) for name in shares if name in largest
    ]
    colors = create_palette(len(bands))
    if means:
        bands.append(("Others", np.sum(list(means.values()), axis=0)))
    labels, heights = zip(*bands, strict=True)
    ax = create_step_axes(ax, "Share of the top eigenvector")
    ax.stackplot(steps[starts], heights, labels=labels, colors=[*colors, FAINT], alpha=0.85)
    ax.margins(0)
    add_legend(ax, columns=6 if max(map(len, labels)) < 7 else 2)
    return ax


def averaging(run: Source, *, ax: Axes | None = None) -> Axes:
    """The loss of the live model and of each average, with the samples and restarts."""
    run = load_run(run)
    averagers = read_averagers(run)
    compared = [averager for averager in averagers if len(averager.steps)]

    def get_event_steps(*kinds: str) -> Array:
        steps = [step for averager in averagers for step in averager.get_event_steps(*kinds)]
        return np.unique(steps)

    samples = get_event_steps("start", "sample")
    ax = create_step_axes(ax, "Loss")
    if compared:
        all_steps = np.concatenate([averager.steps for averager in compared])
        steps, indices = np.unique(all_steps, return_index=True)
        live_losses = np.concatenate([averager.live_losses for averager in compared])[indices]
        plot_series(ax, steps, live_losses, GREY, "Live model")
        colors = create_palette(len(averagers)) if len(averagers) > 1 else [GREEN]
        for averager, color in zip(averagers, colors, strict=True):
            label = escape_label(averager.name or "Average", 22)
            plot_series(ax, averager.steps, averager.average_losses, color, label)
    else:
        steps, values = run.series(column := select_loss_column(run))
        # The steep fall of the first steps would dominate the y range.
        is_shown = steps >= (0.75 * samples[0] if len(samples) else 0)
        plot_series(ax, steps[is_shown], values[is_shown], BLUE, get_column_title(column))
    ax.yaxis.set_visible(bool(ax.lines))
    ax.margins(y=0.1)
    label = "Sample" if len(get_event_steps("sample")) else "Start of averaging"
    plot_vertical_lines(ax, samples, 0.03, INK, label, linewidth=0.6)
    for kind, label, style in (("period", "End of a period", ":"), ("restart", "Restart", "--")):
        plot_vertical_lines(ax, get_event_steps(kind), 1, PURPLE, label, linestyle=style, zorder=1)
    return _finalize_axes(ax, [run])


def compare(column: str, *runs: Source, ax: Axes | None = None) -> Axes:
    """Any column of the log, for one run or several."""
    loaded = [load_run(run) for run in runs]
    present = [run for run in loaded if column in run]
    if not present:
        raise InputError(f"No run has the column {column!r}.")
    if column == "sane" and len(definitions := {run.sane_definition for run in present}) > 1:
        raise InputError(
            f"These runs define SANE differently: {' and '.join(sorted(map(str, definitions)))}. "
            "Plot each definition's runs separately."
        )
    title = escape_label(get_series_title(present[0], column), 40)
    ax = create_step_axes(ax, title)
    for run, name, color in zip(
        loaded, get_run_names(loaded), create_palette(len(loaded)), strict=True
    ):
        label = title if len(loaded) == 1 else escape_label(name, 28)
        plot_series(
            ax, *run.series(column), color, label if len(loaded) <= MAX_LEGEND_RUNS else None
        )
    # A sparse column shares the step range of the run's other figures.
    ax.update_datalim(
        [(step, 0) for run in present for step in run["step"][[0, -1]]], updatey=False
    )
    if column in REFERENCE_LINES:
        ax.axhline(1, color=INK, linestyle="--", linewidth=0.9, label=REFERENCE_LINES[column])
    return _finalize_axes(ax, loaded)


def _plot_columns(run: Run, colors: dict[str, str], ylabel: str, ax: Axes | None) -> Axes:
    if not colors.keys() & run.keys():
        raise InputError(f"The run {run.name!r} has no {' or '.join(map(repr, colors))} to plot.")
    ax = create_step_axes(ax, ylabel)
    for name, color in colors.items():
        plot_series(
            ax,
            *run.series(name),
            color,
            escape_label(get_series_title(run, name)),
            alpha=0.6 if color == GREY else 1,
        )
    return ax


def _require_table(run: Run, table: dict[str, Array], measure: str) -> dict[str, Array]:
    if not len(table["step"]):
        raise InputError(f"The run {run.name!r} did not measure {measure!r}.")
    return dict(table)


def _plot_alignment(
    run: Run, measure: str, ylabel: str, upper_limit: float, ax: Axes | None
) -> Axes:
    columns = find_alignment_columns(run, measure) or [f"eigenvector_{measure}"]
    ax = _plot_columns(
        run, dict(zip(columns, create_palette(len(columns)), strict=True)), ylabel, ax
    )
    ax.set_ylim(-0.03 * upper_limit, 1.03 * upper_limit)
    add_legend(ax)
    return ax


def _shade_phases(ax: Axes, found: Sequence[dynamics.Instability]) -> None:
    shade_spans(
        ax,
        [(item.peak, item.end) for item in found if item.end > item.peak],
        COOLING_COLOR,
        "Cooling",
    )
    shade_spans(ax, [(item.start, item.peak) for item in found], PEAK_COLOR, "Peak")


def _finalize_axes(
    ax: Axes, runs: Sequence[Run], log_scale_ratio: float = 20, columns: int = 3
) -> Axes:
    if diverged := [run.diverged_at for run in runs if run.diverged_at is not None]:
        # The last values before a NaN would dominate the y range.
        series = [y for line in ax.lines if len(y := np.asarray(line.get_ydata())) > 2]
        typical = max((max(y[0], np.median(y[: len(y) // 4 + 1])) for y in series), default=0)
        if 0 < typical < ax.dataLim.y1 / 100:
            ax.dataLim.y1 = 100 * typical
        plot_vertical_lines(ax, np.sort(diverged), 1, RED, "Diverged", linestyle="-.")
    # On a narrower range, matplotlib would label the ticks as offsets from the value.
    widen_flat_range(ax, 0.02)
    set_log_scale_if_wide(ax, log_scale_ratio)
    add_legend(ax, columns)
    return ax
