"""Progress in batches, over all the stages of `advise`."""

from collections.abc import Callable

ProgressCallback = Callable[[int, int | None], None]


class ProgressCounter:
    """`total` is an estimate, so it is raised if the work exceeds it."""

    def __init__(self, callback: ProgressCallback | None, total: int) -> None:
        self._callback, self._completed, self._total = callback, 0, total

    def advance(self, batch_count: int = 1) -> None:
        self._completed += batch_count
        if self._callback:
            self._callback(self._completed, max(self._total, self._completed))

    def finish(self) -> None:
        self.advance(max(self._total - self._completed, 0))
