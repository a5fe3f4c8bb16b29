"""The callbacks against Lightning's step counting, accumulation, resumption and side effects."""

import collections
import pathlib

import pandas
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from talweg import EMA, PSWA, SWA, Objective, load_run
from talweg.integrations.lightning import AveragingCallback, TrackingCallback, load_average
from tests.averaging.training import assert_identical, clone_state, create_sgd
from tests.integrations.lightning_runs import (
    IGNORE_LIGHTNING_WARNINGS,
    Module,
    create_loader,
    create_trainer,
    create_validation_loader,
    fit,
)
from tests.integrations.optimizers import ScheduleFreeSGD

pytestmark = IGNORE_LIGHTNING_WARNINGS


class ManualModule(Module):
    """`select(batch_idx)` gives the indices of the optimizers that step on a batch."""

    def __init__(self, select=lambda index: (0, 1)):
        super().__init__()
        self.automatic_optimization, self.select = False, select

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.outputs.append(loss.item())
        self.log("loss", loss)
        self.manual_backward(loss)
        for index in self.select(batch_idx):
            self.optimizers()[index].step()
            self.optimizers()[index].zero_grad()

    def configure_optimizers(self):
        return create_sgd(self.net[:1]), create_sgd(self.net[1:])


@pytest.mark.parametrize(
    ("select", "limits", "step_count"),
    [
        (lambda index: (0, 1), {"max_steps": 32}, 16),
        (lambda index: (index % 2,), {"max_steps": 16}, 16),
        (lambda index: (0,) if index % 4 else (0, 1), {"max_steps": 20}, 16),
        (lambda index: (0, 1) if index % 2 else (), {"max_epochs": 4}, 16),
        (lambda index: (0, 1), {"max_epochs": 1, "max_steps": 100}, 8),
    ],
    ids=["both", "alternating", "uneven", "accumulating", "epoch limit"],
)
def test_fractions_refer_to_the_steps_that_manual_optimization_takes(
    select, limits, step_count, tmp_path
):
    callback = AveragingCallback(SWA(0.75))
    options = {"max_epochs": None, "accumulate_grad_batches": 1} | limits
    create_trainer(tmp_path, callback, **options).fit(ManualModule(select), create_loader())
    assert callback.averager.steps == step_count
    assert callback.averager.rule == SWA(step_count * 3 // 4)
    assert callback.averager.num_samples == step_count // 4 + 1


def test_fractions_follow_a_gradient_accumulation_schedule(tmp_path):
    callback, schedule = AveragingCallback(SWA(0.75)), GradientAccumulationScheduler({1: 4})
    fit(tmp_path, callback, schedule, accumulate_grad_batches=1)
    assert (callback.averager.steps, callback.averager.rule) == (8 + 2 + 2, SWA(9))


def test_manual_optimization_is_logged_at_lightnings_steps_with_its_loss(tmp_path):
    module, logger = ManualModule(), CSVLogger(tmp_path)
    objective = Objective(module, create_validation_loader(), F.cross_entropy)
    callback = TrackingCallback(objective, every=4, run=tmp_path / "run")
    options = {"accumulate_grad_batches": 1, "max_epochs": 1, "log_every_n_steps": 4}
    create_trainer(tmp_path, callback, logger=logger, **options).fit(module, create_loader())
    logged = pandas.read_csv(logger.experiment.metrics_file_path)
    for column in ("loss", "curvature/sharpness"):
        assert logged.dropna(subset=column)["step"].tolist() == [3, 7]
    assert load_run(tmp_path / "run")["training_loss"] == pytest.approx(module.outputs)


def test_several_optimizers_are_tracked_and_restarted_together(tmp_path):
    module = ManualModule()
    optimizers = create_sgd(module.net[:1]), torch.optim.Adam(module.net[1:].parameters(), 0.01)
    module.configure_optimizers = lambda: optimizers
    objective = Objective(module, create_validation_loader(), F.cross_entropy)
    callbacks = (
        TrackingCallback(objective, every=4, run=tmp_path / "run"),
        AveragingCallback(PSWA(0, 8)),
    )
    trainer = create_trainer(tmp_path, *callbacks, accumulate_grad_batches=1, max_epochs=1)
    trainer.fit(module, create_loader())
    run = load_run(tmp_path / "run")
    for index, optimizer in enumerate(optimizers):
        assert run[f"learning_rate/{index}"] == pytest.approx(optimizer.defaults["lr"])
    assert run.series("learning_rate_headroom")[0].tolist() == [4, 8]
    for optimizer, key in zip(optimizers, ("momentum_buffer", "exp_avg"), strict=True):
        assert [state[key].any() for state in optimizer.state.values()].count(True) == 0


def test_a_schedule_free_optimizer_switches_the_live_weights_and_never_the_average(tmp_path):
    class ScheduleFreeModule(Module):
        def configure_optimizers(self):
            return ScheduleFreeSGD(self.parameters())

        def on_train_batch_start(self, *_):
            self.optimizers().optimizer.train()

        def on_validation_start(self):
            self.optimizers().optimizer.eval()

    expected, module, callback = (
        ScheduleFreeModule(),
        ScheduleFreeModule(),
        AveragingCallback(SWA()),
    )
    for model, callbacks in ((expected, []), (module, [callback])):
        trainer = create_trainer(tmp_path, *callbacks, max_epochs=2)
        trainer.fit(model, create_loader(), create_validation_loader())
    trainer.validate(module, create_validation_loader(), verbose=False)
    assert module.validation_losses[-1] == module.validation_losses[-2]
    callback.averager.restore()
    assert_identical(clone_state(module), clone_state(expected))


def test_the_training_loss_is_the_mean_over_a_short_last_window(tmp_path):
    callback = TrackingCallback(every=100, run=tmp_path / "run")
    module, _ = fit(tmp_path, callback, accumulate_grad_batches=3, max_epochs=1)
    windows = torch.tensor([loss for loss, _ in module.outputs]).split(3)
    expected = [window.mean().item() for window in windows]
    assert load_run(tmp_path / "run")["training_loss"] == pytest.approx(expected)


def test_resuming_a_finished_run_gives_the_average_and_keeps_the_live_weights(tmp_path):
    first, second = AveragingCallback(SWA()), AveragingCallback(SWA())
    expected, _ = fit(tmp_path, first, ModelCheckpoint(tmp_path, save_last=True))
    actual, _ = fit(tmp_path, second, resume=tmp_path / "last.ckpt")
    assert_identical(clone_state(actual), clone_state(expected))
    first.averager.restore()
    second.averager.restore()
    assert_identical(clone_state(actual), clone_state(expected))


def test_a_state_loaded_for_validation_does_not_resume_a_new_run(tmp_path):
    _, trainer = fit(tmp_path, TrackingCallback(every=100), max_epochs=1)
    path, callback = trainer.checkpoint_callback.best_model_path, TrackingCallback(every=100)
    create_trainer(tmp_path, callback).validate(Module(), create_loader(), path, verbose=False)
    fit(tmp_path, callback, max_epochs=1)
    assert callback.tracker.steps == 4


def test_load_average_accepts_hyperparameters_that_weights_only_rejects(tmp_path):
    module, trainer = fit(tmp_path, AveragingCallback(SWA()), max_epochs=1)
    module.hparams["data_directory"] = pathlib.Path("data")
    trainer.save_checkpoint(tmp_path / "model.ckpt")
    load_average(loaded := Module(), tmp_path / "model.ckpt")
    assert_identical(clone_state(loaded), clone_state(module))


@pytest.mark.parametrize("raises", [False, True])
def test_fit_leaves_no_override_and_an_exception_leaves_the_live_weights(raises, tmp_path):
    class Interrupt(Callback):
        def on_validation_batch_start(self, *_):
            if raises:
                raise ZeroDivisionError

    callback, module = AveragingCallback(PSWA(0, 3)), Module()
    trainer = create_trainer(tmp_path, callback, Interrupt(), max_epochs=1)
    with pytest.raises(ZeroDivisionError) if raises else torch.enable_grad():
        trainer.fit(module, create_loader(), create_validation_loader())
    assert "save_checkpoint" not in vars(trainer)
    assert not {"log", "log_dict"} & vars(module).keys()
    assert callback.averager.is_applied != raises


def test_measurements_reach_neither_the_logger_nor_the_modules_containers(tmp_path):
    class Recording(Module):
        def training_step(self, batch, batch_idx):
            self.history["batches"].append(batch_idx)
            self.logger.log_metrics({"direct": 1})
            return super().training_step((batch.pop(0), batch.pop(0)), batch_idx)

    module, logger = Recording(), CSVLogger(tmp_path)
    module.history = collections.defaultdict(list)
    trainer = create_trainer(tmp_path, TrackingCallback(every=2), logger=logger, max_epochs=1)
    trainer.fit(module, create_loader())
    logged = pandas.read_csv(logger.experiment.metrics_file_path)
    assert (logged["direct"].count(), logged["curvature/sharpness"].count()) == (8, 2)
    assert module.history == {"batches": list(range(8))}


def test_float64_precision_applies_to_tensors_that_training_step_creates(tmp_path):
    class Noisy(Module):
        def training_step(self, batch, batch_idx):
            x, y = batch
            return super().training_step((x @ torch.eye(x.shape[1]), y), batch_idx)

    callback = AveragingCallback(EMA(0.5))
    trainer = create_trainer(tmp_path, callback, precision="64-true", max_epochs=1)
    trainer.fit(Noisy(), create_loader())
    assert callback.averager.is_applied
