"""Directories from `torch.distributed.checkpoint`, read without a process group."""

import dataclasses
import io
import pickle
import shutil
from collections import defaultdict
from functools import cache, partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import torch
from torch import Tensor

from talweg.errors import InputError
from talweg.storage.checkpoints.base import (
    Checkpoint,
    LazyTensor,
    Replacements,
    map_file_range,
    resolve_indexed_file,
)
from talweg.storage.checkpoints.safetensors_file import read_safetensors_header
from talweg.storage.checkpoints.unpickler import create_code_execution_error
from talweg.storage.checkpoints.weight_sets import find_weight_sets

_INDEX_NAME = ".metadata"
# With `use_collectives=False`, each rank writes its own index.
_RANK_INDEX_NAME = "__{}.metadata"
_INDEX_GLOBALS = {
    "torch.distributed.checkpoint.metadata": {
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, v in vars(torch).items() if isinstance(v, torch.dtype))},
}
_PATH_CLASSES = {"PosixPath": PurePosixPath, "WindowsPath": PureWindowsPath}


class _IndexUnpickler(pickle.Unpickler):
    """torch reads the index with plain pickle, which would run whatever it names."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.BytesIO(path.read_bytes()))
        self._path = path

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name.removeprefix("Pure") in _PATH_CLASSES:
            return _PATH_CLASSES[name.removeprefix("Pure")]
        if name not in _INDEX_GLOBALS.get(module, ()):
            raise create_code_execution_error(self._path, f"{module}.{name}")
        return super().find_class(module, name)


class DistributedDirectory(Checkpoint):
    path: Path

    def __init__(self, path: Path) -> None:
        self.path = path
        self._read_safetensors_header = cache(read_safetensors_header)
        index_paths = [path / _INDEX_NAME]
        if not index_paths[0].is_file():
            index_paths = sorted(path.glob(_RANK_INDEX_NAME.format("*")))
        self._indexes = {}
        # Each tensor's chunks, by offset: their slices and their locations in the files.
        self._chunks: dict[str, dict[Any, tuple[Any, Any]]] = defaultdict(dict)
        self._stored: dict[str, LazyTensor] = {}
        tree: dict[Any, Any] = {}
        for index_path in index_paths:
            try:
                index = self._indexes[index_path.name] = _IndexUnpickler(index_path).load()
                self._add_index(index, tree)
            except (pickle.UnpicklingError, EOFError, AttributeError) as error:
                raise InputError(f"{index_path} is truncated or damaged: {error}") from None
        super().__init__(str(path), weight_sets=find_weight_sets(tree, str(path)))

    @classmethod
    def matches(cls, path: Path) -> bool:
        return any((path / name).is_file() for name in (_INDEX_NAME, _RANK_INDEX_NAME.format(0)))

    def _add_index(self, index: Any, tree: dict[Any, Any]) -> None:
        """Record the chunks, and restore in `tree` the nesting that torch flattened."""
        slices = {}
        for name, entry in index.state_dict_metadata.items():
            if hasattr(entry, "size"):
                read = partial(self._read_tensor, name)
                tensor = LazyTensor(tuple(entry.size), entry.properties.dtype, read)
                self._stored.setdefault(name, tensor)
                for chunk in entry.chunks:
                    ranges = zip(chunk.offsets, chunk.sizes, strict=True)
                    slices[name, chunk.offsets] = tuple(slice(i, i + n) for i, n in ranges)
            *parents, leaf = (index.planner_data or {}).get(name, (name,))
            node = tree
            for parent in parents:
                node = node.setdefault(parent, {})
            node[leaf] = self._stored.get(name)
        for item, location in index.storage_data.items():
            file = resolve_indexed_file(self.path, location.relative_path)
            if file.stat().st_size < location.offset + location.length:
                raise InputError(f"{file} is truncated: {item.fqn!r} extends past its end.")
            if item.fqn in self._stored:
                chunk = slices[item.fqn, item.offset], location
                self._chunks[item.fqn].setdefault(item.offset, chunk)

    def _read_bytes(self, location: Any) -> memoryview:
        file = self.path / location.relative_path
        return map_file_range(file, location.offset, location.length).numpy().data

    def _is_safetensors(self, location: Any) -> bool:
        """With `SerializationFormat.SAFETENSORS`, each location is the start of the header."""
        with (self.path / location.relative_path).open("rb") as file:
            file.seek(location.offset + 8)
            return file.read(2) == b'{"'

    def _read_chunk(self, name: str, location: Any) -> Tensor:
        file = self.path / location.relative_path
        try:
            if self._is_safetensors(location):
                return self._read_safetensors_header(file, location.offset).tensors[name].read()
            content = io.BytesIO(self._read_bytes(location))
            return torch.load(content, "cpu", weights_only=True, mmap=False).detach()
        except (pickle.UnpicklingError, RuntimeError, ValueError, KeyError):
            raise InputError(
                f"{file} does not have {name!r} as a plain tensor: it is damaged, is compressed, "
                "or would run code."
            ) from None

    def _read_tensor(self, name: str) -> Tensor:
        tensor = torch.empty(self._stored[name].shape, dtype=self._stored[name].dtype)
        element_count = 0
        for slices, location in self._chunks[name].values():
            chunk = tensor[slices] = self._read_chunk(name, location)
            element_count += chunk.numel()
        if element_count < tensor.numel():
            raise InputError(f"{self.path} is incomplete: it lacks a shard of {name!r}.")
        return tensor

    def write_with_replacements(self, output_path: Path, replacements: Replacements) -> None:
        if any(replacements.get(t, t).shape != t.shape for t in self._stored.values()):
            raise InputError(
                f"The result has other shapes than {self.path}. Write a .safetensors file instead."
            )
        # Lightning stores its hyperparameters in a file beside the shards.
        ignore = shutil.ignore_patterns("*.distcp", f"*{_INDEX_NAME}")
        shutil.copytree(self.path, output_path, ignore=ignore)
        for number, (index_name, index) in enumerate(self._indexes.items()):
            locations = self._write_items(output_path / f"__{number}_0.distcp", index, replacements)
            updated_index = dataclasses.replace(index, storage_data=locations)
            (output_path / index_name).write_bytes(pickle.dumps(updated_index))

    def _write_items(self, path: Path, index: Any, replacements: Replacements) -> dict[Any, Any]:
        """Write the items of one index to one file, and return their new locations."""
        items = defaultdict(list)
        for item, location in index.storage_data.items():
            items[item.fqn].append((item, location))
        locations = {}
        with path.open("wb") as file:
            for name, chunks in items.items():
                stored = self._stored.get(name)
                tensor = replacements[stored].read() if stored and stored in replacements else None
                for item, location in chunks:
                    start = file.tell()
                    if tensor is not None:
                        slices, _ = self._chunks[name][item.offset]
                        torch.save(tensor[slices].clone(), file)
                    elif stored is not None and self._is_safetensors(location):
                        # `dcp.load` reads only chunks from `torch.save`.
                        torch.save(self._read_chunk(name, location), file)
                    else:
                        file.write(self._read_bytes(location))
                    locations[item] = dataclasses.replace(
                        location, relative_path=path.name, offset=start, length=file.tell() - start
                    )
        return locations
