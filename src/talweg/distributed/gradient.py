"""The gradient of an FSDP2 model at other weights, through FSDP2's own hooks and at its speed."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from talweg._patching import patch_attribute
from talweg._torch_compat import has_gradient_hooks, is_fsdp_reducing_gradients
from talweg.distributed.communicator import Communicator
from talweg.distributed.fsdp import find_sharded_modules, reshard
from talweg.distributed.shards import get_local_shard


def can_run_fsdp_backward(model: nn.Module) -> bool:
    """Return False if a backward pass would run the user's hooks or add to pending gradients."""
    modules = find_sharded_modules(model)
    return (
        bool(modules)
        and all(map(is_fsdp_reducing_gradients, modules))
        and not any(map(has_gradient_hooks, model.parameters()))
    )


def compute_fsdp_gradient(
    model: nn.Module,
    parameters: Sequence[Tensor],
    values: Sequence[Tensor],
    run_backward: Callable[[], object],
) -> list[Tensor | None]:
    """Return this rank's shards of the sum of all ranks' gradients, with `parameters` at `values`.

    The weights are restored from a copy, bit for bit, and so is every `.grad`.
    """
    communicator = Communicator()
    with ExitStack() as stack:
        for each in model.parameters():
            stack.enter_context(patch_attribute(each, "grad", None))
        for parameter, value in zip(parameters, values, strict=True):
            # Through `.data`, so that the version counters stay as they are.
            shard = get_local_shard(parameter).data
            stack.callback(shard.copy_, shard.clone())
            shard.copy_(value.detach())
        stack.callback(reshard, model)
        communicator.gather_results(run_backward, find_sharded_modules(model))
        with torch.no_grad():
            # FSDP2 averages over the ranks.
            return [
                None if p.grad is None else get_local_shard(p.grad) * communicator.world_size
                for p in parameters
            ]
