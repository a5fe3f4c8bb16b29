"""Reading a data loader without advancing it."""

import collections
import copy
import itertools
import random
import types
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from talweg.objective.rng import preserve_rng_state
from talweg.objective.snapshot import GENERATOR_TYPES

# A longer list holds examples or indices, and not transforms or datasets.
_MAX_SEARCHED_ITEMS = 256
_MAX_DEPTH = 12
_COMPONENT_NAMES = frozenset({"dataset", "sampler", "batch_sampler", "loader", "dataloader"})
_COPYABLE_ITERATORS: tuple[type, ...] = (
    type(iter([0])),
    type(iter((0,))),
    type(iter(range(0))),
    type(itertools.tee(())[0]),
)


@contextmanager
def preserve_loader_state(batches: Iterable[Any], seed: int = 0) -> Iterator[Iterable[Any]]:
    """Yield `batches` for one pass that a training loop over the same loader will not notice."""
    # Accelerate's wrapper would register this pass as the one that training is in.
    batches = getattr(batches, "base_dataloader", batches)
    if type(batches) in (list, tuple):
        yield batches
        return
    if not isinstance(batches, Iterator):
        batches = _LoaderCopier(seed).copy(batches, is_component=True)
    with preserve_rng_state(seed=seed):
        yield batches


class _LoaderCopier:
    """Copies a loader's positions and generators, and shares its examples.

    Restoring them afterwards would instead rewind a thread that reads the loader meanwhile.
    Components (loaders, samplers, datasets) are always copied, and other objects, such as
    transforms, only if they contain a generator.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._copies: dict[int, Any] = {}

    def copy(self, value: Any, depth: int = 0, *, is_component: bool = False) -> Any:
        if id(value) not in self._copies and depth < _MAX_DEPTH:
            self._copies[id(value)] = value  # For reference cycles.
            self._copies[id(value)] = self._create_copy(value, depth + 1, is_component)
        return self._copies.get(id(value), value)

    def _create_copy(self, value: Any, depth: int, is_component: bool) -> Any:
        if isinstance(value, GENERATOR_TYPES):
            return value if isinstance(value, random.SystemRandom) else copy.deepcopy(value)
        if type(value) in (list, tuple, dict) and len(value) <= _MAX_SEARCHED_ITEMS:
            items = list(value.values() if type(value) is dict else value)
            copies = [self.copy(item, depth) for item in items]
            if all(a is b for a, b in zip(items, copies, strict=True)):
                return value
            return type(value)(zip(value, copies, strict=True) if type(value) is dict else copies)
        if isinstance(value, types.MethodType):
            owner = self.copy(value.__self__, depth)
            return value if owner is value.__self__ else types.MethodType(value.__func__, owner)
        if not _is_plain_object(value):
            return value
        if is_component or isinstance(value, DataLoader | Dataset | Sampler):
            return self._copy_component(value, depth)
        # A queue, a lock or a connection must stay shared with the threads that use it.
        if callable(value) or hasattr(value, "__iter__") or hasattr(value, "__getitem__"):
            attributes = self.copy(vars(value), depth)
            if attributes is not vars(value):
                vars(result := object.__new__(type(value))).update(attributes)
                return result
        return value

    def _copy_component(self, component: Any, depth: int) -> Any:
        result = self._copies[id(component)] = object.__new__(type(component))
        for name, value in list(vars(component).items()):
            if name == "_iterator" and isinstance(component, DataLoader):
                # With persistent workers, a second pass would rewind the iterator that is in use.
                value = None
            elif isinstance(value, types.GeneratorType | itertools.cycle | itertools.count):
                # These cannot be copied. The component's branch retains what this pass reads.
                vars(component)[name], value = itertools.tee(value)
            elif (
                copied := self.copy(value, depth, is_component=name in _COMPONENT_NAMES)
            ) is value:
                value = _copy_position(value)
            else:
                value = copied
            if isinstance(value, torch.Generator) and not isinstance(component, Dataset):
                # It sets the order of the examples. A dataset's may define the examples.
                value.manual_seed(self._seed)
            vars(result)[name] = value
        return result


def _copy_position(value: Any) -> Any:
    """Copy an iterator, or a container that iteration may shuffle or consume in place."""
    if type(value) in (list, dict, set, collections.deque, *_COPYABLE_ITERATORS):
        return copy.copy(value)
    if type(value) is np.ndarray and value.ndim == 1 and value.dtype == np.int64:
        return value.copy()
    return value


def _is_plain_object(value: Any) -> bool:
    """Whether all its state is in `__dict__`, and deleting a copy releases no resource."""
    return (
        type(getattr(value, "__dict__", None)) is dict
        and not hasattr(type(value), "__del__")
        and not any(vars(base).get("__slots__") for base in type(value).__mro__)
        and not any("__new__" in vars(base) for base in type(value).__mro__[:-1])
    )
