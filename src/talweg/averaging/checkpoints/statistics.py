"""The BatchNorm statistics of an average: whether they are stale, and their recalibration.

A layer whose statistics are equal in all checkpoints was frozen, and is left unchanged.
"""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor, nn

from talweg.averaging.batchnorm import (
    Layers,
    create_refresh_objective,
    find_batchnorm_layers,
    refresh_batchnorm,
)
from talweg.averaging.checkpoints.mean import CheckpointMean, SetMean
from talweg.averaging.checkpoints.similarity import compute_variance_loss
from talweg.errors import InputError
from talweg.objective import Objective
from talweg.storage.checkpoints import Checkpoint, LazyTensor, load_weights, preserve_weights
from talweg.storage.checkpoints.loading import map_to_model, match_names, select_model_weights

# The largest fraction of the activations' variance that averaged statistics may overestimate.
# Above this, stale statistics can raise the loss of small networks by more than a tenth.
MAX_VARIANCE_LOSS = 0.15


def find_stale_sets(mean: CheckpointMean) -> dict[str, SetMean]:
    """Return the weight sets whose running statistics differ between the checkpoints."""
    return {
        key: set_mean
        for key, set_mean in mean.set_means.items()
        if any(h.name.endswith("running_mean") and not h.is_constant() for h in set_mean.histories)
    }


def check_averaged_statistics(key: str, set_mean: SetMean) -> None:
    """Raise if the checkpoints are too far apart for the mean of their statistics to hold."""
    variance_loss = compute_variance_loss(set_mean.histories, set_mean.coefficients)
    if variance_loss > MAX_VARIANCE_LOSS:
        raise InputError(
            f"The checkpoints are too far apart to average their BatchNorm statistics"
            f"{f' under {key!r}' if key else ''}: averaging the weights removes about "
            f"{variance_loss:.0%} of the activations' variance, and the limit is "
            f"{MAX_VARIANCE_LOSS:.0%}. Recompute the statistics with --task or --data "
            "(batchnorm_data= in Python), or pass --allow-stale-batchnorm "
            "(allow_stale_batchnorm=True)."
        )


def recalibrate_mean(mean: CheckpointMean, keys: Collection[str], data: Objective) -> set[str]:
    """Recompute the statistics of the sets under `keys` that match `data.model`.

    Return the keys of those sets. The model may also consist of several of them.
    """
    model, recalibrated = data.model, set[str]()
    data = create_refresh_objective(model, data, distributed=False)
    for key in keys:
        if key in recalibrated:
            continue
        try:
            view = select_model_weights(model, mean.select(key))
            names = match_names(model, view, resize_adapter=True)
        except InputError:
            continue
        matched_keys = {view.get_key(name) for name in names.values()}
        if key not in matched_keys:
            continue
        checkpoints = [
            c.select(None) if view.key is None else c for c in mean.set_means[key].checkpoints
        ]
        if not (layers := find_layers_with_changing_statistics(model, checkpoints)):
            continue
        recalibrate_checkpoint(view, data, layers)
        mean.update_weight_sets(view.weight_sets)
        recalibrated |= matched_keys
    return recalibrated


def recalibrate_checkpoint(checkpoint: Checkpoint, data: Objective, layers: Layers) -> None:
    """Replace the statistics of `layers` in `checkpoint`, and leave `data.model` unchanged."""
    with preserve_weights(data.model):
        load_weights(data.model, checkpoint, resize_adapter=True)
        statistics = recalibrate_statistics(data, layers)
        checkpoint.tensors = replace_statistics(checkpoint, data.model, statistics)


def find_layers_with_changing_statistics(
    model: nn.Module, checkpoints: Sequence[Checkpoint]
) -> Layers:
    layers = find_batchnorm_layers(model)
    if not layers:
        return {}
    first, last = (map_to_model(model, checkpoints[i], resize_adapter=True) for i in (0, -1))
    return {
        layer_name: layer
        for layer_name, layer in layers.items()
        if (name := qualify_name(layer_name, "running_mean")) in last
        and not torch.equal(first[name].read(), last[name].read())
    }


def recalibrate_statistics(data: Objective, layers: Layers) -> dict[str, Tensor]:
    """Recalibrate `layers` of `data.model` on all its batches, and return copies of the buffers."""
    refresh_batchnorm(
        data.model, data, layers=layers, max_batches=None, distributed=data.distributed
    )
    return {
        qualify_name(name, buffer): layer.get_buffer(buffer).to("cpu", copy=True)
        for name, layer in layers.items()
        for buffer in ("running_mean", "running_var")
    }


def replace_statistics(
    mean: Checkpoint, model: nn.Module, statistics: Mapping[str, Tensor]
) -> dict[str, LazyTensor]:
    """Return the tensors of `mean`, updated with `statistics`, which has the model's names."""
    tensors = dict(mean.tensors)
    names = match_names(model, mean, resize_adapter=True) if statistics else {}
    for name, value in statistics.items():
        tensors[names[name]] = LazyTensor.from_tensor(value.to(tensors[names[name]].dtype))
    return tensors


def qualify_name(layer_name: str, attribute: str) -> str:
    return f"{layer_name}.{attribute}" if layer_name else attribute
