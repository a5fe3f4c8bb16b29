"""Data model of a report page, and number formatting."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

Cell = str | float | None


@dataclass(frozen=True)
class Link:
    """A list item whose `label` links to the panel at `panel_index` of the same section."""

    label: str
    text: str
    panel_index: int | None


@dataclass(frozen=True)
class Finding:
    """A one-sentence `summary`, followed by its evidence in `detail`."""

    summary: str
    detail: str = ""
    severity: Literal["plain", "good", "warning", "bad"] = "plain"
    links: Sequence[Link] = ()
    action: str = ""
    """What the user should do."""


@dataclass(frozen=True)
class Figure:
    title: str
    caption: str
    draw: Callable[..., object]
    """Called with `ax=`, or with `axes=` if `row_count` is set."""
    row_count: int | None = None
    """The number of stacked Axes, which share their x axis."""


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    colors: Sequence[str] = ()


@dataclass(frozen=True)
class Panel:
    """A collapsible card about one event, with its text and tables beside its figure."""

    title: str
    finding: Finding
    figure: Figure
    tables: Sequence[Table]
    is_expanded: bool


@dataclass(frozen=True)
class Section:
    """The content for one run or result. Its findings are rendered at the top of the page."""

    title: str
    subtitle: str = ""
    findings: Sequence[Finding] = ()
    figures: Sequence[Figure] = ()
    tables: Sequence[Table] = ()
    key: Table | None = None
    """A table that maps colours to series, and so precedes the figures."""
    headlines: Sequence[Figure] = ()
    """The figures rendered beside the findings."""
    panels: Sequence[Panel] = ()


def format_number(value: float) -> str:
    """Format with three significant digits; integers in full, and no exponent below 1e6."""
    is_integer = isinstance(value, int) or 999.5 <= abs(value) < 1e6
    return (f"{value:,.0f}" if is_integer else f"{value:.3g}").replace("-", "−")


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"
