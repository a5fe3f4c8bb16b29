"""HVPs of a whole objective at one set of weights, within the memory that is free."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from talweg.errors import CapacityError, ConvergenceError, DerivativeError, TalwegError
from talweg.hvp.backend import Batch, GraphTooLargeError
from talweg.hvp.cache import GraphCache
from talweg.hvp.capture import CapturedMatvec, CaptureStream, should_capture
from talweg.hvp.numerics import get_loss_tolerance
from talweg.hvp.parameters import LeafParameters
from talweg.hvp.precision import RELATIVE_ERRORS, Precision, use_precision
from talweg.hvp.problem import Problem
from talweg.hvp.selection import (
    LOWER_PRECISIONS,
    CheaperSetting,
    Method,
    Setting,
    select_approximations,
    select_backend,
)
from talweg.hvp.state import acquire_validation_state
from talweg.memory import MemoryBudget, allocate_heap_fence, allocate_tensor, format_gigabytes
from talweg.objective.concatenation import concatenate_verified, split_verified
from talweg.objective.objective import reduce_loss


class HVPEngine:
    """Results are this rank's terms of the sums over all ranks' batches."""

    def __init__(
        self,
        problem: Problem,
        precision: Precision | Literal["auto"],
        method: Method | Literal["auto"],
        budget: MemoryBudget,
        solver_bytes: float,
    ) -> None:
        objective = problem.objective.pinned(budget.batch_bytes)
        self._problem = replace(
            problem, objective=objective, max_graph_bytes=budget.peak_graph_bytes
        )
        self._state = acquire_validation_state(problem)
        self._is_precision_auto = precision == "auto"
        self._is_method_auto = method == "auto" and problem.kind.includes_second_order
        self._budget, self._capacity_bytes = budget, budget.get_graph_cache_bytes(solver_bytes)
        self._stream = CaptureStream(problem.subset.device)
        self._cache: GraphCache | None = None
        self._captures: dict[Setting, CapturedMatvec] = {}
        self._cache_setting: Setting | None = None
        self._expected_count = 0
        self.setting = Setting(
            "highest" if precision == "auto" else precision, "exact" if method == "auto" else method
        )
        """The setting of gradients, and of the HVPs that name no other."""
        with use_precision("highest"):
            self._batches: Sequence[Any] = concatenate_verified(
                objective,
                objective.batches,  # type: ignore[arg-type]
                budget.batch_bytes,
                decisions=self._state.concatenation_decisions,
            )
        cache = self._build_first_cache()
        self.uses_rules = cache.backend.uses_rules
        self.solver_setting = self.setting
        """What a solver certifies its results in."""
        self.relative_error, losses = cache.backend.relative_error, cache.weighted_losses
        if self.setting.method == "exact":
            self.solver_setting = replace(self.setting, precision="highest")
        else:
            self.relative_error = max(self.relative_error, RELATIVE_ERRORS[self.setting.precision])
        if self.setting.precision != "highest":
            losses = self._compute_weighted_losses()
        self._weighted_loss, self._loss_magnitude = sum(losses), sum(map(abs, losses))
        self.loss, self._divisor = reduce_loss(
            objective.communicator, self._weighted_loss, sum(cache.weights), cache.is_sum
        )

    def _build_first_cache(self) -> GraphCache:
        """Fall back to finite differences on all ranks if one cannot compute exact HVPs."""
        failure: Exception | None = None
        model_group = self._problem.model_group
        try:
            with model_group.propagate_errors():
                self._run(self.setting, self._check_differentiable)
        except Exception as error:
            is_avoidable = isinstance(error, DerivativeError | CapacityError)
            if not (self._is_method_auto and model_group.all_reduce_max(is_avoidable)):
                raise
            # A new error, since the traceback would keep the graph alive.
            failure = (type(error) if is_avoidable else TalwegError)(str(error))
        communicator = self._problem.objective.communicator
        if self._is_method_auto and communicator.all_reduce_max(failure is not None):
            self.setting = replace(self.setting, method="finite_difference")
        try:
            return self._run(self.setting, lambda cache: cache)
        except (DerivativeError, ConvergenceError) as error:
            if failure is None:
                raise
            raise type(failure)(
                f"{failure} Finite differences cannot replace it: {error}"
            ) from error

    def _check_differentiable(self, cache: GraphCache) -> None:
        """Torch reports a missing second derivative only when an HVP reaches it."""
        if self._is_method_auto and not self._state.is_twice_differentiable:
            self._compute_hvps(cache, self._allocate_vectors(1).fill_(1), 1.0)
            self._state.is_twice_differentiable = True

    def _run[T](self, setting: Setting, job: Callable[[GraphCache], T]) -> T:
        """Run `job` on the cache for `setting`, and again in less memory while it runs out."""
        while True:
            try:
                with self._stream.activate():
                    cache = self._get_cache(setting)
                    with use_precision(setting.precision):
                        return job(cache)
            except (GraphTooLargeError, torch.OutOfMemoryError):
                pass  # The graph is freed with the traceback, after this block.
            except BaseException:
                # An interrupted backward pass leaves terms in the rules.
                self._cache = None
                raise
            cache = None  # type: ignore[assignment]
            self._reduce_memory()

    def _get_cache(self, setting: Setting) -> GraphCache:
        # Unchecked differences share their radius, and TF32 HVPs run through the float32 graph.
        build_setting = replace(setting, is_approximation=False)
        if setting.method != self.setting.method:
            build_setting = setting
        elif (setting.precision, setting.method) == ("tf32", "exact"):
            build_setting = replace(build_setting, precision="highest")
        if self._cache is None or self._cache_setting != build_setting:
            self._cache, self._cache_setting = None, build_setting
            self._captures = {}
            backend = select_backend(self._problem, build_setting, self._state)
            with use_precision(build_setting.precision):
                self._cache = GraphCache(
                    backend, self._batches, self._capacity_bytes, self._problem.model_group
                )
            cache, device = self._cache, self._problem.subset.device
            self._can_capture = (
                backend.is_capturable
                and cache.is_complete
                and should_capture(device, cache.size_bytes)
            )
            if device.type == "cpu" and not self._can_capture:
                self._heap_fence = allocate_heap_fence(cache.largest_graph_bytes)
        self._cache.backend.checks_error = not setting.is_approximation
        return self._cache

    def _reduce_memory(self) -> None:
        """Keep fewer graphs, or else split the batches, or else recompute layers."""
        problem, objective = self._problem, self._problem.objective
        kept_bytes = self.size_bytes if self._cache and len(self._cache.linearizations) > 1 else 0
        self._cache, self._captures = None, {}
        # Ranks in lockstep cannot restart on their own.
        if problem.model_group.world_size == 1:
            if kept_bytes:
                self._capacity_bytes = kept_bytes / 2
                return
            with use_precision("highest"):
                halves = [split_verified(objective, batch, 2) for batch in self._batches]
            if any(halves):
                pairs = zip(halves, self._batches, strict=True)
                self._batches = [part for parts, batch in pairs for part in parts or [batch]]
                return
            if len(self._batches) > 1 and self._capacity_bytes > 0:
                self._capacity_bytes = 0
                return
            if not problem.should_recompute:
                self._problem = replace(problem, should_recompute=True)
                return
        raise CapacityError(
            "The graph of one batch needs more than the "
            f"{format_gigabytes(max(problem.max_graph_bytes, 0))} that is free, and cannot be "
            "reduced further. Use smaller batches or shorter examples, last_layers= or params=."
        )

    @property
    def size_bytes(self) -> int:
        return self._cache.size_bytes if self._cache else 0

    @property
    def solver_bytes(self) -> float:
        """The memory that is left for a solver's vectors."""
        return self._budget.cache_bytes - self.size_bytes

    def select_approximations(self) -> list[CheaperSetting]:
        """Return the cheaper settings that all ranks offer."""
        if self.setting != self.solver_setting:
            return [LOWER_PRECISIONS[self.setting.precision]]
        cache = self._run(self.setting, lambda cache: cache)
        approximations = select_approximations(
            self._problem,
            self.setting,
            cache.backend,
            cache.largest_graph_bytes,
            may_lower_precision=self._is_precision_auto,
            may_use_differences=self._is_method_auto,
        )
        offers = self._problem.objective.communicator.all_gather_object(approximations)
        return [each for each in approximations if all(each in offer for offer in offers)]

    def is_loss_unchanged(self) -> bool:
        """Run the model again, to detect a change in state that no fingerprint covers."""
        tolerance = get_loss_tolerance(self._problem.subset.dtype) * self._loss_magnitude
        return abs(sum(self._compute_weighted_losses()) - self._weighted_loss) <= tolerance

    def _compute_weighted_losses(self) -> list[float]:
        problem = self._problem
        leaves = LeafParameters(problem.subset, problem.subset.dtype)
        with use_precision("highest"):
            return [
                problem.compute_weighted_loss(Batch(data, index), leaves)
                for index, data in enumerate(self._batches)
            ]

    def _allocate_vectors(self, count: int) -> Tensor:
        subset = self._problem.subset
        return allocate_tensor((count, subset.size), subset.dtype, subset.device).zero_()

    def compute_gradient(self) -> Tensor:
        def compute(cache: GraphCache) -> Tensor:
            gradient = self._allocate_vectors(1)[0]
            cache.add_gradient(self._problem.subset.split(gradient), 1 / self._divisor)
            return gradient

        return self._run(self.setting, compute)

    def _compute_hvps(self, cache: GraphCache, vectors: Tensor, scale: float) -> Tensor:
        subset, results = self._problem.subset, self._allocate_vectors(len(vectors))
        tangents = [subset.split_to_devices(vector) for vector in vectors]
        cache.add_hvps(tangents, [subset.split(result) for result in results], scale)
        return results

    def expect(self, hvp_count: int) -> None:
        """Announce about how many HVPs will follow."""
        self._expected_count = hvp_count

    def multiply(self, vectors: Tensor, setting: Setting | None = None) -> Tensor:
        """Return the HVP with each row of `vectors`. Call it inside `use_precision`."""
        setting = setting or self.setting
        captured = self._captures.get(setting) if self._cache else None
        if captured and captured.is_verified and len(vectors) == 1:
            # On a small model, entering the contexts of `_run` takes as long as the replay.
            return captured.replay(vectors)

        def compute(cache: GraphCache) -> Tensor:
            def compute_hvps(rows: Tensor) -> Tensor:
                return self._compute_hvps(cache, rows, 1 / self._divisor)

            if not self._can_capture or not len(vectors):
                return compute_hvps(vectors)
            if setting not in self._captures:
                self._captures[setting] = CapturedMatvec(vectors.device)
            captured = self._captures[setting]
            captured.expect(max(self._expected_count, len(vectors)))
            results = [captured.multiply(compute_hvps, row) for row in vectors.split(1)]
            return results[0] if len(results) == 1 else torch.cat(results)

        return self._run(setting, compute)
