import dataclasses
import hashlib
import itertools
import json
import math
import sys

import pytest
import torch
from typer.testing import CliRunner

import talweg
from talweg import InputError
from talweg.cli.app import app
from talweg.studies import gradients, training
from talweg.studies.data.cifar import create_cifar_task
from talweg.studies.data.downloads import download_files
from talweg.studies.models import convnets
from talweg.studies.runner import STUDIES, run_study
from talweg.studies.study import Size, StudyTimeoutError, Sweep, Trial
from talweg.studies.swa import backbone, images
from tests.studies.synthetic_data import write_all_datasets

MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
# For each study, the words that select its cases here, and a value that must be finite.
TINY_STUDIES = {
    "toy-cnn": ([], "DSWA"),
    "cifar100": (["WideResNet-28-10"], "TSWA"),
    "dswa-script": (["Toy"], "DSWA − SWA"),
    "pswa": (["VGG16", "CIFAR-10"], "SGD annealed to end there, at 5/8 of the run"),
    "ablation": (["PreResNet-164", "CIFAR-10", "converged"], "SWA, with momentum"),
    "ablation-pretrained": ([], "Worst sample, without momentum"),
    "flatness": (["VGG16", "unconverged"], "Barrier from DSWA to TSWA"),
    "nodes": (["Cora"], "SWA"),
    "pooling": (["PROTEINS"], "SWA"),
    "mutag": ([], "SWA"),
    "mrpc": ([], "SWA"),
    "phases": (["0.2"], "SANE against the bulk width, ρ"),
    "schedules": ([], "Final sharpness"),
    "bulk-width": (["CNN", "0.2"], "SANE with ε = 0.5, k = 1 against the bulk width, ρ"),
    "selection": (["initialisations"], "SANE at 25 steps, early-stopped"),
    "early-stopping": (["decays"], "SANE at a fixed rate, stopped at the first plateau"),
    "reduced": (["configurations"], "SANE, k = 2 against full"),
    "regret": ([], "Regret of SANE"),
}
GRAPH_STUDIES = ("nodes", "pooling", "mutag")


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_all_datasets(tmp_path_factory.mktemp("data"))


@pytest.fixture
def run_toy_cnn(data_directory, tmp_path):
    def run(name, length=0.15, seed_count=2, **options):
        results = run_study(
            "toy-cnn",
            data_directory=data_directory,
            output_directory=tmp_path / name,
            seed_count=seed_count,
            size=Size(length),
            **options,
        )
        return [value.samples for value in results.values], results.plots

    return run


def invoke_study_command(*arguments):
    result = CliRunner().invoke(app, ["study", *map(str, arguments)], catch_exceptions=False)
    return json.loads(result.stdout)


def test_every_study_is_listed_and_tested():
    assert list(invoke_study_command("--json")) == list(TINY_STUDIES)


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=pytest.mark.graphs) if x in GRAPH_STUDIES else x for x in TINY_STUDIES],
)
def test_study_runs_at_a_tiny_size(name, data_directory, tmp_path, monkeypatch):
    words, value_name = TINY_STUDIES[name]
    for case, function in STUDIES[name].cases.items():
        if isinstance(function, Sweep):
            configurations = function.configurations[: 1 if name == "regret" else 3]
            shortened = dataclasses.replace(function, configurations=configurations)
            monkeypatch.setitem(STUDIES[name].cases, case, shortened)
    options = ["--data", data_directory, "--out", tmp_path, "--seeds", 1, "--json", "--rows", 12]
    options += ["--length", 0.005, "--width", 0.05, *(f"--only={word}" for word in words)]
    printed = invoke_study_command(name, *options, *["--pretrained", MINI_LM] * (name == "mrpc"))
    means = [value["mean"] for value in printed["values"] if value["name"] == value_name]
    assert means and all(map(math.isfinite, means))
    assert json.loads((tmp_path / "results.json").read_text())["values"] == printed["values"]
    assert "--length 0.005 --rows 12" in (tmp_path / "report.html").read_text("utf-8")
    published = STUDIES[name].published
    for value in printed["values"]:
        assert value["published"] == published.get(value["case"], {}).get(value["name"])


@pytest.mark.parametrize("name", GRAPH_STUDIES)
def test_graph_study_without_torch_geometric_names_the_command(name, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_geometric.nn", None)
    with pytest.raises(InputError, match=f'^.*make graph-study ARGS="{name}"$'):
        run_study(name, data_directory=tmp_path, output_directory=tmp_path)


def test_interrupted_study_resumes_to_the_same_results(run_toy_cnn, monkeypatch):
    def run_model_or_interrupt(*arguments):
        nonlocal call_count
        if (call_count := call_count + 1) == 27:
            raise KeyboardInterrupt
        return run_model(*arguments)

    run_model, expected, call_count = gradients.run_model, run_toy_cnn("uninterrupted"), 0
    monkeypatch.setattr(training, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(gradients, "run_model", run_model_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_toy_cnn("interrupted")
    assert run_toy_cnn("interrupted") == expected
    # Of the 2·(4 + 6 + 6) steps, only the interrupted one is repeated.
    assert call_count == 32 + 1
    with pytest.raises(InputError, match="another --out"):
        run_toy_cnn("interrupted", length=0.2)


def test_study_makes_progress_between_timeouts(run_toy_cnn):
    # Each seed saves after each of its 1 + 2 + 2 epochs, and after its outcome.
    for _ in range(2 * 6):
        with pytest.raises(StudyTimeoutError, match="same command"):
            run_toy_cnn("resumed", length=0.01, timeout=0)
    assert run_toy_cnn("resumed", length=0.01, timeout=0) == run_toy_cnn("direct", length=0.01)


@pytest.mark.parametrize("bias", [-1e6, math.nan])
def test_collapsed_backbone_starts_again_or_raises(data_directory, tmp_path, bias):
    def create_model(class_count, size):
        model = convnets.create_toy_cnn(class_count, size)
        if next(is_dead):
            torch.nn.init.constant_(model[-3].bias, bias)
        return model

    trial = Trial(0, Size(0.01), data_directory, "cpu", tmp_path)
    is_dead = itertools.repeat(True)
    with pytest.raises(backbone.CollapseError, match="each of 4 initialisations"):
        backbone.train_backbone(trial, create_model, 10, is_converged=False)
    is_dead = iter([True, False])
    result = backbone.train_backbone(trial, create_model, 10, is_converged=False)
    assert result.values["Initialisations that collapsed"] == 1
    assert result.weights["0.weight"].isfinite().all()


def test_worker_processes_give_the_same_results(run_toy_cnn):
    actual = run_toy_cnn("parallel", seed_count=1, process_count=2)
    assert actual == run_toy_cnn("sequential", seed_count=1)


def test_unusable_device_is_rejected(run_toy_cnn):
    with pytest.raises(InputError, match="--device gpu is not usable"):
        run_toy_cnn("study", device="gpu")


def test_pswa_branches_equal_runs_from_initialisation(data_directory, tmp_path):
    trial = Trial(0, Size(0.1, 20, 0.2), data_directory, "cpu", tmp_path)
    images._run_pswa(convnets.create_toy_cnn, 10, trial)
    task = create_cifar_task(trial, 10)
    model = trial.create_model(lambda: convnets.create_toy_cnn(10, trial.size))
    optimizer = images.create_sgd(model, 0.05)
    training.train(
        trial,
        None,
        task,
        model,
        optimizer,
        range(16),
        scheduler=talweg.BackboneLR(optimizer, 16),
        averager=task.create_averager(model, talweg.PSWA(4, 2), optimizer=optimizer),
    )
    _, (weights, *_) = torch.load(tmp_path / "pswa.pt", weights_only=True)
    torch.testing.assert_close(weights, model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("factory", "millions"),
    [
        (convnets.create_vgg16, 15.3),
        (convnets.create_preresnet164, 1.7),
        (convnets.create_wideresnet, 36.5),
    ],
)
def test_networks_have_their_published_sizes(factory, millions):
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in factory(100, Size()).parameters())
    assert round(count / 1e6, 1) == millions


def test_training_image_is_a_random_crop_and_flip(data_directory, tmp_path):
    records = bytearray((data_directory / "cifar-10-batches-bin/data_batch_1.bin").read_bytes())
    original = torch.frombuffer(records, dtype=torch.uint8)[1:3073].view(3, 32, 32)
    padded = torch.nn.functional.pad(original[0] / 255, (4,) * 4)
    crops = padded.unfold(0, 32, 1).unfold(1, 32, 1).flatten(0, 1)
    crops = (torch.cat([crops, crops.flip(2)]) - 0.485) / 0.229
    trial = Trial(0, Size(max_examples=1), data_directory, "cpu", tmp_path)
    task, crop_indices = create_cifar_task(trial, 10), set()
    torch.manual_seed(0)
    for _ in range(20):
        ((inputs, labels),) = task.sample_epoch()
        errors = (crops - inputs[0, 0]).abs().amax((1, 2))
        assert errors.min() < 1e-5 and labels.tolist() == [records[0]]
        crop_indices.add(int(errors.argmin()))
    assert min(crop_indices) < 81 <= max(crop_indices) and len(crop_indices) > 10


def test_download_must_match_its_checksum(tmp_path):
    (source := tmp_path / "set.bin").write_bytes(b"pixels")
    (directory := tmp_path / "copy").mkdir()
    checksum = f"sha256:{hashlib.sha256(b'pixels').hexdigest()}"
    assert download_files([source.as_uri()], checksum, directory)[0].read_bytes() == b"pixels"
    source.write_bytes(b"pixel")
    with pytest.raises(InputError, match="checksum"):
        download_files([source.as_uri()], checksum, directory)
    with pytest.raises(InputError, match="could not be downloaded"):
        download_files([(tmp_path / "missing").as_uri()], checksum, directory)


@pytest.mark.graphs
def test_pooling_graphs_separately_equals_pooling_them_padded(monkeypatch):
    from torch_geometric.data import Batch, Data

    from talweg.studies.models import graph_networks

    torch.manual_seed(0)
    rings = [torch.stack([torch.arange(n), torch.arange(n).roll(1)]) for n in (5, 9, 7)]
    batch = Batch.from_data_list([Data(torch.randn(ring.shape[1], 3), ring) for ring in rings])
    model = graph_networks.MinCutPool(3, 8, 0.0, mean_node_count=7)
    padded = model(batch.x, batch.edge_index, batch.batch), model.auxiliary_loss
    monkeypatch.setattr(graph_networks, "MAX_PADDED_NODES", 1)
    separate = model(batch.x, batch.edge_index, batch.batch), model.auxiliary_loss
    torch.testing.assert_close(separate, padded)
