import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from talweg import InputError, NonFiniteError, Objective, average_checkpoints
from talweg.averaging.checkpoints.mean import compute_checkpoint_mean
from talweg.storage.checkpoints import open_checkpoint
from tests.storage.checkpoints.formats import (
    FORMATS,
    create_small_network,
    perturb_parameters,
    save_run,
)

pytestmark = pytest.mark.filterwarnings("error")


def create_nearby_states(count=3, dtype=torch.float32):
    torch.manual_seed(0)
    a, b = torch.randn(9, 40), torch.randn(40, 9)
    return [
        {
            "a": (a + 0.1 * torch.randn(9, 40)).to(dtype),
            "b": (b + 0.1 * torch.randn(40, 9)).to(dtype),
            "frozen": (a / 3).to(dtype),
            "steps": torch.tensor(i),
            "flags": torch.tensor([i % 2 == 0]),
        }
        for i in range(count)
    ]


def compute_expected_mean(states, weights):
    return {
        name: (
            sum(w * s[name].double() for w, s in zip(weights, states, strict=True)) / sum(weights)
        ).to(t.dtype)
        if t.is_floating_point()
        else t
        for name, t in states[-1].items()
    }


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("format_name", FORMATS)
def test_the_mean_is_in_the_inputs_format_and_dtype(tmp_path, format_name, dtype):
    suffix, _, load = FORMATS[format_name]
    states = create_nearby_states(dtype=dtype)
    save_run(tmp_path / "run", states, format_name)
    before = read_files(tmp_path / "run")
    mean = load(average_checkpoints(tmp_path / "run", tmp_path / f"mean{suffix}").path)
    assert_close(mean, compute_expected_mean(states, [1, 1, 1]))
    assert torch.equal(mean["frozen"], states[0]["frozen"])
    assert read_files(tmp_path / "run") == before


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize(("name", "load"), [("m.safetensors", load_file), ("m.bin", torch.load)])
def test_the_suffix_of_the_output_can_change_the_format(tmp_path, format_name, name, load):
    average_checkpoints(save_run(tmp_path, create_nearby_states(), format_name), tmp_path / name)
    if (format_name, name) == ("nested", "m.bin"):
        load = FORMATS[format_name][2]
    assert_close(load(tmp_path / name), compute_expected_mean(create_nearby_states(), [1, 1, 1]))


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"last": 2}, [0, 1, 1]),
        ({"decay": 0.5}, [1, 2, 4]),
        ({"last": 2, "decay": 0.1}, [0, 1, 10]),
        ({"weights": [5, 2, 0]}, [2, 0, 5]),
    ],
)
def test_a_glob_is_put_in_step_order_and_weights_stay_with_their_files(tmp_path, options, weights):
    glob = sorted(save_run(tmp_path, create_nearby_states()))
    assert glob[0].name == "step-10.pt"
    average_checkpoints(glob, tmp_path / "m.pt", **options)
    assert_close(
        torch.load(tmp_path / "m.pt"), compute_expected_mean(create_nearby_states(), weights)
    )


@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=12),
    st.sampled_from([torch.float16, torch.float32]),
)
def test_any_weights_give_the_float64_mean(weights, dtype):
    states = create_nearby_states(len(weights), dtype)
    mean = compute_checkpoint_mean([open_checkpoint(state) for state in states], weights)
    assert_close(
        {name: t.read() for name, t in mean.tensors.items()}, compute_expected_mean(states, weights)
    )


def test_wrappers_prefixes_are_matched(tmp_path):
    prefixes = ["module.", "_orig_mod.module.", ""]
    states = [
        {p + n: t for n, t in s.items()}
        for p, s in zip(prefixes, create_nearby_states(), strict=True)
    ]
    average_checkpoints(save_run(tmp_path, states), tmp_path / "m.pt")
    assert_close(
        torch.load(tmp_path / "m.pt"), compute_expected_mean(create_nearby_states(), [1, 1, 1])
    )


def test_an_infinite_mask_is_kept(tmp_path):
    mask = torch.full((3, 3), -torch.inf).triu(1)
    average_checkpoints(
        [state | {"mask": mask} for state in create_nearby_states()], tmp_path / "m.pt"
    )
    assert torch.equal(torch.load(tmp_path / "m.pt")["mask"], mask)


@pytest.mark.parametrize("index", [0, 1, 2])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_non_finite_checkpoint_is_named_and_nothing_is_left(tmp_path, value, index):
    states = create_nearby_states()
    states[index]["b"][3, 4] = value
    paths = save_run(tmp_path, states)
    with pytest.raises(
        NonFiniteError, match=f"{paths[index].name} has a NaN or an infinity in 'b'"
    ):
        average_checkpoints(paths, tmp_path / "m.pt")
    assert set(tmp_path.iterdir()) == set(paths)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"b": torch.ones(1, 9)}, r"step-10.pt has 'b' as \(40, 9\), but .*step-9.pt .* \(1, 9\)"),
        ({"b": None}, "step-10.pt has 'b', but .*step-9.pt has not"),
        ({"c": torch.ones(2)}, "step-9.pt has 'c', but .*step-10.pt has not"),
        ({"b": torch.ones(40, 9).long()}, "step-9.pt has it as torch.int64"),
    ],
)
def test_a_mismatch_names_the_files_and_the_tensor(tmp_path, change, message):
    states = create_nearby_states()
    states[1] |= change
    with pytest.raises(InputError, match=message):
        average_checkpoints(save_run(tmp_path, states), tmp_path / "m.pt")


def test_quantised_weights_are_refused(tmp_path):
    states = [{"qweight": torch.full((2,), i), "scales": torch.ones(2)} for i in range(2)]
    with pytest.raises(InputError, match="quantised"):
        average_checkpoints(states, tmp_path / "m.pt")


@pytest.mark.parametrize(
    "options",
    [
        {"last": 0},
        {"last": 4},
        {"decay": 0},
        {"decay": 1.5},
        {"weights": [1, 1]},
        {"weights": [1, -1, 1]},
        {"weights": [1, torch.nan, 1]},
        {"weights": [1, 1, 1], "decay": 0.5},
    ],
)
def test_impossible_options_are_refused(tmp_path, options):
    with pytest.raises(InputError, match=next(iter(options))):
        average_checkpoints(create_nearby_states(), tmp_path / "m.pt", **options)


@pytest.mark.parametrize("out", ["step-8", "step-10/model.safetensors", "step-9/new.pt", "."])
def test_no_input_is_overwritten_even_if_it_is_not_averaged(tmp_path, out):
    save_run(tmp_path, create_nearby_states(), "directory")
    before = read_files(tmp_path)
    with pytest.raises(InputError, match="Choose another output"):
        average_checkpoints(tmp_path, tmp_path / out, last=2, force=True)
    assert read_files(tmp_path) == before


@pytest.mark.parametrize("drift", [0, 0.01])
def test_unrelated_initialisations_are_refused_despite_a_shared_backbone(tmp_path, drift):
    backbone = torch.randn(500, 500)
    states = [
        create_small_network(i).state_dict() | {"backbone": backbone + i * drift} for i in range(2)
    ]
    paths = save_run(tmp_path, states)
    with pytest.raises(InputError, match=r"step-9.pt is far apart from .*step-8.pt.*--allow-unrel"):
        average_checkpoints(paths, tmp_path / "m.pt")
    average_checkpoints(paths, tmp_path / "m.pt", allow_unrelated=True)
    assert_close(torch.load(tmp_path / "m.pt"), compute_expected_mean(states, [1, 1]))


def test_one_run_is_related_however_far_it_drifts(tmp_path):
    torch.manual_seed(0)
    states = [{"a": torch.randn(30, 30), "b": torch.randn(30, 30)}]
    for _ in range(12):
        states.append({name: 0.8 * t + 0.6 * torch.randn(30, 30) for name, t in states[-1].items()})
    average_checkpoints(states, tmp_path / "m.pt")
    assert_close(torch.load(tmp_path / "m.pt"), compute_expected_mean(states, [1] * 13))


def test_coefficients_may_be_negative():
    states, coefficients = create_nearby_states(), [-1, 1, 1]
    mean = compute_checkpoint_mean([open_checkpoint(state) for state in states], coefficients)
    assert_close(
        {n: t.read() for n, t in mean.tensors.items()}, compute_expected_mean(states, coefficients)
    )


@pytest.mark.parametrize("format_name", ["torch", "directory"])
def test_an_existing_model_is_replaced_only_with_force(tmp_path, format_name):
    suffix, save, load = FORMATS[format_name]
    paths, output_path = (
        save_run(tmp_path, create_nearby_states(), format_name),
        tmp_path / f"best{suffix}",
    )
    save(create_nearby_states()[0], output_path)
    before = read_files(tmp_path)
    with pytest.raises(InputError, match=r"best.* already exists.*--force"):
        average_checkpoints(paths, output_path)
    assert read_files(tmp_path) == before
    average_checkpoints(paths, output_path, force=True)
    assert_close(load(output_path), compute_expected_mean(create_nearby_states(), [1, 1, 1]))


@pytest.mark.parametrize("name", ["notes.txt", "step-1.pt step-2.pt", "a.pt checkpoint-5/a.pt"])
def test_force_replaces_no_directory_but_a_model(tmp_path, name):
    for path in (tmp_path / "out" / part for part in name.split()):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    with pytest.raises(InputError, match="not a model"):
        average_checkpoints(create_nearby_states(), tmp_path / "out", force=True)


def test_distant_batchnorm_statistics_are_refused_without_data(tmp_path):
    states = [
        perturb_parameters(create_small_network(), seed, 0.1).state_dict() for seed in range(3)
    ]
    for index, state in enumerate(states):
        state["1.running_mean"] += index
    with pytest.raises(InputError, match=r"BatchNorm.*--task.*--allow-stale-batchnorm"):
        average_checkpoints(states, tmp_path / "m.pt")
    average_checkpoints(states, tmp_path / "m.pt", allow_stale_batchnorm=True)
    assert_close(torch.load(tmp_path / "m.pt"), compute_expected_mean(states, [1, 1, 1]))


def test_batchnorm_is_averaged_or_refreshed_and_frozen_layers_are_kept(tmp_path):
    net = nn.Sequential(nn.BatchNorm1d(12), *create_small_network()).eval()
    x, states = torch.randn(100, 12) + 2, []
    for _ in range(3):
        net[1].weight.data += 0.02 * torch.randn(32, 12)
        net[2].running_mean += 1
        states.append({f"net.{name}": t.clone() for name, t in net.state_dict().items()})
    paths = save_run(tmp_path, states)
    assert not average_checkpoints(paths, tmp_path / "stale.pt").refreshed
    data = Objective(net, [x[:98], x[98:]])
    assert average_checkpoints(paths, tmp_path / "m.pt", batchnorm_data=data).refreshed
    assert_close(net.state_dict(prefix="net."), states[-1], rtol=0, atol=0)
    net.load_state_dict({name[4:]: t for name, t in torch.load(tmp_path / "m.pt").items()})
    assert_close((net[2].running_var, net[2].running_mean), torch.var_mean(net[:2](x), 0))
    assert not net[0].running_mean.any()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_is_a_few_tensors(tmp_path):
    megabytes = 4
    state = {str(i): torch.ones(megabytes << 18) for i in range(25)}
    for format_name in "torch", "safetensors":
        save_run(tmp_path / format_name, [state], format_name)
    script = """
import re, sys, pathlib, torch
from talweg import average_checkpoints
def read_peak_megabytes():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
directory = pathlib.Path(sys.argv[1])
average_checkpoints([{"w": torch.ones(9)}] * 2, directory / "small.pt")
before = read_peak_megabytes()
for path in list(directory.glob("*/step-8.*")):
    average_checkpoints([path] * 12, directory / f"mean{path.suffix}")
print(read_peak_megabytes() - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script, tmp_path])) < 6 * megabytes
    assert len(list(tmp_path.glob("mean.*"))) == 2
