"""The weighted mean of every weight set in checkpoints. Each tensor is computed when it is read."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from torch import Tensor

from talweg.averaging.checkpoints.adapters import check_adapter_configs, check_adapter_tensors
from talweg.averaging.checkpoints.derived import DerivedState, find_derived_state
from talweg.averaging.checkpoints.history import (
    MismatchError,
    TensorHistory,
    check_compatible,
    collect_tensor_histories,
    is_continuous,
)
from talweg.averaging.checkpoints.lora import LoraMean, average_lora_layers
from talweg.errors import InputError, NonFiniteError
from talweg.storage.checkpoints import Checkpoint, LazyTensor, WeightSet
from talweg.storage.checkpoints.names import format_names


@dataclass(frozen=True)
class SetMean:
    """The mean of one weight set, and what it was computed from."""

    weight_set: WeightSet
    checkpoints: Sequence[Checkpoint]
    """The checkpoints that have this set, each with it selected."""
    coefficients: Sequence[float]
    histories: Sequence[TensorHistory]
    """The tensors that are averaged elementwise."""
    lora: LoraMean


class CheckpointMean(Checkpoint):
    """A mean with the keys and tensor names of `template`, the newest checkpoint."""

    def __init__(
        self,
        template: Checkpoint,
        weight_sets: dict[str, WeightSet],
        set_means: dict[str, SetMean],
        notes: list[str],
    ) -> None:
        super().__init__("the average", weight_sets=weight_sets)
        self._set_key(template.key)
        self.is_key_explicit = template.is_key_explicit
        self.template, self.set_means, self.notes = template, set_means, notes

    @property
    def lora_error(self) -> float | None:
        """The relative Frobenius error of the truncated LoRA updates, if there are any."""
        means = [set_mean.lora for set_mean in self.set_means.values()]
        if not (squared_norm := sum(mean.squared_norm for mean in means)):
            return None
        return math.sqrt(sum(mean.squared_error for mean in means) / squared_norm)


def compute_checkpoint_mean(
    checkpoints: Sequence[Checkpoint],
    coefficients: Sequence[float],
    *,
    exact_adapters: bool = False,
    lora_rank: int | None = None,
) -> CheckpointMean:
    """Return the lazy mean of `checkpoints`, oldest first, with derived state made consistent.

    `coefficients` must have a positive sum. With `exact_adapters`, an adapter equals the mean of
    the merged weights, up to truncation to `lora_rank`, or raises. Without it, its parameters are
    averaged like any others.
    """
    if lora_rank is not None and lora_rank < 1:
        raise InputError(f"lora_rank must be positive, got {lora_rank}.")
    terms = [(c, w) for c, w in zip(checkpoints, coefficients, strict=True) if w]
    newest = terms[-1][0]
    weight_sets, set_means, notes = dict(newest.weight_sets), {}, []
    for key, weight_set in newest.weight_sets.items():
        views, view_coefficients = zip(*_select_weight_set(terms, key), strict=True)
        normalized = [coefficient / sum(view_coefficients) for coefficient in view_coefficients]
        if weight_set.kind == "auxiliary" and key != newest.key:
            tensors = _average_auxiliary_tensors(views, normalized)
            weight_sets[key] = replace(weight_set, tensors=tensors)
            continue
        try:
            set_means[key] = _average_weight_set(views, normalized, exact_adapters, lora_rank)
        except MismatchError as error:
            if newest.key in (key, None):
                raise
            if not newest.is_key_explicit:
                raise InputError(
                    f"Under {key!r}, {error} To keep that set as {newest.name} has it, pass "
                    f"--key {newest.key or repr('')} (key= in Python)."
                ) from None
            notes.append(f"The tensors under {key!r} do not match, and are those of {newest.name}.")
            continue
        weight_sets[key] = set_means[key].weight_set
        if set_means[key].lora.is_resized and weight_set.adapter is None and lora_rank is None:
            notes.append(
                "The LoRA factors are stacked, so each rank is the sum of the inputs' ranks. "
                "Limit it with --lora-rank (lora_rank= in Python)."
            )
        if len(views) < len(terms):
            names = format_names(view.name for view in views)
            notes.append(
                f"The weights under {key!r} are the mean of {names}, which alone have them."
            )
    return CheckpointMean(newest, weight_sets, set_means, notes)


def _select_weight_set(
    terms: Sequence[tuple[Checkpoint, float]], key: str
) -> Iterator[tuple[Checkpoint, float]]:
    """Yield the checkpoints that have the set which the newest has under `key`."""
    newest = terms[-1][0]
    for checkpoint, coefficient in terms:
        if key == newest.key:
            yield checkpoint, coefficient
        elif key in checkpoint.weight_sets:
            yield checkpoint.select(key), coefficient
        else:
            # A file inside a checkpoint's directory may have the step in its name.
            pattern = re.compile(r"\d+".join(map(re.escape, re.split(r"\d+", key))))
            unmatched = checkpoint.weight_sets.keys() - newest.weight_sets.keys()
            if len(candidates := list(filter(pattern.fullmatch, unmatched))) == 1:
                yield checkpoint.select(candidates[0]), coefficient
            elif newest.key is None and key in newest.state_dict_keys:
                raise MismatchError(
                    f"{newest.name} has weights under {key!r}, but {checkpoint.name} has not. "
                    "Select one set with --key (key= in Python)."
                )


def _average_weight_set(
    checkpoints: Sequence[Checkpoint],
    coefficients: Sequence[float],
    exact_adapters: bool,
    lora_rank: int | None,
) -> SetMean:
    newest = checkpoints[-1]
    weight_set = newest.weight_sets[newest.key or ""]
    lora = LoraMean({}, newest.adapter)
    if len(checkpoints) == 1 and lora_rank is None:
        exact_adapters = False
    if exact_adapters:
        check_adapter_configs(checkpoints)
    histories = collect_tensor_histories(checkpoints)
    if exact_adapters:
        lora = average_lora_layers(checkpoints, histories, coefficients, lora_rank)
        check_adapter_tensors(histories, lora.tensors)
    derived = find_derived_state(newest.tensors)
    # While the codes are constant, the weights are linear in the scales.
    copied = derived.names - _check_quantized_constant(derived, histories)
    averaged = [
        h for name, h in histories.items() if name not in copied and name not in lora.tensors
    ]
    check_compatible(averaged)
    tensors = (
        newest.tensors | {h.name: h.create_mean(coefficients) for h in averaged} | lora.tensors
    )
    if len(checkpoints) > 1:
        tensors |= _create_spectral_norm_vectors(derived, tensors)
    weight_set = replace(weight_set, tensors=tensors, adapter=lora.config)
    return SetMean(weight_set, checkpoints, coefficients, averaged, lora)


def _check_quantized_constant(
    derived: DerivedState, histories: Mapping[str, TensorHistory]
) -> set[str]:
    """Raise if quantisation codes differ between checkpoints. Return their continuous scales."""
    continuous_scales = set()
    for codes, scales in derived.quantized.items():
        continuous = {name for name in scales if is_continuous(histories[name].newest.dtype)}
        for history in (histories[name] for name in (codes, *scales) if name not in continuous):
            if not history.is_constant():
                raise InputError(
                    f"{history.sources[-1]} has {history.name!r} as {history.newest.dtype}: it is "
                    "quantised, and differs between the checkpoints. Average unquantised "
                    "checkpoints, and quantise the result."
                )
        continuous_scales |= continuous
    return continuous_scales


def _create_spectral_norm_vectors(
    derived: DerivedState, tensors: Mapping[str, LazyTensor]
) -> dict[str, LazyTensor]:
    vectors = {}
    for state in derived.spectral_norms:
        recompute = cache(partial(state.recompute, {n: tensors[n] for n in state.input_names}))
        for name in state.u, state.v:
            read = partial(lambda compute, name: compute()[name], recompute, name)
            vectors[name] = LazyTensor(tensors[name].shape, tensors[name].dtype, read)
    return vectors


def _average_auxiliary_tensors(
    checkpoints: Sequence[Checkpoint], coefficients: Sequence[float]
) -> dict[str, LazyTensor]:
    """Average the vectors that could be parameters. Scalars, histories and NaNs are metrics."""
    tensors = dict(checkpoints[-1].tensors)
    sources = [checkpoint.name for checkpoint in checkpoints]
    for name, newest in checkpoints[-1].tensors.items():
        versions = [c.tensors[name] for c in checkpoints if name in c.tensors]
        is_aligned = all((t.shape, t.dtype) == (newest.shape, newest.dtype) for t in versions)
        if newest.shape and is_aligned and len(versions) == len(checkpoints):
            mean = TensorHistory(name, sources, versions).create_mean(coefficients)
            read = partial(_read_finite_mean, mean, newest)
            tensors[name] = LazyTensor(newest.shape, newest.dtype, read)
    return tensors


def _read_finite_mean(mean: LazyTensor, newest: LazyTensor) -> Tensor:
    try:
        return mean.read()
    except NonFiniteError:
        return newest.read()
