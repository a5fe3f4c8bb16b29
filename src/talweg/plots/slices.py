"""The loss along lines and over planes in weight space."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm
from matplotlib.ticker import PercentFormatter
from numpy.typing import NDArray

from talweg.errors import InputError
from talweg.plots.style import (
    BLUE,
    GREY,
    INK,
    RED,
    add_legend,
    create_axes,
    create_palette,
    escape_label,
)

Array = NDArray[np.float64]


def select_metric(losses: Array, errors: Array | None, use_errors: bool) -> tuple[Array, str]:
    """Return the values to plot, and their axis label."""
    if not use_errors:
        return losses, "Loss"
    if errors is None:
        raise InputError("There is no error rate: the loss is not cross_entropy or nll_loss.")
    return 100 * errors, "Error (%)"


def plot_segment(
    positions: Array,
    length: float,
    values: Array,
    ylabel: str,
    names: Sequence[str],
    ax: Axes | None = None,
) -> Axes:
    ax = create_axes(ax, f"Distance from {escape_label(names[0])}", ylabel)
    distances, is_endpoint = positions * (length or 1), np.isin(positions, (0, 1))
    ax.plot(distances, values, color=BLUE)
    ax.plot(distances[is_endpoint], values[is_endpoint], color=GREY, linestyle="--", linewidth=0.9)
    _mark_solutions(ax, np.column_stack([distances[is_endpoint], values[is_endpoint]]), names)
    return ax


def plot_plane(
    x: Array,
    y: Array,
    values: Array,
    label: str,
    corners: Array,
    names: Sequence[str],
    ax: Axes | None = None,
) -> Axes:
    ax = create_axes(ax, "Distance", "Distance")
    finite = np.ma.masked_invalid(values)
    # Levels at equal quantiles or equal steps would not resolve the minimum.
    levels = np.unique(np.quantile(finite.compressed(), np.linspace(0, 1, 13) ** 1.5))
    if len(levels) > 1:
        contours = ax.contourf(x, y, finite, levels, cmap="YlGnBu", norm=BoundaryNorm(levels, 200))
        ax.figure.colorbar(contours, ax=ax, label=label, format="%.3g").ax.tick_params(
            labelsize="small"
        )
    ax.grid(False)
    ax.plot(*corners.mean(0), "+", color=INK, label="Mean")
    _mark_solutions(ax, corners, names)
    return ax


def _mark_solutions(ax: Axes, positions: Array, names: Sequence[str]) -> None:
    for position, name, marker in zip(positions, names, "os^", strict=False):
        ax.plot(*position, marker, color=RED, markeredgecolor="white", label=escape_label(name, 20))
    add_legend(ax, columns=4 if sum(map(len, names)) < 30 else 2)


def plot_rays(
    distances: Array, values: Array, ylabel: str, width: float, ax: Axes | None = None
) -> Axes:
    ax = create_axes(ax, "Distance", ylabel)
    ax.plot(distances, values.T, color=BLUE, linewidth=0.7, alpha=0.4, label="Random rays")
    ax.plot(distances, values.mean(0), color=BLUE, linewidth=1.8, label="Their mean")
    if width <= distances[-1]:
        ax.axvline(width, color=RED, linestyle="--", linewidth=0.9, label="Width")
    add_legend(ax)
    return ax


def plot_eigenlines(
    distances: Array, losses: Array, predicted: Array, values: Array, ax: Axes | None = None
) -> Axes:
    ax = create_axes(ax, "Distance", "Loss")
    colors = create_palette(len(values))
    for line, parabola, value, color in zip(losses, predicted, values, colors, strict=True):
        ax.plot(distances, line, color=color, label=f"λ = {value:.3g}")
        ax.plot(distances, parabola, color=color, linestyle=":", linewidth=0.9)
    add_legend(ax, columns=4)
    return ax


def plot_class_shares(
    names: Sequence[str], shares: Array, shifts: Array, ax: Axes | None = None
) -> Axes:
    ax = create_axes(ax, "Share of the movement", "")
    positions = np.arange(len(names))
    for mask, color, label in (shifts > 0, BLUE, "more"), (shifts <= 0, RED, "less"):
        if mask.any():
            ax.barh(positions[mask], shares[mask], color=color, label=f"Made {label} likely")
    ax.set_yticks(positions, [escape_label(name, 20) for name in names])
    ax.invert_yaxis()
    ax.grid(False, axis="y")
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    add_legend(ax)
    return ax


def plot_concentration(shares: Array, ax: Axes | None = None) -> Axes:
    """Plot the cumulative fraction of the movement, over examples in descending order."""
    ax = create_axes(ax, "Examples, most moved first", "Share of the movement")
    counts = np.unique(np.linspace(0, len(shares), 500).astype(int))
    ax.plot(counts, np.append(0, np.sort(shares)[::-1].cumsum())[counts], color=BLUE)
    ax.plot([0, len(shares)], [0, 1], color=GREY, linestyle="--", linewidth=0.9, label="If even")
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    add_legend(ax)
    return ax
