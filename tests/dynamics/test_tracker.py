import copy
import gc
import io
import itertools
import weakref
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam
from torch.utils.data import DataLoader, TensorDataset

from talweg import SWA, Averager, InputError, Objective, Tracker, load_run
from talweg.dynamics.curvature_metrics import MEASURES
from tests.dynamics.problems import (
    Quadratic,
    compute_dense_derivatives,
    create_classifier,
    take_step,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


def train(model, batch, optimizer, tracker, steps):
    records = []
    for _ in range(steps):
        take_step(optimizer, F.cross_entropy(model(batch[0]), batch[1]))
        records.append(tracker.step())
    return records


def test_every_measure_agrees_with_the_dense_hessian(tmp_path):
    model, batch, objective = create_classifier()
    halves = [(batch[0][:32], batch[1][:32]), (batch[0][32:], batch[1][32:])]
    optimizer = SGD(model.parameters(), lr=1.0)
    objective = objective.replace(batches=halves)
    tracker = Tracker(
        objective, optimizer, every=1, measures=MEASURES, eigenvectors=2, run=tmp_path
    )
    train(model, batch, optimizer, tracker, 1)
    old_gradient, old_hessian = compute_dense_derivatives(model, batch)
    (record,) = train(model, batch, optimizer, tracker, 1)

    gradient, hessian = compute_dense_derivatives(model, batch)
    values, vectors = torch.linalg.eigh(hessian)
    cosines = (torch.linalg.eigh(old_hessian).eigenvectors * vectors).sum(0).abs()
    cosine, positive = F.cosine_similarity(gradient, old_gradient, 0), values[values > 0]
    by_batch = [compute_dense_derivatives(model, half) for half in halves]
    expected = {
        "step": 2,
        "loss": F.cross_entropy(model(batch[0]), batch[1]).item(),
        "learning_rate": 1.0,
        "gradient_norm": gradient.norm(),
        "gradient_alignment": cosine.abs(),
        "gradient_misalignment": 1 - cosine,
        "sharpness": values[-1],
        "threshold": 2.0,
        "stability_ratio": values[-1] / 2,
        "most_negative": values[0],
        "sane": (values.abs() / (values.abs() + 0.1 * values.abs().topk(2).values[1])).sum(),
        "effective_parameters": (positive / (positive + 1)).sum(),
        "batch_sharpness": sum(g @ h @ g / (g @ g) for g, h in by_batch) / 2,
    }
    expected_of_vectors = {
        "eigenvector_alignment": cosines[-1],
        "eigenvector_misalignment": 1 - cosines[-1],
        "eigenvector_2_alignment": cosines[-2],
        "eigenvector_2_misalignment": 1 - cosines[-2],
        "gradient_eigenvector_alignment": (vectors[:, -1] @ gradient).abs() / gradient.norm(),
        "layer_share/0": vectors[:48, -1].square().sum(),
        "layer_share/2": vectors[48:, -1].square().sum(),
    }
    signals = {"training_gradient_norm", "update_ratio"}
    assert record.keys() == expected.keys() | expected_of_vectors.keys() | signals
    for name, value in expected.items():
        assert record[name] == pytest.approx(float(value), rel=1e-3), name
    for name, value in expected_of_vectors.items():
        assert record[name] == pytest.approx(float(value), abs=0.01), name

    run = load_run(tmp_path)
    assert all(run[name][-1] == record[name] for name in expected)
    assert run.layer_shares["0"][-1] == record["layer_share/0"]
    assert run.spectra["2"][-1] == pytest.approx(float(values[-2]))


def test_the_reduced_hessian_is_the_last_layers_block():
    model, batch, objective = create_classifier()
    record = Tracker(objective, last_layers=1, measures="sharpness").measure()
    block = compute_dense_derivatives(model, batch)[1][48:, 48:]
    assert record.keys() == {"step", "loss", "sharpness"}
    assert record["sharpness"] == pytest.approx(float(torch.linalg.eigvalsh(block)[-1]), rel=1e-3)


def test_sharpness_is_within_a_percent_at_every_step_of_a_spiking_run():
    model, batch, objective = create_classifier()
    optimizer = SGD(model.parameters(), lr=6.0)
    tracker, losses = Tracker(objective, optimizer, every=1), []
    for _ in range(80):
        (record,) = train(model, batch, optimizer, tracker, 1)
        exact = torch.linalg.eigvalsh(compute_dense_derivatives(model, batch)[1])[-1]
        assert record["sharpness"] == pytest.approx(float(exact), rel=0.01)
        losses.append(record["loss"])
    assert (np.diff(np.log(losses)) > 0.2).any()


@pytest.mark.parametrize("own_generator", [False, True])
def test_a_tracked_run_equals_the_untracked_one_bit_for_bit(own_generator):
    def compute_final_state(tracked):
        torch.manual_seed(0)
        layers = nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 3)
        model = nn.Sequential(*layers)
        data = TensorDataset(torch.randn(50, 5), torch.randint(3, (50,)))
        generator = torch.Generator().manual_seed(1) if own_generator else None
        loader = DataLoader(data, batch_size=16, shuffle=True, generator=generator)
        optimizer = Adam(model.parameters(), lr=0.01)
        if tracked:
            objective = Objective(model, loader, F.cross_entropy)
            tracker = Tracker(objective, optimizer, every=3, measures=MEASURES, spectrum_steps=5)
        for inputs, targets in itertools.chain(loader, loader):
            loss = take_step(optimizer, F.cross_entropy(model(inputs), targets))
            if tracked and (record := tracker.step(loss, batch=(inputs, targets))):
                assert record["preconditioned_sharpness"] > 0
                assert record["learning_rate_headroom"] >= 0
        gradients = [p.grad for p in model.parameters()]
        return model.state_dict(), optimizer.state_dict()["state"], gradients, torch.get_rng_state()

    torch.testing.assert_close(
        compute_final_state(True), compute_final_state(False), rtol=0, atol=0
    )


def test_batch_statistics_are_used_unless_the_objective_says_otherwise():
    model = nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3))
    batch = 5 * torch.randn(20, 5), torch.randint(3, (20,))
    for mode in (None, "eval"):
        reference_model = copy.deepcopy(model).train(mode is None)
        record = Tracker(Objective(model, [batch], F.cross_entropy, mode=mode)).measure()
        assert record["loss"] == pytest.approx(
            F.cross_entropy(reference_model(batch[0]), batch[1]).item()
        )


def test_a_resumed_run_logs_each_step_once(tmp_path):
    def create_components():
        model, batch, objective = create_classifier()
        optimizer = SGD(model.parameters(), lr=0.5)
        averager = Averager(model, SWA(start=0, every=2), run=tmp_path)
        return (
            batch,
            model,
            optimizer,
            averager,
            Tracker(objective, optimizer, every=2, run=tmp_path),
        )

    def run_steps(batch, model, optimizer, averager, tracker, steps):
        for _ in range(steps):
            train(model, batch, optimizer, tracker, 1)
            averager.step()

    batch, *components = create_components()
    run_steps(batch, *components, 3)
    torch.save([part.state_dict() for part in components], checkpoint := io.BytesIO())
    run_steps(batch, *components, 5)
    uninterrupted = load_run(tmp_path)

    batch, *components = create_components()
    states = torch.load(io.BytesIO(checkpoint.getvalue()), weights_only=True)
    for part, state in zip(components, states, strict=True):
        part.load_state_dict(state)
    run_steps(batch, *components, 5)
    resumed = load_run(tmp_path)
    assert resumed["step"].tolist() == [1, 2, 3, 4, 5, 6, 7, 8]
    assert resumed.series("loss")[0].tolist() == [2, 4, 6, 8]
    np.testing.assert_equal(resumed["loss"], uninterrupted["loss"])
    assert resumed.events == uninterrupted.events != []


def test_a_diverged_run_is_recorded_and_continues(tmp_path):
    model = Quadratic(torch.eye(2).double() * 1e40)
    optimizer = SGD(model.parameters(), lr=1.0)
    tracker = Tracker(model.objective(), optimizer, every=1, run=tmp_path)
    tracker.measure()
    for _ in range(6):
        record = tracker.step(take_step(optimizer, model()))
    assert record == {"step": 6, "learning_rate": 1.0, "diverged": 1.0}
    assert tracker.diverged
    assert load_run(tmp_path).diverged_at == 1


def test_one_overflow_is_not_a_divergence(tmp_path):
    tracker = Tracker(Quadratic(torch.eye(2)).objective(), every=10, run=tmp_path)
    for loss in (1.0, float("inf"), 0.9):
        tracker.step(loss)
    run = load_run(tmp_path)
    assert [event.kind for event in run.events] == ["diverged", "recovered"]
    assert run.diverged_at is None


def test_failures_warn_once_and_never_end_the_run(tmp_path):
    model, batch, objective = create_classifier()
    optimizer = SGD(model.parameters(), lr=0.1)
    loss = Mock(side_effect=OSError("device lost"))
    sink = Mock(spec=[], side_effect=ConnectionError)
    tracker = Tracker(objective.replace(loss=loss), optimizer, every=1, run=tmp_path, log_to=sink)
    with pytest.warns(RuntimeWarning, match="training continues") as caught:
        train(model, batch, optimizer, tracker, 3)
    assert len(caught) == 2
    assert "device lost" in load_run(tmp_path).events[0].details["error"]
    loss.side_effect = F.cross_entropy
    assert tracker.step()["sharpness"] > 0


def test_unfrozen_layers_enter_the_hessian():
    model, batch, objective = create_classifier()
    model[0].requires_grad_(False)
    tracker = Tracker(objective)
    assert "layer_share/0" not in tracker.measure()
    model[0].requires_grad_(True)
    exact = torch.linalg.eigvalsh(compute_dense_derivatives(model, batch)[1])[-1]
    assert tracker.measure()["sharpness"] == pytest.approx(float(exact), rel=1e-3)


def test_the_spectrum_can_be_measured_less_often(tmp_path):
    objective = Quadratic(torch.eye(2)).objective()
    tracker = Tracker(
        objective, every=2, measures=["default", "sane"], spectrum_every=6, run=tmp_path
    )
    for _ in range(12):
        tracker.step()
    tracker.log(held_out_loss=torch.tensor(0.5, requires_grad=True))
    run = load_run(tmp_path)
    assert run.series("sharpness")[0].tolist() == [2, 4, 6, 8, 10, 12]
    assert run.series("sane")[0].tolist() == [2, 6, 12]
    assert [part.tolist() for part in run.series("held_out_loss")] == [[12], [0.5]]


@pytest.mark.parametrize("budget", [0.02, 0.05, 0.3])
@pytest.mark.parametrize("late_step_seconds", [1.0, 0.2, 4.0])
def test_the_budget_is_kept_on_a_simulated_clock(monkeypatch, budget, late_step_seconds):
    now, noise, spent = [0.0], np.random.default_rng(0), []

    def measure(self, measurement, groups, with_spectrum):
        spent.append(noise.uniform(5, 25) if spent else 60)
        now[0] += spent[-1]
        measurement.values["loss"] = 1.0

    monkeypatch.setattr("talweg.dynamics.schedule.perf_counter", lambda: now[0])
    monkeypatch.setattr("talweg.dynamics.curvature_metrics.CurvatureCollector.measure", measure)
    tracker = Tracker(Quadratic(torch.eye(2)).objective(), budget=budget)
    for step in range(8000):
        now[0] += noise.uniform(0.5, 1.5) * (1 if step < 4000 else late_step_seconds)
        tracker.step()
    allowance = budget * (now[0] - sum(spent))
    # A measurement starts only if one as long as the last would fit.
    assert 0.9 * allowance - spent[-1] <= sum(spent) <= 1.1 * allowance


def test_memory_does_not_grow_and_a_dropped_tracker_is_freed(tmp_path, monkeypatch):
    monkeypatch.setattr("talweg.dynamics.recent_history.HISTORY_LENGTH", 10)
    model, batch, objective = create_classifier()
    optimizer = SGD(model.parameters(), lr=0.5)
    tracker, sizes = Tracker(objective, optimizer, every=1, run=tmp_path), []
    train(model, batch, optimizer, tracker, 15)
    for _ in range(2):
        train(model, batch, optimizer, tracker, 60)
        gc.collect()
        sizes.append(len(gc.get_objects()))
    assert sizes[1] - sizes[0] < 20
    reference = weakref.ref(tracker)
    del tracker
    gc.collect()
    assert reference() is None
    take_step(optimizer, F.cross_entropy(model(batch[0]), batch[1]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": 0}, "every must be a positive integer, got 0"),
        ({"every": 2.5}, "positive integer"),
        ({"budget": 5}, "0.05 means 5%"),
        ({"every": 1, "budget": 0.1}, "not both"),
        ({"measures": ["sharpnes"]}, "no measure 'sharpnes'"),
        ({"optimizer": "sgd"}, "not a torch optimiser"),
        ({"on_instability": 1}, "must be callable"),
        ({"log_to": "logs"}, "SummaryWriter"),
    ],
)
def test_invalid_options_are_rejected_before_training(options, message):
    with pytest.raises(InputError, match=message):
        Tracker(Quadratic(torch.eye(2)).objective(), **options)


@pytest.mark.parametrize("period", [997, 23])
def test_a_spike_brings_a_measurement_forward_within_the_budget(monkeypatch, period):
    now, noise, measured = [0.0], np.random.default_rng(0), []

    def measure(self, measurement, groups, with_spectrum):
        now[0] += 10
        measurement.values["loss"] = 1.0

    monkeypatch.setattr("talweg.dynamics.schedule.perf_counter", lambda: now[0])
    monkeypatch.setattr("talweg.dynamics.curvature_metrics.CurvatureCollector.measure", measure)
    tracker = Tracker(Quadratic(torch.eye(2)).objective(), budget=0.05)
    for step in range(1, 8001):
        now[0] += 1
        if tracker.step(noise.normal(1, 0.05) * (1 if step % period else 20)):
            measured.append(step)
    assert 10 * len(measured) / 8000 == pytest.approx(0.05, rel=0.2)
    at_spikes = [step for step in measured if not step % period]
    assert len(at_spikes) >= 7
