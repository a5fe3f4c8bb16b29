import copy
import json

import torch
from torch.testing import assert_close
from typer.testing import CliRunner

from talweg import Averager, InputError, PowerEMA, reconstruct_ema
from talweg.cli.app import app
from tests.analysis.advice.runs import create_classification_data, create_noisy_states
from tests.storage.checkpoints.formats import create_small_network, perturb_parameters, save_run

TASK = """
from talweg import Objective
from tests.analysis.advice.runs import create_classification_data, create_small_network

def training():
    return Objective(create_small_network(), [create_classification_data()])
"""


def run_average(*arguments):
    return CliRunner().invoke(app, ["average", *map(str, arguments)])


def test_it_writes_the_mean_and_replaces_it_only_with_force(tmp_path):
    states = create_noisy_states()
    save_run(tmp_path / "run", states)
    arguments = [tmp_path / "run", "--out", tmp_path / "m.pt", "--last", 2, "--weights", "1,3"]
    assert "0.75" in run_average(*arguments).stdout
    expected = (states[-2]["0.weight"] + 3 * states[-1]["0.weight"]) / 4
    assert_close(torch.load(tmp_path / "m.pt")["0.weight"], expected)
    assert "--force" in str(run_average(*arguments).exception)
    assert run_average(*arguments, "--force").exit_code == 0


def test_a_task_refreshes_batchnorm(tmp_path):
    save_run(tmp_path / "run", create_noisy_states())
    (tmp_path / "task.py").write_text(TASK)
    task = f"{tmp_path}/task.py:training"
    result = run_average(tmp_path / "run", "--out", tmp_path / "m.pt", "--task", task, "--json")
    printed = json.loads(result.stdout)
    assert printed["refreshed"] and printed["notes"] == []
    net = create_small_network()
    net.load_state_dict(torch.load(printed["path"]))
    assert_close(net[1].running_mean, net[0](create_classification_data()[0]).mean(0))


def test_weights_that_are_not_numbers_are_refused(tmp_path):
    error = run_average(tmp_path, "--out", tmp_path / "m.pt", "--weights", "1;2").exception
    assert isinstance(error, InputError) and "--weights is '1;2'" in str(error)


def test_options_override_the_refusals(tmp_path):
    states = [create_small_network(seed).state_dict() for seed in range(2)]
    states[0]["1.running_mean"] += 1
    arguments = [*save_run(tmp_path, states), "--out", tmp_path / "m.pt"]
    for option in "--allow-unrelated", "--allow-stale-batchnorm":
        assert option in str(run_average(*arguments).exception)
        arguments.append(option)
    assert run_average(*arguments).exit_code == 0


def test_lora_rank_reports_the_truncation_error(tmp_path):
    identity = torch.eye(2)
    states = [
        {"q.lora_A.weight": identity[[i]], "q.lora_B.weight": (3 + i) * identity[:, [i]]}
        for i in range(2)
    ]
    paths = save_run(tmp_path, states, "safetensors")
    result = run_average(*paths, "--out", tmp_path / "m.safetensors", "--lora-rank", 1)
    assert "relative error of 60.00%" in result.stdout


def test_relative_std_reconstructs_an_ema_from_snapshots(tmp_path):
    model, directory = create_small_network(), tmp_path / "snapshots"
    averager = Averager(
        model, PowerEMA(), snapshot_directory=directory, snapshot_every=2, refresh_batchnorm=False
    )
    for seed in range(8):
        perturb_parameters(model, seed, 0.05)
        averager.step()
    assert "--relative-std" in str(run_average(directory, "--out", tmp_path / "m.pt").exception)
    arguments = [directory, "--out", tmp_path / "m.pt", "--relative-std", 0.15]
    assert "--last" in str(run_average(*arguments, "--last", 2).exception)
    assert "Fit error" in run_average(*arguments, "--step", 6).stdout
    expected = reconstruct_ema(directory, 0.15, step=6).state_dict()
    assert_close(torch.load(tmp_path / "m.pt"), expected)
    (tmp_path / "task.py").write_text(TASK)
    result = run_average(*arguments, "--force", "--json", "--task", f"{tmp_path}/task.py:training")
    assert json.loads(result.stdout).items() >= {"step": 8, "refreshed": True}.items()
    model.load_state_dict(torch.load(tmp_path / "m.pt"))
    assert_close(model[1].running_mean, model[0](create_classification_data()[0]).mean(0))


def test_data_recomputes_batchnorm_on_an_image_directory(tmp_path):
    import timm
    from PIL import Image

    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=2)
    states = []
    for seed in range(2):
        perturb_parameters(model, seed, 0.05)(torch.randn(2, 3, 32, 32))
        states.append(copy.deepcopy(model.state_dict()))
    # One colour, so that the statistics do not depend on how images are resized and cropped.
    image = Image.new("RGB", (8, 8), (200, 30, 90))
    for name in "a/1.png", "a/2.png", "b/1.png", "b/2.png":
        (path := tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(path)
    options = ["--data", tmp_path / "images", "--model", "test_resnet", "--json"]
    result = run_average(*save_run(tmp_path, states), "--out", tmp_path / "m.pt", *options)
    assert json.loads(result.stdout)["refreshed"]
    model.load_state_dict(torch.load(tmp_path / "m.pt"))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model.conv1[0](transform(image)[None]).mean((0, 2, 3))
    assert_close(model.conv1[1].running_mean, expected, rtol=1e-4, atol=1e-4)
