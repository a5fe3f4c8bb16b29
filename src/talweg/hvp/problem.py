"""The function that a backend differentiates, and how one forward pass of it is recorded."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from talweg._patching import patch_attribute
from talweg._torch_compat import disable_activation_checkpointing
from talweg.distributed.communicator import Communicator
from talweg.hvp.backend import Batch
from talweg.hvp.checkpointing import find_layers, recompute_layers
from talweg.hvp.composite import fuse_composite_modules
from talweg.hvp.huggingface import use_differentiable_attention
from talweg.hvp.mode import DoubleBackwardMode
from talweg.hvp.numerics import scale_loss
from talweg.hvp.parameters import LeafParameters, ParameterSubset
from talweg.hvp.quantized import find_quantized_layers, fuse_quantized_kernels
from talweg.hvp.sharded import DifferentiableGatherMode
from talweg.objective import Objective

if TYPE_CHECKING:
    from talweg.hvp.linearization import GraphLinearization


@dataclass(frozen=True)
class Recording:
    """One batch's loss with its graph, and without the model's output unless it is needed."""

    loss: Tensor
    weight: float
    is_sum: bool
    gradient_scale: float
    """The factor that turns the derivatives of `loss` into those of weight·loss."""


@dataclass(frozen=True)
class Problem:
    objective: Objective
    subset: ParameterSubset
    kind: "type[GraphLinearization]"
    model_group: Communicator
    """The ranks that run each forward and backward pass in lockstep."""
    max_graph_bytes: float = float("inf")
    should_recompute: bool = False
    """Whether layers are recomputed in each HVP, to save memory."""

    @contextmanager
    def run_forward(
        self, batch: Batch, mode: DoubleBackwardMode
    ) -> Iterator[tuple[Recording, Any]]:
        """Yield the recording and its `Evaluation`, while the substitutions are still in place."""
        objective, leaves, model = self.objective, mode.leaves, self.objective.model
        gather_mode = DifferentiableGatherMode(leaves) if leaves.shards else None
        with ExitStack() as stack:
            stack.enter_context(objective.isolate_state(batch.index, gather_mode))
            stack.enter_context(leaves.install())
            # Accelerate wraps `forward` in autocast, and keeps the original under this name.
            if original_forward := vars(model).get("_original_forward"):
                stack.enter_context(patch_attribute(model, "forward", original_forward))
            if not gather_mode:
                self._install_hooks(stack, batch, mode)
            if gather_mode or not mode.is_first_order:
                # It would rerun the model during an HVP, without these substitutions.
                stack.enter_context(disable_activation_checkpointing())
            stack.enter_context(mode)
            with mode.autocast():
                evaluation = objective.evaluate(batch.data)
            scale = evaluation.weight
            if gather_mode:
                gather_mode.weight, scale = evaluation.weight, 1.0
            yield (
                Recording(evaluation.loss, evaluation.weight, evaluation.summed, scale),
                evaluation,
            )

    @torch.no_grad()
    def compute_weighted_loss(self, batch: Batch, leaves: LeafParameters) -> float:
        """Return weight·loss by torch's own kernels, without a graph."""
        with (
            use_differentiable_attention(self.objective.model, prefer_sdpa=False),
            self.run_forward(batch, DoubleBackwardMode(leaves, is_first_order=True)) as (result, _),
        ):
            return scale_loss(result.loss, result.weight)

    def _install_hooks(self, stack: ExitStack, batch: Batch, mode: DoubleBackwardMode) -> None:
        if mode.is_first_order:
            return
        model = self.objective.model
        quantized_layers = list(find_quantized_layers(model))
        if layers := [*(find_layers(model) if self.should_recompute else ()), *quantized_layers]:
            isolate = functools.partial(self.objective.isolate_state, batch.index)
            stack.enter_context(recompute_layers(layers, mode, isolate))
            stack.enter_context(fuse_quantized_kernels(quantized_layers, mode))
        if mode.dispatcher and not self.should_recompute:
            stack.enter_context(fuse_composite_modules(model, mode, mode.dispatcher))
