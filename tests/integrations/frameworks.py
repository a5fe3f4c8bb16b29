"""One model and one batch order, trained under Lightning or under the Transformers Trainer."""

import lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

from talweg.integrations import lightning as lightning_integration
from talweg.integrations import transformers as trainer_integration
from tests.integrations.lightning_runs import create_trainer

BATCH_SIZE = 8


class Regression(lightning.LightningModule):
    """A linear model, so that the loss is exactly quadratic."""

    def __init__(self, create_optimizer=lambda parameters: torch.optim.SGD(parameters, 0.05)):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(4, 1, bias=False)
        self.optimizer, self.scheduler = create_optimizer(self.parameters()), None

    def forward(self, x, y):
        return {"loss": F.mse_loss(self.linear(x).float(), y)}

    def training_step(self, batch):
        return self(**batch)

    def validation_step(self, batch):
        self(**batch)

    def configure_optimizers(self):
        schedulers = [{"scheduler": self.scheduler, "interval": "step"}] if self.scheduler else []
        return [self.optimizer], schedulers


def create_examples(batch_count):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(batch_count * BATCH_SIZE, 4, generator=generator)
    y = x.sum(1, keepdim=True) + torch.randn(len(x), 1, generator=generator)
    return [{"x": inputs, "y": target} for inputs, target in zip(x, y, strict=True)]


class LightningFramework:
    integration = lightning_integration

    def train(
        self, directory, model, examples, callbacks, *, accumulation=1, clip=0, save_every=1000,
        resume=None, precision="32-true", device="cpu", **options,
    ):  # fmt: skip
        saver = ModelCheckpoint(
            directory, "{step}", every_n_train_steps=save_every, save_top_k=-1,
            enable_version_counter=False,
        )  # fmt: skip
        trainer = create_trainer(
            directory, *callbacks, saver, accumulate_grad_batches=accumulation, devices=1,
            gradient_clip_val=clip, precision=precision, accelerator=device,
            **{"max_epochs": 1} | options,
        )  # fmt: skip
        trainer.fit(model, DataLoader(examples, BATCH_SIZE), ckpt_path=resume)

    def get_checkpoint(self, directory, step):
        return directory / f"step={step}.ckpt"


class TrainerFramework:
    integration = trainer_integration

    def train(
        self, directory, model, examples, callbacks, *, accumulation=1, clip=0, save_every=1000,
        resume=None, precision="32-true", device="cpu", max_epochs=1,
    ):  # fmt: skip
        class SequentialTrainer(Trainer):
            def _get_train_sampler(self, dataset=None):
                return torch.utils.data.SequentialSampler(examples)

        arguments = TrainingArguments(
            str(directory),
            num_train_epochs=max_epochs,
            per_device_train_batch_size=BATCH_SIZE,
            gradient_accumulation_steps=accumulation,
            max_grad_norm=clip,
            lr_scheduler_type="constant",
            save_steps=save_every,
            bf16=precision == "bf16-mixed",
            fp16=precision == "16-mixed",
            use_cpu=device == "cpu",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        optimizers = model.optimizer, model.scheduler
        trainer = SequentialTrainer(
            model, arguments, train_dataset=examples, callbacks=callbacks, optimizers=optimizers
        )
        trainer.train(resume_from_checkpoint=resume and str(resume))

    def get_checkpoint(self, directory, step):
        return directory / f"checkpoint-{step}"


FRAMEWORKS = {"lightning": LightningFramework(), "trainer": TrainerFramework()}


def train_plain_loop(model, examples, after_step, accumulation=1):
    """Call `after_step(batch)` with all the examples of each update."""
    for batch in DataLoader(examples, BATCH_SIZE * accumulation):
        model.optimizer.zero_grad()
        model(**batch)["loss"].backward()
        model.optimizer.step()
        after_step(batch)
