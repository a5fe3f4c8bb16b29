"""An adapter's average equals the mean of the merged weights, or is refused."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from talweg import InputError, average_checkpoints
from talweg.averaging.checkpoints.adapters import AFFINE_METHODS
from talweg.averaging.checkpoints.mean import compute_checkpoint_mean
from talweg.storage.checkpoints import load_weights, open_checkpoint, preserve_weights
from tests.storage.checkpoints.formats import (
    compute_mean_state,
    create_tiny_gpt,
    perturb_parameters,
    save_run,
)

# What each method needs, besides its target module, to adapt the network below.
METHOD_OPTIONS = {
    "C3A": {"block_size": 4},
    "FOURIERFT": {"n_frequency": 9},
    "IA3": {"feedforward_modules": []},
    "LN_TUNING": {"target_modules": ["norm"]},
    "TRAINABLE_TOKENS": {"target_modules": ["embedding"], "token_indices": [1, 2]},
    "WAVEFT": {"n_frequency": 9},
    **{name: {"r": 2} for name in ("LORA", "LOHA", "MISS", "PACA", "SHIRA", "TINYLORA", "VERA")},
}


def create_base_model():
    torch.manual_seed(0)
    model = nn.Sequential()
    model.embedding, model.linear, model.norm = nn.Embedding(5, 8), nn.Linear(8, 8), nn.LayerNorm(8)
    return model


def create_peft_model(method, seed, scale=0.3, **options):
    import peft

    options = {"target_modules": ["linear"]} | METHOD_OPTIONS.get(method, {}) | options
    config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[method](**options)
    return perturb_parameters(peft.get_peft_model(create_base_model(), config), seed, scale)


def save_adapters(directory, method, **options):
    paths = [directory / f"checkpoint-{seed}" for seed in range(3)]
    for seed, path in enumerate(paths):
        create_peft_model(method, seed, **options).save_pretrained(path)
    return paths


def load_merged_model(path):
    from peft import PeftModel

    return PeftModel.from_pretrained(create_base_model(), path).merge_and_unload()


def compute_best_approximation(matrix, rank):
    left, values, right = torch.linalg.svd(matrix.double())
    error = values[rank:].norm() / values.norm()
    return (left[:, :rank] * values[:rank] @ right[:rank]).float(), error.item()


@pytest.mark.parametrize(
    ("method", "options"),
    [
        *((method, {}) for method in AFFINE_METHODS),
        *(("LORA", {"init_lora_weights": name}) for name in ("nora", "mica", "orthogonal")),
        ("LORA", {"bias": "all"}),
    ],
)
def test_each_accepted_method_gives_the_mean_of_the_merged_models(tmp_path, method, options):
    paths = save_adapters(tmp_path, method, **options)
    models = [load_merged_model(path) for path in paths]
    actual = load_merged_model(average_checkpoints(paths, tmp_path / "mean").path).state_dict()
    assert_close(actual, compute_mean_state(models))
    assert any(not torch.allclose(actual[name], t) for name, t in models[-1].state_dict().items())


@pytest.mark.parametrize("is_full_checkpoint", [False, True])
@pytest.mark.parametrize(
    ("method", "options"),
    [("LOHA", {}), ("VERA", {}), ("LORA", {"use_dora": True}), ("LORA", {"lora_bias": True})],
)
def test_a_nonlinear_method_is_refused(tmp_path, method, options, is_full_checkpoint):
    if is_full_checkpoint:
        sources = [create_peft_model(method, seed, 1e-3, **options) for seed in range(2)]
    else:
        sources = save_adapters(tmp_path, method, **options)
    with pytest.raises(InputError, match="Merge each adapter"):
        average_checkpoints(sources, tmp_path / "mean")


def test_adapters_of_different_base_models_or_scales_are_refused(tmp_path):
    paths = save_adapters(tmp_path, "FOURIERFT")
    config_paths = [path / "adapter_config.json" for path in paths]
    config = json.loads(config_paths[0].read_text())
    for index, path in enumerate(config_paths):
        path.write_text(json.dumps(config | {"base_model_name_or_path": f"base-{index}"}))
    with pytest.raises(InputError, match="different base models"):
        average_checkpoints(paths, tmp_path / "mean")
    config_paths[0].write_text(json.dumps(config | {"scaling": 1.0}))
    with pytest.raises(InputError, match="scaling"):
        average_checkpoints(paths, tmp_path / "mean", allow_unrelated=True)


@pytest.mark.parametrize("rank", [1, 3, 6, 20])
@pytest.mark.parametrize("use_rslora", [False, True])
def test_lora_rank_gives_the_best_approximation_and_its_error(tmp_path, rank, use_rslora):
    paths = save_adapters(tmp_path, "LORA", use_rslora=use_rslora, init_lora_weights="orthogonal")
    base_weight = create_base_model().linear.weight
    mean = compute_mean_state([load_merged_model(path) for path in paths])["linear.weight"]
    expected, error = compute_best_approximation(mean - base_weight, rank)
    result = average_checkpoints(paths, tmp_path / "mean", lora_rank=rank)
    assert_close(load_merged_model(result.path).linear.weight, base_weight + expected)
    assert result.lora_error == pytest.approx(error, abs=1e-5)
    assert json.loads((result.path / "adapter_config.json").read_text())["r"] == min(rank, 6)


def test_lora_rank_truncates_convolutions(tmp_path):
    torch.manual_seed(0)
    shapes = {"c.lora_down.weight": (2, 3, 3, 3), "c.lora_up.weight": (5, 2, 1, 1)}
    states = [{name: torch.randn(shape) for name, shape in shapes.items()} for _ in range(2)]
    average_checkpoints(save_run(tmp_path, states), tmp_path / "m.pt", lora_rank=3)
    actual, *updates = (
        state["c.lora_up.weight"].flatten(1) @ state["c.lora_down.weight"].flatten(1)
        for state in (torch.load(tmp_path / "m.pt"), *states)
    )
    assert_close(actual, compute_best_approximation(sum(updates) / 2, 3)[0])


@pytest.mark.parametrize("scale", [1e-3, 0.3])
def test_a_full_checkpoint_keeps_its_rank(tmp_path, scale):
    models = [perturb_parameters(create_peft_model("LORA", 0), seed, scale) for seed in (1, 2, 3)]
    paths = save_run(tmp_path, [model.state_dict() for model in models], "nested")
    options = {}
    if scale > 0.1:
        with pytest.raises(InputError, match=r"--lora-rank 2.*--lora-rank 6"):
            average_checkpoints(paths, tmp_path / "m.ckpt")
        options = {"lora_rank": 2}
    average_checkpoints(paths, tmp_path / "m.ckpt", **options)
    loaded = create_peft_model("LORA", 9)
    loaded.load_state_dict(torch.load(tmp_path / "m.ckpt", weights_only=False)["model"])
    actual, *updates = (m.linear.get_delta_weight("default") for m in (loaded, *models))
    assert_close(actual, compute_best_approximation(sum(updates) / 3, 2)[0])


def test_a_stacked_mean_loads_into_a_model_of_lower_rank(tmp_path):
    checkpoints = [open_checkpoint(path) for path in save_adapters(tmp_path, "LORA")]
    mean = compute_checkpoint_mean(checkpoints, [1, 1, 1], exact_adapters=True)
    model, inputs = create_peft_model("LORA", 9), torch.arange(5)
    expected = sum(create_peft_model("LORA", seed).linear(torch.eye(8)) for seed in range(3)) / 3
    before = model(inputs)
    with preserve_weights(model):
        load_weights(model, mean, resize_adapter=True)
        assert_close(model.linear(torch.eye(8)), expected)
    assert torch.equal(model(inputs), before)
    with pytest.raises(InputError, match="lora_alpha"):
        load_weights(create_peft_model("LORA", 9, lora_alpha=1), mean, resize_adapter=True)


@pytest.mark.parametrize(
    ("method", "options"), [("LORA", {"use_dora": True}), ("SHIRA", {}), ("TINYLORA", {})]
)
def test_adapters_that_peft_renames_load_into_their_model(tmp_path, method, options):
    saved, other = (create_peft_model(method, seed, **options) for seed in range(2))
    saved.save_pretrained(tmp_path)
    load_weights(other, tmp_path)
    assert torch.equal(other(torch.arange(5)), saved(torch.arange(5)))


def create_lora_model(seed, **options):
    from peft import LoraConfig, get_peft_model

    defaults = {"r": 2, "target_modules": ["c_attn", "wpe"], "modules_to_save": ["ln_f"]}
    model = get_peft_model(create_tiny_gpt(), LoraConfig(fan_in_fan_out=True, **defaults | options))
    return perturb_parameters(model, seed, scale=0.3)


@pytest.mark.parametrize(
    "options",
    [
        [{}, {}, {}],
        [{"r": 3, "lora_alpha": 5}, {"use_rslora": True}],
        [{"alpha_pattern": {"c_attn": 3}}, {"rank_pattern": {"wpe": 5}}],
    ],
)
@pytest.mark.parametrize("safe", [True, False])
def test_lora_adapters_give_the_mean_of_the_merged_models(tmp_path, options, safe):
    from peft import PeftModel

    models = [create_lora_model(seed, **overrides) for seed, overrides in enumerate(options)]
    for step, model in enumerate(models):
        model.save_pretrained(tmp_path / f"out/checkpoint-{step}", safe_serialization=safe)
    average_checkpoints(tmp_path / "out", tmp_path / "mean")
    merged = PeftModel.from_pretrained(create_tiny_gpt(), tmp_path / "mean").merge_and_unload()
    assert_close(
        merged.state_dict(), compute_mean_state([model.merge_and_unload() for model in models])
    )


def test_lora_files_without_a_configuration_keep_their_scale(tmp_path):
    shapes = {"q.lora_down.weight": (2, 5), "q.lora_up.weight": (4, 2)}
    states = [{name: torch.randn(shape) for name, shape in shapes.items()} for _ in range(2)]
    states = [s | {"q.alpha": torch.tensor(a)} for s, a in zip(states, (1.0, 3.0), strict=True)]

    def compute_update(state):
        down = state["q.lora_down.weight"]
        return state["q.alpha"] / len(down) * state["q.lora_up.weight"] @ down

    with pytest.warns(UserWarning, match="stacked"):
        average_checkpoints(save_run(tmp_path, states, "safetensors"), tmp_path / "m.safetensors")
    assert_close(
        compute_update(load_file(tmp_path / "m.safetensors")), sum(map(compute_update, states)) / 2
    )


def test_an_adapter_whose_base_depends_on_its_rank_is_refused(tmp_path):
    create_lora_model(0, init_lora_weights="pissa", target_modules=["c_attn"]).save_pretrained(
        tmp_path / "a"
    )
    with pytest.raises(InputError, match="init_lora_weights = 'pissa'"):
        average_checkpoints([tmp_path / "a"] * 2, tmp_path / "mean")


def test_an_adapter_loads_into_a_model_with_the_same_configuration(tmp_path):
    saved, other = create_lora_model(0), create_lora_model(1)
    saved.save_pretrained(tmp_path)
    before = copy.deepcopy(other.state_dict())
    load_weights(other, tmp_path)
    assert_close(other.state_dict(), saved.state_dict())
    assert any(not torch.equal(t, before[name]) for name, t in other.state_dict().items())
    with pytest.raises(InputError, match="lora_alpha"):
        load_weights(create_lora_model(1, lora_alpha=1), tmp_path)
    with pytest.raises(InputError, match="is an adapter"):
        load_weights(create_tiny_gpt(), tmp_path)


def test_a_network_with_its_own_base_layer_is_not_an_adapter(tmp_path):
    names = "net.base_layer.weight", "net.out_head.fc.weight"
    states = [{name: torch.full((2,), value) for name in names} for value in (1.0, 3.0, 2.0)]
    assert_close(torch.load(average_checkpoints(states[:2], tmp_path / "m.pt").path), states[2])
