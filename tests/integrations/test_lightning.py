import lightning
import pandas
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.testing import assert_close

from talweg import EMA, PSWA, SWA, Hessian, InputError, Objective, Window, eigenpairs, load_run
from talweg.integrations.lightning import AveragingCallback, TrackingCallback, load_average
from tests.averaging.training import (
    assert_identical,
    clone_state,
    compute_reference_statistics,
    create_examples,
    create_sgd,
    get_averaged_state,
    get_statistics,
)
from tests.integrations.lightning_runs import (
    IGNORE_LIGHTNING_WARNINGS,
    Module,
    create_loader,
    create_trainer,
    create_validation_loader,
    fit,
    train_plain_loop,
)

pytestmark = IGNORE_LIGHTNING_WARNINGS


@pytest.mark.parametrize(
    ("rule", "guarded"),
    [
        (SWA(0.5, 2), False),
        (EMA(0.8), False),
        (Window(3), False),
        (PSWA(2, 3), False),
        (PSWA(0, 2), True),
    ],
    ids=str,
)
def test_validation_the_end_and_a_resumed_run_match_a_plain_loop(rule, guarded, tmp_path):
    def callback():
        return AveragingCallback(rule, guard=create_validation_loader() if guarded else None)

    checkpoint_callback = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    module, _ = fit(tmp_path, callback(), checkpoint_callback)
    averager, losses = train_plain_loop(rule.in_steps(12), guarded=guarded)
    assert module.validation_losses == pytest.approx(losses)
    assert_close(clone_state(module.net), get_averaged_state(averager))

    last = Module.load_from_checkpoint(tmp_path / "epoch=2.ckpt", weights_only=True)
    assert_close(clone_state(last.net), clone_state(averager.model))
    load_average(last, tmp_path / "epoch=2.ckpt")
    assert_identical(clone_state(last), clone_state(module))

    resumed, _ = fit(tmp_path, callback(), resume=tmp_path / "epoch=1.ckpt")
    assert_identical(clone_state(resumed), clone_state(module))


@pytest.mark.parametrize("weights_only", [False, True])
def test_the_best_checkpoint_tests_as_it_validated(weights_only, tmp_path):
    checkpoint_callback = ModelCheckpoint(
        tmp_path, monitor="held_out", mode="max", save_weights_only=weights_only
    )
    module, trainer = fit(tmp_path, AveragingCallback(EMA(0.8)), checkpoint_callback)
    best = max(module.validation_losses)
    assert best != module.validation_losses[-1]
    fresh = create_trainer(tmp_path, AveragingCallback(EMA(0.8)))
    for result in (
        trainer.test(module, create_validation_loader(), ckpt_path="best", verbose=False),
        fresh.validate(
            Module(),
            create_validation_loader(),
            ckpt_path=checkpoint_callback.best_model_path,
            verbose=False,
        ),
    ):
        assert result[0]["held_out"] == pytest.approx(best)


def test_training_continues_from_the_live_weights_after_fit(tmp_path):
    expected, _ = fit(tmp_path, AveragingCallback(PSWA(0, 5)))
    module, trainer = fit(tmp_path, AveragingCallback(PSWA(0, 5)), max_epochs=2)
    trainer.save_checkpoint(tmp_path / "after.ckpt")
    resumed, _ = fit(tmp_path, AveragingCallback(PSWA(0, 5)), resume=tmp_path / "after.ckpt")
    assert_identical(clone_state(resumed), clone_state(expected))

    module, trainer = fit(tmp_path, AveragingCallback(EMA(0.8)), max_epochs=2)
    callback = trainer.callbacks[0]
    live = callback.averager.state_dict()["live"]["net.0.weight"]
    module.on_train_start = lambda: assert_identical(module.net[0].weight.detach(), live)
    trainer.fit_loop.max_epochs = 3
    trainer.fit(module, create_loader(), create_validation_loader())
    assert callback.averager.num_samples == 12


def test_a_callback_added_on_resuming_counts_the_runs_steps(tmp_path):
    _, trainer = fit(tmp_path, max_epochs=2)
    callback = AveragingCallback(SWA(0.75))
    fit(tmp_path, callback, resume=trainer.checkpoint_callback.best_model_path)
    assert (callback.averager.steps, callback.averager.num_samples) == (12, 4)


def test_tracking_reaches_the_logger_and_neither_callback_changes_training(tmp_path):
    def run(*callbacks):
        torch.manual_seed(0)
        logger, module = CSVLogger(tmp_path), Module(torch.float32)
        trainer = create_trainer(tmp_path, *callbacks, logger=logger, precision="bf16-mixed")
        trainer.fit(module, create_loader(dtype=torch.float32, shuffle=True))
        return module, pandas.read_csv(logger.experiment.metrics_file_path) if callbacks else None

    averaging, tracking = AveragingCallback(EMA(0.8)), TrackingCallback(every=6)
    (plain, _), (module, logged) = run(), run(averaging, tracking)
    assert module.outputs == plain.outputs
    averaging.averager.restore()
    assert_identical(clone_state(module), clone_state(plain))
    assert logged["step"].tolist() == [5, 11]
    batches = list(tracking.tracker.objective.batches)
    hessian = Hessian(Objective(module.net, batches, F.cross_entropy, mode="train"))
    expected = eigenpairs(hessian, top=1).values[0].item()
    assert logged["curvature/sharpness"].iloc[-1] == pytest.approx(expected, rel=0.01)


class TwoOptimizerModule(Module):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        self.manual_backward(F.cross_entropy(self(batch[0]), batch[1]))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return create_sgd(self.net[:1]), create_sgd(self.net[1:])


def test_manual_optimisation_takes_one_step_a_batch(tmp_path):
    module, callback = TwoOptimizerModule(), AveragingCallback(SWA(0.5))
    create_trainer(tmp_path, callback, max_epochs=1, accumulate_grad_batches=1).fit(
        module, create_loader()
    )
    assert (callback.averager.steps, callback.averager.num_samples) == (8, 5)
    assert_close(
        get_statistics(module.net), compute_reference_statistics(module.net, create_examples(64)[0])
    )


def test_several_training_loaders_are_read_together(tmp_path):
    class Paired(Module):
        def training_step(self, batch, batch_idx):
            return super().training_step((batch["a"][0], batch["b"][1]), batch_idx)

    module, trainer = Paired(), create_trainer(tmp_path, AveragingCallback(SWA()), max_epochs=1)
    trainer.fit(module, {"a": create_loader(), "b": create_loader(seed=3)})
    assert_close(
        get_statistics(module.net), compute_reference_statistics(module.net, create_examples(64)[0])
    )


def test_invalid_configurations_are_refused_before_training(tmp_path):
    with pytest.raises(InputError, match="only once"):
        create_trainer(tmp_path, TrackingCallback()).fit(Module(), iter(create_loader()))
    with pytest.raises(InputError, match="length is not known"):
        fit(tmp_path, AveragingCallback(SWA(0.5)), max_epochs=-1)
    with pytest.raises(InputError, match="takes a rule"):
        lightning.Trainer(callbacks=[AveragingCallback(0.999)])


def test_a_run_log_has_each_steps_training_loss(tmp_path):
    module = Module()
    create_trainer(tmp_path, TrackingCallback(every=100, run=tmp_path / "run")).fit(
        module, create_loader()
    )
    halves = torch.tensor([loss for loss, _ in module.outputs]).view(-1, 2)
    assert load_run(tmp_path / "run")["training_loss"] == pytest.approx(halves.mean(1).numpy())
