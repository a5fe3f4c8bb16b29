"""A directory of weights and configuration: Transformers, PEFT, Diffusers, Accelerate."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import torch

from talweg.errors import InputError
from talweg.storage.checkpoints.adapters import ADAPTER_CONFIG, read_adapter_config
from talweg.storage.checkpoints.base import (
    Checkpoint,
    NoWeightsError,
    Replacements,
    WeightSet,
    read_json_object,
    resolve_indexed_file,
    view_as_bytes,
)
from talweg.storage.checkpoints.names import format_names
from talweg.storage.checkpoints.registry import find_format, open_registered_format

_SHARD_NAME = re.compile(r"-\d+-of-\d+")
_INDEX_SUFFIX = re.compile(r"\.index(\.\w+)?\.json$")
_TRAINING_STATE_NAME = re.compile(
    r"optim|scheduler|scaler|sampler|dl_state|rng_state|random_states|training_args|talweg-"
)
# Exports to other frameworks, and DeepSpeed's optimiser shards with their master weights.
_UNSUPPORTED_WEIGHTS = re.compile(
    r"\.(h5|msgpack|onnx|onnx_data|ot|gguf|tflite|pt2)($|\.index)|_optim_states\.pt$"
)
# The Trainer saves its final model in the directory that holds its checkpoints.
NESTED_CHECKPOINT_NAME = re.compile(r"checkpoint[-_]\d+")
# In the order in which Transformers and PEFT prefer them.
_MAIN_FILE_NAMES = [
    name + suffix
    for name in (
        "adapter_model.safetensors",
        "adapter_model.bin",
        "model.safetensors",
        "pytorch_model.bin",
        "diffusion_pytorch_model.safetensors",
    )
    for suffix in ("", ".index.json")
]


def is_weight_path(path: Path) -> bool:
    """Whether the name is that of a checkpoint in a registered format, and not of one shard."""
    return (
        find_format(path) is not None
        and not _TRAINING_STATE_NAME.match(path.name)
        and not _SHARD_NAME.search(path.name)
    )


def is_shard_index(path: Path) -> bool:
    return _INDEX_SUFFIX.search(path.name) is not None


def find_main_file(directory: Path) -> Path | None:
    """Return the file that a framework would load from `directory`, or its only weight file."""
    paths = [directory / name for name in _MAIN_FILE_NAMES if (directory / name).is_file()][:1]
    paths = paths or [path for path in directory.iterdir() if is_weight_path(path)]
    return paths[0] if len(paths) == 1 else None


class ShardedFile(Checkpoint):
    """A JSON index, and the shards that it lists in its directory."""

    path: Path

    def __init__(self, path: Path) -> None:
        self.path = path
        weight_map = read_json_object(path, "weight_map")["weight_map"]
        if not isinstance(weight_map, dict) or {*map(type, weight_map.values())} != {str}:
            raise InputError(f"{path} is damaged: 'weight_map' must map names to file names.")
        self.shards = {
            name: open_registered_format(resolve_indexed_file(path.parent, name))
            for name in sorted(set(weight_map.values()))
        }
        for name, shard_name in weight_map.items():
            if name not in self.shards[shard_name].tensors:
                raise InputError(f"{path} lists {name!r} in {shard_name}, which does not have it.")
        tensors = {n: t for shard in self.shards.values() for n, t in shard.tensors.items()}
        super().__init__(str(path), tensors)

    def write_with_replacements(self, output_path: Path, replacements: Replacements) -> None:
        shutil.copyfile(self.path, output_path)
        for name, shard in self.shards.items():
            shard.write_with_replacements(output_path.with_name(name), replacements)


class ModelDirectory(Checkpoint):
    """The main file's sets keep their keys. Other files and subdirectories add their names."""

    path: Path

    def __init__(self, path: Path, main_file: Path | None = None) -> None:
        self.path = path
        main_file = main_file or find_main_file(path)
        self._parts: dict[Path, Checkpoint] = {}
        self._copied_paths: list[Path] = []
        weight_sets: dict[str, WeightSet] = {}
        main = None
        if main_file is not None:
            main = self._parts[main_file] = _open_part(main_file)
            weight_sets |= _attach_adapter_config(main, main_file)
        # Indexes come first, because they account for their shards.
        shard_names = set(main.shards) if isinstance(main, ShardedFile) else set()
        for child in sorted(path.iterdir(), key=lambda p: (not is_shard_index(p), p.name)):
            is_nested_checkpoint = child.is_dir() and NESTED_CHECKPOINT_NAME.fullmatch(child.name)
            if child.name.startswith(".") or is_nested_checkpoint:
                continue
            if child == main_file or child.name in shard_names:
                continue
            if (part := self._open_child(child)) is None:
                continue
            if isinstance(part, ShardedFile):
                shard_names.update(part.shards)
            if main is None or not _is_pickled_copy(child, part, main):
                self._parts[child] = part
                weight_sets |= _prefix_weight_sets(part, child, weight_sets)
        self.omitted_files += tuple(f for part in self._parts.values() for f in part.omitted_files)
        super().__init__(str(path), weight_sets=weight_sets)
        if main is not None:
            self._set_key(main.key)

    def _open_child(self, child: Path) -> Checkpoint | None:
        """Open `child` if it holds weights. Otherwise record whether outputs get a copy of it."""
        if _is_unsupported(child):
            self.omitted_files += (child,)
            return None
        # Accelerate saves registered objects, such as an EMA, with `torch.save` as .pkl files.
        is_candidate = child.is_dir() or is_shard_index(child) or child.suffix == ".pkl"
        if (is_candidate or find_format(child)) and not _TRAINING_STATE_NAME.match(child.name):
            try:
                return _open_part(child)
            except NoWeightsError:
                self.omitted_files += tuple(filter(_is_unsupported, child.rglob("*")))
            except InputError:
                # Older repositories keep a copy in the legacy format beside the main file.
                if not (self._parts and _is_pickled_main_file(child)):
                    raise
                self.omitted_files += (child,)
                return None
        self._copied_paths.append(child)
        return None

    def write_with_replacements(self, output_path: Path, replacements: Replacements) -> None:
        output_path.mkdir()
        for path, part in self._parts.items():
            part.write_with_replacements(output_path / path.name, replacements)
        for path in self._copied_paths:
            _copy_path(path, output_path / path.name)


def _is_unsupported(path: Path) -> bool:
    return _UNSUPPORTED_WEIGHTS.search(path.name) is not None


def _is_pickled_main_file(path: Path) -> bool:
    return path.name in _MAIN_FILE_NAMES and ".bin" in path.suffixes


def _open_part(path: Path) -> Checkpoint:
    if path.is_dir() and find_format(path) is None:
        return ModelDirectory(path)
    return ShardedFile(path) if is_shard_index(path) else open_registered_format(path)


def _copy_path(source: Path, destination: Path) -> None:
    """Unlike `shutil.copytree`, this raises the first OSError as it is, and copies no modes."""
    if source.is_dir():
        destination.mkdir()
        for child in source.iterdir():
            if not _is_unsupported(child):
                _copy_path(child, destination / child.name)
    elif source.is_file():
        shutil.copyfile(source, destination)


def _attach_adapter_config(main: Checkpoint, main_file: Path) -> dict[str, WeightSet]:
    config_path = main_file.with_name(ADAPTER_CONFIG)
    if not config_path.is_file():
        return main.weight_sets
    if main.key is None:
        keys = format_names(main.state_dict_keys)
        raise InputError(f"{config_path} could describe any of {keys} in {main_file.name}.")
    config = read_adapter_config(config_path)
    adapter = replace(main.weight_sets[main.key], adapter=config, adapter_path=Path(ADAPTER_CONFIG))
    return main.weight_sets | {main.key: adapter}


def _prefix_weight_sets(
    part: Checkpoint, path: Path, existing: dict[str, WeightSet]
) -> dict[str, WeightSet]:
    prefix = path.name if path.is_dir() else Path(_INDEX_SUFFIX.sub("", path.name)).stem
    if any(key == prefix or key.startswith(f"{prefix}.") for key in existing):
        prefix = path.name
    return {
        f"{prefix}.{key}" if key else prefix: replace(
            weight_set, adapter_path=weight_set.adapter_path and path.name / weight_set.adapter_path
        )
        for key, weight_set in part.weight_sets.items()
    }


def _is_pickled_copy(path: Path, part: Checkpoint, main: Checkpoint) -> bool:
    """Whether a .bin file repeats the main file, which frameworks load in preference to it."""
    if not _is_pickled_main_file(path):
        return False
    return main.tensors.keys() <= part.tensors.keys() and all(
        torch.equal(view_as_bytes(tensor.read()), view_as_bytes(part.tensors[name].read()))
        for name, tensor in main.tensors.items()
    )
