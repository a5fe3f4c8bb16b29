"""safetensors files. The library validates them, but cannot write one tensor at a time."""

import json
import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from talweg.errors import InputError
from talweg.storage.checkpoints.base import (
    Checkpoint,
    LazyTensor,
    Replacements,
    WeightSet,
    map_file_range,
    view_as_bytes,
)

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    # The header counts 4-bit values, and torch counts pairs of them.
    "F4": torch.float4_e2m1fn_x2,
    "C64": torch.complex64,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_DTYPE_CODES = {dtype: code for code, dtype in _DTYPES.items()}


class SafetensorsFile(Checkpoint):
    suffixes = (".safetensors",)
    path: Path

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with safe_open(path, "numpy"):
                self._weight_set = read_safetensors_header(path)
        except SafetensorError as error:
            raise InputError(f"{path} is truncated or damaged: {error}") from None
        super().__init__(str(path), weight_sets={"": self._weight_set})

    @classmethod
    def write_tensors(cls, output_path: Path, tensors: Mapping[str, LazyTensor]) -> None:
        write_safetensors(output_path, tensors)

    def write_with_replacements(self, output_path: Path, replacements: Replacements) -> None:
        tensors = {name: replacements.get(t, t) for name, t in self._weight_set.tensors.items()}
        write_safetensors(output_path, tensors, self._weight_set.metadata)


def read_safetensors_header(path: Path, offset: int = 0) -> WeightSet:
    """Return the tensors of the safetensors data that starts at `offset` of a file."""
    with path.open("rb") as file:
        file.seek(offset)
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_offset = file.tell()
    metadata = header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        code, shape, (start, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
        if code not in _DTYPES:
            raise InputError(f"{path} has {name!r} as {code}, which torch has no dtype for.")
        if code == "F4":
            shape[-1] //= 2
        read = partial(_read_tensor, path, data_offset + start, end - start, _DTYPES[code], shape)
        tensors[name] = LazyTensor(tuple(shape), _DTYPES[code], read)
    return WeightSet(tensors, metadata=metadata)


def _read_tensor(
    path: Path, offset: int, length: int, dtype: torch.dtype, shape: list[int]
) -> Tensor:
    return map_file_range(path, offset, length).view(dtype).view(shape)


def write_safetensors(
    output_path: Path, tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str] | None = None
) -> None:
    # Transformers requires "format". The widest dtypes go first, so that every tensor is aligned.
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    end = 0
    for name, tensor in ordered:
        if tensor.dtype not in _DTYPE_CODES:
            raise InputError(f"safetensors cannot store {name!r}, which is {tensor.dtype}.")
        if tensor.is_sparse:
            raise InputError(f"safetensors cannot store {name!r}, which is sparse.")
        start, end = end, end + math.prod(tensor.shape) * tensor.dtype.itemsize
        code, shape = _DTYPE_CODES[tensor.dtype], list(tensor.shape)
        if code == "F4":
            shape[-1] *= 2
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    with output_path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for _, tensor in ordered:
            file.write(view_as_bytes(tensor.read()).numpy().data)
