"""The training runs on which `benchmarks.advice` evaluates `advise`, cached on disk."""

import gzip
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from talweg import Objective
from talweg.storage.atomic import write_atomically
from talweg.studies.models import create_mlp

CHECKPOINT_COUNT = 16


@dataclass(frozen=True)
class Task:
    name: str
    build: Callable[[], nn.Module]
    create_batch: Callable[[torch.Tensor], Any]
    """The batch of the examples with those indices."""
    sizes: tuple[int, int, int]
    """Examples to train on, to advise on and to test on."""
    optimizer: Callable[..., torch.optim.Optimizer]
    rates: dict[str, float]
    steps: int
    batch_size: int = 64
    loss: Any = F.cross_entropy
    forward: Any = None

    def create_objective(self, model: nn.Module, split: int, limit: int | None = None) -> Objective:
        split_indices = torch.arange(sum(self.sizes)).split(self.sizes)[split][:limit]
        batches = [
            self.create_batch(indices) for indices in split_indices.split(2 * self.batch_size)
        ]
        return Objective(model, batches, self.loss, forward=self.forward)


def create_image_tasks(directory: Path) -> Iterator[Task]:
    def read_idx(kind: str, header: int) -> torch.Tensor:
        data = gzip.decompress((directory / f"train-{kind}-ubyte.gz").read_bytes())
        return torch.from_numpy(np.frombuffer(data, np.uint8, offset=header).copy())

    x = read_idx("images-idx3", 16).view(-1, 1, 28, 28)[:30_000] / 255 - 0.3
    y = read_idx("labels-idx1", 8).long()

    def create_dense() -> nn.Module:
        return nn.Sequential(nn.Flatten(), *create_mlp((784, 128, 64, 10)))

    def create_cnn() -> nn.Module:
        layers = []
        for inputs, outputs in (1, 8), (8, 16):
            layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * 7 * 7, 10))

    def create_sgd(parameters: Any, lr: float) -> torch.optim.Optimizer:
        return torch.optim.SGD(parameters, lr, momentum=0.9, weight_decay=5e-4)

    common = (
        lambda i: (x[i], y[i]),
        (20_000, 5000, 5000),
        create_sgd,
        {"high": 0.05, "low": 0.002},
    )
    yield Task("MLP", create_dense, *common, steps=4800)
    yield Task("CNN", create_cnn, *common, steps=3200)


def create_graph_task(directory: Path) -> Task:
    from torch_geometric.data import Batch
    from torch_geometric.datasets import TUDataset
    from torch_geometric.nn import GIN, global_mean_pool

    dataset = TUDataset(str(directory), "NCI1")
    order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0))
    graphs = [dataset[int(i)] for i in order]
    return Task(
        "GIN",
        lambda: GIN(dataset.num_features, 32, 3, 2, norm="batch_norm"),
        lambda indices: Batch.from_data_list([graphs[i] for i in indices]),
        (2110, 1000, 1000),
        torch.optim.Adam,
        {"high": 0.01, "low": 0.0005},
        steps=1280,
        forward=lambda model, g: (global_mean_pool(model(g.x, g.edge_index), g.batch), g.y),
    )


def create_text_task() -> Task:
    """A two-layer GPT-2 on the bytes of the language reference that ships with Python."""
    from transformers import GPT2Config, GPT2LMHeadModel

    # Several topics share their paragraphs, which must not be both trained and tested on.
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
    text = " ".join(" ".join(paragraphs).split()).encode("ascii", "ignore")
    sequences = torch.tensor(list(text[: len(text) // 48 * 48])).view(-1, 48)
    sequences = sequences[
        torch.randperm(len(sequences), generator=torch.Generator().manual_seed(0))
    ]
    sizes = {"vocab_size": 128, "n_positions": 48, "n_embd": 48, "n_layer": 2, "n_head": 2}
    dropout = {f"{part}_pdrop": 0.0 for part in ("resid", "embd", "attn")}
    config = GPT2Config(bos_token_id=0, eos_token_id=0, use_cache=False, **sizes, **dropout)
    return Task(
        "GPT-2",
        lambda: GPT2LMHeadModel(config),
        lambda i: {"input_ids": sequences[i], "labels": sequences[i]},
        (len(sequences) - 1000, 500, 500),
        torch.optim.AdamW,
        {"high": 0.005, "low": 0.0005},
        steps=1600,
        batch_size=16,
        loss=None,
    )


# Each recipe's rate, its fraction of the task's steps, and whether the rate falls to zero.
RECIPES = {
    "high rate, long": ("high", 1, False),
    "high rate, short": ("high", 0.2, False),
    "low rate, long": ("low", 1, False),
    "low rate, short": ("low", 0.1, False),
    "annealed": ("high", 1, True),
    "four initialisations": ("high", 0.25, True),
    "from the start": ("high", 0.4, False),
}


def train_or_reuse(task: Task, recipe: str, seed: int, cache: Path) -> Path:
    """Return the directory of a run's checkpoints, which most recipes take from its second half."""
    directory = cache / f"{task.name} {recipe} {seed}".replace(",", "").replace(" ", "-")
    if directory.exists():
        return directory
    seed = 100 * seed + 10 * list(RECIPES).index(recipe)
    with write_atomically(directory) as staged:
        staged.mkdir()
        if recipe == "four initialisations":
            for i in range(4):
                *_, (_, model) = _train(task, recipe, seed + i)
                torch.save(model.state_dict(), staged / f"seed-{i}.pt")
        else:
            for step, model in _train(task, recipe, seed):
                torch.save(model.state_dict(), staged / f"step-{step}.pt")
    return directory


def _train(task: Task, recipe: str, seed: int) -> Iterator[tuple[int, nn.Module]]:
    rate, fraction, annealed = RECIPES[recipe]
    steps = int(task.steps * fraction)
    torch.manual_seed(seed)
    model = task.build().train()
    objective = Objective(model, [], task.loss, forward=task.forward)
    optimizer = task.optimizer(model.parameters(), task.rates[rate])
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0 if annealed else 1, steps)
    span = steps if recipe == "from the start" else steps // 2
    save_steps = range(steps, 0, -(span // CHECKPOINT_COUNT))[:CHECKPOINT_COUNT]
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        indices = torch.randint(task.sizes[0], (task.batch_size,))
        objective.evaluate(task.create_batch(indices)).loss.backward()
        optimizer.step()
        schedule.step()
        if step in save_steps:
            yield step, model
