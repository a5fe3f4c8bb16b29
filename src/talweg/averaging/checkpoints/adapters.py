"""Which adapters have a mean that equals the mean of their merged weights.

LoRA does, at a higher rank. So does any method whose merged weight is an affine function of its
parameters. For the others, the mean of the parameters is a different model.
"""

import re
from collections.abc import Collection, Mapping, Sequence

from talweg.averaging.checkpoints.history import TensorHistory
from talweg.errors import InputError
from talweg.storage.checkpoints import Checkpoint
from talweg.storage.checkpoints.adapters import PEFT_PREFIX, AdapterConfig

# The trained parameter of each affine method. The tests compare every one with PEFT's own merge.
AFFINE_METHODS = {
    "BEFT": "beft_bias",
    "C3A": "c3a_kernel",
    "FOURIERFT": "fourierft_spectrum",
    "IA3": "ia3_l",
    "LN_TUNING": "ln_tuning_layers",
    "MISS": "miss_block",
    "PACA": "paca_delta",
    "SHIRA": "shira_weight",
    "TINYLORA": "tinylora_v",
    "TRAINABLE_TOKENS": "trainable_tokens_delta",
    "WAVEFT": "waveft_spectrum",
}
# These store input embeddings or cached activations, and have no weights to merge.
_PROMPT_METHODS = ("PROMPT_TUNING", "PREFIX_TUNING", "P_TUNING", "CPT", "CARTRIDGE")
# Any other initialisation also changes the base weights, in a way that depends on the rank.
_BASE_PRESERVING_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal", "nora", "mica")
# PEFT enables each variant of LoRA with such a field, so a new variant is refused by default.
_LORA_VARIANT_FIELD = re.compile(
    r"use_(?!rslora$).*|(?!(eva|megatron|runtime|loftq|corda|astra|lora_ga)_config).*_config"
    r"|lora_bias|target_parameters"
)
# LoRA's factors are combined with each adapter's own scale, and the rest affects only training.
_LORA_SHARED_FIELDS = ("layer_replication", "trainable_token_indices", "alora_invocation_tokens")
_UNCOMPARED_FIELD = re.compile(
    r"base_model_name_or_path|peft_version|inference_mode|revision|auto_mapping|.*dropout"
    r"|.*modules.*"
)
_NONLINEAR_TENSOR = re.compile(
    r"(?<![^.])(lora_|hada_|lokr_|b?oft_|dora_scale|vera_lambda|monteclora)"
)
_MERGE_HINT = "Merge each adapter into its model, and average the merged models."


def check_adapter_configs(checkpoints: Sequence[Checkpoint]) -> None:
    """Raise unless the adapters use one method that has an exact mean."""
    newest = checkpoints[-1]
    expected = newest.adapter or {}
    for checkpoint in checkpoints:
        config = checkpoint.adapter or {}
        if config and (field := _find_unsupported_field(config)):
            raise InputError(
                f"{checkpoint.name} has {field} = {config[field]!r}, so no such adapter equals "
                f"the mean of the merged weights. {_MERGE_HINT}"
            )
        if expected.get("peft_type") == "LORA":
            fields = list(_LORA_SHARED_FIELDS)
        else:
            fields = [f for f in expected if f in config and not _UNCOMPARED_FIELD.fullmatch(f)]
        for field in "peft_type", *fields:
            if config.get(field) != expected.get(field):
                raise InputError(
                    f"{newest.name} has {field} = {expected.get(field)!r}, but {checkpoint.name} "
                    f"has {config.get(field)!r}. {_MERGE_HINT}"
                )


def _find_unsupported_field(config: AdapterConfig) -> str | None:
    if config["peft_type"] != "LORA":
        return None if config["peft_type"] in (*AFFINE_METHODS, *_PROMPT_METHODS) else "peft_type"
    if config.get("init_lora_weights", True) not in _BASE_PRESERVING_INITIALIZATIONS:
        return "init_lora_weights"
    return next(
        (f for f, value in config.items() if value and _LORA_VARIANT_FIELD.fullmatch(f)), None
    )


def check_adapter_tensors(
    histories: Mapping[str, TensorHistory], lora_names: Collection[str]
) -> None:
    """Raise if an adapter's tensor changes and is neither a LoRA factor nor affine.

    This needs no configuration, so it also covers full checkpoints and LyCORIS files.
    """
    adapted_layers = {
        name.partition(".base_layer.")[0] for name in histories if ".base_layer." in name
    }
    affine_prefixes = tuple(name.partition("_")[0] + "_" for name in AFFINE_METHODS.values())
    for name, history in histories.items():
        parts = name.split(".")
        if name in lora_names or any(part in AFFINE_METHODS.values() for part in parts):
            continue
        # Other networks have a `base_layer` too, but neither PEFT's prefix nor an adapter's name.
        is_peft_tensor = (PEFT_PREFIX in name or "default" in parts) and "base_layer" not in parts
        is_in_adapted_layer = is_peft_tensor and any(
            ".".join(parts[:length]) in adapted_layers for length in range(1, len(parts))
        )
        # An affine method's other tensors are its indices or projections.
        is_affine_state = any(
            part.startswith(affine_prefixes) and part.endswith(("_indices", "_A", "_B", "_P"))
            for part in parts
        )
        is_dora = "lora_magnitude_vector" in parts or "dora_scale" in parts
        is_nonlinear = is_in_adapted_layer or is_affine_state or _NONLINEAR_TENSOR.search(name)
        if is_dora or (is_nonlinear and not history.is_constant()):
            raise InputError(
                f"{history.sources[-1]} has the adapter tensor {name!r}, whose mean does not give "
                f"the mean of the merged weights. {_MERGE_HINT}"
            )
