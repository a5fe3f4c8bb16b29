"""Averaging beside timm, ema-pytorch and torch.optim.swa_utils.

python -m benchmarks.averaging [--device cuda] [--only update teacher ...]
"""

import argparse
import copy
import importlib.util
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from timm.utils import ModelEmaV3
from torch import nn
from torch.optim import swa_utils

import talweg
from benchmarks.timing import (
    describe_hardware,
    measure_interleaved,
    measure_time_and_memory,
    print_table,
)
from talweg.averaging import refresh_batchnorm
from talweg.averaging.rules.power_ema import compute_exponent

DECAY = 0.999
HAS_EMA_PYTORCH = importlib.util.find_spec("ema_pytorch") is not None


class LanguageModel(nn.Module):
    """The defaults give GPT-2's shapes: 124M parameters in 148 tensors."""

    def __init__(self, vocabulary_size=50304, width=768, depth=12):
        super().__init__()
        self.tokens, self.positions = (
            nn.Embedding(vocabulary_size, width),
            nn.Embedding(1024, width),
        )
        self.blocks = nn.Sequential(*(TransformerBlock(width) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, tokens):
        hidden = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        return F.linear(self.norm(self.blocks(hidden)), self.tokens.weight)


class TransformerBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden):
        heads = self.qkv(hidden).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        hidden = hidden + self.projection(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


def create_mlp(depth, width):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))


def time_calls(functions, call_count, round_count):
    """Return the median milliseconds of one call of each function, after a warm-up."""

    def call_repeatedly(function, count):
        for _ in range(count):
            function()

    measure_interleaved({name: partial(call_repeatedly, f, 3) for name, f in functions.items()}, 1)
    jobs = {name: partial(call_repeatedly, f, call_count) for name, f in functions.items()}
    return {
        name: 1000 * total / call_count
        for name, total in measure_interleaved(jobs, round_count).items()
    }


def create_training_step(model, batch_shape, teacher=None):
    """With a `teacher`, the loss has a consistency term on the logits of the last position."""
    device = model.tokens.weight.device
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    tokens = torch.randint(model.tokens.num_embeddings, batch_shape, device=device)

    def run_step():
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            logits = model(tokens)
            loss = F.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten())
            if teacher is not None:
                with torch.no_grad():
                    targets = teacher(tokens)[:, -1]
                loss = loss + F.mse_loss(logits[:, -1], targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def time_update(name, model, call_count):
    weights = [parameter.detach() for parameter in model.parameters()]
    torch_ema = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(DECAY))
    peers = {
        "torch": partial(torch_ema.update_parameters, model),
        "timm": partial(ModelEmaV3(model, DECAY).update, model),
    }
    if HAS_EMA_PYTORCH:
        from ema_pytorch import EMA

        options = {"update_after_step": 0, "update_every": 1, "use_foreach": True}
        peers["ema-pytorch"] = EMA(model, beta=DECAY, **options).update
    functions = {
        "talweg": talweg.Averager(model, talweg.EMA(DECAY)).step,
        "limit": partial(torch._foreach_lerp_, copy.deepcopy(weights), weights, 1 - DECAY),
    }
    actual, limit, *others = time_calls(functions | peers, call_count, 15).values()
    return name, actual, limit, *others, actual / limit, actual / min(others)


def benchmark_update(device):
    cases = [
        ("300 tensors, 0.16M", lambda: create_mlp(150, 32), 50),
        ("10M", lambda: create_mlp(40, 500), 5),
        ("100M", lambda: create_mlp(100, 1000), 1),
        ("100M in bfloat16", lambda: create_mlp(100, 1000).bfloat16(), 1),
    ]
    if device != "cpu":
        cases = [
            ("GPT-2, 124M", LanguageModel, 20),
            ("GPT-2, 124M in bfloat16", lambda: LanguageModel().bfloat16(), 20),
            ("GPT-2, 774M", lambda: LanguageModel(width=1280, depth=36), 5),
        ]
    peers = ["torch", "timm", *["ema-pytorch"] * HAS_EMA_PYTORCH]
    print("One EMA update, in ms\n")
    print_table(
        ["Model", "talweg", "_foreach_lerp_", *peers, "talweg / lerp", "talweg / best peer"],
        (time_update(name, create_on(device, create), count) for name, create, count in cases),
    )


def create_on(device, create_model):
    with torch.device(device):
        return create_model()


def benchmark_teacher(device):
    def time_case(name, create_model, batch_shape, call_count, round_count):
        models = [create_on(device, create_model) for _ in range(2)]
        averager, timm_ema = (
            talweg.Averager(models[0], talweg.EMA(DECAY)),
            ModelEmaV3(models[1], DECAY),
        )
        talweg_step = create_training_step(models[0], batch_shape, averager.module)
        timm_step = create_training_step(models[1], batch_shape, timm_ema.module)
        functions = {
            "talweg": lambda: (talweg_step(), averager.step()),
            "timm": lambda: (timm_step(), timm_ema.update(models[1])),
        }
        actual, expected = time_calls(functions, call_count, round_count).values()
        return name, actual, expected, actual / expected

    cases = [
        ("0.3M, 4 × 32 tokens", partial(LanguageModel, 1000, 64, 4), (4, 32), 2, 201),
        ("11M, 4 × 128 tokens", partial(LanguageModel, 8192, 384, 4), (4, 128), 1, 21),
    ]
    if device != "cpu":
        cases = [("GPT-2, 124M, 8 × 1,024 tokens", LanguageModel, (8, 1024), 3, 9)]
    print("One mean-teacher training step, in ms\n")
    print_table(["Model", "talweg", "timm", "talweg / timm"], (time_case(*case) for case in cases))


def benchmark_offload(device):
    model = create_on(device, LanguageModel)
    run_step = create_training_step(model, (8, 1024))
    averager, host_seconds = talweg.Averager(model, talweg.EMA(DECAY, every=10), device="cpu"), []

    def run_averaged_step():
        run_step()
        start = time.perf_counter()
        averager.step()
        if averager.steps % 10 == 0:
            host_seconds.append(time.perf_counter() - start)

    # Each round has two samples. The median omits the first, which allocates page-locked memory.
    plain, averaged = time_calls({"plain": run_step, "averaged": run_averaged_step}, 20, 3).values()
    host_time = 1000 * sorted(host_seconds)[len(host_seconds) // 2]
    print('Training GPT-2, 124M, with device="cpu" and every=10, in ms\n')
    print_table(
        ["Step", "With averaging", "Overhead", "Host time of a sample"],
        [(plain, averaged, f"{averaged / plain - 1:.1%}", host_time)],
    )


def benchmark_reconstruction(device):
    """The accuracy is measured on a training run, and the speed on a large model's files."""
    from ema_pytorch import PostHocEMA

    def create_averagers(model, directory, interval):
        options = {"snapshot_directory": directory / "talweg", "snapshot_every": interval}
        peer = PostHocEMA(
            model,
            sigma_rels=(0.05, 0.1),
            update_every=1,
            checkpoint_every_num_steps=interval,
            checkpoint_folder=directory / "peer",
        )
        return talweg.Averager(model, talweg.PowerEMA(), **options), peer

    def measure_errors(directory):
        model, history = LanguageModel(64, 64, 1), []
        averager, peer = create_averagers(model, directory, 25)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        for _ in range(1000):
            tokens = (torch.randint(64, (4, 1)) + torch.randint(3, (4, 17)).cumsum(1)) % 64
            F.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:]).backward()
            optimizer.step(), optimizer.zero_grad(), averager.step(), peer.update()
            history.append(nn.utils.parameters_to_vector(model.parameters()).detach())
        for std in (0.01, 0.015, 0.02, 0.03, 0.07, 0.15, 0.25, 0.288):
            times = torch.linspace(0, 1, 1001, dtype=torch.float64)
            weights = (times ** (compute_exponent(std) + 1)).diff()
            expected = sum(weight * x.double() for weight, x in zip(weights, history, strict=True))
            result = talweg.reconstruct_ema(directory / "talweg", std)
            with warnings.catch_warnings(action="ignore"):  # The table shows the fit error.
                model.load_state_dict(result.state_dict())
            errors = [
                (nn.utils.parameters_to_vector(module.parameters()) - expected).norm()
                / (history[-1] - expected).norm()
                for module in (model, peer.synthesize_ema_model(sigma_rel=std).ema_model)
            ]
            yield std, *(f"{error:.2%}" for error in (*errors, result.fit_error))

    def measure_speed(directory):
        averager, peer = create_averagers(create_mlp(10, 1000), directory, 1)
        out = directory / "ema.safetensors"
        functions = {
            "talweg": lambda: talweg.reconstruct_ema(
                directory / "talweg", 0.07, out=out, force=True
            ),
            "peer": lambda: torch.save(
                peer.synthesize_ema_model(sigma_rel=0.07).ema_model.state_dict(),
                directory / "ema.pt",
            ),
        }
        for count in (10, 40):
            while averager.steps < count:
                averager.step(), peer.update()
            megabytes = [
                measure_time_and_memory(function).megabytes for function in functions.values()
            ]
            actual, expected = measure_interleaved(functions, 3).values()
            yield count, actual, expected, expected / actual, *megabytes

    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        print("Reconstruction from 40 snapshots: error over the last weights' distance\n")
        header = ["relative_std", "talweg", "ema-pytorch", "Fit error"]
        print_table(header, measure_errors(Path(first)))
        print("\nReconstruction to a file, 10M parameters\n")
        header = ["Snapshots", "talweg, s", "ema-pytorch, s", "Speed-up"]
        print_table([*header, "talweg, MB", "ema-pytorch, MB"], measure_speed(Path(second)))


def benchmark_batchnorm(device):
    def time_case(depth):
        blocks = (
            (nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(depth)
        )
        model = nn.Sequential(*(layer for block in blocks for layer in block)).to(device)
        batches = list(torch.randn(10, 64, 16, 16, 16, device=device))
        functions = {
            "talweg": partial(refresh_batchnorm, model, batches),
            "one pass": partial(refresh_batchnorm, model, batches, exact=False),
            "torch": partial(swa_utils.update_bn, batches, copy.deepcopy(model)),
        }
        return depth, *(1000 * value for value in measure_interleaved(functions).values())

    print("One BatchNorm refresh on 10 batches of 64 images, in ms\n")
    print_table(["Layers", "talweg", "exact=False", "torch"], map(time_case, (4, 8, 20)))


BENCHMARKS = {
    "update": benchmark_update,
    "teacher": benchmark_teacher,
    "offload": benchmark_offload,
    "reconstruction": benchmark_reconstruction,
    "batchnorm": benchmark_batchnorm,
}
CPU_DEFAULTS = ["update", "teacher", "reconstruction", "batchnorm"]
GPU_DEFAULTS = ["update", "teacher", "offload"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS)
    arguments = parser.parse_args()
    print(describe_hardware(arguments.device))
    for name in arguments.only or (CPU_DEFAULTS if arguments.device == "cpu" else GPU_DEFAULTS):
        print()
        torch.manual_seed(0)
        BENCHMARKS[name](arguments.device)


if __name__ == "__main__":
    main()
