"""The three tiers under one budget, on a clock that charges for the examples that are run."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD

from talweg import Objective, Tracker, load_run
from talweg.dynamics.curvature_metrics import CurvatureCollector
from talweg.dynamics.curvature_planner import FORWARD_PASSES_PER_SOLVE
from talweg.dynamics.step_signals import SignalCollector
from tests.dynamics.problems import take_step

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
BATCH_SIZE = 64


class SimulatedRun:
    """A training step takes 1 s, of which the forward pass is a third."""

    def __init__(self, monkeypatch, directory, normalization=nn.Identity, is_full_batch=False):
        torch.manual_seed(0)
        self.now, self.is_full_batch = 0.0, is_full_batch
        self.model = nn.Sequential(nn.Linear(4, 2), normalization(2))
        self.model.register_forward_pre_hook(
            lambda _, args: self.advance(len(args[0]) / BATCH_SIZE / 3)
        )
        self.batch = torch.randn(BATCH_SIZE, 4), torch.randn(BATCH_SIZE, 2)
        self.optimizer = SGD(self.model.parameters(), lr=0.1)
        self.sampling_seconds = 0.0
        before_update = SignalCollector.before_update

        def sample_slowly(collector, optimizer):
            self.advance(self.sampling_seconds)
            before_update(collector, optimizer)

        def measure_slowly(collector, measurement, *_):
            loss = collector.hessian.objective.value()
            example_count = sum(len(batch[0]) for batch in collector.hessian.objective.batches)
            self.advance(FORWARD_PASSES_PER_SOLVE * example_count / BATCH_SIZE / 3)
            measurement.values.update(loss=loss)

        monkeypatch.setattr("talweg.dynamics.schedule.perf_counter", lambda: self.now)
        monkeypatch.setattr(SignalCollector, "before_update", sample_slowly)
        monkeypatch.setattr(CurvatureCollector, "_measure_selected", measure_slowly)
        self.objective = Objective(self.model, [self.batch], F.mse_loss)
        self.tracker = Tracker(self.objective, self.optimizer, run=directory)

    def advance(self, seconds):
        self.now += seconds

    def train(self, step_count):
        for _ in range(step_count):
            batch = self.batch if self.is_full_batch else [torch.randn_like(t) for t in self.batch]
            loss = take_step(self.optimizer, F.mse_loss(self.model(batch[0]), batch[1]))
            self.advance(2 / 3)
            self.tracker.step(loss, batch=batch)


@pytest.mark.parametrize("sampling_seconds", [0.001, 0.2])
def test_budget_holds_at_1000_steps_with_every_tier_measured(
    monkeypatch, tmp_path, sampling_seconds
):
    simulation = SimulatedRun(monkeypatch, tmp_path)
    simulation.sampling_seconds = sampling_seconds
    simulation.train(1000)
    assert 1025 < simulation.now <= 1050
    run = load_run(tmp_path)
    assert np.diff([0, *run.series("learning_rate_headroom")[0], 1000]).max() <= 200
    sample_count = len(run.series("update_ratio")[0])
    assert sample_count > 990 if sampling_seconds < 0.01 else 40 < sample_count < 50
    assert len(run.series("loss")[0]) >= 2
    (example_count,) = set(run.series("curvature_examples")[1])
    assert 4 <= example_count < BATCH_SIZE


@pytest.mark.parametrize("options", [{"normalization": nn.BatchNorm1d}, {"is_full_batch": True}])
def test_interacting_examples_and_full_batches_are_not_split(monkeypatch, tmp_path, options):
    simulation = SimulatedRun(monkeypatch, tmp_path, **options)
    simulation.train(12)
    simulation.tracker.measure()
    assert load_run(tmp_path).series("curvature_examples")[1].tolist() == [BATCH_SIZE]


def test_resumed_run_keeps_its_examples(monkeypatch, tmp_path):
    simulation = SimulatedRun(monkeypatch, tmp_path)
    simulation.train(12)
    expected = simulation.tracker.measure()["loss"]
    tracker = Tracker(simulation.objective, simulation.optimizer)
    tracker.load_state_dict(simulation.tracker.state_dict())
    assert tracker.measure()["loss"] == expected != simulation.objective.value()
