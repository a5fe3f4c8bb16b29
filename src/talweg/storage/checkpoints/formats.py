"""Opening a path, a state dict or a model as a `Checkpoint`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from talweg.errors import InputError
from talweg.storage.checkpoints.adapters import ADAPTER_CONFIG
from talweg.storage.checkpoints.base import Checkpoint
from talweg.storage.checkpoints.model_directory import ModelDirectory, is_shard_index
from talweg.storage.checkpoints.registry import find_format, open_registered_format
from talweg.storage.checkpoints.weight_sets import find_weight_sets

Source = str | os.PathLike[str] | Mapping[str, Any] | nn.Module | Checkpoint


def open_checkpoint(source: Source, *, key: str | None = None) -> Checkpoint:
    """Read the names and shapes of a file, a directory, a state dict or a model.

    `key` selects one of several weight sets. A model or an open checkpoint ignores it.
    """
    if isinstance(source, Checkpoint):
        return source
    if isinstance(source, nn.Module):
        return open_checkpoint(source.state_dict())
    if isinstance(source, Mapping):
        name = "the state dict"
        checkpoint = Checkpoint(name, weight_sets=find_weight_sets(source, name))
    else:
        checkpoint = _open_path(Path(source))
    if key is not None:
        checkpoint = checkpoint.select(key)
        checkpoint.is_key_explicit = True
    return checkpoint


def _open_path(path: Path) -> Checkpoint:
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if path.is_dir() and find_format(path) is None:
        return ModelDirectory(path)
    # An adapter's weights are meaningless without the scale in its configuration.
    is_adapter = path.stem == "adapter_model" and path.with_name(ADAPTER_CONFIG).is_file()
    if is_adapter or is_shard_index(path):
        return ModelDirectory(path.parent, path)
    return open_registered_format(path)
