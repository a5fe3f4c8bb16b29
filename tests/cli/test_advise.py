import copy
import json

import pytest
import torch
from typer.testing import CliRunner

from talweg import InputError
from talweg.cli.app import app
from tests.analysis.advice.runs import create_noisy_states, write_snapshots
from tests.storage.checkpoints.formats import (
    create_small_network,
    create_tiny_gpt,
    perturb_parameters,
    save_run,
    save_tiny_tokenizer,
)

TASK = """
import torch.nn.functional as F
from talweg import Objective
from tests.analysis.advice.runs import create_classification_data, create_small_network

def held_out():
    return Objective(create_small_network(), [create_classification_data()], F.cross_entropy)

def training():
    return Objective(create_small_network(), [create_classification_data(200, seed=1)])
"""


def invoke_advise(*arguments):
    return CliRunner().invoke(app, ["advise", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def run(tmp_path):
    save_run(tmp_path / "run", create_noisy_states())
    (tmp_path / "task.py").write_text(TASK)
    return tmp_path / "run", "--task", f"{tmp_path}/task.py:held_out"


def test_it_prints_the_verdict_and_writes_the_model_and_the_report(tmp_path, run):
    outputs = "--out", tmp_path / "best.pt", "--report", tmp_path / "advice.html"
    printed = invoke_advise(
        *run, *outputs, "--batchnorm-task", f"{tmp_path}/task.py:training"
    ).stdout
    verdict = printed.splitlines()[0]
    assert verdict.startswith("Average") and "accuracy" in printed and "Curvature" in printed
    assert verdict in (tmp_path / "advice.html").read_text(encoding="utf-8")
    assert torch.load(tmp_path / "best.pt").keys() == create_noisy_states()[0].keys()


def test_an_output_over_an_input_is_refused_before_any_work(run):
    with pytest.raises(InputError, match="would change the input"):
        invoke_advise(run[0], "--task", "missing.py:f", "--report", run[0] / "step-9.pt")


def test_a_trainer_directory_and_a_text_file_need_no_code(tmp_path):
    save_tiny_tokenizer(tmp_path / "out")
    model = perturb_parameters(create_tiny_gpt(), 9, 0.2)
    for step in 5, 10, 15:
        sample = perturb_parameters(copy.deepcopy(model), step, 0.1)
        sample.save_pretrained(tmp_path / f"out/checkpoint-{step}")
    (tmp_path / "text.txt").write_text(" ".join(map(str, torch.randint(20, (640,)).tolist())))
    options = "--text", tmp_path / "text.txt", "--out", tmp_path / "best", "--no-explain", "--json"
    printed = json.loads(invoke_advise(tmp_path / "out", *options).stdout)
    assert printed["names"] == ["checkpoint-5", "checkpoint-10", "checkpoint-15"]
    assert printed["examples"] == [30, 10] and printed["explanation"] is None
    embeddings = [
        type(model).from_pretrained(directory).lm_head.weight
        for directory in (tmp_path / "best", *(tmp_path / "out" / n for n in printed["names"]))
    ]
    mean = sum(w * e for w, e in zip(printed["choice"]["weights"], embeddings[1:], strict=True))
    torch.testing.assert_close(embeddings[0], mean)


def test_an_existing_output_is_refused_before_any_work_unless_forced(tmp_path, run):
    (out := tmp_path / "best.pt").write_bytes(b"a model")
    with pytest.raises(InputError, match="--force"):
        invoke_advise(run[0], "--task", "missing.py:f", "--out", out)
    invoke_advise(*run, "--out", out, "--force", "--no-explain")
    assert torch.load(out).keys() == create_noisy_states()[0].keys()


def test_a_snapshot_directory_gives_an_ema_length_a_plot_and_a_report(tmp_path, run):
    write_snapshots(
        create_small_network(), create_noisy_states() * 10, tmp_path / "snapshots", snapshot_every=5
    )
    outputs = "--plot", tmp_path / "ema.svg", "--report", tmp_path / "advice.html"
    verdict = invoke_advise(tmp_path / "snapshots", *run[1:], *outputs).stdout.splitlines()[0]
    assert verdict.startswith("Average the run with relative_std=0.")
    assert "EMA length (relative_std)" in (tmp_path / "ema.svg").read_text("utf-8")
    assert verdict in (tmp_path / "advice.html").read_text("utf-8")


def test_advise_and_rank_score_only_the_completions_of_a_data_file(tmp_path):
    tokens, models = torch.randint(1, 20, (24, 7)), {}
    for step in 5, 10:
        models[f"checkpoint-{step}"] = model = perturb_parameters(create_tiny_gpt(), step, 0.01)
        model.save_pretrained(tmp_path / f"out/checkpoint-{step}")
    save_tiny_tokenizer(tmp_path / "out")
    with (data := tmp_path / "data.jsonl").open("w") as file:
        for row in tokens.tolist():
            prompt, completion = (" ".join(map(str, part)) for part in (row[:4], row[4:]))
            print(json.dumps({"prompt": prompt, "completion": completion}), file=file)
    labels = tokens.where(torch.arange(7) >= 4, -100)
    expected = {name: model(tokens, labels=labels).loss.item() for name, model in models.items()}

    template = tmp_path / "template.jinja"
    template.write_text("{% for message in messages %}{{ message.content }} {% endfor %}")
    arguments = [f"{tmp_path}/out", "--data", str(data), "--chat-template", str(template), "--json"]
    result = CliRunner().invoke(app, ["rank", *arguments, "--steps", "0"], catch_exceptions=False)
    ranking = json.loads(result.stdout)
    assert {c["name"]: c["loss"] for c in ranking["candidates"]} == pytest.approx(expected)
    advice = json.loads(invoke_advise(*arguments, "--no-explain").stdout)
    pooled = 18 * advice["last"]["loss"] + 6 * advice["loss"]["last"]
    assert advice["examples"] == [18, 6] and pooled / 24 == pytest.approx(expected["checkpoint-10"])
