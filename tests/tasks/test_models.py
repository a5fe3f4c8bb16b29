"""Loading models and PEFT adapters for `--data`."""

import json

import peft
import pytest
import torch
import transformers
from typer.testing import CliRunner

import talweg
from talweg.cli.app import app
from talweg.tasks import load_task
from tests.tasks.tiny_models import (
    SIZES,
    create_conversation,
    create_tokenizer,
    save_model,
    write_rows,
)

CHAT = {"messages": create_conversation("a b", "a", "c", "d e")}


def create_lora_config(task_type):
    return peft.LoraConfig(task_type=task_type, r=2, init_lora_weights=False)


def save_checkpoints(model, directory):
    for step in 1, 2:
        for parameter in filter(lambda p: p.requires_grad, model.parameters()):
            parameter.data += 0.01 * torch.randn_like(parameter)
        model.save_pretrained(directory / f"checkpoint-{step}")


def run_command(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("kind", "config", "row"),
    [
        ("causal", create_lora_config("CAUSAL_LM"), CHAT),
        ("causal", peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), CHAT),
        ("masked", create_lora_config(None), {"text": "a b c"}),
        ("classifier", create_lora_config("SEQ_CLS"), {"text": "a b", "label": 2}),
        ("seq2seq", create_lora_config("SEQ_2_SEQ_LM"), {"source": "a b", "target": "c"}),
    ],
)
def test_an_adapter_loads_on_its_base_model(tmp_path, kind, config, row):
    base = save_model(tmp_path / "base", kind)
    options = {"num_labels": 3, "ignore_mismatched_sizes": True} if kind == "classifier" else {}
    model = peft.get_peft_model(type(base).from_pretrained(tmp_path / "base", **options), config)
    model.save_pretrained(tmp_path / "adapter")
    task = load_task(tmp_path / "adapter", write_rows(tmp_path / "a.jsonl", [row]), device="cpu")
    assert task.objective.value() == pytest.approx(task.objective.replace(model=model).value())
    trainable = {name for name, p in task.objective.model.named_parameters() if p.requires_grad}
    assert trainable == {name for name, p in model.named_parameters() if p.requires_grad}


def test_a_layer_that_neither_the_base_nor_the_adapter_stores_is_refused(tmp_path):
    save_model(tmp_path / "base", "masked")
    model = transformers.BertForSequenceClassification.from_pretrained(tmp_path / "base")
    peft.get_peft_model(model, create_lora_config("SEQ_CLS")).save_pretrained(tmp_path / "adapter")
    with pytest.raises(talweg.InputError, match=r"'bert\.pooler.*so does the adapter"):
        load_task(tmp_path / "adapter", write_rows(tmp_path / "a.jsonl", [{"text": "a"}]))


def test_rank_gives_the_loss_of_a_stacked_average_beside_its_inputs(tmp_path):
    model = type(save_model(tmp_path, "causal")).from_pretrained(tmp_path)
    save_checkpoints(peft.get_peft_model(model, create_lora_config("CAUSAL_LM")), tmp_path / "out")
    data, paths = write_rows(tmp_path / "a.jsonl", [CHAT]), [tmp_path / "out/checkpoint-1"]
    paths.append(talweg.average_checkpoints(tmp_path / "out", tmp_path / "mean").path)
    candidates = run_command("rank", *paths, "--data", data, "--steps", 0)["candidates"]
    expected = sorted(load_task(path, data).objective.value() for path in paths)
    assert [candidate["loss"] for candidate in candidates] == pytest.approx(expected)


def test_advise_can_split_the_data_of_a_model_with_a_balancing_loss(tmp_path):
    config = transformers.MixtralConfig(
        **SIZES, num_key_value_heads=1, num_local_experts=2, output_router_logits=True
    )
    torch.manual_seed(0)
    save_checkpoints(transformers.MixtralForCausalLM(config), tmp_path)
    create_tokenizer().save_pretrained(tmp_path)
    data = write_rows(tmp_path / "a.jsonl", [{"text": f"a {w} c"} for w in "abcdefgh" * 2])
    assert run_command("advise", tmp_path, "--data", data, "--no-explain")["examples"] == [6, 2]


def test_a_speech_model_is_refused(tmp_path):
    config = transformers.WhisperConfig(encoder_layers=0, decoder_layers=0)
    with torch.device("meta"):
        model = transformers.WhisperForConditionalGeneration(config)
    with pytest.raises(talweg.InputError, match="takes input_features, not text"):
        load_task(model, write_rows(tmp_path / "a.jsonl", [CHAT]))


def test_advise_explains_an_average_of_prompt_adapters(tmp_path):
    model = type(save_model(tmp_path, "causal")).from_pretrained(tmp_path)
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    save_checkpoints(peft.get_peft_model(model, config), tmp_path / "out")
    rows = [{"prompt": "a", "completion": word} for word in "abcdefgh"]
    advice = run_command(
        "advise", tmp_path / "out", "--data", write_rows(tmp_path / "a.jsonl", rows)
    )
    assert advice["explanation"]["holds"] and advice["explanation"]["predicted"] != 0
