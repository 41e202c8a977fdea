"""Who can read the cache, and what stays out of it."""

import os
import tempfile
from pathlib import Path

import numpy as np
import pytest

from onward.recipes.common.cache import NOTES, cached_arrays, mapped_arrays
from onward.trainer.caching import storing_nothing

ARRAYS = {"values": np.arange(5)}
either_cache = pytest.mark.parametrize(
    "read",
    [
        lambda compute: cached_arrays("kind", 1, compute),
        lambda compute: mapped_arrays("kind", 1, lambda: [compute()]).arrays,
    ],
    ids=["in memory", "mapped"],
)


@either_cache
def test_the_cache_is_private_whatever_the_umask_and_an_open_one_is_closed(read):
    umask = os.umask(0)
    try:
        read(lambda: ARRAYS)
    finally:
        os.umask(umask)
    assert {path.stat().st_mode & 0o077 for path in [Path("cache"), *Path("cache").rglob("*")]} == {0}

    Path("cache/kind").chmod(0o755)
    assert read(lambda: pytest.fail("the entry was lost"))["values"].tolist() == [0, 1, 2, 3, 4]
    assert Path("cache/kind").stat().st_mode & 0o777 == 0o700


@either_cache
def test_what_must_not_be_stored_leaves_no_file_anywhere(read, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(Path.cwd()))

    with storing_nothing():
        arrays = read(lambda: ARRAYS)

    assert arrays["values"].tolist() == [0, 1, 2, 3, 4]
    assert not list(Path().iterdir())


def test_mending_an_entry_spares_other_files_and_the_targets_of_links():
    mapped_arrays("kind", 1, lambda: [ARRAYS])
    (values,) = Path("cache").rglob("values")
    for path in (Path("target"), values.with_name("mine")):
        path.write_text("the user's")
    values.unlink(), values.symlink_to(Path("target").absolute())

    assert mapped_arrays("kind", 1, lambda: [ARRAYS]).arrays["values"].tolist() == [0, 1, 2, 3, 4]
    assert Path("target").read_text() == values.with_name("mine").read_text() == "the user's"


def test_notes_leave_the_fingerprint_as_stored_runs_have_it():
    assert (
        mapped_arrays("kind", 1, lambda: [ARRAYS | {NOTES: np.ones(1)}]).fingerprint
        == "18d4b230694b658b622367884889db49"
    )
