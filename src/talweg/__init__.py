"""Weight averaging and Hessian curvature for people who train PyTorch networks."""

import lazy_loader

# The names are in __init__.pyi. They load on first use, so `talweg --help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("tasks")  # A subpackage: `talweg.tasks` works, and `import *` omits it.
