"""Running an FSDP2 model without FSDP2's hooks, gathering each weight for the call that uses it.

The hooks allow neither a second derivative nor a rank that fails.
"""

import math
import sys
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from talweg._patching import patch_attribute, patch_item
from talweg.distributed.communicator import Communicator
from talweg.distributed.shards import get_local_shard, is_sharded
from talweg.errors import InputError

_SHAPE_GETTERS = frozenset({"size", "dim", "numel", "__len__", "is_floating_point", "is_complex"})
_VALUE_PROPERTIES = frozenset({"T", "mT", "data"})


def find_sharded_modules(model: nn.Module) -> list[Any]:
    # Nothing is sharded unless FSDP was imported, and importing it takes a second.
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [m for m in model.modules() if isinstance(m, fsdp.FSDPModule)] if fsdp else []


def reshard(model: nn.Module) -> bool:
    """Free the weights that a forward pass has gathered. Return whether the model is sharded."""
    modules = find_sharded_modules(model)
    for module in modules:
        module.reshard()
    return bool(modules)


@dataclass(frozen=True)
class ShardSpec:
    """This rank's span of a tensor with `row_count` rows."""

    values: Tensor
    row_count: int


class WeightGatherMode(TorchFunctionMode):
    """The model holds placeholders of the full shapes, and each call on one gathers its weight."""

    def __init__(self) -> None:
        super().__init__()
        self.communicator = Communicator()
        self._shards: dict[int, ShardSpec] = {}

    def get_shard(self, module: nn.Module, key: str) -> Tensor:
        return get_local_shard(module._parameters[key])

    def call(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Make a call that has a `ShardSpec` among its arguments."""

        def gather_shards(argument: Any) -> Any:
            if type(argument) in (list, tuple):
                return type(argument)(map(gather_shards, argument))
            return self.gather(argument) if isinstance(argument, ShardSpec) else argument

        return func(
            *gather_shards(args), **{name: gather_shards(value) for name, value in kwargs.items()}
        )

    def gather(self, shard: ShardSpec) -> Tensor:
        return self.communicator.all_gather_rows(shard.values, shard.row_count)

    @contextmanager
    def installed(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for module in model.modules():
                for hooks in ("_forward_pre_hooks", "_forward_hooks"):
                    user_hooks = remove_fsdp_hooks(getattr(module, hooks))
                    stack.enter_context(patch_attribute(module, hooks, user_hooks))
                for key, parameter in module._parameters.items():
                    if parameter is not None and is_sharded(parameter):
                        placeholder = self._create_placeholder(
                            parameter, self.get_shard(module, key)
                        )
                        stack.enter_context(patch_item(module._parameters, key, placeholder))
            with self:
                yield

    def _create_placeholder(self, parameter: Any, values: Tensor) -> Tensor:
        mesh, (*_, placement) = parameter.device_mesh, parameter.placements
        if (
            mesh.ndim != 1
            or mesh.size() != self.communicator.world_size
            or not placement.is_shard(0)
        ):
            raise InputError(
                f"A parameter is placed as {parameter.placements}. talweg measures models that "
                "fully_shard has sharded along their first dimension, over all the ranks."
            )
        # NaN, so that a use which bypasses this mode cannot produce a plausible result.
        placeholder = values.new_full((), math.nan).expand(parameter.shape)
        self._shards[id(placeholder)] = self._shards[id(parameter)] = ShardSpec(
            values, len(parameter)
        )
        return placeholder

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, used_shards = kwargs or {}, []

        def replace_placeholders(argument: Any) -> Any:
            if type(argument) in (list, tuple):
                return type(argument)(map(replace_placeholders, argument))
            if shard := self._shards.get(id(argument)):
                used_shards.append(shard)
            return shard or argument

        if _reads_values(func):
            new_args = replace_placeholders(list(args))
            new_kwargs = {name: replace_placeholders(value) for name, value in kwargs.items()}
            if used_shards:
                return self.call(func, new_args, new_kwargs)
        return func(*args, **kwargs)


def _reads_values(func: Any) -> bool:
    if func.__name__ == "__get__":
        return getattr(func.__self__, "__name__", None) in _VALUE_PROPERTIES
    return func.__name__ not in _SHAPE_GETTERS


def remove_fsdp_hooks(hooks: dict[int, Any]) -> dict[int, Any]:
    def get_module_name(hook: Any) -> str:
        return getattr(hook, "__module__", None) or ""

    pairs = hooks.items()
    return OrderedDict(
        pair for pair in pairs if not get_module_name(pair[1]).startswith("torch.distributed")
    )
