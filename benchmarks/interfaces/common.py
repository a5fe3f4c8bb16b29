"""The tokenizer, language model and command runner that the groups share."""

import random
from collections.abc import Callable

import transformers
from typer.testing import CliRunner

from talweg.cli.app import app
from tests.tasks.tiny_models import create_conversation, create_tokenizer

Jobs = dict[str, Callable[[], object]]


def create_language_model(width: int, vocabulary_size: int) -> transformers.GPTNeoXForCausalLM:
    config = transformers.GPTNeoXConfig(
        vocab_size=vocabulary_size,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=8192,
        use_cache=False,
    )
    return transformers.GPTNeoXForCausalLM(config)


def save_with_tokenizer(model: transformers.PreTrainedModel, directory: str) -> None:
    model.save_pretrained(directory)
    create_tokenizer().save_pretrained(directory)


def create_text(word_count: int, seed: int) -> str:
    return " ".join(random.Random(seed).choices("abcdefgh", k=word_count))


def create_chat_row(seed: int) -> dict[str, object]:
    turns = create_text(5 + seed % 20, seed), create_text(5 + seed % 13, -seed)
    return {"messages": create_conversation(*turns)}


def create_command_job(line: str) -> Callable[[], None]:
    """Run `talweg LINE` in this process. Start-up is the same for every size, and timed apart."""

    def run_command() -> None:
        result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        if result.exit_code:
            raise RuntimeError(f"talweg {line} failed: {result.output}")

    return run_command
