"""Averaging saved checkpoints, one tensor at a time."""

from talweg.averaging.checkpoints.average import CheckpointAverage, average_checkpoints
from talweg.averaging.checkpoints.output import write_checkpoint_mean

__all__ = ["CheckpointAverage", "average_checkpoints", "write_checkpoint_mean"]
