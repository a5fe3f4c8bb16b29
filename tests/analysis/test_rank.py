import copy
import json

import pytest
import torch
import torch.nn.functional as F
from typer.testing import CliRunner

from talweg import InputError, Tracker, rank
from talweg.cli.app import app
from talweg.storage.runs import RunLog, SaneDefinition
from tests.dynamics.problems import compute_dense_derivatives, create_classifier, take_step

TASK = """
from tests.dynamics.problems import create_classifier

def training():
    return create_classifier()[2]

def held_out():
    return create_classifier(seed=1)[2]
"""


@pytest.fixture
def saved_models(tmp_path):
    """Four checkpoints on disk, and the models that they hold."""
    model, batch, _ = create_classifier()
    optimizer, models = torch.optim.SGD(model.parameters(), lr=1.0), {}
    for step in range(1, 41):
        take_step(optimizer, F.cross_entropy(model(batch[0]), batch[1]))
        if step % 10 == 0:
            torch.save(model.state_dict(), tmp_path / f"step-{step}.pt")
            models[f"step-{step}.pt"] = copy.deepcopy(model)
    return models


def write_run(directory, rows, **metadata):
    log = RunLog(directory, "tracker")
    log.update_metadata(**{"spectrum_steps": 100, "mode": "train", **metadata})
    for step, (sane, held_out_loss) in enumerate(rows, start=1):
        log.record_values(
            step, {"sane": sane, "sharpness": 100 - sane, "held_out_loss": held_out_loss}
        )
    return log


def test_checkpoints_get_the_dense_hessians_measures_and_the_model_is_unchanged(
    saved_models, tmp_path
):
    model, batch, objective = create_classifier()
    held_out, before = create_classifier(seed=1)[1], copy.deepcopy(model.state_dict())
    ranking = rank(objective, tmp_path, held_out=[held_out])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert len(ranking.candidates) == 4
    for candidate in ranking.candidates:
        reference = saved_models[candidate.name]
        values = torch.linalg.eigvalsh(compute_dense_derivatives(reference, batch)[1])
        positive = values[values > 0]
        assert candidate.sharpness == pytest.approx(values[-1].item())
        assert candidate.effective_parameters == pytest.approx(
            sum(positive / (positive + 1)).item()
        )
        magnitudes = values.abs().sort().values
        expected_sane = sum(magnitudes / (magnitudes + magnitudes[-2] / 10))
        assert candidate.sane == pytest.approx(expected_sane.item())
        assert candidate.held_out_loss == pytest.approx(
            F.cross_entropy(reference(held_out[0]), held_out[1]).item()
        )
    losses = [candidate.held_out_loss for candidate in ranking.candidates]
    assert losses == sorted(losses) and not ranking.notes
    ranking = rank(objective, tmp_path)
    sanes = [candidate.sane for candidate in ranking.candidates]
    assert sanes == sorted(sanes)
    assert "not a recommendation" in ranking.notes[0]


def test_a_diverged_checkpoint_comes_last(saved_models, tmp_path):
    model, _, objective = create_classifier()
    broken = {name: tensor * torch.nan for name, tensor in model.state_dict().items()}
    torch.save(broken, tmp_path / "step-1.pt")
    ranking = rank(objective, tmp_path, steps=5)
    assert [candidate.diverged for candidate in ranking.candidates] == [False] * 4 + [True]
    assert "step-1.pt (diverged)" in str(ranking)


def test_the_steps_of_one_run_with_exact_p_values(tmp_path):
    write_run(tmp_path, [(3, 0.3), (1, 0.1), (4, 0.4), (2, 0.2), (0.5, float("nan"))])
    ranking = rank(tmp_path)
    assert [c.name for c in ranking.candidates] == ["step 2", "step 4", "step 1", "step 3"]
    sane, sharpness = ranking.agreement["sane"], ranking.agreement["sharpness"]
    assert (sane.correlation, sharpness.correlation) == pytest.approx((1, -1))
    assert sane.p_value == pytest.approx(2 / 24)


def test_several_runs_at_their_last_or_best_step(tmp_path):
    write_run(tmp_path / "a", [(1, 0.1), (9, 0.5)])
    write_run(tmp_path / "b", [(5, 0.3), (4, 0.2)])
    write_run(tmp_path / "c", [(2, 0.4)]).record_event(2, "diverged")
    runs = [tmp_path / name for name in "abc"]
    assert [c.name for c in rank(runs).candidates] == ["b, step 2", "a, step 2", "c"]
    best = rank(runs, at="best", by="held_out_loss")
    assert [c.name for c in best.candidates] == ["a, step 1", "b, step 2", "c, step 1"]


def test_a_trackers_log_ranks_while_it_is_being_written(tmp_path):
    tracker = Tracker(create_classifier()[2], every=1, run=tmp_path)
    record = tracker.step()
    ranking = rank(tmp_path)
    assert (ranking.by, ranking.candidates[0].sharpness) == ("sharpness", record["sharpness"])


def test_sane_is_never_compared_across_different_steps(tmp_path):
    write_run(tmp_path / "a", [(1, 0.1)])
    write_run(tmp_path / "b", [(2, 0.1)], spectrum_steps=25)
    with pytest.raises(InputError, match="same spectrum_steps"):
        rank([tmp_path / "a", tmp_path / "b"])


def test_sane_is_never_compared_across_definitions(tmp_path):
    current = SaneDefinition("magnitudes", 0.1, 2).to_metadata()
    write_run(tmp_path / "old", [(1, 0.1)])
    write_run(tmp_path / "new", [(2, 0.2)], **current)
    runs = [tmp_path / "old", tmp_path / "new"]
    ranking = rank(runs)
    assert [(c.sane, c.sharpness) for c in sorted(ranking.candidates, key=str)] == [
        (None, 98),
        (None, 99),
    ]
    assert ranking.notes[0].startswith("SANE is omitted")
    with pytest.raises(InputError, match="differ in the definition of SANE"):
        rank(runs, by="sane")
    assert str(SaneDefinition("positive", 0.01, 2)) in rank(runs[0]).notes[0]
    assert rank(runs[1]).candidates[0].sane == 2


def test_curvature_is_never_compared_across_example_counts(tmp_path):
    for name, counts in ("a", (512, 64, 64)), ("b", (512,)):
        log = RunLog(tmp_path / name, "tracker")
        for step, count in enumerate(counts, start=1):
            log.record_values(step, {"sharpness": step, "curvature_examples": count})
    assert [c.name for c in rank(tmp_path / "a").candidates] == ["step 2", "step 3"]
    with pytest.raises(InputError, match=r"numbers of examples, \[64, 512\]"):
        rank([tmp_path / "a", tmp_path / "b"])


@pytest.mark.parametrize("steps", [0, 1, 3])
def test_each_checkpoint_has_its_loss_with_any_number_of_steps(saved_models, tmp_path, steps):
    _, (inputs, labels), objective = create_classifier()
    ranking = rank(objective, tmp_path, steps=steps, by="loss")
    expected = {n: F.cross_entropy(m(inputs), labels).item() for n, m in saved_models.items()}
    assert {c["name"]: c["loss"] for c in ranking.as_dict()["candidates"]} == pytest.approx(
        expected
    )
    assert not ranking.notes
    assert all((c.sharpness is None) == (steps == 0) for c in ranking.candidates)


def test_the_command_on_checkpoints_and_on_logs(saved_models, tmp_path):
    (task := tmp_path / "task.py").write_text(TASK)
    arguments = ["rank", str(tmp_path), "--task", f"{task}:training", "--steps", "10", "--json"]
    result = CliRunner().invoke(app, [*arguments, "--held-out", f"{task}:held_out"])
    expected = rank(
        create_classifier()[2], tmp_path, held_out=[create_classifier(seed=1)[1]], steps=10
    )
    assert json.loads(result.stdout) == expected.as_dict()

    assert "need --task" in str(CliRunner().invoke(app, ["rank", str(tmp_path)]).exception)
    write_run(tmp_path / "run", [(3, 0.3), (1, 0.1), (4, 0.4)])
    assert "+1.00 (p=0.33)" in CliRunner().invoke(app, ["rank", str(tmp_path / "run")]).stdout
