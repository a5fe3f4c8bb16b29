"""The solvers on one sequence through a one-layer GPT-NeoX. A usual length is 256 tokens."""

from functools import partial
from pathlib import Path

import torch

import talweg
from benchmarks.interfaces.common import (
    Jobs,
    create_command_job,
    create_language_model,
    create_text,
    save_with_tokenizer,
)
from talweg.tasks import load_task
from tests.tasks.tiny_models import write_rows

SIZES, UNIT = (64, 2560), "tokens"


def create_jobs(token_count: int) -> Jobs:
    save_with_tokenizer(create_language_model(32, 1000), "model")
    write_rows(Path("text.jsonl"), [{"text": create_text(token_count, 0)}])
    objective = load_task("model", "text.jsonl").objective
    model, (batch,), hessian = (
        objective.model,
        objective.batches,
        partial(talweg.Hessian, objective),
    )
    vector = torch.randn(hessian().shape[0])
    return {
        "One gradient": lambda: torch.autograd.grad(model(**batch).loss, list(model.parameters())),
        "`H @ v`, with set-up": lambda: hessian() @ vector,
        "The same in bfloat16": lambda: hessian(precision="bfloat16") @ vector,
        "The same by finite differences": lambda: hessian(method="finite_difference") @ vector,
        "The same for `GaussNewton`": lambda: talweg.GaussNewton(objective) @ vector,
        "`eigenpairs`, top 1": lambda: talweg.eigenpairs(hessian()),
        "`trace`, to 10%": lambda: talweg.trace(hessian(), tolerance=0.1),
        "`density`, 2 × 10 steps": lambda: talweg.density(hessian(), steps=10, probes=2),
        "`spectrum`, 10 steps": lambda: talweg.spectrum(hessian(), 10),
        "`talweg spectrum`, 10 steps": create_command_job(
            "spectrum model --data text.jsonl --steps 10"
        ),
        "`talweg rank`, 10 steps": create_command_job("rank model --data text.jsonl --steps 10"),
    }
