"""Rebuild subset.npz from a directory with the publisher's four files: python rebuild.py DIR"""

import gzip
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


def read_first_items(path: Path, count: int, *shape: int) -> NDArray[np.uint8]:
    # An IDX file starts with four bytes of type, then four for each dimension.
    header_size = 4 + 4 * (1 + len(shape))
    values = np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_size)
    return values.reshape(-1, *shape)[:count]


def rebuild_subset(directory: Path) -> None:
    np.savez_compressed(
        Path(__file__).with_name("subset.npz"),
        train_images=read_first_items(directory / "train-images-idx3-ubyte.gz", 3000, 28, 28),
        train_labels=read_first_items(directory / "train-labels-idx1-ubyte.gz", 3000),
        test_images=read_first_items(directory / "t10k-images-idx3-ubyte.gz", 1000, 28, 28),
        test_labels=read_first_items(directory / "t10k-labels-idx1-ubyte.gz", 1000),
    )


if __name__ == "__main__":
    rebuild_subset(Path(sys.argv[1]))
