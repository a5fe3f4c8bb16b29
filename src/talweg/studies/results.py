"""A study's trials as means and deviations over the seeds, beside the published figures."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from talweg.plots import style
from talweg.report.parts import Figure, Finding, Section, Table, format_count
from talweg.report.results import build_result_section
from talweg.studies.study import Outcome, Plot, Study

HEADER = ("Case", "Measure", "Ours", "Published")


@dataclass(frozen=True)
class Value:
    case: str
    name: str
    samples: list[float]
    """One for each seed. NaN where it is undefined, as after a divergence."""
    mean: float
    deviation: float
    published: float | None

    def format_row(self) -> list[str]:
        finite_count = np.isfinite(self.samples).sum()
        text = f"{self.mean:.{4 if abs(self.mean) >= 10 else 3}g}" if finite_count else "undefined"
        text += f" ± {self.deviation:.2g}" if finite_count > 1 else ""
        text += (
            f" ({finite_count} of {len(self.samples)} seeds)"
            if 0 < finite_count < len(self.samples)
            else ""
        )
        return [self.case, self.name, text, "" if self.published is None else f"{self.published:g}"]


@dataclass(frozen=True)
class MeanPlot:
    """The same plot from each seed, drawn as a mean with a band of one deviation."""

    plots: list[Plot]

    @property
    def title(self) -> str:
        return self.plots[0].title

    def draw(self, ax: Axes) -> None:
        style.create_axes(ax, self.plots[0].x_label, self.plots[0].y_label)
        names = list(dict.fromkeys(name for plot in self.plots for name in plot.lines))
        for name, color in zip(names, style.create_palette(len(names)), strict=True):
            samples: dict[float, list[float]] = defaultdict(list)
            for x, y in (point for plot in self.plots for point in plot.lines.get(name, ())):
                samples[x].append(y)
            xs = sorted(samples)
            statistics = [_compute_mean_and_deviation(samples[x]) for x in xs]
            mean, deviation = np.array(statistics).reshape(-1, 2).T
            marker = "o" if len(xs) <= 15 else ""
            ax.plot(xs, mean, color=color, label=name, linewidth=1.2, marker=marker, markersize=3)
            lower = np.maximum(mean - deviation, [min(samples[x]) for x in xs])
            ax.fill_between(xs, lower, mean + deviation, color=color, alpha=0.2, linewidth=0)
        style.set_log_scale_if_wide(ax)
        # A threshold of 2/η grows without bound as a schedule's rate falls to zero.
        first_line_max = float(np.nanmax(np.asarray(ax.lines[0].get_ydata()), initial=0))
        if 0 < 100 * first_line_max < ax.dataLim.y1:
            ax.set_ylim(ax.dataLim.y0 / 1.5, 10 * first_line_max)
        style.add_legend(ax, columns=3 if max(map(len, names)) < 14 else 2)


@dataclass(frozen=True)
class Results:
    size: str
    seed_count: int
    values: list[Value]
    plots: list[tuple[str, MeanPlot]]
    """Each with its case."""

    def as_dict(self) -> dict[str, Any]:
        values = [
            {
                "case": value.case,
                "name": value.name,
                "samples": value.samples,
                "mean": value.mean,
                "deviation": value.deviation,
                "published": value.published,
            }
            for value in self.values
        ]
        return {"size": self.size, "seeds": self.seed_count, "values": values}


def _compute_mean_and_deviation(samples: Sequence[float]) -> tuple[float, float]:
    finite = [x for x in samples if math.isfinite(x)]
    mean = float(np.mean(finite)) if finite else math.nan
    return mean, float(np.std(finite, ddof=1)) if len(finite) > 1 else math.nan


def aggregate_outcomes(study: Study, size: str, outcomes: Mapping[str, list[Outcome]]) -> Results:
    """`outcomes` has, for each case, one outcome per seed."""
    values, plots = [], []
    for case, by_seed in outcomes.items():
        for name in dict.fromkeys(name for outcome in by_seed for name in outcome.values):
            samples = [outcome.values.get(name, math.nan) for outcome in by_seed]
            mean, deviation = _compute_mean_and_deviation(samples)
            published = study.published.get(case, {}).get(name)
            values.append(Value(case, name, samples, mean, deviation, published))
        plots_by_title = defaultdict(list)
        for plot in (plot for outcome in by_seed for plot in outcome.plots):
            plots_by_title[plot.title].append(plot)
        plots += [(case, MeanPlot(group)) for group in plots_by_title.values()]
    return Results(size, len(by_seed), values, plots)


@build_result_section.register
def _build_section(results: Results) -> Section:
    return Section(
        "Results",
        findings=[
            Finding(
                f"Run at {results.size}, with {format_count(results.seed_count, 'seed')}.",
                "Figures and bands are the mean ± one deviation over the seeds.",
            )
        ],
        key=Table("Ours and the paper's", HEADER, [value.format_row() for value in results.values]),
        figures=[Figure(f"{case}: {plot.title}", "", plot.draw) for case, plot in results.plots],
    )
