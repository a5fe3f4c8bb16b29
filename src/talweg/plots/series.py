"""Time-series plots whose vertex count is bounded regardless of the number of steps."""

from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike, NDArray

from talweg.plots.style import create_axes

Array = NDArray[Any]

# About one bucket per horizontal pixel.
BUCKET_COUNT = 500
# The smallest fraction of the axis width at which a shaded span is visible.
MIN_SPAN_FRACTION = 0.006


def create_step_axes(ax: Axes | None, ylabel: str) -> Axes:
    ax = create_axes(ax, "Step", ylabel)
    ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    ax.xaxis.set_major_formatter("{x:,.0f}")
    return ax


def split_into_buckets(steps: Array, count: int = BUCKET_COUNT) -> list[slice]:
    """Split ascending `steps` into at most `count` non-empty slices of equal step range."""
    if not len(steps):
        return []
    starts = np.searchsorted(steps, np.linspace(steps[0], steps[-1], count, endpoint=False))
    return [slice(*ends) for ends in pairwise([*np.unique(starts), len(steps)])]


def downsample_min_max(steps: Array, values: Array) -> tuple[Array, Array]:
    """Keep both endpoints and each bucket's minimum and maximum, which preserves spikes."""
    if len(steps) <= 3 * BUCKET_COUNT:
        return steps, values
    indices = {0, len(steps) - 1}
    for bucket in split_into_buckets(steps):
        indices |= {bucket.start + values[bucket].argmin(), bucket.start + values[bucket].argmax()}
    return steps[sorted(indices)], values[sorted(indices)]


def plot_series(
    ax: Axes, steps: Array, values: Array, color: str, label: str | None = None, **style: Any
) -> None:
    """Plot a series. A long one is a translucent min-max envelope under its running median."""
    # A diverging run has values that overflow matplotlib's transforms.
    values = values.clip(-1e100, 1e100)
    style = {"linewidth": 1.2, "marker": "o" if len(steps) < 30 else "", "markersize": 2.5} | style
    extremes = downsample_min_max(steps, values)
    if len(extremes[0]) < len(steps):
        ax.plot(*extremes, color=color, linewidth=0.7, alpha=0.5 * style.get("alpha", 1))
        buckets = split_into_buckets(steps, BUCKET_COUNT // 2)
        steps, values = (
            np.array([np.median(a[bucket]) for bucket in buckets]) for a in (steps, values)
        )
    if len(steps):
        ax.plot(steps, values, color=color, label=label, **style)


def widen_flat_range(ax: Axes, min_fraction: float) -> None:
    """Span at least `min_fraction` of the y values, so that rounding does not look like a trend."""
    low, high = ax.dataLim.intervaly
    if low > 0 and 0 <= high - low < min_fraction * high:
        ax.set_ylim(low - min_fraction * high / 2, high + min_fraction * high / 2)


def shade_spans(ax: Axes, spans: ArrayLike, color: str, label: str) -> None:
    """Shade (first, last) spans within the x limits. Narrow spans are widened."""
    low, high = ax.get_xlim()
    width = MIN_SPAN_FRACTION * (high - low)
    merged: list[list[float]] = []
    for first, last in sorted(np.reshape(spans, (-1, 2)).tolist()):
        if last < low or first > high:
            continue
        last = max(last, first + width)
        if merged and first < merged[-1][1] + width:
            merged[-1][1] = max(merged[-1][1], last)
        else:
            merged.append([first, last])
    if merged:
        bars = [(first, last - first) for first, last in merged]
        transform = ax.get_xaxis_transform()
        ax.broken_barh(bars, (0, 1), transform=transform, facecolor=color, label=label, zorder=0)
        ax.set_xlim(low, high)


def plot_vertical_lines(
    ax: Axes, steps: Array, height: float, color: str, label: str | None, **style: Any
) -> None:
    """Draw vertical lines over the fraction `height` of the axes, at most one per bucket."""
    if len(steps):
        distinct_steps = steps[[bucket.start for bucket in split_into_buckets(steps)]]
        style.setdefault("linewidth", 0.8)
        x, y = np.repeat(distinct_steps, 3), np.tile([0, height, np.nan], len(distinct_steps))
        ax.plot(x, y, color=color, label=label, transform=ax.get_xaxis_transform(), **style)
