"""Curvature at scale: a language model, ten times the data, and memory and traffic per rank."""

import argparse
from functools import partial
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import talweg
from benchmarks.curvature.models import case
from benchmarks.timing import (
    describe_hardware,
    get_peak_megabytes,
    measure_time_and_memory,
    print_table,
)
from talweg.studies.models import create_mlp
from tests.distributed.launch import launch

STEPS = 20


def benchmark_language_model() -> None:
    import transformers

    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    text = " ".join(topics["execmodel"].split())
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    input_ids = tokens[0, :256].view(4, 64)
    hessian = talweg.Hessian(
        talweg.Objective(model, [{"input_ids": input_ids, "labels": input_ids}])
    )
    measurement = measure_time_and_memory(lambda: talweg.eigenpairs(hessian, top=10))
    pairs = measurement.answer
    header = ["Parameters", "λ₁", "λ₁₀", "HVPs", "Seconds", "Peak of the process, GB"]
    extremes = [f"{value:,.0f}" for value in pairs.values[[0, -1]].tolist()]
    cost = [pairs.num_products, measurement.seconds, get_peak_megabytes() / 1e3]
    print_table(header, [[f"{hessian.shape[0]:,}", *extremes, *cost]])


def benchmark_data() -> None:
    problem = case("ResNet", batches=4)

    def run_spectrum(copies: int, memory: float | None) -> None:
        objective = talweg.Objective(problem.model, problem.batches * copies, F.cross_entropy)
        talweg.spectrum(talweg.Hessian(objective, memory=memory), steps=10)

    def measure_row(label: str, memory: float | None) -> list[object]:
        small, large = (
            measure_time_and_memory(partial(run_spectrum, copies, memory)) for copies in (1, 10)
        )
        times = small.seconds, large.seconds, large.seconds / small.seconds
        return [label, *times, f"{small.megabytes:.0f}", f"{large.megabytes:.0f}"]

    run_spectrum(1, None)
    header = ["Budget", "4 batches, s", "40 batches, s", "Ratio", "4 batches, MB", "40 batches, MB"]
    budgets = {"default": None, "500 MB": 5e8, "100 MB": 1e8}
    print_table(header, (measure_row(*budget) for budget in budgets.items()))


class TrafficCounter(TorchDispatchMode):
    """Counts the bytes of the full tensors that are gathered, reduced or scattered."""

    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            sides = ([t for t in tree_leaves(side) if isinstance(t, Tensor)] for side in args[:2])
            self.total += max(sum(t.nbytes for t in side) for side in sides)
        return func(*args, **(kwargs or {}))


def measure_rank(rank: int, world_size: int, sharded: bool) -> list[float]:
    """Return the average's size, peak memory and traffic, in units of the model's size."""
    torch.manual_seed(0)
    model = create_mlp([1000] * 13)
    size = sum(parameter.nbytes for parameter in model.parameters())
    for module in [*model[::2], model] if sharded else []:
        fully_shard(module, mesh=init_device_mesh("cpu", (world_size,)))
    objective = talweg.Objective(model, [(torch.randn(8, 1000), torch.arange(8))], F.cross_entropy)
    averager = talweg.Averager(model, talweg.EMA(0.9))
    averager.step()
    (saved_average,) = averager.state_dict()["means"][0]["rows"]
    average_size = sum((t.to_local() if sharded else t).nbytes for t in saved_average.values())
    del saved_average
    hessian = talweg.Hessian(objective)
    peak = measure_time_and_memory(lambda: talweg.spectrum(hessian, STEPS)).megabytes * 1e6
    with TrafficCounter() as traffic:
        talweg.spectrum(hessian, 2)
    return [average_size / size, peak / size, traffic.total / 2 / size]


def benchmark_ranks() -> None:
    def measure_row(sharded: bool, world_size: int) -> list[object]:
        average_size, peak, traffic = map(
            max, zip(*launch(measure_rank, world_size, sharded, seconds=1200), strict=True)
        )
        vectors = (STEPS + 1 + 6) / world_size if sharded else (STEPS + 1) / world_size + 6
        expected = 1 / world_size if sharded else 1, vectors, 5 if sharded else 2
        pairs = zip((average_size, peak, traffic), expected, strict=True)
        return [
            "FSDP2" if sharded else "DDP",
            world_size,
            *(f"{a:.3g} ({b:.3g})" for a, b in pairs),
        ]

    print("Measured (and by formula), in units of the model's size\n")
    header = ["Model", "Ranks", "Average", f"{STEPS}-step spectrum", "Exchanged per HVP"]
    print_table(
        header,
        (measure_row(sharded, world_size) for sharded in (False, True) for world_size in (2, 3)),
    )


def main() -> None:
    parts = {
        "ranks": benchmark_ranks,
        "data": benchmark_data,
        "language_model": benchmark_language_model,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    print(describe_hardware())
    for name in parser.parse_args().only:
        print()
        parts[name]()


if __name__ == "__main__":
    main()
