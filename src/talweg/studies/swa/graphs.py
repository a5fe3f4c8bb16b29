"""Adam against SWA on node and graph classification."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import nn
from torch.optim import Adam

from talweg.errors import InputError
from talweg.studies.study import Outcome, Study, Trial
from talweg.studies.swa.comparison import compare_with_swa
from talweg.studies.task import Task


class Recipe(NamedTuple):
    epoch_count: int
    learning_rate: float
    swa_start_epoch: int
    swa_learning_rate: float


_NODE_RECIPES = {
    "GCN": Recipe(200, 0.01, 180, 0.02),
    "GraphSAGE": Recipe(20, 0.003, 15, 0.01),
    "GAT": Recipe(300, 0.005, 270, 0.01),
}
# With the hidden width, dropout and batch size of the authors' code.
_POOLING_RECIPES = {
    "MinCutPool, NCI1": (Recipe(1000, 0.001, 900, 0.01), 64, 0.2, 64),
    "MinCutPool, DD": (Recipe(50, 0.001, 35, 0.01), 16, 0.2, 8),
    "MinCutPool, PROTEINS": (Recipe(500, 0.0001, 450, 0.001), 32, 0.2, 32),
    "SAGPool, NCI1": (Recipe(300, 0.003, 270, 0.01), 64, 0.3, 64),
    "SAGPool, DD": (Recipe(150, 0.003, 120, 0.005), 64, 0.5, 64),
    "SAGPool, PROTEINS": (Recipe(300, 0.003, 270, 0.01), 64, 0.5, 64),
}


def _require_torch_geometric(study_name: str) -> None:
    try:
        from torch_geometric.nn import GCNConv

        GCNConv(1, 1)
    # Depending on the Python and torch versions, it fails on import or in a layer's constructor.
    except (ImportError, AttributeError, TypeError):
        raise InputError(
            "This study needs torch-geometric, on Python 3.14 and torch 2.15. In a checkout, run: "
            f'make graph-study ARGS="{study_name}"'
        ) from None


def _compare_with_adam(
    trial: Trial, task: Task, model: nn.Module, recipe: Recipe, weight_decay: float = 5e-4
) -> Outcome:
    return compare_with_swa(
        trial,
        task,
        model,
        Adam(model.parameters(), recipe.learning_rate, weight_decay=weight_decay),
        epoch_count=recipe.epoch_count,
        swa_start_epoch=recipe.swa_start_epoch,
        swa_learning_rates=(recipe.swa_learning_rate, recipe.swa_learning_rate),
    )


def _run_node_classification(case: str, trial: Trial) -> Outcome:
    _require_torch_geometric("nodes")
    from talweg.studies.data.graphs import create_node_task
    from talweg.studies.models.graph_networks import GAT, create_gcn, create_graphsage

    architecture, dataset = case.split(", ")
    task, *dimensions = create_node_task(trial, dataset, architecture == "GraphSAGE")
    factories: dict[str, Callable[..., nn.Module]] = {
        "GCN": create_gcn,
        "GraphSAGE": create_graphsage,
        "GAT": GAT,
    }
    model = trial.create_model(partial(factories[architecture], *dimensions))
    return _compare_with_adam(trial, task, model, _NODE_RECIPES[architecture])


def _run_pooling(case: str, trial: Trial) -> Outcome:
    _require_torch_geometric("pooling")
    from talweg.studies.data.graphs import create_graph_task
    from talweg.studies.models.graph_networks import MinCutPool, SAGPool

    architecture, dataset = case.split(", ")
    recipe, width, dropout, batch_size = _POOLING_RECIPES[case]
    task, feature_count, mean_node_count = create_graph_task(trial, dataset, batch_size, 0.2)
    if architecture == "SAGPool":
        model = trial.create_model(lambda: SAGPool(feature_count, width, dropout))
    else:
        model = trial.create_model(
            lambda: MinCutPool(feature_count, width, dropout, mean_node_count)
        )
    return _compare_with_adam(trial, task, model, recipe)


def _run_mutag(trial: Trial) -> Outcome:
    _require_torch_geometric("mutag")
    from talweg.studies.data.graphs import create_graph_task
    from talweg.studies.models.graph_networks import GIN

    task, feature_count, _ = create_graph_task(trial, "MUTAG", 64, test_fraction=0.1)
    model = trial.create_model(lambda: GIN(feature_count))
    return _compare_with_adam(trial, task, model, Recipe(300, 0.01, 270, 0.02), weight_decay=0)


def _create_study(
    title: str, run: Callable[[str, Trial], Outcome], published: dict[str, tuple[float, float]]
) -> Study:
    figures = {case: {"Adam": adam, "SWA": swa} for case, (adam, swa) in published.items()}
    return Study(title, {case: partial(run, case) for case in published}, figures)


STUDIES = {
    "nodes": _create_study(
        "Adam and SWA on node classification (Table 2)",
        _run_node_classification,
        {
            "GCN, Cora": (81.2, 81.3),
            "GCN, CiteSeer": (70.5, 70.8),
            "GCN, PubMed": (79.5, 79.6),
            "GraphSAGE, Cora": (80.2, 79.3),
            "GraphSAGE, CiteSeer": (69.8, 69.7),
            "GraphSAGE, PubMed": (77.8, 77.7),
            "GAT, Cora": (81.6, 81.7),
            "GAT, CiteSeer": (70.6, 70.4),
            "GAT, PubMed": (76.1, 76.2),
        },
    ),
    "pooling": _create_study(
        "Adam and SWA on graph classification (Table 3)",
        _run_pooling,
        {
            "MinCutPool, NCI1": (74.78, 75.25),
            "MinCutPool, DD": (79.67, 80.86),
            "MinCutPool, PROTEINS": (76.44, 77.34),
            "SAGPool, NCI1": (71.63, 72.57),
            "SAGPool, DD": (71.89, 70.87),
            "SAGPool, PROTEINS": (77.73, 78.37),
        },
    ),
    "mutag": Study(
        "Adam and SWA for GIN on MUTAG", {"GIN": _run_mutag}, {"GIN": {"Adam": 89.0, "SWA": 84.0}}
    ),
}
