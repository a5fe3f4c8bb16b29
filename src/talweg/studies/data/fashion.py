"""The subset of Fashion-MNIST that ships with talweg."""

from importlib.resources import files
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from talweg.errors import InputError

Split = Literal["train", "test"]
# Pixel statistics of the full training set, on a scale from 0 to 1.
_MEAN, _STD = 0.2860, 0.3530


def load_fashion_subset(split: Split = "train", rows: int | None = None) -> tuple[Tensor, Tensor]:
    """Return Fashion-MNIST images as standardised vectors of 784 pixels, and their labels.

    These are the first 3,000 images of the publisher's training set or the first 1,000 of its
    test set, or the first `rows` of those. The licence is in `fashion_mnist/LICENSE`.
    """
    if split not in ("train", "test"):
        raise InputError(f"split must be 'train' or 'test', got {split!r}.")
    archive = files("talweg.studies.data") / "fashion_mnist" / "subset.npz"
    with archive.open("rb") as file, np.load(file) as arrays:
        images, labels = arrays[f"{split}_images"], arrays[f"{split}_labels"]
    if rows is not None and not 0 < rows <= len(labels):
        raise InputError(f"rows must be from 1 to {len(labels)} for {split!r}, got {rows}.")
    pixels = torch.from_numpy(images[:rows]).flatten(1) / 255
    return (pixels - _MEAN) / _STD, torch.from_numpy(labels[:rows]).long()
