"""The loss as a function of the weights."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from talweg._pytree import map_tensors
from talweg._torch_compat import get_view_base
from talweg.distributed.communicator import Communicator
from talweg.distributed.fsdp import WeightGatherMode, find_sharded_modules, reshard
from talweg.errors import InputError
from talweg.objective.batches import Forward, run_model
from talweg.objective.counting import LossCall, LossObserver
from talweg.objective.loaders import preserve_loader_state
from talweg.objective.materialization import (
    PaddedBatches,
    PaddingBatch,
    get_known_length,
    materialize_batches,
)
from talweg.objective.rng import preserve_rng_state
from talweg.objective.snapshot import preserve_module_state
from talweg.objective.state import Mode, disable_compilation, preserve_training_modes, unwrap_model
from talweg.objective.verification import find_weighting
from talweg.objective.weighting import LossTrace, Weighting

EMPTY_OBJECTIVE_MESSAGE = (
    "There is nothing to measure: the batches are empty, or hold only padding."
)


@dataclass(frozen=True)
class Evaluation:
    """One batch's loss, and its weight among the batches."""

    loss: Tensor
    count: float
    """The number of examples, tokens or class weights that `loss` is a mean over."""
    output: Any
    target: Any
    summed: bool
    """Whether `loss` is a sum, so that the batches' losses add up."""
    loss_calls: list[LossCall]
    """The calls of torch's loss functions that went into `loss`."""

    @property
    def is_torch_loss(self) -> bool:
        """Whether `loss` is the result of one of those calls, with nothing added."""
        return any(call.returned(get_view_base(self.loss)) for call in self.loss_calls)

    @property
    def weight(self) -> float:
        """The objective is Σ weight·loss, divided by Σ weight unless the losses add up."""
        return 1.0 if self.summed else self.count


def reduce_loss(
    communicator: Communicator, total: float, weight: float, summed: bool
) -> tuple[float, float]:
    """Return the objective and its divisor, from each rank's Σ weight·loss and Σ weight."""
    totals, weights, summed_flags = zip(
        *communicator.all_gather_object((total, weight, summed)), strict=True
    )
    if not any(weights):
        raise InputError(EMPTY_OBJECTIVE_MESSAGE)
    divisor = 1.0 if any(summed_flags) else sum(weights)
    return sum(totals) / divisor, divisor


@dataclass
class _WeightingCache:
    """Shared by objectives that differ only in their batches, mode or seed."""

    verified: Weighting | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Objective:
    """The mean loss of `model` over `batches`, at whatever weights the model holds.

    An `(input, target)` batch goes to `loss(model(input), target)`. A mapping goes to
    `model(**batch)`, and without `loss` the model's own `.loss` is used. For anything else,
    `forward(model, batch)` returns `(output, target)`.

    Each batch weighs as much as the terms that its loss is a mean over, and sums add up. For a
    custom loss that is verified against a combined batch, unless `count(batch)` gives it.

    `mode="eval"` is the model as deployed, and `"train"` is the loss that the optimiser sees.
    `seed` fixes the dropout masks, and the order and augmentation of a loader.

    Under `torch.distributed`, `batches` is this rank's shard, and every rank makes the same calls.
    `distributed=False` keeps an objective to one process.
    """

    model: nn.Module
    batches: Iterable[Any]
    loss: Callable[[Any, Any], Tensor] | None = None
    _: KW_ONLY
    forward: Forward | None = None
    count: Callable[[Any], float] | None = None
    mode: Mode | None = None
    seed: int = 0
    distributed: bool = True
    _weighting: _WeightingCache = field(default_factory=_WeightingCache, init=False)

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise InputError(f"The model is a {type(self.model).__name__}, not a torch module.")
        if self.mode not in (None, "eval", "train"):
            raise InputError(f"mode is {self.mode!r}. It must be 'eval' or 'train'.")
        if _is_single_batch(self.batches, self.forward):
            raise InputError("batches looks like a single batch. Put it in a list: [batch].")
        object.__setattr__(self, "model", unwrap_model(self.model))
        if isinstance(self.batches, Iterator):
            # It can be read only once.
            object.__setattr__(self, "batches", materialize_batches(self.batches, seed=self.seed))

    def __repr__(self) -> str:
        length = get_known_length(self.batches)
        batches = "a stream of batches" if length is None else f"{length} batches"
        return f"Objective({type(self.model).__name__}, {batches}, mode={self.mode!r})"

    def replace(self, **changes: Any) -> "Objective":
        replaced = dataclasses.replace(self, **changes)
        if changes.keys() <= {"batches", "mode", "seed", "distributed"}:
            object.__setattr__(replaced, "_weighting", self._weighting)
        return replaced

    @property
    def communicator(self) -> Communicator:
        if not self.distributed and find_sharded_modules(self.model):
            raise InputError("An FSDP2 model needs all its ranks. Leave out distributed=False.")
        return Communicator(self.distributed)

    def pinned(self, memory: float | None = None) -> "Objective":
        """A copy whose batches are read once and then stay fixed, on disk past `memory` bytes."""
        batches = materialize_batches(self.batches, memory=memory, seed=self.seed)
        self._verify_weighting(batches)
        if find_sharded_modules(self.model) and (
            max_length := int(self.communicator.all_reduce_max(len(batches)))
        ) > len(batches):
            batches = PaddedBatches(batches, max_length)
        return self if batches is self.batches else self.replace(batches=batches)

    def _verify_weighting(self, batches: Iterable[Any]) -> None:
        """Find the weighting of a custom loss, once. Under `torch.distributed` it is collective."""
        if self._weighting.verified or self.count or _is_torch_loss(self.loss):
            return
        if self.communicator.world_size > 1 or get_known_length(batches) not in (0, 1):
            self._weighting.verified = find_weighting(self, batches)

    def value(self, observe: Callable[[Evaluation], None] | None = None) -> float:
        """The loss at the model's current weights. `observe` gets each batch of nonzero weight."""
        total, weight, summed = 0.0, 0.0, False
        communicator, is_sharded = self.communicator, reshard(self.model)
        if not is_sharded:
            self._verify_weighting(self.batches)
        with (
            communicator.propagate_errors(),
            preserve_loader_state(
                (self.pinned() if is_sharded else self).batches, self.seed
            ) as batches,
            torch.no_grad(),
        ):
            for index, batch in enumerate(batches):
                with self.isolate_state(index, WeightGatherMode() if is_sharded else None):
                    evaluation = self.evaluate(batch)
                # A batch that is all padding has a loss of 0/0.
                if evaluation.weight:
                    total += evaluation.weight * float(evaluation.loss)
                    weight, summed = weight + evaluation.weight, evaluation.summed
                    if observe:
                        observe(evaluation)
            return reduce_loss(communicator, total, weight, summed)[0]

    @contextmanager
    def isolate_state(
        self, index: int = 0, gathering: WeightGatherMode | None = None
    ) -> Iterator[None]:
        """Set the mode and the dropout masks of batch `index`, and undo every side effect after."""
        with (
            preserve_rng_state(seed=self.seed + index, has_function_mode=True),
            preserve_training_modes(self.model, self.mode or "eval"),
            disable_compilation(),
            preserve_module_state(self.model, self.loss, self.forward),
            gathering.installed(self.model) if gathering else nullcontext(),
        ):
            yield

    def evaluate(self, batch: Any) -> Evaluation:
        """Run one batch. Call it inside `isolate_state()`, on the result of `pinned()`."""
        if isinstance(batch, PaddingBatch):
            return dataclasses.replace(self.evaluate(batch.batch), count=0, summed=False)
        trace, weighting = self.trace_loss(batch), self._weighting.verified or Weighting()
        return Evaluation(
            trace.loss.reshape(()),
            float(self.count(batch)) if self.count else weighting.count_terms(trace),
            trace.output,
            trace.target,
            weighting.summed or trace.is_torch_sum,
            trace.observer.calls,
        )

    def trace_loss(self, batch: Any) -> LossTrace:
        """Run one batch and record its reductions. Call it inside `isolate_state()`."""
        observer = LossObserver()
        with observer if self.loss is None else nullcontext():
            output, target = run_model(self.model, batch, self.forward)
        if self.loss is None:
            loss = _get_model_loss(output)
        else:
            if _is_torch_loss(self.loss):
                output = map_tensors(_promote_to_float32, getattr(output, "logits", output))
                target = map_tensors(_promote_to_float32, _require_target(target))
            with observer:
                loss = self.loss(output, target)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            actual = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(type(loss))
            raise InputError(f"The loss must be a tensor of one number, but it has {actual}.")
        return LossTrace(loss, output, target, batch, observer)


def _is_single_batch(batches: Any, forward: Forward | None) -> bool:
    if isinstance(batches, Tensor | Mapping) or hasattr(batches, "edge_index"):
        return True
    is_pair = isinstance(batches, tuple) and len(batches) == 2 and forward is None
    return is_pair and all(isinstance(part, Tensor) for part in batches)


def _get_model_loss(output: Any) -> Any:
    if isinstance(output, Tensor) and output.numel() == 1:
        return output
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is None:
        raise InputError(
            "The model's output has no loss. Pass loss=, such as F.cross_entropy, or give a "
            "Transformers model batches with 'labels'."
        )
    return loss


def _is_torch_loss(loss: Any) -> bool:
    """Built-in losses take tensors, whereas a custom loss may take the model's whole output."""
    function = loss.func if isinstance(loss, functools.partial) else loss
    return getattr(function, "__module__", None) in ("torch.nn.functional", "torch.nn.modules.loss")


def _require_target(target: Any) -> Any:
    if target is None:
        raise InputError(
            "A batch has no target for the loss. Use (input, target) pairs, mappings with "
            "'labels', or a forward= that returns (output, target)."
        )
    return target


def _promote_to_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
