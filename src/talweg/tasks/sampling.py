"""A uniform sample of a stream, in memory that does not grow with the stream."""

import heapq
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Sample[T]:
    items: list[T]
    """In their original order."""
    total_count: int


def sample_items[T](items: Iterable[T], size: int, seed: int) -> Sample[T]:
    """Sample uniformly in one pass. The indices depend only on the count, `size` and `seed`."""
    generator, total_count = random.Random(seed), 0

    def assign_priorities() -> Iterator[tuple[float, int, T]]:
        nonlocal total_count
        for total_count, item in enumerate(items, start=1):
            yield generator.random(), total_count, item

    selected = sorted(heapq.nsmallest(size, assign_priorities()), key=lambda entry: entry[1])
    return Sample([item for _, _, item in selected], total_count)
