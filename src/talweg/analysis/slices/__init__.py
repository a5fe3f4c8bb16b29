"""The loss along lines and over planes in weight space."""

from talweg.analysis.slices.directions import Eigenlines, Rays, eigenlines, rays
from talweg.analysis.slices.effects import Effects, direction_effects
from talweg.analysis.slices.solutions import Plane, Segment, plane, segment

__all__ = [
    "Effects",
    "Eigenlines",
    "Plane",
    "Rays",
    "Segment",
    "direction_effects",
    "eigenlines",
    "plane",
    "rays",
    "segment",
]
