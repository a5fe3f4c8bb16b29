import copy
import json
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from talweg import InputError, Objective, advise
from talweg.analysis.advice.splits import create_confirmation_mask, split_objective
from talweg.storage.checkpoints import Checkpoint, LazyTensor
from tests.analysis.advice.runs import (
    create_classification_data,
    create_noisy_states,
    create_regression_objective,
    create_trained_net,
    sample_linear_states,
)
from tests.distributed.launch import launch
from tests.storage.checkpoints.formats import (
    FORMATS,
    create_small_network,
    create_tiny_gpt,
    perturb_parameters,
    save_run,
)


def combine_states(states, weights):
    return {n: sum(w * s[n] for w, s in zip(weights, states, strict=True)) for n in states[0]}


def compute_loss_at(objective, state):
    objective.model.load_state_dict(state)
    return objective.value()


@pytest.fixture(scope="module")
def batchnorm_states():
    return create_noisy_states()


def test_noise_is_averaged_and_early_checkpoints_are_excluded():
    objective, states = (
        create_regression_objective(),
        sample_linear_states([2, 1.5, 1, 0, 0, 0, 0, 0, 0]),
    )
    advice = advise(objective, states, explain=False)
    assert advice.should_average and not any(advice.choice.weights[:3])
    assert advice.verdict.startswith(f"Average {advice.choice.label}: held-out loss falls by 0.")
    splits = split_objective(objective)
    selection, confirmation = splits.selection, splits.confirmation
    for candidate in advice.candidates:
        exact = compute_loss_at(selection, combine_states(states, candidate.weights))
        assert candidate.loss == pytest.approx(exact) or not candidate.measured
        assert min(c.loss for c in advice.candidates if c.measured) <= exact + 1e-9
    average, best, last = (
        compute_loss_at(confirmation, combine_states(states, c.weights))
        for c in (advice.choice, advice.best_single, advice.last)
    )
    assert advice.gain.value == pytest.approx(best - average)
    assert advice.loss.gain_over_last.value == pytest.approx(last - average)
    assert advice.explanation is advice.ablation is None


def test_a_run_that_is_still_improving_keeps_its_last_checkpoint(tmp_path):
    paths = save_run(tmp_path, sample_linear_states([1, 0.8, 0.6, 0.4], noise=0.01))
    advice = advise(create_regression_objective(), tmp_path)
    assert advice.verdict == "Do not average: keep step-11.pt."
    assert advice.chosen == paths[-1:]
    assert advice.explanation.lag > advice.explanation.measured > 0 > advice.gain.value


def test_different_initialisations_are_not_averaged_even_if_shrinking_them_helps():
    x, y = create_classification_data()
    nets = [create_small_network(seed) for seed in range(4)]
    states = [net.state_dict() | {"3.weight": 30 * net[3].weight.detach()} for net in nets]
    advice = advise(Objective(nets[0], [(x, y)], F.cross_entropy), states)
    assert advice.gain.value > 0 and not advice.should_average
    assert "different initialisations" in advice.verdict


def test_a_failed_quadratic_prediction_is_reported(batchnorm_states):
    states = [batchnorm_states[0], create_trained_net(5).state_dict()]
    explanation = advise(
        Objective(create_small_network(), [create_classification_data()], F.cross_entropy), states
    ).explanation
    assert not explanation.holds and "too far apart" in explanation.text[-1]


def test_an_unrelated_checkpoint_is_in_no_average(batchnorm_states):
    states = [*batchnorm_states[:2], create_trained_net(5).state_dict(), *batchnorm_states[2:]]
    advice = advise(
        Objective(create_small_network(), [create_classification_data()], F.cross_entropy),
        states,
        explain=False,
    )
    assert not any(c.weights[2] for c in advice.candidates if c.kind != "single")


def test_the_error_covers_the_true_gain():
    states, errors = sample_linear_states([0] * 4), []
    scales = torch.linspace(0.5, 2, 20)

    def compute_true_loss(candidate):
        state = combine_states(states, candidate.weights)
        return float(((state["weight"] - 1) * scales).square().sum() + state["bias"] ** 2)

    for seed in range(60):
        advice = advise(create_regression_objective(150, seed), states, explain=False)
        truth = compute_true_loss(advice.best_single) - compute_true_loss(advice.average)
        errors.append((advice.gain.value - truth) / advice.gain.error)
    assert abs(np.mean(errors)) < 0.4
    assert 0.75 < np.std(errors) < 1.25


def test_the_confirmation_split_does_not_select_the_finalists():
    objective, states = create_regression_objective(batch_size=600), sample_linear_states([0] * 6)
    ((x, y),) = objective.batches
    corrupted = objective.replace(
        batches=[(x, y + 5 * torch.from_numpy(create_confirmation_mask(600))[:, None])]
    )
    first, second = (advise(o, states, explain=False) for o in (objective, corrupted))
    assert first.candidates == second.candidates
    assert first.gain != second.gain


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_for_a_quadratic_loss_the_prediction_is_exact(reduction):
    objective = create_regression_objective().replace(loss=nn.MSELoss(reduction=reduction))
    advice = advise(objective, sample_linear_states([0.1, 0.05, 0, 0, 0]))
    explanation = advice.explanation
    assert explanation.predicted == pytest.approx(explanation.measured, rel=1e-8)
    assert explanation.measured - explanation.lag == pytest.approx(advice.gain.value)
    assert explanation.holds


def test_the_split_by_layer_and_by_outliers_matches_the_dense_hessian():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)).double()
    x, y = create_classification_data(300)
    x = x[:, :3].double()
    states = [perturb_parameters(copy.deepcopy(net), seed, 0.05).state_dict() for seed in range(5)]
    advice = advise(Objective(net, [(x, y)], F.cross_entropy), states)
    points = torch.stack([torch.cat([t.flatten() for t in s.values()]) for s in states])
    coefficients, mask = (
        torch.tensor(advice.average.weights, dtype=torch.float64),
        create_confirmation_mask(300),
    )

    def compute_loss(w):
        hidden = (x[mask] @ w[:9].view(3, 3).T + w[9:12]).tanh()
        return F.cross_entropy(hidden @ w[12:21].view(3, 3).T + w[21:], y[mask])

    hessian = torch.autograd.functional.hessian(compute_loss, coefficients @ points)
    covariance = torch.cov(points.T, correction=0, aweights=coefficients)
    diagonal = (hessian @ covariance).diagonal().numpy() / 2
    values, vectors = torch.linalg.eigh(hessian)
    is_outlier = values > -values[0]
    gains = values * (vectors.T @ covariance @ vectors).diagonal() / 2
    explanation = advice.explanation
    assert explanation.layers == pytest.approx({"0": diagonal[:12].sum(), "2": diagonal[12:].sum()})
    assert 0 < explanation.num_outliers == is_outlier.sum() < 24
    assert explanation.outliers == pytest.approx(gains[is_outlier].sum().item())


def test_the_prediction_accounts_for_batchnorm_statistics():
    net = nn.Sequential(nn.Linear(12, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3)).double()
    x, y = create_classification_data()
    x, states = x.double(), []
    for seed in range(4):
        model = perturb_parameters(copy.deepcopy(net), seed, 0.003)
        model[1].momentum = 1.0
        model(x[seed::4])
        states.append(model.state_dict())
    explanation = advise(Objective(net, [(x, y)], F.cross_entropy), states).explanation
    assert abs(explanation.statistics) > 0.1 * abs(explanation.measured)
    assert explanation.predicted == pytest.approx(explanation.measured, rel=0.02)


def test_the_ablation_is_each_sample_beside_the_running_mean():
    objective, states = create_regression_objective(), sample_linear_states([0.2, 0, 0])
    ablation, confirmation = (
        advise(objective, states).ablation,
        split_objective(objective).confirmation,
    )
    assert ablation.samples == pytest.approx(
        [compute_loss_at(confirmation, state) for state in states]
    )
    means = [combine_states(states[:n], [1 / n] * n) for n in (1, 2, 3)]
    assert ablation.running == pytest.approx(
        [compute_loss_at(confirmation, state) for state in means]
    )


@pytest.mark.parametrize("format_name", ["nested", "directory"])
def test_the_saved_model_is_the_one_measured(tmp_path, batchnorm_states, format_name):
    net, training = create_small_network(3), create_classification_data(200, seed=1)
    objective = Objective(net, [create_classification_data()], F.cross_entropy)
    paths = save_run(tmp_path / "run", batchnorm_states, format_name)
    random_state = torch.get_rng_state()
    advice = advise(objective, tmp_path / "run", batchnorm_data=[training])
    suffix, _, load = FORMATS[format_name]
    advice.save(tmp_path / f"best{suffix}")
    advice.save(tmp_path / "best.safetensors")
    assert torch.equal(torch.get_rng_state(), random_state) and net.training
    assert_close(net.state_dict(), create_small_network(3).state_dict(), rtol=0, atol=0)
    state = load_file(tmp_path / "best.safetensors")
    assert_close(dict(load(tmp_path / f"best{suffix}")), state)
    assert advice.should_average
    assert compute_loss_at(split_objective(objective).confirmation, state) == pytest.approx(
        advice.loss.average
    )
    assert_close((net[1].running_var, net[1].running_mean), torch.var_mean(net[0](training[0]), 0))
    with pytest.raises(InputError, match="would change the input"):
        advice.save(paths[0])


def _advise_on_data_shard(rank, world_size, states):
    x, y = create_classification_data(32 * 40)
    batches = list(zip(x.split(32), y.split(32), strict=True))
    # Both ranks split their batches alike, so this order gives the same splits in one process.
    is_confirmation = torch.from_numpy(create_confirmation_mask(20))
    if world_size == 1:
        confirmation_batches = iter(
            batches[i + start] for start in (0, 20) for i in range(20) if is_confirmation[i]
        )
        selection_batches = iter(
            batches[i + start] for start in (0, 20) for i in range(20) if not is_confirmation[i]
        )
        batches = [
            next(confirmation_batches if flag else selection_batches)
            for flag in create_confirmation_mask(40)
        ]
    else:
        batches = batches[20 * rank : 20 * (rank + 1)]
    advice = advise(Objective(create_small_network(), batches, F.cross_entropy), states)
    return (
        *advice.choice.weights,
        advice.gain.value,
        advice.gain.error,
        advice.explanation.predicted,
    )


def test_two_ranks_give_the_advice_of_one(batchnorm_states):
    first, second = launch(_advise_on_data_shard, 2, batchnorm_states)
    assert first == second
    assert first == pytest.approx(_advise_on_data_shard(0, 1, batchnorm_states), rel=1e-3)


def test_a_diverged_checkpoint_is_excluded():
    advice = advise(create_regression_objective(), sample_linear_states([0, 0, 0, torch.nan]))
    assert advice.notes == ["checkpoint 4 is left out: its loss is not finite."]
    assert advice.last.label == "checkpoint 3"
    json.dumps(advice.as_dict(), allow_nan=False)
    with pytest.raises(InputError, match="at least two"):
        advise(create_regression_objective(), sample_linear_states([0, torch.nan]))


def test_identical_checkpoints_are_not_averaged():
    advice = advise(create_regression_objective(), sample_linear_states([0] * 5, noise=0))
    assert not advice.should_average and advice.gain.value == 0


@pytest.mark.parametrize("example_count", [0, 3])
def test_too_little_data_is_refused(example_count):
    with pytest.raises(InputError, match=r"too few held-out|held-out batches are empty"):
        advise(create_regression_objective(example_count), sample_linear_states([0, 0]))


def test_only_a_few_checkpoints_are_in_memory_at_once():
    alive, peak = weakref.WeakSet(), []

    def make_lazy(tensor):
        def read():
            alive.add(copied := tensor.clone())
            peak.append(len(alive))
            return copied

        return LazyTensor(tuple(tensor.shape), tensor.dtype, read)

    states = sample_linear_states([0] * 40)
    advise(
        create_regression_objective(),
        [Checkpoint("c", {n: make_lazy(t) for n, t in s.items()}) for s in states],
    )
    assert max(peak) <= 2 * len(states[0])


def test_adapters_of_one_run_are_advised_on_and_saved_as_an_adapter(tmp_path):
    from peft import LoraConfig, PeftModel, get_peft_model

    model = perturb_parameters(
        get_peft_model(create_tiny_gpt(), LoraConfig(r=2, fan_in_fan_out=True)), 9, 0.3
    )
    for seed in range(3):
        perturb_parameters(copy.deepcopy(model), seed, 0.02).save_pretrained(
            tmp_path / f"run/step-{seed}"
        )
    frozen = PeftModel.from_pretrained(create_tiny_gpt(), tmp_path / "run/step-0")
    tokens = torch.randint(20, (30, 8))
    objective = Objective(frozen, [{"input_ids": tokens, "labels": tokens}])
    advice = advise(objective, tmp_path / "run")
    assert all("lora" in layer for layer in advice.explanation.layers)
    advice.save(tmp_path / "best")
    saved = objective.replace(model=PeftModel.from_pretrained(create_tiny_gpt(), tmp_path / "best"))
    assert split_objective(saved).selection.value() == pytest.approx(advice.choice.loss, rel=1e-6)


def test_each_plot_draws_its_numbers():
    advice = advise(create_regression_objective(), sample_linear_states([0.1, 0, 0, 0]))
    points = [y for line in advice.plot(Figure().add_subplot()).lines for y in line.get_ydata()]
    assert set(points) == {candidate.loss for candidate in advice.candidates}
    samples, _ = advice.ablation.plot(Figure().add_subplot()).lines
    assert list(samples.get_ydata()) == advice.ablation.samples
    explanation = advice.explanation
    assert explanation.plot(Figure().add_subplot()).patches[-1].get_width() == pytest.approx(
        advice.gain.value
    )
    bars = explanation.plot_layers(Figure().add_subplot()).patches
    assert sum(bar.get_width() for bar in bars) == pytest.approx(explanation.predicted)
