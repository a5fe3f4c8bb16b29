"""Training dynamics: per-step signals, curvature, and the diagnosis of instabilities."""

import lazy_loader

# Lazy, because `phases` must not import torch, which the Tracker needs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
