"""`rank`, and the measurement of checkpoints for it."""

import dataclasses
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, Literal

from talweg.analysis.rank.logs import RunSource, rank_logs
from talweg.analysis.rank.result import (
    MEASURES,
    Candidate,
    Ranking,
    create_ranking,
    to_finite_or_none,
)
from talweg.analysis.weights import open_unaliased
from talweg.curvature import Hessian, spectrum
from talweg.errors import InputError, NonFiniteError
from talweg.hvp.parameters import ParameterLike
from talweg.objective import Objective
from talweg.storage.checkpoints import (
    Sources,
    list_checkpoints,
    load_weights,
    preserve_weights,
    shorten_labels,
)


def rank(
    objective: Objective | RunSource | Iterable[RunSource],
    checkpoints: Sources | None = None,
    *,
    held_out: Objective | Iterable[Any] | None = None,
    by: str | None = None,
    at: Literal["last", "best"] = "last",
    steps: int = 100,
    last_layers: int | None = None,
    params: ParameterLike | Iterable[ParameterLike] | None = None,
    key: str | None = None,
    progress: Callable[[int, int | None], None] | None = None,
) -> Ranking:
    """List models by sharpness, N_eff and SANE, and say how each agrees with held-out loss.

    `rank(objective, checkpoints)` measures each checkpoint with `steps` Lanczos steps, or with
    `steps=0` only its loss. `held_out` is an objective on the same model, or batches like the
    objective's. With it and three or more models, `agreement` has each measure's Spearman
    correlation with held-out loss (+1 if lower is always better) and its p-value.

    `rank(run)` lists the steps of one run log, and `rank([run, ...])` lists several runs, each `at`
    its last measurement or at its lowest held-out loss. Runs that differ in Lanczos steps, mode,
    layers or number of examples are refused, and SANE is omitted if its definitions differ. Within
    one run, only the steps with the latest number of examples are listed.

    `candidates` is ascending in `by`, with diverged models last. The default is held-out loss
    where there is one, and otherwise SANE.
    """
    if by not in (None, *MEASURES):
        raise InputError(f"by must be one of {', '.join(MEASURES)}, got {by!r}.")
    if not isinstance(objective, Objective):
        if checkpoints is not None or held_out is not None:
            raise InputError(
                "Checkpoints and held-out data need an Objective as the first argument."
            )
        return rank_logs(objective, by, at)
    if checkpoints is None:
        raise InputError("Name the checkpoints to rank: rank(objective, checkpoints).")
    if held_out is not None and not isinstance(held_out, Objective):
        held_out = objective.replace(batches=held_out, mode=None)
    if by == "held_out_loss" and held_out is None:
        raise InputError("To rank by held-out loss, give held-out data.")
    if steps < 0:
        raise InputError(f"steps must be non-negative, got {steps}.")
    objective = objective.pinned()
    held_out = None if held_out is None else held_out.pinned()
    hessian = Hessian(objective, last_layers=last_layers, params=params) if steps else None
    opened = [
        open_unaliased(source, objective.model, key) for source in list_checkpoints(checkpoints)
    ]
    candidates: list[Candidate] = []

    def report_progress(completed: int, _: int | None = None) -> None:
        if progress:
            progress(len(candidates) * (steps + 1) + completed, len(opened) * (steps + 1))

    with ExitStack() as stack:
        models = {objective.model, (held_out or objective).model}
        for model in models:
            stack.enter_context(preserve_weights(model))
        for name, checkpoint in zip(shorten_labels(opened), opened, strict=True):
            report_progress(0)
            for model in models:
                # Curvature, unlike the loss, is not comparable between LoRA ranks.
                load_weights(model, checkpoint, resize_adapter=hessian is None)
            if hessian is None:
                loss = to_finite_or_none(objective.value())
                candidate = Candidate(name, loss, diverged=loss is None)
            else:
                candidate = _measure_curvature(name, hessian, steps, report_progress)
            if held_out and not candidate.diverged:
                held_out_loss = to_finite_or_none(held_out.value())
                candidate = dataclasses.replace(candidate, held_out_loss=held_out_loss)
            candidates.append(candidate)
    return create_ranking(candidates, by, steps, objective.mode or "eval", [])


def _measure_curvature(
    name: str, hessian: Hessian, steps: int, progress: Callable[[int, int | None], None]
) -> Candidate:
    try:
        result = spectrum(hessian, steps=steps, progress=progress)
        loss = float(hessian.loss())
    except NonFiniteError:
        return Candidate(name, diverged=True)
    finally:
        hessian.release()
    return Candidate(name, loss, result.sharpness, result.effective_parameters(), result.sane())
