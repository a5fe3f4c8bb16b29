import matplotlib
import numpy as np
import pytest
import torch
from matplotlib import pyplot
from matplotlib.figure import Figure

import talweg
from talweg.report import plots
from tests.report.runs import EXACT, create_decaying_loss, create_run, train_and_log

SINGLE_RUN_PLOTS = ["loss", "sharpness", "sane", "alignment", "misalignment", "spectrum", "layers"]


@pytest.fixture(scope="module")
def adam(tmp_path_factory):
    return train_and_log(tmp_path_factory.mktemp("adam"), torch.optim.Adam, lr=0.1)


@pytest.fixture
def ax():
    return Figure().add_subplot()


def get_line_data(ax):
    return {line.get_label(): line.get_ydata() for line in ax.lines}


@pytest.mark.parametrize("name", [*SINGLE_RUN_PLOTS, "phases", "averaging"])
def test_each_figure_draws_on_the_given_axes_and_touches_nothing_else(name, adam, ax):
    before = dict(matplotlib.rcParams), pyplot.get_fignums()
    assert getattr(plots, name)(adam, ax=ax) is ax
    assert ax.has_data()
    assert (dict(matplotlib.rcParams), pyplot.get_fignums()) == before


def test_without_axes_a_pyplot_figure_opens(adam):
    figure = plots.loss(adam).figure
    assert figure is pyplot.gcf()
    pyplot.close(figure)


@pytest.mark.parametrize("name", SINGLE_RUN_PLOTS)
def test_a_figure_of_what_was_not_measured_is_an_error(name, ax):
    with pytest.raises(talweg.InputError, match="'run'"):
        getattr(plots, name)(create_run(accuracy=1), ax=ax)


def test_adams_threshold_is_drawn_against_its_preconditioned_sharpness(adam, ax):
    lines = get_line_data(plots.sharpness(adam, ax=ax))
    assert "Sharpness" not in lines
    expected = talweg.load_run(adam).series("preconditioned_sharpness")[1]
    assert np.array_equal(lines["Preconditioned sharpness"], expected)
    assert lines["Threshold"] == pytest.approx(380)


def test_a_close_up_shows_the_largest_spike_at_every_step(ax):
    loss = create_decaying_loss(20_000, spikes=[5000, 12_000])
    loss[11_999] *= 3
    plots.instability(create_run(steps=20_000, loss=loss, stability_ratio=1.2, **EXACT), ax=ax)
    steps, values = ax.lines[0].get_data()
    assert steps[values.argmax()] == 12_000
    assert set(np.diff(steps)) == {1}
    assert len(steps) < 100


def test_a_diverged_run_does_not_flatten_the_others(ax):
    exploding = np.append(create_decaying_loss(150), np.geomspace(2, 1e300, 50))
    diverged = create_run("dead", loss=exploding, events=[(201, "diverged", {})])
    plots.compare("loss", create_run("fine", loss=create_decaying_loss()), diverged, ax=ax)
    assert 2 < ax.get_ylim()[1] < 1000


def test_the_layers_shares_add_up_however_many_layers_there_are(ax):
    shares = np.random.default_rng(0).dirichlet(np.ones(40), 1000).T
    table = {"step": np.arange(1000)} | {f"block.{i}": share for i, share in enumerate(shares)}
    plots.layers(create_run(tables={"layer_shares": table}), ax=ax)
    assert len(ax.collections) == 6
    assert ax.dataLim.y1 == pytest.approx(1)
