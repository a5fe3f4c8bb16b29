"""Messages for the exceptions that are not faults in talweg."""

import site
import sysconfig
import traceback
from itertools import dropwhile
from pathlib import Path

from talweg.errors import TalwegError

TRACEBACK_VARIABLE = "TALWEG_TRACEBACK"

_PACKAGE_DIRECTORY = Path(__file__).resolve().parent.parent
_MAX_FRAME_COUNT = 5


def describe_failure(error: Exception) -> str | None:
    """Return a message for `error`, or None if it needs its full traceback."""
    if isinstance(error, TalwegError):
        return str(error)
    # The frames before talweg's first belong to its caller.
    frames = list(dropwhile(_is_outside_package, traceback.extract_tb(error.__traceback__)))
    if relevant := [frame for frame in frames if _is_user_code(frame)]:
        subject = "Your code"
    elif isinstance(error, OSError):
        return str(error)
    elif relevant := [f for f in frames if f.name == "forward" and _is_outside_package(f)][-1:]:
        subject = "The model's forward pass"
    else:
        return None
    return (
        f"{subject} raised {type(error).__name__}: {error}\n"
        + "".join(traceback.format_list(relevant[-_MAX_FRAME_COUNT:]))
        + f"Set {TRACEBACK_VARIABLE}=1 for the full traceback."
    )


def _is_outside_package(frame: traceback.FrameSummary) -> bool:
    return not Path(frame.filename).resolve().is_relative_to(_PACKAGE_DIRECTORY)


def _is_user_code(frame: traceback.FrameSummary) -> bool:
    path = Path(frame.filename).resolve()
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    is_installed = any(path.is_relative_to(Path(directory).resolve()) for directory in libraries)
    return path.is_file() and not is_installed and _is_outside_package(frame)
