import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from talweg import InputError, Objective, advise
from talweg.analysis.advice.scores import Scores
from talweg.analysis.advice.scoring import Scorer
from talweg.analysis.advice.splits import create_confirmation_mask, split_objective
from tests.analysis.advice.runs import (
    create_classification_data,
    create_regression_objective,
    sample_linear_states,
)
from tests.storage.checkpoints.formats import create_small_network, create_tiny_gpt


def score_objective(objective, metric=None):
    return Scorer(objective, metric, with_metric=True).score_model()


def compute_focal_loss(logits, labels):
    losses = -logits.log_softmax(1).gather(1, labels[:, None])
    return ((1 - (-losses).exp()) * losses).mean()


def compute_branching_loss(logits, labels):
    return compute_focal_loss(logits, labels) if logits.isfinite().all() else None


@pytest.mark.parametrize(
    "loss",
    [
        F.cross_entropy,
        nn.CrossEntropyLoss(torch.tensor([1.0, 2, 5]), label_smoothing=0.1),
        lambda logits, labels: 0.5 * F.mse_loss(logits, F.one_hot(labels, 3).float()),
        compute_focal_loss,
        compute_branching_loss,
    ],
)
def test_an_examples_score_is_its_individual_loss(loss):
    net, (x, y) = create_small_network().eval(), create_classification_data(20)
    objective = Objective(net, [(x[:18], y[:18]), (x[18:], y[18:])], loss)
    scores, _ = score_objective(objective)
    expected = [loss(net(x[i : i + 1]), y[i : i + 1]).item() for i in range(20)]
    assert scores.totals / scores.counts == pytest.approx(expected, rel=1e-4)
    assert scores.mean == pytest.approx(objective.value())


def test_a_sequence_is_one_example_weighed_by_its_tokens():
    model, tokens = create_tiny_gpt(), torch.randint(20, (4, 9))
    labels = tokens.where(torch.arange(9) < torch.tensor([9, 3, 5, 2])[:, None], -100)
    scores, accuracy = score_objective(Objective(model, [{"input_ids": tokens, "labels": labels}]))
    assert scores.counts.tolist() == [8, 2, 4, 1]
    expected = [
        model(t[None], labels=k[None]).loss.item() for t, k in zip(tokens, labels, strict=True)
    ]
    assert scores.totals / scores.counts == pytest.approx(expected)
    assert (
        accuracy.mean == (model(tokens).logits.argmax(2)[:, :-1] == labels[:, 1:]).sum().item() / 15
    )


def test_a_loss_that_couples_its_examples_is_paired_by_batch():
    objective = create_regression_objective(batch_size=50).replace(
        loss=lambda out, y: (out - y).square().mean().sqrt()
    )
    advice = advise(objective, sample_linear_states([0] * 4), explain=False)
    assert advice.examples == (9, 3)
    assert advice.should_average


@pytest.mark.parametrize(
    "metric",
    [
        None,
        lambda logits, y: logits.argmax(1) == y,
        lambda logits, y: (logits.argmax(1) == y).float().mean().item(),
    ],
)
def test_a_metric_is_given_by_example_or_as_a_mean(metric):
    net, (x, y) = create_small_network().eval(), create_classification_data(30)
    _, accuracy = score_objective(Objective(net, [(x, y)], F.cross_entropy), metric)
    assert accuracy.totals.tolist() == (net(x).argmax(1) == y).tolist()


def test_a_metric_that_is_not_a_mean_is_refused():
    with pytest.raises(InputError, match="one value for each example"):
        score_objective(
            create_regression_objective(), lambda output, target: (output - target).max()
        )


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.integers(1, 130))
def test_each_example_is_in_exactly_one_split(batch_size):
    objective = create_regression_objective(130, batch_size=batch_size)
    result = split_objective(objective)
    splits = [
        torch.cat([y for _, y in split.batches]).flatten().tolist()
        for split in (result.selection, result.confirmation)
    ]
    assert sorted(splits[0] + splits[1]) == sorted(
        torch.cat([y for _, y in objective.batches]).flatten().tolist()
    )
    assert 0.2 < len(splits[1]) / 130 < 0.3


def test_the_nodes_of_one_graph_are_scored_together_and_split_afterwards():
    ((x, y),) = (objective := create_regression_objective(60, batch_size=60)).batches
    neighbours = torch.eye(60).double() + 0.05 * torch.eye(60).roll(1, 0)
    graph = objective.replace(
        batches=[(x, neighbours, y)], forward=lambda model, g: (model(g[1] @ g[0]), g[2])
    )
    states = sample_linear_states([0] * 3)
    advice = advise(graph, states)
    graph.model.load_state_dict(states[-1])
    errors = (graph.model(neighbours @ x) - y).square()
    assert advice.loss.last == pytest.approx(errors[create_confirmation_mask(60)].mean().item())
    assert advice.last.loss == pytest.approx(errors[~create_confirmation_mask(60)].mean().item())


def test_the_error_is_that_of_pairs_and_grows_with_correlation_within_batches():
    random = np.random.default_rng(0)
    base, differences = random.normal(0, 100, (40, 50, 1)), random.normal(0, 1, (40, 50, 1))

    def create_scores(values):
        return Scores.from_batches([(batch, np.ones(50)) for batch in values])

    def compute_error(extra):
        return (
            create_scores(base + differences + extra).estimate_difference(create_scores(base)).error
        )

    assert compute_error(0) == pytest.approx(differences.std() / 2000**0.5, rel=0.01)
    assert compute_error(random.normal(size=(40, 1, 1))) == pytest.approx(40**-0.5, rel=0.3)


def test_small_batches_are_concatenated_where_their_shapes_allow():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool1d(4), torch.nn.Linear(4, 3))
    batches = [(torch.randn(2, 5 + i // 30), torch.randint(3, (2,))) for i in range(64)]
    objective = Objective(model, batches, F.cross_entropy)
    splits = split_objective(objective)
    selection, confirmation = splits.selection, splits.confirmation
    assert len(selection.batches) == 3 and len(confirmation.batches) == 16
    assert 0.75 * selection.value() + 0.25 * confirmation.value() == pytest.approx(
        objective.value()
    )


def test_an_auxiliary_term_that_starts_at_zero_is_scored_at_later_weights():
    objective = create_regression_objective(60, batch_size=20)
    model = objective.model
    objective = objective.replace(
        loss=lambda output, target: F.mse_loss(output, target) + model.bias.square().sum()
    )
    scorer = Scorer(objective, None, with_metric=False)
    for bias in 0.0, 3.0:
        nn.init.constant_(model.bias, bias)
        assert scorer.score_model()[0].mean == pytest.approx(objective.value())


def test_token_losses_over_a_large_vocabulary_are_those_of_torch():
    torch.manual_seed(0)
    model, inputs, labels = (
        nn.Linear(4, 5000),
        torch.randn(30, 40, 4),
        torch.randint(5000, (30, 40)),
    )
    labels[:, :7] = -100

    def compute_loss(logits, labels):
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=0.1)

    scores, _ = score_objective(Objective(model, [(inputs, labels)], compute_loss))
    expected = [compute_loss(model(x[None]), y).item() for x, y in zip(inputs, labels, strict=True)]
    assert scores.totals / 33 == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("batch_size", [240, 70, 7])
def test_a_scaled_sum_gives_the_advice_of_the_mean(batch_size):
    objective, states = (
        create_regression_objective(240, batch_size=batch_size),
        sample_linear_states([0] * 3),
    )
    summed = objective.replace(loss=lambda output, y: 0.5 * F.mse_loss(output, y, reduction="sum"))
    expected, actual = (advise(o, states, explain=False) for o in (objective, summed))
    assert actual.examples == expected.examples
    assert actual.loss.last == pytest.approx(expected.loss.last / 2)
    assert actual.gain.value == pytest.approx(expected.gain.value / 2)


class CapacityLimitedLinear(nn.Linear):
    """Drops the examples with a positive output after the first 12 of each batch."""

    def forward(self, inputs):
        output = super().forward(inputs)
        dropped = (output[:, 0] > 0).nonzero()[12:, 0]
        return output.index_fill(0, dropped, 0)


@pytest.mark.parametrize("batch_size", [60, 10])
def test_batches_are_kept_whole_where_other_weights_could_exceed_a_capacity(batch_size):
    model = CapacityLimitedLinear(20, 1).double()
    nn.init.constant_(model.bias, -100)
    data = create_regression_objective(240, batch_size=batch_size)
    splits = split_objective(Objective(model, data.batches, F.mse_loss))
    for split in splits.selection, splits.confirmation:
        assert {len(inputs) for inputs, _ in split.batches} == {batch_size}
