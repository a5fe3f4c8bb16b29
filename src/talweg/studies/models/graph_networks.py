"""Graph networks, on torch-geometric."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric import nn as layers
from torch_geometric.utils import to_dense_adj, to_dense_batch, unbatch_edge_index

from talweg.studies.models.mlp import create_mlp

# Above this node count, padding a batch costs more than pooling its graphs one at a time.
MAX_PADDED_NODES = 250


def create_gcn(feature_count: int, class_count: int) -> nn.Module:
    return layers.GCN(feature_count, 16, 2, class_count, dropout=0.5)


def create_graphsage(feature_count: int, class_count: int) -> nn.Module:
    return layers.GraphSAGE(feature_count, 128, 2, class_count)


class GAT(nn.Module):
    def __init__(self, feature_count: int, class_count: int) -> None:
        super().__init__()
        self.first = layers.GATConv(feature_count, 8, heads=8, dropout=0.6)
        self.second = layers.GATConv(64, class_count, dropout=0.6)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        # The features are sparse, so draw dropout masks for the nonzero entries only.
        is_nonzero = x != 0
        x = x.masked_scatter(is_nonzero, F.dropout(x[is_nonzero], 0.6, self.training))
        return self.second(
            F.dropout(F.elu(self.first(x, edge_index)), 0.6, self.training), edge_index
        )


def _create_head(in_features: int, hidden_width: int, dropout: float) -> nn.Module:
    return create_mlp(
        (in_features, hidden_width, 2), lambda: nn.Sequential(nn.ReLU(), nn.Dropout(dropout))
    )


class GIN(nn.Module):
    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.body, self.head = (
            layers.GIN(feature_count, 32, 5, norm="batch_norm"),
            _create_head(32, 32, 0.5),
        )

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor) -> Tensor:
        return self.head(layers.global_add_pool(self.body(x, edge_index).relu(), batch))


class SAGPool(nn.Module):
    """The hierarchical variant: three stages that each keep half of the nodes."""

    def __init__(self, feature_count: int, hidden_width: int, dropout: float) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(
            layers.GCNConv(n, hidden_width) for n in (feature_count, hidden_width, hidden_width)
        )
        self.pools = nn.ModuleList(
            layers.SAGPooling(hidden_width, 0.5, layers.GCNConv) for _ in range(3)
        )
        for pool in self.pools:
            # Only this weight's sign is used, so weight decay would take it to zero and there flip
            # the ranking of the nodes from step to step.
            nn.init.ones_(pool.get_parameter("select.weight")).requires_grad_(False)
        self.head = _create_head(2 * hidden_width, hidden_width, dropout)

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor) -> Tensor:
        readouts = []
        for convolve, pool in zip(self.convolutions, self.pools, strict=True):
            x, edge_index, _, batch, *_ = pool(
                convolve(x, edge_index).relu(), edge_index, batch=batch
            )
            mean_and_max = layers.global_mean_pool(x, batch), layers.global_max_pool(x, batch)
            readouts.append(torch.cat(mean_and_max, 1))
        return self.head(sum(readouts))


class MinCutPool(nn.Module):
    """Two pooling stages, to a half and a quarter of `mean_node_count` clusters."""

    def __init__(
        self, feature_count: int, hidden_width: int, dropout: float, mean_node_count: float
    ) -> None:
        super().__init__()
        self.first = layers.GCNConv(feature_count, hidden_width)
        self.assignments = nn.ModuleList(
            nn.Linear(hidden_width, math.ceil(mean_node_count / n)) for n in (2, 4)
        )
        self.convolutions = nn.ModuleList(
            layers.DenseGraphConv(hidden_width, hidden_width) for _ in range(2)
        )
        self.head = _create_head(hidden_width, hidden_width, dropout)

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor) -> Tensor:
        x = self.first(x, edge_index).relu()
        node_counts = batch.bincount()
        if node_counts.max() <= MAX_PADDED_NODES:
            pooled, auxiliary_loss = self._pool(x, edge_index, batch)
        else:
            graphs = zip(
                x.split(node_counts.tolist()), unbatch_edge_index(edge_index, batch), strict=True
            )
            outputs, losses = zip(*(self._pool(*graph, None) for graph in graphs), strict=True)
            pooled, auxiliary_loss = torch.cat(outputs), torch.stack(losses).mean()
        # The training loop adds it to the loss.
        self.auxiliary_loss = auxiliary_loss
        return self.head(pooled)

    def _pool(self, x: Tensor, edge_index: Tensor, batch: Tensor | None) -> tuple[Tensor, Tensor]:
        x, node_mask = to_dense_batch(x, batch)
        adjacency, auxiliary_loss = (
            to_dense_adj(edge_index, batch, max_num_nodes=x.shape[1]),
            x.new_zeros(()),
        )
        for mask, assign, convolve in zip(
            (node_mask, None), self.assignments, self.convolutions, strict=True
        ):
            x, adjacency, cut_loss, orthogonality_loss = layers.dense_mincut_pool(
                x, adjacency, assign(x), mask
            )
            x, auxiliary_loss = (
                convolve(x, adjacency).relu(),
                auxiliary_loss + cut_loss + orthogonality_loss,
            )
        return x.mean(1), auxiliary_loss
