"""An Averager's BatchNorm statistics: which layers need them, from what data, and when."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from talweg.averaging.batchnorm import (
    create_refresh_objective,
    find_batchnorm_layers,
    find_stale_layers,
    measure_input_moments,
    refresh_batchnorm,
    set_statistics,
)
from talweg.averaging.tensors import strip_wrappers
from talweg.errors import InputError
from talweg.objective import Objective
from talweg.objective.batches import Forward
from talweg.objective.materialization import materialize_batches
from talweg.storage.checkpoints.names import format_names


class BatchNormRecalibrator:
    """Reads the batches once, so that all refreshes use the same data and errors are early."""

    def __init__(
        self,
        model: nn.Module,
        batches: Iterable[Any] | Objective | None,
        forward: Forward | None,
        max_batches: int | None,
        distributed: bool,
    ) -> None:
        self._model, self._distributed = model, distributed
        self._all_layers = list(find_batchnorm_layers(model).values())
        self._training_flags: list[bool] = []
        self._statistics: dict[str, tuple[Tensor, Tensor]] = {}
        self._data = None
        if self._all_layers and batches is not None:
            self._data = create_refresh_objective(
                model, batches, forward=forward, max_batches=max_batches, distributed=distributed
            )
            first_batch = self._data.replace(batches=materialize_batches(self._data.batches)[:1])
            measure_input_moments(first_batch, find_batchnorm_layers(model), False, distributed)
        self.set_layers(map(strip_wrappers, find_stale_layers(model)))

    def record_modes(self) -> None:
        """Update the set of frozen layers, which is observable only in training mode."""
        flags = [layer.training for layer in self._all_layers]
        if flags != self._training_flags and (self._model.training or any(flags)):
            self.set_layers(map(strip_wrappers, find_stale_layers(self._model)))
            self._training_flags = flags

    def set_layers(self, names: Iterable[str]) -> None:
        """Select the layers to recalibrate."""
        self.layer_names, self._training_flags = list(names), []
        self.invalidate()
        if self.layer_names and self._data is None:
            raise InputError(
                f"The model has BatchNorm layers ({format_names(self.layer_names)}), whose "
                "statistics do not match the averaged weights. Pass batchnorm_data=train_loader, "
                "or refresh_batchnorm=False to average the running statistics."
            )

    def invalidate(self) -> None:
        self._statistics = {}

    def recalibrate(self) -> None:
        """Set the statistics for the average, which must be loaded in the model."""
        if self._data is None:
            return
        all_layers = {
            strip_wrappers(name): layer
            for name, layer in find_batchnorm_layers(self._model).items()
        }
        layers: dict[str, Any] = {name: all_layers[name] for name in self.layer_names}
        for name, (mean, variance) in self._statistics.items():
            set_statistics(layers[name], mean, variance)
        if not self._statistics:
            refresh_batchnorm(
                self._model,
                self._data,
                layers=layers,
                max_batches=None,
                distributed=self._distributed,
            )
            self._statistics = {
                name: (layer.running_mean.clone(), layer.running_var.clone())
                for name, layer in layers.items()
            }
