from functools import partial

import pytest
import torch
from torch.optim import SGD, Adagrad, Adam, AdamW, RMSprop

from talweg import Tracker
from talweg.dynamics.step_hooks import copy_group_settings
from talweg.dynamics.thresholds import compute_stability_threshold
from talweg.linalg import LinearOperator
from tests.dynamics.problems import Quadratic, create_matrix_with_spectrum, take_step

UNIT_HESSIAN = create_matrix_with_spectrum([1.0, 0.6, 0.3, 0.1])
ADAM = partial(Adam, betas=(0.9, 0.999))
OPTIMISERS = {
    "descent": partial(SGD),
    "ignored dampening": partial(SGD, dampening=0.5),
    "decay": partial(SGD, weight_decay=5.0),
    "momentum": partial(SGD, momentum=0.9),
    "dampening": partial(SGD, momentum=0.8, dampening=0.5),
    "nesterov": partial(SGD, momentum=0.9, nesterov=True, weight_decay=1.0),
    "adam": ADAM,
    "adam with decay": partial(ADAM, weight_decay=60.0),
    "amsgrad": partial(ADAM, amsgrad=True),
    "adamw": partial(AdamW, weight_decay=3.0),
    "decoupled adam": partial(ADAM, weight_decay=3.0, decoupled_weight_decay=True),
    "rmsprop": partial(RMSprop, weight_decay=3.0),
    "rmsprop with momentum": partial(RMSprop, momentum=0.5),
    "centred rmsprop": partial(RMSprop, centered=True),
}


def create_one_group(model):
    return model.parameters()


def create_two_groups(model):
    return [{"params": [model.left]}, {"params": [model.right], "lr": 0.05, "weight_decay": 0.0}]


def freeze_preconditioner(optimizer):
    """Give an adaptive optimiser uneven second moments, which its own steps then keep."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            state = optimizer.state[parameter]
            for name in state.keys() & {"exp_avg_sq", "max_exp_avg_sq", "square_avg"}:
                state[name].copy_(torch.tensor([3.0, 4.0] if "max" in name else [1.0, 2.0]))
            if "grad_avg" in state:
                state["grad_avg"].fill_(0.7)
            if "step" in state:
                state["step"].fill_(1e6)
        if "alpha" in group:
            group["alpha"] = 1.0


def create_problem(create_optimizer, groups, curvature):
    model = Quadratic(UNIT_HESSIAN * curvature)
    # Gradients this small add nothing to the second moments, however they grow.
    for parameter in model.parameters():
        parameter.data *= 1e-60
    optimizer = create_optimizer(groups(model), lr=0.1)
    take_step(optimizer, 0 * model())
    freeze_preconditioner(optimizer)
    return model, optimizer


def compute_dense_ratio(model, optimizer):
    stability = compute_stability_threshold(
        copy_group_settings(optimizer), list(model.parameters())
    )
    matrix = stability.precondition(LinearOperator.from_dense(model.matrix))
    dense = torch.stack([matrix.matvec(row) for row in torch.eye(4, dtype=torch.float64)])
    return float(torch.linalg.eigvalsh(dense)[-1]) / stability.threshold


@pytest.mark.parametrize("groups", [create_one_group, create_two_groups])
@pytest.mark.parametrize("name", OPTIMISERS)
def test_a_quadratic_diverges_just_above_the_threshold_and_not_just_below(name, groups):
    model, optimizer = create_problem(OPTIMISERS[name], groups, 1.0)
    low, high = 1.0, 1e4
    for _ in range(20):
        middle = (low * high) ** 0.5
        model.matrix = UNIT_HESSIAN * middle
        low, high = (middle, high) if compute_dense_ratio(model, optimizer) < 1 else (low, middle)

    for factor in (0.99, 1.01):
        model, optimizer = create_problem(OPTIMISERS[name], groups, low * factor)
        ratio = Tracker(model.objective(), optimizer, every=1).measure()["stability_ratio"]
        assert ratio == pytest.approx(compute_dense_ratio(model, optimizer), rel=1e-4)
        losses = []
        for _ in range(300):
            losses.append(take_step(optimizer, model()).item())
            freeze_preconditioner(optimizer)
        assert (max(losses[-20:]) > max(losses[-120:-100])) == (factor > 1) == (ratio > 1)


def test_adams_bias_corrections_match_its_first_steps():
    model = Quadratic(UNIT_HESSIAN)
    optimizer = Adam(model.parameters(), lr=0.01)
    for _ in range(3):
        before = torch.cat(list(model.parameters())).detach()
        take_step(optimizer, model())
    update = before - torch.cat(list(model.parameters())).detach()
    momentum = torch.cat([optimizer.state[p]["exp_avg"] for p in model.parameters()])
    stability = compute_stability_threshold(
        copy_group_settings(optimizer), list(model.parameters())
    )
    assert stability.threshold == pytest.approx(38 / 0.01)
    torch.testing.assert_close(0.01 * stability.scale**2 * momentum, update)


def test_the_threshold_follows_a_scheduler_and_is_absent_at_a_rate_of_zero():
    model = Quadratic(UNIT_HESSIAN)
    optimizer = SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: [1, 0.5, 0, 1][step])
    tracker, thresholds = Tracker(model.objective(), optimizer, every=1), []
    for _ in range(3):
        take_step(optimizer, model())
        scheduler.step()
        thresholds.append(tracker.step().get("threshold"))
    assert thresholds == [pytest.approx(20), pytest.approx(40), None]


def test_parameters_outside_the_optimiser_do_not_count_in_the_ratio():
    model = Quadratic(torch.diag(torch.tensor([100.0, 50.0, 4.0, 1.0])))
    record = Tracker(model.objective(), SGD([model.right], lr=0.1)).measure()
    assert record["sharpness"] == pytest.approx(100, rel=1e-3)
    assert record["stability_ratio"] == pytest.approx(4 / 20, rel=1e-3)


def test_two_optimizers_diverge_just_above_their_joint_threshold():
    def run_descent(curvature, step_count):
        model = Quadratic(UNIT_HESSIAN * curvature)
        for parameter in model.parameters():
            parameter.data *= 1e-60
        optimizers = [SGD([model.left], lr=0.05), RMSprop([model.right], lr=0.1)]
        losses = []
        for step in range(step_count):
            model.zero_grad()
            (loss := model() * (step > 0)).backward()
            for optimizer in optimizers:
                optimizer.step()
                freeze_preconditioner(optimizer)
            losses.append(loss.item())
        return Tracker(model.objective(), optimizers).measure()["stability_ratio"], losses

    critical_curvature = 1 / run_descent(1.0, 1)[0]
    for factor in (0.99, 1.01):
        _, losses = run_descent(factor * critical_curvature, 300)
        assert (losses[-1] > losses[-101]) == (factor > 1)


class DoubleStepSGD(SGD):
    def step(self, closure=None):
        super().step(closure)
        super().step(closure)


@pytest.mark.parametrize("create_optimizer", [Adagrad, DoubleStepSGD, partial(SGD, maximize=True)])
def test_an_unknown_optimiser_gets_plain_sharpness_and_no_threshold(create_optimizer):
    model = Quadratic(UNIT_HESSIAN)
    optimizer = create_optimizer(model.parameters(), lr=0.1)
    take_step(optimizer, model())
    record = Tracker(model.objective(), optimizer).measure()
    assert record["sharpness"] == pytest.approx(1, rel=1e-3)
    assert not record.keys() & {"threshold", "stability_ratio", "preconditioned_sharpness"}
