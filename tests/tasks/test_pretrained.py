"""Each task's loss against the Trainer's evaluation of a pretrained model."""

import pytest
import torch
import transformers

from talweg.tasks import load_task
from tests.tasks.test_images import write_images
from tests.tasks.tiny_models import create_conversation, write_rows


def evaluate_with_trainer(tmp_path, model, examples, collator):
    """One batch, because the Trainer weights the batches by examples and not by tokens."""
    arguments = transformers.TrainingArguments(
        tmp_path / "trainer", use_cpu=True, report_to=[], disable_tqdm=True
    )
    trainer = transformers.Trainer(model, arguments, data_collator=collator)
    return pytest.approx(trainer.evaluate(examples)["eval_loss"], rel=1e-4)


def test_chat_on_smollm2(tmp_path):
    turns = [("Capital of France?", "Paris.", "And Peru?", "It is Lima."), ("Hi", "Hello there!")]
    path = write_rows(tmp_path / "a.jsonl", [{"messages": create_conversation(*t)} for t in turns])
    task = load_task("HuggingFaceTB/SmolLM2-135M-Instruct", path, device="cpu")
    tokenizer, examples = task.processor, []
    system = "system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
    for contents in turns:
        pieces = [(f"<|im_start|>{system}<|im_end|>\n", False)]
        for question, answer in zip(contents[::2], contents[1::2], strict=True):
            prompt = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
            pieces += [(prompt, False), (f"{answer}<|im_end|>", True), ("\n", False)]
        tokens = [(t, is_scored) for text, is_scored in pieces for t in tokenizer.encode(text)]
        labels = [token if is_scored else -100 for token, is_scored in tokens]
        examples.append({"input_ids": [token for token, _ in tokens], "labels": labels})
    actual, collator = task.objective.value(), transformers.DataCollatorForSeq2Seq(tokenizer)
    assert actual == evaluate_with_trainer(tmp_path, task.objective.model, examples, collator)


def test_classification_on_distilbert(tmp_path):
    rows = [("A fine film.", "POSITIVE", 1), ("Dull, and far too long.", "positive", 1)]
    rows.append(("Bad.", "NEGATIVE", 0))
    lines = [f'{i},"{text}",{name}' for i, (text, name, _) in enumerate(rows)]
    (path := tmp_path / "a.csv").write_text("\n".join(["idx,sentence,label", *lines]))
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    task, hits = load_task(name, path, device="cpu"), []
    actual = task.objective.value(lambda e: hits.append(task.metric(e.output, e.target)))
    examples = [{**task.processor(text), "label": label} for text, _, label in rows]
    collator = transformers.DataCollatorWithPadding(task.processor)
    assert actual == evaluate_with_trainer(tmp_path, task.objective.model, examples, collator)
    assert torch.cat(hits).mean().item() == pytest.approx(2 / 3)


def test_sequence_to_sequence_on_t5(tmp_path):
    pairs = [
        ("Good morning.", "Guten Morgen."),
        ("The house is small.", "Das Haus ist sehr klein."),
    ]
    rows = [{"source": f"translate English to German: {a}", "target": b} for a, b in pairs]
    task = load_task("google-t5/t5-small", write_rows(tmp_path / "a.jsonl", rows), device="cpu")
    examples = [task.processor(row["source"], text_target=row["target"]) for row in rows]
    actual, collator = task.objective.value(), transformers.DataCollatorForSeq2Seq(task.processor)
    assert actual == evaluate_with_trainer(tmp_path, task.objective.model, examples, collator)


def test_images_on_a_timm_resnet(tmp_path):
    name, images = "timm/resnet18.a1_in1k", write_images(tmp_path, ["n01443537", "n02085620"])
    actual = load_task(name, tmp_path, device="cpu").objective.value()
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    pixels = transformers.AutoImageProcessor.from_pretrained(name)(images)["pixel_values"]
    examples = [{"pixel_values": p, "label": y} for p, y in zip(pixels, (1, 151), strict=True)]
    assert actual == evaluate_with_trainer(tmp_path, model, examples, None)
