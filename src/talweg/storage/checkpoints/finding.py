"""Finding the checkpoints of a run, in the order in which it saved them."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from torch import nn

from talweg.errors import InputError
from talweg.storage.checkpoints.base import Checkpoint
from talweg.storage.checkpoints.formats import Source
from talweg.storage.checkpoints.model_directory import (
    NESTED_CHECKPOINT_NAME,
    find_main_file,
    is_shard_index,
    is_weight_path,
)
from talweg.storage.checkpoints.names import format_names
from talweg.storage.checkpoints.registry import find_format
from talweg.storage.checkpoints.series import Series, group_into_series, select_runs

Sources = Source | Iterable[Source]

# Accelerate, Sentence Transformers and Diffusers number the parts of one checkpoint, as in
# "model_1", "2_Dense" and "text_encoder_2". These files mark such a directory.
_MULTIPART_MARKERS = ("random_states_0.pkl", "modules.json", "model_index.json")


def find_checkpoints(sources: Sources) -> list[Source]:
    """Expand run directories to their checkpoints, and sort each series by step."""
    listed = list_checkpoints(sources)
    return [listed[index] for index in argsort_by_step(listed)]


def list_checkpoints(sources: Sources) -> list[Source]:
    """Expand run directories to their checkpoints, and otherwise keep the given order."""
    if isinstance(sources, str | os.PathLike | Mapping | nn.Module | Checkpoint):
        sources = [sources]
    sources = list(sources)
    listed: list[Source] = []
    for source in sources:
        if not isinstance(source, str | os.PathLike):
            listed.append(source)
        elif len(sources) > 1 and is_single_checkpoint(Path(source)):
            listed.append(Path(source))
        else:
            listed += _expand_path(Path(source))
    if not listed:
        raise InputError("No checkpoints were given.")
    return listed


def argsort_by_step(sources: Sequence[Source]) -> list[int]:
    """Return indices that sort each series, as a glob needs. Other sources stay where they are."""
    order = list(range(len(sources)))
    for series in _group_sources(sources):
        for position, index in zip(sorted(series.indices), series.indices, strict=True):
            order[position] = index
    return order


def select_series(sources: Sequence[Source]) -> list[int]:
    """Return the indices of the one series in `sources`, oldest first, to take the newest from.

    Names outside it, such as best.pt, have no step. With no series, the given order holds.
    """
    groups = _group_sources(sources)
    runs = select_runs(groups)
    if len(runs) > 1:
        raise _create_several_series_error("The checkpoints form", runs, sources)
    if runs and runs[0].is_ordered:
        return runs[0].indices
    indices = runs[0].indices if runs else list(range(len(sources)))
    names = [str(sources[index]) for index in indices]
    # Similar names in lexical order come from a glob, and not from a user who knows their order.
    is_one_pattern = len({series.pattern for series in runs or groups}) == 1
    if is_one_pattern and len(names) > 1 and names == sorted(names):
        raise InputError(
            f"The names {format_names(names)} do not tell the order of their steps. List only the "
            "checkpoints to average, oldest first."
        )
    return indices


def check_single_series(sources: Sequence[Source]) -> None:
    """Raise if `sources` has several series from one directory, as a careless glob gives."""
    runs = select_runs(_group_sources(sources))
    directories = Counter(Path(str(sources[series.indices[0]])).parent for series in runs)
    if any(count > 1 for count in directories.values()):
        raise _create_several_series_error("The checkpoints form", runs, sources)


def is_single_checkpoint(path: Path) -> bool:
    """Whether `path` holds the weights of one step, judged by names alone."""
    if find_format(path) or not path.is_dir():
        return is_weight_path(path)
    children = _list_children(path)
    if any(child.is_dir() and NESTED_CHECKPOINT_NAME.fullmatch(child.name) for child in children):
        return False
    if any((path / marker).is_file() for marker in _MULTIPART_MARKERS):
        return True
    if not any(is_weight_path(child) or is_shard_index(child) for child in children):
        return False
    return not _find_runs(children)[1] and not (path / "checkpoints").is_dir()


def shorten_labels(checkpoints: Sequence[Checkpoint]) -> list[str]:
    """Return labels without the parent directories that all checkpoints share."""
    paths = [c.path.absolute() for c in checkpoints if c.path]
    if len(paths) < len(checkpoints):
        return [c.name if c.path else f"checkpoint {i + 1}" for i, c in enumerate(checkpoints)]
    directory = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(directory)) for path in paths]


def _group_sources(sources: Sequence[Source]) -> list[Series]:
    names = [str(source) for source in sources if isinstance(source, Path)]
    return group_into_series(names) if len(names) == len(sources) else []


def _create_several_series_error(
    subject: str, runs: Sequence[Series], sources: Sequence[Source]
) -> InputError:
    examples = format_names(Path(str(sources[series.indices[-1]])).name for series in runs)
    return InputError(f"{subject} several series, which end in {examples}. Name the files of one.")


def _list_children(directory: Path) -> list[Path]:
    return sorted(child for child in directory.iterdir() if not child.name.startswith("."))


def _find_runs(paths: Iterable[Path]) -> tuple[list[Path], list[Series]]:
    """Return the checkpoints among `paths`, and the runs that they form."""
    checkpoints = [
        path for path in paths if os.access(path, os.R_OK) and is_single_checkpoint(path)
    ]
    groups = group_into_series([path.name for path in checkpoints])
    return checkpoints, select_runs(groups)


def _expand_path(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not path.is_dir() or find_format(path):
        return [path]
    children = _list_children(path)
    if any((path / marker).is_file() for marker in _MULTIPART_MARKERS):
        children = [child for child in children if NESTED_CHECKPOINT_NAME.fullmatch(child.name)]
        if len(children) < 2:
            return [path]
    checkpoints, runs = _find_runs(children)
    if len(runs) > 1:
        raise _create_several_series_error(f"{path} holds", runs, checkpoints)
    if runs:
        if not runs[0].is_ordered:
            raise InputError(f"The names in {path} do not tell the order. List them, oldest first.")
        return [checkpoints[index] for index in runs[0].indices]
    if (path / "checkpoints").is_dir():
        return _expand_path(path / "checkpoints")
    if find_main_file(path) is not None:
        return [path]
    if len(checkpoints) == 1:
        return checkpoints
    if checkpoints:
        names = format_names(checkpoint.name for checkpoint in checkpoints)
        raise InputError(f"{path} holds {names}, in no clear order. List them, oldest first.")
    raise InputError(f"{path} holds no checkpoints.")
