import os

import pytest

from talweg.storage.atomic import write_atomically


def test_only_stale_staging_directories_are_removed(tmp_path):
    names = [".talweg-abcdefgh", ".talweg-00000000-1-abcdefgh", ".talweg-my-notes"]
    for name in (*names, ".talweg-00000000-2-abcdefgh"):
        (tmp_path / name).mkdir()
    for name in names:
        os.utime(tmp_path / name, (0, 0))
    with write_atomically(tmp_path / "outer") as outer:
        outer.write_text("outer")
        with write_atomically(tmp_path / "inner") as inner:
            inner.write_text("inner")
    remaining = {path.name for path in tmp_path.iterdir()}
    assert remaining == {"outer", "inner", ".talweg-my-notes", ".talweg-00000000-2-abcdefgh"}


def test_an_error_that_is_not_a_write_failure_is_unchanged(tmp_path):
    with pytest.raises(RuntimeError, match="shapes"), write_atomically(tmp_path / "a") as staged:
        staged.write_text("partial")
        raise RuntimeError("shapes")
    assert not list(tmp_path.iterdir())
