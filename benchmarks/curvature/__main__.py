"""Time whole curvature jobs against the peers. Exits with 1 if any case fails."""

import argparse
import itertools
import statistics
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F

from benchmarks.curvature import peers
from benchmarks.curvature.cache import ModelCache
from benchmarks.curvature.comparison import compare_with_peers, limit_memory
from benchmarks.curvature.jobs import JOBS, JobFactory
from benchmarks.curvature.models import MODELS, case
from benchmarks.timing import describe_hardware, measure_interleaved, print_table

HVP_HEADER = ["Model", "Parameters", "Examples", "Gradient (ms)", "HVP (ms)", "Gradients per HVP"]
JOB_HEADER = [
    *["Model", "Batches", "Job", "talweg (s)", "Error"],
    *["Fastest peer", "Peer (s)", "Ratio", "Peak MB, talweg / peer"],
]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.curvature", description=__doc__)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=MODELS)
    parser.add_argument("--jobs", nargs="*", choices=JOBS, default=JOBS)
    parser.add_argument("--batches", nargs="*", type=int, default=[1, 4])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quick", action="store_true", help="top 1 and top 10, on one batch")
    parser.add_argument("--cache", type=Path, help="directory for weights and reference values")
    options = parser.parse_args()
    if options.quick:
        options.jobs, options.batches = ["top 1", "top 10"], [1]
    return options


def time_hvp(factory: JobFactory) -> list[object]:
    model, [(images, labels)] = factory.case.model, factory.case.batches
    hessian, parameters = factory.create_hessian(), list(model.parameters())
    vector = torch.randn(hessian.shape[0], device=images.device)
    runs = {
        "gradient": lambda: torch.autograd.grad(F.cross_entropy(model(images), labels), parameters),
        "HVP": lambda: hessian @ vector,
    }
    gradient, hvp = (1e3 * seconds for seconds in measure_interleaved(runs, rounds=21).values())
    return [factory.case.name, f"{len(vector):,}", len(images), gradient, hvp, hvp / gradient]


class JobTable:
    """Runs each case on its own, so that a failure is reported in its row and hides no other."""

    def __init__(self) -> None:
        self.ratios: list[float] = []
        self.failure_count = 0

    def run_case(self, factory: JobFactory, job_name: str) -> list[object]:
        row = [factory.case.name, len(factory.case.batches), job_name]
        row += self._run_job(factory, job_name)
        return row + [""] * (len(JOB_HEADER) - len(row))

    def _run_job(self, factory: JobFactory, job_name: str) -> list[object]:
        try:
            with peers.use_peer_settings():
                job = JOBS[job_name](factory)
                comparison = compare_with_peers(job)
        except Exception as error:
            traceback.print_exc()
            self.failure_count += 1
            return ["", f"FAILED: {type(error).__name__}"]
        talweg, peer = comparison.talweg, comparison.peer
        if not comparison.error <= job.tolerance:
            self.failure_count += 1
            return [talweg.seconds, f"FAILED: {comparison.error:.1e} > {job.tolerance:g}"]
        cells = [talweg.seconds, f"{comparison.error:.0e}"]
        if peer is None:
            return [*cells, "none is accurate" if job.peers else "none is installed"]
        self.ratios.append(peer.seconds / talweg.seconds)
        memory = f"{talweg.megabytes:.0f} / {peer.megabytes:.0f}"
        return [*cells, comparison.peer_name, peer.seconds, self.ratios[-1], memory]


def main() -> None:
    options = parse_options()
    if options.device == "cpu":
        limit_memory()
    caches = {
        name: ModelCache(options.cache and options.cache / f"{name} on {options.device}.pt")
        for name in options.models
    }

    def create_factories(batch_counts: list[int]) -> Iterator[JobFactory]:
        for name, batch_count in itertools.product(options.models, batch_counts):
            yield JobFactory(case(name, batch_count, options.device, caches[name]), caches[name])

    print(describe_hardware(options.device), end="\n\n")
    for peer in peers.MODULES:
        if peers.is_installed(peer):
            peers.import_peer(peer)
        else:
            print(f"Not installed: {peer}. See benchmarks/peers.txt.\n")
    print_table(HVP_HEADER, map(time_hvp, create_factories([1])))
    print()
    table, factories = JobTable(), create_factories(options.batches)
    print_table(JOB_HEADER, (table.run_case(f, job) for f in factories for job in options.jobs))
    if ratios := table.ratios:
        mean = statistics.geometric_mean(ratios)
        print(f"\nGeometric mean of {len(ratios)} ratios {mean:.2f}, minimum {min(ratios):.2f}")
    if table.failure_count:
        raise SystemExit(f"{table.failure_count} cases failed.")


if __name__ == "__main__":
    main()
