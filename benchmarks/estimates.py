"""Estimates of the GPU cases' memory and FLOPs, on fake tensors and without a GPU.

Floating-point tensors are allocated but never written, so they occupy no physical memory. The block
sizes are CUDA's. The kernels and the autocast policy are the CPU's, and no time is measured.
"""

import argparse
import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import flop_counter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.hvp import CASES, Case, count_bytes, measure_peak_bytes
from benchmarks.timing import print_table
from talweg.hvp.rules import attention_blocks, cross_entropy
from talweg.memory import MemoryBudget

aten = torch.ops.aten
_MAX_COMPUTED_ELEMENTS = 1 << 13


class FakeArithmetic(TorchDispatchMode):
    """Counts the FLOPs of each large floating-point operation, and skips it."""

    def __init__(self) -> None:
        super().__init__()
        self.flop_count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        is_large = any(
            t.is_floating_point() and t.numel() > _MAX_COMPUTED_ELEMENTS for t in tensors
        )
        is_factory = func.overloadpacket in (aten.zeros, aten.embedding, aten.new_zeros)
        if func.is_view or func is aten._unsafe_view.default or not (is_large or is_factory):
            return func(*args, **kwargs)
        if func in (aten.allclose.default, aten.equal.default):
            return True
        meta_args, meta_kwargs = tree_map_only(Tensor, _create_like("meta"), (args, kwargs))
        if "device" in kwargs or func.overloadpacket is aten.zeros:
            meta_kwargs["device"] = "meta"
        result = func(*meta_args, **meta_kwargs)
        self.flop_count += _count_flops(func, meta_args, meta_kwargs, result)
        if func._schema.is_mutable and func.__name__.split(".")[0].endswith("_"):
            return args[0]
        if "out" in kwargs:
            return kwargs["out"]
        return tree_map_only(Tensor, _create_like("cpu"), result)


def _create_like(device: str) -> Callable[[Tensor], Tensor]:
    def create(tensor: Tensor) -> Tensor:
        result = torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device
        )
        # Small results, such as losses, may be read.
        return result.fill_(1) if result.numel() <= _MAX_COMPUTED_ELEMENTS else result

    return create


def _count_flops(func: Any, args: Any, kwargs: Any, result: Any) -> int:
    name = func.overloadpacket.__name__
    if "flash_attention" in name:
        is_backward = "backward" in name
        query, key = args[is_backward : is_backward + 2]
        is_causal = any(arg is True for arg in (*args, *kwargs.values()))
        return (10 if is_backward else 4) * query.numel() * key.shape[-2] // (1 + is_causal)
    count = flop_counter.flop_registry.get(getattr(aten, name.removesuffix("_"), None))
    return count(*args, **kwargs, out_val=result) if count else 0


def estimate_case(case: Case, mode: FakeArithmetic) -> Iterator[tuple[str, int, int]]:
    """Yield each row's label, FLOPs and peak bytes."""

    def run_step() -> None:
        with torch.autocast("cpu", torch.bfloat16):
            loss = F.cross_entropy(case.model(case.inputs), case.targets)
        loss.backward()
        case.model.zero_grad()

    def run_hvp(precision: str) -> None:
        with (hessian := case.create_hessian(precision=precision)).hold():
            hessian.loss()
            vector, mode.flop_count = torch.empty(hessian.shape[0]), 0
            hessian @ vector

    mode.flop_count = 0
    # AdamW holds two moments.
    peak_bytes = measure_peak_bytes(case, run_step) + 2 * count_bytes(case)
    yield "training step", mode.flop_count, peak_bytes
    for precision in ("highest", "bfloat16"):
        peak_bytes = measure_peak_bytes(case, functools.partial(run_hvp, precision))
        yield f"HVP, {precision}", mode.flop_count, peak_bytes


def iterate_rows(names: list[str]) -> Iterator[list[Any]]:
    with ExitStack() as stack:
        for sizes in (attention_blocks._BLOCK_SIZES, cross_entropy._BLOCK_ELEMENTS):
            stack.enter_context(mock.patch.dict(sizes, cpu=sizes["cuda"]))
        # Fake values cannot be compared, and this machine's free memory is irrelevant.
        stack.enter_context(mock.patch("talweg.hvp.fused.verify_against_autograd", lambda *_: True))
        stack.enter_context(mock.patch("torch.allclose", lambda *_, **__: True))
        stack.enter_context(mock.patch("talweg.hvp.engine.allocate_heap_fence", lambda _: None))
        # Rejection sampling would never end on fake values.
        stack.enter_context(
            mock.patch("torch.nn.init._no_grad_trunc_normal_", lambda t, *_, **__: t)
        )
        budget = MemoryBudget(40e9, 70e9)
        stack.enter_context(mock.patch.object(MemoryBudget, "measure", lambda *_: budget))
        mode = stack.enter_context(FakeArithmetic())
        for name in names:
            case, unit = CASES[name](), None
            case.model.eval()
            for label, flop_count, peak_bytes in estimate_case(case, mode):
                unit = unit or (flop_count, peak_bytes)
                flops, memory = flop_count / unit[0], peak_bytes / unit[1]
                yield [name, label, flop_count / 1e12, flops, peak_bytes / 1e9, memory]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=["gpt2", "vit-b", "resnet-50", "llama-1b"])
    header = ["Model", "Work", "TFLOP", "Steps", "GB", "Memory"]
    print_table(header, iterate_rows(parser.parse_args().cases))
