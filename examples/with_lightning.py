"""Periodic averaging and curvature tracking under Lightning, on a part of Fashion-MNIST."""

import lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import talweg
from talweg.integrations.lightning import AveragingCallback, TrackingCallback
from talweg.studies.data import load_fashion_subset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(784, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10)
        )

    def training_step(self, batch):
        images, labels = batch
        return F.cross_entropy(self.net(images), labels)

    def validation_step(self, batch):
        images, labels = batch
        self.log("accuracy", (self.net(images).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


lightning.seed_everything(0)
train = DataLoader(TensorDataset(*load_fashion_subset("train")), batch_size=50, shuffle=True)
held_out = DataLoader(TensorDataset(*load_fashion_subset("test")), batch_size=500)
trainer = lightning.Trainer(
    max_epochs=4,
    logger=CSVLogger("runs", name="lightning"),
    callbacks=[
        AveragingCallback(talweg.PSWA(start=0.5, period=0.25, every=5)),
        TrackingCallback(every=40),
    ],
)
trainer.fit(Classifier(), train, held_out)
print(f"Accuracy of the average: {trainer.callback_metrics['accuracy']:.3f}")
