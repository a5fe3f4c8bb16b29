import math

import numpy as np
import pytest
import torch

from talweg import InputError
from talweg.curvature.measures import compute_sane
from talweg.studies.models import create_mlp
from talweg.studies.models.language_model import ByteTransformer
from talweg.studies.sane.descent import STOPPING_RULES, Descent, create_fashion_task
from talweg.studies.sane.measures import correlate_at_fixed_rate, correlate_metrics
from talweg.studies.sane.regret import CRITERIA, compute_regrets
from talweg.studies.study import Size, Trial


def test_sane_sums_magnitudes_relative_to_the_second_largest():
    eigenvalues = np.array([1.0, -10.0, 0.0, 20.0])
    assert compute_sane(eigenvalues) == pytest.approx(1 / 2 + 10 / 11 + 20 / 21)
    assert compute_sane(-7 * eigenvalues) == pytest.approx(compute_sane(eigenvalues))
    assert compute_sane(eigenvalues, 0.5, 1) == pytest.approx(1 / 11 + 1 / 2 + 2 / 3)
    assert compute_sane(np.zeros(3)) == 0


@pytest.mark.parametrize("options", [{"epsilon": -0.1}, {"epsilon": math.nan}, {"reference": 0}])
def test_invalid_sane_settings_are_rejected(options):
    with pytest.raises(InputError, match=next(iter(options))):
        compute_sane(np.ones(3), **options)


def test_regret_is_the_excess_loss_of_the_run_with_the_lowest_measure():
    samples = [
        {"Test loss": loss, **dict.fromkeys(CRITERIA, loss), "SANE": sane}
        for loss, sane in [(1.0, 9), (1.5, 2), (3.5, 5)]
    ]
    assert compute_regrets(samples) == dict.fromkeys(CRITERIA, 0) | {"SANE": 0.5, "chance": 1}


def test_fixed_rate_correlation_removes_the_learning_rate_confound():
    samples = [
        {"Learning rate": rate, "SANE": 10 * rate + offset, "Test loss": 10 * rate - offset}
        for rate in range(4)
        for offset in range(3)
    ]
    assert correlate_metrics(samples, "SANE") > 0.8
    assert correlate_at_fixed_rate(samples, "SANE") == pytest.approx(-1)


def test_stopping_rules_select_their_evaluation():
    losses = [9, 5, 6, 6, 6, 6, 6, 4, 7, 8]
    evaluations = [
        {"Step": 10 * i, "Test loss": loss, "Test accuracy": i, "Training loss": 1 - 0.15 * i}
        for i, loss in enumerate(losses)
    ]
    assert [select(evaluations) for select in STOPPING_RULES.values()] == [7, 9, 1, 4]


def test_each_stopping_rule_measures_the_weights_of_its_step(tmp_path):
    trial = Trial(0, Size(0.1, 30), tmp_path, "cpu", tmp_path)
    descent = Descent(0.2, lambda objective: {"loss": objective.value()}, STOPPING_RULES)
    model = trial.create_model(lambda: create_mlp((784, 8, 10)))
    record = descent.run(trial, create_fashion_task(trial), model)
    measurements = [record[rule] for rule in ("final", *STOPPING_RULES)]
    assert len({measurement["metrics"]["Step"] for measurement in measurements}) > 1
    for measurement in measurements:
        expected = measurement["metrics"]["Training loss"]
        assert measurement["spectra"]["loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("is_training", [True, False])
def test_language_model_is_causal(is_training):
    model, tokens = ByteTransformer(6, 8).train(is_training), torch.arange(12).view(2, 6)
    with torch.set_grad_enabled(is_training):
        logits, changed_logits = model(tokens), model(tokens.index_fill(1, torch.tensor(4), 99))
    torch.testing.assert_close(logits[:, :4], changed_logits[:, :4])
    assert not torch.allclose(logits[:, 5], changed_logits[:, 5])
