"""Image classification on a directory with one subdirectory per class."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from talweg.errors import InputError
from talweg.studies.data.cifar import standardize_pixels
from talweg.studies.study import Trial
from talweg.studies.task import Task

_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp")


class _ImageDataset(Dataset[tuple[Tensor, int]]):
    """Crops a square of 7/8 of the shorter side: at random if `augment`, else at the centre."""

    def __init__(self, files: list[tuple[Path, int]], image_size: int, augment: bool) -> None:
        self._files, self._image_size, self._augment = files, image_size, augment

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        from PIL import Image

        path, label = self._files[index]
        x, y, flip = torch.rand(3).tolist() if self._augment else (0.5, 0.5, 1)
        with Image.open(path) as image:
            crop_size = 7 / 8 * min(image.size)
            left, top = x * (image.width - crop_size), y * (image.height - crop_size)
            box = left, top, left + crop_size, top + crop_size
            crop = image.convert("RGB").resize((self._image_size, self._image_size), box=box)
        pixels = torch.from_numpy(np.array(crop))
        return standardize_pixels(pixels.flip(1) if flip < 0.5 else pixels), label


def create_image_directory_task(trial: Trial, image_size: int) -> tuple[Task, int]:
    """Return the task in images/train/CLASS/ and images/val/CLASS/, and its class count."""
    root = trial.data_directory / "images"
    class_names = sorted(path.name for path in root.glob("train/*") if path.is_dir())

    def create_loader(split: str) -> DataLoader[Any]:
        files = [
            (path, label)
            for label, name in enumerate(class_names)
            for path in sorted((root / split / name).glob("*"))
            if path.suffix.lower() in _IMAGE_SUFFIXES
        ]
        if not files:
            raise InputError(f"{root / split} must have a directory of images for each class.")
        order = torch.randperm(len(files), generator=torch.Generator().manual_seed(0))
        selected, is_training = (
            [files[i] for i in order[: trial.size.max_examples]],
            split == "train",
        )
        return DataLoader(_ImageDataset(selected, image_size, is_training), 64, shuffle=is_training)

    loader = create_loader("train")
    task = Task(
        lambda: loader,
        len(loader),
        create_loader("val"),
        lambda model, batch: (model(batch[0]).logits, batch[1]),
    )
    return task, len(class_names)
