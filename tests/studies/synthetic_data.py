"""Small random data datasets in the publishers' layouts."""

import pickle

import numpy as np
import scipy.sparse
from PIL import Image


def write_all_datasets(root):
    random = np.random.default_rng(0)
    for write in write_cifar, write_tu_datasets, write_planetoid, write_mrpc, write_images:
        write(root, random)
    return root


def create_directory(*parts):
    path = parts[0].joinpath(*parts[1:])
    path.mkdir(parents=True)
    return path


def write_cifar(root, random):
    cifar10_files = [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]
    datasets = {
        "cifar-10-batches-bin": (cifar10_files, 1, 10),
        "cifar-100-binary": (["train", "test"], 2, 100),
    }
    for name, (files, label_size, class_count) in datasets.items():
        path = create_directory(root, name)
        for file in files:
            records = random.integers(256, size=(16, label_size + 3072), dtype=np.uint8)
            records[:, :label_size] %= class_count
            records.tofile(path / f"{file}.bin")


def write_tu_datasets(root, random, graph_count=20, node_count=6):
    ring = np.arange(graph_count * node_count).reshape(graph_count, node_count) + 1
    edges = np.stack([ring.ravel(), np.roll(ring, 1, 1).ravel()], 1)
    tables = {
        "A": np.concatenate([edges, edges[:, ::-1]]),
        "graph_indicator": np.repeat(np.arange(graph_count) + 1, node_count),
        "graph_labels": np.arange(graph_count) % 2,
        "node_labels": random.integers(3, size=graph_count * node_count),
    }
    for name in "MUTAG", "PROTEINS":
        path = create_directory(root, "TUDataset", name, "raw")
        for part, table in tables.items():
            np.savetxt(path / f"{name}_{part}.txt", table, "%d", ", ")


def write_planetoid(root, random, node_count=560, test_count=30):
    x = scipy.sparse.csr_matrix((random.random((node_count, 12)) < 0.3).astype(np.float32))
    y, train_count = np.eye(3)[random.integers(3, size=node_count)], node_count - test_count
    parts = {"x": x[:20], "y": y[:20], "allx": x[:train_count], "ally": y[:train_count]}
    parts |= {"tx": x[train_count:], "ty": y[train_count:]}
    parts["graph"] = {i: [(i - 1) % node_count, (i + 1) % node_count] for i in range(node_count)}
    path = create_directory(root, "Planetoid", "Cora", "raw")
    for name, part in parts.items():
        (path / f"ind.cora.{name}").write_bytes(pickle.dumps(part))
    np.savetxt(path / "ind.cora.test.index", np.arange(train_count, node_count), "%d")


def write_mrpc(root, random):
    path = create_directory(root, "MRPC")
    lines = [f'{i % 2}\t{i}\t{i}\t"He left at {i}.\tShe stayed.' for i in range(8)]
    for name in "train", "dev":
        (path / f"{name}.tsv").write_text("\n".join(["Quality", *lines, ""]), "utf-8-sig")


def write_images(root, random):
    for split in "train", "val":
        for name in "cat", "dog":
            path = create_directory(root, "images", split, name)
            for i in range(3):
                pixels = random.integers(256, size=(40, 50, 3), dtype=np.uint8)
                Image.fromarray(pixels).save(path / f"{i}.png")
