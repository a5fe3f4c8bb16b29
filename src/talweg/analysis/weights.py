"""Loading checkpoints into the user's model in turn, without losing its weights or theirs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from talweg._pytree import map_tensors
from talweg.errors import InputError
from talweg.storage.checkpoints import (
    Checkpoint,
    Source,
    load_weights,
    open_checkpoint,
    preserve_weights,
)
from talweg.storage.checkpoints.loading import collect_model_tensors, map_to_model


def open_unaliased(source: Source, model: nn.Module, key: str | None) -> Checkpoint:
    """Open `source`, copying the tensors that loading other weights into `model` would change."""
    if isinstance(source, nn.Module):
        source, key = source.state_dict(), ""
    if isinstance(source, Mapping):
        addresses = set(map(_get_address, collect_model_tensors(model).values()))
        source = map_tensors(
            lambda t: t.detach().to("cpu", copy=True) if _get_address(t) in addresses else t, source
        )
    return open_checkpoint(source, key=key)


@contextmanager
def restore_weights_on_exit(model: nn.Module, checkpoint: Checkpoint) -> Iterator[None]:
    """Like `preserve_weights`, but with no copy if `checkpoint` is a file of the same weights."""
    if checkpoint.path is None or not _has_weights_of(model, checkpoint):
        with preserve_weights(model):
            yield
        return
    try:
        yield
    finally:
        load_weights(model, checkpoint, resize_adapter=True)


def _get_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def _has_weights_of(model: nn.Module, checkpoint: Checkpoint) -> bool:
    try:
        stored = map_to_model(model, checkpoint)
    except InputError:  # An adapter of another rank; any other mismatch is raised when it loads.
        return False
    tensors = collect_model_tensors(model)
    return all(torch.equal(t.read().to(tensors[name]), tensors[name]) for name, t in stored.items())
