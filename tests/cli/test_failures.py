"""Kills, full disks, Ctrl-C and bad input: a clear message, the right status, and nothing lost."""

import io
import multiprocessing
import resource
import shlex
import signal
import sys
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import talweg
from talweg.cli.app import main
from talweg.storage.checkpoints import find_checkpoints
from tests.analysis.advice.runs import (
    create_classification_data,
    create_noisy_states,
    create_small_network,
)

TASK = """
import signal
import torch.nn.functional as F
from talweg import Objective
from tests.analysis.advice.runs import create_classification_data, create_small_network

def valid():
    return Objective(create_small_network(), [create_classification_data()], F.cross_entropy)

def empty():
    return valid().replace(batches=[])

def raises():
    raise KeyError("DATA_DIR")

def exits():
    raise SystemExit(2)

def interrupted():
    objective = valid()
    objective.model.register_forward_hook(lambda *_: signal.raise_signal(signal.SIGINT))
    return objective

def failing_hook():
    objective = valid()
    objective.model.register_forward_hook(lambda *_: {}["missing"])
    return objective

def wrong_width():
    inputs, labels = create_classification_data()
    return valid().replace(batches=[(inputs[:, :5], labels)])
"""
MARKUP_NAME = "<img src=x onerror=alert(1)>"
VALID_TASK = "--task 'my task.py:valid'"
WRITING_COMMANDS = {
    "mean.pt": "average 'a run' --allow-stale-batchnorm --out mean.pt --force",
    "mean.safetensors": "average 'a run' --allow-stale-batchnorm --out mean.safetensors --force",
    "converted.pt": "average one.safetensors --out converted.pt --force",
    "best.pt": f"advise 'a run' {VALID_TASK} --no-explain --out best.pt --force",
    "plot.png": f"spectrum {VALID_TASK} --steps 3 --plot plot.png",
    "page.html": f"report '{MARKUP_NAME}' --out page.html",
}
MEASURING_COMMANDS = ["advise", "rank", "spectrum"]


@pytest.fixture(autouse=True)
def create_working_directory(tmp_path, monkeypatch):
    (directory := tmp_path / "two words" / "a run").mkdir(parents=True)
    monkeypatch.chdir(directory.parent)
    for step, state in enumerate(create_noisy_states()[:3]):
        torch.save(state, directory / f"step-{step}.pt")
    save_file(state, "one.safetensors")
    Path("my task.py").write_text(TASK)
    averager = talweg.Averager(torch.nn.Linear(20, 20), talweg.SWA(), run=MARKUP_NAME)
    averager.step()


def run_command(command):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exit:
        patch.setattr(sys, "argv", ["talweg", *shlex.split(command)])
        main()
    return exit.value.code


def read_visible_files():
    paths = (p for p in Path().rglob("*") if p.is_file() and "__pycache__" not in p.parts)
    return {p: p.read_bytes() for p in paths if not any(x.startswith(".") for x in p.parts)}


def run_with_file_size_limit(size, function, *, killed):
    """Return the exit code and last error of `function`, with files limited to `size` bytes."""
    context = multiprocessing.get_context("fork")
    errors = context.SimpleQueue()

    def run_child():
        sys.stdout = sys.stderr = output = io.StringIO()
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if killed else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        try:
            sys.exit(function())
        finally:
            errors.put(output.getvalue().strip().rpartition("\n")[2])

    process = context.Process(target=run_child)
    process.start()
    process.join(60)
    return process.exitcode, None if errors.empty() else errors.get()


@pytest.mark.parametrize("out", WRITING_COMMANDS)
def test_a_writer_that_is_killed_or_out_of_space_leaves_the_old_output(out):
    assert run_command(WRITING_COMMANDS[out]) == 0
    before, half = read_visible_files(), Path(out).stat().st_size // 2
    code, message = run_with_file_size_limit(
        half, lambda: run_command(WRITING_COMMANDS[out]), killed=False
    )
    assert code == 1 and message.startswith("talweg: ") and out in message
    assert not list(Path().glob(".talweg-*"))
    code, _ = run_with_file_size_limit(
        half, lambda: run_command(WRITING_COMMANDS[out]), killed=True
    )
    assert code == -signal.SIGXFSZ
    assert read_visible_files() == before and list(Path().glob(".talweg-*"))
    assert run_command(WRITING_COMMANDS[out]) == 0
    assert not list(Path().glob(".talweg-*"))


def test_sigterm_removes_the_staged_output(monkeypatch):
    def save_and_terminate(_, path):
        path.touch()
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(torch, "save", save_and_terminate)
    assert run_command(WRITING_COMMANDS["converted.pt"]) == 128 + signal.SIGTERM
    assert not list(Path().glob(".talweg-*")) and not Path("converted.pt").exists()


def test_what_a_killed_save_leaves_is_not_taken_for_a_checkpoint():
    averager, before = (
        talweg.Averager(torch.nn.Linear(20, 20), talweg.SWA()),
        find_checkpoints("a run"),
    )
    code, _ = run_with_file_size_limit(500, lambda: averager.save("a run/step-9.pt"), killed=True)
    assert code == -signal.SIGXFSZ and find_checkpoints("a run") == before


@pytest.mark.parametrize("killed", [False, True])
def test_a_log_that_runs_out_of_space_keeps_its_lines(killed):
    def train():
        objective = talweg.Objective(
            create_small_network(),
            [create_classification_data()],
            torch.nn.functional.cross_entropy,
        )
        tracker = talweg.Tracker(objective, every=1000, run="long")
        with warnings.catch_warnings(action="ignore"):
            for step in range(1, 500):
                tracker.step(1 / step)

    code, _ = run_with_file_size_limit(2000, train, killed=killed)
    assert code == (-signal.SIGXFSZ if killed else 0)
    losses = talweg.load_run("long")["training_loss"].tolist()
    assert 10 < len(losses) < 499 and losses == [1 / n for n in range(1, len(losses) + 1)]


@pytest.mark.parametrize("command", MEASURING_COMMANDS)
@pytest.mark.parametrize(
    ("function", "status", "message"),
    [
        ("empty", 1, "empty"),
        ("raises", 1, "my task.py, line 14: KeyError: 'DATA_DIR'"),
        ("exits", 1, "exited with status 2"),
        ("interrupted", 130, ""),
        ("failing_hook", 1, "KeyError: 'missing'\n  File"),
        ("wrong_width", 1, "forward pass raised RuntimeError"),
    ],
)
def test_a_task_that_fails(command, function, status, message, capsys):
    before = read_visible_files()
    assert run_command(f"{command} 'a run' --task 'my task.py:{function}'") == status
    assert message in capsys.readouterr().err and read_visible_files() == before


@pytest.mark.parametrize(
    "command", ["average --out m.pt", *(f"{c} {VALID_TASK}" for c in MEASURING_COMMANDS)]
)
@pytest.mark.parametrize("kept_fraction", [0, 0.5, 0.99])
def test_a_damaged_checkpoint_is_named(command, kept_fraction, capsys):
    content = (path := Path("a run/step-2.pt")).read_bytes()
    path.write_bytes(content[: int(kept_fraction * len(content))])
    assert run_command(f"{command} 'a run'") == 1
    assert "step-2.pt is truncated" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("average --allow-stale-batchnorm --out m.pt", 1, "step-2.pt has a NaN"),
        (f"spectrum {VALID_TASK}", 1, "The loss is nan"),
        (f"advise {VALID_TASK} --no-explain", 0, "step-2.pt is left out"),
    ],
)
def test_nan_weights(command, status, message, capsys):
    state = torch.load("a run/step-2.pt")
    state["0.weight"][0, 0] = torch.nan
    torch.save(state, "a run/step-2.pt")
    assert run_command(f"{command} 'a run'") == status
    assert message in capsys.readouterr().err and not Path("m.pt").exists()


@pytest.mark.parametrize("content", [b"", b"\x00\xff\xfe", b"[1, 2]\n", b"step,loss\n1,2\n"])
def test_a_damaged_log_is_named(content, capsys):
    Path(MARKUP_NAME, "run.jsonl").write_bytes(content)
    assert run_command(f"report '{MARKUP_NAME}'") == 1
    assert "run.jsonl is damaged" in capsys.readouterr().err


def test_a_runs_name_stays_text():
    assert run_command(WRITING_COMMANDS["page.html"]) == 0
    page = Path("page.html").read_text("utf-8")
    assert "&lt;img src=x" in page and MARKUP_NAME not in page
