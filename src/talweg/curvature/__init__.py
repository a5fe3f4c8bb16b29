"""Curvature matrices of an objective, and what their spectra say."""

from talweg.curvature.density import Density, density
from talweg.curvature.eigenpairs import Eigenpairs, eigenpairs, sharpness_by_layer
from talweg.curvature.operators import Curvature, GaussNewton, Hessian
from talweg.curvature.spectrum import Spectrum, spectrum
from talweg.curvature.trace import Trace, trace

__all__ = [
    "Curvature",
    "Density",
    "Eigenpairs",
    "GaussNewton",
    "Hessian",
    "Spectrum",
    "Trace",
    "density",
    "eigenpairs",
    "sharpness_by_layer",
    "spectrum",
    "trace",
]
