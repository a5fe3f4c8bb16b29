"""The fast backend: derivative rules, used once they have matched autograd on the model at hand."""

import logging
from collections.abc import Iterator
from dataclasses import replace

import torch

from talweg.errors import TalwegError
from talweg.hvp.autograd import AutogradBackend
from talweg.hvp.backend import Batch, GraphTooLargeError
from talweg.hvp.huggingface import has_replaceable_attention
from talweg.hvp.linearization import GraphLinearization, HessianLinearization
from talweg.hvp.numerics import get_loss_tolerance, scale_loss
from talweg.hvp.parameters import LeafParameters
from talweg.hvp.precision import use_precision
from talweg.hvp.rules.dispatcher import RuleDispatcher
from talweg.hvp.validation import select_representatives, verify_against_autograd

logger = logging.getLogger("talweg")


class FusedBackend(AutogradBackend):
    def linearize(self, batch: Batch) -> GraphLinearization:
        state = self.state
        while state.are_rules_valid:
            try:
                if linearization := self._linearize_with_rules(batch):
                    return linearization
                reason = "its HVP differs from plain double backward"
            except (TalwegError, GraphTooLargeError, MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:  # If the fault is the model's, autograd raises it again.
                reason = repr(error)
            if self._replaces_attention():
                state.can_replace_attention = False
            else:
                logger.info("The fused backend is not used for this model: %s", reason)
                state.are_rules_valid = False
        return super().linearize(batch)

    def _create_dispatcher(
        self, leaves: LeafParameters, dtype: torch.dtype, decisions: Iterator[bool] | None = None
    ) -> RuleDispatcher:
        kind = self.problem.kind
        return RuleDispatcher(
            leaves.accumulators,
            dtype,
            decisions,
            always_apply_linear=kind.is_diagonal_only,
            fuse_loss=kind.includes_second_order,
        )

    def _linearize_with_rules(self, batch: Batch) -> GraphLinearization | None:
        dispatcher = self._create_dispatcher(
            self.leaves, torch.bfloat16 if self.use_bfloat16 else self.leaves.dtype
        )
        linearization = self.record(batch, dispatcher)
        if self._has_changed_attention(batch, linearization):
            return None
        if not dispatcher.signatures <= self.state.rule_signatures:
            # A loss that is not finite is reported as that, and says nothing about the rules.
            if linearization.weight and not linearization.loss.isfinite():
                return linearization
            if not self._validate(batch, dispatcher.decisions):
                return None
            if linearization.weight:
                self.state.rule_signatures |= dispatcher.signatures
                self.state.is_twice_differentiable = True
        self.uses_rules |= bool(dispatcher.signatures)
        return linearization

    def _has_changed_attention(self, batch: Batch, linearization: GraphLinearization) -> bool:
        """A feature that "sdpa" lacks may affect only long inputs, which a probe would miss."""
        if (
            self.is_stochastic
            or self.use_bfloat16
            or not (linearization.weight and self._replaces_attention())
        ):
            return False
        expected = self.problem.compute_weighted_loss(batch, self.leaves)
        error = abs(scale_loss(linearization.loss, linearization.weight) - expected)
        return error > get_loss_tolerance(self.leaves.dtype) * abs(expected)

    def _replaces_attention(self) -> bool:
        model = self.problem.objective.model
        return self.state.can_replace_attention and has_replaceable_attention(model)

    def _validate(self, batch: Batch, decisions: list[bool]) -> bool:
        problem, leaves = self.problem, self.leaves
        if problem.kind.is_diagonal_only:
            problem = replace(problem, kind=HessianLinearization)
        if (subset := select_representatives(problem.subset)).size < problem.subset.size:
            problem, leaves = replace(problem, subset=subset), LeafParameters(subset, leaves.dtype)
        fused = AutogradBackend(problem, leaves, self.state)
        reference = AutogradBackend(replace(problem, should_recompute=False), leaves, self.state)

        def linearize(probe: Batch) -> GraphLinearization:
            dispatcher = self._create_dispatcher(leaves, leaves.dtype, iter(decisions))
            return fused.record(probe, dispatcher)

        with use_precision("highest"):
            return verify_against_autograd(linearize, reference.linearize, leaves, batch)
