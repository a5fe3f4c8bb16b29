"""Node and graph classification tasks, on torch-geometric."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Batch
from torch_geometric.datasets import TUDataset
from torch_geometric.io import read_planetoid_data
from torch_geometric.utils import add_self_loops, sort_edge_index

from talweg.studies.data.downloads import fetch_planetoid, fetch_tu_dataset
from talweg.studies.study import Trial
from talweg.studies.task import Task, sample_batch_indices

SAMPLED_BATCH_COUNT, ROOT_NODE_COUNT, NEIGHBOR_COUNT = 20, 16, 10


def create_node_task(trial: Trial, name: str, sample_neighbors: bool) -> tuple[Task, int, int]:
    """Return the task on the public split, its feature count and its class count."""
    graph: Any = read_planetoid_data(str(fetch_planetoid(trial.data_directory, name)), name)
    x, y = F.normalize(graph.x, p=1), graph.y
    training, test = (mask.nonzero()[:, 0] for mask in (graph.train_mask, graph.test_mask))
    # Self-loops give an isolated node a neighbour to sample.
    sources, targets = sort_edge_index(add_self_loops(graph.edge_index, num_nodes=len(x))[0])
    degrees = sources.bincount()
    edge_offsets = degrees.cumsum(0) - degrees

    def sample_neighborhoods() -> Iterator[tuple[Tensor, ...]]:
        for _ in range(SAMPLED_BATCH_COUNT):
            levels = [training[torch.randint(len(training), (ROOT_NODE_COUNT,))]]
            for _ in range(2):
                parents = levels[-1].repeat_interleave(NEIGHBOR_COUNT)
                neighbor_indices = (torch.rand(len(parents)) * degrees[parents]).long()
                levels.append(targets[edge_offsets[parents] + neighbor_indices])
            nodes = torch.cat(levels)
            children = torch.arange(ROOT_NODE_COUNT, len(nodes))
            edge_index = torch.stack([children, (children - ROOT_NODE_COUNT) // NEIGHBOR_COUNT])
            yield x[nodes], edge_index, torch.arange(ROOT_NODE_COUNT), y[levels[0]]

    def create_full_batch(nodes: Tensor) -> list[Tensor]:
        edge_index = torch.stack([sources, targets]) if sample_neighbors else graph.edge_index
        return [tensor.to(trial.device) for tensor in (x, edge_index, nodes, y[nodes])]

    def forward(model: Any, batch: list[Tensor]) -> tuple[Tensor, Tensor]:
        features, edge_index, labelled_nodes, labels = batch
        return model(features, edge_index)[labelled_nodes], labels

    full_batches, test_batches = [create_full_batch(training)], [create_full_batch(test)]
    if sample_neighbors:
        task = Task(sample_neighborhoods, SAMPLED_BATCH_COUNT, test_batches, forward)
    else:
        task = Task(lambda: full_batches, 1, test_batches, forward)
    return task, x.shape[1], int(y.max()) + 1


def create_graph_task(
    trial: Trial, name: str, batch_size: int, test_fraction: float
) -> tuple[Task, int, float]:
    """Return the task on a seeded split, its feature count and its mean node count."""
    dataset: Any = TUDataset(str(fetch_tu_dataset(trial.data_directory, name).parent), name)
    order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(trial.seed))
    test, training = (
        [dataset[int(i)] for i in indices[: trial.size.max_examples]]
        for indices in order.tensor_split([int(test_fraction * len(order))])
    )

    def sample_epoch() -> Iterator[Any]:
        for indices in sample_batch_indices(len(training), batch_size):
            yield Batch.from_data_list([training[i] for i in indices.tolist()])

    task = Task(
        sample_epoch,
        math.ceil(len(training) / batch_size),
        [Batch.from_data_list(test[i : i + batch_size]) for i in range(0, len(test), batch_size)],
        lambda model, graphs: (model(graphs.x, graphs.edge_index, graphs.batch), graphs.y),
    )
    return task, dataset.num_features, sum(graph.num_nodes for graph in training) / len(training)
