"""Solvers and estimators on a matrix-vector product (matvec), independent of networks."""

from talweg.linalg.operator import Approximation, LinearOperator

__all__ = ["Approximation", "LinearOperator"]
