import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from torch import nn
from torch.nn.utils import parameters_to_vector, prune, vector_to_parameters
from torch.testing import assert_close

import talweg
from talweg.analysis import direction_effects, eigenlines
from talweg.studies.models import create_mlp

_generator = torch.Generator().manual_seed(0)
X = torch.randn(40, 5, generator=_generator, dtype=torch.float64)
Y = torch.randint(3, (40,), generator=_generator)
UNEVEN_BATCHES = [(X[:37], Y[:37]), (X[37:], Y[37:])]


def create_net(seed, batchnorm=False):
    torch.manual_seed(seed)
    model = create_mlp((5, 6, 3), nn.Tanh)
    return (model.insert(1, nn.BatchNorm1d(6)) if batchnorm else model).double()


def create_objective(model, batches=UNEVEN_BATCHES):
    return talweg.Objective(model, batches, loss=F.cross_entropy)


def flatten_parameters(model):
    return parameters_to_vector(model.parameters()).detach()


def compute_logits_at(weights, batchnorm_inputs=None):
    model = create_net(0, batchnorm=batchnorm_inputs is not None).eval()
    vector_to_parameters(weights, model.parameters())
    with torch.no_grad():
        if batchnorm_inputs is not None:
            inputs = model[0](batchnorm_inputs)
            model[1].running_mean, model[1].running_var = inputs.mean(0), inputs.var(0)
        return model(X)


def compute_loss_at(weights, batchnorm_inputs=None):
    return float(F.cross_entropy(compute_logits_at(weights, batchnorm_inputs), Y))


class Point(nn.Module):
    """A model whose output is its weights, so that a loss on it can be any closed form."""

    def __init__(self, *weights, dtype=torch.float64):
        super().__init__()
        self.weights = nn.Parameter(torch.tensor(weights, dtype=dtype))

    def forward(self, _):
        return self.weights


def create_closed_form_objective(model, function):
    return talweg.Objective(model, [(torch.zeros(1), None)], loss=lambda w, _: function(w))


def test_a_segment_is_the_loss_and_error_of_the_interpolated_weights():
    a, b = create_net(1), create_net(2)
    line = talweg.segment(create_objective(create_net(0)), a, b, points=5)
    assert line.positions.tolist() == [-0.25, 0, 0.25, 0.5, 0.75, 1, 1.25]
    points = [flatten_parameters(a).lerp(flatten_parameters(b), t) for t in line.positions]
    assert line.losses == pytest.approx([compute_loss_at(w) for w in points], rel=1e-12)
    errors = [float((compute_logits_at(w).argmax(1) != Y).double().mean()) for w in points]
    assert line.errors == pytest.approx(errors)
    assert line.length == pytest.approx(
        float((flatten_parameters(a) - flatten_parameters(b)).norm())
    )


@pytest.mark.parametrize(
    ("function", "barrier"),
    [(lambda w: (w**2 - 1) ** 2 + 3 * w, 1), (lambda w: (w - 0.3) ** 2, 0)],
    ids=["tilted double well", "one basin"],
)
def test_the_barrier_is_the_highest_rise_above_the_chord(function, barrier):
    line = talweg.segment(
        create_closed_form_objective(Point(0.0), function), Point(-1.0), Point(1.0)
    )
    assert line.barrier == pytest.approx(barrier)
    assert line.errors is None


def test_a_solution_may_be_a_file_a_state_dict_or_the_objectives_own_model(tmp_path):
    model, other = create_net(1), create_net(2)
    torch.save({"model": nn.DataParallel(other).state_dict()}, tmp_path / "b.pt")
    expected = talweg.segment(
        create_objective(create_net(0)), create_net(1), other, points=3
    ).losses
    for a, b in (model, tmp_path / "b.pt"), (model.state_dict(), other.state_dict()):
        assert np.array_equal(
            talweg.segment(create_objective(model), a, b, points=3).losses, expected
        )


@pytest.mark.parametrize("given_inputs", [3 * X + 1, None], ids=["given", "the objective's own"])
def test_batchnorm_is_refreshed_at_each_point(given_inputs):
    a, b = create_net(1, batchnorm=True), create_net(2, batchnorm=True)
    data = None if given_inputs is None else [(part, Y[:0]) for part in given_inputs.split(25)]
    line = talweg.segment(create_objective(a), a, b, points=5, batchnorm_data=data)
    inputs = X if given_inputs is None else given_inputs
    expected = [
        compute_loss_at(flatten_parameters(a).lerp(flatten_parameters(b), t), inputs)
        for t in line.positions
    ]
    assert line.losses == pytest.approx(expected, rel=1e-6)


def test_tied_weights_count_once():
    def create_tied_model(value):
        model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
        model[1].weight = nn.init.constant_(model[0].weight, value)
        return model

    objective = talweg.Objective(
        create_tied_model(0), [(torch.ones(1, 2), torch.zeros(1, 2))], F.mse_loss
    )
    line = talweg.segment(objective, create_tied_model(1), create_tied_model(2), points=3, margin=0)
    assert line.length == 2
    assert line.losses == pytest.approx([(4 * value**2) ** 2 for value in (1, 1.5, 2)])


@settings(derandomize=True, deadline=None, max_examples=10)
@given(st.integers(1, 1000))
def test_a_plane_keeps_distances_and_has_the_loss_of_each_point(seed):
    models = [create_net(seed + offset) for offset in range(3)]
    grid = talweg.plane(create_objective(create_net(0)), *models, points=3)
    a, b, c = map(flatten_parameters, models)
    assert_close(torch.pdist(torch.tensor(grid.corners)), torch.pdist(torch.stack([a, b, c])))
    right = F.normalize(b - a, dim=0)
    up = F.normalize(c - a - (c - a) @ right * right, dim=0)
    expected = [[compute_loss_at(a + x * right + y * up) for x in grid.x] for y in grid.y]
    assert grid.losses == pytest.approx(np.array(expected))
    assert grid.corner_losses == pytest.approx([compute_loss_at(w) for w in (a, b, c)])
    assert grid.mean_loss == pytest.approx(compute_loss_at((a + b + c) / 3))


@pytest.mark.parametrize("curvature", [1e-4, 1, 1e6])
def test_the_width_of_an_isotropic_quadratic(curvature):
    quadratic = create_closed_form_objective(
        Point(0.0, 0, 0), lambda w: curvature * (w - 1).square().sum() / 2
    )
    result = talweg.rays(quadratic, Point(1.0, 1, 1), count=3, rise=0.2)
    assert result.width.value == pytest.approx(math.sqrt(0.4 / curvature), rel=0.01)
    assert result.losses == pytest.approx(np.tile(curvature * result.distances**2 / 2, (3, 1)))


def test_a_flat_loss_has_no_finite_width():
    result = talweg.rays(
        create_closed_form_objective(Point(1.0, 2.0), lambda w: 0 * w.sum()), count=2
    )
    assert result.width.value == math.inf
    assert np.isfinite(result.distances).all()


def test_small_steps_are_not_rounded_away_in_half_precision():
    model = Point(*[1.0] * 1000, dtype=torch.bfloat16)
    result = talweg.rays(
        create_closed_form_objective(model, lambda w: (w - 1).square().sum()), rise=1e-4, count=2
    )
    assert result.width.value == pytest.approx(0.01, rel=0.01)
    assert_close(model.weights.data, torch.ones(1000, dtype=torch.bfloat16), rtol=0, atol=0)


def test_eigenlines_meet_their_parabolas_near_the_model():
    model = create_net(0)
    hessian = talweg.Hessian(create_objective(model))
    pairs = talweg.eigenpairs(hessian, top=2, bottom=1, tolerance=1e-8)
    lines = eigenlines(hessian, pairs, distance=1e-3, points=3)
    below, center, above = lines.losses.T
    assert (below - 2 * center + above) / 1e-6 == pytest.approx(pairs.values.numpy(), rel=1e-4)
    assert lines.predicted == pytest.approx(lines.losses, abs=1e-8)


def test_a_reduced_hessians_lines_move_its_own_parameters_alone():
    model = create_net(0)
    hessian = talweg.Hessian(create_objective(model), last_layers=1)
    pairs = talweg.eigenpairs(hessian)
    lines = eigenlines(hessian, pairs, points=3)
    step = F.pad(pairs.vectors[:, 0], (36, 0))
    assert lines.losses[0] == pytest.approx(
        [compute_loss_at(flatten_parameters(model) + t * step) for t in lines.distances]
    )


def test_effects_are_the_derivative_of_the_probabilities():
    model, direction = create_net(0), F.normalize(flatten_parameters(create_net(5)), dim=0)
    effects = direction_effects(talweg.Hessian(create_objective(model)), 7 * direction)

    def compute_probabilities(weights):
        first, first_bias, second, second_bias = weights.split([30, 6, 18, 3])
        hidden = F.linear(X, first.view(6, 5), first_bias).tanh()
        return F.linear(hidden, second.view(3, 6), second_bias).softmax(1)

    _, change = torch.autograd.functional.jvp(
        compute_probabilities, flatten_parameters(model), direction
    )
    squares = change.square().sum(1)
    assert effects.movement == pytest.approx(squares.sqrt().numpy(), rel=1e-3)
    assert effects.class_shifts == pytest.approx(change.mean(0).numpy(), abs=1e-5)
    by_class = [float(squares[label == Y].sum() / squares.sum()) for label in range(3)]
    assert effects.class_shares == pytest.approx(by_class, rel=1e-3)
    assert effects.most_moved(3) == squares.topk(3).indices.tolist()


def test_padding_is_neither_wrong_nor_moved():
    padded = [(X, Y.masked_fill(torch.arange(40) >= 30, -100))]
    objective, model = create_objective(create_net(0), padded), create_net(1)
    line = talweg.segment(objective, model, create_net(2), points=3, margin=0)
    assert line.errors[0] == pytest.approx(float((model(X).argmax(1) != Y)[:30].double().mean()))
    effects = direction_effects(talweg.Hessian(objective), flatten_parameters(model))
    assert effects.movement.nonzero()[0].tolist() == list(range(30))


def test_a_regression_has_movement_but_no_classes():
    model = nn.Linear(5, 1, bias=False).double()
    hessian = talweg.Hessian(talweg.Objective(model, [(X, X[:, :1])], F.mse_loss))
    effects = direction_effects(hessian, torch.eye(5)[2])
    assert effects.movement == pytest.approx(X[:, 2].abs().numpy())
    assert effects.class_shares is None
    assert effects.plot(Figure().add_subplot()).lines[0].get_ydata()[-1] == pytest.approx(1)


def interrupt(done, total):
    if done == 2:
        raise KeyboardInterrupt


@pytest.mark.parametrize(
    "compute_slice",
    [
        lambda objective, others, **k: talweg.segment(objective, *others[:2], points=3, **k),
        lambda objective, others, **k: talweg.plane(objective, *others, points=2, **k),
        lambda objective, others, **k: talweg.rays(objective, others[0], count=2, points=2, **k),
    ],
    ids=["segment", "plane", "rays"],
)
def test_a_slice_changes_nothing_even_when_interrupted(compute_slice):
    model, *others = (create_net(seed, batchnorm=True) for seed in range(4))
    before, rng_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    compute_slice(create_objective(model), others)
    with pytest.raises(KeyboardInterrupt):
        compute_slice(create_objective(model), others, progress=interrupt)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert model.training


def test_a_loss_that_is_not_finite_is_an_infinite_barrier_or_an_error_at_a_solution():
    objective = create_closed_form_objective(Point(0.0), lambda w: (w**2 - 0.25).sqrt())
    line = talweg.segment(objective, Point(-1.0), Point(1.0))
    assert line.barrier == math.inf
    line.plot(Figure().add_subplot())
    with pytest.raises(talweg.NonFiniteError, match="solution 'b'"):
        talweg.segment(objective, Point(-1.0), Point(0.0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda o: talweg.segment(o, create_net(1), create_mlp((5, 7, 3))), r"\(7, 5\)"),
        (lambda o: talweg.segment(o.model, create_net(1), create_net(2)), "Objective"),
        (lambda o: talweg.segment(o, create_net(1), create_net(2), points=2), "points"),
        (lambda o: talweg.plane(o, create_net(1), create_net(2), create_net(1)), "one line"),
        (lambda o: talweg.rays(o, rise=0), "rise"),
        (lambda o: direction_effects(talweg.Hessian(o), torch.ones(3)), r"\(3,\)"),
        (lambda o: direction_effects(talweg.Hessian(o), torch.zeros(57)), "not zero"),
    ],
)
def test_invalid_arguments_are_named(call, message):
    with pytest.raises(talweg.InputError, match=message):
        call(create_objective(create_net(0)))


@pytest.mark.parametrize("examples_interact", [False, True])
def test_a_slice_of_small_batches_has_their_losses_whether_or_not_they_can_be_concatenated(
    examples_interact,
):
    torch.manual_seed(0)
    middle = nn.BatchNorm1d(4, track_running_stats=False) if examples_interact else nn.Tanh()
    model = nn.Sequential(nn.Linear(4, 4), middle, nn.Linear(4, 3))
    batches = [(torch.randn(8, 4), torch.randint(3, (8,))) for _ in range(5)]
    a, b = copy.deepcopy(model), copy.deepcopy(model)
    b[0].weight.data += 1
    # With a head of zeros, the model at hand cannot show that its examples interact.
    for parameter in model[2].parameters() if examples_interact else ():
        nn.init.zeros_(parameter)
    line = talweg.segment(
        talweg.Objective(model, batches, F.cross_entropy), a, b, points=3, margin=0
    )
    expected = [sum(F.cross_entropy(end(x), y).item() for x, y in batches) / 5 for end in (a, b)]
    assert line.losses[[0, -1]].tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    "normalize", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm]
)
def test_spectral_norm_vectors_are_recomputed_at_each_point(normalize):
    torch.manual_seed(0)
    a, b = (normalize(nn.Linear(5, 3, bias=False).double()) for _ in range(2))
    (weight_a,), (weight_b,) = a.parameters(), b.parameters()
    line = talweg.segment(create_objective(a), a, b, points=5)
    weights = [weight_a.lerp(weight_b, t) for t in line.positions]
    expected = [
        F.cross_entropy(X @ w.T / torch.linalg.matrix_norm(w, 2), Y).item() for w in weights
    ]
    assert line.losses == pytest.approx(expected)


def test_a_pruning_mask_is_that_of_the_nearest_solution():
    a, b = (prune.random_unstructured(create_net(seed)[0], "weight", 0.5) for seed in (1, 2))
    line = talweg.segment(create_objective(a), a, b, points=4, margin=0)
    expected = []
    for t, nearest in zip(line.positions, (a, a, b, b), strict=True):
        weight = a.weight_orig.lerp(b.weight_orig, t) * nearest.weight_mask
        expected.append(F.cross_entropy(F.linear(X, weight, a.bias.lerp(b.bias, t)), Y).item())
    assert line.losses == pytest.approx(expected)


def test_quantized_weights_are_not_interpolated():
    a, b = create_net(1), create_net(2)
    for code, model in enumerate((a, b), start=3):
        model[0].register_buffer("qweight", torch.full((6, 5), code, dtype=torch.int8))
    with pytest.raises(talweg.InputError, match=r"'0\.qweight', which is quantised"):
        talweg.segment(create_objective(a), a, b)
