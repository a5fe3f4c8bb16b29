from importlib.resources import files

import pytest

from talweg import InputError
from talweg.studies.data import load_fashion_subset
from talweg.studies.models import create_mlp


def test_the_subset_starts_as_the_published_sets_do():
    assert load_fashion_subset("train", 5)[1].tolist() == [9, 0, 0, 3, 0]
    assert load_fashion_subset("test", 5)[1].tolist() == [9, 2, 1, 1, 6]


@pytest.mark.parametrize(("split", "rows"), [("train", 3000), ("test", 1000)])
def test_images_are_standardised_rows(split, rows):
    images, labels = load_fashion_subset(split)
    assert images.shape == (rows, 784)
    assert labels.bincount().min() > 0.08 * rows
    assert images.mean() == pytest.approx(0, abs=0.02)
    assert images.std() == pytest.approx(1, abs=0.02)


def test_the_subset_is_small_and_includes_its_licence():
    directory = files("talweg.studies.data") / "fashion_mnist"
    assert len((directory / "subset.npz").read_bytes()) <= 2_000_000
    assert "Zalando" in (directory / "LICENSE").read_text(encoding="utf-8")


@pytest.mark.parametrize("arguments", [("valid",), ("test", 1001), ("train", 0)])
def test_invalid_split_or_row_count_is_rejected(arguments):
    with pytest.raises(InputError):
        load_fashion_subset(*arguments)


def test_the_default_network_is_the_papers():
    assert sum(p.numel() for p in create_mlp().parameters()) == 785 * 32 + 3 * 33 * 32 + 33 * 10
