"""What all formats share: sets of named tensors that are read on demand."""

import copy
import json
import mmap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor

from talweg.errors import InputError
from talweg.storage.checkpoints.names import format_names, map_unwrapped_names, select_default_key


class NoWeightsError(InputError):
    """A readable file contains no state dict."""


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """A tensor that uses no memory until `read()`, whose result must not be modified."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]
    is_sparse: bool = field(default=False, kw_only=True)

    @staticmethod
    def from_tensor(tensor: Tensor) -> "LazyTensor":
        is_sparse = tensor.layout != torch.strided
        return LazyTensor(
            tuple(tensor.shape), tensor.dtype, lambda: tensor.detach().cpu(), is_sparse=is_sparse
        )


# Maps a tensor of a checkpoint, by identity, to the tensor that is written instead.
Replacements = Mapping[LazyTensor, LazyTensor]


@dataclass(frozen=True)
class WeightSet:
    """One dictionary of tensors in a checkpoint, such as a model or its EMA copy."""

    tensors: dict[str, LazyTensor]
    kind: Literal["state_dict", "pickled_module", "auxiliary"] = "state_dict"
    """Auxiliary tensors, such as a loss history, show no sign of being a model's."""
    adapter: dict[str, Any] | None = None
    """A PEFT adapter's configuration."""
    adapter_path: Path | None = None
    """The path of that configuration, relative to the checkpoint's directory."""
    metadata: Mapping[str, str] | None = field(default=None, repr=False)
    """The metadata of a safetensors file."""


class Checkpoint:
    """Weight sets by key, of which `tensors` is the selected one.

    A subclass reads one format in `__init__(path)` and writes it in `write_with_replacements`.
    """

    #: The file name suffixes of a single-file format.
    suffixes: ClassVar[tuple[str, ...]] = ()
    path: Path | None = None
    #: Files that contain weights which can be neither replaced nor copied to an output.
    omitted_files: tuple[Path, ...] = ()

    def __init__(
        self,
        name: str,
        tensors: dict[str, LazyTensor] | None = None,
        *,
        weight_sets: dict[str, WeightSet] | None = None,
    ) -> None:
        self.name = name
        self.weight_sets = {"": WeightSet(tensors or {})} if weight_sets is None else weight_sets
        self._stored_sets = self.weight_sets
        kinds = {key: weight_set.kind for key, weight_set in self.weight_sets.items()}
        self.state_dict_keys = [key for key, kind in kinds.items() if kind == "state_dict"]
        if not self.state_dict_keys and "pickled_module" in kinds.values():
            key = next(key for key, kind in kinds.items() if kind == "pickled_module")
            subscripts = "".join(f"[{part!r}]" for part in key.split(".") if part)
            raise InputError(
                f"{name} is a pickled module, which would run code when loaded. If you trust it, "
                f"export its weights: torch.save(torch.load({name!r}, weights_only=False)"
                f"{subscripts}.state_dict(), 'weights.pt')"
            )
        if not kinds:
            raise NoWeightsError(f"{name} holds no weights: it has no dictionary of tensors.")
        self.state_dict_keys = self.state_dict_keys or list(kinds)
        #: Whether the user chose `key`.
        self.is_key_explicit = False
        self._set_key(select_default_key(self.state_dict_keys))

    @classmethod
    def matches(cls, path: Path) -> bool:
        """Whether `path` is in this format, judged without reading any file."""
        return path.suffix in cls.suffixes and not path.is_dir()

    @classmethod
    def write_tensors(cls, output_path: Path, tensors: Mapping[str, LazyTensor]) -> None:
        """Write a flat state dict. Formats with `suffixes` implement this."""
        raise NotImplementedError

    def write_with_replacements(self, output_path: Path, replacements: Replacements) -> None:
        """Write a copy of this checkpoint in which some tensors have other values."""
        raise NotImplementedError

    @property
    def tensors(self) -> dict[str, LazyTensor]:
        """The set under `key`; if that is None, all state dicts, with their keys as prefixes."""
        return self._tensors

    @tensors.setter
    def tensors(self, tensors: Mapping[str, LazyTensor]) -> None:
        updated = {key: dict(s.tensors) for key, s in self.weight_sets.items()}
        for name, (key, stored_name) in self._locations.items():
            updated[key][stored_name] = tensors[name]
        self.update_weight_sets(
            {key: replace(s, tensors=updated[key]) for key, s in self.weight_sets.items()}
        )

    @property
    def adapter(self) -> dict[str, Any] | None:
        """The PEFT configuration of the selected set."""
        return None if self.key is None else self.weight_sets[self.key].adapter

    def select(self, key: str | None) -> Self:
        """Return a view whose `tensors` are the set under `key`, or all state dicts for None."""
        if key is not None and key not in self.weight_sets:
            raise InputError(
                f"{self.name} has no weights under {key!r}, only under "
                f"{format_names(self.state_dict_keys)}."
            )
        view = copy.copy(self)
        view._set_key(key)
        return view

    def get_key(self, name: str) -> str:
        """Return the key of the set that `tensors[name]` belongs to."""
        return self._locations[name][0]

    def update_weight_sets(self, weight_sets: Mapping[str, WeightSet]) -> None:
        self.weight_sets = {**self.weight_sets, **weight_sets}
        self._set_key(self.key)

    def map_replacements(self, weight_sets: Mapping[str, WeightSet]) -> Replacements:
        """Pair the stored tensors with those of the same key and name that differ."""
        return {
            stored: tensor
            for key, weight_set in weight_sets.items()
            for name, tensor in weight_set.tensors.items()
            if tensor is not (stored := self._stored_sets[key].tensors[name])
        }

    def _set_key(self, key: str | None) -> None:
        self.key = key
        if key is not None:
            self._locations = {name: (key, name) for name in self.weight_sets[key].tensors}
        else:
            self._locations = {
                f"{prefix}.{name}" if prefix else name: (prefix, stored_name)
                for prefix in self.state_dict_keys
                for name, stored_name in map_unwrapped_names(
                    self.weight_sets[prefix].tensors
                ).items()
            }
        self._tensors = {
            name: self.weight_sets[prefix].tensors[stored_name]
            for name, (prefix, stored_name) in self._locations.items()
        }


def map_file_range(path: Path, offset: int, length: int) -> Tensor:
    """Return bytes of a file as a private mapping, which is released with the tensor."""
    if length == 0:
        return torch.empty(0, dtype=torch.uint8)
    padding = offset % mmap.ALLOCATIONGRANULARITY
    with path.open("rb") as file:
        mapping = mmap.mmap(
            file.fileno(), padding + length, offset=offset - padding, access=mmap.ACCESS_COPY
        )
    return torch.frombuffer(mapping, dtype=torch.uint8, offset=padding)


def view_as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.resolve_conj().contiguous()
    # A contiguous tensor of one element can still have a stride that `view` rejects.
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def resolve_indexed_file(directory: Path, name: str) -> Path:
    """Return the file that a checkpoint's index names, which must be in `directory`."""
    path = directory / name
    if Path(name).name != name or not path.is_file():
        raise InputError(f"{directory} is incomplete: its index names {name!r}, which is missing.")
    return path


def read_json_object(path: Path, required_key: str) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is truncated or damaged: {error}") from None
    if not isinstance(content, dict) or not content.get(required_key):
        raise InputError(f"{path} is damaged: it has no {required_key!r}.")
    return content
