"""Save one plot as an image file."""

from collections.abc import Callable
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from talweg.plots.style import SIZE
from talweg.storage.atomic import write_atomically


def save_figure(draw: Callable[[Axes], object], path: Path) -> None:
    """Call `draw` on new axes and save them in the format of `path.suffix`."""
    figure = Figure(SIZE, layout="constrained")
    draw(figure.add_subplot())
    with write_atomically(path) as staged:
        figure.savefig(staged, dpi=150)
