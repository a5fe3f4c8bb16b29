"""Temporary replacement of an attribute or an item, restored on exit."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def patch_item(container: Any, key: str, value: Any) -> Iterator[None]:
    original = container[key]
    container[key] = value
    try:
        yield
    finally:
        container[key] = original


@contextmanager
def patch_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    was_inherited = name not in getattr(owner, "__dict__", ())
    setattr(owner, name, value)
    try:
        yield
    finally:
        # A bound method that stayed in the instance's __dict__ would be pickled and deep-copied.
        if was_inherited and name in getattr(owner, "__dict__", ()):
            delattr(owner, name)
        else:
            setattr(owner, name, original)
