"""The reference backend: autograd's double backward."""

from talweg.hvp.backend import Batch
from talweg.hvp.custom_functions import verify_custom_functions
from talweg.hvp.graph import find_custom_functions, iterate_nodes
from talweg.hvp.huggingface import use_differentiable_attention
from talweg.hvp.linearization import GraphLinearization
from talweg.hvp.mode import DoubleBackwardMode
from talweg.hvp.parameters import LeafParameters
from talweg.hvp.problem import Problem
from talweg.hvp.rules.dispatcher import RuleDispatcher
from talweg.hvp.state import ValidationState


class AutogradBackend:
    relative_error, checks_error = 0.0, True

    def __init__(
        self,
        problem: Problem,
        leaves: LeafParameters,
        state: ValidationState,
        use_bfloat16: bool = False,
    ) -> None:
        self.problem, self.leaves, self.state = problem, leaves, state
        self.use_bfloat16 = use_bfloat16
        self.uses_rules = self.is_stochastic = False
        is_one_device = len({variable.device for variable in leaves.variables}) == 1
        self.is_capturable = is_one_device and not (leaves.shards or problem.should_recompute)

    def linearize(self, batch: Batch) -> GraphLinearization:
        return self.record(batch, None)

    def record(self, batch: Batch, dispatcher: RuleDispatcher | None) -> GraphLinearization:
        problem, state = self.problem, self.state
        mode = DoubleBackwardMode(
            self.leaves,
            dispatcher,
            use_bfloat16=self.use_bfloat16,
            max_graph_bytes=problem.max_graph_bytes,
        )
        prefer_sdpa = dispatcher is not None and state.can_replace_attention
        with (
            use_differentiable_attention(problem.objective.model, prefer_sdpa),
            problem.run_forward(batch, mode) as (recording, evaluation),
            mode.suspend(),
        ):
            outputs = problem.kind.select_outputs(evaluation)
        del evaluation
        self.is_stochastic |= mode.has_dropout
        custom_functions = find_custom_functions(iterate_nodes(recording.loss))
        if unverified := custom_functions - state.custom_functions:
            self._verify_custom_functions(unverified, batch)
        return problem.kind(recording, outputs, self.leaves, mode.graph_bytes)

    def _verify_custom_functions(self, classes: set[type], batch: Batch) -> None:
        mode = DoubleBackwardMode(self.leaves)
        with (
            use_differentiable_attention(self.problem.objective.model, prefer_sdpa=False),
            verify_custom_functions(classes, mode, self.problem.kind.includes_second_order),
            self.problem.run_forward(batch, mode),
        ):
            pass
        self.state.custom_functions |= classes
