"""Model selection: checkpoints, runs or a run's steps, compared by their curvature."""

from talweg.analysis.rank.checkpoints import rank
from talweg.analysis.rank.result import Ranking, compute_rank_correlation

__all__ = ["Ranking", "compute_rank_correlation", "rank"]
