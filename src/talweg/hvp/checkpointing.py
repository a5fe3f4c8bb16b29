"""Recomputing layers in each HVP, so that a graph keeps only their inputs.

A layer is replayed from a record of its torch calls. Calling the module again would repeat its side
effects, such as appending to a key-value cache.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from talweg._pytree import collect_tensors, map_tensors
from talweg._torch_compat import get_version
from talweg.hvp.graph import find_custom_functions, iterate_nodes
from talweg.hvp.mode import DoubleBackwardMode
from talweg.hvp.rules.dispatcher import RuleDispatcher
from talweg.hvp.rules.recompute import Recompute


def find_layers(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost repeated blocks: the items of containers that have no such container."""
    for child in module.children():
        is_container = isinstance(child, nn.ModuleList | nn.Sequential)
        has_blocks = any(isinstance(each, nn.ModuleList) for each in child.modules())
        is_item = isinstance(module, nn.ModuleList | nn.Sequential)
        is_stage = is_container and all(next(each.children(), None) for each in child.children())
        if is_item and not is_stage and (isinstance(module, nn.ModuleList) or not has_blocks):
            yield child
        else:
            yield from find_layers(child)


@dataclass(frozen=True)
class _Slot:
    index: int


class _CallRecord:
    """The torch calls of one layer, as a function of the tensors that it read from outside."""

    def __init__(self, leaves: dict[int, Tensor], device: torch.device) -> None:
        self._leaves, self._device = leaves, device
        self._slots: dict[int, _Slot] = {}
        # Held while recording, so that no tensor reuses the id of another.
        self._tensors: list[Tensor] = []
        self._calls: list[tuple[Any, Any, bool, list[_Slot]]] = []
        self.externals: dict[_Slot, tuple[Tensor, int]] = {}
        self._rng_states = self._get_rng_states()

    def _get_rng_states(self) -> list[Tensor]:
        device_module = torch.get_device_module(self._device)
        is_cpu = self._device.type == "cpu"
        return [
            torch.get_rng_state(),
            *([] if is_cpu else [device_module.get_rng_state(self._device)]),
        ]

    def _add_slot(self, tensor: Tensor) -> _Slot:
        slot = self._slots[id(tensor)] = _Slot(len(self._tensors))
        self._tensors.append(tensor)
        return slot

    def get_slot(self, tensor: Tensor) -> _Slot:
        tensor = self._leaves.get(id(tensor), tensor)
        if id(tensor) not in self._slots:
            self.externals[self._add_slot(tensor)] = tensor, get_version(tensor)
        return self._slots[id(tensor)]

    def record(self, run: Callable[..., Any], func: Any, args: Any, kwargs: Any) -> Any:
        arguments = map_tensors(self.get_slot, (args, kwargs))
        result = run(func, args, kwargs)
        outputs = [self._add_slot(tensor) for tensor in collect_tensors(result)]
        if outputs or func is Tensor.__setitem__:
            self._calls.append((func, arguments, torch.is_grad_enabled(), outputs))
        return result

    def create_function(
        self, outputs: list[Tensor], isolate: Callable[[], AbstractContextManager[Any]]
    ) -> Callable[..., Tensor]:
        """Return a function from the externals that require gradients to the flattened outputs."""
        output_slots = [self.get_slot(tensor) for tensor in outputs]
        input_slots = [slot for slot, (tensor, _) in self.externals.items() if tensor.requires_grad]
        constants = {slot: pair for slot, pair in self.externals.items() if slot not in input_slots}
        calls, rng_states, device = self._calls, self._rng_states, self._device
        is_random = not all(map(torch.equal, rng_states, self._get_rng_states()))

        def replay(dispatch: Callable[..., Any], inputs: Iterable[Tensor]) -> Tensor:
            values = dict(zip(input_slots, inputs, strict=True))
            for slot, (tensor, version) in constants.items():
                # BatchNorm updates its running statistics without changing their version.
                is_mutable = tensor.ndim <= 1 or get_version(tensor) != version
                values[slot] = tensor.clone() if is_mutable else tensor
            with isolate() if is_random else nullcontext():
                if is_random:
                    torch.set_rng_state(rng_states[0])
                    for state in rng_states[1:]:
                        torch.get_device_module(device).set_rng_state(state, device)
                for func, arguments, is_grad_enabled, slots in calls:
                    args, kwargs = _fill_slots(arguments, values)
                    with nullcontext() if is_grad_enabled else torch.no_grad():
                        result = dispatch(func, args, kwargs)
                    values.update(zip(slots, collect_tensors(result), strict=True))
            return _flatten([values[slot] for slot in output_slots])

        return replay


def _fill_slots(argument: Any, values: dict[_Slot, Tensor]) -> Any:
    if type(argument) in (list, tuple):
        return type(argument)(_fill_slots(each, values) for each in argument)
    if isinstance(argument, dict):
        return {name: _fill_slots(each, values) for name, each in argument.items()}
    return values[argument] if isinstance(argument, _Slot) else argument


def _flatten(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat([t.flatten() for t in tensors])


@contextmanager
def recompute_layers(
    layers: Iterable[nn.Module],
    mode: DoubleBackwardMode,
    isolate: Callable[[], AbstractContextManager[Any]],
) -> Iterator[None]:
    """Replace the graph of each layer whose replay reproduces its output, and keep the others.

    `isolate` preserves the random state while a layer with dropout is replayed.
    """
    leaves, outer, use_bfloat16 = mode.leaves, mode.dispatcher, mode.use_bfloat16
    dispatcher = RuleDispatcher(leaves.accumulators, leaves.dtype)
    matmul_dtype, is_probe = (outer.matmul_dtype, outer.is_probe) if outer else (None, False)
    active: list[tuple[nn.Module, _CallRecord]] = []

    def start(module: nn.Module, args: Any) -> None:
        if not active and torch.is_grad_enabled():
            active.append((module, _CallRecord(leaves.by_id, leaves.device)))
            mode.recorder = active[0][1].record

    def finish(module: nn.Module, args: Any, output: Any) -> Any:
        if not active or active[0][0] is not module:
            return None
        mode.recorder = None
        with mode.suspend():
            return replace_graph(active.pop()[1], output)

    def replace_graph(record: _CallRecord, output: Any) -> Any:
        outputs = [tensor for tensor in collect_tensors(output) if tensor.requires_grad]
        replay = record.create_function(outputs, isolate)
        externals = [pair for pair in record.externals.values() if pair[0].requires_grad]
        inputs = [tensor for tensor, _ in externals]
        if (
            not outputs
            or any(get_version(tensor) != version for tensor, version in externals)
            or find_custom_functions(iterate_nodes(*outputs, stop_at=[t.grad_fn for t in inputs]))
        ):
            return None

        def run(*tensors: Tensor) -> Tensor:
            decisions = iter(()) if is_probe else None
            inner = RuleDispatcher({}, matmul_dtype, decisions) if matmul_dtype else None
            replay_mode = DoubleBackwardMode(leaves, inner, use_bfloat16=use_bfloat16)
            with replay_mode.autocast():
                return replay(replay_mode.dispatch, tensors)

        rule = Recompute(run)
        replayed, expected = dispatcher.apply(rule, *inputs), _flatten(outputs).detach()
        tolerance = 1e-2 if use_bfloat16 else torch.finfo(expected.dtype).eps ** 0.5
        if not (replayed.detach() - expected).norm() <= tolerance * expected.norm():
            return None
        parts = [replayed] if len(outputs) == 1 else replayed.split([t.numel() for t in outputs])
        pairs = zip(outputs, parts, strict=True)
        replacements = {id(old): new.view(old.shape).to(old.dtype, copy=True) for old, new in pairs}
        return map_tensors(lambda tensor: replacements.get(id(tensor), tensor), output)

    with ExitStack() as stack:
        for layer in dict.fromkeys(layers):
            stack.enter_context(layer.register_forward_pre_hook(start))
            stack.enter_context(layer.register_forward_hook(finish, prepend=True))
        yield
