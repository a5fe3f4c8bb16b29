"""Checkpoints and run logs on disk."""
