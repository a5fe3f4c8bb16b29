"""Averaging and tracking in a plain Accelerate loop, on a part of Fashion-MNIST.

Run it with `python`, or on several devices with `accelerate launch`.
"""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

import talweg
from talweg.studies.data import load_fashion_subset
from talweg.studies.models import create_mlp

torch.manual_seed(0)
accelerator = Accelerator(gradient_accumulation_steps=2)
model = create_mlp((784, 64, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
loader = DataLoader(TensorDataset(*load_fashion_subset("train")), batch_size=25, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

averager = talweg.Averager(model, talweg.EMA(half_life=30), run="runs/accelerate")
probe = talweg.Objective(model, [load_fashion_subset("train", rows=500)], loss=F.cross_entropy)
tracker = talweg.Tracker(probe, optimizer, every=40, run="runs/accelerate")

for _ in range(4):
    for images, labels in loader:
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(images), labels))
            optimizer.step()
            optimizer.zero_grad()
        # Once per optimizer step, not per micro-batch.
        if accelerator.sync_gradients:
            averager.step()
            tracker.step()

held_out = talweg.Objective(model, [load_fashion_subset("test")], loss=F.cross_entropy)
live_loss, average_loss = averager.compare(held_out)
accelerator.print(f"Held-out loss: {live_loss:.3f} live, {average_loss:.3f} averaged")
averager.save("runs/accelerate/average.safetensors")
