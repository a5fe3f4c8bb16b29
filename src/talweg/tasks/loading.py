"""`load_task`: from a model and a data path to an Objective."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from talweg.errors import InputError
from talweg.objective.rng import preserve_rng_state
from talweg.objective.state import unwrap_model
from talweg.tasks.images import create_image_task, list_class_directories
from talweg.tasks.language import create_language_task, create_text_task
from talweg.tasks.models import ModelKind, get_model_kind, load_model, load_processor
from talweg.tasks.task import DataSettings, Task

ModelSource = str | os.PathLike[str] | nn.Module

DEFAULT_SAMPLE_SIZE = 2000
_DTYPES = {name: getattr(torch, name) for name in ("float32", "float64", "bfloat16", "float16")}


def load_task(
    model: ModelSource,
    data: str | os.PathLike[str],
    *,
    columns: Sequence[str] | str | None = None,
    max_length: int | None = None,
    sample_size: int | None = None,
    chat_template: str | None = None,
    processor: Any = None,
    base_model: str | os.PathLike[str] | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    seed: int = 0,
) -> Task:
    """Build the objective of a Transformers, timm or PEFT model on a data file or image directory.

    `model` is a directory, a name on the Hugging Face Hub, or a loaded model, which is used as it
    is. Its class and the data's columns decide the task, as for the commands' `--data`.

    Messages have `role` and `content`, or `from` and `value`; a `tools` column goes to the
    template. The scored span is the template's `{% generation %}` block, or else the text that
    changes with the turn's content. Of a prompt and a completion, only the completion is scored.

    Labels and image directories are the model's class names or indices, or ImageNet's synsets. A
    Parquet `ClassLabel` column is matched by name if the model has those names. If the model names
    no classes, directories are numbered in sorted order. A `translation` column gives one column
    for each language.

    `sample_size` examples (2,000 by default) are drawn under `seed`. `chat_template` is Jinja
    source. `processor` is the tokenizer or image transform, if none is saved with the model.
    `base_model` replaces the one that an adapter names, and supplies a missing processor.
    """
    for name, value, minimum in ("max_length", max_length, 2), ("sample_size", sample_size, 1):
        if value is not None and value < minimum:
            raise InputError(f"{name} must be at least {minimum}, got {value}.")
    settings = DataSettings(
        columns.split(",") if isinstance(columns, str) else columns,
        max_length,
        sample_size or DEFAULT_SAMPLE_SIZE,
        chat_template,
        seed,
    )
    with _report_missing_packages():
        path = _require_path(data)
        model, processor = _load_components(model, processor, base_model, device, dtype)
        if get_model_kind(model) is ModelKind.IMAGE:
            return create_image_task(model, processor, path, settings)
        return create_language_task(model, processor, path, settings)


def load_text_task(
    model: ModelSource,
    text: Path,
    *,
    processor: Any = None,
    base_model: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
) -> Task:
    """Build the objective of `--text`."""
    with _report_missing_packages():
        path = _require_path(text)
        return create_text_task(
            *_load_components(model, processor, base_model, device, dtype), path
        )


def create_timm_architecture(
    name: str, data: Path, device: str | None, dtype: str | None
) -> nn.Module | None:
    """Return an untrained model for the classes in `data`, or None if timm has no such `name`."""
    if Path(name).exists() or "/" in name or not data.is_dir():
        return None
    with _report_missing_packages():
        import timm
    if not timm.is_model(name):
        return None
    model = timm.create_model(name, num_classes=len(list_class_directories(data)))
    return model.to(_parse_device(device), _parse_dtype(dtype)).eval()


def _require_path(data: str | os.PathLike[str]) -> Path:
    if not (path := Path(data)).exists():
        raise InputError(f"{path} does not exist.")
    return path


def _load_components(
    model: ModelSource,
    processor: Any,
    base_model: str | os.PathLike[str] | None,
    device: str | torch.device | None,
    dtype: str | torch.dtype | None,
) -> tuple[nn.Module, Any]:
    source, base_source = None, None if base_model is None else os.fspath(base_model)
    if isinstance(model, nn.Module):
        if device is not None or dtype is not None:
            raise InputError("device and dtype apply only to a model that is loaded from a path.")
        model = unwrap_model(model)
    else:
        source = os.fspath(model)
        # Initialising a new head or adapter draws random numbers.
        with preserve_rng_state(seed=0):
            model = load_model(source, base_source, _parse_device(device), _parse_dtype(dtype))
    return model, load_processor(model, source, base_source) if processor is None else processor


def _parse_device(device: str | torch.device | None) -> torch.device:
    if device is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"device {device!r} cannot be used: {str(error).splitlines()[0]}"
        ) from None


def _parse_dtype(dtype: str | torch.dtype | None) -> torch.dtype | None:
    if isinstance(dtype, str) and dtype not in _DTYPES:
        raise InputError(f"dtype must be one of {', '.join(_DTYPES)}, got {dtype!r}.")
    return _DTYPES[dtype] if isinstance(dtype, str) else dtype


@contextmanager
def _report_missing_packages() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"This model or file needs {error.name}: pip install 'talweg[data]'"
        ) from None
