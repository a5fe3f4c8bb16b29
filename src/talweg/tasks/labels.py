"""Class labels, given as names or as numbers."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from talweg.errors import InputError

_MAX_LISTED_NAMES = 8
# As CSV spells them.
_BOOLEANS = {"false": 0, "true": 1}


def parse_number(value: Any) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def find_class_indices(
    labels: Sequence[Any], class_names: Mapping[int, str], class_count: int
) -> list[int | None]:
    """Return each label's class index, or None for an unknown label.

    Names take precedence if every label is one, because classes may be named "1" to "5".
    """
    exact = {name: index for index, name in class_names.items()}
    # ImageNet's names list synonyms: "tench, Tinca tinca".
    aliases: dict[str, set[int]] = defaultdict(set)
    for index, name in class_names.items():
        for alias in (name, *name.split(",")):
            aliases[_normalize_name(alias)].add(index)

    def find_by_name(label: Any) -> int | None:
        indices = aliases.get(_normalize_name(str(label)), set())
        return exact.get(str(label), min(indices) if len(indices) == 1 else None)

    def find_by_number(label: Any) -> int | None:
        number = parse_number(_BOOLEANS.get(str(label).strip().lower(), label))
        is_index = number is not None and number.is_integer() and 0 <= number < class_count
        return int(number or 0) if is_index else None

    by_name, by_number = list(map(find_by_name, labels)), list(map(find_by_number, labels))
    if None not in by_name or any(parse_number(name) is not None for name in exact):
        return by_name if by_name.count(None) <= by_number.count(None) else by_number
    return [
        number if name is None else name for name, number in zip(by_name, by_number, strict=True)
    ]


def create_unknown_label_error(
    location: str, label: Any, class_names: Mapping[int, str], class_count: int
) -> InputError:
    names = [repr(class_names[index]) for index in sorted(class_names)]
    listed = ", ".join(names[:_MAX_LISTED_NAMES]) + ", …" * (len(names) > _MAX_LISTED_NAMES)
    return InputError(
        f"{location} has the unknown label {label!r}. The model takes a number from 0 to "
        f"{class_count - 1}" + (f", or one of {listed}." if names else ", and names no classes.")
    )


def _normalize_name(name: str) -> str:
    return name.strip().casefold().replace("_", " ").removesuffix(".0")
