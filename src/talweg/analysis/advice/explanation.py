"""An average's gain from curvature: mean L(wᵢ) − L(w̄) ≈ mean ½ (wᵢ − w̄)ᵀ H (wᵢ − w̄)."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from talweg.analysis.advice.combiner import CheckpointCombiner
from talweg.analysis.advice.evaluator import CandidateEvaluator
from talweg.analysis.advice.result import Ablation, Explanation, Weights
from talweg.analysis.advice.search import Finalists, create_uniform_weights
from talweg.analysis.advice.splits import count_batches
from talweg.averaging.batchnorm import Layers
from talweg.averaging.checkpoints.statistics import qualify_name
from talweg.curvature import Hessian
from talweg.errors import InputError
from talweg.linalg.lanczos import Lanczos
from talweg.storage.checkpoints import LazyTensor
from talweg.storage.checkpoints.loading import map_to_model

LANCZOS_STEPS = 30
# A Ritz pair counts as an outlier once its relative residual is below this.
_RESIDUAL_TOLERANCE = 0.1
# Lanczos vectors beyond two, or beyond this many bytes, are offloaded to the host or the disk.
_MAX_BASIS_BYTES = 1 << 28
_MAX_RUNNING_MEAN_COUNT = 16


def estimate_explanation_passes(checkpoint_count: int) -> int:
    """Return about how many passes over the confirmation split the ablation and the HVPs take."""
    return 2 * checkpoint_count + min(checkpoint_count, _MAX_RUNNING_MEAN_COUNT) + LANCZOS_STEPS


def compute_ablation(evaluator: CandidateEvaluator) -> Ablation:
    count = len(evaluator.combiner.checkpoints)

    def compute_loss(indices: Iterable[int]) -> float:
        weights = create_uniform_weights(list(indices), count)
        return evaluator.score_batches(evaluator.splits.confirmation, weights)[0].mean

    measured_lengths = range(count, 0, -math.ceil(count / _MAX_RUNNING_MEAN_COUNT))
    return Ablation(
        [compute_loss([index]) for index in range(count)],
        [compute_loss(range(n)) if n in measured_lengths else None for n in range(1, count + 1)],
    )


def explain_average(
    evaluator: CandidateEvaluator,
    finalists: Finalists,
    ablation: Ablation,
) -> Explanation | None:
    """Decompose the best average's gain on the confirmation split. None if no parameter varies."""
    combiner, objective = evaluator.combiner, evaluator.splits.confirmation
    weights = finalists.average.weights
    indices, mean = np.flatnonzero(weights).tolist(), combiner.compute_mean(weights)
    lora_means = [set_mean.lora for set_mean in getattr(mean, "set_means", {}).values()]
    if any(lora.squared_norm for lora in lora_means):
        raise InputError("A truncated adapter is not a linear function of the checkpoints.")
    is_stacked = any(lora.is_resized for lora in lora_means)
    open_member = partial(_open_member_state, combiner, weights, is_stacked=is_stacked)
    scores, _ = evaluator.score_batches(objective, weights)
    evaluator.load(weights)
    parameters = _find_varying_parameters(
        combiner, open_member(indices[0]), open_member(indices[-1])
    )
    if not parameters:
        return None
    states: Iterable[Mapping[str, LazyTensor]] = map(open_member, indices)
    if mean.adapter is not None:
        # Converting a prompt adapter writes to the model, which would invalidate the HVP graphs.
        states = list(states)
    hessian = Hessian(objective, params=parameters)
    layer_gains = dict.fromkeys(hessian.layers, 0.0)
    outlier_gain = first_order_gain = 0.0
    batch_count = count_batches(objective)
    with hessian.as_linear_operator(
        LANCZOS_STEPS, lambda *_: evaluator.progress.advance(batch_count)
    ) as operator:
        gradient = hessian.gradient() if combiner.batchnorm_layers else None
        memory = min(operator.memory, max(2 * operator.vector_bytes, _MAX_BASIS_BYTES))
        lanczos = Lanczos(dataclasses.replace(operator, memory=memory), capacity=LANCZOS_STEPS + 1)
        ritz = lanczos.run()
        is_outlier = (ritz.values > -min(ritz.values[-1], 0)) & (
            ritz.residuals < _RESIDUAL_TOLERANCE * ritz.values
        )
        for state, coefficient in zip(states, filter(None, weights), strict=True):
            displacement = _compute_displacement(state, hessian, combiner.batchnorm_layers)
            terms = operator.matvec(displacement).mul_(displacement)
            for name, layer_slice in hessian.layers.items():
                layer_gains[name] += coefficient * float(terms[layer_slice].sum()) / 2
            if gradient is not None:
                first_order_gain += coefficient * float(operator.inner(gradient, displacement))
            projections = lanczos.basis.project_out(displacement, 0, lanczos.expanded)
            components = (projections.cpu().numpy() @ ritz.coordinates)[is_outlier]
            outlier_gain += coefficient * float(ritz.values[is_outlier] @ components**2) / 2
    # The Hessian of a summed loss is that of the sum, but every reported loss is a mean.
    scale = 1 / float(scores.counts.sum()) if scores.summed else 1.0
    mean_loss = float(np.dot(weights, ablation.samples))
    return Explanation(
        measured=mean_loss - scores.mean,
        lag=mean_loss - float(np.dot(finalists.best_single.weights, ablation.samples)),
        layers={name: scale * gain for name, gain in layer_gains.items()},
        outliers=scale * outlier_gain,
        num_outliers=int(is_outlier.sum()),
        statistics=scale * first_order_gain,
    )


def _open_member_state(
    combiner: CheckpointCombiner, weights: Weights, index: int, is_stacked: bool
) -> dict[str, LazyTensor]:
    """Return checkpoint `index` in the shapes of the mean with `weights`."""
    checkpoint = combiner.checkpoints[index]
    if is_stacked:
        # A stacked adapter is linear in its up factor, in which each member has one block. A
        # coefficient of exactly zero would remove the other blocks.
        checkpoint = combiner.compute_mean(
            tuple(1.0 if i == index else 1e-20 * weight for i, weight in enumerate(weights))
        )
    return map_to_model(combiner.model, checkpoint, resize_adapter=True)


def _find_varying_parameters(
    combiner: CheckpointCombiner, first: Mapping[str, LazyTensor], last: Mapping[str, LazyTensor]
) -> list[Tensor]:
    """Return the parameters that training changed, whatever their `requires_grad` is now."""
    return [
        parameter
        for name, parameter in combiner.model.named_parameters()
        if name.rpartition(".")[0] in combiner.batchnorm_layers
        or (name in last and not torch.equal(first[name].read(), last[name].read()))
    ]


def _compute_displacement(
    state: Mapping[str, LazyTensor], hessian: Hessian, batchnorm_layers: Layers
) -> Tensor:
    """Return the parameter change that makes the model compute the same function as `state`."""

    def cast(tensor: Tensor) -> Tensor:
        return tensor.detach().to(hessian.device, hessian.dtype)

    folded: dict[str, Tensor] = {}
    # The model's running statistics differ from the checkpoint's, so the difference is folded into
    # the affine parameters.
    for name, layer in batchnorm_layers.items():
        if layer.affine:
            scale, shift, mean, variance = (
                cast(state[qualify_name(name, suffix)].read())
                for suffix in ("weight", "bias", "running_mean", "running_var")
            )
            slope = scale / (variance + layer.eps).sqrt()
            model_mean, model_variance = (
                cast(layer.get_buffer(suffix)) for suffix in ("running_mean", "running_var")
            )
            folded[qualify_name(name, "weight")] = slope * (model_variance + layer.eps).sqrt()
            folded[qualify_name(name, "bias")] = shift + slope * (model_mean - mean)
    displacement = torch.empty(hessian.shape[0], dtype=hessian.dtype, device=hessian.device)
    chunks = displacement.split([parameter.numel() for parameter in hessian.parameters.values()])
    for chunk, (name, parameter) in zip(chunks, hessian.parameters.items(), strict=True):
        value = folded[name] if name in folded else cast(state[name].read())
        chunk.copy_((value - cast(parameter)).flatten())
    return displacement
