"""The edge of stability on the network of Cohen et al. (2021), under three optimisers.

Full-batch training of a tanh network 3072-200-200-10 on 5,000 CIFAR-10 images, with ½ MSE.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import SGD, Adam

import talweg
from benchmarks.timing import describe_hardware, print_table
from talweg.studies.data import load_cifar_split
from talweg.studies.models import create_mlp

# Name: (optimiser, steps, steps between measurements).
CONFIGURATIONS = {
    "descent": (partial(SGD, lr=0.01), 6000, 50),
    "momentum": (partial(SGD, lr=0.02, momentum=0.9), 800, 10),
    "adam": (partial(Adam, lr=1e-4), 800, 10),
}


def load_cifar(directory: Path, example_count: int = 5000) -> tuple[Tensor, Tensor]:
    """The first training images, each channel standardised, and their one-hot labels."""
    images, labels = load_cifar_split(directory, 10, "train")
    pixels, labels = images[:10_000].movedim(-1, 1).flatten(2).float(), labels[:example_count]
    deviation, mean = torch.std_mean(pixels, (0, 2), keepdim=True)
    return ((pixels[:example_count] - mean) / deviation).flatten(1), F.one_hot(labels, 10).float()


def compute_half_squared_error(output: Tensor, target: Tensor) -> Tensor:
    return (output - target).square().sum(1).mean() / 2


def train_and_summarize(name: str, batch: tuple[Tensor, Tensor], directory: Path) -> list[object]:
    create_optimizer, steps, every = CONFIGURATIONS[name]
    torch.manual_seed(0)
    model = create_mlp((3072, 200, 200, 10), nn.Tanh).to(batch[0].device)
    optimizer = create_optimizer(model.parameters())
    objective = talweg.Objective(model, [batch], compute_half_squared_error)
    initial_sharpness = talweg.eigenpairs(talweg.Hessian(objective)).values.item()
    tracker = talweg.Tracker(objective, optimizer, every=every, run=directory)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = compute_half_squared_error(model(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
        tracker.step(loss)

    run = talweg.load_run(directory)
    measured_steps, ratios = run.series("stability_ratio")
    threshold = run.series("threshold")[1][-1]
    # Adam's preconditioner is tiny in its first steps, so the approach is counted from the minimum.
    minimum_index = ratios[: len(ratios) // 2].argmin()
    (indices_over,) = np.nonzero(ratios[minimum_index:] >= 1)
    if not len(indices_over):
        return [
            name,
            initial_sharpness,
            f"{threshold:,.0f}",
            "never",
            f"{ratios.max():.2f} at most",
            "-",
        ]
    later_ratios = ratios[minimum_index + indices_over[0] :]
    span = f"{later_ratios.min():.3f} to {later_ratios.max():.3f}"
    return [
        name,
        initial_sharpness,
        f"{threshold:,.0f}",
        measured_steps[minimum_index + indices_over[0]],
        span,
        np.median(later_ratios),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds cifar-10-batches-bin")
    parser.add_argument("--only", nargs="+", choices=CONFIGURATIONS, default=list(CONFIGURATIONS))
    parser.add_argument("--runs", type=Path, help="where to keep the run logs")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    images, targets = load_cifar(args.data / "cifar-10-batches-bin")
    batch = images.to(args.device), targets.to(args.device)
    print(describe_hardware(args.device))
    header = ["Optimiser", "First sharpness", "Threshold", "Reached at", "Ratio after", "Median"]
    with tempfile.TemporaryDirectory() as temporary_directory:
        runs = args.runs or Path(temporary_directory)
        print_table(header, (train_and_summarize(name, batch, runs / name) for name in args.only))


if __name__ == "__main__":
    main()
