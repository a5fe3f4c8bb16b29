"""Where averaging and curvature meet: advice, rankings and slices of the loss."""

from talweg.analysis.advice import Advice, advise
from talweg.analysis.rank import Ranking, rank
from talweg.analysis.slices import direction_effects, eigenlines, plane, rays, segment

__all__ = [
    "Advice",
    "Ranking",
    "advise",
    "direction_effects",
    "eigenlines",
    "plane",
    "rank",
    "rays",
    "segment",
]
