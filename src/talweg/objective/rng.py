"""Seeded random numbers for a measurement, which leave the global generators' streams intact.

In a single-threaded process the global generators are seeded and then restored. That would make
a prefetch thread repeat its draws, so while other threads exist, the measuring thread's calls are
redirected to private generators and the global ones are not written.
"""

import functools
import random
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from talweg._torch_compat import EagerDispatchMode

# Functions that may draw random numbers. A false positive costs only time.
_RANDOM_FUNCTION_NAME = re.compile(
    "rand|dropout|bernoulli|normal_?$|uniform|multinomial|poisson|exponential|geometric|cauchy|"
    "gamma|dirichlet|binomial|gumbel|rrelu|fractional|attention|lstm|gru|rnn"
)


@contextmanager
def preserve_rng_state(*, seed: int, has_function_mode: bool = False) -> Iterator[None]:
    """Seed the random numbers of Python, NumPy and torch for the duration of the block.

    Each TorchFunctionMode slows every torch call, so a caller whose own mode already uses
    `call_with_thread_generator` passes `has_function_mode`.
    """
    with ExitStack() as stack:
        _seed_accelerators(stack, seed)
        if threading.active_count() == 1 and _thread_state.generators is None:
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            random.seed(seed)
            np.random.seed(seed)
            _seed_generator(stack, torch.default_generator, seed)
        else:
            stack.enter_context(_use_private_generators(seed))
            if not has_function_mode:
                stack.enter_context(_RandomFunctionMode())
        yield


def _seed_generator(stack: ExitStack, generator: torch.Generator, seed: int) -> None:
    stack.callback(generator.set_state, generator.get_state())
    generator.manual_seed(seed)


def _seed_accelerators(stack: ExitStack, seed: int) -> None:
    if torch.cuda.is_initialized():
        for generator in torch.cuda.default_generators:
            _seed_generator(stack, generator, seed)
    if torch.backends.mps.is_available():
        stack.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        torch.mps.manual_seed(seed)


class _PrivateGenerators:
    """Generators that produce the same streams as the global ones would under `seed`."""

    def __init__(self, seed: int, stack: ExitStack) -> None:
        self._seed, self._stack = seed, stack
        self.torch_generator: torch.Generator | None = torch.Generator().manual_seed(seed)

    @functools.cached_property
    def python_generator(self) -> random.Random:
        return random.Random(self._seed)

    @functools.cached_property
    def numpy_generator(self) -> np.random.RandomState:
        return np.random.RandomState(self._seed)

    def switch_to_default_generator(self) -> None:
        """Continue torch's stream on the default generator, which is restored on exit.

        Activation checkpointing saves that generator's state in order to replay dropout.
        """
        if self.torch_generator is not None:
            default = torch.default_generator
            self._stack.callback(default.set_state, default.get_state())
            default.set_state(self.torch_generator.get_state())
            self.torch_generator = None


class _ThreadState(threading.local):
    generators: _PrivateGenerators | None = None


_thread_state = _ThreadState()
# Threads that were seen to draw from Python's or NumPy's global generator during a measurement.
_drawing_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


@contextmanager
def _use_private_generators(seed: int) -> Iterator[None]:
    outer = _thread_state.generators
    with ExitStack() as stack:
        if outer is None:
            stack.enter_context(_redirect_global_functions())
        stack.enter_context(_undo_unredirected_draws())
        stack.callback(setattr, _thread_state, "generators", outer)
        _thread_state.generators = _PrivateGenerators(seed, stack)
        yield


def _wrap_generator_method(generator_name: str, name: str, original: Any) -> Callable[..., Any]:
    def call_for_thread(*args: Any, **kwargs: Any) -> Any:
        if _thread_state.generators is None:
            _drawing_threads.add(threading.current_thread())
            return original(*args, **kwargs)
        return getattr(getattr(_thread_state.generators, generator_name), name)(*args, **kwargs)

    return call_for_thread


def _wrap_torch_state_function(name: str, original: Any) -> Callable[..., Any]:
    def call_for_thread(*args: Any, **kwargs: Any) -> Any:
        if _thread_state.generators is not None:
            _thread_state.generators.switch_to_default_generator()
        return original(*args, **kwargs)

    return call_for_thread


def _create_redirections() -> list[tuple[dict[str, Any], str, Any, Any]]:
    """Return (module namespace, name, original function, wrapper) for each redirected function."""
    state_functions = ["get_rng_state", "set_rng_state", "manual_seed"]
    targets: list[tuple[ModuleType, list[str], Callable[[str, Any], Any]]] = [
        (
            random,
            [name for name in random.__all__ if hasattr(random.Random, name)],
            functools.partial(_wrap_generator_method, "python_generator"),
        ),
        (
            np.random,
            [name for name in np.random.__all__ if hasattr(np.random.RandomState, name)],
            functools.partial(_wrap_generator_method, "numpy_generator"),
        ),
        (torch, state_functions, _wrap_torch_state_function),
        (torch.random, state_functions, _wrap_torch_state_function),
    ]
    return [
        (vars(module), name, getattr(module, name), wrap(name, getattr(module, name)))
        for module, names, wrap in targets
        for name in names
    ]


_REDIRECTIONS = _create_redirections()
_get_python_state, _set_python_state = random.getstate, random.setstate
_get_numpy_state: Callable[[], Any] = np.random.get_state
_set_numpy_state = np.random.set_state


@contextmanager
def _redirect_global_functions() -> Iterator[None]:
    # A function that other code has replaced is left as it is.
    active = [entry for entry in _REDIRECTIONS if entry[0][entry[1]] is entry[2]]
    try:
        for namespace, name, _, wrapper in active:
            namespace[name] = wrapper
        yield
    finally:
        for namespace, name, original, _ in active:
            namespace[name] = original


@contextmanager
def _undo_unredirected_draws() -> Iterator[None]:
    """Undo draws through `from random import random`, unless another thread shares the stream."""
    python_state, numpy_state = _get_python_state(), _get_numpy_state()
    try:
        yield
    finally:
        if not any(thread.is_alive() for thread in _drawing_threads.copy()):
            if _get_python_state() != python_state:
                _set_python_state(python_state)
            if not all(map(np.array_equal, _get_numpy_state(), numpy_state)):
                _set_numpy_state(numpy_state)


@functools.lru_cache(maxsize=4096)
def _is_random_function(function: Any) -> bool:
    return bool(_RANDOM_FUNCTION_NAME.search(getattr(function, "__name__", "")))


def call_with_thread_generator(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call a torch function. Only random ones enter `_PrivateGeneratorMode`, which is slow."""
    if (
        _is_random_function(func)
        and _thread_state.generators is not None
        and kwargs.get("training", True)
        and _is_on_cpu(args, kwargs)
    ):
        with _PrivateGeneratorMode():
            return func(*args, **kwargs)
    return func(*args, **kwargs)


class _RandomFunctionMode(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return call_with_thread_generator(func, args, kwargs or {})


def _is_on_cpu(args: Any, kwargs: dict[str, Any]) -> bool:
    if (device := kwargs.get("device")) is not None:
        return torch.device(device).type == "cpu"
    return all(arg.is_cpu for arg in args if isinstance(arg, torch.Tensor))


class _PrivateGeneratorMode(EagerDispatchMode):
    """Passes `generator=` to ATen's random operators, which F.dropout and others cannot do."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, generators = kwargs or {}, _thread_state.generators
        if (
            generators is None
            or generators.torch_generator is None
            or torch.Tag.nondeterministic_seeded not in func.tags
            # It has that tag, but the fused CPU kernel does not support dropout.
            or "attention_for_cpu" in func.name()
            or any(isinstance(arg, torch.Generator) for arg in (*args, *kwargs.values()))
            or not _is_on_cpu(args, kwargs)
        ):
            return func(*args, **kwargs)
        try:
            return func.overloadpacket(*args, **kwargs | {"generator": generators.torch_generator})
        except RuntimeError:  # No overload takes a generator. Any other error is raised again.
            generators.switch_to_default_generator()
            return func(*args, **kwargs)
