"""Shared plot style. It is applied per Axes, so rcParams are not modified."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.ticker import LogLocator, NullLocator

# Okabe and Ito's colours, which are distinguishable under common colour-vision deficiencies.
BLUE, RED, GREEN, ORANGE, PURPLE, SKY = COLORS = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#e69f00",
    "#cc79a7",
    "#56b4e9",
)
INK, GREY, FAINT = "#1f2933", "#6b7683", "#e4e8ec"
SIZE = (7.0, 3.4)
MAX_LEGEND_CHARACTERS = 68


def create_axes(ax: Axes | None, xlabel: str, ylabel: str) -> Axes:
    """Label and style `ax`. Without one, create a pyplot figure, which a notebook displays."""
    if ax is None:
        # Importing pyplot selects a GUI backend, which the report does not need.
        from matplotlib import pyplot

        ax = pyplot.figure(figsize=SIZE, layout="constrained").add_subplot()
    ax.set_xlabel(xlabel, color=INK)
    ax.set_ylabel(ylabel, color=INK)
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color(GREY)
    ax.tick_params(which="both", color=GREY, labelcolor=INK, labelsize="small")
    ax.grid(color=FAINT, linewidth=0.6)
    ax.set_axisbelow(True)
    return ax


def add_legend(ax: Axes, columns: int = 3, *, twins: Sequence[Axes] = ()) -> None:
    """Put the legend of `ax` and its `twins` above the plot. A repeated label appears once."""
    entries = {
        label: handle
        for source in (ax, *twins)
        for handle, label in zip(*source.get_legend_handles_labels(), strict=True)
    }
    # matplotlib fills columns first, and does not wrap a legend that is wider than the figure.
    labels = list(entries)
    while columns > 1 and _measure_legend_width(labels, columns) > MAX_LEGEND_CHARACTERS:
        columns -= 1
    if entries:
        ax.legend(
            entries.values(),
            entries.keys(),
            loc="lower left",
            bbox_to_anchor=(0, 1),
            ncols=columns,
            frameon=False,
            fontsize="small",
            borderaxespad=0.2,
            columnspacing=1.2,
            handlelength=1.5,
        )


def _measure_legend_width(labels: Sequence[str], column_count: int) -> int:
    """Estimate the width in characters, counting five for each column's handle and spacing."""
    lengths = np.array_split([len(label) for label in labels], column_count)
    return sum(int(column.max()) + 5 for column in lengths if len(column))


def create_palette(count: int) -> list[str]:
    """Return `count` distinct colours."""
    if count <= len(COLORS):
        return list(COLORS[:count])
    return [to_hex(color) for color in colormaps["turbo"](np.linspace(0.05, 0.95, count))]


def set_log_scale_if_wide(ax: Axes, ratio: float = 20, *, max_ticks: int = 9) -> None:
    """Use a logarithmic y axis if the data are positive and max/min exceeds `ratio`."""
    low, high = ax.dataLim.intervaly
    if 0 < low < high / ratio:
        ax.set_yscale("log")
        # Three ticks per decade, where they fit.
        subs = (1, 2, 5) if 3 * (np.log10(high) - np.log10(low)) < max_ticks - 1.5 else (1,)
        ax.yaxis.set_major_locator(LogLocator(subs=subs, numticks=max_ticks))
        ax.yaxis.set_minor_locator(NullLocator())
        ax.yaxis.set_major_formatter("{x:g}")


def escape_label(name: str, width: int = 32) -> str:
    """Escape `name` for matplotlib, and truncate its middle to `width` characters."""
    if len(name) > width:
        name = f"{name[: width // 2]}…{name[-(width // 2 - 1) :]}"
    # Control characters are not allowed in an SVG file.
    name = "".join(character if character.isprintable() else " " for character in name)
    # "$" starts mathtext, and a legend skips labels that start with an underscore.
    return (" " if name.startswith("_") else "") + name.replace("$", r"\$")
