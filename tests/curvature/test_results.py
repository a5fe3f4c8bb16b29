import numpy as np
import pytest
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch.testing import assert_close

import talweg
from talweg.curvature import sharpness_by_layer
from tests.curvature.reference import compute_dense_hessian, create_small_data, create_small_net

x, y = create_small_data(60)
net = create_small_net(widths=(5, 12, 8, 3))
dense = compute_dense_hessian(net, x, y)
exact = torch.linalg.eigvalsh(dense).flip(0).numpy()
positive = exact[exact > 0]


@pytest.fixture
def hessian():
    return talweg.Hessian(talweg.Objective(net, [(x, y)], F.cross_entropy))


def test_eigenpairs_at_both_ends(hessian):
    pairs = talweg.eigenpairs(hessian, top=5, bottom=2)
    np.testing.assert_allclose(pairs.values, [*exact[:5], *exact[-2:]], rtol=1e-3)
    assert_close(
        (dense @ pairs.vectors - pairs.vectors * pairs.values).norm(dim=0), pairs.residuals
    )
    assert sum(pairs.layer_shares().values()) == pytest.approx(1)
    assert pairs.layer_shares()["0"] == pytest.approx(pairs.vectors[:72, 0].square().sum().item())


def test_results_state_their_precision_and_method(hessian):
    pairs = talweg.eigenpairs(hessian)
    assert (pairs.precision, pairs.method) == ("highest", "exact")
    differences = talweg.Hessian(hessian.objective, method="finite_difference")
    pairs, spectrum = talweg.eigenpairs(differences, top=2), talweg.spectrum(differences, 20)
    density, trace = talweg.density(differences, 5, 2), talweg.trace(differences, tolerance=0.1)
    assert {each.method for each in (pairs, spectrum, density, trace)} == {"finite_difference"}
    np.testing.assert_allclose(pairs.values, exact[:2], rtol=1e-3)
    assert abs(spectrum.sharpness - exact[0]) <= spectrum.residuals[0] < 0.01 * exact[0]
    assert abs(trace.value - dense.trace()) <= 3 * trace.error


def test_a_warm_start_saves_products(hessian):
    cold = talweg.eigenpairs(hessian, top=3)
    warm = talweg.eigenpairs(hessian, start=cold.vectors[:, 0], trust_start=True)
    assert warm.num_products == 1
    assert_close(warm.values, cold.values[:1])


def test_a_whole_spectrum_gives_the_definitions(hessian):
    actual = talweg.spectrum(hessian, steps=500)
    assert (actual.steps, actual.mode) == (203, "eval")
    np.testing.assert_allclose(actual.values, exact, atol=1e-10)
    assert (actual.sharpness, actual.most_negative) == pytest.approx((exact[0], exact[-1]))
    assert actual.effective_parameters() == pytest.approx(sum(positive / (positive + 1)))
    magnitudes = np.sort(np.abs(exact))
    assert actual.sane() == pytest.approx(sum(magnitudes / (magnitudes + 0.1 * magnitudes[-2])))
    assert actual.sane(0.5, reference=1) == pytest.approx(
        sum(magnitudes / (magnitudes + 0.5 * magnitudes[-1]))
    )
    outliers = exact[exact > -exact[-1]]
    np.testing.assert_allclose(actual.outliers, outliers)
    assert len(actual.bulk) == 203 - len(outliers)
    assert actual.compression_bound(3) == pytest.approx(np.log(1 + 3 * outliers).sum() / 2)
    total = talweg.density(hessian, steps=500).total_sane()
    assert (total.value, total.error) == pytest.approx((actual.sane(), 0))


def test_a_zero_hessian_has_a_zero_spectrum():
    objective = talweg.Objective(
        torch.nn.Linear(5, 3).double(), [(x, y)], lambda out, _: out.mean()
    )
    hessian = talweg.Hessian(objective)
    actual = talweg.spectrum(hessian)
    assert actual.values.tolist() == [0] * 18
    assert actual.sane() == talweg.trace(hessian).value == 0
    assert talweg.eigenpairs(hessian, 2, 1).values.tolist() == [0, 0, 0]


def test_trace_and_sharpness_by_layer(hessian):
    actual, sharpness = talweg.trace(hessian, tolerance=0.03), sharpness_by_layer(hessian)
    assert abs(actual.value - dense.trace()) <= 3 * actual.error + 1e-9
    assert sum(part.value for part in actual.by_layer.values()) == pytest.approx(actual.value)
    for name, span in hessian.layers.items():
        block, part = dense[span, span], actual.by_layer[name]
        assert abs(part.value - block.trace()) <= 3 * part.error + 1e-9
        assert sharpness[name] == pytest.approx(torch.linalg.eigvalsh(block)[-1].item(), rel=1e-3)


@pytest.mark.parametrize(
    ("measure", "expected_text"),
    [
        (talweg.eigenpairs, "residual"),
        (talweg.spectrum, "SANE"),
        (lambda hessian: talweg.density(hessian, 20, 2), "±"),
        (lambda hessian: talweg.trace(hessian, tolerance=0.2), "±"),
    ],
)
def test_results_print_and_plot(hessian, measure, expected_text):
    result, ax = measure(hessian), Figure().add_subplot()
    assert expected_text in repr(result)
    assert "eval mode" in repr(result)
    assert result.plot(ax) is ax
    assert ax.has_data()
