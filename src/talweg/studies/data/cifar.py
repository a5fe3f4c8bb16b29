"""CIFAR-10 and CIFAR-100, stored and augmented on the training device."""

import functools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from talweg.errors import InputError
from talweg.studies.data.downloads import fetch_cifar
from talweg.studies.study import Trial
from talweg.studies.task import Task, TensorPair, sample_batch_indices, split_into_batches

BATCH_SIZE, PADDING = 128, 4
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def standardize_pixels(pixels: Tensor) -> Tensor:
    """Convert uint8 (…, H, W, C) to float32 (…, C, H, W) in channels-last memory format."""
    mean, std = (255 * pixels.new_tensor(x, dtype=torch.float32) for x in (_MEAN, _STD))
    return pixels.float().sub_(mean).div_(std).movedim(-1, -3)


@functools.lru_cache(maxsize=2)
def load_cifar_split(directory: Path, class_count: int, split: str) -> TensorPair:
    """Return the images as uint8 (N, H, W, C), and their labels."""
    names = [f"data_batch_{i}" for i in range(1, 6)] if split == "train" else ["test_batch"]
    # A record of CIFAR-100 starts with the coarse label as well.
    names, record_size = (names, 3073) if class_count == 10 else ([split], 3074)
    contents = [np.fromfile(directory / f"{name}.bin", np.uint8) for name in names]
    if any(not len(content) or len(content) % record_size for content in contents):
        raise InputError(f"A file in {directory} is truncated: records have {record_size} bytes.")
    records = torch.from_numpy(np.concatenate(contents)).view(-1, record_size)
    pixels = records[:, -3072:].reshape(-1, 3, 32, 32).movedim(1, -1).contiguous()
    return pixels, records[:, -3073].long()


def _load_to_device(
    trial: Trial, class_count: int, split: str, default_count: int | None = None
) -> TensorPair:
    directory = fetch_cifar(trial.data_directory, class_count)
    pixels, labels = load_cifar_split(directory, class_count, split)
    example_count = trial.size.max_examples or default_count
    return pixels[:example_count].to(trial.device), labels[:example_count].to(trial.device)


def load_cifar10_subset(trial: Trial, split: str, default_count: int) -> TensorPair:
    """Return the first `default_count` standardised images, or as many as the trial's size sets."""
    pixels, labels = _load_to_device(trial, 10, split, default_count)
    return standardize_pixels(pixels), labels


def create_cifar_task(trial: Trial, class_count: int) -> Task:
    """Return minibatches with random flips and crops."""
    pixels, labels = _load_to_device(trial, class_count, "train")
    padded_side, offsets = 32 + 2 * PADDING, torch.arange(32)
    padded_pixels = F.pad(pixels, (0, 0, *[PADDING] * 4)).view(-1, 3)
    # A GPU augments many batches per kernel launch. On a CPU one batch stays in the cache.
    chunk_size = BATCH_SIZE * (128 if trial.uses_cuda else 1)

    def sample_epoch() -> Iterator[TensorPair]:
        for indices in sample_batch_indices(len(labels), chunk_size):
            ys, xs = torch.randint(2 * PADDING + 1, (2, len(indices), 1)) + offsets
            xs = xs.where(torch.rand(len(indices), 1) < 0.5, xs.flip(1))
            indices, ys, xs = (tensor.to(trial.device) for tensor in (indices, ys, xs))
            row_starts = (indices[:, None] * padded_side + ys) * padded_side
            pixel_indices = (row_starts[:, :, None] + xs[:, None]).flatten()
            crops = padded_pixels.index_select(0, pixel_indices).view(-1, 32, 32, 3)
            yield from split_into_batches(standardize_pixels(crops), labels[indices], BATCH_SIZE)

    test_pixels, test_labels = _load_to_device(trial, class_count, "test")
    test_batch_size = 1000 if trial.uses_cuda else 250
    test_batches = split_into_batches(standardize_pixels(test_pixels), test_labels, test_batch_size)
    return Task(sample_epoch, math.ceil(len(labels) / BATCH_SIZE), test_batches, is_capturable=True)
