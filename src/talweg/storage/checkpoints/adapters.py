"""PEFT adapters: their configuration, and the names of LoRA's factors."""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from talweg.errors import InputError
from talweg.storage.checkpoints.base import read_json_object

ADAPTER_CONFIG = "adapter_config.json"
PEFT_PREFIX = "base_model.model."

AdapterConfig = dict[str, Any]

_DOWN_FACTOR_NAME = re.compile(
    r"(.*?)\.?(?<![^.])(lora_A|lora_embedding_A|lora_down|lora\.down)((\..*)?)"
)


@dataclass(frozen=True)
class LoraLayer:
    """The names of one layer's factors. Its weight changes by scale · up · down."""

    name: str
    down: str
    up: str


def find_lora_layers(names: Collection[str]) -> Iterator[LoraLayer]:
    for name in names:
        if "lora" in name and (match := _DOWN_FACTOR_NAME.fullmatch(name)):
            up_attribute = match[2].replace("A", "B").replace("down", "up")
            if (up := name[: match.start(2)] + up_attribute + match[3]) in names:
                yield LoraLayer(match[1], name, up)


def read_adapter_config(path: Path) -> AdapterConfig:
    config = read_json_object(path, "peft_type")
    if config["peft_type"] == "LORA":
        alpha, patterns = config.get("lora_alpha"), config.get("alpha_pattern") or {}
        alphas: list[Any] = (
            [alpha, *patterns.values()] if isinstance(patterns, dict) else [patterns]
        )
        for value in alphas:
            if type(value) not in (int, float) or not 0 < value < math.inf:
                raise InputError(
                    f"{path} is damaged: lora_alpha and alpha_pattern must hold positive numbers, "
                    f"got {value!r}."
                )
    return config


def compute_lora_scale(config: AdapterConfig, layer_name: str, rank: int) -> float:
    name = layer_name.removeprefix(PEFT_PREFIX)
    patterns = (config.get("alpha_pattern") or {}).items()
    overrides = (alpha for pattern, alpha in patterns if re.match(rf"(.*\.)?({pattern})$", name))
    return next(overrides, config["lora_alpha"]) / compute_alpha_divisor(config, rank)


def compute_alpha_divisor(config: AdapterConfig, rank: int) -> float:
    return math.sqrt(rank) if config.get("use_rslora") else rank
