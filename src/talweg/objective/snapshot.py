"""Undoing what a forward pass writes into a model, a loss and the objects that they hold."""

import functools
import operator
import random
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from talweg.objective.writes import UndoLogMode

GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)

# Buffers up to this size are replaced by copies, which also covers native kernels that update
# them, as batch_norm does. Larger ones, such as quantised weights, rely on the undo log.
_MAX_COPIED_BYTES = 1 << 18
# A longer container is data, such as a vocabulary, and is not searched for tensors.
_MAX_SEARCHED_ITEMS = 1024
_IMMUTABLE_TYPES = frozenset({bool, int, float, str, type(None), torch.dtype, torch.device})
_CONTAINER_TYPES = frozenset({dict, OrderedDict, set, list})
_NUMERICAL_TYPES = (Tensor, np.ndarray, *GENERATOR_TYPES)


@contextmanager
def preserve_module_state(model: nn.Module, *functions: Any) -> Iterator[None]:
    """Discard writes to `model`, and to the state that `functions`, such as a loss, refer to."""
    snapshot = _Snapshot()
    try:
        snapshot.save(model)
        for function in functions:
            snapshot.save_callable(function)
        with UndoLogMode(snapshot.get_tensors):
            yield
    finally:
        snapshot.restore()


class _Snapshot:
    def __init__(self) -> None:
        self._visited: set[int] = set()
        self._tensors: list[Tensor] = []
        self._parameter_dicts: list[dict[str, Any]] = []
        # Most of a module's attributes are empty hook registries, so these have a fast path.
        self._empty_containers: list[Any] = []
        self._dicts: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        self._undo_log: list[Callable[[], object]] = []

    def get_tensors(self) -> list[Tensor]:
        """Return the saved tensors, and any substitute parameters installed since."""
        return self._tensors + [p for named in self._parameter_dicts for p in named.values()]

    def restore(self) -> None:
        for container in filter(None, self._empty_containers):
            container.clear()
        for current, saved in self._dicts:
            current.update(saved)
            if len(current) != len(saved):
                for key in current.keys() - saved.keys():
                    del current[key]
        for undo in self._undo_log:
            undo()

    def save(self, value: Any) -> None:
        if id(value) in self._visited:
            return
        self._visited.add(id(value))
        if isinstance(value, Tensor):
            self._tensors.append(value)
        elif isinstance(value, nn.Module):
            self._save_module(value)
        elif isinstance(value, dict):
            # A subclass may forbid updates, as Transformers' ModelOutput does.
            if type(value) in (dict, OrderedDict, defaultdict):
                self._dicts.append((value, dict(value)))
            self._save_items(value.values())
        elif isinstance(value, list | deque | set):
            self._undo_log.append(functools.partial(_refill_container, value, list(value)))
            self._save_items(value)
        elif isinstance(value, tuple):
            self._save_items(value)
        elif isinstance(value, GENERATOR_TYPES):
            self._undo_log.append(_save_generator_state(value))
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and value.nbytes <= _MAX_COPIED_BYTES:
                self._undo_log.append(functools.partial(np.copyto, value, value.copy()))
        elif _has_numerical_state(value):
            self._save_attributes(vars(value))

    def save_callable(self, function: Any) -> None:
        """Save a callable object, or the modules and numerical state that a function refers to."""
        if isinstance(function, functools.partial):
            referents = [*function.args, *function.keywords.values()]
            self.save_callable(function.func)
        elif isinstance(function, types.MethodType):
            referents = [function.__self__]
        elif isinstance(function, types.FunctionType):
            referents = [] if function.__module__ == F.__name__ else _find_referents(function)
        else:
            referents = [function]
        for value in referents:
            # A list that a function appends to is the caller's output, and not training state.
            if not isinstance(value, dict | list | deque | set):
                self.save(value)

    def _save_items(self, values: Any) -> None:
        if len(values) <= _MAX_SEARCHED_ITEMS:
            for value in values:
                if type(value) not in _IMMUTABLE_TYPES:
                    self.save(value)

    def _save_module(self, module: nn.Module) -> None:
        if isinstance(module, nn.modules.lazy.LazyModuleMixin):
            return  # Its first forward pass changes its class, which cannot be undone.
        self._parameter_dicts.append(module._parameters)
        self._save_attributes(vars(module))
        self._substitute_copies(module._buffers)
        if len(module._modules) > _MAX_SEARCHED_ITEMS:
            for child in module.children():
                self.save(child)

    def _save_attributes(self, attributes: dict[str, Any]) -> None:
        self._dicts.append((attributes, attributes.copy()))
        has_tensors = False
        for value in attributes.values():
            kind = type(value)
            if kind in _CONTAINER_TYPES and not value:
                self._empty_containers.append(value)
            elif kind not in _IMMUTABLE_TYPES:
                has_tensors |= kind is Tensor
                self.save(value)
        if has_tensors:
            self._substitute_copies(attributes)

    @staticmethod
    def _substitute_copies(named: dict[str, Any]) -> None:
        for name, value in named.items():
            if type(value) is Tensor and not value.requires_grad:
                is_small = value.numel() * value.element_size() <= _MAX_COPIED_BYTES
                if is_small or name in ("running_mean", "running_var"):
                    named[name] = value.clone()


def _has_numerical_state(value: Any) -> bool:
    """Loggers, queues and the like are not restored, because other threads use them."""
    attributes = getattr(value, "__dict__", None)
    return (
        type(attributes) is dict
        and not isinstance(value, types.ModuleType)
        and not isinstance(value, torch.utils.data.Dataset | torch.utils.data.DataLoader)
        and any(isinstance(item, _NUMERICAL_TYPES) for item in list(attributes.values()))
    )


def _find_referents(function: types.FunctionType) -> list[Any]:
    """Return the globals, defaults and closure variables that `function` names."""
    namespace = function.__globals__
    referents = [namespace[name] for name in function.__code__.co_names if name in namespace]
    for cell in function.__closure__ or ():
        try:
            referents.append(cell.cell_contents)
        except ValueError:  # The variable has not been assigned yet.
            continue
    return [*referents, *(function.__defaults__ or ())]


def _refill_container(container: Any, items: list[Any]) -> None:
    # Another thread may be reading a container that the forward pass did not change.
    if len(container) == len(items) and all(map(operator.is_, container, items)):
        return
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(items)


def _save_generator_state(generator: Any) -> Callable[[], object]:
    """Return a function that restores the current state of `generator`."""
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return functools.partial(setattr, bits, "state", bits.state)
    if isinstance(generator, random.SystemRandom):
        return lambda: None
    if isinstance(generator, random.Random):
        return functools.partial(generator.setstate, generator.getstate())
    return functools.partial(generator.set_state, generator.get_state())
