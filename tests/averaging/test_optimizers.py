import copy
import gc

import pytest
import torch
from schedulefree import AdamWScheduleFree
from torch import nn
from torch.testing import assert_close

from talweg import EMA, PSWA, SWA, Averager, InputError
from talweg.averaging.optimizers import (
    SkippedStepDetector,
    collect_optimizers,
    has_update_of,
    is_schedule_free,
)
from tests.averaging.training import (
    assert_identical,
    create_mlp,
    create_sgd,
    flatten_parameters,
    run_training_step,
)


class AcceleratedOptimizer(torch.optim.Optimizer):
    """Mock of Accelerate's wrapper, which always has train() and eval()."""

    def __init__(self, optimizer):
        self.optimizer, self.param_groups = optimizer, optimizer.param_groups
        self.train = self.eval = lambda: None


def test_wrappers_lists_and_subclasses_are_recognised():
    class Renamed(torch.optim.AdamW):
        pass

    class Overridden(torch.optim.AdamW):
        def step(self, closure=None):
            pass

    layer = nn.Linear(2, 2)
    muon, adam = torch.optim.Muon([layer.weight]), Renamed([layer.bias])
    wrapped = AcceleratedOptimizer(AcceleratedOptimizer(adam))
    assert collect_optimizers((muon, wrapped, adam)) == [muon, adam]
    assert collect_optimizers(wrapped) == [adam] and collect_optimizers(None) == []
    candidates = (muon, wrapped, Overridden([layer.bias]))
    assert [has_update_of(item, torch.optim.Adam) for item in candidates] == [False, True, False]
    assert not is_schedule_free(wrapped)
    with pytest.raises(InputError, match="Linear"):
        collect_optimizers([muon, layer])


@pytest.mark.parametrize("fused", [False, True])
def test_steps_skipped_by_a_gradient_scaler_are_detected(fused):
    layer = nn.Linear(2, 1)
    optimizer = torch.optim.AdamW(layer.parameters(), fused=fused)
    scaler, detector = torch.amp.GradScaler("cpu"), SkippedStepDetector([optimizer])
    for overflows in (True, True, False, True, True, False):
        scaler.scale(layer(torch.ones(2)).sum() * (torch.inf if overflows else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        assert bool(detector.pop_skipped()) == overflows


def test_updates_that_bypass_the_optimizer_hooks_are_not_reported_as_skipped():
    layer = nn.Linear(2, 1)
    detector = SkippedStepDetector([torch.optim.SGD(layer.parameters())])
    for _ in range(3):
        layer.weight.data += 1
        assert not detector.pop_skipped()


@pytest.mark.parametrize("fused", [False, True])
def test_skipped_steps_are_not_sampled(fused):
    model = nn.Linear(2, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, fused=fused)
    scaler, averager = torch.amp.GradScaler("cpu"), Averager(model, SWA(1), optimizer=optimizer)
    samples = []
    for overflows in (True, True, False, True, False, False):
        scaler.scale(model(torch.ones(2)).sum() * (torch.inf if overflows else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        averager.step()
        samples += [] if overflows else [model.weight.detach().clone()]
    assert (averager.steps, averager.num_samples, averager.num_skipped) == (6, 3, 0)
    assert_close(averager.average()["weight"], torch.stack(samples).mean(0))


@pytest.mark.parametrize("passed_as", ["list", "composite", "omitted"])
def test_restart_resets_momentum_of_muon_and_adamw(passed_as):
    model, other_model = create_mlp(torch.float32), create_mlp(torch.float32)
    muon = torch.optim.Muon([p for p in model.parameters() if p.ndim == 2])
    adam = torch.optim.AdamW([p for p in model.parameters() if p.ndim == 1])
    composite, unrelated = torch.optim.SGD(model.parameters()), create_sgd(other_model)
    composite.optimizers = {"matrices": muon, "vectors": adam}
    optimizer = {
        "list": [muon, AcceleratedOptimizer(adam)],
        "composite": composite,
        "omitted": None,
    }
    averager = Averager(model, PSWA(0, 2), optimizer=optimizer[passed_as])
    for step in range(2):
        run_training_step(other_model, unrelated, step)
        run_training_step(model, muon, step)
        adam.step()
        averager.step()
    assert not muon.state[model[0].weight]["momentum_buffer"].any()
    assert not adam.state[model[0].bias]["exp_avg"].any()
    assert unrelated.state[other_model[0].weight]["momentum_buffer"].any()


def create_schedule_free_run(rule):
    model = create_mlp()
    optimizer = AdamWScheduleFree(model.parameters(), lr=0.1)
    optimizer.train()
    averager = Averager(model, rule, optimizer=optimizer)
    for step in range(4):
        run_training_step(model, optimizer, step)
        averager.step()
    return model, optimizer, averager


def test_schedule_free_optimizer_restarts_from_the_average():
    model, optimizer, _ = create_schedule_free_run(PSWA(0, 4))
    expected = flatten_parameters(model)
    optimizer.param_groups[0]["lr"] = 0
    run_training_step(model, optimizer, 4)
    optimizer.eval()
    assert_close(flatten_parameters(model), expected)


def test_schedule_free_mode_switch_applies_to_live_weights_and_never_to_the_average():
    model, optimizer, averager = create_schedule_free_run(EMA(0.9))
    reference, reference_optimizer = copy.deepcopy((model, optimizer))
    reference_optimizer.eval()
    with averager.applied():
        average = flatten_parameters(model)
        optimizer.eval()
        assert_identical(flatten_parameters(model), average)
    assert_identical(flatten_parameters(model), flatten_parameters(reference))
    averager.apply()
    optimizer.train()
    del averager, optimizer
    gc.collect()
    assert_identical(flatten_parameters(model), average)
