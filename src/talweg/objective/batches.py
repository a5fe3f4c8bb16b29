"""The supported batch structures, and how each is passed to a model."""

import copy
import inspect
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from talweg._pytree import collect_tensors, map_tensors
from talweg.errors import InputError

Forward = Callable[[Any, Any], Any]

TARGET_KEYS = ("labels", "label", "targets", "target", "y")
IGNORE_INDEX = -100

# Examples in a probe run: enough for BatchNorm to compute statistics, at a low cost.
PROBE_BATCH_SIZE = 4


def move_to_device(batch: Any, device: torch.device) -> Any:
    return map_tensors(lambda tensor: tensor.to(device), batch)


def get_model_device(model: nn.Module) -> torch.device:
    return next((p.device for p in model.parameters()), torch.device("cpu"))


def count_examples(*candidates: Any) -> int:
    """Return the leading size of the first tensor that is not a scalar."""
    return next((t.shape[0] for t in collect_tensors(candidates) if t.ndim), 1)


def take_first_examples(batch: Any, count: int) -> Any:
    """Return the first `count` examples, or `batch` itself if it has no example dimension."""
    lengths = {tensor.shape[:1] for tensor in collect_tensors(batch)}
    if len(lengths) != 1 or lengths == {()} or not isinstance(batch, list | tuple | Mapping):
        return batch
    return select_examples(batch, slice(count))


def select_examples(batch: Any, index: Tensor | slice) -> Any:
    return map_tensors(lambda tensor: tensor[index], batch)


def get_batch_signature(batch: Any) -> Hashable | None:
    """Return what batches must share to be concatenated, or None without an example dimension.

    A number or an object in a batch may describe the whole of it, as a token count does.
    """
    if not isinstance(batch, Tensor | list | tuple | Mapping):
        return None
    tensors: list[Tensor] = []
    others: list[Any] = []

    def describe_tensor(tensor: Tensor) -> Any:
        tensors.append(tensor)
        return tensor

    map_tensors(describe_tensor, batch, other=others.append)
    if (
        not all(other is None or isinstance(other, bool | str) for other in others)
        or not all(type(t) is Tensor and t.layout == torch.strided and t.ndim for t in tensors)
        or len({len(tensor) for tensor in tensors}) != 1
        or not len(tensors[0])
    ):
        return None
    keys = tuple(batch) if isinstance(batch, Mapping) else None
    return (
        type(batch),
        keys,
        tuple(others),
        tuple((t.shape[1:], t.dtype, t.device) for t in tensors),
    )


def concatenate_batches(batches: Sequence[Any]) -> Any:
    if len(batches) == 1:
        return batches[0]
    columns = zip(*map(collect_tensors, batches), strict=True)
    return map_tensors(lambda _: torch.cat(next(columns)), batches[0])


def split_batch(batch: Any, part_count: int) -> list[Any]:
    """Return at most `part_count` non-empty views whose sizes differ by at most one example."""
    batch_size = count_examples(batch)
    part_count = min(part_count, batch_size)
    bounds = [-(-index * batch_size // part_count) for index in range(part_count + 1)]
    return [select_examples(batch, slice(*pair)) for pair in itertools.pairwise(bounds)]


def _copy_to_device(batch: Any, device: torch.device) -> Any:
    """Return a copy that a forward pass may edit in place."""
    copies: dict[int, Tensor] = {}

    def copy_tensor(tensor: Tensor, device: torch.device = device) -> Tensor:
        if id(tensor) not in copies:
            # A caller may differentiate with respect to it, and autograd forbids editing it.
            copies[id(tensor)] = tensor.to(device, copy=not tensor.requires_grad)
        return copies[id(tensor)]

    def copy_other(value: Any) -> Any:
        if type(value) is np.ndarray:
            return value.copy()
        attributes = getattr(value, "__dict__", {})
        tensors = {name: item for name, item in attributes.items() if type(item) is Tensor}
        if tensors and not callable(value):
            value = copy.copy(value)
            vars(value).update(map_tensors(lambda t: copy_tensor(t, t.device), tensors))
        return value

    return map_tensors(copy_tensor, batch, other=copy_other)


def run_model(model: nn.Module, batch: Any, forward: Forward | None = None) -> tuple[Any, Any]:
    """Copy `batch` to the model's device and return (output, target). The target may be None."""
    batch = _copy_to_device(batch, get_model_device(model))
    if forward is not None:
        result = forward(model, batch)
        return result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if isinstance(batch, Tensor):
        return model(batch), None
    if isinstance(batch, Mapping):
        key = next((key for key in TARGET_KEYS if key in batch), None)
        if key is None:
            return model(**batch), None
        if _accepts_arguments(model, **batch):
            return model(**batch), batch[key]
        return model(**{name: value for name, value in batch.items() if name != key}), batch[key]
    if isinstance(batch, list | tuple) and batch:
        *inputs, target = batch if len(batch) > 1 else (*batch, None)
        return (_call_model(model, inputs[0]) if len(inputs) == 1 else model(*inputs)), target
    raise InputError(
        f"A batch is a {type(batch).__name__}, not an (input, target) pair or a mapping. Pass "
        "forward=, which returns (output, target). For a graph: "
        "forward=lambda model, graph: (model(graph.x, graph.edge_index), graph.y)."
    )


def _call_model(model: nn.Module, inputs: Any) -> Any:
    """Unpack `inputs` into the model's arguments, unless it takes them as one argument."""
    if isinstance(inputs, Mapping) and _accepts_arguments(model, **inputs):
        return model(**inputs)
    if type(inputs) in (list, tuple) and len(inputs) > 1 and _accepts_arguments(model, *inputs):
        return model(*inputs)
    return model(inputs)


def _accepts_arguments(model: nn.Module, /, *args: Any, **kwargs: Any) -> bool:
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError:
        return False
    return True
