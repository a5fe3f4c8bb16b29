"""Writing checkpoints, without losing an input or an existing model."""

import copy
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from talweg.errors import InputError
from talweg.storage.atomic import write_atomically
from talweg.storage.checkpoints.adapters import ADAPTER_CONFIG
from talweg.storage.checkpoints.base import Checkpoint, LazyTensor
from talweg.storage.checkpoints.finding import is_single_checkpoint
from talweg.storage.checkpoints.formats import Source
from talweg.storage.checkpoints.names import format_names
from talweg.storage.checkpoints.registry import find_format_by_suffix
from talweg.storage.checkpoints.safetensors_file import write_safetensors
from talweg.storage.checkpoints.torch_file import TorchFile


def check_output(
    out: str | os.PathLike[str], inputs: Iterable[Source], *, force: bool = False
) -> None:
    """Raise if writing `out` would change an input, or replace anything without `force`.

    `force` replaces a file or one checkpoint's directory, and never another directory.
    """
    out = Path(out)
    # Files in a model hub's cache are links that lead out of their directory.
    output_path = out.resolve() if out.name in ("", "..") else out.parent.resolve() / out.name
    for source in inputs:
        path = source.path if isinstance(source, Checkpoint) else source
        if not isinstance(path, str | os.PathLike) or not Path(path).exists():
            continue
        resolved_paths = Path(path).resolve(), Path(path).parent.resolve() / Path(path).name
        if (
            output_path.is_relative_to(resolved_paths[0])
            or any(resolved.is_relative_to(output_path) for resolved in resolved_paths)
            or (out.exists() and out.samefile(path))
        ):
            raise InputError(f"Writing {out} would change the input {path}. Choose another output.")
    if Path.cwd().is_relative_to(output_path):
        raise InputError(f"{out} contains the working directory. Choose another output.")
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if out.is_dir() and not is_single_checkpoint(out):
        raise InputError(
            f"{out} is a directory that is not empty and not a model. Choose another output."
        )
    if not force:
        raise InputError(
            f"{out} already exists. Choose another output, or replace it with --force "
            "(force=True in Python)."
        )


def write_checkpoint(
    out: str | os.PathLike[str],
    weights: Checkpoint | Mapping[str, LazyTensor],
    template: Checkpoint,
    *,
    replace_directory: bool = False,
) -> None:
    """Write `template` with other `weights`, in its format unless `out`'s suffix names another.

    A checkpoint replaces all of the template's weight sets, and a mapping only the selected one.
    """
    out = Path(out)
    if not isinstance(weights, Checkpoint):
        tensors, weights = weights, copy.copy(template)
        weights.tensors = dict(tensors)
    target_format = _select_conversion(out, template)
    if target_format is not None:
        _check_convertible(out, template)
    with write_atomically(out, replace_directory=replace_directory) as staged:
        if target_format is not None:
            target_format.write_tensors(staged, weights.tensors)
            return
        template.write_with_replacements(staged, template.map_replacements(weights.weight_sets))
        for key, weight_set in weights.weight_sets.items():
            stored = template.weight_sets[key]
            if stored.adapter_path is not None and weight_set.adapter != stored.adapter:
                (staged / stored.adapter_path).write_text(json.dumps(weight_set.adapter, indent=2))


def _select_conversion(out: Path, template: Checkpoint) -> type[Checkpoint] | None:
    """Return the format to convert to, or None to write the template's own."""
    output_format = find_format_by_suffix(out)
    if template.path is None:
        return output_format or TorchFile
    if output_format is type(template) or template.path.suffix == out.suffix:
        return None
    if output_format is None and template.suffixes and not isinstance(template, TorchFile):
        raise InputError(f"The format of {out} is unclear. End its name in .safetensors or .pt.")
    return output_format


def _check_convertible(out: Path, template: Checkpoint) -> None:
    """A conversion writes one flat state dict."""
    if template.adapter is not None:
        raise InputError(
            f"An adapter needs its {ADAPTER_CONFIG}. Name a directory, not {out.name}."
        )
    others = [key for key in template.state_dict_keys if key != template.key]
    if others and template.key is not None and not template.is_key_explicit:
        raise InputError(
            f"{out.name} would hold the weights under {template.key!r} and drop those under "
            f"{format_names(others)}. Keep the format of {template.name}, or select one set with "
            f"--key {template.key or repr('')} (key= in Python)."
        )


def save_weights(weights: nn.Module | Mapping[str, Any], out: str | os.PathLike[str]) -> None:
    """Save a state dict as safetensors, or with `torch.save` under any other suffix.

    Tied weights are written under each of their names, so a strict `load_state_dict` accepts them.
    """
    state = weights.state_dict() if isinstance(weights, nn.Module) else weights
    with write_atomically(out) as staged:
        if staged.suffix != ".safetensors":
            torch.save(state, staged)
            return
        for name, value in state.items():
            if not isinstance(value, Tensor) or value.layout != torch.strided:
                raise InputError(f"safetensors cannot store {name!r}. End the name in .pt instead.")
        write_safetensors(staged, {name: LazyTensor.from_tensor(t) for name, t in state.items()})
