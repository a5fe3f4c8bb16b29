"""What the report says and draws about instabilities, averages and earlier SANE values."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

import talweg
from talweg.report import plots
from talweg.report.findings import build_findings
from talweg.report.instabilities import MAX_PANELS
from talweg.report.runs import build_run_sections
from tests.report.browser import open_page
from tests.report.runs import EXACT, NOISY, create_decaying_loss, create_run, train_and_log

CURRENT_SANE = {"sane": {"eigenvalues": "magnitudes", "epsilon": 0.1, "reference": 2}}
SIGNALS = {
    "learning_rate": 0.1,
    "training_gradient_norm": 1.0,
    "update_ratio": 0.01,
    "second_moment_ratio": 1.0,
    "learning_rate_headroom": 8.0,
}


def build_section(run):
    return list(build_run_sections([run]))[-1]


def get_text(findings):
    return " ".join(f"{finding.summary} {finding.detail}" for finding in findings)


def draw(figure):
    canvas = Figure()
    if figure.row_count is None:
        figure.draw(ax=canvas.add_subplot())
    else:
        figure.draw(axes=canvas.subplots(figure.row_count, squeeze=False)[:, 0])
    return canvas.axes


def get_legend_labels(axes):
    return {text.get_text() for ax in axes if ax.legend_ for text in ax.legend_.get_texts()}


def create_averaged_run(steps=200, **losses):
    """`losses` maps "live" and each average's name to {step: loss}."""
    columns = {}
    for name, by_step in losses.items():
        values = columns["live_loss" if name == "live" else f"average_loss/{name}"] = np.full(
            steps, np.nan
        )
        values[[step - 1 for step in by_step]] = list(by_step.values())
    run = create_run(training_loss=create_decaying_loss(spikes=[150]), **columns)
    run.facts |= {f"averager/{name}": {"rule": name.upper()} for name in losses if name != "live"}
    return run


def test_the_findings_open_with_every_instability_and_one_remedy_per_cause():
    run = create_run(training_loss=create_decaying_loss(spikes=[40, 80, 150]), **SIGNALS)
    phases = talweg.phases(run)
    causes = ["batch", "learning_rate", "batch"]
    instabilities = [
        dataclasses.replace(item, cause=cause, remedy=f"Fix {cause}.")
        for item, cause in zip(phases.instabilities, causes, strict=True)
    ]
    summary, *rest = build_findings(run, dataclasses.replace(phases, instabilities=instabilities))
    assert "2 caused by a batch" in summary.summary
    assert "1 caused by the learning rate" in summary.summary
    links = {
        finding.action: [(x.label, x.panel_index) for x in finding.links] for finding in rest[:2]
    }
    assert links == {
        "Fix batch.": [("Step 40", 0), ("Step 150", 2)],
        "Fix learning_rate.": [("Step 80", 1)],
    }


def test_each_instability_has_a_panel_of_the_signals_around_it():
    spikes = [100, 300, 500, 700, 900]
    run = create_run(steps=1000, training_loss=create_decaying_loss(1000, spikes), **SIGNALS)
    panels = build_section(run).panels
    assert len(panels) == len(spikes)
    for panel, spike in zip(panels, spikes, strict=True):
        assert f"step {spike}" in panel.title
    axes = draw(panels[3].figure)
    steps, losses = axes[0].lines[0].get_data()
    assert steps[losses.argmax()] == 700 and set(np.diff(steps)) == {1} and len(steps) < 100
    assert [ax.lines[0].get_ydata()[0] for ax in axes[1:]] == list(SIGNALS.values())


def test_the_rounding_of_a_clipped_norm_is_not_magnified():
    norms = 1 + 1e-7 * np.sin(np.arange(200))
    run = create_run(training_loss=create_decaying_loss(spikes=[90]), training_gradient_norm=norms)
    assert np.ptp(draw(build_section(run).panels[0].figure)[1].get_ylim()) > 0.1


def test_a_link_expands_its_collapsed_panel(tmp_path):
    run = create_run(steps=600, training_loss=create_decaying_loss(600, range(100, 600, 100)))
    with open_page(talweg.write_report(run, out=tmp_path / "r.html"), width=360) as page:
        title = page.inner_text("details:not([open]) summary")
        page.locator("#findings a", has_text=f"Step {title.split()[3].rstrip(':')}").click()
        assert page.locator("details[open]").count() == 5


def test_instabilities_beyond_the_panel_limit_are_still_listed():
    spikes = range(100, 4000, 100)
    section = build_section(
        create_run(steps=4000, training_loss=create_decaying_loss(4000, spikes))
    )
    assert (len(section.panels), len(section.tables[0].rows)) == (MAX_PANELS, len(spikes))


def test_a_ratio_above_one_in_a_healthy_minibatch_run_is_explained():
    ratios = np.linspace(4, 27, 200)
    run = create_run(training_loss=create_decaying_loss(), stability_ratio=ratios, **NOISY)
    verdict, explanation, *_ = build_section(run).findings
    assert (verdict.summary, verdict.severity) == ("No instability was found.", "plain")
    assert "4 to 27 times the threshold, which alone is no sign" in explanation.summary
    assert "assumes exact gradients" in explanation.detail


def test_a_finding_accounts_for_the_early_ratios_that_its_plot_shows():
    ratios = np.where(np.arange(200) < 2, 9, 0.5)
    facts = {"optimizer": "AdamW"}
    run = create_run(loss=create_decaying_loss(), stability_ratio=ratios, facts=facts, **EXACT)
    text = get_text(build_section(run).findings)
    assert "at most 0.5 times" in text and "the plot shows up to 9 times" in text


def test_the_loss_finding_describes_the_curve_beside_it():
    sparse = np.where(np.arange(200) % 30 == 29, 7, np.nan)
    section = build_section(create_run(training_loss=create_decaying_loss(), loss=sparse))
    assert "training batch loss went from 2 to 0.756" in get_text(section.findings)


def test_averaging_is_neither_the_headline_nor_judged_during_a_spike():
    section = build_section(create_averaged_run(live={100: 1, 150: 9}, ema={100: 0.9, 150: 0.8}))
    assert [figure.title for figure in section.headlines] == ["Instabilities"]
    assert "Averaging lowered the loss by 0.1. At step 100" in get_text(section.findings)
    only_spike = build_section(create_averaged_run(live={150: 9}, ema={150: 0.8}))
    assert "overstates the gain" in get_text(only_spike.findings)
    overfitted = build_section(create_averaged_run(live={50: 1, 100: 2}, ema={50: 1.1, 100: 1.5}))
    assert "but not its best" in get_text(overfitted.findings)


def test_named_averagers_are_compared_at_a_common_step():
    run = create_averaged_run(
        live={50: 2, 100: 1.5, 120: 1}, fast={50: 1, 100: 1.25, 120: 0.1}, slow={50: 3, 100: 1}
    )
    section = build_section(run)
    assert section.key.rows == [
        ["fast", 100, 1.5, 1.25, 0.25, "3 of 3", "FAST"],
        ["slow", 100, 1.5, 1.0, 0.5, "1 of 2", "SLOW"],
    ]
    assert "“slow” had 1 " in get_text(section.findings)
    assert {"fast", "slow"} <= get_legend_labels([plots.averaging(run, ax=Figure().add_subplot())])


def test_every_drawn_series_is_in_a_legend(tmp_path):
    run = talweg.load_run(train_and_log(tmp_path, steps=42))
    spiky = create_run(
        "spiky", loss=create_decaying_loss(spikes=[90]), stability_ratio=1.2, **EXACT
    )
    sections = list(build_run_sections([run, spiky]))
    figures = [figure for section in sections for figure in (*section.figures, *section.headlines)]
    all_axes = [
        *map(draw, figures),
        plots.instability(spiky, ax=Figure().add_subplot()).figure.axes,
    ]
    for axes in all_axes:
        labels = {line.get_label() for ax in axes for line in ax.lines}
        assert labels <= get_legend_labels(axes)


def test_the_earlier_sane_is_labelled_and_never_compared_with_the_current_one():
    old, new = create_run("old", sane=30), create_run("new", sane=20, facts=CURRENT_SANE)
    comparison, old_section, new_section = build_run_sections([old, new])
    assert "SANE is not compared. These runs define it differently" in get_text(comparison.findings)
    assert not [name for name in comparison.key.header if "SANE" in name]
    assert not comparison.figures
    assert "SANE (earlier definition) went from 30" in get_text(old_section.findings)
    assert get_legend_labels(draw(old_section.figures[0])) == {"SANE (earlier definition)"}
    assert "earlier" not in get_text(new_section.findings) + new_section.figures[0].caption
    with pytest.raises(talweg.InputError, match="define SANE differently"):
        plots.compare("sane", old, new)
    resumed = build_section(create_run(sane=20, sane_v1=30, facts=CURRENT_SANE))
    assert [figure.title for figure in resumed.figures] == ["SANE", "SANE (earlier definition)"]


def test_a_log_that_ends_at_any_byte_has_a_report(tmp_path):
    log = (train_and_log(tmp_path / "full", steps=40) / "run.jsonl").read_bytes()
    (live := tmp_path / "live").mkdir()
    for size in np.linspace(log.index(b"\n") + 1, len(log), 25, dtype=int):
        Path(live, "run.jsonl").write_bytes(log[:size])
        assert " nan" not in get_text(build_section(talweg.load_run(live)).findings)
    run = create_run(training_loss=create_decaying_loss(spikes=[200]))
    assert "had not recovered when the log ended" in build_section(run).findings[0].links[0].text
    assert "had not recovered" in talweg.write_report(run, out=tmp_path / "r.html").read_text(
        "utf-8"
    )
