"""The model tensors that an average tracks, in groups that one kernel can update."""

import math
import operator
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from talweg._torch_compat import BatchNorm
from talweg.distributed.fsdp import find_sharded_modules
from talweg.distributed.shards import get_real_shard, is_sharded
from talweg.errors import InputError

# Up to this size, concatenating a tensor with others is cheaper than a separate kernel call.
MAX_CONCATENATED_NUMEL = 2**12
# From this output size, `cat` on a CPU uses a parallel path that is 4x slower for small inputs.
_MAX_CPU_GROUP_NUMEL = 2**15

_AVERAGED_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_WRAPPER_ATTRIBUTES = ("_orig_mod", "_checkpoint_wrapped_module")
_STATISTIC_NAMES = ("running_mean", "running_var")

# Every `Averager.module`. One that is assigned to an attribute of the model is not part of it.
AVERAGE_MODULES: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class Treatment(Enum):
    AVERAGED = auto()
    UNCHECKED = auto()
    """Averaged, but a non-finite value does not invalidate the sample."""
    COPIED = auto()
    """The mean stores the newest sample."""


class TensorGroup:
    """Tensors of one dtype, device and treatment, read as one vector in memory order."""

    def __init__(self, tensors: dict[str, Tensor], treatment: Treatment) -> None:
        first = next(iter(tensors.values()))
        self.treatment, self.dtype, self.device = treatment, first.dtype, first.device
        self.names = list(tensors)
        self.numel = sum(tensor.numel() for tensor in tensors.values())
        self._dim_orders = [_get_dim_order(tensor) for tensor in tensors.values()]
        parts = list(map(Tensor.permute, tensors.values(), self._dim_orders))
        self._shapes = [part.shape for part in parts]
        self._is_viewed = all(part.is_contiguous() for part in parts)
        self._parts = [part.view(-1) for part in parts] if self._is_viewed else parts

    @property
    def is_averaged(self) -> bool:
        return self.treatment is not Treatment.COPIED

    @property
    def mean_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32) if self.is_averaged else self.dtype

    @property
    def layout(self) -> tuple[Any, ...]:
        """A mean remains valid for any groups with the same layouts."""
        return self.treatment, self.dtype, self.device, self.names, self._shapes, self._dim_orders

    def flatten(self) -> Tensor:
        """Return a contiguous vector, because the fused SGD kernel ignores strides."""
        parts = self._parts if self._is_viewed else [p.contiguous().view(-1) for p in self._parts]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def unflatten(self, vector: Tensor) -> Iterator[tuple[str, Tensor]]:
        parts = vector.split([shape.numel() for shape in self._shapes])
        columns = zip(self.names, parts, self._shapes, self._dim_orders, strict=True)
        for name, part, shape, order in columns:
            yield name, part.view(shape).permute([order.index(dim) for dim in range(len(order))])


class ModelTensors:
    """Views of the tensors that applying an average overwrites: tracked and BatchNorm buffers.

    Tracked are the trainable parameters, the persistent buffers of their modules, and
    `extra_names`. The views are valid until the model is moved, cast, sharded or given new tensors.
    """

    def __init__(
        self, model: nn.Module, extra_names: Collection[str], track_statistics: bool
    ) -> None:
        self._sharded_modules = find_sharded_modules(model)
        self.reshard()
        self._frozen_parameters = [p for p in model.parameters() if not p.requires_grad]
        self.originals: dict[str, Tensor] = {}
        self.tracked_names: list[str] = []
        self.statistic_names: set[str] = set()
        for name, parameter in model.named_parameters():
            if parameter.requires_grad or strip_wrappers(name) in extra_names:
                self._track(strip_wrappers(name), parameter)
        for prefix, module in iterate_modules(model):
            parent = model.get_submodule(prefix.rpartition(".")[0])
            owner = parent if isinstance(parent, ParametrizationList) else module
            self._add_buffers(prefix, module, owner, extra_names, track_statistics)
        self.views = {name: get_real_shard(tensor) for name, tensor in self.originals.items()}
        self.is_sharded = any(map(is_sharded, self.originals.values()))

        tables: list[Any] = [
            table for m in model.modules() for table in (m._modules, m._parameters, m._buffers)
        ]
        slots = [(table, key, entry) for table in tables for key, entry in table.items()]
        self._tables, self._keys, self._entries = zip(*slots, strict=True)
        self._addresses = self._get_addresses()

    def is_current(self) -> bool:
        """Return whether the views are valid. It uses `map`, because it runs at every step."""
        self.reshard()
        entries = map(operator.getitem, self._tables, self._keys)
        try:
            has_same_entries = all(map(operator.is_, entries, self._entries))
        except KeyError:
            return False
        return (
            has_same_entries
            and not self.has_moved()
            and not any(map(operator.attrgetter("requires_grad"), self._frozen_parameters))
        )

    def has_moved(self) -> bool:
        return self._get_addresses() != self._addresses

    def is_parameter(self, name: str) -> bool:
        return isinstance(self.originals[name], nn.Parameter)

    def create_groups(self, treatments: Mapping[str, Treatment]) -> list[TensorGroup]:
        """Floating-point tensors are averaged, unless `treatments` has their name."""
        groups: list[tuple[dict[str, Tensor], Treatment]] = []
        open_groups: dict[Any, tuple[dict[str, Tensor], float]] = {}
        for name in self.tracked_names:
            view = self.views[name]
            is_float = view.dtype in _AVERAGED_DTYPES
            treatment = treatments.get(name, Treatment.AVERAGED) if is_float else Treatment.COPIED
            is_small = view.numel() <= MAX_CONCATENATED_NUMEL
            key = (treatment, view.dtype, view.device) if is_small else name
            group, capacity = open_groups.get(key, ({}, 0))
            if view.numel() >= capacity:
                group, capacity = {}, _MAX_CPU_GROUP_NUMEL if view.is_cpu else math.inf
                groups.append((group, treatment))
            group[name] = view
            open_groups[key] = group, capacity - view.numel()
        return [TensorGroup(*group) for group in groups]

    def write_values(self, values: Iterable[tuple[str, Tensor]]) -> None:
        for name, value in values:
            self.views[name].copy_(value)
        # An enclosing autocast region would reuse its cached casts of the old weights.
        torch.clear_autocast_cache()

    def reshard(self) -> None:
        """FSDP2 leaves the gathered parameters in the model after a forward-only pass."""
        for module in self._sharded_modules:
            module.reshard()

    def _track(self, name: str, tensor: Tensor) -> None:
        self.originals[name] = _check_accessible(name, tensor)
        self.tracked_names.append(name)

    def _add_buffers(
        self,
        prefix: str,
        module: nn.Module,
        owner: nn.Module,
        extra_names: Collection[str],
        track_statistics: bool,
    ) -> None:
        for key, buffer in module.named_buffers(recurse=False):
            if key in module._non_persistent_buffers_set or not _is_writable(buffer):
                continue
            name = strip_wrappers(f"{prefix}.{key}" if prefix else key)
            # A frozen module's buffers can be as large as a quantised model's weights.
            is_tracked = not self._frozen_parameters or any(
                parameter.requires_grad for parameter in owner.parameters()
            )
            if isinstance(module, BatchNorm):
                self.originals[name] = _check_accessible(name, buffer)
                if key in _STATISTIC_NAMES:
                    self.statistic_names.add(name)
                    is_tracked = track_statistics
            if is_tracked or name in extra_names:
                self._track(name, buffer)

    def _get_addresses(self) -> list[int]:
        tensors = self.originals.values()
        return list(
            map(Tensor.data_ptr, map(get_real_shard, tensors) if self.is_sharded else tensors)
        )


def iterate_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    modules: Iterator[tuple[str, nn.Module]] = model.named_modules(set(AVERAGE_MODULES) - {model})
    return modules


def strip_wrappers(name: str) -> str:
    """Remove the name components that torch.compile and activation checkpointing insert."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_ATTRIBUTES)


def _get_dim_order(tensor: Tensor) -> list[int]:
    """Return the dimensions from outermost to innermost, so channels_last needs no transpose."""
    dims = range(tensor.ndim)
    return list(dims) if tensor.is_contiguous() else sorted(dims, key=tensor.stride, reverse=True)


def _is_writable(buffer: Tensor) -> bool:
    """A sparse or broadcast buffer, such as an adjacency matrix, cannot be written in place."""
    if buffer.layout != torch.strided or buffer.is_quantized:
        return False
    dimensions = zip(buffer.shape, buffer.stride(), strict=True)
    return all(stride or size <= 1 for size, stride in dimensions)


def _check_accessible(name: str, tensor: Tensor) -> Tensor:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise InputError(f"{name!r} has no values yet. Initialise the model before averaging it.")
    if any(hasattr(tensor, marker) for marker in ("ds_id", "_is_flat_param", "_fsdp_flattened")):
        raise InputError(
            f"{name!r} is sharded by DeepSpeed or FSDP1, which free its storage between steps. "
            "Use FSDP2 (torch.distributed.fsdp.fully_shard) or DDP."
        )
    return tensor
