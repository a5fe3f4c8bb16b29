"""Whether to average a run's checkpoints, which ones, and why."""

from talweg.analysis.advice.pipeline import advise
from talweg.analysis.advice.result import Advice

__all__ = ["Advice", "advise"]
