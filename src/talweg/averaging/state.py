"""An Averager's means, bound by name to the model's tensors wherever those move."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from talweg._torch_compat import disable_autocast
from talweg.averaging.checkpoints.derived import DerivedState, SpectralNormState, find_derived_state
from talweg.averaging.kernels import check_finite
from talweg.averaging.means import Mean
from talweg.averaging.offload import OffloadWorker
from talweg.averaging.rules import Rule
from talweg.averaging.tensors import ModelTensors, TensorGroup, Treatment
from talweg.distributed.communicator import Communicator
from talweg.distributed.shards import clone_from_real_shard, extract_real_shard, gather_full_tensors
from talweg.errors import InputError
from talweg.storage.checkpoints.names import format_names


class AverageState:
    """The means that `rule` updates, then with `keep_previous` one for the previous period."""

    def __init__(
        self,
        model: nn.Module,
        rule: Rule,
        *,
        keep_previous: bool,
        device: torch.device | None,
        recalibrates: bool,
        distributed: bool,
    ) -> None:
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise InputError(
                "The model has no trainable parameters, so there is nothing to average."
            )
        self._model, self._rule, self._device = model, rule, device
        self._keep_previous = keep_previous
        self._recalibrates, self._distributed = recalibrates, distributed
        self._tracks_statistics = not recalibrates
        self._worker: OffloadWorker | None = None
        self.skipped_count = torch.zeros((), dtype=torch.int64)
        self._tensors = ModelTensors(model, (), self._tracks_statistics)
        self.derived, self._copied_names = _find_copied_state(self._tensors, set())
        self._groups = self._create_groups(self._tensors, self._copied_names)
        self._means = self._create_means(self._groups)

    @property
    def means(self) -> list[Mean]:
        if self._worker:
            self._worker.wait()
        return self._means

    @property
    def averaged_names(self) -> list[str]:
        return [name for group in self._groups if group.is_averaged for name in group.names]

    def get_tensors(self) -> ModelTensors:
        """Return the model's current tensors. If they have moved, the means move with them."""
        if not self._tensors.is_current():
            self._rescan_model()
        return self._tensors

    def track_statistics(self) -> None:
        """Average the BatchNorm running statistics too, for uses that cannot recalibrate them."""
        if not self._tracks_statistics:
            self._tracks_statistics = True
            self._rescan_model()

    def set_rule(self, rule: Rule) -> None:
        self._rule = rule
        self._means = self._restore_means(self._tensors, self._groups, self._view_means())

    def add_sample(self, step: int, is_repeated: bool | Tensor = False) -> None:
        """Add the tensors that `get_tensors()` last returned, if finite and not `is_repeated`."""
        sample = [group.flatten() for group in self._groups]
        if isinstance(is_repeated, Tensor):
            is_repeated = is_repeated.to(sample[0].device)
        is_valid = self._check_sample(sample, is_repeated)
        self._submit_update([*sample, is_valid], step)
        is_rejected = ~is_valid if is_repeated is False else ~(is_valid | is_repeated)
        self.skipped_count = self.skipped_count + is_rejected

    def iterate_applied_values(self, mean: Mean) -> Iterator[tuple[str, Tensor]]:
        """Yield the values of `mean` that replace the model's, before anything is recomputed."""
        excluded = self._tensors.statistic_names if self._recalibrates else ()
        return ((name, value) for name, value in mean.iterate_values() if name not in excluded)

    def write_mean(self, mean: Mean) -> None:
        """Copy `mean` into the model, and recompute the state that is derived from the weights."""
        tensors = self.get_tensors()
        tensors.write_values(self.iterate_applied_values(mean))
        communicator = Communicator(tensors.is_sharded)
        for norm in self.derived.spectral_norms:
            inputs = gather_full_tensors({n: tensors.originals[n] for n in norm.input_names})
            with communicator.propagate_errors():
                vectors = recompute_vectors(norm, inputs) if communicator.rank == 0 else {}
            for name, vector in communicator.all_gather_object(vectors)[0].items():
                tensors.originals[name].copy_(vector)

    def state_dict(self) -> dict[str, Any]:
        originals = self.get_tensors().originals
        means = [
            {
                **mean.get_counters(),
                "rows": [clone_tensors(row, originals) for row in mean.get_rows()],
            }
            for mean in self.means
        ]
        return {
            "means": means,
            "copied": sorted(self._copied_names),
            "skipped": int(self.skipped_count),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if len(state["means"]) != len(self.means):
            raise InputError("The state is of an Averager that differs from this one in guard=.")
        names = state["means"][0]["rows"][0].keys()
        tensors = ModelTensors(self._model, names, self._tracks_statistics)
        if unexpected := names - set(tensors.tracked_names):
            raise InputError(
                f"The state has {format_names(sorted(unexpected))}, which the model lacks."
            )
        parameter_names = filter(tensors.is_parameter, tensors.tracked_names)
        if missing := [name for name in parameter_names if name not in names]:
            raise InputError(f"The state lacks {format_names(missing)}, which the model trains.")
        derived, copied_names = _find_copied_state(tensors, set(names))
        copied_names.update(state["copied"])
        groups = self._create_groups(tensors, copied_names)
        self._means = self._restore_means(tensors, groups, state["means"])
        self._tensors, self._groups = tensors, groups
        self.derived, self._copied_names = derived, copied_names
        self.skipped_count = torch.tensor(state["skipped"])

    def _check_sample(self, sample: list[Tensor], is_repeated: bool | Tensor) -> Tensor:
        pairs = zip(sample, self._groups, strict=True)
        checked = [vector for vector, group in pairs if group.treatment is Treatment.AVERAGED]
        is_valid = check_finite(checked, sample[0].device)
        if is_repeated is not False:
            is_valid &= is_repeated ^ True
        communicator = Communicator(self._distributed)
        if communicator.world_size > 1 and self._may_differ_between_ranks():
            communicator.all_reduce_and(is_valid)
        return is_valid

    def _submit_update(self, tensors: list[Tensor], step: int) -> None:
        """`tensors` is the sample followed by its validity."""
        means = self.means[:1] if self._keep_previous else self.means

        def update_means(tensors: list[Tensor]) -> None:
            for mean in means:
                mean.add_sample(tensors[:-1], tensors[-1], step)

        if means[0].count.is_cpu and all(tensor.is_cuda for tensor in tensors):
            self._worker = self._worker or OffloadWorker()
            self._worker.submit(tensors, update_means)
        else:
            update_means(tensors)

    def _rescan_model(self) -> None:
        known_names = set(self._tensors.tracked_names)
        tensors = ModelTensors(self._model, known_names, self._tracks_statistics)
        if set(tensors.tracked_names) != known_names:
            self.derived, copied_names = _find_copied_state(tensors, known_names)
            self._copied_names |= copied_names
        groups = self._create_groups(tensors, self._copied_names)
        if [group.layout for group in groups] != [group.layout for group in self._groups]:
            self._means = self._restore_means(tensors, groups, self._view_means())
            self.skipped_count = self.skipped_count.cpu()
        self._tensors, self._groups = tensors, groups

    def _view_means(self) -> list[dict[str, Any]]:
        return [{**mean.get_counters(), "rows": mean.get_rows()} for mean in self.means]

    def _create_groups(self, tensors: ModelTensors, copied_names: set[str]) -> list[TensorGroup]:
        # Recalibration replaces the statistics, so tracking them must not affect the weights.
        unchecked_names = tensors.statistic_names if self._recalibrates else ()
        return tensors.create_groups(
            dict.fromkeys(unchecked_names, Treatment.UNCHECKED)
            | dict.fromkeys(copied_names, Treatment.COPIED)
        )

    def _create_means(self, groups: list[TensorGroup]) -> list[Mean]:
        # Tensors created in inference mode, as in a validation loop, are read-only outside it.
        with torch.inference_mode(False):
            means = self._rule.create_means(groups, self._device)
            if self._keep_previous:
                means += self._rule.create_means(groups, self._device)
            return means

    def _restore_means(
        self, tensors: ModelTensors, groups: list[TensorGroup], saved_means: Sequence[Any]
    ) -> list[Mean]:
        means = self._create_means(groups)
        for mean, saved in zip(means, saved_means, strict=True):
            if not saved["count"]:
                continue
            mean.set_counters(saved)
            for row, saved_row in zip(mean.get_rows(), saved["rows"], strict=True):
                for name, target in row.items():
                    target.copy_(_get_saved_value(tensors, name, saved_row))
        return means

    def _may_differ_between_ranks(self) -> bool:
        """Under DDP the parameters are equal on all ranks, but the buffers need not be."""
        tensors = self._tensors
        return tensors.is_sharded or any(
            not tensors.is_parameter(name)
            for group in self._groups
            if group.treatment is Treatment.AVERAGED
            for name in group.names
        )


def write_average(model: nn.Module, average: Mapping[str, Tensor]) -> None:
    """Copy a result of `Averager.average()` into the model."""
    tensors = ModelTensors(model, average.keys(), track_statistics=False)
    if unexpected := average.keys() - tensors.views.keys():
        raise InputError(
            f"The average has {format_names(sorted(unexpected))}, which the model lacks."
        )
    tensors.write_values([(name, _get_saved_value(tensors, name, average)) for name in average])


def clone_tensors(
    views: Mapping[str, Tensor], originals: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    return {name: clone_from_real_shard(view, originals[name]) for name, view in views.items()}


def recompute_vectors(
    norm: SpectralNormState, inputs: Mapping[str, Tensor], power_iterations: int | None = None
) -> dict[str, Tensor]:
    """Return the singular vectors of a spectral norm, in full precision even under autocast."""
    with disable_autocast():
        return norm.recompute(inputs, power_iterations=power_iterations)


def _find_copied_state(
    tensors: ModelTensors, known_names: set[str]
) -> tuple[DerivedState, set[str]]:
    """Return the derived state, and the names of floating-point buffers that have no mean."""
    tracked = {name: tensors.originals[name] for name in tensors.tracked_names}
    parameter_names = set(filter(tensors.is_parameter, tracked))
    derived = find_derived_state(tracked, trainable=parameter_names)
    # A buffer that starts with infinities is a mask, which must not invalidate every sample.
    new_names = tracked.keys() - parameter_names - known_names - tensors.statistic_names
    masks = {n for n in new_names if tracked[n].dtype.itemsize > 1 and tracked[n].isinf().any()}
    return derived, masks | derived.names


def _get_saved_value(tensors: ModelTensors, name: str, row: Mapping[str, Tensor]) -> Tensor:
    live = tensors.views[name]
    # A parameter that was frozen until now has had its current value in every sample.
    value = extract_real_shard(row[name], tensors.originals[name]) if name in row else live
    if value.shape == live.shape:
        return value
    if not tensors.is_parameter(name):
        return live
    raise InputError(
        f"The model has {name!r} as {tuple(live.shape)}, but the average has it as "
        f"{tuple(value.shape)}. Create the Averager once the shapes and sharding are final."
    )
