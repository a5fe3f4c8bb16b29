"""Finding, reading and writing checkpoints, one tensor at a time and without running their code."""

from talweg.storage.checkpoints.base import Checkpoint, LazyTensor, WeightSet
from talweg.storage.checkpoints.finding import (
    Sources,
    argsort_by_step,
    find_checkpoints,
    list_checkpoints,
    shorten_labels,
)
from talweg.storage.checkpoints.formats import Source, open_checkpoint
from talweg.storage.checkpoints.loading import (
    load_weights,
    preserve_weights,
    read_state,
)
from talweg.storage.checkpoints.torch_file import load_torch_file
from talweg.storage.checkpoints.writing import check_output, save_weights, write_checkpoint

__all__ = [
    "Checkpoint",
    "LazyTensor",
    "Source",
    "Sources",
    "WeightSet",
    "argsort_by_step",
    "check_output",
    "find_checkpoints",
    "list_checkpoints",
    "load_torch_file",
    "load_weights",
    "open_checkpoint",
    "preserve_weights",
    "read_state",
    "save_weights",
    "shorten_labels",
    "write_checkpoint",
]
