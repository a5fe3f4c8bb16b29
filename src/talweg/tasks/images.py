"""Image classification on a directory with one subdirectory for each class."""

import random
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from talweg.errors import InputError
from talweg.objective import Objective
from talweg.tasks.labels import create_unknown_label_error, find_class_indices
from talweg.tasks.models import get_base_model, get_class_names, is_timm_model
from talweg.tasks.sampling import sample_items
from talweg.tasks.task import DataSettings, Task, TaskSummary, accuracy

_IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
_SPLIT_NAMES = frozenset({"train", "val", "valid", "validation", "test"})
_BATCH_SIZE = 32
_IMAGENET_CLASS_COUNT = 1000


def create_image_task(
    model: nn.Module, processor: Any, directory: Path, settings: DataSettings
) -> Task:
    if settings.columns or settings.max_length or settings.chat_template:
        raise InputError("--columns, --max-length and --chat-template do not apply to images.")
    classes = list_class_directories(directory)
    labels, convention = _label_directories(get_base_model(model), classes)
    files = (
        (path, label)
        for class_directory, label in zip(classes, labels, strict=True)
        for path in _find_images(class_directory)
    )
    sample = sample_items(files, settings.sample_size, settings.seed)
    # Batches of one class each would give wrong BatchNorm statistics.
    random.Random(settings.seed).shuffle(sample.items)
    # An Objective reads an iterator once, and spills to disk what exceeds its memory.
    batches = _generate_batches(model, processor, sample.items)
    summary = TaskSummary(
        f"image classification, {len(classes):,} classes matched {convention}",
        (),
        len(sample.items),
        sample.total_count if sample.total_count > len(sample.items) else None,
    )
    return Task(Objective(model, batches, F.cross_entropy), accuracy, summary, processor)


def list_class_directories(directory: Path) -> list[Path]:
    layout = "An image model takes a directory with a subdirectory of images for each class."
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory. {layout}")
    classes = [path for path in directory.iterdir() if path.is_dir() and not _is_hidden(path.name)]
    if not any(next(_find_images(path), None) for path in classes):
        raise InputError(f"{directory} has no subdirectory with images. {layout}")
    if all(path.name.lower() in _SPLIT_NAMES for path in classes):
        raise InputError(
            f"{directory} holds splits, not classes. Pass one, such as {max(classes)}."
        )
    return sorted(classes, key=lambda path: path.name)


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX"))


def _find_images(directory: Path) -> Iterator[Path]:
    for parent, subdirectories, names in directory.walk():
        subdirectories[:] = sorted(name for name in subdirectories if not _is_hidden(name))
        for name in sorted(names):
            if not _is_hidden(name) and (path := parent / name).suffix.lower() in _IMAGE_SUFFIXES:
                yield path


def _label_directories(model: Any, classes: Sequence[Path]) -> tuple[Sequence[Any], str]:
    """Return each directory's class index, and the convention that gave it."""
    if is_timm_model(model):
        names = dict(enumerate(model.pretrained_cfg.get("label_names") or []))
        class_count = model.num_classes
    else:
        names, class_count = get_class_names(model.config), model.config.num_labels
    directory_names = [path.name for path in classes]
    indices = find_class_indices(directory_names, names, class_count)
    if None not in indices:
        return indices, "by name" if names else "by number"
    if class_count == _IMAGENET_CLASS_COUNT:
        from timm.data.imagenet_info import ImageNetInfo

        info = ImageNetInfo()
        for known_names in [info.label_names()] + [info.label_descriptions(True)] * (not names):
            matches = find_class_indices(directory_names, dict(enumerate(known_names)), class_count)
            if None not in matches:
                return matches, "by ImageNet name"
    if not names and len(classes) == class_count:
        # The order of timm's training script, or else of torchvision's ImageFolder.
        ordered = sorted(directory_names, key=_get_natural_key if is_timm_model(model) else None)
        ranks = {name: index for index, name in enumerate(ordered)}
        return [ranks[name] for name in directory_names], "in sorted order"
    unknown = classes[indices.index(None)]
    raise create_unknown_label_error(str(unknown), unknown.name, names, class_count)


def _get_natural_key(name: str) -> list[Any]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name.lower())]


def _generate_batches(
    model: nn.Module, processor: Any, files: Sequence[tuple[Path, int]]
) -> Iterator[tuple[Tensor, Tensor]]:
    base_model = get_base_model(model)
    dtype = next(p.dtype for p in model.parameters() if p.is_floating_point())
    first_convolution = next((m for m in base_model.modules() if isinstance(m, nn.Conv2d)), None)
    mode = "L" if first_convolution and first_convolution.in_channels == 1 else "RGB"
    for start in range(0, len(files), _BATCH_SIZE):
        paths, labels = zip(*files[start : start + _BATCH_SIZE], strict=True)
        pixels = [_preprocess_image(path, mode, processor) for path in paths]
        yield torch.stack(pixels).to(dtype), torch.tensor(labels)


def _preprocess_image(path: Path, mode: str, processor: Any) -> Tensor:
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file).convert(mode)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read as an image: {error}") from None
    if hasattr(processor, "preprocess"):
        return processor(image, return_tensors="pt")["pixel_values"][0]
    return processor(image)
