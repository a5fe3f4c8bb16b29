"""Reading the pickle of a `torch.save` archive without importing or calling anything it names.

Tensors become lazy references. Every other class or function becomes an inert placeholder, so
the hyperparameters of any library can be stored beside the weights.
"""

import io
import pickle
import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from talweg.errors import InputError
from talweg.storage.checkpoints.base import LazyTensor

_STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "ComplexDoubleStorage": torch.complex128,
    "ComplexFloatStorage": torch.complex64,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "BoolStorage": torch.bool,
    # Quantised tensors are read as their integer codes. Other storages are bytes.
    "QInt8Storage": torch.int8,
    "QInt32Storage": torch.int32,
}
_LAYOUTS = {str(value): value for value in vars(torch).values() if isinstance(value, torch.layout)}
# Protocol 2 stores these modules under their Python 2 names.
_MODULE_ALIASES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_IMMUTABLE_GLOBALS: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "builtins.complex": complex,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    **{f"torch.{name}": v for name, v in vars(torch).items() if isinstance(v, torch.dtype)},
}
# Nothing is called here, but an output keeps the pickle and its users will load it. So a file is
# rejected if it calls anything but a class outside the standard library or one of these.
_DATA_CONSTRUCTORS = re.compile(
    r"""
    (argparse|array|collections|copyreg|datetime|decimal|enum|fractions|pathlib|uuid|zoneinfo)\..*
    | builtins\.(bool|bytearray|bytes|dict|float|getattr|int|list|range|slice|str|tuple)
    | functools\.partial | logging\.getLogger | random\.Random | re\._compile
    | types\.SimpleNamespace
    | numpy\.dtype | numpy\..*\.(_reconstruct|_mareconstruct|_frombuffer|scalar) | numpy\.random\..*
    | pandas\..*\.(_new_\w+|_unpickle_\w+|__pyx_unpickle_\w+)
    | pyarrow\.lib\.(_restore_array|chunked_array|py_buffer|type_for_alias)
    """,
    re.VERBOSE,
)


@dataclass(frozen=True, eq=False)
class StoredTensor(LazyTensor):
    """A strided view of one record of an archive."""

    record: str
    storage_offset: int
    stride: tuple[int, ...]
    is_parameter: bool = False

    def create_view(self, record_bytes: Tensor) -> Tensor:
        return _create_view(record_bytes, self.dtype, self.shape, self.stride, self.storage_offset)


@dataclass(frozen=True)
class UnsupportedTensor:
    """A tensor subclass, or a tensor without data."""

    description: str


class Placeholder(dict[Any, Any]):
    """An object whose class was not imported, with its items and attributes as plain data."""

    qualified_name: ClassVar[str]
    source: ClassVar[Path]
    attributes: dict[str, Any]

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        instance = super().__new__(cls)
        instance.attributes = {}
        return instance

    def __init__(self, *arguments: Any) -> None:
        """Only the REDUCE opcode, which calls the global, reaches this."""
        module, _, name = self.qualified_name.rpartition(".")
        is_class = name.lstrip("_")[:1].isupper()
        is_third_party = module.partition(".")[0] not in sys.stdlib_module_names
        if not (_DATA_CONSTRUCTORS.fullmatch(self.qualified_name) or (is_class and is_third_party)):
            raise create_code_execution_error(self.source, self.qualified_name)

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.attributes = state

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def append(self, value: Any) -> None:
        self[len(self)] = value

    def extend(self, values: Iterable[Any]) -> None:
        for value in values:
            self.append(value)

    add = append


class RestrictedUnpickler(pickle.Unpickler):
    """Builds the tree of one archive. `read_record` returns the bytes of a record."""

    def __init__(
        self,
        content: bytes,
        source: Path,
        record_sizes: Mapping[str, int],
        read_record: Callable[[str], Tensor],
    ) -> None:
        super().__init__(io.BytesIO(content), encoding="utf-8")
        self._source, self._record_sizes, self._read_record = source, record_sizes, read_record
        #: The globals that were replaced by placeholders, apart from storage types.
        self.placeholder_names: set[str] = set()

    def find_class(self, module: str, name: str) -> Any:
        qualified_name = f"{_MODULE_ALIASES.get(module, module)}.{name}"
        if qualified_name in _IMMUTABLE_GLOBALS:
            return _IMMUTABLE_GLOBALS[qualified_name]
        # Functions and classes are created anew, because a pickle can set their attributes.
        if qualified_name == "_codecs.encode":
            return lambda text, _: str.encode(text, "latin1")
        if qualified_name == "torch.serialization._get_layout":
            return lambda layout_name: _LAYOUTS[layout_name]
        if module in ("torch._utils", "torch._tensor") and name.startswith("_rebuild_"):
            return lambda *arguments: self._rebuild(name.removeprefix("_rebuild_"), arguments)
        if not name.endswith("Storage"):
            self.placeholder_names.add(qualified_name)
        namespace = {"qualified_name": qualified_name, "source": self._source}
        return type("Placeholder", (Placeholder,), namespace)

    def persistent_load(self, identifier: Any) -> tuple[str, torch.dtype]:
        _, storage_type, key, *_ = identifier
        type_name = storage_type.qualified_name.rpartition(".")[2]
        return f"data/{key}", _STORAGE_DTYPES.get(type_name, torch.uint8)

    def _rebuild(self, kind: str, arguments: tuple[Any, ...]) -> Any:
        match kind, arguments:
            case "parameter" | "parameter_with_state", (StoredTensor() as tensor, *_):
                return replace(tensor, is_parameter=True)
            case "parameter" | "parameter_with_state" | "device_tensor_from_cpu_tensor", _:
                return arguments[0]
            case "from_type_v2", (rebuild, _, base_arguments, _):
                return rebuild(*base_arguments)
            case "tensor_v2", ((record, dtype), offset, shape, stride, _, _, *flags) if not any(
                flags
            ):
                return self._create_tensor(record, dtype, offset, shape, stride)
            case "tensor_v3", ((record, _), offset, shape, stride, _, _, dtype):
                return self._create_tensor(record, dtype, offset, shape, stride)
            case "sparse_tensor", (layout, components):
                return _create_sparse_tensor(layout, components)
            case "tensor" | "qtensor", ((record, dtype), offset, shape, stride, *_):
                if kind == "qtensor":
                    self.placeholder_names.add("torch._utils._rebuild_qtensor")
                return self._create_tensor(record, dtype, offset, shape, stride)
        self.placeholder_names.add(f"torch._utils._rebuild_{kind}")
        description = "conjugated or negated view" if kind.startswith("tensor") else kind
        return UnsupportedTensor(description.replace("_", " "))

    def _create_tensor(
        self, record: str, dtype: torch.dtype, offset: int, shape: Any, stride: Any
    ) -> StoredTensor:
        shape, stride = tuple(map(int, shape)), tuple(map(int, stride))
        last_index = offset + sum((n - 1) * step for n, step in zip(shape, stride, strict=True))
        if all(shape) and (last_index + 1) * dtype.itemsize > self._record_sizes[record]:
            raise ValueError(f"a tensor of shape {shape} does not fit in record {record!r}")
        read = partial(_read_view, self._read_record, record, dtype, shape, stride, offset)
        return StoredTensor(shape, dtype, read, record, offset, stride)


def _create_sparse_tensor(layout: torch.layout, components: tuple[Any, ...]) -> LazyTensor:
    """`components` starts with the index tensors, then has the values and the shape."""
    *indices, values, shape = components[: 3 if layout == torch.sparse_coo else 4]

    def read() -> Tensor:
        arguments = [*(part.read() for part in (*indices, values)), shape]
        # Unchecked indices from a file would be read as offsets into memory.
        if layout == torch.sparse_coo:
            return torch.sparse_coo_tensor(*arguments, check_invariants=True)
        return torch.sparse_compressed_tensor(*arguments, layout=layout, check_invariants=True)

    return LazyTensor(tuple(shape), values.dtype, read, is_sparse=True)


def _read_view(read_record: Callable[[str], Tensor], record: str, *layout: Any) -> Tensor:
    return _create_view(read_record(record), *layout)


def _create_view(
    data: Tensor, dtype: torch.dtype, shape: tuple[int, ...], stride: tuple[int, ...], offset: int
) -> Tensor:
    return data.view(dtype).as_strided(shape, stride, offset)


def create_code_execution_error(path: Path, qualified_name: str) -> InputError:
    return InputError(
        f"{path} would run code when loaded: it calls {qualified_name}.\n"
        "If you trust the file, load it yourself and save only the model's state_dict()."
    )
