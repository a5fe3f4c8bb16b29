"""BatchNorm statistics for the model's current weights.

They are the moments of each layer's input if all examples were one batch and dropout were
disabled, so they do not depend on the batch size or on the distribution over ranks.

One pass gives that for the first layer only, because earlier layers normalise each batch by its
own moments. Each further layer needs one more pass, which stops at that layer. A deep network
skips those passes if the variance between batches is too small to matter.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler

from talweg._torch_compat import BatchNorm
from talweg.averaging.tensors import iterate_modules
from talweg.distributed.communicator import Communicator
from talweg.distributed.fsdp import find_sharded_modules
from talweg.errors import InputError, NonFiniteError
from talweg.objective import Objective
from talweg.objective.batches import Forward, run_model
from talweg.objective.loaders import preserve_loader_state
from talweg.objective.materialization import materialize_batches
from talweg.objective.state import unwrap_model

DEFAULT_BATCH_COUNT = 50
# With more layers than this, one pass suffices if at most this fraction of each layer's variance
# is between batches. Shuffled batches of about 30 examples satisfy that; sorted ones do not.
_MAX_EXACT_LAYER_COUNT, _MAX_BETWEEN_BATCH_FRACTION = 8, 0.05

Layers = Mapping[str, BatchNorm]
# A layer's name, and the index of its call within one forward pass.
CallSite = tuple[str, int]


@dataclass(frozen=True)
class Moments:
    count: int
    mean: Tensor
    variance: Tensor
    between_batch_variance: Tensor

    @staticmethod
    def compute(activations: Tensor) -> "Moments":
        x = activations.to(torch.promote_types(activations.dtype, torch.float32))
        reduced_dimensions = [0, *range(2, x.ndim)]
        # Ten times faster on a CPU than var_mean.
        mean = x.mean(reduced_dimensions, keepdim=True)
        variance = (x - mean).square_().mean(reduced_dimensions)
        return Moments(
            x.numel() // x.shape[1], mean.flatten(), variance, torch.zeros_like(variance)
        )

    @staticmethod
    def pool(parts: Sequence["Moments"]) -> "Moments":
        """Combine by the law of total variance, in float64 on the CPU."""
        count = sum(part.count for part in parts)
        weights = torch.tensor([part.count / count for part in parts], dtype=torch.float64)
        columns = zip(
            *((part.mean, part.variance, part.between_batch_variance) for part in parts),
            strict=True,
        )
        means, variances, between_variances = (
            torch.stack(column).cpu().double() for column in columns
        )
        mean = weights @ means
        variance_of_means = weights @ (means - mean).square()
        return Moments(
            count,
            mean,
            weights @ variances + variance_of_means,
            weights @ between_variances + variance_of_means,
        )

    def is_homogeneous(self) -> bool:
        fractions = (self.between_batch_variance / self.variance).nan_to_num()
        return bool(fractions.mean() <= _MAX_BETWEEN_BATCH_FRACTION)


def find_batchnorm_layers(model: nn.Module) -> dict[str, BatchNorm]:
    """Return the layers that have running statistics, frozen or not."""
    return {
        name: module
        for name, module in iterate_modules(unwrap_model(model))
        if isinstance(module, BatchNorm) and module.running_mean is not None
    }


def find_stale_layers(model: nn.Module) -> dict[str, BatchNorm]:
    """Return the layers whose statistics depend on the weights: those that are not frozen.

    In a training model a frozen layer is one in eval mode. Where the whole model is in eval mode,
    it is one whose scale needs no gradient although other parameters do.
    """
    model = unwrap_model(model)
    layers = {
        name: layer
        for name, layer in find_batchnorm_layers(model).items()
        if layer.track_running_stats
    }
    if model.training or any(layer.training for layer in layers.values()):
        return {name: layer for name, layer in layers.items() if layer.training}
    if any(parameter.requires_grad for parameter in model.parameters()):
        return {
            name: layer
            for name, layer in layers.items()
            if not layer.affine or layer.weight.requires_grad
        }
    return layers


def create_refresh_objective(
    model: nn.Module,
    batches: Iterable[Any] | Objective,
    *,
    forward: Forward | None = None,
    max_batches: int | None = DEFAULT_BATCH_COUNT,
    distributed: bool = True,
) -> Objective:
    """Return an Objective over at most `max_batches` materialized batches on each rank."""
    if isinstance(batches, Objective):
        forward, batches = forward or batches.forward, batches.batches
    if max_batches is not None and max_batches < 1:
        raise InputError(f"max_batches must be at least 1 or None, got {max_batches}.")
    # An Objective would read an iterator to its end.
    initial_batches = [] if isinstance(batches, Iterator) else batches
    data = Objective(model, initial_batches, forward=forward, distributed=distributed)

    def read_batches() -> int:
        nonlocal data
        data = data.replace(batches=sample_batches(batches, max_batches))
        return len(data.batches)  # type: ignore[arg-type]

    batch_counts = Communicator(distributed).gather_results(read_batches)
    # Sharded ranks run every forward pass together, so each needs a batch.
    if not (min(batch_counts) if find_sharded_modules(model) else max(batch_counts)):
        raise InputError("There are no batches to take BatchNorm statistics from.")
    return data


def derive_refresh_objective(objective: Objective, batches: Iterable[Any] | Objective) -> Objective:
    """Return a refresh objective for `objective.model`. Plain batches use its `forward`."""
    forward = None if isinstance(batches, Objective) else objective.forward
    return create_refresh_objective(
        objective.model, batches, forward=forward, distributed=objective.distributed
    )


def sample_batches(batches: Iterable[Any], limit: int | None) -> Sequence[Any]:
    """Materialize at most `limit` batches. From data in a fixed order, they are evenly spaced."""
    if limit is not None and isinstance(batches, Sequence):
        batches = _select_evenly(batches, limit)
    elif limit is not None and isinstance(batches, DataLoader):
        batches = _subsample_loader(getattr(batches, "base_dataloader", batches), limit)
    return take_first_batches(batches, limit)


def _select_evenly[T](items: Sequence[T], limit: int) -> Sequence[T]:
    if len(items) <= limit:
        return items
    return [items[(2 * index + 1) * len(items) // (2 * limit)] for index in range(limit)]


def _subsample_loader(loader: DataLoader[Any], limit: int) -> DataLoader[Any]:
    """The first batches of an unshuffled data set may all have one class."""
    batch_sampler = loader.batch_sampler
    if type(batch_sampler) is not BatchSampler:
        return loader
    sampler, size = batch_sampler.sampler, batch_sampler.batch_size
    order: Sequence[Any]
    if isinstance(sampler, SequentialSampler):
        order = range(len(sampler))
    elif isinstance(sampler, DistributedSampler) and not sampler.shuffle:
        order = list(sampler)
    else:
        return loader
    if len(batch_sampler) <= limit:
        return loader
    indices = _select_evenly(range(len(batch_sampler)), limit)
    return DataLoader(
        loader.dataset,
        batch_sampler=[list(order[index * size : (index + 1) * size]) for index in indices],
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )


def take_first_batches(batches: Iterable[Any], limit: int | None) -> Sequence[Any]:
    if limit is None or (isinstance(batches, Sequence) and len(batches) <= limit):
        return materialize_batches(batches)
    with preserve_loader_state(batches) as loader:
        return materialize_batches(islice(loader, limit))


def refresh_batchnorm(
    model: nn.Module,
    batches: Iterable[Any] | Objective,
    *,
    forward: Forward | None = None,
    max_batches: int | None = DEFAULT_BATCH_COUNT,
    layers: Layers | None = None,
    exact: bool | None = None,
    distributed: bool = True,
) -> None:
    """Set the running statistics of `layers`, by default all that are not frozen.

    Nothing else changes, and an error leaves the statistics unchanged too. `exact=True` always
    runs one pass for each layer, and `exact=False` a single pass.
    """
    layers = find_stale_layers(model) if layers is None else layers
    if not layers:
        return
    data = create_refresh_objective(
        model, batches, forward=forward, max_batches=max_batches, distributed=distributed
    )
    measured = measure_input_moments(data, layers, exact, distributed)
    for name, moments in measured.items():
        if moments.count < 2:
            raise InputError(f"BatchNorm layer {name!r} got one example; a variance needs two.")
    for name, moments in measured.items():
        unbiased = moments.variance * moments.count / (moments.count - 1)
        set_statistics(layers[name], moments.mean, unbiased)


def measure_input_moments(
    data: Objective, layers: Layers, exact: bool | None, distributed: bool
) -> dict[str, Moments]:
    """Return the input moments of each layer that the batches reach."""
    communicator = Communicator(distributed)
    batch_counts = communicator.gather_results(lambda: len(materialize_batches(data.batches)))

    def run_pass(
        fixed_moments: Mapping[CallSite, Moments], target: CallSite | None
    ) -> dict[CallSite, Moments]:
        run_locally = partial(
            _MeasurementPass(layers, fixed_moments, target).run, data, max(batch_counts)
        )
        parts = communicator.gather_results(run_locally, find_sharded_modules(data.model))
        pooled = _pool_by_key(item for part in parts for item in part.items())
        for (name, _), moments in pooled.items():
            if not moments.variance.isfinite().all():
                raise NonFiniteError(
                    f"The input of BatchNorm layer {name!r} has a NaN or an infinity. "
                    "Check the weights and the batches."
                )
        return pooled

    measured = run_pass({}, None)
    if exact is None:
        exact = len(measured) <= _MAX_EXACT_LAYER_COUNT or not all(
            moments.is_homogeneous() for moments in measured.values()
        )
    if exact and sum(batch_counts) > 1:
        for depth, site in enumerate(list(measured)[1:], start=1):
            measured[site] = run_pass(dict(islice(measured.items(), depth)), site).get(
                site, measured[site]
            )
    return _pool_by_key((name, moments) for (name, _), moments in measured.items())


class _TargetReached(Exception):
    """Stops a forward pass at the target layer."""


class _MeasurementPass:
    """One pass over the batches. Layers without `fixed_moments` use each batch's own moments."""

    def __init__(
        self, layers: Layers, fixed_moments: Mapping[CallSite, Moments], target: CallSite | None
    ) -> None:
        self._layers, self._fixed_moments, self._target = layers, fixed_moments, target
        self._batch_moments: list[tuple[CallSite, Moments]] = []
        self._call_counts: Counter[str] = Counter()

    def run(self, data: Objective, max_batch_count: int) -> dict[CallSite, Moments]:
        batches, sharded_modules = (
            materialize_batches(data.batches),
            find_sharded_modules(data.model),
        )
        if sharded_modules:
            self._target = None  # FSDP2 does not recover from an exception.
        with ExitStack() as stack, data.isolate_state(), torch.no_grad():
            for module in sharded_modules:
                stack.callback(module.reshard)
            for name, layer in self._layers.items():
                hook = partial(self._forward_pre_hook, name)
                stack.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            for batch in batches:
                self._run_forward(data, batch)
            measured = _pool_by_key(self._batch_moments)
            # Sharded ranks run each forward pass together, even after their last batch.
            for _ in range(max_batch_count - len(batches) if sharded_modules else 0):
                self._run_forward(data, batches[0])
        return measured

    def _run_forward(self, data: Objective, batch: Any) -> None:
        self._call_counts.clear()
        with suppress(_TargetReached):
            run_model(data.model, batch, data.forward)

    def _forward_pre_hook(self, name: str, layer: BatchNorm, args: Any, kwargs: Any) -> None:
        site = (name, self._call_counts[name])
        self._call_counts[name] += 1
        activations = args[0] if args else next(iter(kwargs.values()))
        if not activations.numel():
            return
        moments = self._fixed_moments.get(site)
        if moments is None:
            moments = Moments.compute(activations)
            self._batch_moments.append((site, moments))
        if site == self._target:
            raise _TargetReached
        set_statistics(layer, moments.mean, moments.variance)


def _pool_by_key(items: Iterable[tuple[Any, Moments]]) -> dict[Any, Moments]:
    groups = defaultdict(list)
    for key, moments in items:
        groups[key].append(moments)
    return {key: Moments.pool(parts) for key, parts in groups.items()}


def set_statistics(layer: Any, mean: Tensor, variance: Tensor) -> None:
    # Cast before the transfer, because MPS has no float64.
    layer.running_mean.copy_(mean.to(layer.running_mean.dtype))
    layer.running_var.copy_(variance.to(layer.running_var.dtype))
