"""The Hessian and the Gauss-Newton matrix, as linear operators."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

import torch
from torch import Tensor, nn

from talweg.curvature.fingerprint import Fingerprint
from talweg.curvature.reduced import select_last_layers
from talweg.distributed.fsdp import reshard
from talweg.distributed.layout import VectorLayout
from talweg.distributed.parallelism import detect_parallelism
from talweg.errors import CapacityError, InputError, NonFiniteError
from talweg.hvp.engine import HVPEngine
from talweg.hvp.linearization import (
    GaussNewtonLinearization,
    GraphLinearization,
    HessianLinearization,
    SameDiagonalLinearization,
)
from talweg.hvp.parameters import ParameterLike, ParameterSubset
from talweg.hvp.precision import Precision, has_tensor_cores, use_precision
from talweg.hvp.problem import Problem
from talweg.hvp.selection import Method, Setting
from talweg.linalg import Approximation, LinearOperator
from talweg.linalg.operator import Matvec
from talweg.memory import MemoryBudget, format_gigabytes
from talweg.objective import Objective
from talweg.objective.state import Mode

if TYPE_CHECKING:
    import scipy.sparse.linalg

Progress = Callable[[int, int | None], None]


class Curvature:
    """A curvature matrix of `objective`, at whatever weights its model holds when it is used.

    It is over the trainable parameters, flattened in order; or over those of the `last_layers`
    to run; or over `params`, which lists parameters, modules or their names.

    `memory` is the budget in bytes for cached graphs and a solver's vectors. The default is half of
    what is free on the model's device.

    A solver may iterate in TF32 or bfloat16, and certifies its result in the highest precision.
    With `precision="auto"` it does so where that saves time. A named precision is that of `@` too.
    With `method="auto"`, finite differences of the gradient serve where exact HVPs are impossible.

    For an FSDP2 model, a vector holds only this rank's rows of each parameter.
    """

    _kind: type[GraphLinearization]
    _fingerprint: Fingerprint

    def __init__(
        self,
        objective: Objective,
        *,
        last_layers: int | None = None,
        params: ParameterLike | Iterable[ParameterLike] | None = None,
        memory: float | None = None,
        precision: Precision | Literal["auto"] = "auto",
        method: Method | Literal["auto"] = "auto",
    ) -> None:
        if not isinstance(objective, Objective):
            raise InputError(f"{type(self).__name__} takes an Objective(model, batches, loss).")
        if last_layers is not None and params is not None:
            raise InputError("Give last_layers= or params=, not both.")
        methods = get_args(Method) if self._kind.includes_second_order else ("exact",)
        _check_option("precision", precision, get_args(Precision))
        _check_option("method", method, methods)
        self.objective, self.memory = objective, memory
        reshard(objective.model)
        if last_layers is not None:
            self._select(select_last_layers(objective, last_layers))
        elif params is not None:
            self._select(ParameterSubset.from_params(objective.model, params))
        else:
            self._select(ParameterSubset.from_trainable(objective.model))
        if precision in ("tf32", "bfloat16") and self.dtype == torch.float64:
            raise InputError(f"precision={precision!r} would round a float64 model. Use 'highest'.")
        if precision == "tf32" and not has_tensor_cores(self.device):
            precision = "highest"
        self._precision, self._method = precision, method

    def _select(self, subset: ParameterSubset) -> None:
        self._subset, self._is_held = subset, False
        self._parallelism = detect_parallelism(
            subset.model, list(subset.parameters.values()), self.objective.communicator
        )
        self.release()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.shape[0]:,} parameters, mode={self.mode!r})"

    @property
    def shape(self) -> tuple[int, int]:
        return self._subset.dimension, self._subset.dimension

    @property
    def dtype(self) -> torch.dtype:
        """float64 for a float64 model, and float32 for any other."""
        return self._subset.dtype

    @property
    def device(self) -> torch.device:
        return self._subset.device

    @property
    def mode(self) -> Mode:
        return self.objective.mode or "eval"

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        """By name, in the order that they have in a vector."""
        return self._subset.parameters

    @property
    def layers(self) -> dict[str, slice]:
        """Each layer's span in a vector."""
        return self._subset.layers

    @property
    def tuned(self) -> bool:
        """Whether HVPs use talweg's derivative rules, and not only autograd's double backward."""
        return self._get_engine().uses_rules

    def block(self, layer: str) -> Self:
        """The diagonal block of one of `layers`."""
        block = copy.copy(self)
        block._select(self._subset.select_layer(layer))
        return block

    def _with_same_diagonal(self) -> "Curvature":
        """Return a matrix with the same diagonal, whose trace takes less time to estimate."""
        if self._kind is not HessianLinearization or self._parallelism.model_group.world_size > 1:
            return self
        # Both would otherwise hold graphs under one budget.
        self.release()
        other = copy.copy(self)
        other._kind, other._is_held = SameDiagonalLinearization, False
        return other

    def release(self) -> None:
        """Free the cached graphs. The next use builds them again."""
        self._engine: HVPEngine | None = None
        self._is_verified = False

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Check only once in the block that the cached graphs are current.

        The model and the data must not change meanwhile.
        """
        was_held, self._is_held = self._is_held, True
        try:
            yield
        finally:
            self._is_held = was_held
            self._is_verified &= was_held

    def _get_engine(self, vector_count: int = 0) -> HVPEngine:
        """Return the engine at the current weights, with room for a solver's vectors."""
        if self._is_verified and self._engine is not None:
            return self._engine
        communicator = self.objective.communicator
        reshard(self.objective.model)
        with communicator.propagate_errors():
            fingerprint = Fingerprint(self.objective)
            if communicator.all_reduce_max(
                self._engine is None or not fingerprint.matches(self._fingerprint)
            ) or communicator.all_reduce_max(not self._engine.is_loss_unchanged()):  # type: ignore[union-attr]
                self.release()
                self._parallelism.check_weights(fingerprint.compute_weight_digest)
                self._engine, self._fingerprint = self._build_engine(vector_count), fingerprint
        self._is_verified = self._is_held
        assert self._engine is not None
        return self._engine

    def _build_engine(self, vector_count: int) -> HVPEngine:
        itemsize = self.dtype.itemsize
        budget = MemoryBudget.measure(self.device, self._subset.size * itemsize, self.memory)
        if budget.peak_graph_bytes < 0:
            raise CapacityError(
                f"An HVP over {self.shape[0]:,} parameters needs "
                f"{format_gigabytes(-budget.peak_graph_bytes)} more than is free, for its vectors "
                "alone. Use last_layers= or params=."
            )
        problem = Problem(self.objective, self._subset, self._kind, self._parallelism.model_group)
        solver_bytes = vector_count * self.layout(split=True).size * itemsize
        return HVPEngine(problem, self._precision, self._method, budget, solver_bytes)

    def _get_finite_engine(self, vector_count: int = 0) -> HVPEngine:
        engine = self._get_engine(vector_count)
        if not math.isfinite(engine.loss):
            raise NonFiniteError(
                f"The loss is {engine.loss}, and has no curvature. Check the weights and data."
            )
        return engine

    def layout(self, split: bool = False) -> VectorLayout:
        """How `as_linear_operator` with the same `split` divides vectors among the ranks."""
        return self._parallelism.create_layout(split)

    def loss(self) -> float:
        return self._get_engine().loss

    def gradient(self) -> Tensor:
        engine = self._get_engine()
        with self.objective.communicator.propagate_errors(), torch.inference_mode(False):
            return self.layout().reduce(engine.compute_gradient())

    def as_vectors(self, vectors: Any) -> Tensor:
        """`vectors` in this matrix's dtype and on its device, if their shape is (n,) or (n, k)."""
        vectors = torch.as_tensor(vectors, dtype=self.dtype, device=self.device).detach()
        size = self._subset.size
        if vectors.ndim not in (1, 2) or len(vectors) != size:
            raise InputError(
                f"The vector has shape {tuple(vectors.shape)}, not ({size},) or ({size}, k)."
            )
        return vectors

    def unflatten(self, vector: Any) -> dict[str, Tensor]:
        """A vector's parts by parameter name, each shaped like its parameter."""
        vector = self.as_vectors(vector)
        if vector.ndim != 1:
            raise InputError("unflatten takes one vector, such as pairs.vectors[:, 0].")
        return dict(zip(self.parameters, self._subset.split(vector), strict=True))

    def __matmul__(self, vectors: Any) -> Tensor:
        """The HVP with a vector of shape (n,), or with the columns of a tensor of shape (n, k)."""
        with self.objective.communicator.propagate_errors(), use_precision("highest"):
            vectors = self.as_vectors(vectors)
            rows = vectors[None] if vectors.ndim == 1 else vectors.T
            result = self.layout().reduce(self._get_finite_engine().multiply(rows.contiguous()))
        return result[0] if vectors.ndim == 1 else result.T

    @contextmanager
    def as_linear_operator(
        self,
        vectors: int = 40,
        progress: Progress | None = None,
        total: int | None = None,
        *,
        split: bool = False,
        expected: int = 0,
    ) -> Iterator[LinearOperator]:
        """Yield this as a `LinearOperator`, for a solver that holds about that many `vectors`.

        The weights must not change meanwhile. `progress` is called after each HVP. With `split`,
        each rank holds only its part of the solver's vectors. `expected` estimates the number of
        HVPs where their `total` is unknown.
        """
        communicator, counter = self.objective.communicator, itertools.count(1)
        with self.hold():
            engine, layout = self._get_finite_engine(vectors), self.layout(split)
            engine.expect(total or expected)

            def create_matvec(setting: Setting) -> Matvec:
                def matvec(vector: Tensor) -> Tensor:
                    result = layout.reduce(engine.multiply(layout.gather(vector)[None], setting)[0])
                    if progress:
                        progress(next(counter), total)
                    return result

                return matvec

            # The solver's own arithmetic must not use autocast or TF32 either.
            with communicator.propagate_errors(), use_precision("highest"):
                yield LinearOperator(
                    create_matvec(engine.solver_setting),
                    layout.size,
                    self.dtype,
                    self.device,
                    memory=communicator.all_reduce_min(engine.solver_bytes),
                    shard=layout.shard,
                    precision=engine.solver_setting.precision,
                    method=engine.setting.method,
                    relative_error=communicator.all_reduce_max(engine.relative_error),
                    approximations=[
                        Approximation(
                            create_matvec(each.setting),
                            each.setting.precision,
                            each.setting.method,
                            each.relative_error,
                            each.relative_cost,
                            each.switch_cost,
                        )
                        for each in engine.select_approximations()
                    ],
                    is_approximation_requested=engine.setting != engine.solver_setting,
                )

    def to_scipy(self) -> "scipy.sparse.linalg.LinearOperator":
        from scipy.sparse import linalg

        def multiply(array: Any) -> Any:
            return (self @ array.copy()).cpu().numpy()

        dtype = torch.empty(0, dtype=self.dtype).numpy().dtype
        return linalg.LinearOperator(self.shape, multiply, multiply, multiply, dtype, multiply)


def _check_option(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value != "auto" and value not in choices:
        raise InputError(f"{name} must be one of {[*choices, 'auto']}, got {value!r}.")


class Hessian(Curvature):
    """∇²L, the matrix of the objective's second derivatives."""

    _kind = HessianLinearization


class GaussNewton(Curvature):
    """Jᵀ·∇²ℓ·J: the Hessian that the objective would have if the model were linear in its weights.

    J is the Jacobian of the model's output, and ℓ the loss as a function of that output.
    """

    _kind = GaussNewtonLinearization
