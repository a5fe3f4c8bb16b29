"""Callbacks for Lightning and for the Transformers Trainer. Each module needs its framework."""
