"""Eigenvalues, their density, and a quantity by layer."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from talweg.plots.style import BLUE, FAINT, GREY, add_legend, create_axes, escape_label

Array = NDArray[np.float64]
_MAX_LAYERS = 16


def _compute_linear_threshold(values: Array) -> float:
    """A symlog axis's `linthresh`: a power of ten, two decades below the largest magnitude."""
    return float(10 ** np.floor(np.log10(np.abs(values).max() or 1) - 2))


def plot_eigenvalues(
    values: Array, bulk_width: float | None = None, ax: Axes | None = None
) -> Axes:
    """Values against their rank, with the outliers distinguished from a bulk of that width."""
    ax = create_axes(ax, "rank", "eigenvalue")
    ranks = np.arange(1, len(values) + 1)
    if bulk_width is None:
        ax.plot(ranks, values, "o", color=BLUE, markersize=4)
    else:
        is_outlier = values > bulk_width
        ax.axhspan(-bulk_width, bulk_width, color=FAINT, linewidth=0, zorder=0)
        ax.plot(
            ranks[is_outlier], values[is_outlier], "o", color=BLUE, markersize=3, label="outliers"
        )
        ax.plot(
            ranks[~is_outlier], values[~is_outlier], "o", color=GREY, markersize=3, label="bulk"
        )
        ax.set_yscale("symlog", linthresh=_compute_linear_threshold(values))
        ax.yaxis.set_major_formatter("{x:g}")
        add_legend(ax)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax


def plot_density(values: Array, counts: Array, ax: Axes | None = None) -> Axes:
    """A histogram of the eigenvalues, where `values[i]` represents `counts[i]` of them."""
    ax = create_axes(ax, "eigenvalue", "eigenvalues in each bin")
    ax.set_xscale("symlog", linthresh=_compute_linear_threshold(values))
    ax.xaxis.set_major_formatter("{x:g}")
    scale = ax.xaxis.get_transform()
    edges = scale.inverted().transform(np.histogram_bin_edges(scale.transform(values), 48))
    # The round trip through the scale can move the outer edges inside the outer values.
    ax.hist(values.clip(edges[0], edges[-1]), list(edges), weights=counts, color=BLUE, log=True)
    ax.set_ylim(bottom=0.1)
    return ax


def plot_layers(
    names: Sequence[str], values: Sequence[float], errors: Sequence[float], ax: Axes | None = None
) -> Axes:
    """The layers with the largest traces, in the model's order, with bars of two errors."""
    ax = create_axes(ax, "trace", "")
    indices = np.sort(np.argsort(np.abs(values))[-_MAX_LAYERS:])
    positions = np.arange(len(indices))
    ax.barh(
        positions,
        np.take(values, indices),
        xerr=2 * np.take(errors, indices),
        color=BLUE,
        ecolor=GREY,
    )
    ax.set_yticks(positions, [escape_label(names[index]) for index in indices])
    ax.invert_yaxis()
    return ax
