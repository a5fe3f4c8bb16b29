"""HVPs and eigenvalue solves on real architectures, beside a training step and the peers.

On a GPU the unit is a training step (bfloat16 autocast, fused AdamW), and on the CPU a float32
gradient. Memory is the allocator's peak, weights included.
"""

import argparse
import copy
import functools
import gc
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import talweg
from benchmarks.curvature import peers
from benchmarks.curvature.cache import ModelCache
from benchmarks.curvature.comparison import abort_after, limit_memory
from benchmarks.curvature.jobs import JobFactory, Run
from benchmarks.curvature.models import Case as SmallCase
from benchmarks.curvature.reference import ACCURACY, compute_error
from benchmarks.timing import (
    Result,
    describe_hardware,
    measure_seconds,
    measure_time_and_memory,
    print_table,
)

# curvlinops uses forward-mode differentiation, which some operations lack.
PEER_ERRORS = (torch.OutOfMemoryError, NotImplementedError)


class Logits(nn.Module):
    """A Transformers model as the function from inputs to logits that the peers take."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor) -> Tensor:
        options = {} if inputs.is_floating_point() else {"use_cache": False}
        return self.model(inputs, **options).logits.flatten(0, -2)


@dataclass
class Case:
    model: nn.Module
    inputs: Tensor
    targets: Tensor

    @property
    def batches(self) -> list[tuple[Tensor, Tensor]]:
        return [(self.inputs, self.targets)]

    def create_hessian(self, **options: Any) -> talweg.Hessian:
        return talweg.Hessian(
            talweg.Objective(self.model, self.batches, F.cross_entropy), **options
        )


def create_language_case(model: nn.Module, tokens: Tensor) -> Case:
    return Case(Logits(model), tokens[:, :-1].contiguous(), tokens[:, 1:].flatten())


def create_random_language_case(name: str, shape: tuple[int, int], **sizes: Any) -> Case:
    config = transformers.AutoConfig.for_model(name, **sizes)
    tokens = torch.randint(config.vocab_size, (shape[0], shape[1] + 1))
    return create_language_case(transformers.AutoModelForCausalLM.from_config(config), tokens)


def load_pretrained_case(name: str, shape: tuple[int, int]) -> Case:
    text = (Path(__file__).parents[1] / "LICENSE").read_text() * 8
    tokens = transformers.AutoTokenizer.from_pretrained(name)(" ".join(text.split()))["input_ids"]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    count = shape[0] * (shape[1] + 1)
    return create_language_case(model, torch.tensor(tokens[:count]).view(shape[0], -1))


def create_image_case(name: str, batch_size: int) -> Case:
    config = transformers.AutoConfig.for_model(name, num_labels=1000)
    model = Logits(transformers.AutoModelForImageClassification.from_config(config))
    images = torch.randn(batch_size, 3, 224, 224)
    with torch.no_grad():
        # Eval mode needs running statistics that belong to the weights.
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = None
        model.train()(images)
    return Case(model, images, torch.randint(1000, (batch_size,)))


def describe_llama(width: int, layers: int, heads: int, vocabulary: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": max(heads // 4, 2),
        "vocab_size": vocabulary,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": True,
    }


SMALL_LLAMA, LARGE_LLAMA = describe_llama(256, 4, 4, 8192), describe_llama(2048, 16, 32, 128256)
CASES: dict[str, Callable[[], Case]] = {
    "llama-2048": lambda: create_random_language_case("llama", (1, 2048), **SMALL_LLAMA),
    "llama-4096": lambda: create_random_language_case("llama", (1, 4096), **SMALL_LLAMA),
    "distilgpt2": lambda: load_pretrained_case("distilbert/distilgpt2", (1, 128)),
    "smollm2": lambda: load_pretrained_case("HuggingFaceTB/SmolLM2-135M-Instruct", (1, 128)),
    "gpt2": lambda: create_random_language_case("gpt2", (8, 1024)),
    "vit-b": lambda: create_image_case("vit", 64),
    "resnet-50": lambda: create_image_case("resnet", 64),
    "convnext-t": lambda: create_image_case("convnext", 64),
    "llama-1b": lambda: create_random_language_case("llama", (1, 2048), **LARGE_LLAMA),
}
DEFAULT_CASES = {"cpu": ["llama-2048", "llama-4096"], "cuda": ["gpt2", "vit-b", "resnet-50"]}


def measure_peak_bytes(case: Case, job: Callable[[], Any]) -> int:
    gc.collect()
    if case.inputs.is_cuda:
        torch.cuda.reset_peak_memory_stats()
        job()
        return torch.cuda.max_memory_allocated()
    with torch.profiler.profile(profile_memory=True) as profile:
        job()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(changes)) + count_bytes(case)


def measure_median_seconds(job: Callable[[], Any], round_count: int) -> float:
    measure_seconds(lambda: None)
    return statistics.median(measure_seconds(job) for _ in range(round_count))


def create_step(case: Case) -> Callable[[], None]:
    on_gpu = case.inputs.is_cuda
    optimizer = torch.optim.AdamW(case.model.parameters(), 0.0, fused=True) if on_gpu else None

    def run_step() -> None:
        with torch.autocast("cuda", torch.bfloat16) if on_gpu else nullcontext():
            loss = F.cross_entropy(case.model(case.inputs), case.targets)
        loss.backward()
        if optimizer:
            optimizer.step()
        case.model.zero_grad()

    return run_step


def create_peer_matvec(case: Case, peer: str) -> Callable[[Tensor], Any]:
    if peer == peers.PYHESSIAN:
        operator = peers.create_pyhessian_operator(case.model, case.batches)
        multiply = peers.import_peer(peer).utils.hessian_vector_product
        sizes = [parameter.numel() for parameter in operator.params]

        def run_pyhessian(vector: Tensor) -> Any:
            pairs = zip(vector.split(sizes), operator.params, strict=True)
            return multiply(operator.gradsH, operator.params, [v.view_as(p) for v, p in pairs])

        return run_pyhessian
    if peer == peers.CURVLINOPS:
        return peers.create_curvlinops_operator(case.model, case.batches).__matmul__
    method = "autograd" if peer == peers.EIGENTHINGS else "finite_difference"
    return peers.create_eigenthings_operator(case.model, case.batches, method).matvec


def select_peer_settings(peer: str) -> Any:
    """Finite differences take first derivatives only, so they keep fused attention."""
    return nullcontext() if peer == peers.FINITE_DIFFERENCES else peers.use_peer_settings()


def run_six_steps(case: Case) -> None:
    talweg.spectrum(case.create_hessian(), 6)


def measure_hvps(case: Case, args: argparse.Namespace) -> Iterator[tuple[str, float, int | str]]:
    """Yield each row's label, seconds and peak bytes."""
    step = create_step(case)
    step()
    peak_bytes = measure_peak_bytes(case, step)
    yield "step" if case.inputs.is_cuda else "gradient", measure_median_seconds(step, 3), peak_bytes
    del step
    size = sum(parameter.numel() for parameter in case.model.parameters())
    vector = F.normalize(torch.randn(size, device=case.inputs.device), dim=0)

    def solve(precision: str, durations: list[float] | None = None) -> None:
        with (hessian := case.create_hessian(precision=precision)).hold():
            hessian @ vector
            if durations is not None:
                durations.append(measure_median_seconds(lambda: hessian @ vector, args.rounds))

    for precision in ("auto", "tf32", "bfloat16") if case.inputs.is_cuda else ("auto",):
        durations: list[float] = []
        peak_bytes = measure_peak_bytes(case, functools.partial(solve, precision))
        solve(precision, durations)
        yield f"talweg HVP, precision={precision}", durations[0], peak_bytes
    # A copy, since validation is cached for each model.
    fresh = Case(copy.deepcopy(case.model), case.inputs, case.targets)
    duration = measure_seconds(functools.partial(run_six_steps, fresh))
    del fresh
    yield "talweg, six-step solve with set-up, per HVP", duration / 6, ""
    for peer in filter(peers.is_installed, args.peers):
        try:
            with select_peer_settings(peer):
                matvecs = []

                def start(peer: str = peer, matvecs: list[Any] = matvecs) -> None:
                    matvecs.append(create_peer_matvec(case, peer))
                    matvecs[0](vector)

                peak_bytes = measure_peak_bytes(case, start)
                duration = measure_median_seconds(functools.partial(matvecs.pop(), vector), 1)
            yield f"{peer} HVP", duration, peak_bytes
        except PEER_ERRORS as error:
            yield f"{peer} HVP", float("nan"), type(error).__name__
        del matvecs, start
        case.model.zero_grad()


def iterate_hvp_rows(args: argparse.Namespace) -> Iterator[list[Any]]:
    for name, case in iterate_cases(args):
        unit: tuple[float, Any] | None = None
        for label, duration, peak in measure_hvps(case, args):
            unit = unit or (duration, peak)
            memory = [peak, ""] if isinstance(peak, str) else [peak / 1e9, peak / unit[1]]
            yield [name, label, duration, duration / unit[0], *memory]


def iterate_peer_results(
    runs: list[Run], expected: list[float], timeout: float
) -> Iterator[tuple[Result | None, float]]:
    """Yield the result and error of each setting, up to the first that is accurate or aborted."""
    for run in runs:
        result = None
        with abort_after(timeout):
            result = measure_time_and_memory(run)
        error = compute_error(expected, result.answer) if result else math.nan
        yield result, error
        if not error > ACCURACY:
            return


def iterate_solve_rows(args: argparse.Namespace) -> Iterator[list[Any]]:
    """Errors are against talweg's values, whose float32 residuals bound their own error."""
    for name, case in iterate_cases(args):
        step = create_step(case)
        step()
        if name != "llama-1b":
            del step  # Otherwise the optimiser's state stays in memory.
        ours = measure_time_and_memory(functools.partial(solve_top, case, args.top))
        expected, hvp_count, precision = ours.answer
        weight_bytes = torch.cuda.memory_allocated() if case.inputs.is_cuda else count_bytes(case)
        label = f"talweg, {hvp_count} HVPs in {precision}"
        yield [name, label, ours.seconds, ours.megabytes / 1e3 + weight_bytes / 1e9, "", 1.0]
        if not args.peers:
            continue
        cache = ModelCache(args.cache and args.cache / f"{name} on {args.device}.pt")
        factory = JobFactory(SmallCase(name, case.model, case.batches), cache)
        runs, timeout = factory.create_top_runs(args.top), args.max_ratio * ours.seconds
        for peer in filter(runs.__contains__, args.peers):
            start_time = time.perf_counter()
            try:
                with select_peer_settings(peer):
                    *_, (result, error) = iterate_peer_results(runs[peer], expected, timeout)
            except NotImplementedError:
                yield [name, peer, "cannot differentiate it", "", "", ""]
                continue
            finally:
                case.model.zero_grad()
            if result is None:
                elapsed = time.perf_counter() - start_time
                reason = "aborted" if elapsed > timeout else "out of memory"
                yield [name, peer, f"{reason} at {elapsed:.0f}", "", "", ""]
                continue
            gigabytes = result.megabytes / 1e3 + weight_bytes / 1e9
            yield [name, peer, result.seconds, gigabytes, error, result.seconds / ours.seconds]
            if error <= ACCURACY:
                timeout = min(timeout, result.seconds)


def solve_top(case: Case, count: int) -> tuple[list[float], int, str]:
    pairs = talweg.eigenpairs(case.create_hessian(), count)
    return pairs.values.tolist(), pairs.num_products, pairs.precision


def count_bytes(case: Case) -> int:
    return sum(parameter.nbytes for parameter in case.model.parameters())


def iterate_cases(args: argparse.Namespace) -> Iterator[tuple[str, Case]]:
    for name in args.cases or DEFAULT_CASES[args.device]:
        torch.manual_seed(0)
        with torch.device(args.device):
            case = CASES[name]()
        case.model.eval()
        yield name, case
        del case


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=list(DEFAULT_CASES))
    parser.add_argument("--cases", nargs="+", choices=list(CASES))
    parser.add_argument(
        "--peers", nargs="*", choices=list(peers.MODULES), default=list(peers.MODULES)
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--top", type=int, help="Solve for this many eigenvalues instead.")
    parser.add_argument(
        "--max-ratio", type=float, default=5, help="Abort a peer at this multiple of talweg's time."
    )
    parser.add_argument("--cache", type=Path, help="A directory for the peers' step counts.")
    args = parser.parse_args()
    if args.device == "cpu":
        limit_memory()
    print(describe_hardware(args.device))
    if args.top:
        header = ["Model", "Solver", "Seconds", "GB", "Error", "Time over talweg's"]
        print_table(header, iterate_solve_rows(args))
    else:
        print_table(["Model", "Work", "Seconds", "Steps", "GB", "Memory"], iterate_hvp_rows(args))


if __name__ == "__main__":
    main()
