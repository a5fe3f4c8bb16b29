"""How often two errors of an estimate cover the exact value, on a network with a dense Hessian."""

import numpy as np
import torch
import torch.nn.functional as F

import talweg
from benchmarks.timing import print_table
from talweg.studies.data import load_fashion_subset
from talweg.studies.models import create_mlp

SEEDS = 100


def create_trained_hessian() -> talweg.Hessian:
    torch.manual_seed(0)
    images, labels = load_fashion_subset(rows=200)
    pixels = F.avg_pool2d(images.view(-1, 1, 28, 28), 3).flatten(1)
    model = create_mlp((81, 20, 20, 10))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(500):
        optimizer.zero_grad()
        F.cross_entropy(model(pixels), labels).backward()
        optimizer.step()
    return talweg.Hessian(talweg.Objective(model, [(pixels, labels)], F.cross_entropy))


def main() -> None:
    hessian = create_trained_hessian()
    dense = (hessian @ torch.eye(hessian.shape[0])).double()
    values = torch.linalg.eigvalsh(dense).numpy()
    positive, (layer, span) = values[values > 0], next(iter(hessian.layers.items()))
    magnitudes = np.sort(np.abs(values))
    traces = [talweg.trace(hessian, seed=seed) for seed in range(SEEDS)]
    cases = {
        "trace": (values.sum(), traces),
        "trace of a layer": (dense[span, span].trace(), [t.by_layer[layer] for t in traces]),
    }
    for steps in 100, 20:
        actual = [talweg.density(hessian, steps, seed=seed) for seed in range(SEEDS)]
        cases[f"total N_eff, {steps} steps"] = (
            (positive / (positive + 1)).sum(),
            [each.total_effective_parameters() for each in actual],
        )
        cases[f"total SANE, {steps} steps"] = (
            (magnitudes / (magnitudes + 0.1 * magnitudes[-2])).sum(),
            [each.total_sane() for each in actual],
        )

    def create_row(name: str) -> list[object]:
        exact, estimates = float(cases[name][0]), cases[name][1]
        deviations, errors = np.array([(each.value - exact, each.error) for each in estimates]).T
        sizes = np.sqrt(np.mean(deviations**2)) / exact, errors.mean() / exact
        return [
            name,
            exact,
            *(f"{x:.1%}" for x in sizes),
            f"{np.mean(abs(deviations) <= 2 * errors):.0%}",
        ]

    print(f"{hessian.shape[0]:,} parameters, {SEEDS} seeds\n")
    print_table(
        ["Estimate", "Exact", "True error", "Stated error", "Covered"], map(create_row, cases)
    )


if __name__ == "__main__":
    main()
