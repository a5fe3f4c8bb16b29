"""Finding the weight sets in the nested containers that a checkpoint stores."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from talweg.errors import InputError
from talweg.storage.checkpoints.base import LazyTensor, WeightSet
from talweg.storage.checkpoints.names import CONVENTIONAL_KEYS
from talweg.storage.checkpoints.unpickler import Placeholder, StoredTensor, UnsupportedTensor

# The states of talweg's own callbacks are running sums that must match their counters.
_TRAINING_STATE_KEY = re.compile(r"optim.*|talweg\..*|.*_extra_state")
_OPTIMIZER_ENTRIES = ("param_groups", "exp_avg", "momentum_buffer", "square_avg")


def find_weight_sets(tree: Any, source: str) -> dict[str, WeightSet]:
    """Return each container of tensors in `tree` by its dotted key, except for training state."""
    return dict(_walk_containers(tree, "", source, ()))


def _walk_containers(
    node: Any, key: str, source: str, ancestors: tuple[int, ...]
) -> Iterator[tuple[str, WeightSet]]:
    if id(node) in ancestors:
        return
    if _is_pickled_module(node):
        if tensors := _convert_tensors(dict(_walk_module(node, "", ()))):
            yield key, WeightSet(tensors, "pickled_module")
        return
    children = _get_children(node)
    if any(entry in children for entry in _OPTIMIZER_ENTRIES):
        return
    tensors = _convert_tensors(children)
    is_state_dict = _is_state_dict(node, key, children, tensors)
    for name, value in children.items():
        if isinstance(value, UnsupportedTensor) and (is_state_dict or key in CONVENTIONAL_KEYS):
            raise InputError(
                f"{source} has {name!r} as a {value.description}. Save it as a dense tensor."
            )
    if is_state_dict:
        yield key, WeightSet(tensors)
    elif any(tensor.shape and tensor.dtype.is_floating_point for tensor in tensors.values()):
        yield key, WeightSet(tensors, "auxiliary")
    for name, value in children.items():
        if isinstance(value, Mapping | list | tuple) and not _TRAINING_STATE_KEY.fullmatch(name):
            child_key = f"{key}.{name}" if key else name
            yield from _walk_containers(value, child_key, source, (*ancestors, id(node)))


def _get_children(node: Any) -> dict[str, Any]:
    if isinstance(node, list | tuple):
        return {str(index): value for index, value in enumerate(node)}
    if not isinstance(node, Mapping):
        return {}
    attributes = node.attributes if isinstance(node, Placeholder) else {}
    return {str(name): value for name, value in (*attributes.items(), *node.items())}


def _convert_tensors(children: Mapping[str, Any]) -> dict[str, LazyTensor]:
    return {
        name: LazyTensor.from_tensor(value) if isinstance(value, Tensor) else value
        for name, value in children.items()
        if isinstance(value, Tensor | LazyTensor)
    }


def _is_state_dict(
    node: Any, key: str, children: Mapping[str, Any], tensors: Mapping[str, LazyTensor]
) -> bool:
    """Distinguish weights from a loss history, a table of scores or a generator's state."""
    if not tensors:
        return False
    # `Module.state_dict` sets `_metadata`.
    if hasattr(node, "_metadata") or (
        key in ("", *CONVENTIONAL_KEYS) and len(tensors) == len(children)
    ):
        return True
    return any(
        name.endswith(("weight", "bias"))
        or isinstance(children[name], nn.Parameter)
        or (isinstance(tensor, StoredTensor) and tensor.is_parameter)
        or (len(tensor.shape) > 1 and (tensor.dtype.is_floating_point or tensor.dtype.itemsize < 2))
        for name, tensor in tensors.items()
    )


def _is_pickled_module(node: Any) -> bool:
    return isinstance(node, Placeholder) and {"_parameters", "_modules"} <= node.attributes.keys()


def _walk_module(
    module: Placeholder, prefix: str, ancestors: tuple[int, ...]
) -> Iterator[tuple[str, Any]]:
    for table in "_parameters", "_buffers", "_modules":
        for name, value in _get_children(module.attributes.get(table)).items():
            if not _is_pickled_module(value):
                yield prefix + name, value
            elif id(value) not in ancestors:
                yield from _walk_module(value, f"{prefix}{name}.", (*ancestors, id(module)))
