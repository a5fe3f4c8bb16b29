"""The economical search, on a small language model that is declared large."""

import copy

import numpy as np
import pytest
import torch

from talweg import Objective, advise
from talweg.analysis.advice import pipeline
from talweg.analysis.advice.sketch import sketch_predictions
from talweg.analysis.advice.splits import split_objective
from tests.storage.checkpoints.formats import create_tiny_gpt, perturb_parameters


@pytest.fixture(autouse=True)
def declare_every_model_large(monkeypatch):
    monkeypatch.setattr(pipeline, "LARGE_PARAMETER_COUNT", 0)


def create_run(sequence_count, batch_size):
    """Return an objective on the model's own samples, and ten noisy copies of the model."""
    model, tokens = (
        perturb_parameters(create_tiny_gpt(), 99, 0.3),
        torch.randint(20, (sequence_count, 1)),
    )
    with torch.no_grad():
        for _ in range(11):
            samples = model(tokens).logits[:, -1].softmax(1).multinomial(1)
            tokens = torch.cat([tokens, samples], 1)
    states = [
        perturb_parameters(copy.deepcopy(model), seed, 0.06).state_dict() for seed in range(10)
    ]
    batches = [{"input_ids": batch, "labels": batch} for batch in tokens.split(batch_size)]
    return Objective(model, batches), states


def compute_loss(objective, states, weights):
    mean = {n: sum(w * s[n] for w, s in zip(weights, states, strict=True)) for n in states[0]}
    objective.model.load_state_dict(mean)
    return objective.value()


@pytest.mark.parametrize("batch_size", [200, 20], ids=["split by example", "split by batch"])
def test_the_verdict_costs_less_than_half_of_an_exhaustive_search(batch_size):
    objective, states = create_run(400, batch_size)
    batch_sizes, reports = [], []
    hook = objective.model.lm_head.register_forward_hook(
        lambda module, inputs, output: batch_sizes.append(len(output))
    )
    advice = advise(objective, states, progress=lambda *report: reports.append(report))
    hook.remove()
    assert sum(batch_sizes) < 400 * (10 + 9) / 2

    selection = split_objective(objective).selection
    exact = [compute_loss(selection, states, c.weights) for c in advice.candidates]
    for candidate, loss in zip(advice.candidates, exact, strict=True):
        assert candidate.loss == pytest.approx(loss, rel=1e-5 if candidate.measured else 0.03)
    assert advice.should_average and advice.best_single.measured and advice.last.measured
    assert advice.choice.loss - min(exact) < 0.1 * (advice.best_single.loss - min(exact))

    completed, totals = zip(*reports, strict=True)
    assert set(totals) == {completed[-1]} and max(np.diff(completed[:-1])) == 1
    assert completed[-2] > 0.8 * completed[-1]


def test_too_few_tokens_are_not_screened_and_the_explanation_is_on_request():
    objective, states = create_run(24, 24)
    advice = advise(objective, states[:5])
    assert all(c.measured for c in advice.candidates if c.kind == "single")
    assert advice.explanation is None and "explain=True" in advice.notes[0]
    assert advise(objective, states[:2], explain=True).explanation.measured > 0


@pytest.mark.parametrize("token_count", [200, 2000])
def test_a_sketch_preserves_the_distance_between_root_probabilities(token_count):
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(token_count, 1500, generator=generator)
    other = logits + 0.2 * torch.randn(logits.shape, generator=generator)
    is_scored = torch.arange(token_count) % 3 > 0
    difference = sketch_predictions(logits, is_scored) - sketch_predictions(other, is_scored)
    expected = (logits.softmax(1).sqrt() - other.softmax(1).sqrt())[is_scored].square().sum()
    assert np.square(difference).sum() == pytest.approx(expected.item(), rel=0.1)
    assert difference.size <= 4096
