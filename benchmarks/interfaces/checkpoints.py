"""Checkpoints, adapters and snapshots of a GPT-NeoX with 0.7M parameters. A usual run keeps ten."""

from functools import partial
from pathlib import Path

import peft
import torch
from safetensors.torch import load_file

import talweg
from benchmarks.interfaces.common import (
    Jobs,
    create_chat_row,
    create_command_job,
    create_language_model,
    save_with_tokenizer,
)
from talweg.tasks import load_task
from tests.tasks.tiny_models import write_rows

SIZES, UNIT = (4, 100), "checkpoints"
CONVERSATION_COUNT = 16


def perturb_trainable(model: torch.nn.Module) -> None:
    for parameter in filter(lambda p: p.requires_grad, model.parameters()):
        parameter.data += 1e-3 * torch.randn_like(parameter)


def write_inputs(count: int) -> None:
    save_with_tokenizer(model := create_language_model(128, 2000), "base")
    write_rows(Path("chat.jsonl"), list(map(create_chat_row, range(CONVERSATION_COUNT))))
    averager = talweg.Averager(model, talweg.PowerEMA(), snapshot_directory="ema", snapshot_every=1)
    for step in range(count):
        perturb_trainable(model)
        averager.step()
        model.save_pretrained(f"run/checkpoint-{step}")
    adapter = peft.get_peft_model(type(model).from_pretrained("base"), peft.LoraConfig(r=8))
    for step in range(count):
        perturb_trainable(adapter)
        adapter.save_pretrained(f"lora/checkpoint-{step}")


def create_jobs(count: int) -> Jobs:
    write_inputs(count)
    objective = load_task("base", "chat.jsonl").objective
    average, data = (
        partial(talweg.average_checkpoints, force=True),
        "--data chat.jsonl --model base",
    )

    def evaluate_checkpoints() -> None:
        for path in Path("run").glob("*/model.safetensors"):
            objective.model.load_state_dict(load_file(path), strict=False)
            with torch.no_grad():
                objective.forward(objective.model, objective.batches[0])

    commands = {
        "`talweg average`": "average run --out mean --force",
        "`talweg average --lora-rank`": "average lora --lora-rank 8 --out adapter --force",
        "`talweg average --relative-std`": "average ema --relative-std 0.07 --out ema.pt --force",
        "`talweg advise --no-explain`": f"advise run --no-explain {data}",
        "The same on adapters": f"advise lora --no-explain {data}",
        "The same on snapshots": f"advise ema {data}",
        "`talweg rank --steps 0`": f"rank run --steps 0 {data}",
    }
    return {
        "Load and evaluate each": evaluate_checkpoints,
        "`average_checkpoints`": partial(average, "run", "mean"),
        "`average_checkpoints(lora_rank=)`": partial(average, "lora", "adapter", lora_rank=8),
        "`reconstruct_ema`": partial(talweg.reconstruct_ema, "ema", 0.07, out="ema.pt", force=True),
        "`advise`, with the explanation": partial(talweg.advise, objective, "run"),
        "`advise` on snapshots": partial(talweg.advise, objective, "ema"),
    } | {name: create_command_job(line) for name, line in commands.items()}
