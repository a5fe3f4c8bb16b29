"""Which parameters a curvature matrix is taken over, and their positions in its vectors."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from talweg._patching import patch_item
from talweg.distributed.shards import get_local_shard, is_sharded
from talweg.errors import InputError

ParameterLike = Tensor | nn.Module | str


@dataclass(frozen=True)
class ParameterRef:
    """An attribute of a module that holds a parameter. A tied parameter has several."""

    name: str
    module: nn.Module
    key: str

    @property
    def parameter(self) -> nn.Parameter:
        return self.module._parameters[self.key]  # type: ignore[return-value]

    @property
    def layer(self) -> str:
        owner = f".{self.name}".rpartition(".")[0].partition(".parametrizations.")[0]
        return owner.removeprefix(".") or self.key


def list_parameter_refs(model: nn.Module) -> list[ParameterRef]:
    return [
        ParameterRef(f"{prefix}.{key}".removeprefix("."), module, key)
        for prefix, module in model.named_modules()
        for key, parameter in module._parameters.items()
        if parameter is not None
    ]


class ParameterSubset:
    """The variables of a curvature matrix. Each is a group of references to one tensor."""

    def __init__(self, model: nn.Module, groups: Sequence[Sequence[ParameterRef]]) -> None:
        if not groups:
            raise InputError("There are no parameters to measure: none is trainable or selected.")
        self.model, self.groups = model, groups
        parameters = list(self.parameters.values())
        if any(p.is_complex() or not p.is_floating_point() for p in parameters):
            raise InputError(
                "Curvature needs real floating-point parameters. Select some with params=."
            )
        self.dimension = sum(p.numel() for p in parameters)
        # The remaining attributes describe this rank's shard of each parameter.
        self.shapes = [get_local_shard(p).shape for p in parameters]
        self.sizes = [shape.numel() for shape in self.shapes]
        self.size = sum(self.sizes)

    @classmethod
    def from_refs(cls, model: nn.Module, refs: Iterable[ParameterRef]) -> "ParameterSubset":
        return cls(model, list(_group_by_tensor(refs).values()))

    @classmethod
    def from_trainable(cls, model: nn.Module) -> "ParameterSubset":
        refs = list_parameter_refs(model)
        return cls.from_refs(model, (ref for ref in refs if ref.parameter.requires_grad))

    @classmethod
    def from_params(
        cls, model: nn.Module, params: ParameterLike | Iterable[ParameterLike]
    ) -> "ParameterSubset":
        groups = _group_by_tensor(list_parameter_refs(model))
        items = [params] if isinstance(params, Tensor | nn.Module | str) else params
        requested = dict.fromkeys(id(p) for item in items for p in _resolve_parameters(model, item))
        if requested.keys() - groups.keys():
            raise InputError("params= holds a tensor that is not one of the model's parameters.")
        return cls(model, [groups[key] for key in requested])

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        return {group[0].name: group[0].parameter for group in self.groups}

    @property
    def dtype(self) -> torch.dtype:
        is_double = any(p.dtype == torch.float64 for p in self.parameters.values())
        return torch.float64 if is_double else torch.float32

    @property
    def device(self) -> torch.device:
        return self.groups[0][0].parameter.device

    @property
    def layers(self) -> dict[str, slice]:
        offsets = [0, *itertools.accumulate(self.sizes)]
        spans = self._get_group_ranges().items()
        return {name: slice(offsets[span.start], offsets[span.stop]) for name, span in spans}

    def _get_group_ranges(self) -> dict[str, range]:
        layers: dict[str, range] = {}
        start = 0
        for name, run in itertools.groupby(group[0].layer for group in self.groups):
            stop = start + len(list(run))
            # A layer's parameters are not adjacent if params= lists them separately.
            layers[self.groups[start][0].name if name in layers else name] = range(start, stop)
            start = stop
        return layers

    def select_layer(self, layer: str) -> "ParameterSubset":
        indices = self._get_group_ranges()[layer]
        return ParameterSubset(self.model, [self.groups[index] for index in indices])

    def split(self, vector: Tensor) -> list[Tensor]:
        parts = vector.split(self.sizes)
        return [part.view(shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def split_to_devices(self, vector: Tensor) -> list[Tensor]:
        """As `split`, with each part on the device of its parameter."""
        pairs = zip(self.split(vector), self.groups, strict=True)
        return [part.to(group[0].parameter.device) for part, group in pairs]


@dataclass
class Accumulator:
    """Where a rule adds its term for one variable, so that autograd need not hold that term."""

    variable: Tensor
    buffer: Tensor | None = None
    scale: float = 1.0
    is_discarded: bool = False
    """Whether the current backward pass runs only to record its graph."""


class LeafParameters:
    """Substitutes for the model's parameters, of which only the variables require gradients.

    Differentiating them leaves the hooks, `.grad` and `requires_grad` of the originals unchanged.
    Variables have `dtype`. Other parameters keep their dtype and their storage.
    """

    def __init__(self, subset: ParameterSubset, dtype: torch.dtype) -> None:
        self.dtype, self.device = dtype, subset.device
        self.variables = [
            get_local_shard(p).to(dtype).requires_grad_() for p in subset.parameters.values()
        ]
        self.accumulators = {id(variable): Accumulator(variable) for variable in self.variables}
        pairs = zip(subset.groups, self.variables, strict=True)
        leaves = {ref: variable for group, variable in pairs for ref in group}
        for ref in list_parameter_refs(subset.model):
            # Quantised weights are subclasses that their layers must still recognise.
            is_plain = type(ref.parameter) is nn.Parameter or is_sharded(ref.parameter)
            if ref not in leaves and is_plain:
                leaves[ref] = get_local_shard(ref.parameter)
        self._by_ref = {ref: leaf for ref, leaf in leaves.items() if not is_sharded(ref.parameter)}
        self.by_id = {id(ref.parameter): leaf for ref, leaf in reversed(self._by_ref.items())}
        self.shards = {(r.module, r.key): leaves[r] for r in leaves.keys() - self._by_ref.keys()}
        """The substitutes of sharded parameters, which are gathered where they are used."""

    @contextmanager
    def install(self) -> Iterator[None]:
        with ExitStack() as stack:
            for ref, leaf in self._by_ref.items():
                stack.enter_context(patch_item(ref.module._parameters, ref.key, leaf))
            yield

    @contextmanager
    def accumulate_into(self, out: Sequence[Tensor], scale: float) -> Iterator[None]:
        """Let rules add `scale` times their terms for the variables directly to `out`."""
        for accumulator, buffer in zip(self.accumulators.values(), out, strict=True):
            is_local = buffer.device == accumulator.variable.device
            accumulator.buffer, accumulator.scale = buffer if is_local else None, scale
        try:
            yield
        finally:
            for accumulator in self.accumulators.values():
                accumulator.buffer = None

    @contextmanager
    def discard_gradients(self) -> Iterator[None]:
        """Let rules return placeholders for the variables' gradients."""
        for accumulator in self.accumulators.values():
            accumulator.is_discarded = True
        try:
            yield
        finally:
            for accumulator in self.accumulators.values():
                accumulator.is_discarded = False

    @contextmanager
    def substitute_values(self, values: Iterable[Tensor]) -> Iterator[None]:
        """Give the variables other storage, without writing to the model's."""
        originals = [variable.data for variable in self.variables]
        try:
            for variable, value in zip(self.variables, values, strict=True):
                variable.data = value
            yield
        finally:
            for variable, original in zip(self.variables, originals, strict=True):
                variable.data = original


def _group_by_tensor(refs: Iterable[ParameterRef]) -> dict[int, list[ParameterRef]]:
    groups: dict[int, list[ParameterRef]] = {}
    for ref in refs:
        groups.setdefault(id(ref.parameter), []).append(ref)
    return groups


def _resolve_parameters(model: nn.Module, item: ParameterLike) -> list[Tensor]:
    if isinstance(item, str):
        named = dict(model.named_parameters(remove_duplicate=False))
        modules = dict(model.named_modules(remove_duplicate=False))
        if item not in named and item not in modules:
            raise InputError(f"The model has no parameter or module named {item!r}.")
        item = named[item] if item in named else modules[item]
    return [item] if isinstance(item, Tensor) else [p for p in item.parameters() if p.requires_grad]
