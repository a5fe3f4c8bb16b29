"""Collectives, error propagation between ranks, and FSDP2 shards."""
