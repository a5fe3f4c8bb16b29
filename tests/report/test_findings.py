import numpy as np
import pytest

import talweg
from talweg.report.findings import build_findings
from talweg.report.parts import format_number
from talweg.report.runs import build_run_sections
from tests.report.runs import EXACT, NOISY, create_decaying_loss, create_run

RISING_RATIO = np.minimum(np.arange(1, 201) / 50, 1.05)


def get_findings_text(run):
    return " ".join(
        f"{finding.summary} {finding.detail}" for finding in build_findings(run, talweg.phases(run))
    )


def test_the_edge_of_stability_is_reported_with_its_step():
    text = get_findings_text(
        create_run(loss=create_decaying_loss(), stability_ratio=RISING_RATIO, **EXACT)
    )
    assert "Training ran at the edge of stability" in text
    assert "at step 50, and from then on its median was 1.05 times" in text


@pytest.mark.parametrize("gradients", [NOISY, {}])
def test_the_edge_is_not_claimed_without_exact_gradients(gradients):
    text = get_findings_text(
        create_run(loss=create_decaying_loss(), stability_ratio=RISING_RATIO, **gradients)
    )
    assert "edge of stability" not in text
    assert "assumes exact gradients" in text


def test_a_stable_run_is_reported_as_stable():
    text = get_findings_text(
        create_run(loss=create_decaying_loss(), stability_ratio=0.4 * RISING_RATIO, **EXACT)
    )
    assert "at most 0.42 times" in text
    assert "No instability was found" in text


def test_a_reduced_hessian_is_not_generalized_to_the_full_model():
    run = create_run(
        loss=create_decaying_loss(), stability_ratio=0.4, facts={"reduced": True}, **EXACT
    )
    assert "the whole model may be sharper" in get_findings_text(run)


@pytest.mark.parametrize(("ratio", "blamed"), [(1.3, True), (0.3, False)])
def test_the_rate_is_blamed_only_over_the_threshold(ratio, blamed):
    text = get_findings_text(
        create_run(loss=create_decaying_loss(spikes=[80, 150]), stability_ratio=ratio, **EXACT)
    )
    assert "2 instabilities" in text
    assert ("both caused by the learning rate" in text) == blamed


def test_a_sparse_log_is_not_called_free_of_instabilities():
    text = get_findings_text(
        create_run(loss=np.where(np.arange(200) % 50, np.nan, create_decaying_loss()))
    )
    assert "too sparse" in text
    assert "No instability" not in text


def test_divergence_comes_first():
    run = create_run(
        loss=create_decaying_loss(), events=[(201, "diverged", {"reason": "The loss is nan."})]
    )
    assert get_findings_text(run).startswith("The run diverged at step 201. The loss is nan.")


@pytest.mark.parametrize(
    ("average", "expected"), [(0.75, "lowered the loss by 0.25"), (1.5, "did not lower the loss")]
)
def test_averaging_is_judged_at_the_last_step_that_has_both_losses(average, expected):
    averages = np.full(200, np.nan)
    averages[[49, 99]] = 0.1, average
    text = get_findings_text(create_run(live_loss=1.0, average_loss=averages))
    assert expected in text
    assert "At step 100 " in text


def test_failed_measurements_are_not_hidden():
    run = create_run(
        loss=create_decaying_loss(), events=[(7, "failed", {"error": "out of memory"})]
    )
    assert "1 measurement failed. The first, at step 7: out of memory" in get_findings_text(run)


@pytest.mark.parametrize(("steps", "compared"), [(100, True), (25, False)])
def test_sane_is_compared_only_at_equal_lanczos_steps(steps, compared):
    runs = [
        create_run(name, sane=30, facts={"spectrum_steps": count})
        for name, count in (("a", 100), ("b", steps))
    ]
    comparison = next(build_run_sections(runs))
    assert any("SANE" in name for name in comparison.key.header) == compared
    assert any("SANE" in figure.title for figure in comparison.figures) == compared


def test_a_diverged_run_does_not_win_a_comparison():
    diverged = create_run("dead", held_out_loss=0.1, events=[(201, "diverged", {})])
    runs = [create_run("a", held_out_loss=0.5), diverged, create_run("b", held_out_loss=0.4)]
    (finding,) = next(build_run_sections(runs)).findings
    assert finding.summary == "“b” ended with the lowest held-out loss."


def test_runs_with_equal_names_are_distinguished():
    runs = [create_run("sgd/seed-0", loss=1), create_run("adam/seed-0", loss=1)]
    assert [section.title for section in build_run_sections(runs)][1:] == [
        "sgd/seed-0",
        "adam/seed-0",
    ]


@pytest.mark.parametrize(
    ("value", "text"),
    [(0.12345, "0.123"), (999.7, "1,000"), (38000.0, "38,000"), (1234567, "1,234,567")],
)
def test_number_formatting(value, text):
    assert format_number(value) == text


def test_a_short_run_of_adam_on_a_budget_is_described_by_its_training_loss():
    first_step_mask = np.where(np.arange(200) == 0, 1, np.nan)
    run = create_run(
        facts={"optimizer": "AdamW", "budget": 0.05},
        training_loss=create_decaying_loss(spikes=[2]),
        loss=2 * first_step_mask,
        stability_ratio=9 * first_step_mask,
    )
    text = get_findings_text(run)
    assert "training batch loss went from 2" in text and "measured only 1 time" in text
    assert "warm it up" in text and "reached" not in text
