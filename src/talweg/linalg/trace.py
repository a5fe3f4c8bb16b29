"""The trace: exact over a Krylov space that holds the outliers, and sampled over its complement."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from talweg.errors import ConvergenceError, InputError
from talweg.linalg.estimate import Estimate, estimate_mean
from talweg.linalg.lanczos import Array, Lanczos, check_finite
from talweg.linalg.operator import LinearOperator, create_generator
from talweg.linalg.precision import APPROXIMATION_ERRORS, check_noise_floor, rank_approximations

MAX_BASIS_SIZE = 200
_MIN_BASIS_SIZE = 8
_MIN_PROBES, _MAX_PROBES_PER_SYNC = 6, 32
_STEPS_PER_ROUND = 4
# The largest bias of an approximation, over the target error. It then costs 10% more probes.
_MAX_BIAS = 0.3
# The smallest tolerance over the matvec's own error, which leaves about half for the variance.
_NOISE_MARGIN = 1.5


@dataclass(frozen=True)
class TraceEstimate:
    total: Estimate
    blocks: list[Estimate]
    precision: str
    method: str


def estimate_trace(
    operator: LinearOperator,
    blocks: Sequence[int],
    *,
    tolerance: float = 0.01,
    max_products: int = 5000,
    seed: int = 0,
) -> TraceEstimate:
    """The trace, and that of each diagonal block. `blocks` gives their sizes in the local shard.

    The error is at most `tolerance` of the trace, or of the Frobenius norm where positive and
    negative eigenvalues cancel to less than that.
    """
    if tolerance <= 0:
        raise InputError(f"tolerance must be positive, got {tolerance}.")
    check_noise_floor(operator, tolerance, _NOISE_MARGIN * operator.relative_error)
    sampler = _TraceSampler(operator, blocks, tolerance, max_products, seed)
    sampler.deflate()
    if sampler.space.is_exhausted:
        traces = sampler.compute_subspace_traces().tolist()
        total, *parts = (Estimate(each, operator.relative_error * abs(each)) for each in traces)
        return TraceEstimate(total, parts, operator.precision, operator.method)
    probes = sampler.sample_probes(operator, range(_MIN_PROBES))
    no_bias = np.zeros(len(blocks) + 1)
    missing_count = sampler.count_missing_probes(probes, no_bias)
    for approximate in rank_approximations(
        operator, missing_count, lambda each: _MIN_PROBES * each.relative_cost
    ):
        with suppress(*APPROXIMATION_ERRORS):
            # The same probes again: their differences measure the bias with little variance.
            differences = sampler.sample_probes(approximate, range(_MIN_PROBES)) - probes
            estimates = map(estimate_mean, differences[:, :-1].T)
            bias = np.array([math.hypot(each.value, each.error) for each in estimates])
            if bias[0] <= _MAX_BIAS * tolerance * sampler.estimate_total(probes)[1]:
                return sampler.sample_to_tolerance(approximate, probes, bias)
    return sampler.sample_to_tolerance(operator, probes, no_bias)


class _TraceSampler:
    """Each array of traces or biases has the total first, and then one entry for each block."""

    def __init__(
        self,
        operator: LinearOperator,
        blocks: Sequence[int],
        tolerance: float,
        max_products: int,
        seed: int,
    ) -> None:
        self._operator, self._lengths = operator, list(blocks)
        self._tolerance, self._max_products = tolerance, max_products
        self._quadratic_forms: list[Tensor] = []
        capacity = max(operator.count_affordable_vectors(MAX_BASIS_SIZE), _MIN_BASIS_SIZE)
        recording = dataclasses.replace(operator, matvec=self._record_matvec)
        self.space = Lanczos(recording, capacity=capacity, seed=seed)
        self._probe_seed = int(torch.randint(1 << 62, (), generator=self.space.generator))

    def _compute_block_inner(self, left: Tensor, right: Tensor) -> Tensor:
        parts = torch.stack([part.sum() for part in (left * right).split(self._lengths)])
        return self._operator.all_reduce_sum(torch.cat([parts.sum()[None], parts]))

    def _record_matvec(self, vector: Tensor) -> Tensor:
        product = self._operator.matvec(vector)
        self._quadratic_forms.append(self._compute_block_inner(vector, product))
        return product

    def compute_subspace_traces(self) -> Array:
        return np.array(torch.stack(self._quadratic_forms).sum(0).tolist())

    def _expand_space(self, steps: int) -> float:
        """Expand the space. Returns the decrease per step in the complement's squared norm."""
        space, first = self.space, self.space.expanded
        while space.remaining_capacity and space.expanded < first + steps:
            space.step(first + steps - space.expanded)
            # A breakdown discards the steps that were queued after it.
            del self._quadratic_forms[space.expanded :]
        added = space.projected[:, first : space.expanded]
        return float((added**2).sum() / added.shape[1])

    def deflate(self) -> None:
        """Expand the space for as long as a step saves more than one probe."""
        space = self.space
        decrease, magnitude = self._expand_space(2 * _STEPS_PER_ROUND), 0.0
        for round_index in itertools.count():
            if not space.remaining_capacity or space.num_products >= self._max_products // 2:
                return
            # A coarse estimate suffices. It is repeated as deflation reduces its variance.
            if round_index in (0, 4, 16):
                probe = self.sample_probes(self._operator, [-1 - round_index])
                magnitude = self.estimate_total(probe)[1]
            if 2 * decrease <= (self._tolerance * magnitude) ** 2:
                return
            decrease = self._expand_space(_STEPS_PER_ROUND)

    def sample_probes(self, operator: LinearOperator, indices: Iterable[int]) -> Array:
        """A row for each index's random z in the complement: zᵀAz, and last ‖Az‖² there."""
        space, rows = self.space, []
        for index in indices:
            vector = operator.sample_normal(create_generator(self._probe_seed + index))
            space.basis.project_out(vector, 0, space.expanded)
            product = operator.matvec(vector)
            space.num_products += 1
            forms = self._compute_block_inner(vector, product)
            space.basis.project_out(product, space.expanded - 1, space.expanded)
            rows.append(torch.cat([forms, operator.inner(product, product)[None]]))
        probes = np.array(torch.stack(rows).tolist())
        check_finite(probes)
        return probes

    def estimate_total(self, probes: Array) -> tuple[Estimate, float]:
        """The trace with its sampling error, and the magnitude that `tolerance` is relative to."""
        value = float(self.compute_subspace_traces()[0] + probes[:, 0].mean())
        # A normal probe's variance is 2‖A‖², which is known far better than the sample variance.
        squared_norm = float(probes[:, -1].mean())
        norm = (squared_norm + float((self.space.projected**2).sum())) ** 0.5
        return Estimate(value, (2 * squared_norm / len(probes)) ** 0.5), max(abs(value), norm)

    def _add_bias(self, estimate: Estimate, bias: float) -> Estimate:
        """Widen the error by a measured `bias`, and by the prior of the operator's own matvec."""
        prior = self._operator.relative_error * estimate.value
        return Estimate(estimate.value, math.hypot(estimate.error, bias, prior))

    def count_missing_probes(self, probes: Array, bias: Array) -> int:
        total, magnitude = self.estimate_total(probes)
        target = self._tolerance * magnitude
        if self._add_bias(total, bias[0]).error <= target:
            return 0
        # The magnitude may have fallen since the bias was accepted.
        max_variance = target**2 - self._add_bias(Estimate(total.value, 0), bias[0]).error ** 2
        if max_variance <= 0:
            raise ConvergenceError(f"The trace's bias of {bias[0]:.2g} exceeds its tolerance.")
        return max(math.ceil(len(probes) * (total.error**2 / max_variance - 1)), 1)

    def sample_to_tolerance(
        self, operator: LinearOperator, probes: Array, bias: Array
    ) -> TraceEstimate:
        while missing_count := self.count_missing_probes(probes, bias):
            if (remaining := self._max_products - self.space.num_products) <= 0:
                raise ConvergenceError(
                    f"The trace is {self.estimate_total(probes)[0]} after {self._max_products} "
                    f"products, above the tolerance of {self._tolerance:g}. Increase max_products "
                    "or tolerance."
                )
            # Half, because the count is an estimate that improves with each probe.
            count = min(math.ceil(missing_count / 2), _MAX_PROBES_PER_SYNC, remaining)
            indices = range(len(probes), len(probes) + count)
            probes = np.vstack([probes, self.sample_probes(operator, indices)])
        block_samples = (probes[:, :-1] + self.compute_subspace_traces())[:, 1:]
        estimates = [self.estimate_total(probes)[0], *map(estimate_mean, block_samples.T)]
        total, *blocks = map(self._add_bias, estimates, bias)
        return TraceEstimate(total, blocks, operator.precision, operator.method)
