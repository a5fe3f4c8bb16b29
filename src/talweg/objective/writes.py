"""An undo log for in-place writes to tensors that are too large to copy in advance."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from talweg.objective.rng import call_with_thread_generator

_IN_PLACE_OPERATORS = frozenset(
    f"__i{name}__"
    for name in (
        "add",
        "sub",
        "mul",
        "div",
        "truediv",
        "floordiv",
        "mod",
        "pow",
        "and",
        "or",
        "xor",
    )
) | {"__setitem__"}


@functools.lru_cache(maxsize=4096)
def _is_in_place(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    if name.endswith("__"):
        return name in _IN_PLACE_OPERATORS or name == "__set__"
    return name.endswith("_")


def _get_storage_address(value: Any) -> int:
    """Return 0 for anything but a plain dense tensor with memory of its own."""
    if type(value) not in (Tensor, nn.Parameter):
        return 0
    try:
        return value.untyped_storage().data_ptr()
    except RuntimeError:  # Sparse tensors and those of torch.vmap have no storage.
        return 0


class UndoLogMode(TorchFunctionMode):
    """Saves the region that an in-place call is about to overwrite, and restores it on exit.

    Tensors are matched by storage, so writes through `.data`, `.detach()` and views are seen.
    `get_protected` is called at the first write.
    """

    def __init__(self, get_protected: Callable[[], Iterable[Any]]) -> None:
        super().__init__()
        self._get_protected = get_protected
        self._undo_log: list[Callable[[], object]] = []
        self._written_addresses: set[int] = set()

    @functools.cached_property
    def _protected_addresses(self) -> set[int]:
        return set(map(_get_storage_address, self._get_protected())) - {0}

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        while self._undo_log:
            self._undo_log.pop()()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Two thirds of all calls read an attribute, such as a shape.
        if func.__name__ == "__get__":
            return func(*args)
        kwargs = kwargs or {}
        if _is_in_place(func) or kwargs.get("inplace"):
            return self._write(func, args, kwargs)
        if "out" in kwargs:
            self._save_values(kwargs["out"])
        elif kwargs.get("max_norm") is not None and len(args) > 1:
            # F.embedding renormalises the rows that it looks up.
            self._save_values(args[1])
        if self._written_addresses:
            args = self._copy_written(args, args)
        return call_with_thread_generator(func, args, kwargs)

    def _write(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # The functions of nn.init pass their tensor by keyword.
        target = args[0] if args else kwargs.get("tensor")
        if func.__name__ in ("__set__", "requires_grad_"):
            name = func.__self__.__name__ if func.__name__ == "__set__" else "requires_grad"
            # Autograd sets other attributes while it holds a lock on the tensor.
            if name in ("data", "requires_grad") and self._is_protected(target):
                self._undo_log.append(
                    functools.partial(setattr, target, name, getattr(target, name))
                )
                if name == "data" and (address := _get_storage_address(args[1])):
                    self._written_addresses.add(address)
                    self._protected_addresses.add(address)
            return call_with_thread_generator(func, args, kwargs)
        is_saved = self._save_values(target)
        if not self._written_addresses or not args:
            return call_with_thread_generator(func, args, kwargs)
        operands = self._copy_written(args[1:], args)
        if is_saved and isinstance(target, Tensor) and not torch.is_grad_enabled():
            # Through `.data`, so that the version counter does not invalidate existing graphs.
            result = call_with_thread_generator(func, (alias := target.data, *operands), kwargs)
            return target if result is alias else result
        return call_with_thread_generator(func, (target, *operands), kwargs)

    def _is_protected(self, value: Any) -> bool:
        return (
            type(value) in (Tensor, nn.Parameter)
            and _get_storage_address(value) in self._protected_addresses
        )

    def _save_values(self, target: Any) -> bool:
        targets = target if isinstance(target, list | tuple) else [target]
        protected = [tensor.data for tensor in targets if self._is_protected(tensor)]
        for tensor in protected:
            self._undo_log.append(functools.partial(tensor.copy_, tensor.clone()))
            self._written_addresses.add(_get_storage_address(tensor))
        return bool(protected)

    def _copy_written(self, operands: Any, args: Any) -> Any:
        """Give autograd copies of overwritten tensors, because its graph outlives the undo."""
        if not torch.is_grad_enabled() or not any(
            isinstance(arg, Tensor) and arg.requires_grad for arg in args
        ):
            return operands
        return [
            arg.clone() if _get_storage_address(arg) in self._written_addresses else arg
            for arg in operands
        ]
