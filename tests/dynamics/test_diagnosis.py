"""Spikes with a known cause, in real training runs under the default budget."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, AdamW

from talweg import Objective, Tracker, load_run, phases
from talweg.dynamics.probes import ForwardProbes
from talweg.dynamics.schedule import Priority
from talweg.dynamics.spike_monitor import SpikeMonitor
from talweg.dynamics.step_signals import SignalCollector
from talweg.dynamics.task_runner import TaskRunner
from tests.dynamics.problems import take_step

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
FAULT_STEP, STEP_COUNT, CORRUPT_INDICES = 60, 80, [3, 17]


def sample_batch():
    inputs = torch.randn(128, 6)
    return inputs, inputs[:, :2] + 0.3 * torch.randn(128, 2)


@pytest.fixture(autouse=True)
def simulated_clock(monkeypatch):
    """A training step takes 1 s, and each reading of the clock 1 ms."""
    now = [0.0]

    def read_clock():
        now[0] += 1e-3
        return now[0]

    def zero_grad(optimizer, zero_grad=torch.optim.Optimizer.zero_grad):
        now[0] += 1
        zero_grad(optimizer)

    monkeypatch.setattr("talweg.dynamics.schedule.perf_counter", read_clock)
    monkeypatch.setattr(torch.optim.Optimizer, "zero_grad", zero_grad)
    monkeypatch.setattr("talweg.dynamics.schedule.Budget.allows_curvature", lambda *_: False)


def train_with_fault(directory, fault, passes_batch=True, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 2))
    optimizer = AdamW(model.parameters(), lr=0.03)
    notifications = []
    options.setdefault("on_instability", lambda each: notifications.append((tracker.steps, each)))
    tracker = Tracker(
        Objective(model, [sample_batch()], F.mse_loss), optimizer, run=directory, **options
    )
    for step in range(1, STEP_COUNT + 1):
        inputs, targets = sample_batch()
        if step == FAULT_STEP and fault == "batch":
            targets[CORRUPT_INDICES] += 8
        if step in (FAULT_STEP, FAULT_STEP + 3) and fault == "learning_rate":
            optimizer.param_groups[0]["lr"] *= 30 if step == FAULT_STEP else 1 / 30
        if step == FAULT_STEP and fault == "optimizer_state":
            optimizer.state[model[2].weight]["exp_avg_sq"] *= 1e-6
        loss = take_step(optimizer, F.mse_loss(model(inputs), targets))
        tracker.step(loss, batch=(inputs, targets) if passes_batch else None)
    return notifications


@pytest.mark.parametrize("passes_batch", [False, True])
@pytest.mark.parametrize("fault", ["batch", "learning_rate", "optimizer_state"])
def test_cause_is_named_live_and_in_the_log(tmp_path, fault, passes_batch):
    ((notified_step, live),) = train_with_fault(tmp_path, fault, passes_batch)
    (logged,) = phases(tmp_path).instabilities
    assert FAULT_STEP < notified_step <= FAULT_STEP + 10
    for instability in (live, logged):
        assert (instability.cause, instability.cause_step) == (fault, FAULT_STEP)
        assert instability.learning_rate_to_blame is (fault == "learning_rate")
        assert instability.remedy and instability.remedy in str(instability)
        worst_indices = sorted(example.index for example in instability.worst_examples[:2])
        assert worst_indices == (CORRUPT_INDICES if fault == "batch" and passes_batch else [])
    if fault == "optimizer_state":
        assert logged.suspect_layers[0] == "2.weight"
    if fault == "learning_rate":
        assert logged.evidence["learning_rate_factor"] == pytest.approx(30)


def test_cause_is_named_when_other_work_has_used_up_the_budget(tmp_path, monkeypatch):
    monkeypatch.setattr("talweg.dynamics.schedule.Budget._fits_by_horizon", lambda *_, **__: False)
    ((_, instability),) = train_with_fault(tmp_path, "batch")
    assert instability.cause == "batch"


@pytest.mark.parametrize("fault", ["batch", "learning_rate", "optimizer_state"])
def test_short_steps_are_processed_together_and_lose_nothing(tmp_path, monkeypatch, fault):
    ((expected_step, expected),) = train_with_fault(tmp_path / "single", fault)
    selections, select_tasks = [], TaskRunner._select_tasks
    monkeypatch.setattr("talweg.dynamics.schedule.MAX_SHORT_STEP_ALLOWANCE", 1)
    monkeypatch.setattr(
        TaskRunner, "_select_tasks", lambda *args: selections.append(1) or select_tasks(*args)
    )
    ((step, actual),) = train_with_fault(tmp_path / "together", fault)
    assert len(selections) < 0.7 * STEP_COUNT
    assert (step, actual.start, actual.cause) == (expected_step, expected.start, fault)
    single, together = (load_run(tmp_path / name) for name in ("single", "together"))
    for column in "training_loss", "learning_rate":
        assert together[column].tolist() == single[column].tolist()


def train_with_displaced_weights(directory, step_count=70, is_tracked=True, **options):
    """One update moves the weights by less than batch noise shows, and the next moves them back."""
    torch.manual_seed(0)
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = SGD(model.parameters(), lr=1e-4)
    displacements = {FAULT_STEP - 1: 0.9, FAULT_STEP: -0.9}
    optimizer.register_step_post_hook(lambda *_: model.weight.data.add_(displacements.get(step, 0)))

    def create_batch(scale):
        return torch.ones(2, 1), scale * torch.tensor([[1.0], [-1.0]])

    if is_tracked:
        objective = Objective(model, [create_batch(1)], F.mse_loss)
        tracker = Tracker(objective, optimizer, run=directory, **options)
    for step in range(1, step_count + 1):
        inputs, targets = create_batch(
            {FAULT_STEP: 1.0, 45: 1.35}.get(step, 1 + step % 5 / 12 - 1 / 6)
        )
        loss = take_step(optimizer, F.mse_loss(model(inputs), targets))
        if is_tracked:
            tracker.step(loss)
    return model.weight.detach()


@pytest.mark.parametrize("delay", [0, 1])
def test_bad_weights_of_one_step_are_told_from_an_equally_high_batch(tmp_path, monkeypatch, delay):
    pop_signals, before_update = SignalCollector.pop_signals, TaskRunner.before_update
    is_updating = [False]

    def pop_signals_in_next_update(self, wait):
        return pop_signals(self, wait) if wait or is_updating[0] or not delay else []

    def mark_update(self, optimizer):
        is_updating[0] = True
        before_update(self, optimizer)
        is_updating[0] = False

    monkeypatch.setattr(SignalCollector, "pop_signals", pop_signals_in_next_update)
    monkeypatch.setattr(TaskRunner, "before_update", mark_update)
    notifications = []
    weight = train_with_displaced_weights(tmp_path, on_instability=notifications.append)
    assert torch.equal(weight, train_with_displaced_weights(None, is_tracked=False))
    run = load_run(tmp_path)
    assert run["training_loss"][44] > run["training_loss"][FAULT_STEP - 1]
    for (instability,) in (notifications, phases(run).instabilities):
        assert (instability.peak, instability.cause) == (FAULT_STEP, "learning_rate")
        assert instability.evidence["reference_loss"] == pytest.approx(1 + 0.9**2, rel=1e-3)


@pytest.mark.parametrize(
    ("loss", "rate", "expected"),
    [
        (1.4, 0.1, Priority.ROUTINE),
        (1.4, 1.0, Priority.ESSENTIAL),
        (9.0, 0.1, Priority.ESSENTIAL),
        (9.0, 1.0, Priority.URGENT),
    ],
)
def test_only_a_probe_that_the_finding_depends_on_may_overdraw_the_budget(loss, rate, expected):
    monitor = SpikeMonitor()
    for step in range(1, 42):
        monitor.update_optimizer_signals(step, {"learning_rate": rate if step >= 40 else 0.1})
        monitor.update_loss(step, loss if step == 41 else 1 + 0.05 * (-1) ** step)
    assert (monitor.probe_step, monitor.get_probe_priority(41)) == (41, expected)


def test_weights_are_not_copied_without_free_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("talweg.dynamics.previous_weights.get_free_memory", lambda _: 0)
    train_with_displaced_weights(tmp_path)
    assert load_run(tmp_path).series("reference_loss")[1].max() < 1.01


def test_saved_weights_include_a_layer_that_was_unfrozen():
    model = nn.Sequential(nn.Linear(6, 4).requires_grad_(False), nn.Linear(4, 2))
    optimizer, (inputs, targets) = SGD(model.parameters(), lr=0.1), sample_batch()
    probes = ForwardProbes(Objective(model, [(inputs, targets)], F.mse_loss), [optimizer])
    for step in (1, 2):
        probes.save_weights(optimizer, step)
        loss = take_step(optimizer, F.mse_loss(model(inputs), targets))
        assert probes.measure_previous_reference_loss(step) == pytest.approx(loss.item())
        model.requires_grad_(True)


def test_healthy_run_has_no_instability(tmp_path):
    assert train_with_fault(tmp_path, None) == phases(tmp_path).instabilities == []


def test_bad_batch_is_found_when_the_objective_is_measured_densely(tmp_path):
    train_with_fault(tmp_path, "batch", every=1, measures="loss")
    assert [(each.start, each.cause) for each in phases(tmp_path).instabilities] == [
        (FAULT_STEP, "batch")
    ]


def test_cause_is_named_when_the_loss_arrives_two_steps_late(tmp_path, monkeypatch):
    pop_signals = SignalCollector.pop_signals

    def pop_late_signals(self, wait):
        return itertools.islice(
            pop_signals(self, wait), None if wait else max(len(self._pending) - 2, 0)
        )

    monkeypatch.setattr(SignalCollector, "pop_signals", pop_late_signals)
    ((_, instability),) = train_with_fault(tmp_path, "batch")
    assert FAULT_STEP + 2 in load_run(tmp_path).series("reference_loss")[0]
    assert (instability.cause, instability.cause_step) == ("batch", FAULT_STEP)
    assert sorted(example.index for example in instability.worst_examples[:2]) == CORRUPT_INDICES


def test_exception_from_the_callback_reaches_the_training_loop(tmp_path):
    def stop_training(instability):
        raise StopIteration(instability.cause)

    with pytest.raises(StopIteration, match="batch"):
        train_with_fault(tmp_path, "batch", on_instability=stop_training)


def test_divergence_is_reported_once():
    notifications = []
    objective = Objective(nn.Linear(6, 2), [sample_batch()], F.mse_loss)
    tracker = Tracker(objective, every=1000, on_instability=notifications.append)
    for step in range(1, 60):
        tracker.step(1.0 if step < 30 else math.nan)
    assert [each.diverged for each in notifications] == [True]
