"""The mean of LoRA adapters: Σ cᵢ·BᵢAᵢ = [c₁B₁ … cₙBₙ]·[A₁; …; Aₙ], which has rank Σ rᵢ.

Where the rank is limited, the truncated SVD of that product is computed from its factors.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from talweg.averaging.checkpoints.history import MismatchError, TensorHistory
from talweg.errors import InputError
from talweg.storage.checkpoints import Checkpoint, LazyTensor
from talweg.storage.checkpoints.adapters import (
    PEFT_PREFIX,
    AdapterConfig,
    LoraLayer,
    compute_alpha_divisor,
    compute_lora_scale,
    find_lora_layers,
)

# The largest relative error of a truncation that the user did not request.
_MAX_IMPLICIT_ERROR = 0.01


@dataclass(frozen=True)
class LoraMean:
    """The new factors of every layer, at the scale of the newest adapter."""

    tensors: dict[str, LazyTensor]
    config: AdapterConfig | None
    is_resized: bool = False
    squared_error: float = 0.0
    squared_norm: float = 0.0
    """The squared Frobenius norm of the exact mean update. Zero if nothing was truncated."""


@dataclass(frozen=True)
class _LayerHistory:
    down: TensorHistory
    up: TensorHistory
    alpha: TensorHistory | None
    """Kohya's files store each layer's alpha beside its factors."""
    scale: float
    """The scale of the newest adapter."""
    coefficients: list[float]
    """Each checkpoint's coefficient, times its scale relative to the newest."""

    @property
    def stacked_rank(self) -> int:
        return sum(tensor.shape[0] for tensor in self.down.tensors)


def average_lora_layers(
    checkpoints: Sequence[Checkpoint],
    histories: Mapping[str, TensorHistory],
    coefficients: Sequence[float],
    max_rank: int | None,
) -> LoraMean:
    """Stack the factors, and truncate them to `max_rank`.

    Without `max_rank`, a checkpoint whose loader requires the same shapes keeps its rank.
    """
    config = checkpoints[-1].adapter
    layers = {
        layer: _collect_layer_history(layer, checkpoints, histories, coefficients)
        for layer in find_lora_layers(histories)
    }
    if not layers:
        return LoraMean({}, config)
    keep_rank = max_rank is None and not _can_change_rank(checkpoints[-1], layers)
    tensors: dict[str, LazyTensor] = {}
    ranks_and_scales = {}
    squared_error = squared_norm = 0.0
    for layer, history in layers.items():
        rank = history.down.newest.shape[0] if keep_rank else history.stacked_rank
        rank = min(rank, max_rank or rank)
        if keep_rank or max_rank is not None:
            down, up, singular_values = _truncate_layer(history, rank)
            energies = (history.scale * singular_values).square()
            squared_error += float(energies[rank:].sum())
            squared_norm += float(energies.sum())
        else:
            down, up = _stack_layer(history)
        tensors |= {layer.down: down, layer.up: up}
        if history.alpha is not None:
            alpha = history.alpha.newest
            tensors[history.alpha.name] = LazyTensor.from_tensor(
                torch.full(alpha.shape, history.scale * rank, dtype=alpha.dtype)
            )
        ranks_and_scales[layer.name.removeprefix(PEFT_PREFIX)] = rank, history.scale
    if keep_rank and squared_error > _MAX_IMPLICIT_ERROR**2 * squared_norm:
        rank = max(rank for rank, _ in ranks_and_scales.values())
        raise InputError(
            f"{checkpoints[-1].name} has LoRA layers of rank {rank}, at which the mean of their "
            f"updates has a relative error of {math.sqrt(squared_error / squared_norm):.1%}. "
            f"Accept that with --lora-rank {rank} (lora_rank= in Python), or get the exact "
            f"mean, for a model of that rank and the same scale, with --lora-rank "
            f"{max(history.stacked_rank for history in layers.values())}."
        )
    is_resized = any(tensors[name].shape != histories[name].newest.shape for name in tensors)
    if config is not None and is_resized:
        config = _resize_config(config, ranks_and_scales)
    return LoraMean(tensors, config, is_resized, squared_error, squared_norm)


def _collect_layer_history(
    layer: LoraLayer,
    checkpoints: Sequence[Checkpoint],
    histories: Mapping[str, TensorHistory],
    coefficients: Sequence[float],
) -> _LayerHistory:
    down, up = histories[layer.down], histories[layer.up]
    _check_factor_shapes(down, up)
    alpha = histories.get(f"{layer.name}.alpha")
    ranks = [tensor.shape[0] for tensor in down.tensors]
    if alpha is not None:
        scales = [float(a.read()) / rank for a, rank in zip(alpha.tensors, ranks, strict=True)]
    else:
        scales = [
            1.0 if c.adapter is None else compute_lora_scale(c.adapter, layer.name, rank)
            for c, rank in zip(checkpoints, ranks, strict=True)
        ]
    scaled = [c * scale / scales[-1] for c, scale in zip(coefficients, scales, strict=True)]
    return _LayerHistory(down, up, alpha, scales[-1], scaled)


def _check_factor_shapes(down: TensorHistory, up: TensorHistory) -> None:
    for source, a, b in zip(down.sources, down.tensors, up.tensors, strict=True):
        is_same_layer = a.shape[1:] == down.newest.shape[1:] and b.shape[:1] == up.newest.shape[:1]
        is_matrix_product = len(a.shape) > 1 and a.shape[:1] == b.shape[1:2]
        if not (is_same_layer and is_matrix_product and math.prod(b.shape[2:]) == 1):
            raise MismatchError(
                f"{source} has {down.name!r} as {a.shape} and {up.name!r} as {b.shape}, which do "
                f"not multiply to a layer of {down.sources[-1]}."
            )


def _can_change_rank(newest: Checkpoint, layers: Mapping[LoraLayer, _LayerHistory]) -> bool:
    """Whether the loader reads the rank from the file, and not from a model built beforehand."""
    if newest.adapter is not None:
        return True
    has_base_weights = any(
        f"{layer.name}.{attribute}" in newest.tensors
        for layer in layers
        for attribute in ("weight", "base_layer.weight")
    )
    if has_base_weights or newest.key != "":
        return False
    if all(history.alpha is not None for history in layers.values()):
        return True
    # Diffusers infers the rank from the shapes, unless the metadata has a configuration.
    is_safetensors = newest.path is not None and newest.path.suffix == ".safetensors"
    has_config = "lora_adapter_metadata" in (newest.weight_sets[""].metadata or {})
    has_adapter_name = any(".default" in layer.down for layer in layers)
    return is_safetensors and not has_config and not has_adapter_name


def _resize_config(
    config: AdapterConfig, ranks_and_scales: Mapping[str, tuple[int, float]]
) -> AdapterConfig:
    ranks = {f"^{name}": rank for name, (rank, _) in ranks_and_scales.items()}
    alphas = {
        f"^{name}": scale * compute_alpha_divisor(config, rank)
        for name, (rank, scale) in ranks_and_scales.items()
    }
    rank, alpha = max(ranks.values()), max(alphas.values())
    resized = config | {
        "r": rank,
        "lora_alpha": round(alpha) if math.isclose(alpha, round(alpha)) else alpha,
        "rank_pattern": {name: value for name, value in ranks.items() if value != rank},
        "alpha_pattern": {name: value for name, value in alphas.items() if value != alpha},
    }
    # PEFT runs the initialisation before it loads the weights, and these two limit the rank.
    if config.get("init_lora_weights") in ("orthogonal", "mica"):
        resized["init_lora_weights"] = True
    return resized


def _stack_layer(history: _LayerHistory) -> tuple[LazyTensor, LazyTensor]:
    def create_factor(factor: TensorHistory, weights: Sequence[float], dim: int) -> LazyTensor:
        shape = list(factor.newest.shape)
        shape[dim] = history.stacked_rank
        read = partial(_concatenate_factors, factor, weights, dim, factor.newest.dtype)
        return LazyTensor(tuple(shape), factor.newest.dtype, read)

    ones = [1.0] * len(history.coefficients)
    return create_factor(history.down, ones, 0), create_factor(history.up, history.coefficients, 1)


def _concatenate_factors(
    factor: TensorHistory, weights: Sequence[float], dim: int, dtype: torch.dtype
) -> Tensor:
    parts = []
    for source, tensor, weight in zip(factor.sources, factor.tensors, weights, strict=True):
        parts.append(tensor.read().to(dtype) * weight)
        if not parts[-1].isfinite().all():
            raise factor.create_non_finite_error(source)
    return torch.cat(parts, dim)


def _truncate_layer(history: _LayerHistory, rank: int) -> tuple[LazyTensor, LazyTensor, Tensor]:
    """Return the best factors of `rank`, and all singular values of the exact product.

    The SVD is of a matrix no larger than the stacked rank, between the factors' QR bases.
    """
    ones = [1.0] * len(history.coefficients)
    down = _concatenate_factors(history.down, ones, 0, torch.float64).flatten(1)
    up = _concatenate_factors(history.up, history.coefficients, 1, torch.float64).flatten(1)
    (down_basis, down_core), (up_basis, up_core) = torch.linalg.qr(down.T), torch.linalg.qr(up)
    left, singular_values, right = torch.linalg.svd(up_core @ down_core.T, full_matrices=False)
    # The rows of `down` keep their norm, and so its gradients if training continues. Were both
    # factors zero in a direction of singular value zero, that direction would never train.
    row_norm = float(down.norm(dim=1).mean()) or 1.0
    down = row_norm * right[:rank] @ down_basis.T
    up = up_basis @ left[:, :rank] * (singular_values[:rank] / row_norm)
    padding = rank - len(down)
    down_template, up_template = history.down.newest, history.up.newest
    down = F.pad(down, (0, 0, 0, padding)).reshape(rank, *down_template.shape[1:])
    up = F.pad(up, (0, padding)).reshape(len(up), rank, *up_template.shape[2:])
    return (
        LazyTensor.from_tensor(down.to(down_template.dtype)),
        LazyTensor.from_tensor(up.to(up_template.dtype)),
        singular_values,
    )
