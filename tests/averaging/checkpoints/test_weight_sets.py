"""Every weight set of the inputs is averaged, and every other file is kept."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

from talweg import InputError, Objective, average_checkpoints
from talweg.averaging.checkpoints import write_checkpoint_mean
from talweg.storage.checkpoints import open_checkpoint
from tests.storage.checkpoints.formats import create_small_network, perturb_parameters, save_run


def create_state(value):
    return {"weight": torch.full((2, 2), float(value))}


def create_tree(step):
    module = nn.Linear(2, 2, bias=False)
    module.load_state_dict(create_state(5 * step))
    return {
        "model": create_state(step),
        "state_dict_ema": create_state(2 * step),
        "experts": [create_state(3 * step), {7: create_state(4 * step)}],
        "ema": {"shadow_params": [torch.full((2, 2), 6.0 * step)], "updates": step},
        "teacher": module,
        "head": {"temperature": nn.Parameter(torch.tensor(7.0 * step))},
        "opt": {"state": {0: {"exp_avg": torch.full((2, 2), float(step))}}, "param_groups": []},
        "loss": torch.tensor(float(step)),
        "history": torch.ones(step),
        "class_accuracy": torch.tensor([step, torch.nan]),
    }


def test_every_set_in_a_file_is_averaged_and_training_state_is_the_newest(tmp_path):
    average_checkpoints(save_run(tmp_path, [create_tree(1), create_tree(3)]), tmp_path / "m.pt")
    actual, expected = torch.load(tmp_path / "m.pt", weights_only=False), create_tree(2)
    assert_close(actual.pop("teacher").weight, expected.pop("teacher").weight)
    expected |= {key: create_tree(3)[key] for key in ("opt", "loss", "history", "class_accuracy")}
    expected["ema"]["updates"] = 3
    assert_close(actual, expected, equal_nan=True)


def test_a_conversion_drops_no_set_unless_one_is_selected(tmp_path):
    paths = save_run(tmp_path, [create_tree(1), create_tree(3)])
    with pytest.raises(InputError, match=r"drop those under 'state_dict_ema'.*--key model"):
        average_checkpoints(paths, tmp_path / "m.safetensors")
    average_checkpoints(paths, tmp_path / "m.safetensors", key="state_dict_ema")
    assert_close(load_file(tmp_path / "m.safetensors"), create_state(4))


def test_a_set_that_starts_late_is_averaged_over_the_checkpoints_that_have_it(tmp_path):
    trees = [{"model": create_state(i), "ema": create_state(i) if i else None} for i in range(3)]
    with pytest.warns(UserWarning, match="under 'ema' are the mean of"):
        average_checkpoints(save_run(tmp_path, trees), tmp_path / "m.pt")
    assert_close(
        torch.load(tmp_path / "m.pt"), {"model": create_state(1), "ema": create_state(1.5)}
    )


def test_a_set_that_changes_shape_is_refused_unless_another_is_selected(tmp_path):
    trees = [{"model": create_state(i), "replay": {"rows": torch.ones(i, 2)}} for i in (1, 3)]
    paths = save_run(tmp_path, trees)
    with pytest.raises(InputError, match=r"(?s)Under 'replay'.*--key model"):
        average_checkpoints(paths, tmp_path / "m.pt")
    with pytest.warns(UserWarning, match="'replay' do not match"):
        average_checkpoints(paths, tmp_path / "m.pt", key="model")
    assert_close(torch.load(tmp_path / "m.pt"), trees[1] | {"model": create_state(2)})


def test_every_file_of_a_directory_is_averaged_or_copied(tmp_path):
    for step in 100, 300:
        directory = tmp_path / f"run/checkpoint-{step}"
        (directory / "2_Dense").mkdir(parents=True)
        (directory / "1_Pooling").mkdir()
        for name in "model", "model_1", "2_Dense/model":
            save_file(create_state(step), directory / f"{name}.safetensors")
        for name in f"ema-{step}.pt", "custom_checkpoint_0.pkl", "optimizer.bin":
            torch.save(create_state(step), directory / name)
        torch.save(create_state(2 * step), directory / "pytorch_model.bin")
        for name in "1_Pooling/config.json", "2_Dense/config.json", "vocab.bin", "model.onnx":
            (directory / name).write_text(str(step))
    with pytest.warns(UserWarning, match="omits 'model.onnx'"):
        out = average_checkpoints(tmp_path / "run", tmp_path / "mean").path
    for name in "model", "model_1", "2_Dense/model":
        assert_close(load_file(out / f"{name}.safetensors"), create_state(200))
    values = {"ema-300.pt": 200, "custom_checkpoint_0.pkl": 200, "pytorch_model.bin": 400}
    for name, value in (values | {"optimizer.bin": 300}).items():
        assert_close(torch.load(out / name), create_state(value))
    for name in "1_Pooling/config.json", "2_Dense/config.json", "vocab.bin":
        assert (out / name).read_text() == "300"


@pytest.mark.parametrize("is_measured", [False, True])
def test_the_statistics_of_an_ema_copy_are_recomputed_too(tmp_path, is_measured):
    model, inputs, trees = create_small_network(), torch.randn(50, 12) + 1, []
    for seed in range(2):
        networks = {
            "model": perturb_parameters(create_small_network(), seed, 0.1),
            "ema": perturb_parameters(create_small_network(), seed),
        }
        for network in networks.values():
            network(inputs)
        trees.append({key: network.state_dict() for key, network in networks.items()})
    paths, data = save_run(tmp_path, trees), Objective(model, [inputs])
    if is_measured:
        options = {"model": model, "statistics": {"1.running_mean": torch.ones(32)}}
        opened = [open_checkpoint(path) for path in paths]
        write_checkpoint_mean(opened, [1, 1], tmp_path / "m.pt", batchnorm_data=data, **options)
    else:
        average_checkpoints(paths, tmp_path / "m.pt", batchnorm_data=data)
    for key, state in torch.load(tmp_path / "m.pt").items():
        model.load_state_dict(state)
        expected = torch.ones(32) if is_measured and key == "model" else model[0](inputs).mean(0)
        assert_close(model[1].running_mean, expected)


def test_a_network_split_over_two_keys_is_recalibrated(tmp_path):
    inputs, trees = torch.randn(50, 12) + 1, []
    for seed in range(2):
        model = nn.Sequential(
            *perturb_parameters(
                nn.Sequential(create_small_network()[:1], create_small_network()[1:]), seed
            )
        )
        model(inputs)
        trees.append({key: part.state_dict() for key, part in model.named_children()})
    data = Objective(model, [inputs])
    average_checkpoints(save_run(tmp_path, trees), tmp_path / "m.pt", batchnorm_data=data)
    mean = torch.load(tmp_path / "m.pt")
    model[0].load_state_dict(mean["0"])
    assert_close(mean["1"]["1.running_mean"], model[0](inputs).mean(0))


@pytest.mark.filterwarnings("ignore:Sparse", "ignore:Validating sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_constant_sparse_buffer_is_kept(tmp_path, layout):
    adjacency = torch.eye(3).to_sparse(layout=layout)
    states = [create_state(step) | {"adjacency": adjacency} for step in (1, 3)]
    average_checkpoints(save_run(tmp_path, states), tmp_path / "m.pt")
    assert_close(torch.load(tmp_path / "m.pt"), states[0] | create_state(2))
    states[0]["adjacency"] = adjacency * 2
    with pytest.raises(InputError, match="sparse tensor that differs"):
        average_checkpoints(save_run(tmp_path, states), tmp_path / "other.pt")
