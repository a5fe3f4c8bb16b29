"""Names of weights: the prefixes that wrappers add, and the conventional keys of state dicts."""

import re
from collections.abc import Iterable, Sequence

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
CONVENTIONAL_KEYS = (
    "state_dict",
    "model",
    "model_state_dict",
    "model_state",
    "module",
    "net",
    "network",
)


def map_unwrapped_names(names: Iterable[str]) -> dict[str, str]:
    """Map each name in the bare model to its name under DDP, `torch.compile` and other wrappers."""
    unwrapped = {_WRAPPERS.sub("", name): name for name in names}
    while unwrapped and all(name.startswith("module.") for name in unwrapped):
        unwrapped = {name.removeprefix("module."): wrapped for name, wrapped in unwrapped.items()}
    return unwrapped


def format_names(names: Iterable[str]) -> str:
    """Quote the first three names, and count the rest."""
    quoted = [repr(name) for name in names]
    remainder = f" and {len(quoted) - 3} more" if len(quoted) > 3 else ""
    return ", ".join(quoted[:3]) + remainder


def select_default_key(keys: Sequence[str]) -> str | None:
    """Return the only key or the only conventional one, and None if there is neither."""
    candidates = (
        [key for key in keys if key in CONVENTIONAL_KEYS]
        or [key for key in keys if key.rpartition(".")[2] in CONVENTIONAL_KEYS]
        or keys
    )
    return candidates[0] if len(candidates) == 1 else None
