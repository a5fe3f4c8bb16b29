"""A forward-only copy of an FSDP2 model, whose parameters are plain tensors of the local shards.

FSDP2 owns the memory of its shards and does not support `deepcopy`, so the copy gathers for itself.
"""

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from talweg._patching import patch_attribute
from talweg._pytree import map_tensors
from talweg._torch_compat import get_mixed_precision_policy
from talweg.distributed.fsdp import find_sharded_modules, remove_fsdp_hooks
from talweg.distributed.shards import is_sharded
from talweg.errors import InputError

_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
)
_STATE_PREFIX = "__composable_api_state_key"


def copy_module(model: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """Return `copy.deepcopy(model, memo)`. `memo` must map each sharded parameter to its copy.

    Each module that `fully_shard` wrapped gathers its parameters for the duration of a call, in
    the dtypes of its mixed-precision policy. `state_dict()` returns sharded tensors.
    """
    units = find_sharded_modules(model)
    shards = {id(p): _Sharding(p) for p in model.parameters() if is_sharded(p)}
    if not units and not shards:
        return copy.deepcopy(model, memo)
    parameters_by_unit = [list(_find_unit_parameters(unit, units)) for unit in units]
    gathered = {id(p) for parameters in parameters_by_unit for *_, p in parameters}
    if shards.keys() - gathered or not all(shard.is_data_parallel for shard in shards.values()):
        raise InputError(
            "A tensor-parallel model cannot be copied. Use `with averager.applied():` instead."
        )
    with ExitStack() as stack:
        for module in model.modules():
            memo |= {id(x): {} for key, x in vars(module).items() if key.startswith(_STATE_PREFIX)}
            for table in _HOOK_TABLES:
                user_hooks = remove_fsdp_hooks(getattr(module, table))
                stack.enter_context(patch_attribute(module, table, user_hooks))
        for unit in units:
            stack.callback(setattr, unit, "__class__", type(unit))
            unit.__class__ = type(unit).__bases__[-1]
        result = copy.deepcopy(model, memo)
    for unit, parameters in zip(units, parameters_by_unit, strict=True):
        slots = [(memo[id(module)], key, shards[id(p)]) for module, key, p in parameters]
        hooks = _GatherHooks(slots, get_mixed_precision_policy(unit))
        gather, release = map(torch.compiler.disable, (hooks.gather, hooks.release))
        memo[id(unit)].register_forward_pre_hook(gather, prepend=True, with_kwargs=True)
        memo[id(unit)].register_forward_hook(release, always_call=True)
        for module, key, sharding in slots:
            module.register_state_dict_post_hook(partial(_wrap_state, key, sharding))
    return result


class _Sharding:
    """The layout of a sharded tensor, without its values."""

    def __init__(self, tensor: Any) -> None:
        layout = {"device_mesh": tensor.device_mesh, "placements": tensor.placements}
        self.wrap = partial(
            type(tensor).from_local, **layout, shape=tensor.shape, stride=tensor.stride()
        )
        self.is_data_parallel = all(p.is_replicate() for p in tensor.placements[:-1])


class _GatherHooks:
    def __init__(self, slots: list[tuple[nn.Module, str, _Sharding]], policy: Any) -> None:
        self.slots, self.policy = slots, policy
        self._shards: list[Any] = []

    def gather(self, unit: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        dtype, full_tensors = self.policy.param_dtype, {}
        self._shards = [module._parameters[key] for module, key, _ in self.slots]
        for (module, key, sharding), shard in zip(self.slots, self._shards, strict=True):
            if id(shard) not in full_tensors:
                full_tensors[id(shard)] = sharding.wrap(_cast_floats(shard, dtype)).full_tensor()
            module._parameters[key] = full_tensors[id(shard)]
        return _cast_floats((args, kwargs), dtype if self.policy.cast_forward_inputs else None)

    def release(self, unit: nn.Module, args: Any, output: Any) -> Any:
        for (module, key, _), shard in zip(self.slots, self._shards, strict=False):
            module._parameters[key] = shard
        return _cast_floats(output, self.policy.output_dtype)


def _find_unit_parameters(
    module: nn.Module, units: list[nn.Module]
) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Yield the sharded parameters below `module` that no nested unit has."""
    for key, parameter in module._parameters.items():
        if parameter is not None and is_sharded(parameter):
            yield module, key, parameter
    for child in module.children():
        if child not in units:
            yield from _find_unit_parameters(child, units)


def _wrap_state(
    key: str, sharding: _Sharding, module: nn.Module, state: Any, prefix: str, metadata: Any
) -> None:
    shard = state[prefix + key]
    # torch 2.11 cannot pickle a DTensor that has a storage offset.
    state[prefix + key] = sharding.wrap(shard.clone() if shard.storage_offset() else shard)


def _cast_floats(tree: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return tree
    return map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, tree)
