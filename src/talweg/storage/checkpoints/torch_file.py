"""Files from `torch.save`: a zip archive of one pickle, and one record for each storage."""

import copy
import os
import sys
import zipfile
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from talweg.errors import InputError
from talweg.storage.checkpoints.base import (
    Checkpoint,
    LazyTensor,
    NoWeightsError,
    Replacements,
    map_file_range,
    view_as_bytes,
)
from talweg.storage.checkpoints.names import format_names
from talweg.storage.checkpoints.unpickler import Placeholder, RestrictedUnpickler, StoredTensor
from talweg.storage.checkpoints.weight_sets import find_weight_sets

_LEGACY_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
_WRITER_ALIGNMENT = 64


class TorchFile(Checkpoint):
    suffixes = (".pt", ".pth", ".bin", ".ckpt", ".tar")
    path: Path

    def __init__(self, path: Path) -> None:
        self.path = path
        self._archive = _Archive(path)
        self._tree, self._placeholder_names = self._archive.unpickle()
        super().__init__(str(path), weight_sets=find_weight_sets(self._tree, str(path)))

    @classmethod
    def write_tensors(cls, output_path: Path, tensors: Mapping[str, LazyTensor]) -> None:
        torch.save({name: tensor.read() for name, tensor in tensors.items()}, output_path)

    def write_with_replacements(self, output_path: Path, replacements: Replacements) -> None:
        # Where sets share a storage, the first patch is kept, so the selected set goes first.
        keys = sorted(self._stored_sets, key=lambda key: key != self.key)
        replaced = {
            stored: replacements[stored]
            for key in keys
            for stored in self._stored_sets[key].tensors.values()
            if isinstance(stored, StoredTensor) and stored in replacements
        }
        if any(stored.shape != tensor.shape for stored, tensor in replaced.items()):
            self._write_new_pickle(output_path, replacements)
            return
        # The pickle is copied, which preserves tied weights, strides and all other objects.
        patches: dict[str, dict[object, tuple[StoredTensor, LazyTensor]]] = defaultdict(dict)
        for stored, tensor in replaced.items():
            layout = stored.storage_offset, stored.shape, stored.stride
            patches[stored.record].setdefault(layout, (stored, tensor))
        writer = torch.PyTorchFileWriter(str(output_path))
        try:
            for record in self._archive.record_sizes:
                data = self._patch_record(record, list(patches[record].values()))
                start, size = int(data.storage_offset()), len(data)
                writer.write_record(record, data.untyped_storage()[start : start + size], size)
        finally:
            # On a full disk, a writer that is closed by its destructor aborts the process.
            writer.write_end_of_file()

    def _patch_record(self, record: str, patches: list[tuple[StoredTensor, LazyTensor]]) -> Tensor:
        if record == ".storage_alignment":
            return _convert_bytes(str(_WRITER_ALIGNMENT).encode())
        # This is a private mapping or a copy, so modifying it leaves the file unchanged.
        data = self._archive.read_record(record)
        for stored, tensor in patches:
            view = stored.create_view(data)
            if view.is_contiguous() and view.nbytes == len(data):
                return view_as_bytes(tensor.read())
        for stored, tensor in patches:
            # An expanded tensor stores one slice of each dimension whose stride is zero.
            index = tuple(slice(None if stride else 1) for stride in stored.stride)
            stored.create_view(data)[index] = tensor.read()[index]
        return data

    def _write_new_pickle(self, output_path: Path, replacements: Replacements) -> None:
        if self._placeholder_names:
            raise InputError(
                f"The result has other shapes than {self.path}, whose "
                f"{format_names(sorted(self._placeholder_names))} cannot be pickled again. "
                "Write a .safetensors file instead."
            )
        tree = _map_tensors(self._tree, lambda stored: replacements.get(stored, stored).read(), {})
        torch.save(tree, output_path)


def load_torch_file(path: str | os.PathLike[str]) -> Any:
    """Return a file's tree with memory-mapped CPU tensors, and placeholders for other objects."""
    tree, _ = _Archive(Path(path)).unpickle()
    return _map_tensors(tree, lambda stored: stored.read(), {})


class _Archive:
    def __init__(self, path: Path) -> None:
        self._path = path
        _check_zip_signature(path)
        try:
            with zipfile.ZipFile(path) as archive:
                entries = {e.filename.partition("/")[2]: e for e in archive.infolist()}
            entries = {record: e for record, e in entries.items() if record and not e.is_dir()}
            reader: Any = torch.PyTorchFileReader(str(path))
            offsets = {record: reader.get_record_offset(record) for record in entries}
        except (zipfile.BadZipFile, RuntimeError) as error:
            reason = str(error).partition("\n")[0]
            raise InputError(f"{path} is truncated or damaged: {reason}") from None
        self._entries = entries
        self.record_sizes = {record: entry.file_size for record, entry in entries.items()}
        # An archive that another tool repacked has compressed or unaligned records.
        self._mappable_offsets = {
            record: offset
            for record, offset in offsets.items()
            if entries[record].compress_type == zipfile.ZIP_STORED and offset % 16 == 0
        }
        if "constants.pkl" in entries:
            raise InputError(f"{path} is TorchScript, which is code. Save its state_dict().")
        if "byteorder" in entries and self._read_bytes("byteorder") != sys.byteorder.encode():
            raise InputError(
                f"{path} is not {sys.byteorder}-endian. Convert it on this machine with "
                "torch.save(torch.load(path), new_path)."
            )

    def read_record(self, record: str) -> Tensor:
        if record in self._mappable_offsets:
            offset = self._mappable_offsets[record]
            return map_file_range(self._path, offset, self.record_sizes[record])
        try:
            with zipfile.ZipFile(self._path) as archive:
                return _convert_bytes(archive.read(self._entries[record]))
        except zipfile.BadZipFile as error:
            raise InputError(f"{self._path} is truncated or damaged: {error}") from None

    def unpickle(self) -> tuple[Any, set[str]]:
        """Return the tree, and the names of the globals that it has placeholders for."""
        try:
            unpickler = RestrictedUnpickler(
                self._read_bytes("data.pkl"), self._path, self.record_sizes, self.read_record
            )
            return unpickler.load(), unpickler.placeholder_names
        except (InputError, OSError):
            raise
        except Exception as error:  # A damaged pickle can raise any exception.
            raise InputError(
                f"{self._path} is truncated, damaged or not a checkpoint: {error!r}."
            ) from None

    def _read_bytes(self, record: str) -> bytes:
        return self.read_record(record).numpy().tobytes()


def _check_zip_signature(path: Path) -> None:
    with path.open("rb") as file:
        header = file.read(32)
    if _LEGACY_MAGIC in header:
        raise InputError(
            f"{path} is in the legacy non-zip format of torch before 1.6, which cannot be loaded "
            f"safely. If you trust it, convert it: torch.save(torch.load({str(path)!r}, "
            "map_location='cpu', weights_only=False), 'converted.pt')"
        )
    if not header.startswith(b"PK"):
        raise NoWeightsError(f"{path} is truncated, damaged or not a checkpoint.")


def _convert_bytes(content: bytes) -> Tensor:
    if not content:
        return torch.empty(0, dtype=torch.uint8)
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def _map_tensors(node: Any, convert: Callable[[LazyTensor], Tensor], memo: dict[int, Any]) -> Any:
    """Copy a tree with its tensors converted. `memo` preserves shared and cyclic references."""
    if id(node) in memo:
        return memo[id(node)]
    if isinstance(node, LazyTensor):
        memo[id(node)] = convert(node)
    elif type(node) is tuple:
        return tuple(_map_tensors(value, convert, memo) for value in node)
    elif isinstance(node, dict | list):
        mapped = memo[id(node)] = {} if isinstance(node, Placeholder) else copy.copy(node)
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            mapped[key] = _map_tensors(value, convert, memo)
    return memo.get(id(node), node)
