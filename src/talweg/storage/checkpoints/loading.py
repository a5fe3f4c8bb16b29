"""Loading a checkpoint into a model, whichever wrappers either of them has."""

import math
import re
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from talweg.errors import InputError
from talweg.storage.checkpoints.adapters import (
    PEFT_PREFIX,
    AdapterConfig,
    compute_lora_scale,
    find_lora_layers,
)
from talweg.storage.checkpoints.base import Checkpoint, LazyTensor
from talweg.storage.checkpoints.formats import Source, open_checkpoint
from talweg.storage.checkpoints.names import format_names, map_unwrapped_names

_ADAPTER_SCALE_FIELDS = ("r", "lora_alpha", "alpha", "use_rslora", "rank_pattern", "alpha_pattern")
# For each model and each layout of names and shapes that Transformers was seen to only rename,
# the stored name of each of the model's tensors.
_renamings = weakref.WeakKeyDictionary[nn.Module, dict[Any, dict[str, str]]]()


def load_weights(
    model: nn.Module, source: Source, *, key: str | None = None, resize_adapter: bool = False
) -> None:
    """Copy a checkpoint into `model`, one tensor at a time. A mismatch raises before any change.

    With `resize_adapter`, the model's LoRA factors take the rank of the checkpoint's.
    """
    tensors = map_to_model(model, open_checkpoint(source, key=key), resize_adapter=resize_adapter)
    _assign_tensors(collect_model_tensors(model), tensors)


@contextmanager
def preserve_weights(model: nn.Module, names: Collection[str] | None = None) -> Iterator[None]:
    """Restore the model's parameters and buffers, or those in `names`, from a CPU copy on exit."""
    copies: dict[int, LazyTensor] = {}
    saved = {}
    for name, tensor in collect_model_tensors(model).items():
        if names is not None and name not in names:
            continue
        if id(tensor) not in copies:
            copies[id(tensor)] = LazyTensor.from_tensor(tensor.detach().to("cpu", copy=True))
        saved[name] = copies[id(tensor)]
    try:
        yield
    finally:
        _assign_tensors(collect_model_tensors(model), saved)


def read_state(model: nn.Module, source: Source, *, key: str | None = None) -> dict[str, Tensor]:
    """Return a checkpoint's tensors under the model's names, on the CPU. Do not modify them."""
    tensors = map_to_model(model, open_checkpoint(source, key=key))
    return {name: tensor.read() for name, tensor in tensors.items()}


def collect_model_tensors(model: nn.Module) -> dict[str, Tensor]:
    return {n: t for n, t in model.state_dict(keep_vars=True).items() if isinstance(t, Tensor)}


def select_model_weights(model: nn.Module, checkpoint: Checkpoint) -> Checkpoint:
    """Return `checkpoint`, or a view of all its sets if only that view matches the model."""
    if len(checkpoint.state_dict_keys) > 1 and not checkpoint.is_key_explicit:
        for candidate in checkpoint, checkpoint.select(None):
            with suppress(InputError):
                match_names(model, candidate)
                return candidate
    return checkpoint


def match_names(
    model: nn.Module, checkpoint: Checkpoint, *, resize_adapter: bool = False
) -> dict[str, str]:
    """Map each of the model's names to the checkpoint's name for the same tensor."""
    tensors = collect_model_tensors(model)
    model_names = map_unwrapped_names(tensors)
    stored_names = map_unwrapped_names(checkpoint.tensors)
    resizable: dict[str, int] = {}
    if checkpoint.adapter is not None:
        adapter_name, config = _get_model_adapter(model, checkpoint)
        model_names, stored_names = _normalize_adapter_names(
            adapter_name, model_names, stored_names
        )
        if resize_adapter and checkpoint.adapter["peft_type"] == "LORA":
            resizable = _find_rank_dimensions(model, checkpoint, adapter_name, model_names)
        elif field := _find_scale_mismatch(checkpoint, config):
            raise InputError(
                f"{checkpoint.name} has {field} = {checkpoint.adapter[field]}, but the model's "
                f"adapter has {getattr(config, field, None)}."
            )
    elif model_names.keys().isdisjoint(stored_names):
        stored_names = _find_submodule_names(model_names, stored_names, checkpoint.name)
    names = {model_names[name]: stored_names[name] for name in model_names if name in stored_names}
    # safetensors stores a tied weight under one of its names.
    stored_by_id = {id(tensors[name]): stored_name for name, stored_name in names.items()}
    for name in model_names.values():
        if name not in names and id(tensors[name]) in stored_by_id:
            names[name] = stored_by_id[id(tensors[name])]
    hint = "It must come from the same architecture."
    if missing := [name for name in model_names.values() if name not in names]:
        raise InputError(f"{checkpoint.name} lacks the model's {format_names(missing)}. {hint}")
    if unexpected := [stored_names[name] for name in stored_names if name not in model_names]:
        raise InputError(
            f"{checkpoint.name} has {format_names(unexpected)}, but the model does not. {hint}"
        )
    for name, stored_name in names.items():
        actual, expected = checkpoint.tensors[stored_name].shape, list(tensors[name].shape)
        if (dim := resizable.get(stored_name)) is not None:
            expected[dim] = actual[dim]
        if actual != tuple(expected):
            raise InputError(
                f"{checkpoint.name} has {stored_name!r} as {actual}, but the model has it as "
                f"{tuple(expected)}."
            )
    return names


def map_to_model(
    model: nn.Module, checkpoint: Checkpoint, *, resize_adapter: bool = False
) -> dict[str, LazyTensor]:
    """Return a checkpoint's lazy tensors under the model's names."""
    checkpoint = select_model_weights(model, checkpoint)
    try:
        names = match_names(model, checkpoint, resize_adapter=resize_adapter)
    except InputError:
        convert = _convert_with_transformers if checkpoint.adapter is None else _convert_with_peft
        if (tensors := convert(model, checkpoint)) is None:
            raise
        return tensors
    return {name: checkpoint.tensors[stored_name] for name, stored_name in names.items()}


def _convert_with_transformers(model: Any, checkpoint: Checkpoint) -> dict[str, LazyTensor] | None:
    """Transformers renames and fuses the tensors of some architectures as it loads them."""
    if not hasattr(model, "base_model_prefix") or hasattr(model, "peft_config"):
        return None
    stored_names = map_unwrapped_names(checkpoint.tensors)
    stored = {name: checkpoint.tensors[stored_name] for name, stored_name in stored_names.items()}
    layout = tuple(
        frozenset((name, tensor.shape) for name, tensor in tensors.items())
        for tensors in (stored, collect_model_tensors(model))
    )
    renamings = _renamings.setdefault(model, {})
    if layout not in renamings:
        # Transformers returns a tensor that needs neither conversion nor cast in the same memory.
        state = {name: _widen(tensor.read(), model.dtype) for name, tensor in stored.items()}
        names_by_view = {_describe_view(tensor): name for name, tensor in state.items()}
        options = {"config": model.config, "dtype": model.dtype, "output_loading_info": True}
        try:
            loaded, report = type(model).from_pretrained(None, state_dict=dict(state), **options)
        except (RuntimeError, ValueError):
            return None
        if any(report.values()):
            return None
        converted = loaded.state_dict()
        views = {name: _describe_view(tensor) for name, tensor in converted.items()}
        if len(names_by_view) < len(state) or set(views.values()) - names_by_view.keys():
            return {name: LazyTensor.from_tensor(tensor) for name, tensor in converted.items()}
        renamings[layout] = {name: names_by_view[view] for name, view in views.items()}
    return {name: stored[stored_name] for name, stored_name in renamings[layout].items()}


def _widen(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    is_narrower = tensor.is_floating_point() and tensor.itemsize < dtype.itemsize
    return tensor.to(dtype) if is_narrower else tensor


def _describe_view(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _convert_with_peft(model: Any, checkpoint: Checkpoint) -> dict[str, LazyTensor] | None:
    """Some PEFT methods save other names or tensors than their modules hold."""
    adapter_name, config = _get_model_adapter(model, checkpoint)
    if not hasattr(model, "peft_config") or _find_scale_mismatch(checkpoint, config):
        return None
    from peft import get_peft_model_state_dict, set_peft_model_state_dict

    options: dict[str, Any] = {"adapter_name": adapter_name}
    expected = get_peft_model_state_dict(model, save_embedding_layers=False, **options)
    shapes = {name: tensor.shape for name, tensor in checkpoint.tensors.items()}
    if {name: tuple(tensor.shape) for name, tensor in expected.items()} != shapes:
        return None
    state = {name: tensor.read().clone() for name, tensor in checkpoint.tensors.items()}
    names = {n for n in collect_model_tensors(model) if adapter_name in n.split(".") or n in shapes}
    with preserve_weights(model, names):
        set_peft_model_state_dict(model, state, **options)
        return {
            name: LazyTensor.from_tensor(tensor.detach().to("cpu", copy=True))
            for name, tensor in collect_model_tensors(model).items()
            if name in names
        }


def _find_submodule_names(
    model_names: dict[str, str], stored_names: dict[str, str], source: str
) -> dict[str, str]:
    """Return the names under the one prefix that matches the model, such as Lightning's `net`."""
    submodules: dict[str, dict[str, str]] = defaultdict(dict)
    for name, stored_name in stored_names.items():
        for dot in re.finditer(r"\.", name):
            submodules[name[: dot.start()]][name[dot.end() :]] = stored_name
    prefixes = [p for p, names in submodules.items() if names.keys() == model_names.keys()]
    if len(prefixes) > 1:
        raise InputError(
            f"{source} has this model under {format_names(prefixes)}. Select a weight set with "
            "--key (key= in Python), or build the module that contains them all."
        )
    return submodules[prefixes[0]] if prefixes else stored_names


def _get_model_adapter(model: nn.Module, checkpoint: Checkpoint) -> tuple[str, Any]:
    configs = next((m.peft_config for m in model.modules() if hasattr(m, "peft_config")), None)
    if not isinstance(configs, dict) or len(configs) != 1:
        raise InputError(f"{checkpoint.name} is an adapter: it needs a PEFT model that has one.")
    return next(iter(configs.items()))


def _find_scale_mismatch(checkpoint: Checkpoint, model_config: Any) -> str | None:
    stored_config: AdapterConfig = checkpoint.adapter or {}
    for field in filter(stored_config.__contains__, _ADAPTER_SCALE_FIELDS):
        if (stored_config[field] or None) != (getattr(model_config, field, None) or None):
            return field
    return None


def _normalize_adapter_names(
    adapter_name: str, model_names: dict[str, str], stored_names: dict[str, str]
) -> tuple[dict[str, str], dict[str, str]]:
    """An adapter covers part of a model, and PEFT omits the adapter's name from its file."""
    name_pattern = re.escape(adapter_name)
    omitted = re.compile(
        rf"^{re.escape(PEFT_PREFIX)}|(?<=lora_magnitude_vector)\.{name_pattern}\.weight$"
        rf"|\.(modules_to_save|{name_pattern})(?![^.])"
    )
    stored_names = {omitted.sub("", name): full for name, full in stored_names.items()}
    model_names = {
        omitted.sub("", name): full
        for name, full in model_names.items()
        if adapter_name in name.split(".") or omitted.sub("", name) in stored_names
    }
    return model_names, stored_names


def _find_rank_dimensions(
    model: nn.Module, checkpoint: Checkpoint, adapter_name: str, model_names: dict[str, str]
) -> dict[str, int]:
    """Return the rank's dimension in each stored factor, after checking each layer's scale."""
    dimensions: dict[str, int] = {}
    modules = {
        name.rpartition(".lora_")[0]: full.rpartition(".lora_")[0]
        for name, full in model_names.items()
    }
    for layer in find_lora_layers(checkpoint.tensors):
        if (module_name := modules.get(layer.name.removeprefix(PEFT_PREFIX))) is None:
            continue
        rank = checkpoint.tensors[layer.down].shape[0]
        stored = compute_lora_scale(checkpoint.adapter or {}, layer.name, rank)
        module: Any = model.get_submodule(module_name)
        # The scale of fused experts uses the rank of one expert, and those are never resized.
        stored *= getattr(module, "num_experts", 1)
        if not math.isclose(stored, expected := module.scaling[adapter_name]):
            raise InputError(
                f"{checkpoint.name} scales {layer.name!r} by {stored:g} (lora_alpha over r), but "
                f"the model's adapter scales it by {expected:g}."
            )
        dimensions |= {layer.down: 0, layer.up: 1}
    return dimensions


@torch.no_grad()
def _assign_tensors(targets: Mapping[str, Tensor], values: Mapping[str, LazyTensor]) -> None:
    assigned = set()
    for name, value in values.items():
        target = targets[name]
        if (id(target), value) in assigned:
            continue
        assigned.add((id(target), value))
        if value.shape == target.shape:
            target.copy_(value.read())
        else:
            target.data = value.read().to(target, copy=True)
