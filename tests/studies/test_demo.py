import json

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import talweg
from talweg.cli.app import app
from talweg.studies import demo
from tests.report.browser import open_page


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("demo")


@pytest.fixture(scope="module")
def result(output_directory):
    arguments = ["demo", "--out", str(output_directory), "--json"]
    return json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)


def test_full_batch_descent_reaches_the_edge_of_stability(result, output_directory):
    run = talweg.load_run(output_directory / demo.FULL_BATCH)
    ratios = run["sharpness"] * run["learning_rate"] / 2
    assert ratios[0] < 0.1
    assert 0.95 < np.median(ratios[len(ratios) // 2 :]) < 1.5
    assert len(run.series("sane")[1]) > 10


def test_the_periodic_average_beats_sgd(result):
    _, live, average = result["models"]
    assert average["held_out_loss"] < live["held_out_loss"]
    assert average["held_out_accuracy"] > 0.8


def test_the_report_states_both_findings(result, output_directory):
    assert result["report"] == str(output_directory / "report.html")
    with open_page(output_directory / "report.html") as page:
        assert "edge of stability" in page.inner_text("#findings")
        assert "Averaging lowered the loss" in page.inner_text("#findings")


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_second_demo_gives_the_same_table_and_no_duplicate_steps(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(demo, "FULL_BATCH_STEPS", 2)
    monkeypatch.setattr(demo, "MINIBATCH_STEPS", 2)
    monkeypatch.setattr(demo, "MEASURES", ["sharpness"])
    state = torch.get_rng_state()
    first, second = (CliRunner().invoke(app, ["demo"], catch_exceptions=False) for _ in range(2))
    assert first.stdout == second.stdout
    assert first.stdout.endswith(f"Report: {tmp_path / 'talweg-demo' / 'report.html'}\n")
    assert talweg.load_run(f"talweg-demo/{demo.FULL_BATCH}")["step"].tolist() == [1, 2]
    assert torch.equal(torch.get_rng_state(), state)
