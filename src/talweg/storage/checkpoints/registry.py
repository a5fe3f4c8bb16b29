"""The registered checkpoint formats. A new format is a subclass of `Checkpoint` listed here."""

from pathlib import Path

from talweg.storage.checkpoints.base import Checkpoint
from talweg.storage.checkpoints.distributed_directory import DistributedDirectory
from talweg.storage.checkpoints.safetensors_file import SafetensorsFile
from talweg.storage.checkpoints.torch_file import TorchFile

FORMATS: list[type[Checkpoint]] = [DistributedDirectory, SafetensorsFile, TorchFile]


def find_format(path: Path) -> type[Checkpoint] | None:
    return next((format_class for format_class in FORMATS if format_class.matches(path)), None)


def find_format_by_suffix(path: Path) -> type[Checkpoint] | None:
    return next((f for f in FORMATS if path.suffix in f.suffixes), None)


def open_registered_format(path: Path) -> Checkpoint:
    """`torch.save` accepts any file name, so its format is the default."""
    return (find_format(path) or TorchFile)(path)  # type: ignore[arg-type]
