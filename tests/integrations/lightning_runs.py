"""A small LightningModule, and the same training written as a plain loop."""

import lightning
import pytest
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanMetric

from talweg import Averager, Objective
from tests.averaging.training import create_batchnorm_mlp, create_examples, create_sgd

IGNORE_LIGHTNING_WARNINGS = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning",
    "ignore:Checkpoint directory",
    "ignore:The dirpath has changed",
    "ignore:Be aware that when using",
    "ignore:.*LeafSpec",
)


class Module(lightning.LightningModule):
    def __init__(self, dtype=None):
        super().__init__()
        self.net = create_batchnorm_mlp(depth=2).to(dtype)
        self.mean_loss, self.outputs, self.validation_losses = MeanMetric(), [], []

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = F.cross_entropy(self.net(x), y)
        self.mean_loss(loss)
        self.log("loss", self.mean_loss)
        self.outputs.append((loss.item(), self.mean_loss.weight.item()))
        return {"loss": loss}

    def validation_step(self, batch):
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.validation_losses.append(loss.item())
        self.log("held_out", loss)

    test_step = validation_step

    def configure_optimizers(self):
        return create_sgd(self)


def create_loader(seed=1, dtype=None, **options):
    x, y = create_examples(64, seed=seed)
    return DataLoader(TensorDataset(x.to(dtype), y), **{"batch_size": 8, **options})


def create_validation_loader():
    return create_loader(seed=2, batch_size=64)


def create_trainer(directory, *callbacks, **options):
    defaults = {
        "max_epochs": 3,
        "accumulate_grad_batches": 2,
        "accelerator": "cpu",
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return lightning.Trainer(
        default_root_dir=directory, callbacks=list(callbacks), **defaults | options
    )


def fit(directory, *callbacks, resume=None, **options):
    module, trainer = Module(), create_trainer(directory, *callbacks, **options)
    trainer.fit(module, create_loader(), create_validation_loader(), ckpt_path=resume)
    return module, trainer


def train_plain_loop(rule, epochs=3, guarded=False):
    """The averager, and the average's held-out loss after each epoch."""
    net = create_batchnorm_mlp(depth=2)
    optimizer, objective, losses = (
        create_sgd(net),
        Objective(net, create_validation_loader(), F.cross_entropy),
        [],
    )
    guard = objective if guarded else None
    averager = Averager(net, rule, optimizer=optimizer, batchnorm_data=create_loader(), guard=guard)
    for _ in range(epochs):
        for index, (x, y) in enumerate(create_loader()):
            (F.cross_entropy(net(x), y) / 2).backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
                averager.step()
        with averager.applied():
            losses.append(objective.value())
    return averager, losses
