"""The networks that the demo and the studies train."""

from talweg.studies.models.mlp import create_mlp

__all__ = ["create_mlp"]
