"""`--data` in each format and for each task, with the default sample. A usual file has 10,000 rows.

An image directory has a fiftieth as many images.
"""

from functools import partial
from pathlib import Path

import pandas as pd
import torch
import transformers
from PIL import Image

from benchmarks.interfaces.common import (
    Jobs,
    create_chat_row,
    create_command_job,
    create_language_model,
    create_text,
    save_with_tokenizer,
)
from talweg.tasks import load_task

SIZES, UNIT = (200, 100_000), "rows"
_DISTINCT_ROW_COUNT, _ROWS_PER_IMAGE = 200, 50


def write_models() -> None:
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    electra = transformers.ElectraConfig(embedding_size=16, num_attention_heads=2, **sizes)
    widths = dict.fromkeys(("d_model", "encoder_ffn_dim", "decoder_ffn_dim"), 16)
    pegasus = transformers.PegasusConfig(
        vocab_size=32, encoder_layers=1, decoder_layers=1, **widths
    )
    for step in range(3):
        torch.manual_seed(0)
        model = create_language_model(16, 32)
        model.get_output_embeddings().weight.data *= 1 + step / 10
        save_with_tokenizer(model, f"causal/checkpoint-{step}")
    save_with_tokenizer(transformers.ElectraForMaskedLM(electra), "masked")
    save_with_tokenizer(transformers.ElectraForSequenceClassification(electra), "classifier")
    save_with_tokenizer(transformers.PegasusForConditionalGeneration(pegasus), "seq2seq")
    regnet = transformers.RegNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    transformers.RegNetForImageClassification(regnet).save_pretrained("vision")
    transformers.ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained("vision")


def write_data(row_count: int) -> None:
    seeds, repeats = range(_DISTINCT_ROW_COUNT), row_count // _DISTINCT_ROW_COUNT
    texts = [create_text(5 + seed % 60, seed) for seed in seeds] * repeats
    frame = pd.DataFrame(
        {"text": texts, "summary": texts[::-1], "label": [0, 1] * (row_count // 2)}
    )
    frame.to_json("a.jsonl", orient="records", lines=True)
    frame.to_json("a.json", orient="records")
    frame.to_csv("a.csv")
    frame.to_csv("a.tsv", sep="\t")
    frame.to_parquet("a.parquet")
    Path("a.txt").write_text("\n".join(texts))
    chats = pd.DataFrame(list(map(create_chat_row, seeds)) * repeats)
    chats.to_json("chat.jsonl", orient="records", lines=True)
    for index in range(row_count // _ROWS_PER_IMAGE):
        (directory := Path("images", "ab"[index % 2])).mkdir(parents=True, exist_ok=True)
        Image.effect_noise((64, 48), 50).save(directory / f"{index}.jpg")


def create_jobs(row_count: int) -> Jobs:
    write_models()
    write_data(row_count)
    jobs: Jobs = {"`pandas.read_json`": partial(pd.read_json, "a.jsonl", lines=True)}
    for suffix in "jsonl", "json", "csv", "tsv", "parquet":
        jobs[f"`load_task`, .{suffix}"] = partial(load_task, "classifier", f"a.{suffix}")
    for name, arguments in {
        "chat": "causal/checkpoint-0 --data chat.jsonl",
        "plain text": "causal/checkpoint-0 --data a.txt --max-length 64",
        "masked": "masked --data a.jsonl",
        "classification": "classifier --data a.jsonl",
        "sequence to sequence": "seq2seq --data a.jsonl",
        "images": "vision --data images",
    }.items():
        jobs[f"`talweg rank --steps 0`, {name}"] = create_command_job(f"rank --steps 0 {arguments}")
    jobs["`talweg advise`, chat"] = create_command_job(
        "advise causal --data chat.jsonl --no-explain"
    )
    return jobs
