"""`advise` on a snapshot directory, against power EMAs computed directly in float64."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from safetensors.torch import load_file
from torch.testing import assert_close

from talweg import InputError, Objective, advise
from talweg.analysis.advice.splits import split_objective
from tests.analysis.advice.runs import (
    create_classification_data,
    create_noisy_states,
    create_regression_objective,
    sample_linear_states,
    write_snapshots,
)
from tests.storage.checkpoints.formats import create_small_network

STEP_COUNT = 400


def compute_power_ema(states, relative_std):
    precision = relative_std**-2
    gamma = np.roots([1, 7, 16 - precision, 12 - precision]).real.max()
    weights = np.diff(np.linspace(0, 1, len(states) + 1) ** (gamma + 1))
    return {n: sum(w * s[n] for w, s in zip(weights, states, strict=True)) for n in states[0]}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Noise around a drift, so that the best length is neither the shortest nor the longest."""
    states = sample_linear_states(np.linspace(0.4, 0, STEP_COUNT), noise=0.6)
    directory = tmp_path_factory.mktemp("run") / "snapshots"
    write_snapshots(create_regression_objective().model, states, directory, snapshot_every=10)
    return directory, states


def test_the_chosen_length_has_the_lowest_loss_of_the_true_emas(run, tmp_path):
    directory, states = run
    objective = create_regression_objective()
    advice, splits = advise(objective, directory), split_objective(objective)

    def compute_loss(split, state):
        objective.model.load_state_dict(state)
        return split.value()

    sweep = advice.ema_sweep
    expected = [
        compute_loss(splits.selection, compute_power_ema(states, relative_std))
        for relative_std in sweep.relative_stds
    ]
    assert sweep.losses == pytest.approx(expected, rel=0.03)
    assert advice.relative_std == sweep.relative_stds[np.argmin(expected)]
    assert sweep.relative_stds[0] < advice.relative_std < sweep.relative_stds[-1]
    assert f"relative_std={advice.relative_std}: held-out loss falls" in advice.verdict

    advice.save(tmp_path / "ema.safetensors")
    saved_loss = compute_loss(splits.confirmation, load_file(tmp_path / "ema.safetensors"))
    last_loss = compute_loss(splits.confirmation, states[-1])
    assert advice.gain.value == pytest.approx(last_loss - saved_loss)
    assert json.loads(json.dumps(advice.as_dict()))["relative_std"] == advice.relative_std


def test_a_metric_is_plotted_and_can_choose_the_length(run):
    def overshoot(output, target):
        """Higher for the earlier, larger weights, so that it disagrees with the loss."""
        return (output - target) * target.sign()

    objective = create_regression_objective()
    by_loss = advise(objective, run[0], metric=overshoot)
    advice = advise(objective, run[0], metric=overshoot, by="metric")
    sweep = advice.ema_sweep
    assert advice.average.relative_std == sweep.relative_stds[-1] > by_loss.relative_std
    assert "held-out overshoot rises by" in advice.verdict
    figure = Figure()
    advice.plot(figure.add_subplot())
    for ax, values in zip(figure.axes, (sweep.losses, sweep.metrics), strict=True):
        assert ax.lines[0].get_xydata().T.tolist() == [sweep.relative_stds, values]


def test_choosing_by_a_metric_needs_snapshots_and_a_metric(run):
    with pytest.raises(InputError, match="for a snapshot directory"):
        advise(create_regression_objective(), sample_linear_states([0, 0]), by="metric")
    with pytest.raises(InputError, match="needs a classification loss"):
        advise(create_regression_objective(), run[0], by="metric")


def test_a_run_without_noise_keeps_its_last_weights(tmp_path):
    objective = create_regression_objective()
    states = sample_linear_states(np.linspace(3, 0.2, 100), noise=0)
    write_snapshots(objective.model, states, tmp_path, snapshot_every=10)
    advice = advise(objective, tmp_path)
    assert advice.verdict == "Do not average: keep the weights of step 100."
    assert advice.relative_std is None


def test_the_saved_ema_has_recalibrated_batchnorm_statistics(tmp_path):
    net, training = create_small_network(), create_classification_data(200, seed=1)
    write_snapshots(net, create_noisy_states() * 10, tmp_path / "snapshots", snapshot_every=5)
    objective = Objective(net, [create_classification_data()], F.cross_entropy)
    advice = advise(objective, tmp_path / "snapshots", batchnorm_data=[training])
    advice.save(tmp_path / "ema.pt")
    net.load_state_dict(torch.load(tmp_path / "ema.pt"))
    assert advice.should_average
    assert_close((net[1].running_var, net[1].running_mean), torch.var_mean(net[0](training[0]), 0))
