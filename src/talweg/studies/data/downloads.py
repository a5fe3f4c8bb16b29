"""The studies' data in its publishers' layouts, downloaded and checked where it is absent."""

import hashlib
import shutil
import tarfile
import urllib.error
import urllib.request
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

from talweg.errors import InputError
from talweg.storage.atomic import write_atomically

_CIFAR = {
    10: ("cifar-10-batches-bin", "md5:c32a1d4ab5d03f1284b67883e8d87530"),
    100: ("cifar-100-binary", "md5:03b5dce01913d631647c71ecec9e9cb8"),
}
_TU = {
    "MUTAG": "sha256:c419bdc853c367d2d83da4973c45100954ae15e10f5ae2cddde6ca431f8207f6",
    "NCI1": "sha256:10e1458f3bd9224f14e6d7627e74dcfd13e48d376d73935e7bd2900590ef1d82",
    "DD": "sha256:d033d7aeb1a48c4b2b47cf0390e7fc9671de70d98c8df5b11e458d2ec5515cd2",
    "PROTEINS": "sha256:2da8de15284b88edabca2888ce5444d62f364ed41159260977088c4e53d4d848",
}
# Each checksum covers the concatenation of the eight files.
_PLANETOID_PARTS = ("allx", "ally", "graph", "test.index", "tx", "ty", "x", "y")
_PLANETOID = {
    "Cora": "sha256:90e586ac50c217480f796143b94b3b1e97bcd0ea8a8067b407c9049c8352d82e",
    "CiteSeer": "sha256:508a3d202ae2da2b638d1aa149e253db78246646c05cc792e28710869f81c084",
    "PubMed": "sha256:8223052167898128df2c59a028d9383721a8ef92be552882ab398aafd21f899a",
}
_GLUE = "https://dl.fbaipublicfiles.com"
_MRPC = {
    f"{_GLUE}/senteval/senteval_data/msr_paraphrase_train.txt": (
        "sha256:60a9b09084528f0673eedee2b69cb941920f0b8cd0eeccefc464a98768457f89"
    ),
    f"{_GLUE}/glue/data/mrpc_dev_ids.tsv": (
        "sha256:971d7767d81b997fd9060ade0ec23c4fc31cbb226a55d1bd4a1bac474eb81dc7"
    ),
}


def download_files(urls: Sequence[str], checksum: str, directory: Path) -> list[Path]:
    algorithm, _, expected = checksum.partition(":")
    digest, paths = hashlib.new(algorithm), [directory / url.rpartition("/")[2] for url in urls]
    for url, path in zip(urls, paths, strict=True):
        try:
            with urllib.request.urlopen(url, timeout=60) as source, path.open("wb") as file:
                shutil.copyfileobj(source, file)
        except urllib.error.URLError as error:
            raise InputError(
                f"{url} could not be downloaded ({error.reason}). Point --data at a copy."
            ) from None
        digest.update(path.read_bytes())
    if digest.hexdigest() != expected:
        raise InputError(f"The download from {urls[0]} does not have the checksum {checksum}.")
    return paths


def _create_if_missing(directory: Path, populate: Callable[[Path], object]) -> Path:
    if not directory.exists():
        with write_atomically(directory) as staging_directory:
            staging_directory.mkdir()
            populate(staging_directory)
    return directory


def fetch_cifar(data_directory: Path, class_count: int) -> Path:
    name, checksum = _CIFAR[class_count]

    def populate(staging_directory: Path) -> None:
        url = f"https://www.cs.toronto.edu/~kriz/cifar-{class_count}-binary.tar.gz"
        (path,) = download_files([url], checksum, staging_directory)
        with tarfile.open(path) as archive:
            archive.extractall(staging_directory.parent, filter="data")
        path.unlink()

    return _create_if_missing(data_directory / name, populate)


def fetch_tu_dataset(data_directory: Path, name: str) -> Path:
    def populate(staging_directory: Path) -> None:
        url = f"https://www.chrsmrrs.com/graphkerneldatasets/{name}.zip"
        (path,) = download_files([url], _TU[name], staging_directory)
        with zipfile.ZipFile(path) as archive:
            archive.extractall(staging_directory)
        (staging_directory / name).rename(staging_directory / "raw")
        path.unlink()

    return _create_if_missing(data_directory / "TUDataset" / name, populate)


def fetch_planetoid(data_directory: Path, name: str) -> Path:
    prefix = f"https://github.com/kimiyoung/planetoid/raw/master/data/ind.{name.lower()}"
    urls = [f"{prefix}.{part}" for part in _PLANETOID_PARTS]
    directory = data_directory / "Planetoid" / name / "raw"
    return _create_if_missing(
        directory,
        lambda staging_directory: download_files(urls, _PLANETOID[name], staging_directory),
    )


def fetch_mrpc(data_directory: Path) -> Path:
    def populate(staging_directory: Path) -> None:
        """GLUE's split: its development pairs are taken out of the corpus's training set."""
        corpus, dev_ids = (
            download_files([url], checksum, staging_directory)[0] for url, checksum in _MRPC.items()
        )
        header, *lines = corpus.read_text("utf-8-sig").strip("\n").split("\n")
        held_out = [line.split() for line in dev_ids.read_text().splitlines()]
        for name, is_held_out in ("train", False), ("dev", True):
            split_lines = [
                line for line in lines if (line.split("\t")[1:3] in held_out) == is_held_out
            ]
            (staging_directory / f"{name}.tsv").write_text(
                "\n".join([header, *split_lines, ""]), "utf-8"
            )

    return _create_if_missing(data_directory / "MRPC", populate)
