"""SWA, DSWA, TSWA and PSWA on image classification."""

import copy
import itertools
from functools import partial

import torch
from torch import Tensor

import talweg
from talweg.studies.data.cifar import create_cifar_task
from talweg.studies.data.image_directory import create_image_directory_task
from talweg.studies.models.convnets import ARCHITECTURES, create_toy_cnn
from talweg.studies.study import Outcome, Plot, Points, Record, Size, Study, Trial
from talweg.studies.swa.backbone import (
    AVERAGING_LEARNING_RATE,
    METHOD_NAMES,
    Backbone,
    ModelFactory,
    create_sgd,
    train_backbone,
)
from talweg.studies.training import History, copy_weights, get_curve, train


def _create_accuracy_plot(title: str, lines: dict[str, Points]) -> Plot:
    return Plot(title, "Epoch", "Test accuracy, %", lines)


def _get_epoch_budget(size: Size, max_periods: int) -> int:
    """Return 20 epochs per period of the longest chain, as a multiple of every chain's length."""
    return 2 * size.scale_epochs(20) if max_periods == 2 else 6 * size.scale_epochs(10)


def _summarize_chains(backbone: Backbone, histories: dict[str, History]) -> Outcome:
    """SWA never restarts, so its live weights are plain SGD at the same budget."""
    values = {name: history[-1]["average"] for name, history in histories.items()}
    lines: dict[str, Points] = {
        name: get_curve(history, "average") for name, history in histories.items()
    }
    lines["SGD"] = get_curve(histories["SWA"], "live")
    return Outcome(
        {**backbone.values, **values, "SGD at the same budget": lines["SGD"][-1][1]},
        [_create_accuracy_plot("After the backbone", lines)],
    )


def _compare_chains(
    factory: ModelFactory, class_count: int, max_periods: int, trial: Trial
) -> Outcome:
    backbone = train_backbone(trial, factory, class_count, is_converged=False)
    epoch_count = _get_epoch_budget(trial.size, max_periods)
    histories = {
        METHOD_NAMES[period_count]: backbone.train_average(period_count, epoch_count)
        for period_count in range(1, max_periods + 1)
    }
    return _summarize_chains(backbone, histories)


def _run_authors_script(factory: ModelFactory, class_count: int, trial: Trial) -> Outcome:
    """The script keeps momentum and weight decay, omits each period's starting point from its
    mean, and runs periods of 20 and 40 epochs."""
    backbone = train_backbone(trial, factory, class_count, is_converged=False)
    period = trial.size.scale_epochs(20)
    train_swa = partial(Backbone.train_average, use_momentum=True, count_start=False)
    swa = train_swa(backbone, 1, 3 * period, name="SWA")
    dswa = train_swa(backbone, 1, period, name="DSWA-1")
    restart = Backbone.from_model(
        trial, backbone.task, backbone.model, backbone.epoch_count + period
    )
    dswa += train_swa(restart, 1, 2 * period, name="DSWA-2")
    outcome = _summarize_chains(backbone, {"SWA": swa, "DSWA": dswa})
    additional_values = {
        "SWA after the first period": restart.accuracy,
        "DSWA − SWA": outcome.values["DSWA"] - outcome.values["SWA"],
    }
    return Outcome({**outcome.values, **additional_values}, outcome.plots)


def _run_pswa(factory: ModelFactory, class_count: int, trial: Trial) -> Outcome:
    task, period = create_cifar_task(trial, class_count), trial.size.scale_epochs(20)
    steps_per_period = period * task.steps_per_epoch
    model = trial.create_model(partial(factory, class_count, trial.size))
    # All four runs are identical until the shortest one starts to lower its learning rate.
    prefix_optimizer = create_sgd(model, 0.05)
    prefix_history = train(
        trial,
        "prefix",
        task,
        model,
        prefix_optimizer,
        range(3 * period // 2),
        on_epoch_end=lambda _: dict.fromkeys(("live", "average"), task.evaluate(model)["accuracy"]),
    )
    prefix_weights, prefix_steps = copy_weights(model), len(prefix_history) * task.steps_per_epoch

    def train_branch(name: str, period_count: int, restart: bool | None = None) -> History:
        """`restart=None` trains without an averager, and evaluates the last epoch only."""
        model.load_state_dict(prefix_weights)
        optimizer, end_epoch = create_sgd(model, 0.05), period_count * period
        optimizer.load_state_dict(copy.deepcopy(prefix_optimizer.state_dict()))
        scheduler = talweg.BackboneLR(optimizer, period_count * steps_per_period)
        scheduler.last_epoch, averager = prefix_steps, None
        if restart is not None:
            rule = talweg.PSWA(
                2 * steps_per_period, steps_per_period, task.steps_per_epoch, restart=restart
            )
            averager = task.create_averager(model, rule, optimizer=optimizer)
            averager.steps = prefix_steps

        def evaluate(epoch: int) -> dict[str, float]:
            if averager:
                return task.evaluate_averager(averager)
            return task.evaluate(model) if epoch == end_epoch else {}

        return train(
            trial,
            name,
            task,
            model,
            optimizer,
            range(end_epoch),
            scheduler=scheduler,
            averager=averager,
            on_epoch_end=evaluate,
            initial_history=prefix_history,
        )

    backbone, restarted = train_branch("backbone", 8, False), train_branch("pswa", 8, True)
    annealed = get_curve(train_branch("60", 3) + train_branch("100", 5), "accuracy")
    lines: dict[str, Points] = {
        "SGD": get_curve(backbone, "live"),
        "PSWA": get_curve(restarted, "average"),
        "PSWA without restarts": get_curve(backbone, "average"),
        "SGD annealed to end there": [*annealed, get_curve(backbone, "live")[-1]],
    }
    values = {
        f"{name}, at {period_count}/8 of the run": accuracy
        for period_count in (3, 5, 8)
        for name, points in lines.items()
        for epoch, accuracy in points
        if epoch == period_count * period
    }
    return Outcome(values, [_create_accuracy_plot("Through training", lines)])


def _compare_samples_with_average(
    backbone: Backbone, epoch_count: int, learning_rate: float
) -> Outcome:
    values, plots = backbone.values, []
    for use_momentum, label in (False, "without momentum"), (True, "with momentum"):
        history = backbone.train_average(
            1,
            epoch_count,
            use_momentum=use_momentum,
            learning_rate=learning_rate,
            evaluation_interval=1,
        )
        samples = [metrics["live"] for metrics in history]
        values[f"Worst sample, {label}"] = min(samples)
        values[f"Best sample, {label}"] = max(samples)
        values[f"SWA, {label}"] = history[-1]["average"]
        lines: dict[str, Points] = {
            "Samples": get_curve(history, "live"),
            "Their average": get_curve(history, "average"),
        }
        plots.append(_create_accuracy_plot(f"{label.capitalize()} and weight decay", lines))
    return Outcome(values, plots)


def _run_ablation(
    factory: ModelFactory, class_count: int, is_converged: bool, trial: Trial
) -> Outcome:
    backbone = train_backbone(trial, factory, class_count, is_converged)
    return _compare_samples_with_average(
        backbone, trial.size.scale_epochs(40), AVERAGING_LEARNING_RATE
    )


def _run_pretrained_ablation(trial: Trial) -> Outcome:
    from transformers import AutoModelForImageClassification as Classifier

    task, class_count = create_image_directory_task(trial, max(trial.size.scale_channels(224), 32))
    name, learning_rate = trial.size.pretrained or "microsoft/resnet-50", 0.001
    model = trial.create_model(
        lambda: Classifier.from_pretrained(
            name, num_labels=class_count, ignore_mismatched_sizes=True
        )
    )
    # Classes other than ImageNet's need a newly trained head first.
    epoch_count = 0 if class_count == 1000 else trial.size.scale_epochs(10)
    train(trial, "backbone", task, model, create_sgd(model, 10 * learning_rate), range(epoch_count))
    backbone = Backbone.from_model(trial, task, model, epoch_count)
    return _compare_samples_with_average(backbone, trial.size.scale_epochs(10), learning_rate)


def _measure_flatness(factory: ModelFactory, is_converged: bool, trial: Trial) -> Outcome:
    backbone = train_backbone(trial, factory, 100, is_converged)
    task, model, epoch_count = backbone.task, backbone.model, _get_epoch_budget(trial.size, 3)
    solutions: dict[str, dict[str, Tensor]] = {"SGD": backbone.weights}
    histories = {}
    for period_count, name in METHOD_NAMES.items():
        histories[name] = backbone.train_average(
            period_count, epoch_count, evaluation_interval=epoch_count
        )
        solutions[name] = copy_weights(model)
    torch.manual_seed(trial.seed)
    training_batches = list(itertools.islice(task.sample_epoch(), 20))
    training, test = task.create_objective(model, training_batches), task.create_objective(model)

    def measure_width(name: str) -> float:
        return talweg.rays(training, solutions[name], count=4, points=2).width.value

    def measure_segment(start: str, end: str) -> Record:
        on_training, on_test = (
            talweg.segment(
                objective,
                solutions[start],
                solutions[end],
                points=9,
                batchnorm_data=training_batches,
            )
            for objective in (training, test)
        )
        assert on_test.errors is not None
        positions = on_training.positions.tolist()
        return {
            "barrier": float(on_training.barrier),
            "losses": list(zip(positions, on_training.losses.tolist(), strict=True)),
            "errors": list(zip(positions, (100 * on_test.errors).tolist(), strict=True)),
        }

    values, losses, errors = dict(_summarize_chains(backbone, histories).values), {}, {}
    for name in solutions:
        values[f"Width of {name}"] = trial.load_or_compute(
            f"width-{name}", partial(measure_width, name)
        )
    for start, end in itertools.pairwise(solutions):
        segment = trial.load_or_compute(f"segment-{end}", partial(measure_segment, start, end))
        label = f"{start} to {end}"
        values[f"Barrier from {label}"] = segment["barrier"]
        losses[label], errors[label] = segment["losses"], segment["errors"]
    x_label = "Position on the segment"
    return Outcome(
        values,
        [
            Plot("Loss", x_label, "Training loss", losses),
            Plot("Error", x_label, "Test error, %", errors),
        ],
    )


_IS_CONVERGED = {"converged": True, "unconverged": False}
STUDIES = {
    "toy-cnn": Study(
        "SGD, SWA and DSWA on a toy CNN and CIFAR-10 (Table 4)",
        {"Toy CNN": partial(_compare_chains, create_toy_cnn, 10, 2)},
        {"Toy CNN": {"SGD": 57.10, "SWA": 67.27, "DSWA": 69.49}},
    ),
    "cifar100": Study(
        "SGD, SWA, DSWA and TSWA on CIFAR-100 (Table 5)",
        {
            name: partial(_compare_chains, factory, 100, 3)
            for name, factory in ARCHITECTURES.items()
        },
        {
            "VGG16": {"SGD": 55.28, "SWA": 65.89, "DSWA": 68.44, "TSWA": 68.68},
            "PreResNet-164": {"SGD": 70.55, "SWA": 76.45, "DSWA": 77.26, "TSWA": 77.33},
            "WideResNet-28-10": {"SGD": 76.30, "SWA": 80.95, "DSWA": 81.18, "TSWA": 81.11},
        },
    ),
    "dswa-script": Study(
        "SWA and DSWA with the settings of the authors' script",
        {
            "Toy CNN, CIFAR-10": partial(_run_authors_script, create_toy_cnn, 10),
            **{
                f"{name}, CIFAR-100": partial(_run_authors_script, factory, 100)
                for name, factory in ARCHITECTURES.items()
            },
        },
    ),
    "pswa": Study(
        "PSWA against its backbone, no restarts and annealing (Figure 4)",
        {
            f"{name}, CIFAR-{class_count}": partial(_run_pswa, factory, class_count)
            for (name, factory), class_count in itertools.product(ARCHITECTURES.items(), (10, 100))
        },
    ),
    "ablation": Study(
        "Samples against their average (Figures 1 and 2)",
        {
            f"{name}, CIFAR-{class_count}, {state}": partial(
                _run_ablation, factory, class_count, _IS_CONVERGED[state]
            )
            for (name, factory), class_count, state in itertools.product(
                ARCHITECTURES.items(), (10, 100), _IS_CONVERGED
            )
        },
    ),
    "ablation-pretrained": Study(
        "The same, from a pretrained network on a directory of images",
        {"Pretrained": _run_pretrained_ablation},
    ),
    "flatness": Study(
        "Segments between SGD's, SWA's, DSWA's and TSWA's solutions (Figures 5 and 6)",
        {
            f"{name}, {state}": partial(_measure_flatness, factory, _IS_CONVERGED[state])
            for (name, factory), state in itertools.product(ARCHITECTURES.items(), _IS_CONVERGED)
        },
    ),
}
