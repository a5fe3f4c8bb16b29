"""Snapshots and post-hoc EMA, against a power-function EMA computed directly in float64."""

import errno
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from scipy.optimize import brentq
from torch import nn
from torch.testing import assert_close

from talweg import EMA, Averager, InputError, PowerEMA, reconstruct_ema
from talweg.storage import snapshots
from talweg.storage.snapshots import open_snapshots
from tests.averaging.training import (
    assert_identical,
    clone_state,
    create_batchnorm_mlp,
    create_examples,
    create_mlp,
    create_sgd,
    flatten_parameters,
    run_training_step,
)

# Most runs here have three or four snapshots.
pytestmark = pytest.mark.filterwarnings("ignore:.*too far apart")


def compute_direct_ema(history, relative_std):
    """Weight step τ of t by the integral of τ^γ over it, with γ solved from the variance."""
    exponent = brentq(lambda g: (g + 1) / ((g + 2) ** 2 * (g + 3)) - relative_std**2, 0, 1e4)
    times = torch.linspace(0, 1, len(history) + 1, dtype=torch.float64)
    return (times ** (exponent + 1)).diff() @ torch.stack(history).double()


def create_averager(model, directory, interval=2, **options):
    return Averager(
        model, PowerEMA(), snapshot_directory=directory, snapshot_every=interval, **options
    )


def train_until(model, averager, last_step, seed=0):
    history = []
    for step in range(averager.steps, last_step):
        run_training_step(model, create_sgd(model), seed + step)
        averager.step()
        history.append(flatten_parameters(model))
    return history


@pytest.fixture(scope="module")
def training_run(tmp_path_factory):
    model, directory = create_mlp(torch.float32), tmp_path_factory.mktemp("snapshots")
    return model, directory, train_until(model, create_averager(model, directory, 10), 400)


@pytest.mark.parametrize(
    ("relative_std", "step", "tolerance"),
    [(0.05, 400, 1e-3), (0.1, 130, 1e-3), (0.07, 300, 0.02)]
    + [(relative_std, 400, 0.02) for relative_std in (0.02, 0.03, 0.2, 0.288)],
)
def test_reconstruction_matches_direct_ema(training_run, relative_std, step, tolerance):
    model, directory, history = training_run
    result = reconstruct_ema(directory, relative_std, step=step)
    model.load_state_dict(result.state_dict())
    expected = compute_direct_ema(history[:step], relative_std)
    error = (flatten_parameters(model) - expected).norm() / (history[step - 1] - expected).norm()
    assert error < tolerance and result.snapshot_count == step // 10


@pytest.mark.parametrize("relative_std", [0.005, 0.03, 0.2])
def test_fit_error_matches_numerical_integration(training_run, relative_std):
    def compute_distribution(step, std):
        exponent = brentq(lambda g: (g + 1) / ((g + 2) ** 2 * (g + 3)) - std**2, 0, 1e4)
        return (times / step).clamp(max=1) ** (exponent + 1)

    times = torch.arange(0.005, 100, 0.01, dtype=torch.float64)
    result = reconstruct_ema(training_run[1], relative_std, step=100)
    fitted = sum(weight * compute_distribution(*key) for key, weight in result.coefficients.items())
    expected = compute_distribution(100, relative_std)
    error = (fitted - expected).norm() / expected.norm()
    assert result.fit_error == pytest.approx(error.item(), rel=1e-2)
    assert ("too far apart" in str(result)) == (error > 0.02)


def test_length_that_the_snapshots_cannot_represent_warns_with_its_actual_error(tmp_path):
    torch.manual_seed(0)
    model, history = nn.Linear(50, 50), []
    averager = create_averager(model, tmp_path / "snapshots", 50)
    for _ in range(200):
        model.weight.data += torch.randn(50, 50)
        averager.step()
        history.append(flatten_parameters(model))
    with pytest.warns(UserWarning, match="too far apart"):
        result = reconstruct_ema(tmp_path / "snapshots", 0.03, out=tmp_path / "ema.pt")
    with pytest.warns(UserWarning, match="smaller snapshot_every"):
        model.load_state_dict(result.state_dict())
    expected = compute_direct_ema(history, 0.03)
    error = (flatten_parameters(model) - expected).norm() / (history[-1] - expected).norm()
    assert result.fit_error == pytest.approx(error.item(), rel=0.1)


@pytest.mark.parametrize("suffix", [".safetensors", ".pt"])
def test_output_is_the_whole_model(suffix, tmp_path):
    model = create_batchnorm_mlp(depth=2, dtype=torch.bfloat16)
    model[8].weight = model[4].weight
    for layer in (model[0], model[-1]):
        layer.requires_grad_(False)
    averager = create_averager(
        model, tmp_path / "s", batchnorm_data=[create_examples(dtype=torch.bfloat16)]
    )
    teacher = averager.module
    train_until(model, averager, 3)
    model[-1].requires_grad_(True)
    model[0].bias.data += 1
    train_until(model, averager, 6)
    out = reconstruct_ema(tmp_path / "s", 0.05, out=tmp_path / f"ema{suffix}").path
    actual = load_file(out) if suffix == ".safetensors" else torch.load(out)
    assert_close(actual, clone_state(teacher))
    last = open_snapshots(tmp_path / "s").open_last_weights()
    assert_identical(
        {name: tensor.read() for name, tensor in last.tensors.items()}, clone_state(model)
    )
    with pytest.raises(InputError, match="force"):
        reconstruct_ema(tmp_path / "s", 0.07, out=out)
    reconstruct_ema(tmp_path / "s", 0.07, out=out, force=True)


def test_resumed_runs_never_mix_snapshots_of_two_trajectories(tmp_path):
    def resume(checkpoint):
        model.load_state_dict(checkpoint[0])
        resumed = create_averager(model, tmp_path / "resumed")
        resumed.load_state_dict(checkpoint[1])
        return resumed

    reference = create_mlp()
    train_until(reference, create_averager(reference, tmp_path / "uninterrupted"), 8)
    model = create_mlp()
    averager = create_averager(model, tmp_path / "resumed")
    train_until(model, averager, 5)
    checkpoint = clone_state(model), averager.state_dict()
    train_until(model, averager, 12, seed=1000)
    abandoned = clone_state(model), averager.state_dict()
    train_until(model, resume(checkpoint), 8)
    assert_identical(*(reconstruct_ema(path, 0.2).state_dict() for path in tmp_path.iterdir()))
    assert len(list(tmp_path.glob("resumed/earlier-1/snapshot-*"))) == 4
    train_until(model, resume(abandoned), 14)
    assert open_snapshots(tmp_path / "resumed").steps == [2, 4, 14]


def test_new_run_moves_existing_snapshots_aside_intact(tmp_path):
    model = create_mlp()
    train_until(model, create_averager(model, tmp_path), 6)
    expected = reconstruct_ema(tmp_path, 0.07).state_dict()
    with pytest.warns(UserWarning, match="another run"):
        train_until(model, create_averager(model, tmp_path, 3), 3)
    assert open_snapshots(tmp_path).steps == [3]
    assert_identical(reconstruct_ema(tmp_path / "earlier-1", 0.07).state_dict(), expected)


def test_two_averagers_cannot_interleave_snapshots_in_one_directory(tmp_path):
    model = create_mlp()
    first, second = (create_averager(model, tmp_path, 1) for _ in range(2))
    first.step()
    with pytest.warns(UserWarning, match="another run"):
        second.step()
    with pytest.raises(InputError, match="Another Averager writes"):
        first.step()


def test_snapshots_are_labelled_by_their_newest_sample_and_include_the_last_step(tmp_path):
    model, options = create_mlp(), {"snapshot_every": 0.25, "total_steps": 18}
    averager = Averager(model, PowerEMA(every=3), snapshot_directory=tmp_path, **options)
    train_until(model, averager, 18)
    averager.save_snapshot()
    assert open_snapshots(tmp_path).steps == [3, 6, 12, 15, 18]


def test_insufficient_disk_space_warns_before_training(tmp_path, monkeypatch):
    model = nn.Linear(999, 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=90_000))
    create_averager(model, tmp_path, total_steps=20)
    with pytest.warns(UserWarning, match="11 snapshots need") as caught:
        create_averager(model, tmp_path, total_steps=20)
        create_averager(model, tmp_path, total_steps=21)
    assert len(caught) == 1


def test_failed_write_loses_one_snapshot_and_training_continues(tmp_path, monkeypatch):
    def fail(path, *_):
        path.write_bytes(b"partial")
        raise OSError(errno.ENOSPC, "No space left on device")

    model = create_mlp()
    averager = create_averager(model, tmp_path)
    train_until(model, averager, 2)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="No space left"):
        patch.setattr(snapshots, "write_safetensors", fail)
        train_until(model, averager, 4)
    train_until(model, averager, 6)
    assert open_snapshots(tmp_path).steps == [2, 6] and len(list(tmp_path.iterdir())) == 4


def test_invalid_input_names_its_cause(training_run, tmp_path):
    model, directory = create_mlp(), shutil.copytree(training_run[1], tmp_path / "copy")
    for call, cause in [
        (lambda: reconstruct_ema(tmp_path, 0.07), "not a snapshot directory"),
        (lambda: reconstruct_ema(directory, 7), "relative_std must be"),
        (lambda: reconstruct_ema(directory, 0.07, step=33), "nearest is 30"),
        (lambda: reconstruct_ema(directory, 0.07, out=directory / "ema.pt"), "input"),
        (lambda: create_averager(model, tmp_path, None), "snapshot_every"),
        (lambda: create_averager(model, tmp_path, 0.1), "total_steps"),
        (lambda: Averager(model, EMA(0.9), snapshot_directory=tmp_path), "PowerEMA"),
    ]:
        with pytest.raises(InputError, match=cause):
            call()
    path = directory / "snapshot-00000400.safetensors"
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(InputError, match=r"00000400.* is truncated"):
        reconstruct_ema(directory, 0.07)
    save_file({}, path, {"talweg_format": "talweg-snapshot", "version": "2"})
    with pytest.raises(InputError, match="newer talweg"):
        reconstruct_ema(directory, 0.07)
