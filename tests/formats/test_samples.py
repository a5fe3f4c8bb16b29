"""Minimal version 1 files, whose contents can be checked by hand. They are never rewritten."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import talweg
from talweg.storage.runs import Event
from talweg.studies.runner import run_study

SAMPLES = Path(__file__).parent


@pytest.fixture
def model():
    model = nn.Linear(1, 1, bias=False)
    model.weight.data.fill_(6)
    return model


def test_a_run_log():
    run = talweg.load_run(SAMPLES / "run-v1")
    assert run["step"].tolist() == [10, 20, 30]
    assert run["loss"].tolist() == [2.0, 1.5, 1.25]
    assert run.layer_shares["head"].tolist() == [0.75]
    assert run.spectra["1"].tolist() == [12.0]
    assert run.events == [Event(20, "sample", {"count": 1})]
    assert run.facts["tracker"] == {"optimizer": "SGD"}


def test_an_averagers_state_with_the_samples_1_and_2(model):
    averager = talweg.Averager(model, talweg.SWA(0, 1))
    averager.load_state_dict(torch.load(SAMPLES / "averager-v1.pt", weights_only=True))
    averager.step()
    assert (averager.steps, averager.average()["weight"].item()) == (2, 3)


def test_a_callbacks_state_with_the_samples_1_and_2(model):
    from talweg.integrations.transformers import load_average

    load_average(model, SAMPLES / "callback-v1")
    assert model.weight.item() == 1.5


def test_a_trackers_state_after_three_steps(model):
    objective = talweg.Objective(model, [(torch.ones(1, 1), torch.zeros(1, 1))], F.mse_loss)
    tracker = talweg.Tracker(objective, every=2)
    tracker.load_state_dict(torch.load(SAMPLES / "tracker-v1.pt", weights_only=True))
    assert tracker.step()["step"] == 4 and not tracker.diverged
    tracker.step(1e5)
    assert tracker.diverged


def test_a_study_directory_resumes_without_its_data(tmp_path):
    directory = shutil.copytree(SAMPLES / "study-v1", tmp_path / "study")
    results = run_study("mutag", data_directory=tmp_path, output_directory=directory, seed_count=2)
    trials = [
        json.loads(path.read_bytes()) for path in sorted(directory.glob("trials/*/outcome.json"))
    ]
    assert results.values[0].samples == [trial["values"]["Adam"] for trial in trials]
