"""A matvec recorded as a list of kernel calls on fixed buffers: a CUDA graph for the CPU.

On a small network, autograd's engine and its views take longer than the arithmetic. A tape has
neither, nor the calls that do not depend on the vector or do not reach the result.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from talweg._torch_compat import (
    EagerDispatchMode,
    find_out_variant,
    get_operator_kernel,
    is_mutating_operator,
)


class _Call(NamedTuple):
    operation: Any
    args: Any
    kwargs: dict[str, Any]
    result: Any
    read: set[int]
    written: set[int]
    """Addresses of storages. The tape keeps them all alive, so none is used twice."""


class _Recorder(EagerDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        if torch.Tag.inplace_view in func.tags:
            raise NotImplementedError(f"{func} changes the shape of a buffer.")
        result = func(*args, **kwargs)
        read, created = (
            _get_storage_addresses((*args, *kwargs.values())),
            _get_storage_addresses([result]),
        )
        written = created if is_mutating_operator(func) else created - read
        self.calls.append(_Call(func, args, kwargs, result, read, written))
        return result


def _get_storage_addresses(values: Iterable[Any]) -> set[int]:
    addresses = set()
    for value in values:
        if isinstance(value, Tensor):
            addresses.add(value.untyped_storage().data_ptr())
        elif isinstance(value, list | tuple):
            addresses |= _get_storage_addresses(value)
    return addresses


def record_tape(
    matvec: Callable[[Tensor], Tensor], input_buffer: Tensor
) -> tuple[Callable[[], None], Tensor]:
    """Return a replay function, and the output buffer that it recomputes from `input_buffer`."""
    with _Recorder() as recorder:
        result = matvec(input_buffer)
    steps = [_bind_call(call) for call in _prune_calls(recorder.calls, input_buffer, result)]

    def replay() -> None:
        with torch.inference_mode():
            for step in steps:
                step()

    return replay, result


def _prune_calls(calls: list[_Call], input_buffer: Tensor, result: Tensor) -> list[_Call]:
    dependent, known = _get_storage_addresses([input_buffer]), 0
    # A buffer that is overwritten no longer holds what an earlier call read, so it is recomputed.
    dependent.update(*(call.written for call in calls if is_mutating_operator(call.operation)))
    # Repeated, because a buffer of zeros turns out to vary only when something is added to it.
    while known < (known := len(dependent)):
        for call in calls:
            if not dependent.isdisjoint(call.read):
                if not isinstance(call.result, Tensor | tuple | list):
                    raise NotImplementedError(f"{call.operation} returns a Python scalar.")
                dependent |= call.written
    required, needed = _get_storage_addresses([result]), []
    for call in reversed(calls):
        if call.written & required & dependent:
            required |= call.read
            needed.append(call)
    return needed[::-1]


def _bind_call(call: _Call) -> Callable[[], Any]:
    run = functools.partial(get_operator_kernel(call.operation), *call.args, **call.kwargs)
    if is_mutating_operator(call.operation):
        return run
    if isinstance(call.result, Tensor) and (variant := find_out_variant(call.operation)):
        operation, name = variant
        return functools.partial(
            get_operator_kernel(operation), *call.args, **call.kwargs, **{name: call.result}
        )
    return lambda: _copy_results(call.result, run())


def _copy_results(buffers: Any, values: Any) -> None:
    if isinstance(buffers, Tensor):
        buffers.copy_(values)
    elif buffers is not None:
        for pair in zip(buffers, values, strict=True):
            _copy_results(*pair)
