"""The framework-independent part of AveragingCallback."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import tee
from pathlib import Path
from typing import Any

from torch import Tensor

from talweg.averaging import PSWA, Averager, PowerEMA, Rule
from talweg.averaging.batchnorm import DEFAULT_BATCH_COUNT, sample_batches
from talweg.averaging.optimizers import collect_optimizers, is_schedule_free
from talweg.distributed.shards import gather_full_tensors
from talweg.errors import InputError
from talweg.integrations.context import Metrics, State, TrainingContext
from talweg.objective import Objective
from talweg.objective.materialization import materialize_batches
from talweg.storage.checkpoints import preserve_weights

Name = str | None
"""A rule's name. None where the callback was given a single rule."""


class AveragingAdapter:
    """Keeps one Averager per rule. `options` are Averager's.

    `rule` is one rule, a list, or a mapping from names to rules. The first rule's average is the
    one that validation sees. `batchnorm_data` defaults to the training loader. `held_out` is a
    loader or an Objective on which each average is compared with the live weights.
    """

    def __init__(
        self,
        rule: Rule | Sequence[Rule] | Mapping[str, Rule],
        *,
        held_out: Any = None,
        **options: Any,
    ) -> None:
        self._rules = _name_rules(rule, options.pop("name", None))
        if sum(map(_restarts, self._rules.values())) > 1:
            raise InputError("At most one rule may restart training. Set restart=False on others.")
        self._held_out, self._options = held_out, options
        self.averagers: dict[Name, Averager] = {}

    @property
    def averager(self) -> Averager | None:
        """The first rule's Averager, once training has started."""
        return next(iter(self.averagers.values()), None)

    def _start(self, context: TrainingContext, saved: State | None) -> None:
        saved_by_name = _index_by_name(saved, next(iter(self._rules))) if saved else {}
        if missing := saved_by_name.keys() - self._rules.keys():
            raise InputError(
                f"The checkpoint has averages named {sorted(missing, key=str)}, but the rules of "
                f"this AveragingCallback are named {list(self._rules)}. Resuming would lose them."
            )
        options: dict[str, Any] = {
            "optimizer": context.optimizers,
            "total_steps": context.total_steps,
        }
        options |= self._options
        self._release_previous_run()
        batch_streams: list[Iterator[Any]] = []
        if not isinstance(data := options.get("batchnorm_data"), Objective):
            options.setdefault("forward", context.forward)
            limit = options.get("batchnorm_batches", DEFAULT_BATCH_COUNT)
            batches = context.read_batches(data, partial(sample_batches, limit=limit))
            # The data is read once, and only if the model has BatchNorm layers.
            batch_streams = list(tee(batches, len(self._rules)))
        options["guard"] = _create_objective(context, options.get("guard"))
        self._held_out_objective = _create_objective(context, self._held_out)
        self._last_comparison_step: int | None = None
        self._optimizers = collect_optimizers(options["optimizer"])
        # Fractions keep their original meaning when a run is resumed with a greater length.
        self._total_steps = saved["total_steps"] if saved else context.total_steps
        self._is_resumed = bool(saved)
        self.averagers = {}
        for name, rule in self._rules.items():
            if batch_streams:
                options["batchnorm_data"] = batch_streams.pop()
            averager = Averager(
                context.model,
                rule.in_steps(self._total_steps),
                **self._select_options(name, options),
            )
            if name in saved_by_name:
                averager.load_state_dict(saved_by_name[name]["averager"])
            else:
                averager.steps = context.step
            self.averagers[name] = averager

    def _release_previous_run(self) -> None:
        """End the last run's `apply()`, which defers a schedule-free optimizer's mode switches.

        The weights and the optimizer's mode stay as the framework has set them for the new run.
        """
        if self.averager is None or not any(map(is_schedule_free, self._optimizers)):
            return
        groups = [(g, dict(g)) for optimizer in self._optimizers for g in optimizer.param_groups]
        with preserve_weights(self.averager.model):
            self.averager.restore()
        for group, settings in groups:
            group.update(settings)

    def _select_options(self, name: Name, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return the options of one rule, without those that are meant for another rule.

        An option that suits no rule is kept, so that the Averager rejects it.
        """
        rule, selected = self._rules[name], {**options, "name": name}
        if not _restarts(rule) and any(map(_restarts, self._rules.values())):
            del selected["guard"]
        power_count = sum(isinstance(other, PowerEMA) for other in self._rules.values())
        if power_count and not isinstance(rule, PowerEMA):
            selected |= {"snapshot_directory": None, "snapshot_every": None}
        elif power_count > 1 and (directory := options.get("snapshot_directory")):
            selected["snapshot_directory"] = Path(directory, str(name))
        return selected

    def _revise_total_steps(self, total_steps: float) -> None:
        """Resolve the fractions again for a better estimate, until a rule's first sample."""
        if self._is_resumed or total_steps == self._total_steps:
            return
        revised = {name: rule.in_steps(total_steps) for name, rule in self._rules.items()}
        changed = [name for name, rule in revised.items() if rule != self.averagers[name].rule]
        averagers = [self.averagers[name] for name in changed]
        if all(averager.steps <= max(averager.rule.first_step - 1, 0) for averager in averagers):
            self._total_steps = total_steps
            for name in changed:
                self.averagers[name].rule = revised[name]

    def _step(self) -> Metrics:
        """Step every Averager, and return the metrics of the periods that ended."""
        metrics: Metrics = {}
        # A restart overwrites the weights, which the other rules must sample first.
        for averager in sorted(self.averagers.values(), key=lambda item: _restarts(item.rule)):
            period_count = len(averager.periods)
            averager.step()
            metrics |= {
                f"averaging/{field}": float(value)
                for period in averager.periods[period_count:]
                for field in ("restarted", "live_loss", "average_loss")
                if (value := getattr(period, field)) is not None
            }
        return metrics

    def _compare(self) -> Metrics:
        """Evaluate the live weights and each average on `held_out`, at most once per step."""
        assert self.averager is not None
        step, metrics = self.averager.steps, {}
        if self._held_out_objective is None or step == self._last_comparison_step:
            return {}
        self._last_comparison_step = step
        for name, averager in self.averagers.items():
            if averager.num_samples:
                live_loss, average_loss = averager.compare(self._held_out_objective)
                metrics["averaging/held_out/live"] = live_loss
                metrics[f"averaging/held_out/{name or 'average'}"] = average_loss
        return metrics

    def _finish(self) -> Metrics:
        """Record the last step, which early stopping may have brought forward."""
        self._set_optimizers_to_eval()
        self._save_snapshots()
        return self._compare()

    def _save_snapshots(self) -> None:
        for averager in self.averagers.values():
            averager.save_snapshot()

    def _set_optimizers_to_eval(self) -> None:
        """Switch schedule-free optimizers, whose `eval()` transforms the weights in place.

        After this a framework's own `eval()` call cannot transform an average.
        """
        for optimizer in filter(is_schedule_free, self._optimizers):
            optimizer.eval()  # type: ignore[attr-defined]

    def _get_state(self) -> dict[str, Any]:
        if self.averager is None:
            return {}
        (first_name, first), *others = self.averagers.items()
        state = {"total_steps": self._total_steps, **_export_averager(first)}
        if first_name is not None:
            state["name"] = first_name
            with _use_live_weights(first):
                state["others"] = {name: _export_averager(other) for name, other in others}
        return state


def get_saved_average(state: State, name: Name) -> Mapping[str, Tensor]:
    """Return the average called `name` from a callback's state, by default the first."""
    if name is None:
        return state["average"]
    by_name = _index_by_name(state, None)
    if name not in by_name:
        raise InputError(f"name is {name!r}, but the checkpoint's averages are {list(by_name)}.")
    return by_name[name]["average"]


def _index_by_name(state: State, default_name: Name) -> dict[Name, State]:
    return {state.get("name", default_name): state, **state.get("others", {})}


@contextmanager
def _use_live_weights(averager: Averager) -> Iterator[None]:
    was_applied = averager.is_applied
    averager.restore()
    try:
        yield
    finally:
        if was_applied:
            averager.apply()


def _export_averager(averager: Averager) -> dict[str, Any]:
    return {
        "averager": gather_full_tensors(averager.state_dict()),
        # Usable without training data, which a BatchNorm refresh would need.
        "average": gather_full_tensors(averager.average()),
    }


def _name_rules(rules: Any, name: Name) -> dict[Name, Rule]:
    named: dict[Name, Any] = {name: rules}
    if isinstance(rules, Mapping):
        named = dict(rules)
    elif isinstance(rules, list | tuple):
        named, counts = {}, Counter[str]()
        for rule in rules:
            counts[kind := type(rule).__name__] += 1
            named[kind if counts[kind] == 1 else f"{kind}-{counts[kind]}"] = rule
    if not named or not all(isinstance(rule, Rule) for rule in named.values()):
        raise InputError(
            "AveragingCallback takes a rule, such as talweg.EMA(0.999), or a list or dict of "
            f"rules; got {rules!r}."
        )
    return named


def _restarts(rule: Rule) -> bool:
    return isinstance(rule, PSWA) and rule.restart


def _create_objective(context: TrainingContext, data: Any) -> Objective | None:
    if data is None or isinstance(data, Objective):
        return data
    batches = context.read_batches(data, materialize_batches)
    return Objective(context.model, batches, forward=context.forward, count=context.count)
