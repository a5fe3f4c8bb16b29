"""An Objective from a Hugging Face or timm model and a data file or image directory."""

import lazy_loader

# Lazy, so that reading a data file does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
