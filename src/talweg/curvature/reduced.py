"""The parameters of the reduced Hessian: those of the layers that run last."""

from contextlib import suppress
from typing import Any

from talweg._torch_compat import get_sequence_number
from talweg.distributed.parallelism import detect_parallelism
from talweg.errors import InputError
from talweg.hvp.backend import Batch
from talweg.hvp.graph import iterate_nodes
from talweg.hvp.huggingface import use_differentiable_attention
from talweg.hvp.linearization import HessianLinearization
from talweg.hvp.mode import DoubleBackwardMode
from talweg.hvp.parameters import (
    LeafParameters,
    ParameterRef,
    ParameterSubset,
    list_parameter_refs,
)
from talweg.hvp.precision import use_precision
from talweg.hvp.problem import Problem
from talweg.objective import Objective
from talweg.objective.batches import PROBE_BATCH_SIZE, take_first_examples
from talweg.objective.loaders import preserve_loader_state
from talweg.objective.objective import EMPTY_OBJECTIVE_MESSAGE


def select_last_layers(objective: Objective, layer_count: int) -> ParameterSubset:
    refs = [ref for ref in list_parameter_refs(objective.model) if ref.parameter.requires_grad]
    communicator = objective.communicator
    with communicator.propagate_errors(), use_precision("highest"):
        orders = communicator.all_gather_object(_list_layers_in_reverse(objective, refs))
    if (order := next(filter(None, orders), None)) is None:
        raise InputError(EMPTY_OBJECTIVE_MESSAGE)
    if not 1 <= layer_count <= len(order):
        raise InputError(
            f"last_layers is {layer_count}, and the model has {len(order)} trainable layers."
        )
    selected = set(order[:layer_count])
    return ParameterSubset.from_refs(objective.model, (r for r in refs if r.layer in selected))


def _list_layers_in_reverse(objective: Objective, refs: list[ParameterRef]) -> list[str]:
    """The order is read from the graph, so layers that never reach the loss do not count."""
    with preserve_loader_state(objective.batches, objective.seed) as batches:
        batch = next(iter(batches), None)
    if batch is None:
        return []
    # Untied, so that an output head does not select the embedding that shares its weight.
    subset = ParameterSubset(objective.model, [[ref] for ref in refs])
    parallelism = detect_parallelism(subset.model, [], objective.communicator)
    problem = Problem(objective, subset, HessianLinearization, parallelism.model_group)
    leaves = LeafParameters(subset, subset.dtype)
    layers = {id(leaf): ref.layer for leaf, ref in zip(leaves.variables, refs, strict=True)}

    def trace_layers(data: Any) -> list[str]:
        with (
            use_differentiable_attention(objective.model, prefer_sdpa=False),
            problem.run_forward(
                Batch(data), DoubleBackwardMode(leaves, is_first_order=True)
            ) as run,
        ):
            nodes = sorted(iterate_nodes(run[0].loss), key=get_sequence_number, reverse=True)
        sources = (source for node in nodes for source, _ in node.next_functions)
        used = (layers.get(id(getattr(source, "variable", None))) for source in sources)
        return list(dict.fromkeys(filter(None, used)))

    # The model may have a fixed batch size. Any other error is raised again by the full batch.
    with suppress(Exception):
        return trace_layers(take_first_examples(batch, PROBE_BATCH_SIZE))
    return trace_layers(batch)
