import copy
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import brentq
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.optim import SGD, AdamW, Muon

from talweg import Tracker
from talweg.dynamics.critical_rate import find_headroom
from tests.dynamics.problems import (
    Quadratic,
    create_classifier,
    create_matrix_with_spectrum,
    take_step,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.floats(0.1, 1000), st.floats(0, 100), st.sampled_from([1, 2, 4]), st.booleans())
def test_search_finds_the_root_from_any_start(root, initial, power, overflows):
    def compute_loss(scale):
        return (
            math.nan if overflows and scale > 1.2 * root else scale * ((scale / root) ** power - 1)
        )

    headroom = find_headroom(compute_loss, initial)
    # None where the first trial hits the root exactly, which looks like a constant loss.
    assert headroom == pytest.approx(root, rel=0.07) or root == max(initial, 1)


@pytest.mark.parametrize(
    ("compute_loss", "expected"),
    [(lambda scale: scale, 0), (lambda scale: -scale, None), (lambda _: math.nan, None)],
)
def test_search_without_a_root(compute_loss, expected):
    assert find_headroom(compute_loss) == expected


def test_critical_rate_on_a_quadratic_has_the_closed_form():
    model = Quadratic(create_matrix_with_spectrum([10.0, 3.0, 1.0, 0.1]))
    optimizer = SGD(model.parameters(), lr=0.01)
    tracker = Tracker(model.objective(), optimizer, every=1, measures="critical_learning_rate")
    for _ in range(3):
        gradient = model.matrix @ parameters_to_vector(model.parameters()).detach()
        record = tracker.step(take_step(optimizer, model()), batch=torch.zeros(1))
        expected = float(2 * gradient @ gradient / (gradient @ model.matrix @ gradient))
        assert record["critical_learning_rate"] == pytest.approx(expected, rel=1e-6)
        assert record["learning_rate_headroom"] == pytest.approx(expected / 0.01, rel=1e-6)


def test_headroom_of_muon_with_adamw_is_measured_on_the_accumulated_batches():
    model, (inputs, targets), objective = create_classifier()
    matrix, *others = model.parameters()
    optimizers = [Muon([matrix], lr=0.05), AdamW(others, lr=0.02)]
    tracker = Tracker(objective, optimizers, every=2)
    for _ in range(2):
        model.zero_grad()
        F.cross_entropy(model(inputs[:20]), targets[:20]).backward()
        before = parameters_to_vector(model.parameters()).detach()
        for optimizer in optimizers:
            optimizer.step()
        after = parameters_to_vector(model.parameters()).detach()
        record = tracker.step(batches=[(inputs[:3], targets[:3]), (inputs[3:20], targets[3:20])])
    assert torch.equal(parameters_to_vector(model.parameters()), after)

    def compute_loss(scale):
        vector_to_parameters(
            before + scale * (after - before), (probe := copy.deepcopy(model)).parameters()
        )
        return F.cross_entropy(probe(inputs[:20]), targets[:20]).item()

    expected = brentq(lambda scale: compute_loss(scale) - compute_loss(0), 1, 100, xtol=1e-3)
    assert record["learning_rate_headroom"] == pytest.approx(expected, rel=0.03)
    assert record["critical_learning_rate"] == pytest.approx(0.05 * expected, rel=0.03)


def test_no_headroom_without_the_batch_or_after_the_weights_were_replaced():
    model, batch, objective = create_classifier()
    optimizer = SGD(model.parameters(), lr=0.1)
    tracker = Tracker(objective, optimizer, every=1)
    take_step(optimizer, F.cross_entropy(model(batch[0]), batch[1]))
    model[0].weight.data.fill_(0.5)
    assert "learning_rate_headroom" not in tracker.step(batch=batch)
    assert (model[0].weight == 0.5).all()
    take_step(optimizer, F.cross_entropy(model(batch[0]), batch[1]))
    assert "learning_rate_headroom" not in tracker.step()


def test_weights_are_restored_when_the_search_fails():
    model, batch, objective = create_classifier()
    optimizer = SGD(model.parameters(), lr=0.1)
    tracker = Tracker(objective, optimizer, every=1)
    take_step(optimizer, F.cross_entropy(model(batch[0]), batch[1]))
    expected = parameters_to_vector(model.parameters()).detach()
    with pytest.warns(RuntimeWarning, match="training continues"):
        tracker.step(batch=(batch[0][:, :2], batch[1]))
    assert torch.equal(parameters_to_vector(model.parameters()), expected)
