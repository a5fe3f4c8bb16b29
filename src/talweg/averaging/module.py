"""`Averager.module`: a copy of the model whose parameters are views of the running average."""

import inspect
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from talweg._torch_compat import foreach_copy
from talweg.averaging.means import Mean, RunningMean
from talweg.averaging.state import AverageState, recompute_vectors
from talweg.averaging.tensors import AVERAGE_MODULES, ModelTensors, iterate_modules, strip_wrappers
from talweg.distributed.module_copy import copy_module
from talweg.distributed.shards import get_local_shard, is_sharded
from talweg.errors import InputError

# Untracked buffers above this size, such as quantised weights, are shared with the model.
_MAX_COPIED_BUFFER_NUMEL = 2**16
# Compiled kernels assume this alignment of their inputs, in bytes.
_ALIGNMENT = 16
# For each sample, starting from the previous singular vectors.
_POWER_ITERATIONS = 2

# A module's `_parameters` or `_buffers`, and a key of it.
Slot = tuple[dict[str, Any], str]


class AverageModule:
    """Keeps `module` equal to a mean.

    A parameter is a view of the mean if it has the mean's dtype and device, and otherwise a copy.
    Buffers are always copies, because a forward pass in training mode writes to them.
    """

    def __init__(
        self,
        model: nn.Module,
        state: AverageState,
        device: torch.device | None,
        on_model_moved: Callable[[], None],
    ) -> None:
        if state.get_tensors().is_sharded and state.derived.spectral_norms:
            raise InputError(
                "averager.module cannot recompute the spectral norms of a sharded model. "
                "Run the model inside `with averager.applied():` instead."
            )
        self._model, self._state, self._device = model, state, device
        self._on_model_moved = weakref.WeakMethod(on_model_moved)
        self.module = self._copy_model()
        AVERAGE_MODULES.add(self.module)
        self._tensors: ModelTensors | None = None
        self._mean: Mean | None = None
        self._has_run = False
        self._model_formats: dict[str, tuple[torch.dtype, torch.device]] = {}
        self._copies: dict[Any, list[tuple[Slot, Tensor]]] = {}
        self._slots: dict[str, Slot] = {}
        self._parameters: list[nn.Parameter] = []
        self._addresses: list[int] = []

    def update(self, tensors: ModelTensors, mean: Mean | None, has_changed: bool) -> None:
        """Make the module equal to `mean`, or to the live weights if that is None."""
        has_stale_views = has_changed and not isinstance(mean, RunningMean | None)
        is_bound = tensors is self._tensors and mean is self._mean
        with torch.inference_mode(False):
            if has_stale_views or not is_bound or self._get_addresses() != self._addresses:
                self._bind(tensors, mean)
                self._recompute_derived_state(power_iterations=None)
            elif has_changed:
                self._refresh_copies()
                self._recompute_derived_state(_POWER_ITERATIONS)

    def prepare_forward(self) -> None:
        """Catch up with changes that were made to the model since the last step."""
        if self._tensors and self._tensors.has_moved() and (notify := self._on_model_moved()):
            notify()
        elif self._mean is None and not self._has_run:
            # Initial weights may have been loaded after this module was created.
            self._refresh_copies()
        self._has_run = True

    def _copy_model(self) -> nn.Module:
        """Copy the modules. The tensors are placeholders until `_bind`."""
        memo: dict[int, Any] = {}
        for module in self._model.modules():
            _check_forward_copyable(module)
            # Pruning and the older weight_norm cache non-leaf tensors, which deepcopy rejects.
            cached = (x for x in vars(module).values() if isinstance(x, Tensor) and x.grad_fn)
            memo |= {id(tensor): tensor.detach() for tensor in (*cached, *module.buffers(False))}
        for parameter in self._model.parameters():
            # `detach()` would share the version counter that autograd checks for the model.
            shard = get_local_shard(parameter)
            is_shared = type(parameter) is not nn.Parameter and not parameter.requires_grad
            is_shared &= not is_sharded(parameter)
            memo[id(parameter)] = parameter if is_shared else nn.Parameter(shard.data, False)
        # The model may have its Averager as an attribute.
        averager = getattr(self._on_model_moved(), "__self__", None)
        memo[id(averager)] = averager
        module = copy_module(self._model, memo).eval()
        module.register_forward_pre_hook(_ForwardPreHook(self), prepend=True)
        return module

    def _bind(self, tensors: ModelTensors, mean: Mean | None) -> None:
        slots = dict(_iterate_slots(self.module))
        if tensors.originals.keys() - slots.keys():
            # The model's structure has changed. The caller's reference must stay valid.
            vars(self.module).update(vars(self._copy_model().train(self.module.training)))
            slots, self._model_formats = dict(_iterate_slots(self.module)), {}
        values = tensors.views | (dict(mean.iterate_values()) if mean else {})
        norms = self._state.derived.spectral_norms if mean else ()
        recomputed_names = {name for norm in norms for name in (norm.u, norm.v)}
        recurrent_layers = [m for m in self.module.modules() if isinstance(m, nn.RNNBase)]
        # cuDNN needs a recurrent layer's weights in one allocation.
        flattened_ids = {id(p) for layer in recurrent_layers for p in layer.parameters()}
        copies, bound_ids = defaultdict(list), set()
        for name, (model_table, model_key) in _iterate_slots(self._model):
            if name not in slots:
                continue
            (table, key), live = slots[name], model_table[model_key]
            target = table[key]
            if target is live or id(target) in bound_ids:
                continue
            value = values.get(name, get_local_shard(live).data)
            if live.is_complex() and not value.is_complex():
                value = torch.view_as_complex(value)
            dtype, device = self._get_format(name, live, target)
            if name not in values:
                is_view = isinstance(live, nn.Parameter) or live.numel() > _MAX_COPIED_BUFFER_NUMEL
            else:
                is_view = bool(mean) and isinstance(live, nn.Parameter)
                is_view &= value.data_ptr() % _ALIGNMENT == 0
            is_view &= id(target) not in flattened_ids
            data = value.to(device, dtype, copy=not is_view)
            if isinstance(target, nn.Parameter):
                target.data = data
                bound_ids.add(id(target))
            else:
                table[key] = data
            if name in values and data is not value and name not in recomputed_names:
                copies[dtype, device, value.dtype].append(((table, key), value))
        for layer in recurrent_layers:
            layer.flatten_parameters()
        self._tensors, self._mean, self._copies = tensors, mean, copies
        self._slots, self._parameters = slots, list(self.module.parameters())
        self._addresses = self._get_addresses()

    def _get_format(
        self, name: str, live: Tensor, target: Tensor
    ) -> tuple[torch.dtype, torch.device]:
        """Follow a cast or move of the model, and otherwise keep one made on the module."""
        if self._model_formats.get(name) == (live.dtype, live.device):
            return target.dtype, target.device
        self._model_formats[name] = live.dtype, live.device
        return live.dtype, self._device or live.device

    def _refresh_copies(self) -> None:
        for pairs in self._copies.values():
            foreach_copy([table[key] for (table, key), _ in pairs], [value for _, value in pairs])

    def _recompute_derived_state(self, power_iterations: int | None) -> None:
        for norm in self._state.derived.spectral_norms if self._mean else ():
            slots = {name: self._slots[name] for name in norm.input_names}
            inputs = {name: table[key] for name, (table, key) in slots.items()}
            for name, vector in recompute_vectors(norm, inputs, power_iterations).items():
                inputs[name].copy_(vector)

    def _get_addresses(self) -> list[int]:
        return list(map(Tensor.data_ptr, self._parameters))


class _ForwardPreHook:
    """A pickled or deep-copied module is independent, so its copy of this hook does nothing."""

    def __init__(self, owner: AverageModule | None = None) -> None:
        self._owner = owner and weakref.ref(owner)

    def __call__(self, *_: Any) -> None:
        if not torch.compiler.is_compiling() and self._owner and (owner := self._owner()):
            owner.prepare_forward()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


def _check_forward_copyable(module: nn.Module) -> None:
    """`deepcopy` shares functions, so the copy of such a module would run the live weights."""
    forward = vars(module).get("forward")
    if inspect.isfunction(forward):
        owner = getattr(inspect.unwrap(forward), "__self__", None)
        closure = inspect.getclosurevars(forward)
        references = owner, *closure.nonlocals.values(), *closure.globals.values()
        if any(getattr(value, "__self__", value) is module for value in references):
            raise InputError(
                f"The forward of a {type(module).__name__} was replaced by a function that refers "
                "to the live module. Read averager.module before replacing it."
            )


def _iterate_slots(model: nn.Module) -> Iterator[tuple[str, Slot]]:
    for prefix, module in iterate_modules(model):
        tables: tuple[Any, Any] = module._parameters, module._buffers
        for table in tables:
            for key, tensor in table.items():
                if tensor is not None:
                    yield strip_wrappers(f"{prefix}.{key}" if prefix else key), (table, key)
