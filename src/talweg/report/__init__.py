"""One HTML page from run logs and results. `talweg.report.plots` has its figures of runs."""

import os
from pathlib import Path

from talweg.errors import InputError
from talweg.storage.atomic import write_atomically
from talweg.storage.runs import Run, load_run

__all__ = ["write_report"]


def write_report(
    *subjects: object, out: str | os.PathLike[str] = "report.html", title: str = "Training report"
) -> Path:
    """Write a page that works offline, and return its path.

    Each subject is a run or its directory, or a result: of `advise`, `rank`, `spectrum`, `density`
    or a loss slice. `("name", result)` sets the heading of a result.
    """
    # Imported lazily because they import matplotlib.
    from talweg.report.page import render_page
    from talweg.report.runs import build_run_sections

    out = Path(out).expanduser()
    # The suffix check also prevents overwriting a log or a checkpoint.
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise InputError(f"out must be an HTML file such as report.html, got {out}.")
    if not subjects:
        raise InputError("There is nothing to report. Pass a run directory or a result.")
    runs, results = [], []
    for subject in subjects:
        if isinstance(subject, Run | str | os.PathLike):
            runs.append(load_run(subject))
        else:
            # Imported lazily because it imports torch, which run logs do not need.
            from talweg.report.results import build_result_section

            results.append(build_result_section(subject))
    page = render_page(title, [*build_run_sections(runs), *results])
    with write_atomically(out) as staged:
        # A directory name may not be valid Unicode.
        staged.write_text(page, encoding="utf-8", errors="replace")
    return out
