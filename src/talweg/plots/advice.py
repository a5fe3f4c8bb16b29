"""The candidates for an average, and the decomposition of its gain."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from talweg.plots.style import (
    BLUE,
    GREEN,
    GREY,
    INK,
    ORANGE,
    PURPLE,
    RED,
    SKY,
    add_legend,
    create_axes,
    escape_label,
)

_KIND_COLORS = {"single": GREY, "window": BLUE, "decay": GREEN, "soup": ORANGE}
_MAX_LAYER_COUNT = 10


def plot_candidates(
    candidates: Sequence[tuple[str, Sequence[float], float, bool]],
    chosen: int,
    ax: Axes | None = None,
) -> Axes:
    """Plot each (kind, weights, loss, measured) at the weighted mean of its checkpoint indices."""
    ax = create_axes(ax, "checkpoint (for an average, its middle)", "held-out loss")
    for index, (kind, weights, loss, measured) in enumerate(candidates):
        position = np.dot(weights, np.arange(1, len(weights) + 1))
        color = _KIND_COLORS[kind]
        if measured:
            ax.plot(position, loss, "o", color=color, markersize=5, label=kind, zorder=3)
        else:
            ax.plot(position, loss, "x", color=color, markersize=4, alpha=0.6)
        if index == chosen:
            ax.plot(position, loss, "o", color=RED, markersize=12, fillstyle="none", label="chosen")
    if not all(measured for *_, measured in candidates):
        ax.plot([], [], "x", color=INK, markersize=4, label="only predicted")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    add_legend(ax)
    return ax


def plot_ema_sweep(
    relative_stds: Sequence[float],
    losses: Sequence[float],
    last_loss: float,
    metric_name: str | None,
    metrics: Sequence[float] | None,
    last_metric: float | None,
    chosen: float | None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the loss against the EMA length, with the metric on a second axis.

    The last weights' values are in the legend: drawn to scale, they would flatten the curves.
    """
    ax = create_axes(ax, "EMA length (relative_std)", "held-out loss")
    ax.plot(
        relative_stds,
        losses,
        "o-",
        color=BLUE,
        markersize=4,
        label=f"loss (last weights: {last_loss:.4g})",
    )
    if metrics is not None and last_metric is not None:
        label = escape_label(metric_name or "metric")
        metric_ax = create_axes(ax.twinx(), "", f"held-out {label}")
        metric_ax.grid(False)
        metric_ax.spines["right"].set(visible=True, color=GREY)
        metric_ax.plot(relative_stds, metrics, "s-", color=ORANGE, markersize=4)
        ax.plot(
            [],
            [],
            "s-",
            color=ORANGE,
            markersize=4,
            label=f"{label} (last weights: {last_metric:.4g})",
        )
    if chosen is not None:
        ax.axvline(chosen, color=RED, linestyle="--", linewidth=0.9, label="chosen")
    ax.set_xscale("log")
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
    ax.xaxis.set_minor_locator(NullLocator())
    ax.xaxis.set_major_formatter("{x:g}")
    add_legend(ax, columns=4)
    return ax


def plot_ablation(
    samples: Sequence[float], running: Sequence[float | None], ax: Axes | None = None
) -> Axes:
    ax = create_axes(ax, "checkpoint", "held-out loss")
    ax.plot(
        range(1, len(samples) + 1), samples, "o-", color=GREY, markersize=3, label="each checkpoint"
    )
    measured = {index: loss for index, loss in enumerate(running, 1) if loss is not None}
    ax.plot(
        list(measured),
        list(measured.values()),
        "o-",
        color=BLUE,
        markersize=3,
        label="running average",
    )
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    add_legend(ax)
    return ax


def plot_gain_decomposition(
    predicted: Mapping[str, float], measured: float, lag: float, ax: Axes | None = None
) -> Axes:
    """Plot the components of the prediction, the measured gain, the lag and the net gain."""
    ax = create_axes(ax, "fall in held-out loss", "")
    offsets = {True: 0.0, False: 0.0}
    for (name, gain), color in zip(predicted.items(), (PURPLE, SKY, ORANGE), strict=True):
        if gain:
            ax.barh("noise, predicted", gain, left=offsets[gain > 0], color=color, label=name)
            offsets[gain > 0] += gain
    ax.plot(sum(predicted.values()), "noise, predicted", "D", color=INK, markersize=5, label="sum")
    ax.barh("noise, measured", measured, color=BLUE)
    ax.barh("lag", -lag, left=measured, color=RED)
    ax.barh("gain", measured - lag, color=GREEN)
    ax.axvline(0, color=GREY, linewidth=0.8)
    ax.use_sticky_edges = False
    ax.xaxis.set_major_locator(MaxNLocator(4))
    ax.invert_yaxis()
    add_legend(ax, columns=4)
    return ax


def plot_layers(layers: Mapping[str, float], ax: Axes | None = None) -> Axes:
    """Plot the layers that contribute most to the predicted gain."""
    ax = create_axes(ax, "predicted fall in held-out loss", "layer")
    names = sorted(layers, key=lambda name: -abs(layers[name]))
    bars = [(escape_label(name, 24), layers[name]) for name in names[:_MAX_LAYER_COUNT]]
    if remaining := names[_MAX_LAYER_COUNT:]:
        bars.append((f"{len(remaining)} more", sum(layers[name] for name in remaining)))
    ax.barh(range(len(bars)), [gain for _, gain in bars], color=BLUE)
    ax.set_yticks(range(len(bars)), [label for label, _ in bars])
    ax.xaxis.set_major_locator(MaxNLocator(4))
    ax.invert_yaxis()
    return ax
