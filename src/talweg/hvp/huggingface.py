"""Selecting a twice-differentiable attention implementation in a Transformers model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from talweg._patching import patch_attribute

# Unlike the `_attn_implementation` property, this attribute leaves sub-configurations unchanged.
_ATTRIBUTE = "_attn_implementation_internal"


def _find_replacements(model: nn.Module, prefer_sdpa: bool) -> Iterator[tuple[Any, str]]:
    for module in model.modules():
        config = vars(module).get("config")
        if config is None or not hasattr(type(module), "_supports_sdpa"):
            continue
        current = getattr(config, _ATTRIBUTE, None)
        can_use_sdpa = type(module)._supports_sdpa and not getattr(config, "output_attentions", 0)  # type: ignore[attr-defined]
        replacement = "sdpa" if prefer_sdpa and can_use_sdpa else "eager"
        if current not in (None, "sdpa", replacement):
            yield config, replacement


def has_replaceable_attention(model: nn.Module) -> bool:
    return any(name == "sdpa" for _, name in _find_replacements(model, True))


@contextmanager
def use_differentiable_attention(model: nn.Module, prefer_sdpa: bool) -> Iterator[None]:
    """Flash and flex attention become "eager", or with `prefer_sdpa` "sdpa", as "eager" does too.

    "sdpa" lacks some features, such as soft-capping, so its result must be validated.
    """
    with ExitStack() as stack:
        for config, name in list(_find_replacements(model, prefer_sdpa)):
            stack.enter_context(patch_attribute(config, _ATTRIBUTE, name))
        yield
