"""Spectral-norm vectors, pruning masks and quantisation state are never averaged."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

from talweg import InputError, average_checkpoints
from talweg.averaging.checkpoints.derived import find_derived_state

SPECTRAL_NORMS = [nn.utils.spectral_norm, parametrizations.spectral_norm]
# Each layer's constructor, the shape of its input, and the `dim` that torch normalises over.
LAYERS = [
    (lambda: nn.Linear(7, 5), (1, 7), 0),
    (lambda: nn.Linear(6, 6), (1, 6), 0),
    (lambda: nn.Conv2d(6, 6, 3), (1, 6, 3, 3), 0),
    (lambda: nn.ConvTranspose2d(6, 6, 3), (1, 6, 3, 3), 1),
]


def perturb_and_run(layer, input_shape, scale=0.05):
    for parameter in layer.parameters():
        parameter.data += scale * torch.randn_like(parameter)
    for _ in range(5):
        layer(torch.randn(input_shape))
    return copy.deepcopy(layer.state_dict())


def compute_spectral_norm(layer, input_shape, dim):
    layer.eval()(torch.randn(input_shape))
    return torch.linalg.matrix_norm(layer.weight.movedim(dim, 0).flatten(1), 2).item()


@pytest.mark.parametrize("power_iterations", [None, 300])
@pytest.mark.parametrize("apply_spectral_norm", SPECTRAL_NORMS)
@pytest.mark.parametrize(("create_layer", "input_shape", "dim"), LAYERS)
def test_recomputed_vectors_normalise_the_weight(
    apply_spectral_norm, create_layer, input_shape, dim, power_iterations
):
    torch.manual_seed(0)
    layer = apply_spectral_norm(create_layer())
    derived = find_derived_state(layer.state_dict())
    old, new = (perturb_and_run(layer, input_shape) for _ in range(2))
    mean = {n: new[n] if n in derived.names else (old[n] + new[n]) / 2 for n in new}
    layer.load_state_dict(mean | derived.recompute(mean, power_iterations=power_iterations))
    assert compute_spectral_norm(layer, input_shape, dim) == pytest.approx(1, abs=1e-5)


def test_a_pruned_weight_is_normalised_after_masking():
    torch.manual_seed(0)
    layer = prune.l1_unstructured(nn.utils.spectral_norm(nn.Linear(7, 5)), "weight_orig", 0.5)
    state = layer.state_dict()
    derived = find_derived_state(state)
    assert derived.names == {"weight_u", "weight_v", "weight_orig_mask"}
    vectors = derived.recompute(state)
    weight = state["weight_orig_orig"] * state["weight_orig_mask"]
    expected = torch.linalg.matrix_norm(weight, 2)
    assert_close(vectors["weight_u"] @ weight @ vectors["weight_v"], expected)


def test_names_alone_do_not_make_state_derived():
    torch.manual_seed(0)
    tensors = {
        "attention.pos_bias_u": torch.randn(8),
        "attention.pos_bias_v": torch.randn(8),
        "mask_token": torch.randn(1, 8),
        "soft_mask": torch.ones(8),
        "logit_scale": torch.ones(()),
        "position_ids": torch.arange(8).view(1, 8),
        "generator_state": torch.get_rng_state(),
    }
    tensors = {f"{index}.{name}": tensor for index, (name, tensor) in enumerate(tensors.items())}
    tensors |= {"a_u": torch.randn(8), "a_v": torch.randn(8)}
    assert not find_derived_state(tensors, trainable=["3.soft_mask"]).names


def test_quantisation_codes_are_found_with_their_scales():
    codes = torch.arange(6).view(2, 3)
    tensors = {
        "a.weight._data": codes.to(torch.int8),
        "a.weight._scale": torch.ones(2),
        "b.gate_up_proj": codes.to(torch.float8_e4m3fn),
        "b.gate_up_proj_scale_inv": torch.ones(2),
        "c.weight": codes.bfloat16(),
        "c.weight.absmax": torch.ones(2),
        "c.bias": torch.ones(2),
    }
    derived = find_derived_state(tensors)
    assert derived.quantized.keys() == {"a.weight._data", "b.gate_up_proj", "c.weight"}
    assert derived.names == tensors.keys() - {"c.bias"}


@pytest.mark.parametrize("apply_spectral_norm", SPECTRAL_NORMS)
def test_the_average_of_checkpoints_is_normalised(tmp_path, apply_spectral_norm):
    torch.manual_seed(0)
    layer = apply_spectral_norm(nn.Linear(7, 5))
    states = [perturb_and_run(layer, (1, 7), scale=0.3) for _ in range(4)]
    layer.load_state_dict(torch.load(average_checkpoints(states, tmp_path / "m.pt").path))
    assert compute_spectral_norm(layer, (1, 7), 0) == pytest.approx(1, abs=1e-5)


def test_the_average_has_the_newest_pruning_mask(tmp_path):
    torch.manual_seed(0)
    layer, states = nn.Linear(7, 5), []
    for _ in range(3):
        states.append(perturb_and_run(prune.l1_unstructured(layer, "weight", 0.3), (1, 7)))
    mean = torch.load(average_checkpoints(states, tmp_path / "m.pt").path)
    assert torch.equal(mean["weight_mask"], states[-1]["weight_mask"])
    assert_close(mean["weight_orig"], sum(state["weight_orig"] for state in states) / 3)


@pytest.mark.filterwarnings("ignore")
def test_the_average_has_the_newest_state_of_fake_quantisers(tmp_path):
    from torch.ao import quantization

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(7, 5))
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    model = quantization.prepare_qat(model)
    # Observers start with infinite or empty ranges.
    states = [copy.deepcopy(model.state_dict())]
    states += [perturb_and_run(model, (4, 7)) for _ in range(2)]
    mean = torch.load(average_checkpoints(states, tmp_path / "m.pt").path)
    parameters = {name: sum(s[name] for s in states) / 3 for name, _ in model.named_parameters()}
    assert_close(mean, states[-1] | parameters)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.float8_e4m3fn])
def test_quantised_weights_have_a_mean_only_while_their_codes_are_constant(tmp_path, dtype):
    codes = torch.arange(6).view(2, 3)
    states = [{"a.codes": codes.to(dtype), "a.scales": torch.tensor([s])} for s in (1.0, 3.0)]
    assert torch.load(average_checkpoints(states, tmp_path / "m.pt").path)["a.scales"] == 2
    states[0]["a.codes"] = (2 * codes).to(dtype)
    with pytest.raises(InputError, match=r"'a.codes'.* quantised"):
        average_checkpoints(states, tmp_path / "other.pt")
