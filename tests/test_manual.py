"""Every example in the README and the manual, run on a tiny model."""

import copy
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from markdown.extensions.toc import slugify
from safetensors.torch import load_file
from torch.utils.data import DataLoader, TensorDataset
from typer.testing import CliRunner

import talweg
from talweg.cli.app import app
from talweg.studies.data import load_fashion_subset
from talweg.studies.models import create_mlp
from tests.analysis.advice.runs import (
    create_classification_data,
    create_noisy_states,
    create_trained_net,
)
from tests.storage.checkpoints.formats import (
    create_tiny_gpt,
    perturb_parameters,
    save_run,
    save_tiny_tokenizer,
)
from tests.tasks.tiny_models import create_conversation, write_rows

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
BLOCK = re.compile(r"```(\w*)\n(.*?)```", re.S)
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
CHAT_TEMPLATE = "{% for m in messages %}{{ m.role|length }} {{ m.content }} 0 {% endfor %}"
TASK = """
import torch.nn.functional as F
from talweg import Objective
from tests.analysis.advice.runs import create_classification_data, create_small_network

def held_out():
    return Objective(create_small_network(), [create_classification_data(100)], F.cross_entropy)

def training():
    batches = [create_classification_data(50, seed=1)]
    return Objective(create_small_network(), batches, F.cross_entropy)
"""


@pytest.fixture(scope="module")
def user_directory(tmp_path_factory):
    """The files that the examples refer to."""
    directory, states = tmp_path_factory.mktemp("user"), create_noisy_states()[:5]
    save_run(directory / "checkpoints", states)
    for step, state in zip((800, 900), states, strict=False):
        torch.save(state, directory / f"step-{step}.pt")
    save_tiny_tokenizer(directory / "out")
    model = perturb_parameters(create_tiny_gpt(), 9, 0.2)
    for step in range(5):
        perturb_parameters(copy.deepcopy(model), step, 0.1).save_pretrained(
            directory / f"out/checkpoint-{step}"
        )
    (directory / "held_out.txt").write_text(" ".join(str(i * i % 20) for i in range(320)))
    (directory / "out" / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    turns = [(f"{i % 20} {i % 7}", f"{i * i % 20} {i % 3} {i % 11}") for i in range(40)]
    write_rows(directory / "held_out.jsonl", [{"messages": create_conversation(*t)} for t in turns])
    (directory / "task.py").write_text(TASK)
    for name, state in zip("abc", states, strict=False):
        namespace = create_namespace()
        namespace["model"].load_state_dict(state)
        options = {"measures": ["default", "sane"], "spectrum_steps": 5, "every": 1}
        tracker = talweg.Tracker(namespace["objective"], run=directory / "runs" / name, **options)
        tracker.step()
        tracker.log(held_out_loss=namespace["held_out_objective"].value())
    return directory


def create_namespace():
    model = create_trained_net()
    training, held_out = (
        DataLoader(TensorDataset(*create_classification_data(64, seed)), 32) for seed in (1, 2)
    )
    return {
        "talweg": talweg,
        "torch": torch,
        "F": F,
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), 0.1),
        "train_loader": training,
        "batches": training,
        "held_out_loader": held_out,
        "objective": talweg.Objective(model, training, F.cross_entropy),
        "held_out_objective": talweg.Objective(model, held_out, F.cross_entropy),
        "evaluate": lambda model: None,
        "loss": 1.0,
    }


def run_commands(text):
    for line in text.splitlines():
        arguments = [
            match
            for word in shlex.split(line, comments=True)
            for match in (sorted(map(str, Path().glob(word))) if "*" in word else [word])
        ]
        if arguments[:2] == ["talweg", "study"]:
            # These take hours. Their options must exist, and the studies have their own tests.
            arguments.append("--help")
        if arguments[0] == "talweg":
            result = CliRunner().invoke(app, arguments[1:], catch_exceptions=False)
            assert result.exit_code == 0, f"{line}: {result.output}"
        elif arguments[0] == "make":
            # Targets and pip install packages, so only their names are checked.
            assert f"\n{arguments[1]}:" in (ROOT / "Makefile").read_text("utf-8"), line
        else:
            assert arguments[:2] == ["pip", "install"], f"no check for the command {line!r}"
            extra = arguments[2].removeprefix(".[").removesuffix("]")
            assert extra in SETTINGS["project"]["optional-dependencies"], line


@pytest.fixture
def working_directory(user_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(user_directory, tmp_path / "user"))


@pytest.mark.filterwarnings("ignore:.*held the log of another run", "ignore:torch.distributed")
@pytest.mark.parametrize(
    "name", sorted(name for name in PAGES.keys() - {"README.md"} if BLOCK.search(PAGES[name]))
)
def test_a_pages_examples_run(name, working_directory):
    namespace = create_namespace()
    for language, code in BLOCK.findall(PAGES[name]):
        if language == "sh":
            run_commands(code)
        elif language == "python":
            exec(code, namespace)
        else:
            # The list of layers has its own test.
            assert (name, language) == ("architecture.md", "text")


def test_the_table_of_commands_runs(working_directory):
    commands = re.findall(r"`(talweg .*?)` \|$", PAGES["index.md"], re.M)
    assert len(commands) >= 5
    run_commands("\n".join(commands))


def test_the_readmes_commands_run(working_directory):
    commands = []
    for language, code in BLOCK.findall(PAGES["README.md"]):
        assert language in {"console", "sh", "python"}
        if language == "console":
            commands += re.findall(r"^\$ (.*)", code, re.M)
        elif language == "sh":
            commands += code.splitlines()
    assert commands[0].startswith("talweg advise")
    run_commands("\n".join(commands))


def test_the_api_reference_has_every_public_name():
    assert set(talweg.__all__) <= set(re.findall(r"::: talweg\.(\S+)", PAGES["api.md"]))


def test_the_architecture_page_has_the_layers_that_lint_checks():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    layers = settings["tool"]["importlinter"]["contracts"][0]["layers"]
    assert re.findall(r"^(\w+)(?:/|\.py) ", PAGES["architecture.md"], re.M) == layers
    paths = (ROOT / "src" / "talweg").glob("*")
    assert {path.stem for path in paths if not re.match(r"__|py\.typed", path.name)} == set(layers)


def test_the_readmes_loop_gives_an_average_and_a_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    model = create_mlp((784, 32, 10))
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    namespace = {
        "F": F,
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), 0.1),
        "loader": DataLoader(TensorDataset(*load_fashion_subset()), 8, shuffle=True),
        "held_out_loader": [load_fashion_subset("test")],
    }
    exec(code, namespace)
    page = Path("report.html").read_text("utf-8")
    assert "Averaging lowered the loss" in page and "SANE" in page and "threshold" in page
    model.load_state_dict(load_file("average.safetensors"))


def test_the_manuals_links_resolve():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"


def test_the_readmes_anchors_resolve():
    # mkdocs checks the anchors of the other pages.
    links = re.findall(r"\]\(docs/([^)#]+)#([^)]+)\)", PAGES["README.md"])
    assert links
    for name, anchor in links:
        headings = re.findall(r"^#+ (.*)", PAGES[name], re.M)
        assert anchor in {slugify(heading, "-") for heading in headings}, f"{name}#{anchor}"
