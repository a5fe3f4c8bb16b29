"""Each job as talweg and each peer does it, from the model and its batches to the answer."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.nn.functional as F
from scipy.sparse.linalg import eigsh
from torch import nn

import talweg
from benchmarks.curvature import peers, reference
from benchmarks.curvature.cache import ModelCache
from benchmarks.curvature.models import Case
from benchmarks.curvature.peers import CURVLINOPS, EIGENTHINGS, FINITE_DIFFERENCES, PYHESSIAN
from benchmarks.curvature.reference import ACCURACY, TRACE_ERROR

STEPS, PROBES, TRIAL_STEPS = 100, 4, 8
Run = Callable[[], Any]
PeerRuns = dict[str, list[Run]]


@dataclass(frozen=True)
class Job:
    prepare_talweg: Callable[[], Run]
    peers: PeerRuns
    """For each peer, its settings, fastest first. The first that is accurate counts."""
    compute_error: Callable[[Any], float]
    tolerance: float = ACCURACY
    trials: PeerRuns | None = None
    """A few steps of a long job, which rank the peers by speed."""


class JobFactory:
    """Creates the jobs on one case. The cases of one model share `cache`."""

    def __init__(self, case: Case, cache: ModelCache) -> None:
        self.case, self._cache = case, cache

    def create_hessian(self, **options: Any) -> talweg.Hessian:
        objective = talweg.Objective(self.case.model, self.case.batches, F.cross_entropy)
        return talweg.Hessian(objective, **options)

    def _bind_talweg(self, solve: Callable[..., Any], **options: Any) -> Callable[[], Run]:
        """Each run gets its own copy of the model, so that none reuses another's validation."""

        def prepare() -> Run:
            model = copy.deepcopy(self.case.model)
            return lambda: solve(
                talweg.Hessian(
                    talweg.Objective(model, self.case.batches, F.cross_entropy), **options
                )
            )

        return prepare

    def _create_error_function(self, key: str, case: Case, count: int) -> Callable[[Any], float]:
        expected = self._cache.get_or_compute(key, lambda: reference.compute_top_eigenvalues(case))
        return functools.partial(reference.compute_error, expected[:count])

    def _select_runs(self, runs: PeerRuns) -> PeerRuns:
        """The installed peers. On CUDA, one that TF32 makes inaccurate runs again without it."""
        installed = {name: each for name, each in runs.items() if peers.is_installed(name)}
        has_convolutions = any(isinstance(m, nn.Conv2d) for m in self.case.model.modules())
        if not (has_convolutions and self.case.batches[0][0].is_cuda):
            return installed
        return {
            name: [v for run in each for v in (run, peers.disable_tf32_convolutions()(run))]
            for name, each in installed.items()
        }

    def _create_eigenthings_runs(self, case: Case, solve: Callable[[Any], Any]) -> PeerRuns:
        # Finite differences perturb the weights in place, and an aborted run leaves them so.
        model = copy.deepcopy(case.model)
        return {
            EIGENTHINGS: [
                lambda: solve(peers.create_eigenthings_operator(case.model, case.batches))
            ],
            FINITE_DIFFERENCES: [
                lambda: solve(
                    peers.create_eigenthings_operator(model, case.batches, "finite_difference")
                )
            ],
        }

    def create_top_runs(self, count: int) -> PeerRuns:
        arguments = self.case.model, self.case.batches
        if peers.is_installed(EIGENTHINGS):
            steps = self._cache.get_or_compute(
                f"steps for top {count}",
                lambda: reference.find_min_lanczos_steps(self.create_hessian(), count),
            )

        def run_lanczos(operator: Any) -> Any:
            options = {"max_iter": steps, "reorthogonalize": True, "which": "LA", "seed": 0}
            return peers.import_peer(EIGENTHINGS).lanczos(operator, k=count, **options).eigenvalues

        def run_arpack() -> Any:
            operator = peers.create_curvlinops_operator(*arguments).to_scipy()
            # ARPACK's default of 20 vectors is wasteful for one eigenvalue.
            ncv = 8 if count == 1 else None
            return eigsh(operator, count, which="LA", tol=ACCURACY, rng=0, ncv=ncv)[0]

        def run_power_iteration(tolerance: float) -> Any:
            return peers.create_pyhessian_operator(*arguments).eigenvalues(1000, tolerance, count)[
                0
            ]

        runs = {
            **self._create_eigenthings_runs(self.case, run_lanczos),
            CURVLINOPS: [run_arpack],
            PYHESSIAN: [functools.partial(run_power_iteration, 10**-k) for k in range(3, 7)],
        }
        return self._select_runs(runs)

    def create_top_job(self, count: int) -> Job:
        return Job(
            self._bind_talweg(lambda hessian: talweg.eigenpairs(hessian, count).values),
            self.create_top_runs(count),
            self._create_error_function("top", self.case, count),
        )

    def _create_lanczos_runs(self, case: Case, probes: int, steps: int = STEPS) -> PeerRuns:
        arguments = case.model, case.batches

        def run_eigenthings(operator: Any) -> Any:
            result = peers.import_peer(EIGENTHINGS).spectral_density(
                operator, num_runs=probes, lanczos_steps=steps, num_grid_points=2
            )
            return result.raw_eigenvalues[0]

        def run_curvlinops() -> Any:
            from curvlinops.papyan2020traces.spectrum import fast_lanczos

            operator = peers.create_curvlinops_operator(*arguments)
            return [fast_lanczos(operator, steps) for _ in range(probes)].pop()[0]

        runs = {
            PYHESSIAN: [
                lambda: peers.create_pyhessian_operator(*arguments).density(steps, probes)[0][0]
            ],
            **self._create_eigenthings_runs(case, run_eigenthings),
        }
        # Without reorthogonalization it repeats λ₁, which corrupts a spectrum but not a density.
        return self._select_runs(runs if probes == 1 else {**runs, CURVLINOPS: [run_curvlinops]})

    def create_spectrum_job(self) -> Job:
        return Job(
            self._bind_talweg(lambda hessian: talweg.spectrum(hessian).values),
            self._create_lanczos_runs(self.case, 1),
            self._create_error_function("top", self.case, 10),
            trials=self._create_lanczos_runs(self.case, 1, TRIAL_STEPS),
        )

    def create_density_job(self) -> Job:
        return Job(
            self._bind_talweg(lambda hessian: talweg.density(hessian).nodes()[0]),
            self._create_lanczos_runs(self.case, PROBES),
            self._create_error_function("top", self.case, 1),
            trials=self._create_lanczos_runs(self.case, 2, TRIAL_STEPS),
        )

    def create_last_layers_job(self) -> Job:
        """The peers get a copy whose earlier layers are frozen."""
        frozen = Case(self.case.name, copy.deepcopy(self.case.model), self.case.batches)
        selected = self.create_hessian(last_layers=2).parameters
        for name, parameter in frozen.model.named_parameters():
            parameter.requires_grad_(name in selected)
        return Job(
            self._bind_talweg(lambda hessian: talweg.spectrum(hessian).values, last_layers=2),
            self._create_lanczos_runs(frozen, 1),
            self._create_error_function("reduced top", frozen, 10),
        )

    def create_trace_job(self) -> Job:
        arguments = self.case.model, self.case.batches
        budget: reference.TraceBudget = self._cache.get_or_compute(
            "trace", lambda: reference.estimate_trace_budget(self.create_hessian())
        )
        probes, sketch_size = budget["hutchinson_probes"], budget["sketch_size"]

        def run_xtrace() -> Any:
            operator = peers.create_curvlinops_operator(*arguments)
            return peers.import_peer(CURVLINOPS).xtrace(operator, 2 * sketch_size)

        def run_hutch_plus_plus(operator: Any) -> Any:
            eigenthings = peers.import_peer(EIGENTHINGS)
            return eigenthings.trace(operator, num_matvecs=3 * sketch_size).estimate

        def run_hutchinson() -> Any:
            return np.mean(peers.create_pyhessian_operator(*arguments).trace(probes, tol=0))

        runs = {
            CURVLINOPS: [run_xtrace],
            **self._create_eigenthings_runs(self.case, run_hutch_plus_plus),
        }
        # PyHessian's HVPs are at best twice as fast as the others'.
        if probes < 5 * 3 * sketch_size:
            runs[PYHESSIAN] = [run_hutchinson]
        return Job(
            self._bind_talweg(talweg.trace),
            self._select_runs(runs),
            lambda value: abs(float(value) / budget["trace"] - 1),
            # Both sides of this comparison have a standard error of 1%.
            tolerance=5 * TRACE_ERROR,
        )


JOBS: dict[str, Callable[[JobFactory], Job]] = {
    "top 1": lambda factory: factory.create_top_job(1),
    "top 10": lambda factory: factory.create_top_job(10),
    "spectrum": JobFactory.create_spectrum_job,
    "trace": JobFactory.create_trace_job,
    "density": JobFactory.create_density_job,
    "last 2 layers": JobFactory.create_last_layers_job,
}
