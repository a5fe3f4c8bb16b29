"""The exceptions that talweg raises deliberately. The command prints them without a traceback."""


class TalwegError(Exception):
    """A failure whose message names the cause and the fix."""


class InputError(TalwegError, ValueError):
    """An argument, a batch or a file is invalid."""


class NonFiniteError(TalwegError, FloatingPointError):
    """The loss, one of its derivatives or a weight is NaN or infinite."""


class ConvergenceError(TalwegError, RuntimeError):
    """A solver reached its limit of Hessian-vector products before it reached its tolerance."""


class DerivativeError(TalwegError, RuntimeError):
    """An operation of the model has a missing or incorrect second derivative."""


class CapacityError(TalwegError, MemoryError):
    """A computation needs more memory or disk space than is available."""
