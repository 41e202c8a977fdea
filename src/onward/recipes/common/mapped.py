"""Flat arrays too large for memory: computed once, piece by piece, and mapped from the cache ever after.

An entry is a folder with a file for each array, and an index of their types and checksums, written last.
"""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from io import BufferedIOBase
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import numpy as np
import xxhash
from filelock import FileLock
from numpy.typing import NDArray

from onward import OnwardError
from onward.recipes.common.cache import Arrays, create_private, entry_path, hash_json, make_private_folders
from onward.toolkit import may_store

NOTES = "notes"
"""The name of an array that tells about the data. It is no part of the fingerprint."""

_INDEX = "index.json"


class Mapped(NamedTuple):
    arrays: Arrays
    fingerprint: str


def mapped_arrays(kind: str, key: object, compute: Callable[[], Iterable[Arrays]]) -> Mapped:
    """The pieces that `compute` yields, joined by name. `key` must hold all that they depend on."""
    entry = entry_path(kind, key)
    if entry and (found := _open(entry)):
        return found
    if not may_store():
        with _explained(tempfile.gettempdir(), "TMPDIR"):
            return _in_unnamed_files(compute())
    if entry is None:
        raise OnwardError("There is no home folder to cache the data in. Set ONWARD_CACHE to a folder.")
    with _explained(entry.parent.parent, "ONWARD_CACHE"):
        make_private_folders(entry.parent.parent, entry.parent)
        with FileLock(entry.with_suffix(".lock"), mode=0o600):  # one process computes and the rest wait
            return _open(entry) or _write(entry, compute())


def as_lines(*values: object) -> NDArray[np.uint8]:
    """Turns JSON values into a piece of an array."""
    return np.frombuffer("".join(f"{json.dumps(value)}\n" for value in values).encode(), np.uint8)


def from_lines(arrays: Arrays, name: str) -> list[Any]:
    """Reads back all that `as_lines` gave under a name."""
    return list(map(json.loads, arrays[name].tobytes().splitlines())) if name in arrays else []


@contextmanager
def _explained(folder: object, variable: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OnwardError(
            f"The prepared data cannot be written to {folder}: {error.strerror}. "
            f"Set {variable} to a folder that you can write to, with room for it."
        ) from None


def _open(entry: Path) -> Mapped | None:
    try:
        index = json.loads((entry / _INDEX).read_bytes())
        listed = index["files"]
        if index["checksum"] != hash_json(listed):
            return None
        with ExitStack() as stack:
            files = {name: stack.enter_context(open(entry / name, "rb")) for name in listed}
            is_whole = all(_checksum(files[name]) == checksum for name, (_, checksum) in listed.items())
            return _map(files, listed) if is_whole else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _write(entry: Path, pieces: Iterable[Arrays]) -> Mapped:
    """Replaces what a kill or damage left, file by file: the folder may hold others' files too."""
    made: list[Path] = []

    def create(name: str) -> IO[bytes]:
        made.append(entry / name)
        return create_private(entry / name)

    make_private_folders(entry)
    try:
        with ExitStack() as stack:
            files, listed = _fill(lambda name: stack.enter_context(create(name)), pieces)
            with create(_INDEX) as index:
                index.write(json.dumps({"files": listed, "checksum": hash_json(listed)}).encode())
            return _map(files, listed)
    except BaseException:
        with suppress(OSError):
            for path in made:
                path.unlink(missing_ok=True)
            entry.rmdir()
        raise


def _in_unnamed_files(pieces: Iterable[Arrays]) -> Mapped:
    """The system frees such a file with its last mapping, so not even a kill leaves it behind."""
    with ExitStack() as stack:
        return _map(*_fill(lambda _: stack.enter_context(tempfile.TemporaryFile()), pieces))


def _fill(
    create: Callable[[str], IO[bytes]], pieces: Iterable[Arrays]
) -> tuple[dict[str, IO[bytes]], dict[str, list[str]]]:
    """Each array's file, and its type and checksum."""
    files: dict[str, IO[bytes]] = {}
    types = {}
    for piece in pieces:
        for name, array in piece.items():
            if name not in files:
                files[name], types[name] = create(name), array.dtype
            files[name].write(array.astype(types[name], copy=False).tobytes())
    return files, {name: [dtype.str, _checksum(files[name])] for name, dtype in types.items()}


def _map(files: Mapping[str, IO[bytes]], listed: Mapping[str, Sequence[str]]) -> Mapped:
    arrays = {name: _map_file(files[name], dtype) for name, (dtype, _) in listed.items()}
    return Mapped(arrays, hash_json({name: facts for name, facts in listed.items() if name != NOTES}))


def _map_file(file: IO[bytes], dtype: str) -> NDArray[Any]:
    if not file.seek(0, os.SEEK_END):  # an empty file cannot be mapped
        return np.zeros(0, dtype)
    # As a plain array, since a memmap's slices are several times slower to make.
    return np.asarray(np.memmap(file, dtype, "r"))


def _checksum(file: IO[bytes]) -> str:
    file.seek(0)
    return hashlib.file_digest(cast(BufferedIOBase, file), xxhash.xxh3_128).hexdigest()
