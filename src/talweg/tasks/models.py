"""Loading a Transformers, timm or PEFT model and its processor, without running its code."""

import enum
import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from talweg.errors import InputError
from talweg.storage.checkpoints import open_checkpoint
from talweg.storage.checkpoints.adapters import PEFT_PREFIX
from talweg.storage.checkpoints.names import format_names

Shapes = dict[str, tuple[int, ...]]


class ModelKind(enum.Enum):
    CAUSAL = "causal language model"
    MASKED = "masked language model"
    CLASSIFIER = "sequence classifier"
    SEQUENCE_TO_SEQUENCE = "sequence-to-sequence model"
    IMAGE = "image classifier"


_AUTO_CLASS_NAMES = {
    ModelKind.CAUSAL: "AutoModelForCausalLM",
    ModelKind.MASKED: "AutoModelForMaskedLM",
    ModelKind.CLASSIFIER: "AutoModelForSequenceClassification",
    ModelKind.SEQUENCE_TO_SEQUENCE: "AutoModelForSeq2SeqLM",
    ModelKind.IMAGE: "AutoModelForImageClassification",
}
_PEFT_ARCHITECTURES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
}
_GENERATOR_SUFFIXES = ("CausalLM", "LMHeadModel", "ConditionalGeneration", "MTModel", "Seq2SeqLM")
_HEAD_WEIGHT = re.compile(
    r"(timm_model\.)?"
    r"(classifier(\.out_proj|\.1)?|classification_head\.out_proj|score|fc|head(\.fc)?)\.weight"
)
_TASK_ADVICE = "Write the objective as a function, and pass --task FILE.py:FUNC."
_CONFIG_FILE, _ADAPTER_FILE = "config.json", "adapter_config.json"
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
_IMAGE_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def get_base_model(model: Any) -> Any:
    """Return the model inside a PEFT wrapper."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def is_timm_model(model: Any) -> bool:
    return hasattr(model, "pretrained_cfg")


def is_model_directory(path: Path) -> bool:
    return (path / _CONFIG_FILE).is_file() or (path / _ADAPTER_FILE).is_file()


def get_model_kind(model: nn.Module) -> ModelKind:
    base_model = get_base_model(model)
    if is_timm_model(base_model):
        return ModelKind.IMAGE
    names = [base.__name__ for base in type(base_model).__mro__]
    kind = _classify_architecture(names, getattr(base_model, "config", None))
    if kind is not ModelKind.IMAGE and (name := base_model.main_input_name) != "input_ids":
        raise InputError(f"A {names[0]} takes {name}, not text. {_TASK_ADVICE}")
    return kind


def get_class_names(config: Any) -> dict[int, str]:
    """Return the class names, or {} if the configuration has only the generated ones."""
    names = {int(index): str(name) for index, name in config.id2label.items()}
    return {} if all(name == f"LABEL_{index}" for index, name in names.items()) else names


def _classify_architecture(names: list[str], config: Any) -> ModelKind:
    for name in names:
        if name.endswith("ForMaskedLM"):
            return ModelKind.MASKED
        if name.endswith("ForSequenceClassification"):
            return ModelKind.CLASSIFIER
        if name.endswith("ForImageClassification"):
            return ModelKind.IMAGE
        if name.endswith(_GENERATOR_SUFFIXES) and config is not None:
            return ModelKind.SEQUENCE_TO_SEQUENCE if config.is_encoder_decoder else ModelKind.CAUSAL
    raise InputError(f"No loss is known for a {names[0]}. {_TASK_ADVICE}")


def load_model(
    source: str, base_source: str | None, device: torch.device, dtype: torch.dtype | None
) -> nn.Module:
    """Load from a directory or the Hub. `base_source` overrides an adapter's base model."""
    if (adapter := _read_config(source, _ADAPTER_FILE)) is None:
        model = _load_full_model(source, device, dtype)
    else:
        model = _load_adapter(source, adapter, base_source, device, dtype)
    return model.to(device).eval()


def _read_config(source: str, name: str) -> dict[str, Any] | None:
    from transformers.utils.hub import cached_file

    try:
        path = cached_file(source, name, _raise_exceptions_for_missing_entries=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"{source} is not a directory, and cannot be fetched from the Hugging Face Hub "
            f"({str(error).splitlines()[0]}). Name the model with --model."
        ) from None
    try:
        return None if path is None else json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not JSON: {error}") from None


def _load_full_model(
    source: str,
    device: torch.device,
    dtype: torch.dtype | None,
    architecture: str | None = None,
    adapter_shapes: Shapes | None = None,
) -> Any:
    """`architecture` and `adapter_shapes` describe the head that an adapter will fill in."""
    import transformers

    shapes = adapter_shapes or {}
    class_count = next((s[0] for name, s in shapes.items() if _HEAD_WEIGHT.fullmatch(name)), None)
    if (settings := _read_config(source, _CONFIG_FILE)) is None:
        raise InputError(f"{source} has no {_CONFIG_FILE}. Name the model with --model.")
    if "architecture" in settings and not (architecture or settings.get("architectures")):
        import timm

        name = f"local-dir:{source}" if Path(source).is_dir() else f"hf-hub:{source}"
        return timm.create_model(name, pretrained=True, num_classes=class_count).to(dtype)
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    except ValueError as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"Transformers cannot load {source}: {reason} Use --task.") from None
    name = architecture or (config.architectures or [f"{config.model_type} model with no head"])[0]
    kind = _classify_architecture([name], config)
    model_class = getattr(transformers, name, None) or getattr(
        transformers, _AUTO_CLASS_NAMES[kind]
    )
    has_new_head = class_count not in (None, config.num_labels)
    if has_new_head:
        config.num_labels = class_count
    if dtype is None and device.type == "cpu" and config.dtype != torch.float64:
        # Half precision is slow on a CPU, and would round away the differences between averages.
        dtype = torch.float32
    model, report = model_class.from_pretrained(
        source,
        config=config,
        dtype=dtype or "auto",
        ignore_mismatched_sizes=has_new_head,
        output_loading_info=True,
    )
    if missing := sorted(set(report["missing_keys"]) - shapes.keys()):
        raise InputError(
            f"{source} lacks the weights {format_names(missing)} of a {name}"
            + (", and so does the adapter. Train it with modules_to_save." if shapes else ".")
        )
    model.config.get_text_config().use_cache = False
    return model


def _load_adapter(
    source: str,
    adapter: dict[str, Any],
    base_source: str | None,
    device: torch.device,
    dtype: torch.dtype | None,
) -> Any:
    import peft

    if not (base_source := base_source or adapter.get("base_model_name_or_path")):
        raise InputError(f"The adapter {source} does not name its base model. Pass --model.")
    mapping = adapter.get("auto_mapping") or {}
    architecture = _PEFT_ARCHITECTURES.get(adapter.get("task_type") or "")
    if architecture is None and mapping.get("parent_library", "").startswith("transformers"):
        architecture = mapping["base_model_class"]
    shapes = _read_adapter_shapes(source)
    model = _load_full_model(base_source, device, dtype, architecture, shapes)
    if not is_timm_model(model):
        # A fine-tuning script may save its class names and padding token beside the adapter.
        saved = _read_config(source, _CONFIG_FILE) or {}
        for name in saved.keys() & {"id2label", "problem_type", "pad_token_id"}:
            setattr(model.config, name, saved[name])
        if get_model_kind(model) is not ModelKind.IMAGE:
            _fit_embeddings(model, shapes)
    # PEFT refuses to load a prompt-learning adapter as trainable, and curvature needs gradients.
    is_prompt = "num_virtual_tokens" in adapter
    model = peft.PeftModel.from_pretrained(
        model, source, is_trainable=not is_prompt, torch_device="cpu"
    )
    if is_prompt:
        model.prompt_encoder.requires_grad_()
    return model


def _read_adapter_shapes(source: str) -> Shapes:
    from transformers.utils.hub import cached_file

    path = source if Path(source).is_dir() else cached_file(source, "adapter_model.safetensors")
    tensors = open_checkpoint(Path(str(path))).tensors
    return {name.removeprefix(PEFT_PREFIX): tuple(t.shape) for name, t in tensors.items()}


def _fit_embeddings(model: Any, shapes: Shapes) -> None:
    """An adapter that added tokens holds the resized embedding matrix."""
    embedding = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is embedding)
    for suffix in ("weight", "base_layer.weight"):
        shape = shapes.get(f"{name}.{suffix}")
        if shape is not None and shape[0] != len(model.get_input_embeddings().weight):
            model.resize_token_embeddings(shape[0], mean_resizing=False)


def load_processor(model: nn.Module, source: str | None, base_source: str | None) -> Any:
    """Return the tokenizer or image processor from `source`, its parent, or the base model's."""
    base_model = get_base_model(model)
    if is_timm_model(base_model):
        from timm.data.config import resolve_model_data_config
        from timm.data.transforms_factory import create_transform

        return create_transform(**resolve_model_data_config(base_model))
    import transformers

    is_image = get_model_kind(model) is ModelKind.IMAGE
    auto_class: Any = transformers.AutoImageProcessor if is_image else transformers.AutoTokenizer
    names: tuple[str, ...] = _IMAGE_PROCESSOR_FILES if is_image else _TOKENIZER_FILES
    if base_model.config.model_type == "timm_wrapper":
        names = (_CONFIG_FILE,)
    for candidate in _list_processor_sources(source, base_source, base_model.name_or_path):
        # Given a directory without these files, Transformers creates an empty tokenizer.
        if any(_read_config(candidate, name) is not None for name in names):
            return auto_class.from_pretrained(candidate, trust_remote_code=False)
    raise InputError(
        f"Neither {source or 'the model'} nor the directory above it has "
        f"{'an image processor' if is_image else 'a tokenizer'}. Save the one that the model was "
        "trained with there, or name the pretrained model with --model."
    )


def _list_processor_sources(*sources: str | None) -> list[str]:
    candidates = []
    for source in filter(None, sources):
        candidates.append(source)
        if Path(source).is_dir():
            candidates.append(str(Path(source).absolute().parent))
    return candidates
