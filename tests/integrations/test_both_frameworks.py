"""Behaviour that is the same under Lightning and the Trainer, against plain-loop references."""

import math
import shutil

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.testing import assert_close
from torch.utils.data import DataLoader

import talweg
from talweg import EMA, PSWA, SWA, Averager, InputError, Objective, PowerEMA, load_run
from talweg.storage.snapshots import open_snapshots
from tests.integrations.frameworks import FRAMEWORKS, Regression, create_examples, train_plain_loop
from tests.integrations.lightning_runs import IGNORE_LIGHTNING_WARNINGS

pytestmark = [IGNORE_LIGHTNING_WARNINGS, pytest.mark.filterwarnings("error::RuntimeWarning")]


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    return FRAMEWORKS[request.param]


def test_the_logged_rate_and_threshold_are_those_that_the_step_used(framework, tmp_path):
    model = Regression()
    model.scheduler = torch.optim.lr_scheduler.ExponentialLR(model.optimizer, 0.5)
    callback = framework.integration.TrackingCallback(every=1, run=tmp_path / "run")
    framework.train(tmp_path, model, create_examples(3), [callback])
    run = load_run(tmp_path / "run")
    assert run["learning_rate"] == pytest.approx([0.05, 0.025, 0.0125])
    assert run["threshold"] == pytest.approx([40, 80, 160])


@pytest.mark.parametrize("restarts", [False, True])
def test_the_critical_rate_is_that_of_the_whole_accumulation_window(framework, restarts, tmp_path):
    examples, reference, expected = create_examples(5), Regression(), []
    rule = PSWA(0, 2, restart=restarts)
    averager = Averager(reference, rule, optimizer=reference.optimizer)

    def record_critical_rate(batch):
        gradient, x = reference.linear.weight.grad[0], batch["x"]
        curvature = 2 * (x @ gradient).square().mean()
        expected.append(float(2 * gradient.square().sum() / curvature))
        averager.step()

    train_plain_loop(reference, examples, record_critical_rate, accumulation=2)
    callbacks = [
        framework.integration.AveragingCallback(rule),
        framework.integration.TrackingCallback(every=1, run=tmp_path / "run"),
    ]
    framework.train(tmp_path, Regression(), examples, callbacks, accumulation=2)
    actual = load_run(tmp_path / "run")["critical_learning_rate"]
    # Lightning halves the gradient of the short last window, which doubles its critical rate.
    if framework is FRAMEWORKS["lightning"]:
        expected[-1] *= 2
        # The restart overwrites the update before the TrackingCallback is called.
        expected[1] = math.nan if restarts else expected[1]
    assert actual == pytest.approx(expected, rel=0.1, nan_ok=True)


def test_the_gradient_norm_before_clipping_is_logged(framework, tmp_path):
    examples, reference, expected = create_examples(1), Regression(), []
    train_plain_loop(reference, examples, lambda _: expected.append(reference.linear.weight.grad))
    callback = framework.integration.TrackingCallback(every=1, run=tmp_path / "run")
    framework.train(tmp_path, Regression(), examples, [callback], clip=0.01)
    run = load_run(tmp_path / "run")
    assert run["unclipped_gradient_norm"] == pytest.approx([expected[0].norm().item()])
    assert run["training_gradient_norm"] == pytest.approx([0.01], rel=1e-3)


def test_on_instability_names_a_corrupt_batch_during_training(framework, tmp_path):
    examples, reports = create_examples(90), []
    examples[69 * 8 + 5]["y"] = torch.tensor([60.0])

    def on_instability(instability):
        reports.append((callback.tracker.steps, instability))

    callback = framework.integration.TrackingCallback(every=30, on_instability=on_instability)
    model = Regression(lambda parameters: torch.optim.SGD(parameters, 0.005))
    framework.train(tmp_path, model, examples, [callback], clip=1.0)
    ((step, instability),) = reports
    assert 70 <= step < 90
    assert (instability.cause, instability.cause_step) == ("batch", 70)
    assert instability.worst_examples[0].index == 5


def test_an_objective_with_another_batch_format_is_not_given_training_batches(framework, tmp_path):
    model = Regression()
    objective = Objective(
        model, [torch.ones(2, 4)], forward=lambda m, x: m.linear(x).square().mean()
    )
    callback = framework.integration.TrackingCallback(objective, every=1, run=tmp_path / "run")
    with pytest.warns(UserWarning, match="another format"):
        framework.train(tmp_path, model, create_examples(2), [callback])
    run = load_run(tmp_path / "run")
    assert "sharpness" in run and "learning_rate_headroom" not in run


def test_several_rules_match_separate_averagers_and_resume(framework, tmp_path):
    rules = {"fast": EMA(0.5), "restart": PSWA(0, 3), "swa": SWA(0.5)}
    examples, held_out = create_examples(4), DataLoader(create_examples(2), 16)
    reference = Regression()
    averagers = {
        name: Averager(reference, rules[name].in_steps(8), optimizer=reference.optimizer)
        for name in ("fast", "swa", "restart")
    }
    train_plain_loop(reference, 2 * examples, lambda _: [x.step() for x in averagers.values()])

    def train(rules, **options):
        callback = framework.integration.AveragingCallback(
            rules, held_out=held_out, run=tmp_path / "run"
        )
        model = Regression()
        framework.train(
            tmp_path, model, examples, [callback], max_epochs=2, save_every=4, **options
        )
        return model

    checkpoint = framework.get_checkpoint(tmp_path, 4)
    for resume in (None, checkpoint):
        model, run = train(rules, resume=resume), load_run(tmp_path / "run")
        assert_close(model.linear.weight, averagers["fast"].average()["linear.weight"])
        for name, averager in averagers.items():
            framework.integration.load_average(
                model, framework.get_checkpoint(tmp_path, 8), name=name
            )
            assert_close(model.linear.weight, averager.average()["linear.weight"])
            expected_loss = model(**next(iter(held_out)))["loss"].item()
            assert run.series(f"average_loss/{name}")[1][-1] == pytest.approx(expected_loss)
    with pytest.raises(InputError, match=r"\['restart', 'swa'\].*lose"):
        train({"fast": EMA(0.5)}, resume=checkpoint)
    with pytest.raises(InputError, match="'slow'"):
        framework.integration.load_average(model, checkpoint, name="slow")


@pytest.mark.parametrize("rules", [[], [EMA(0.5), 0.9], [PSWA(0, 2), PSWA(0, 3)]], ids=str)
def test_invalid_rule_lists_are_refused(rules):
    with pytest.raises(InputError, match="rule"):
        FRAMEWORKS["trainer"].integration.AveragingCallback(rules)


def test_snapshots_continue_through_a_resumed_run_and_include_the_last_step(framework, tmp_path):
    def train(**options):
        callback = framework.integration.AveragingCallback(
            [SWA(), PowerEMA()], snapshot_directory=tmp_path / "snapshots", snapshot_every=4
        )
        framework.train(
            tmp_path, Regression(), create_examples(5), [callback], max_epochs=2, save_every=5,
            **options,
        )  # fmt: skip
        result = talweg.reconstruct_ema(tmp_path / "snapshots", relative_std=0.1)
        expected = PowerEMA(relative_stds=(0.1, 0.05))
        return result.checkpoint.tensors["linear.weight"].read().clone(), expected

    uninterrupted, rule = train()
    resumed, _ = train(resume=framework.get_checkpoint(tmp_path, 5))
    assert list(open_snapshots(tmp_path / "snapshots").steps) == [4, 8, 10]
    assert torch.equal(resumed, uninterrupted)
    averager = Averager(reference := Regression(), rule)
    train_plain_loop(reference, 2 * create_examples(5), lambda _: averager.step())
    assert_close(resumed, averager.average()["linear.weight"], rtol=1e-3, atol=1e-4)


def test_snapshots_that_exceed_the_disk_warn_before_training(framework, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=100))
    callback = framework.integration.AveragingCallback(
        PowerEMA(), snapshot_directory=tmp_path / "snapshots", snapshot_every=1
    )
    with pytest.warns(UserWarning, match="(?i)snapshots"):
        framework.train(tmp_path, Regression(), create_examples(10), [callback])


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_gradient_scaler_skips_is_counted_but_not_sampled(fused, tmp_path):
    integration, examples = FRAMEWORKS["lightning"].integration, create_examples(8)
    model = Regression(lambda parameters: torch.optim.AdamW(parameters, 0.05, fused=fused))
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**17)
    averaging = integration.AveragingCallback(SWA(1))
    tracking = integration.TrackingCallback(every=1, run=tmp_path / "run")
    FRAMEWORKS["lightning"].train(
        tmp_path, model, examples, [averaging, tracking], precision=None,
        plugins=[MixedPrecision("16-mixed", "cpu", scaler)],
    )  # fmt: skip
    update_count = int(model.optimizer.state[model.linear.weight]["step"])
    assert 0 < update_count < 8
    assert (averaging.averager.steps, averaging.averager.num_samples) == (8, update_count)
    run = load_run(tmp_path / "run")
    assert len(run.series("training_loss")[0]) == 8
    assert len(run.series("learning_rate_headroom")[0]) == update_count
    assert run.series("training_gradient_norm")[1].max() < 100
    assert not run.events
