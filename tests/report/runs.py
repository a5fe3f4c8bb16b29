"""Runs with known contents."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import talweg
from talweg.storage.runs import Event, Run
from talweg.studies.models import create_mlp

EXACT = {"training_gradient_cosine": 1.0, "training_gradient_scale": 1.0}
NOISY = {"training_gradient_cosine": 0.3, "training_gradient_scale": 3.0}


def create_run(name="run", steps=200, *, events=(), facts=None, tables=None, **columns):
    """A run in memory. A column is one number, or an array with one for each step."""
    main = {"step": np.arange(1, steps + 1)}
    main |= {key: np.broadcast_to(value, steps).astype(float) for key, value in columns.items()}
    empty_table = {"step": np.empty(0, dtype=np.int64)}
    tables = {"steps": main, "layer_shares": empty_table, "spectra": empty_table} | (tables or {})
    events = [Event(step, kind, details) for step, kind, details in events]
    return Run(Path("/runs", name), tables, events, {"tracker": facts or {}})


def create_decaying_loss(steps=200, spikes=()):
    """A smooth loss from 2 down, ten times higher at each of the steps `spikes`."""
    loss = 2 * np.exp(-np.arange(steps) / steps)
    loss[[step - 1 for step in spikes]] *= 10
    return loss


def create_objective(seed=0):
    torch.manual_seed(seed)
    x, y = torch.randn(60, 5), torch.randint(3, (60,))
    return talweg.Objective(create_mlp((5, 8, 3)), [(x, y)], loss=F.cross_entropy)


def train_and_log(directory, optimizer=torch.optim.SGD, lr=2.0, steps=60):
    """A real run that was tracked and averaged, with every kind of measure."""
    objective = create_objective()
    model, [(x, y)] = objective.model, objective.batches
    optimizer = optimizer(model.parameters(), lr=lr)
    measures = ["default", "sane", "effective_parameters", "most_negative", "batch_sharpness"]
    tracker = talweg.Tracker(
        objective, optimizer, every=1, measures=measures, spectrum_every=20, run=directory
    )
    rule = talweg.PSWA(start=20, period=10, every=2)
    averager = talweg.Averager(model, rule, optimizer=optimizer, guard=objective, run=directory)
    for _ in range(steps):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        averager.step()
        tracker.step()
    return directory
