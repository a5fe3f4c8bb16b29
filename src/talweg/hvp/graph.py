"""Backward passes through an autograd graph, and traversal of its nodes."""

import functools
import graphlib
import itertools
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from talweg._pytree import collect_tensors
from talweg._torch_compat import get_function_class, get_saved_tensor_names, run_engine
from talweg.errors import DerivativeError

# None stands for zero.
OptionalTensors = Sequence[Tensor | None]
Root = Tensor | GradientEdge


def run_backward(
    outputs: Sequence[Root | None],
    inputs: Sequence[Root],
    cotangents: OptionalTensors,
    create_graph: bool = False,
) -> OptionalTensors:
    """Return Σ cotangent·∂output/∂input for each input. The graph is retained."""
    pairs = [
        (output, cotangent)
        for output, cotangent in zip(outputs, cotangents, strict=True)
        if output is not None and cotangent is not None and getattr(output, "requires_grad", True)
    ]
    if not pairs or not inputs:
        return [None] * len(inputs)
    roots, seeds = zip(*pairs, strict=True)
    try:
        # Rules rely on the caller's thread-local state, and run faster without a thread switch.
        with torch.autograd.set_multithreading_enabled(False):
            return run_engine(roots, seeds, inputs, create_graph)
    except RuntimeError as error:
        missing = re.search(r"derivative for '?([\w:]+).* is not implemented", str(error))
        if missing is None:
            raise
        raise DerivativeError(
            f"PyTorch has no second derivative for {missing[1]}. Write that operation with "
            "simpler ones, or measure only the layers after it, with last_layers= or params=."
        ) from error


def iterate_nodes(*roots: Root, stop_at: Iterable[Any] = ()) -> Iterator[Any]:
    """Yield each node of the graph behind `roots`, without entering the nodes of `stop_at`."""
    visited = {None, *stop_at}
    starts = {root.grad_fn if isinstance(root, Tensor) else root.node for root in roots}
    stack: list[Any] = list(starts - visited)
    visited.update(stack)
    while stack:
        yield (node := stack.pop())
        unvisited = {source for source, _ in node.next_functions} - visited
        visited |= unvisited
        stack += unvisited


def find_custom_functions(nodes: Iterable[Any]) -> set[Any]:
    """Return the `autograd.Function` classes among `nodes` that are not talweg's."""
    classes = set(map(get_function_class, nodes)) - {None}
    return {each for each in classes if not each.__module__.startswith("talweg.")}


def compute_leaf_masks(tensor: Tensor) -> dict[Any, int]:
    """Map each node behind `tensor` to a bit mask of the leaves that it depends on."""
    sources = {
        node: {source for source, _ in node.next_functions} - {None}
        for node in iterate_nodes(tensor)
    }
    masks: dict[Any, int] = {}
    bits = (1 << index for index in itertools.count())
    for node in graphlib.TopologicalSorter(sources).static_order():
        source_masks = [masks[source] for source in sources[node]]
        masks[node] = functools.reduce(operator.or_, source_masks) if source_masks else next(bits)
    return masks


def find_rules(nodes: Iterable[Any]) -> dict[Any, Any]:
    """Map each node that a `DerivativeRule` created to that rule."""
    return {node: node.derivative_rule for node in nodes if hasattr(node, "derivative_rule")}


def measure_graph_bytes(roots: Sequence[Root], excluded: Iterable[Tensor]) -> int:
    """Return the bytes that the graph behind `roots` holds, apart from the `excluded` tensors."""
    nodes = list(iterate_nodes(*roots))
    rules = set(find_rules(nodes).values())
    saved = [
        [getattr(node, name) for name in get_saved_tensor_names(node.__class__)] for node in nodes
    ]
    attributes = [getattr(owner, "__dict__", None) for owner in (*nodes, *rules)]
    sizes = _get_storage_sizes(collect_tensors([saved, attributes]))
    return sum(sizes[address] for address in sizes.keys() - _get_storage_sizes(excluded).keys())


def _get_storage_sizes(tensors: Iterable[Tensor]) -> dict[int, int]:
    dense = (t for t in tensors if type(t) is Tensor and t.layout == torch.strided)
    storages = (tensor.untyped_storage() for tensor in dense)
    return {storage.data_ptr(): storage.nbytes() for storage in storages}
