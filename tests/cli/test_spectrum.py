import json

import pytest
import torch
from typer.testing import CliRunner

from talweg import InputError
from talweg.cli.app import app
from talweg.tasks.documents import read_documents
from tests.curvature.reference import compute_dense_hessian, create_small_data, create_small_net
from tests.storage.checkpoints.formats import (
    create_tiny_gpt,
    perturb_parameters,
    save_tiny_tokenizer,
)

TASK = """
import torch.nn.functional as F
from talweg import Objective
from tests.curvature.reference import create_small_data, create_small_net

print("This must not reach the JSON.")

def training():
    return Objective(create_small_net(), [create_small_data()], F.cross_entropy)

def broken():
    return 1 / 0
"""


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture
def task(tmp_path):
    (path := tmp_path / "my task.py").write_text(TASK)
    return path


def test_a_checkpoints_spectrum_as_json_a_table_and_a_plot(tmp_path, task):
    torch.save(create_small_net(seed=5).state_dict(), tmp_path / "step-1.pt")
    command = "spectrum", tmp_path / "step-1.pt", "--task", f"{task}:training"
    expected = torch.linalg.eigvalsh(
        compute_dense_hessian(create_small_net(seed=5), *create_small_data())
    ).flip(0)
    assert json.loads(run_command(*command, "--json"))["values"] == pytest.approx(
        expected.tolist(), abs=1e-9
    )
    assert f"{expected[0]:.4g}" in run_command(*command, "--plot", tmp_path / "spectrum.png")
    assert (tmp_path / "spectrum.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("function", "message"),
    [("broken", "line 12: ZeroDivisionError"), ("absent", "no function named absent")],
)
def test_a_task_that_fails_raises_input_error(task, function, message):
    with pytest.raises(InputError, match=message):
        run_command("spectrum", "--task", f"{task}:{function}")


def test_spectrum_and_rank_accept_text(tmp_path):
    save_tiny_tokenizer(tmp_path / "out")
    for step in 5, 10:
        (model := perturb_parameters(create_tiny_gpt(), step, 0.2)).save_pretrained(
            tmp_path / f"out/step-{step}"
        )
    (tmp_path / "a.jsonl").write_text('{"text": "1 2 3 4 5"}\n{"text": "7 8"}\n')
    (tmp_path / "b.txt").write_text("9 3 9 4")

    def compute_expected_loss(*rows):
        losses = [model.eval()(t := torch.tensor([row]), labels=t).loss.item() for row in rows]
        counts = [len(row) - 1 for row in rows]
        return pytest.approx(sum(map(float.__mul__, losses, counts)) / sum(counts), rel=1e-5)

    options = tmp_path / "out", "--text", tmp_path / "a.jsonl", "--steps", 10, "--json"
    spectrum = json.loads(run_command("spectrum", *options))
    assert spectrum["loss"] == compute_expected_loss([1, 2, 3, 4, 5], [7, 8])
    ranked = json.loads(run_command("rank", *options, "--held-out", tmp_path / "b.txt"))[
        "candidates"
    ]
    (newest,) = (item for item in ranked if item["name"] == "step-10")
    assert newest["sharpness"] == pytest.approx(spectrum["sharpness"], rel=1e-4)
    assert newest["held_out_loss"] == compute_expected_loss([9, 3, 9, 4])


@pytest.mark.parametrize(
    ("name", "content", "documents"),
    [
        ("a.txt", "één\ntwee\n", ["één\ntwee"]),
        ("a.JSONL", '{"text": "één", "id": 1}\n\n"t\u2028wee"', ["één", "t\u2028wee"]),
    ],
)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_text_as_editors_save_it(tmp_path, name, content, documents, encoding, newline):
    (tmp_path / name).write_text(content, encoding=encoding, newline=newline)
    assert read_documents(tmp_path / name) == documents


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('"één"'.encode("cp1252"), "not UTF-8"),
        ('"one"'.encode("utf-16-le"), "UTF-16"),
        (b" \n", "is empty"),
        (b'"one"\n{"text": ', "line 2 is not JSON"),
        (b'{"body": "one"}', 'line 1 must be .* "text"'),
    ],
)
def test_text_that_cannot_be_read_raises_input_error(tmp_path, content, message):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_documents(tmp_path / "a.jsonl")
