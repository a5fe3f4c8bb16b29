"""What `advise` measures and writes is a whole, working model."""

import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

from talweg import InputError, Objective, advise
from talweg.analysis.advice.splits import split_objective
from tests.analysis.advice.runs import (
    create_classification_data,
    create_regression_objective,
    sample_linear_states,
)
from tests.storage.checkpoints.formats import create_tiny_gpt, perturb_parameters, save_run


def combine_tensors(tensors, advice):
    return sum(w * t for w, t in zip(advice.choice.weights, tensors, strict=True))


@pytest.mark.parametrize(
    "normalize", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm]
)
def test_spectral_norm_is_recomputed_for_the_average(normalize):
    torch.manual_seed(0)
    model, (inputs, labels) = normalize(nn.Linear(12, 3, bias=False)), create_classification_data()
    (weight,) = model.parameters()
    center, weights, states = weight.detach().clone(), [], []
    for _ in range(4):
        weights.append(center + 0.15 * torch.randn_like(center))
        weight.data.copy_(weights[-1])
        for _ in range(20):
            model(inputs[:1])
        states.append(copy.deepcopy(model.state_dict()))
    objective = Objective(model, [(inputs, labels)], F.cross_entropy)
    advice = advise(objective, states, explain=False)
    mean = sum(w * t for w, t in zip(advice.average.weights, weights, strict=True))
    ((x, y),) = split_objective(objective).confirmation.batches
    expected = F.cross_entropy(x @ mean.T / torch.linalg.matrix_norm(mean, 2), y)
    assert advice.loss.average == pytest.approx(expected.item(), rel=1e-5)


def test_an_ema_copy_in_the_checkpoints_is_averaged_too(tmp_path):
    states, emas = sample_linear_states([0] * 4), sample_linear_states([0] * 4, seed=1)
    pairs = zip(states, emas, strict=True)
    save_run(tmp_path / "run", [{"state_dict": s, "state_dict_ema": e} for s, e in pairs])
    advice = advise(create_regression_objective(), tmp_path / "run", explain=False)
    advice.save(tmp_path / "best.pt")
    assert advice.should_average
    for key, inputs in ("state_dict", states), ("state_dict_ema", emas):
        expected = combine_tensors([state["weight"] for state in inputs], advice)
        assert_close(torch.load(tmp_path / "best.pt")[key]["weight"], expected)


def test_a_second_models_file_is_averaged_too(tmp_path):
    paths = save_run(tmp_path / "run", sample_linear_states([0] * 4), "directory")
    critics = sample_linear_states([0] * 4, seed=1)
    for path, critic in zip(paths, critics, strict=True):
        save_file(critic, path / "model_1.safetensors")
    advice = advise(create_regression_objective(), tmp_path / "run", explain=False)
    advice.save(tmp_path / "best")
    expected = combine_tensors([critic["weight"] for critic in critics], advice)
    assert_close(load_file(tmp_path / "best/model_1.safetensors")["weight"], expected)


@pytest.mark.parametrize("name", ["best.pt", "best.safetensors"])
def test_an_existing_model_is_replaced_only_with_force(tmp_path, name):
    advice = advise(create_regression_objective(), sample_linear_states([0] * 3), explain=False)
    (tmp_path / name).write_bytes(b"a model")
    with pytest.raises(InputError, match="force"):
        advice.save(tmp_path / name)
    assert (tmp_path / name).read_bytes() == b"a model"
    advice.save(tmp_path / name, force=True)
    assert (tmp_path / name).read_bytes() != b"a model"


def test_two_series_in_one_directory_are_not_mixed(tmp_path):
    for rate in "1e-3", "1e-4":
        for step, state in enumerate(sample_linear_states([0] * 3)):
            torch.save(state, tmp_path / f"lr{rate}-step{step}.pt")
    for sources in tmp_path, sorted(tmp_path.iterdir()):
        with pytest.raises(InputError, match="series"):
            advise(create_regression_objective(), sources)


def save_adapters(directory, noise=0.2, **options):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True, **options)
    model = perturb_parameters(get_peft_model(create_tiny_gpt(), config), 9, 0.3)
    samples = [perturb_parameters(copy.deepcopy(model), seed, noise) for seed in range(3)]
    for step, sample in enumerate(samples):
        sample.save_pretrained(directory / f"step-{step}")
    tokens = torch.randint(20, (40, 8))
    return Objective(model, [{"input_ids": tokens, "labels": tokens}]), samples


def test_an_average_of_adapters_is_the_mean_of_the_merged_weights(tmp_path):
    objective, samples = save_adapters(tmp_path)
    before = copy.deepcopy(objective.model.state_dict())
    advice = advise(objective, tmp_path)
    assert_close(objective.model.state_dict(), before, rtol=0, atol=0)
    states = [sample.merge_and_unload().state_dict() for sample in samples]
    merged = advise(objective.replace(model=create_tiny_gpt()), states)
    assert advice.average.weights == merged.average.weights
    assert advice.loss.average == pytest.approx(merged.loss.average, rel=1e-5)
    assert advice.notes == merged.notes == []
    assert advice.explanation.predicted == pytest.approx(merged.explanation.predicted, rel=1e-3)


def test_a_truncated_average_of_adapters_is_saved_as_it_was_measured(tmp_path):
    from peft import PeftModel

    objective, _ = save_adapters(tmp_path / "run")
    advice = advise(objective, tmp_path / "run", lora_rank=3)
    dataclasses.replace(advice, choice=advice.average).save(tmp_path / "best")
    saved = PeftModel.from_pretrained(create_tiny_gpt(), tmp_path / "best")
    assert saved.peft_config["default"].r == 3
    confirmation = split_objective(objective.replace(model=saved)).confirmation
    assert confirmation.value() == pytest.approx(advice.loss.average, rel=1e-5)
    assert advice.explanation is None and "truncated" in advice.notes[0]


def test_adapters_of_one_base_model_are_related_whatever_their_initialisations(tmp_path):
    objective, _ = save_adapters(tmp_path, noise=3)
    assert advise(objective, tmp_path, explain=False).related


def test_adapters_with_no_exact_mean_are_refused_before_any_is_scored(tmp_path):
    objective, _ = save_adapters(tmp_path, use_dora=True)
    reports = []
    with pytest.raises(InputError, match=r"[Mm]erge"):
        advise(objective, tmp_path, progress=lambda *report: reports.append(report))
    assert not reports
