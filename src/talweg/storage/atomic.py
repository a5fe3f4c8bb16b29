"""Atomic output: a file or directory is staged beside its target, then renamed."""

import os
import re
import shutil
import socket
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_STAGING_PREFIX = ".talweg-"
# `tempfile` appends eight characters. Earlier releases wrote no host and process ID.
_STAGING_NAME = re.compile(rf"{re.escape(_STAGING_PREFIX)}(?:([0-9a-f]{{8}})-(\d+)-)?\w{{8}}")
# A process on another host cannot be checked, so its staging directory expires instead.
_EXPIRY_SECONDS = 24 * 3600
_PROBE_BYTES = 1 << 20


@contextmanager
def write_atomically(
    target: str | os.PathLike[str], *, replace_directory: bool = False
) -> Iterator[Path]:
    """Yield a path for a file or directory, which is renamed to `target` if the block succeeds.

    An existing file is replaced; a non-empty directory only with `replace_directory`.
    """
    target = Path(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_stale_staging_directories(target.parent)
    prefix = f"{_STAGING_PREFIX}{_get_host_id()}-{os.getpid()}-"
    # Beside the target, because a rename is atomic only within one file system.
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=prefix) as staging_directory:
        staged = Path(staging_directory) / target.name
        try:
            yield staged
        except OSError as error:
            # A failed write names no file, or the staged one, which no longer exists.
            names = [str(name) for name in (error.filename, error.filename2) if name]
            if error.errno and (not names or staging_directory in names[-1]):
                raise OSError(error.errno, error.strerror, str(target)) from error
            raise
        except RuntimeError as error:
            # torch's archive writer raises RuntimeError and discards errno.
            if cause := _reproduce_write_error(Path(staging_directory)):
                raise OSError(cause.errno, cause.strerror, str(target)) from error
            raise
        if replace_directory and target.exists() and (target.is_dir() or staged.is_dir()):
            _swap_into_place(staged, target)
        else:
            staged.replace(target)


def _swap_into_place(staged: Path, target: Path) -> None:
    """A rename cannot replace a non-empty directory, so `target` is moved aside first."""
    previous = target.rename(staged.with_name(f"{staged.name}.previous"))
    try:
        staged.rename(target)
    except BaseException:
        previous.rename(target)
        raise


def _reproduce_write_error(staging_directory: Path) -> OSError | None:
    """Return the error of appending to the staged files, if the file system still refuses."""
    try:
        for path in filter(Path.is_file, staging_directory.rglob("*")):
            with path.open("ab") as file:
                file.write(bytes(_PROBE_BYTES))
    except OSError as error:
        return error
    return None


def _get_host_id() -> str:
    """Identify the scope of process IDs: the host, and on Linux the container's PID namespace."""
    namespace = Path("/proc/self/ns/pid")
    scope = socket.gethostname(), namespace.stat().st_ino if namespace.exists() else 0
    return f"{zlib.crc32(repr(scope).encode()):08x}"


def _remove_stale_staging_directories(parent: Path) -> None:
    """Remove what killed processes left. Another process may be doing the same."""
    for directory in parent.glob(f"{_STAGING_PREFIX}*"):
        if not (match := _STAGING_NAME.fullmatch(directory.name)):
            continue
        with suppress(OSError):
            if match[1] == _get_host_id():
                is_stale = not psutil.pid_exists(int(match[2]))
            else:
                modified = max(path.stat().st_mtime for path in [directory, *directory.rglob("*")])
                is_stale = time.time() - modified > _EXPIRY_SECONDS
            if is_stale:
                shutil.rmtree(directory)
