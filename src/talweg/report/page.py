"""Render sections as one self-contained HTML page with no script or network request."""

import base64
import functools
import io
import re
import warnings
from collections.abc import Sequence

import jinja2
import matplotlib.figure
import matplotlib.style

from talweg.report.parts import Figure, Section, format_number

_STYLE = {
    # The browser renders the text, so names in any writing system have glyphs.
    "svg.fonttype": "none",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "font.size": 10,
    # A fixed salt makes element IDs, and so the output file, deterministic.
    "svg.hashsalt": "talweg",
    # The series are already downsampled by a method that preserves spikes.
    "path.simplify": False,
}
# matplotlib writes vertices with six decimals. One decimal halves the file size.
_VERTEX_PATTERN = re.compile(rb"\nL (\d+\.\d)\d* (\d+\.\d)\d* ")


def render_page(title: str, sections: Sequence[Section]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("talweg.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(image=functools.cache(_encode_figure), number=format_number)
    # The user's rcParams may be dark or require LaTeX. They are restored on exit.
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        return environment.get_template("page.html").render(title=title, sections=sections)


def _encode_figure(figure: Figure) -> str:
    if figure.row_count is None:
        canvas = matplotlib.figure.Figure(figsize=(5, 2.9), layout="constrained")
        figure.draw(ax=canvas.add_subplot())
    else:
        # Fixed margins, in inches: constrained layout would triple the time of many panels.
        top, gap, row_height, bottom = 0.45, 0.3, 0.62, 0.45
        height = top + figure.row_count * (row_height + gap) - gap + bottom
        canvas = matplotlib.figure.Figure(figsize=(5, height))
        canvas.subplots_adjust(
            0.13, bottom / height, 0.97, 1 - top / height, hspace=gap / row_height
        )
        figure.draw(axes=canvas.subplots(figure.row_count, sharex=True, squeeze=False)[:, 0])
    svg = io.BytesIO()
    canvas.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    compact = _VERTEX_PATTERN.sub(rb"L\1 \2", svg.getvalue())
    return f"data:image/svg+xml;base64,{base64.b64encode(compact).decode()}"
