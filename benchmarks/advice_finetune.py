"""Fine-tune SmolLM2-135M-Instruct to paraphrase, and save ten checkpoints for `talweg advise`.

The conversations are the short paraphrase pairs of MRPC (Dolan and Brockett, 2005). Training uses
its training set, and held_out.jsonl is taken from its test set.
"""

import argparse
import json
import random
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHECKPOINT_COUNT = 10
MAX_WORDS_PER_PAIR = 36
IGNORE_INDEX = -100

Conversation = list[dict[str, str]]


def read_conversations(path: Path) -> list[Conversation]:
    """Return the short paraphrase pairs of an MRPC file as conversations, in a seeded order."""
    rows = [line.split("\t") for line in path.read_text("utf-8-sig").splitlines()[1:]]
    conversations = [
        [
            {"role": "system", "content": "Paraphrase."},
            {"role": "user", "content": source},
            {"role": "assistant", "content": target},
        ]
        for label, _, _, source, target in rows
        if label == "1" and len(f"{source} {target}".split()) <= MAX_WORDS_PER_PAIR
    ]
    random.Random(0).shuffle(conversations)
    return conversations


def encode_conversation(tokenizer, messages: Conversation) -> dict[str, list[int]]:
    """Return token ids, with labels on the assistant's reply and its end-of-turn token only."""
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
    reply = [*tokenizer(messages[-1]["content"])["input_ids"], tokenizer.eos_token_id]
    return {"input_ids": prompt + reply, "labels": [IGNORE_INDEX] * len(prompt) + reply}


def collate_examples(examples: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    input_ids, labels = (
        pad_sequence([torch.tensor(e[key]) for e in examples], True, IGNORE_INDEX)
        for key in ("input_ids", "labels")
    )
    attention_mask = (input_ids != IGNORE_INDEX).long()
    return {"input_ids": input_ids.clamp(0), "attention_mask": attention_mask, "labels": labels}


def fine_tune(conversations: list[Conversation], options: argparse.Namespace) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
    arguments = TrainingArguments(
        output_dir=str(options.directory / "out"),
        max_steps=options.steps,
        per_device_train_batch_size=options.batch_size,
        learning_rate=options.learning_rate,
        lr_scheduler_type="constant",
        save_steps=options.steps // CHECKPOINT_COUNT,
        logging_steps=options.steps // CHECKPOINT_COUNT,
        save_only_model=True,
        report_to=[],
    )
    Trainer(
        AutoModelForCausalLM.from_pretrained(MODEL_NAME, dtype=torch.float32),
        arguments,
        data_collator=collate_examples,
        train_dataset=[encode_conversation(tokenizer, messages) for messages in conversations],
        processing_class=tokenizer,
    ).train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mrpc", type=Path, help="a directory with MRPC's train.tsv and test.tsv")
    parser.add_argument("directory", type=Path, help="receives out/ and held_out.jsonl")
    parser.add_argument("--held-out", type=int, default=64, help="the number of conversations")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    options = parser.parse_args()
    options.directory.mkdir(parents=True, exist_ok=True)
    held_out = read_conversations(options.mrpc / "test.tsv")[: options.held_out]
    lines = (json.dumps({"messages": messages}) + "\n" for messages in held_out)
    (options.directory / "held_out.jsonl").write_text("".join(lines), "utf-8")
    fine_tune(read_conversations(options.mrpc / "train.tsv"), options)


if __name__ == "__main__":
    main()
