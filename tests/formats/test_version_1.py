"""Files written by the first release resume to the numbers of its uninterrupted runs."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import talweg
from tests.formats import training_runs as runs

SAMPLES = Path(__file__).parent / "version-1"
# The samples were computed by another release of torch, so they agree to float32 rounding only.
assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


def load_sample(name):
    return torch.load(SAMPLES / name, weights_only=True)


@pytest.mark.parametrize("saved_as", ["live", "applied"])
@pytest.mark.parametrize("name", runs.AVERAGING_CASES)
def test_averager_state_resumes(name, saved_as):
    sample = load_sample(f"averager/{name}.pt")
    run = runs.LoopRun(runs.AVERAGING_CASES[name]).load_state_dict(sample[saved_as])
    assert_close(run.get_result(), sample["result_at_save"])
    assert_close(run.train_until(runs.TOTAL_STEPS).get_result(), sample["result"])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_averager_state_resumes_from_distributed_checkpoint():
    sample, run = load_sample("averager/ema.pt"), runs.LoopRun(runs.AVERAGING_CASES["ema"])
    state = {"averager": run.averager.state_dict()}
    dcp.load(state, checkpoint_id=SAMPLES / "averager/ema-dcp")
    run.load_state_dict(sample["live"] | state)
    assert_close(run.train_until(runs.TOTAL_STEPS).get_result(), sample["result"])


@pytest.mark.parametrize("name", ["uninterrupted", "interrupted"])
def test_run_log_loads_completely(name):
    expected = load_sample("tracker/contents.pt")[name]
    log = talweg.load_run(SAMPLES / "tracker" / name)
    tables = {"steps": log, "layer_shares": log.layer_shares, "spectra": log.spectra}
    for table, columns in expected["tables"].items():
        for column, values in columns.items():
            # SANE has been redefined, so its stored values may be under another column name.
            candidates = tables[table].values() if column == "sane" else [tables[table][column]]
            assert any(np.array_equal(x, values, equal_nan=True) for x in candidates), column
    assert [[event.step, event.kind, event.details] for event in log.events] == expected["events"]
    for source, metadata in expected["facts"].items():
        assert log.facts[source].items() >= metadata.items()


def assert_logs_agree(actual_directory, expected_directory):
    actual, expected = talweg.load_run(actual_directory), talweg.load_run(expected_directory)
    tolerances = {"training_loss": 1e-4, "loss": 1e-4, "gradient_norm": 1e-4, "sharpness": 0.02}
    for column, tolerance in tolerances.items():
        (steps, values), (expected_steps, expected_values) = (
            log.series(column) for log in (actual, expected)
        )
        assert steps.tolist() == expected_steps.tolist()
        np.testing.assert_allclose(values, expected_values, rtol=tolerance)
    assert actual.spectra["step"].tolist() == expected.spectra["step"].tolist()
    kinds = {event.kind for event in expected.events} | {"failed"}
    assert [(event.step, event.kind) for event in actual.events if event.kind in kinds] == [
        (event.step, event.kind) for event in expected.events
    ]


def test_tracker_and_run_log_resume(tmp_path):
    directory = shutil.copytree(SAMPLES / "tracker/interrupted", tmp_path / "run")
    run = runs.LoopRun(runs.AVERAGING_CASES["pswa-guard"], directory)
    run.load_state_dict(load_sample("tracker/state.pt")).train_until(runs.TOTAL_STEPS)
    assert_close(run.get_result(), load_sample("averager/pswa-guard.pt")["result"])
    assert_logs_agree(directory, SAMPLES / "tracker/uninterrupted")


@pytest.mark.parametrize(
    ("framework", "train", "checkpoint"),
    [
        ("lightning", runs.run_lightning, "epoch-2.ckpt"),
        ("transformers", runs.run_transformers, "checkpoint-6"),
    ],
)
def test_callback_states_resume(tmp_path, framework, train, checkpoint):
    directory = shutil.copytree(SAMPLES / framework, tmp_path / framework)
    actual = train(directory, resume_from=directory / checkpoint)
    assert_close(actual, load_sample(f"{framework}/result.pt"))
    assert_logs_agree(directory / "run", SAMPLES / framework / "run")


def test_lightning_checkpoint_saved_after_fit_has_the_average():
    from talweg.integrations.lightning import load_average

    model = runs.Classifier()
    load_average(model, SAMPLES / "lightning/applied.ckpt")
    assert_close(dict(model.state_dict()), load_sample("lightning/result.pt")["average"])


def read_samples(directory):
    values = json.loads((directory / "results.json").read_bytes())["values"]
    return {(value["case"], value["name"]): value["samples"] for value in values}


def test_interrupted_study_resumes(tmp_path):
    runs.write_cifar10(tmp_path)
    directory = shutil.copytree(SAMPLES / "studies/toy-cnn-interrupted", tmp_path / "study")
    runs.run_study_command("toy-cnn", tmp_path, directory)
    expected, actual = read_samples(SAMPLES / "studies/toy-cnn"), read_samples(directory)
    assert_close({key: actual[key] for key in expected}, expected)


def test_finished_study_loads_completely(tmp_path):
    directory = shutil.copytree(SAMPLES / "studies/phases", tmp_path / "study")
    runs.run_study_command("phases", tmp_path, directory)
    expected = read_samples(SAMPLES / "studies/phases")
    assert list(read_samples(directory).values()) == list(expected.values())


def test_earlier_sane_is_not_averaged_with_the_current_one(tmp_path):
    directory = shutil.copytree(SAMPLES / "studies/phases", tmp_path / "study")
    runs.run_study_command("phases", tmp_path, directory, "--seeds", "2")
    is_present = {
        name: [sample is not None for sample in samples]
        for (_, name), samples in read_samples(directory).items()
    }
    assert is_present["SANE (earlier definition) against the bulk width, ρ"] == [True, False]
    assert is_present["SANE against the bulk width, ρ"] == [False, True]
    assert is_present["N_eff against the bulk width, ρ"] == [True, True]
