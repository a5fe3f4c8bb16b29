import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import lfilter
from torch.optim import SGD, AdamW

from talweg import Objective, Tracker, load_run, phases
from talweg.dynamics.instability import settled_ratios
from talweg.dynamics.spikes import compute_trailing_median
from talweg.storage.runs import Event, Run
from talweg.studies.data import load_fashion_subset
from talweg.studies.models import create_mlp
from tests.dynamics.problems import Quadratic, create_classifier, take_step

STEPS = np.arange(1, 1001)
SMOOTH_LOSS = 2 * np.exp(-STEPS / 300) + 0.1


def create_run(every=1, events=(), facts=None, **columns):
    table = {name: np.broadcast_to(c, STEPS.shape)[::every] for name, c in columns.items()}
    empty_table = {"step": np.empty(0)}
    tables = {
        "steps": {"step": STEPS[::every], **table},
        "layer_shares": empty_table,
        "spectra": empty_table,
    }
    return Run(None, tables, list(events), {"tracker": facts or {}})


def create_spike(at, height=4.0):
    """A factor that rises for 5 steps to `height` at a step, and falls back in 15."""
    return height ** np.interp(STEPS, [at - 5, at, at + 15], [0, 1, 0])


def add_exact_gradients(**columns):
    return {"training_gradient_cosine": 1.0, "training_gradient_scale": 1.0, **columns}


def test_a_spikes_steps_height_and_rotation():
    alignment = np.where(STEPS == 401, 0.5, 0.99)
    result = phases(
        create_run(
            loss=SMOOTH_LOSS * create_spike(400) * create_spike(700, 2),
            eigenvector_alignment=alignment,
        )
    )
    first, second = result.instabilities
    assert (first.start, first.peak, first.end, second.peak) == (396, 400, 415, 700)
    assert (first.height, second.height) == pytest.approx((4, 2), rel=0.02)
    assert first.rotation == pytest.approx(60)
    assert result.labels[394:416].tolist() == ["stable", *["peak"] * 5, *["cooling"] * 15, "stable"]
    assert not result.too_sparse


@pytest.mark.parametrize(
    ("options", "blame", "expected_text"),
    [
        (add_exact_gradients(stability_ratio=1.2), True, "too high"),
        (add_exact_gradients(stability_ratio=0.3), False, "not the cause"),
        (add_exact_gradients(stability_ratio=0.95), None, "too near"),
        (
            add_exact_gradients(stability_ratio=0.3, facts={"reduced": True}),
            None,
            "some of the parameters",
        ),
        (
            add_exact_gradients(stability_ratio=np.where(STEPS % 10, np.nan, 0.3)),
            None,
            "between measurements",
        ),
        (
            add_exact_gradients(stability_ratio=np.where(STEPS > 100, np.nan, 2.0)),
            None,
            "not measured",
        ),
        (
            add_exact_gradients(stability_ratio=1.2, training_gradient_cosine=0.4),
            None,
            "minibatches",
        ),
        (add_exact_gradients(stability_ratio=1.2, training_gradient_scale=0.5), None, "clipped"),
        ({"stability_ratio": 1.2}, None, "not seen"),
        (add_exact_gradients(), None, "No threshold"),
    ],
)
def test_the_learning_rate_is_blamed_only_where_the_threshold_applies(
    options, blame, expected_text
):
    (result,) = phases(create_run(loss=SMOOTH_LOSS * create_spike(400), **options)).instabilities
    assert result.learning_rate_to_blame is blame
    assert expected_text in str(result)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(0, 10_000), st.sampled_from([0, 0.01, 0.1, 0.5]), st.sampled_from([0, 0.8]))
def test_noise_is_no_instability_and_a_spike_in_it_is_one(seed, deviation, correlation):
    noise = np.random.default_rng(seed).normal(size=len(STEPS)) * deviation
    for index in STEPS[:-1]:
        noise[index] = correlation * noise[index - 1] + (1 - correlation**2) ** 0.5 * noise[index]
    loss = SMOOTH_LOSS * np.exp(noise)
    assert phases(create_run(training_loss=loss)).instabilities == []
    spiked = loss * create_spike(600, 2 * np.exp(15 * deviation))
    (result,) = phases(create_run(training_loss=spiked)).instabilities
    assert abs(result.peak - 600) <= 4


def test_rises_too_low_or_too_slow_for_one_sample_to_show_are_found():
    loss = np.exp(0.1 * np.random.default_rng(0).normal(size=len(STEPS)))
    (sustained,) = phases(
        create_run(training_loss=loss * np.where(abs(STEPS - 410) <= 10, 1.6, 1))
    ).instabilities
    assert abs(sustained.start - 400) <= 5 and sustained.cause == "unknown"
    (gradual,) = phases(
        create_run(training_loss=loss * np.interp(STEPS, [400, 1000], [1, 5]))
    ).instabilities
    assert 350 < gradual.start < 470 and gradual.height > 4


@pytest.mark.parametrize(
    ("rise_steps", "has_same_weights", "cause"),
    [(8, False, "learning_rate"), (1, False, "unknown"), (1, True, "learning_rate")],
)
def test_rise_on_all_data_blames_the_rate_unless_a_batch_could_have_caused_it(
    rise_steps, has_same_weights, cause
):
    loss = SMOOTH_LOSS * 4 ** np.interp(STEPS, [400 - rise_steps, 400, 430], [0, 1, 0])
    is_measured = has_same_weights | (STEPS < 380) | (STEPS >= 400)
    reference_loss = np.where(is_measured, np.roll(loss, -1) + 0.2, np.nan)
    run = create_run(training_loss=loss, reference_loss=reference_loss)
    (result,) = phases(run).instabilities
    assert result.evidence["reference_rise"] > 0.8
    assert result.cause == cause


@pytest.mark.parametrize(("repeated_factor", "cause"), [(1.5, "learning_rate"), (3.8, "unknown")])
def test_batch_whose_loss_falls_after_its_update_is_not_to_blame(repeated_factor, cause):
    loss = SMOOTH_LOSS * 4 ** np.interp(STEPS, [399, 400, 430], [0, 1, 0])
    run = create_run(
        training_loss=loss,
        reference_loss=np.where((STEPS < 380) | (STEPS >= 400), np.roll(loss, -1) + 0.2, np.nan),
        repeated_batch_loss=np.where(STEPS == 400, repeated_factor * SMOOTH_LOSS, np.nan),
    )
    assert [each.cause for each in phases(run).instabilities] == [cause]


def test_rate_jump_is_not_dismissed_by_a_reference_loss_far_below_the_expected_one():
    loss = SMOOTH_LOSS * np.where(STEPS == 400, 2, 1)
    reference_loss = np.where(STEPS < 380, SMOOTH_LOSS + 1, SMOOTH_LOSS + 0.5)
    run = create_run(
        training_loss=loss,
        reference_loss=np.where((STEPS < 380) | (STEPS == 399), reference_loss, np.nan),
        learning_rate=np.where(STEPS < 398, 0.1, 2.0),
    )
    assert [each.cause for each in phases(run).instabilities] == ["learning_rate"]


@pytest.mark.parametrize(("probed_loss", "expected"), [(1.4, [300]), (1.1, [])])
def test_reference_loss_confirms_a_rise_within_the_noise_early_in_a_run(probed_loss, expected):
    loss = np.exp(0.2 * np.random.default_rng(0).normal(size=len(STEPS)))
    loss[299] = 1.8
    reference_loss = np.select(
        [step == STEPS for step in (1, 200, 299)], [5, 1, probed_loss], np.nan
    )
    run = create_run(training_loss=loss, reference_loss=reference_loss)
    assert [each.peak for each in phases(run).instabilities] == expected


@pytest.mark.parametrize("correlation", [0, 0.5])
def test_batches_that_resemble_their_neighbours_raise_no_false_alarm(correlation):
    samples = np.random.default_rng(0).normal(size=(30, len(STEPS)))
    for noise in lfilter([0.2], [1, -correlation], samples):
        assert phases(create_run(training_loss=np.exp(noise))).instabilities == []


def test_loss_that_keeps_rising_after_a_spike_is_one_instability():
    loss = np.exp(0.1 * np.random.default_rng(0).normal(size=len(STEPS)))
    loss *= 50 ** np.interp(STEPS, [600, 900], [0, 1]) * create_spike(610) * create_spike(750)
    (result,) = phases(create_run(training_loss=loss)).instabilities
    assert 560 < result.start <= 610 and result.end == 1000 and result.height > 50


def test_spike_after_a_gradual_rise_stays_separate():
    loss = np.exp(0.1 * np.random.default_rng(0).normal(size=len(STEPS)))
    loss *= np.interp(STEPS, [400, 700], [1, 3]) * create_spike(800)
    gradual, spike = phases(create_run(training_loss=loss)).instabilities
    assert gradual.start < 500 and gradual.end < spike.start and abs(spike.peak - 800) <= 1


@pytest.mark.parametrize("window", [5, 101])
def test_trailing_median_matches_a_direct_computation(window):
    values = np.random.default_rng(0).normal(size=5000)
    indices = [window, 4095, 4096, 4999]
    expected = [np.median(values[index - window : index]) for index in indices]
    assert compute_trailing_median(values, window)[indices].tolist() == expected


def test_second_moment_that_lags_the_gradients_is_the_cause_only_if_it_came_first():
    for jump_step, cause in [(393, "optimizer_state"), (400, "unknown")]:
        run = create_run(
            training_loss=SMOOTH_LOSS * create_spike(400),
            second_moment_ratio=np.where(jump_step == STEPS, 9.0, 1.2),
            second_moment_tensor=1.0,
            facts={"adaptive": True, "parameter_names": ["head", "embedding"]},
        )
        (result,) = phases(run).instabilities
        assert result.cause == cause
        assert result.suspect_layers == (("embedding",) if cause == "optimizer_state" else ())


@pytest.mark.parametrize(
    ("optimizer_class", "first_step"), [(SGD, 1), (type("Custom", (AdamW,), {}), 6)]
)
def test_first_ratios_of_any_adaptive_optimizer_are_ignored(tmp_path, optimizer_class, first_step):
    model = Quadratic(torch.eye(2))
    optimizer = optimizer_class(model.parameters(), lr=0.01)
    tracker = Tracker(model.objective(), optimizer, every=1, run=tmp_path)
    for _ in range(6):
        tracker.step(take_step(optimizer, model()))
    assert settled_ratios(load_run(tmp_path))[0][0] == first_step


@pytest.mark.parametrize("shift", [-1.0, -50.0])
def test_a_loss_may_be_negative(shift):
    assert phases(create_run(loss=SMOOTH_LOSS + shift)).instabilities == []
    (result,) = phases(create_run(loss=SMOOTH_LOSS * create_spike(400) + shift)).instabilities
    assert (result.peak, result.loss_peak) == (400, pytest.approx(4 * SMOOTH_LOSS[399] + shift))


def test_sparse_sampling_is_reported():
    result = phases(create_run(every=50, loss=SMOOTH_LOSS * create_spike(420)))
    assert (result.instabilities, result.too_sparse) == ([], True)
    assert "every 50 steps" in str(result)
    assert phases(create_run()).too_sparse


def test_a_jump_to_nan_is_an_instability():
    loss = np.where(STEPS < 500, SMOOTH_LOSS, np.nan)
    (result,) = phases(create_run(loss=loss, events=[Event(500, "diverged", {})])).instabilities
    assert (result.diverged, result.end) == (True, 500)


def test_a_rate_that_is_raised_too_far_is_found_with_its_layer_live_and_in_the_log(tmp_path):
    model = Quadratic(torch.diag(torch.tensor([0.1, 10.0])))
    optimizer = SGD(model.parameters(), lr=0.01)
    tracker, live = Tracker(model.objective(), optimizer, every=1, run=tmp_path), []
    for step in range(1, 91):
        optimizer.param_groups[0]["lr"] = 0.25 if 30 < step <= 42 else 0.01
        take_step(optimizer, model())
        tracker.step()
        live.append(tracker.phase)
    result = phases(tmp_path)
    (spike,) = result.instabilities
    assert (spike.start, spike.peak, spike.learning_rate_to_blame) == (31, 42, True)
    assert spike.stability_ratio == pytest.approx(10 * 0.25 / 2)
    assert spike.layers["right"] == pytest.approx(1, abs=1e-3)
    # Live, a rise is known only once it is high enough.
    assert live[:30] + live[34:] == [*result.labels[:30], *result.labels[34:]]


def test_momentum_oscillation_is_no_instability(tmp_path):
    model = Quadratic(torch.diag(torch.tensor([1.0, 1.0])))
    optimizer = SGD(model.parameters(), lr=0.05, momentum=0.95)
    tracker = Tracker(model.objective(), optimizer, every=1, run=tmp_path)
    for _ in range(150):
        take_step(optimizer, model())
        tracker.step()
    assert (np.diff(load_run(tmp_path)["loss"]) > 0).sum() > 30
    assert phases(tmp_path).instabilities == []


@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize("regime", ["full batch", "minibatch", "clipped"])
def test_minibatches_and_clipping_are_detected(tmp_path, regime, closure):
    model, (inputs, targets), objective = create_classifier()
    optimizer = SGD(model.parameters(), lr=0.1, momentum=0.9, nesterov=True, foreach=True)
    tracker = Tracker(objective, optimizer, every=2, run=tmp_path)

    def backward():
        rows = torch.randperm(64)[: 8 if regime == "minibatch" else 64]
        F.cross_entropy(model(inputs[rows]), targets[rows]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01 if regime == "clipped" else 100)

    for _ in range(7):
        optimizer.step(closure=backward if closure else backward())
        optimizer.zero_grad()
        tracker.step()
    assert phases(tmp_path).regime == regime


@pytest.mark.parametrize(
    ("rate", "rows", "spikes"), [(0.02, 200, False), (0.02, 16, False), (0.3, 200, True)]
)
def test_a_real_network_is_unstable_only_at_a_high_rate(tmp_path, rate, rows, spikes):
    torch.manual_seed(0)
    images, labels = load_fashion_subset(rows=200)
    model = create_mlp((784, 16, 16, 10))
    optimizer = SGD(model.parameters(), lr=rate)
    objective = Objective(model, [(images, labels)], F.cross_entropy)
    tracker = Tracker(objective, optimizer, every=1 if spikes else 4, run=tmp_path)
    for _ in range(160):
        batch = torch.randperm(200)[:rows]
        tracker.step(take_step(optimizer, F.cross_entropy(model(images[batch]), labels[batch])))
    result = phases(tmp_path).instabilities
    assert bool(result) == spikes
    assert all(instability.learning_rate_to_blame for instability in result)
