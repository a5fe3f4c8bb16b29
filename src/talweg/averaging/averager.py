"""The Averager, which applies any rule to a model during training."""

import math
import os
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from talweg.averaging.batchnorm import DEFAULT_BATCH_COUNT
from talweg.averaging.log import AveragerLog
from talweg.averaging.means import Mean
from talweg.averaging.module import AverageModule
from talweg.averaging.optimizers import (
    OptimizerFinder,
    Optimizers,
    SkippedStepDetector,
    collect_optimizers,
    defer_mode_switches,
    reset_momentum,
)
from talweg.averaging.recalibrator import BatchNormRecalibrator
from talweg.averaging.rules import PSWA, PowerEMA, Rule
from talweg.averaging.snapshots import SnapshotWriter
from talweg.averaging.state import AverageState, clone_tensors
from talweg.averaging.tensors import strip_wrappers
from talweg.distributed.communicator import Communicator
from talweg.distributed.shards import extract_real_shard, gather_full_tensors
from talweg.errors import InputError, TalwegError
from talweg.objective import Objective
from talweg.objective.batches import Forward
from talweg.objective.state import unwrap_model
from talweg.storage.checkpoints import save_weights

STATE_VERSION = 1


@dataclass(frozen=True)
class Period:
    """The outcome of a PSWA period. The losses are those of the guard, if there is one."""

    step: int
    restarted: bool
    live_loss: float | None = None
    average_loss: float | None = None


class Averager:
    """Averages the weights of `model` by `rule`. Call `step()` after each optimiser step.

    BatchNorm statistics are recomputed for the average, from `batchnorm_batches` of
    `batchnorm_data` (batches that `forward` can run, or an Objective). `refresh_batchnorm=False`
    averages the running statistics instead.

    Given `optimizer` (one or several), a step that a gradient scaler skipped is not sampled. PSWA
    resets the momentum at a restart. Given a held-out `guard`, it restarts only if the average has
    the lower loss.

    With PowerEMA, a snapshot for `reconstruct_ema` goes to `snapshot_directory` every
    `snapshot_every` steps. `total_steps` is the run's length, if known. `name` distinguishes
    several Averagers in the log of one `run`.

    The average is stored on `device`, by default with the weights. Under torch.distributed every
    rank makes the same calls, unless `distributed=False` makes this rank independent.
    """

    def __init__(
        self,
        model: nn.Module,
        rule: Rule,
        *,
        optimizer: Optimizers = None,
        batchnorm_data: Iterable[Any] | Objective | None = None,
        batchnorm_batches: int | None = DEFAULT_BATCH_COUNT,
        refresh_batchnorm: bool = True,
        forward: Forward | None = None,
        guard: Objective | None = None,
        device: torch.device | str | None = None,
        run: str | os.PathLike[str] | None = None,
        name: str | None = None,
        total_steps: float | None = None,
        snapshot_directory: str | os.PathLike[str] | None = None,
        snapshot_every: float | None = None,
        distributed: bool = True,
    ) -> None:
        if not isinstance(model, nn.Module) or not isinstance(rule, Rule):
            raise InputError("Averager takes a torch module and a rule, such as talweg.EMA(0.999).")
        is_finite_run = total_steps is not None and 0 < total_steps < math.inf
        total_steps = int(total_steps) if total_steps and is_finite_run else None
        self.model, self._rule = unwrap_model(model), rule.in_steps(total_steps)
        self.steps = 0
        self.periods: list[Period] = []
        restarts = isinstance(rule, PSWA) and rule.restart
        if guard is not None and not restarts:
            raise InputError(f"guard= decides on restarts, and {rule} makes none.")
        self._optimizers = collect_optimizers(optimizer)
        self._optimizer_finder = OptimizerFinder() if restarts and optimizer is None else None
        self._guard = guard and guard.replace(model=self.model).pinned()
        self._device = None if device is None else torch.device(device)
        self._distributed = distributed
        # A finished period's mean needs its own storage unless the next period starts from it.
        keep_previous = isinstance(rule, PSWA) and not (restarts and rule.count_start and not guard)
        self._state = AverageState(
            self.model,
            self.rule,
            keep_previous=keep_previous,
            device=self._device,
            recalibrates=refresh_batchnorm,
            distributed=distributed,
        )
        self._recalibrator = None
        if refresh_batchnorm:
            self._recalibrator = BatchNormRecalibrator(
                self.model, batchnorm_data, forward, batchnorm_batches, distributed
            )
        self._live_weights: dict[str, Tensor] | None = None
        self._reload_hook: RemovableHandle | None = None
        self._reported_skip_count = 0
        self._applied_context = ExitStack()
        self._average_module: AverageModule | None = None
        self._skip_detector = None
        # With every > 1, a sample after one skipped step still differs from the previous sample.
        if self._optimizers and self.rule.every == 1:
            self._skip_detector = SkippedStepDetector(self._optimizers)
            weakref.finalize(self, self._skip_detector.close)
        self._snapshot_writer = None
        if snapshot_directory is not None or snapshot_every is not None:
            if snapshot_directory is None or not isinstance(rule, PowerEMA):
                raise InputError(
                    "Snapshots need snapshot_directory=, snapshot_every= and the rule PowerEMA()."
                )
            self._snapshot_writer = SnapshotWriter(
                self.model,
                self._state,
                rule,
                snapshot_directory,
                interval=snapshot_every,
                total_steps=total_steps,
                distributed=distributed,
            )
        self._log = AveragerLog(run, self.model, self.rule, name, distributed)
        if self._snapshot_writer:
            self._log.update_metadata(snapshot_directory=str(self._snapshot_writer.directory))
        self._apply_rule()

    @property
    def name(self) -> str | None:
        return self._log.name

    @property
    def rule(self) -> Rule:
        """The rule, in steps. It may be replaced by one that differs in its step counts."""
        return self._rule

    @rule.setter
    def rule(self, rule: Rule) -> None:
        if type(rule) is not type(self._rule):
            raise InputError(f"{self._rule} cannot be replaced by {rule}. Create a new Averager.")
        self._rule = rule.in_steps(None)
        self._state.set_rule(self._rule)
        self._log.update_metadata(rule=repr(self._rule))
        self._update_module()

    @property
    def module(self) -> nn.Module:
        """A module whose parameters are the running average, in eval mode and without gradients.

        It is always the same object. Its buffers are copies of the average's, renewed at each
        sample; for BatchNorm they are the running statistics, averaged by the same rule.
        """
        if self._average_module is None:
            self._average_module = AverageModule(
                self.model, self._state, self._device, self._update_module
            )
            self._state.track_statistics()
        self._update_module()
        return self._average_module.module

    @property
    def num_samples(self) -> int:
        """The number of samples in the average. For PSWA, those of one period."""
        return int(self._get_current_mean().count)

    @property
    def num_skipped(self) -> int:
        """The number of samples that were rejected for containing a NaN or an infinity."""
        return int(self._state.skipped_count)

    @property
    def is_applied(self) -> bool:
        return self._live_weights is not None

    def step(self) -> None:
        if self.is_applied:
            raise TalwegError(
                "step() was called while the model holds the average. Leave applied()."
            )
        self._remove_reload_hook()
        self._state.get_tensors()
        if self._recalibrator:
            self._recalibrator.record_modes()
        self._log.begin_training()
        self.steps += 1
        self._apply_rule(self._skip_detector.pop_skipped() if self._skip_detector else False)
        if self._snapshot_writer and self._snapshot_writer.is_due(self.steps):
            self.save_snapshot()

    @contextmanager
    def applied(self) -> Iterator[nn.Module]:
        """Load the average into the model inside the block; restore the live weights exactly."""
        is_outermost = not self.is_applied
        self.apply()
        try:
            yield self.model
        finally:
            if is_outermost:
                self.restore()

    def apply(self) -> None:
        """Load the average into the model, until `restore()` is called."""
        if self.is_applied:
            return
        if (skipped := self.num_skipped) > self._reported_skip_count:
            self._reported_skip_count = skipped
            warnings.warn(
                f"{skipped} of the samples had a NaN or an infinity, and were left out of the "
                "average. Has training diverged?",
                stacklevel=2,
            )
        tensors = self._state.get_tensors()
        self._live_weights = {
            name: view.to(self._device or view.device, copy=True)
            for name, view in tensors.views.items()
        }
        try:
            # A schedule-free optimiser's eval() would modify the average instead of its weights.
            self._applied_context.enter_context(defer_mode_switches(self._optimizers))
            if self.num_samples:
                self._state.write_mean(self._get_current_mean())
                if self._recalibrator:
                    self._recalibrator.recalibrate()
        except BaseException:
            self.restore()
            raise

    def restore(self) -> None:
        """Restore the weights that the model had before `apply()`."""
        if self._live_weights is not None:
            self._state.get_tensors().write_values(self._live_weights.items())
            self._live_weights = None
        self._applied_context.close()

    def average(self) -> dict[str, Tensor]:
        """Return a copy of the averaged tensors, unrounded, with their BatchNorm statistics."""
        with self.applied():
            tensors = self._state.get_tensors()
            views, averaged_names = tensors.views, set(self._state.averaged_names)
            if self.num_samples:
                values = self._state.iterate_applied_values(self._get_current_mean())
                views = views | {name: value for name, value in values if name in averaged_names}
            return clone_tensors(views, tensors.originals)

    def compare(self, held_out: Objective) -> tuple[float, float]:
        """Return the loss of the live weights and of the average, and log both."""
        if self.is_applied:
            raise TalwegError("compare() needs the live weights too. Call it outside applied().")
        held_out = held_out.replace(model=self.model)
        live_loss = held_out.value()
        with self.applied():
            average_loss = held_out.value()
        self._log.record_losses(self.steps, live_loss, average_loss)
        return live_loss, average_loss

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the averaged model's full state dict, with the unwrapped model's names."""
        with self.applied():
            state, communicator = (
                gather_full_tensors(self.model.state_dict()),
                Communicator(self._distributed),
            )
            plain = {strip_wrappers(name): value for name, value in state.items()}
            with communicator.propagate_errors():
                if communicator.rank == 0:
                    save_weights(plain, path)

    def save_snapshot(self) -> None:
        """Write a snapshot now, if there is a `snapshot_directory` and a new sample."""
        if self.is_applied and self._snapshot_writer:
            raise TalwegError("save_snapshot() needs the live weights. Call it outside applied().")
        if self._snapshot_writer and self.num_samples:
            sample_step = self.steps - self.steps % self.rule.every
            if self._snapshot_writer.write(sample_step):
                self._log.record_event(self.steps, "snapshot")

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state. Inside `applied()` it includes the live weights too."""
        state = {
            "version": STATE_VERSION,
            "rule": repr(self.rule),
            "steps": self.steps,
            "periods": [
                [period.step, period.restarted, period.live_loss, period.average_loss]
                for period in self.periods
            ],
            "batchnorm_layers": self._recalibrator.layer_names if self._recalibrator else [],
            "log": self._log.get_position(),
            "applied": self.is_applied,
            **self._state.state_dict(),
        }
        if self._snapshot_writer:
            state["snapshots"] = self._snapshot_writer.get_position()
        if self._live_weights is not None:
            state["live"] = clone_tensors(self._live_weights, self._state.get_tensors().originals)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume. A state that was saved inside `applied()` also restores the live weights."""
        self._check_loadable(state)
        self._remove_reload_hook()
        self._state.load_state_dict(state)
        self.steps, self._reported_skip_count = state["steps"], state["skipped"]
        self.periods = [
            Period(step=step, restarted=restarted, live_loss=live_loss, average_loss=average_loss)
            for step, restarted, live_loss, average_loss in state["periods"]
        ]
        if self._recalibrator:
            self._recalibrator.set_layers(state["batchnorm_layers"])
        self._log.resume(state["log"], self.steps)
        if self._snapshot_writer:
            self._snapshot_writer.resume(state.get("snapshots"))
        if state["applied"]:
            like = self._state.get_tensors().originals
            self._resume_live(
                {name: extract_real_shard(x, like[name]) for name, x in state["live"].items()}
            )
        if self._skip_detector:
            self._skip_detector.reset()
        self._update_module(has_new_weights=True)

    def _check_loadable(self, state: Mapping[str, Any]) -> None:
        if state.get("version") != STATE_VERSION:
            raise InputError(
                f"This is not an Averager's state of version {STATE_VERSION}: its version is "
                f"{state.get('version')}. A newer version needs a newer talweg."
            )
        if state["rule"] != repr(self.rule):
            raise InputError(f"The state was saved under {state['rule']}, not {self.rule}.")
        if state["applied"] and "live" not in state:
            raise InputError("The state was saved inside applied(). Load it inside applied() too.")
        if self.is_applied and not state["applied"]:
            raise InputError("The state was saved outside applied(). Load it outside too.")

    def _resume_live(self, live: dict[str, Tensor]) -> None:
        if self.is_applied:
            self._live_weights = live
            return

        def replace_average(*_: Any) -> None:
            tensors = self._state.get_tensors()
            views, average = tensors.views, self._get_current_mean().iterate_values()
            weights = ((views[name], x) for name, x in average if tensors.is_parameter(name))
            if all(view.equal(value.to(view)) for view, value in weights):
                tensors.write_values(live.items())

        self._state.get_tensors().write_values(live.items())
        # The model's checkpoint contains the average, and may be loaded after this state.
        self._reload_hook = self.model.register_load_state_dict_post_hook(replace_average)

    def _remove_reload_hook(self) -> None:
        if self._reload_hook:
            self._reload_hook.remove()
            self._reload_hook = None

    def _get_current_mean(self) -> Mean:
        """Return the current period's mean, or the previous one's until it has a new sample."""
        current, previous = self._state.means[0], self._state.means[-1]
        if isinstance(self.rule, PSWA) and previous is not current and previous.count_exceeds(0):
            return current if current.count_exceeds(self.rule.count_start) else previous
        return current

    def _update_module(self, has_new_sample: bool = False, has_new_weights: bool = False) -> None:
        if self._average_module:
            tensors, mean = self._state.get_tensors(), self._get_current_mean()
            if mean.count_exceeds(0):
                self._average_module.update(tensors, mean, has_changed=has_new_sample)
            else:
                self._average_module.update(tensors, None, has_changed=has_new_weights)

    def _apply_rule(self, was_skipped: bool | Tensor = False) -> None:
        rule = self.rule
        if self.steps == rule.first_step:
            self._log.record_event(self.steps, "start")
        if has_new_sample := rule.samples_at(self.steps):
            self._state.add_sample(self.steps, was_skipped)
            if self._recalibrator:
                self._recalibrator.invalidate()
            if rule.every > 1 and rule._logs_samples:
                self._log.record_event(self.steps, "sample")
        if isinstance(rule, PSWA) and (number := rule.period_ending_at(self.steps)):
            self._end_period(rule, number)
            has_new_sample = True
        self._update_module(has_new_sample, has_new_weights=True)

    def _end_period(self, rule: PSWA, number: int) -> None:
        period = self._restart() if rule.restart and self.num_samples else Period(self.steps, False)
        self.periods.append(period)
        self._log.record_event(
            self.steps, "restart" if period.restarted else "period", period=number
        )
        if period.live_loss is not None and period.average_loss is not None:
            self._log.record_losses(self.steps, period.live_loss, period.average_loss)
        if number == rule.periods:
            return
        means = self._state.means
        if self._get_current_mean() is means[0]:
            means.reverse()
        means[0].clear()
        if rule.count_start:
            self._state.add_sample(self.steps)

    def _restart(self) -> Period:
        guard = self._guard
        live_loss, average_loss = guard.value() if guard else None, None
        with self.applied():
            if guard and live_loss is not None:
                average_loss = guard.value()
                if not math.isfinite(average_loss) or live_loss <= average_loss:
                    return Period(self.steps, False, live_loss, average_loss)
            self._live_weights = None  # Prevents restore(), so the model keeps the average.
        finder = self._optimizer_finder
        for optimizer in finder.find_optimizers(self.model) if finder else self._optimizers:
            reset_momentum(optimizer)
        return Period(self.steps, True, live_loss, average_loss)
