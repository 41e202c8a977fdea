"""The cache of arrays that are slow to compute, so that a restart need not compute them again.

An entry is found by its kind and its key, a JSON value that must hold all that the arrays depend on. It is a
folder with a file for each array, and an index of their types and checksums, written last. An entry that is
missing or damaged is computed again. Entries hold the user's data, so only that user can read them.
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
import safetensors.numpy
import xxhash
from filelock import FileLock
from numpy.typing import NDArray

from onward import OnwardError
from onward.toolkit import may_store

Arrays = dict[str, NDArray[Any]]

NOTES = "notes"
"""The name of an array that tells about the data. It is no part of the fingerprint."""

_INDEX = "index.json"
_PACKED = "packed"


class Mapped(NamedTuple):
    """The arrays of an entry, and a hash of their types and contents."""

    arrays: Arrays
    fingerprint: str


def cached_arrays(kind: str, key: object, compute: Callable[[], Arrays]) -> Arrays:
    """Return what `compute` returns, in memory. A cache that cannot be written only costs time."""
    entry = _entry_path(kind, key)
    if entry and (found := _open(entry)):
        return safetensors.numpy.load(found.arrays[_PACKED].tobytes())
    arrays = compute()
    if entry and may_store():
        packed = safetensors.numpy.save({name: np.asarray(each, order="C") for name, each in arrays.items()})
        with suppress(OSError, NotImplementedError):  # the latter from a file system without locks
            _store(entry, lambda: [{_PACKED: np.frombuffer(packed, np.uint8)}])
    return arrays


def mapped_arrays(kind: str, key: object, compute: Callable[[], Iterable[Arrays]]) -> Mapped:
    """Join the flat pieces that `compute` yields by name, and map them from disk."""
    entry = _entry_path(kind, key)
    if entry and (found := _open(entry)):
        return found
    if not may_store():
        with _explained(tempfile.gettempdir(), "TMPDIR"):
            return _in_unnamed_files(compute())
    if entry is None:
        raise OnwardError("There is no home folder to cache the data in. Set ONWARD_CACHE to a folder.")
    with _explained(entry.parent.parent, "ONWARD_CACHE"):
        return _store(entry, compute)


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
            is_whole = all(hash_file(files[name]) == checksum for name, (_, checksum) in listed.items())
            return _map(files, listed) if is_whole else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _store(entry: Path, compute: Callable[[], Iterable[Arrays]]) -> Mapped:
    _make_private_folders(entry.parent.parent, entry.parent)
    with FileLock(entry.with_suffix(".lock"), mode=0o600):  # one process computes and the rest wait
        return _open(entry) or _write(entry, compute())


def _write(entry: Path, pieces: Iterable[Arrays]) -> Mapped:
    """Replaces what a kill or damage left, file by file: the folder may hold others' files too."""
    made: list[Path] = []

    def create(name: str) -> IO[bytes]:
        made.append(entry / name)
        return _create_private(entry / name)

    _make_private_folders(entry)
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
    for file in files.values():
        file.seek(0)
    return files, {name: [dtype.str, hash_file(files[name])] for name, dtype in types.items()}


def _map(files: Mapping[str, IO[bytes]], listed: Mapping[str, Sequence[str]]) -> Mapped:
    arrays = {name: _map_file(files[name], dtype) for name, (dtype, _) in listed.items()}
    return Mapped(arrays, hash_json({name: facts for name, facts in listed.items() if name != NOTES}))


def _map_file(file: IO[bytes], dtype: str) -> NDArray[Any]:
    if not file.seek(0, os.SEEK_END):  # an empty file cannot be mapped
        return np.zeros(0, dtype)
    # As a plain array, since a memmap's slices are several times slower to make.
    return np.asarray(np.memmap(file, dtype, "r"))


def fingerprint(arrays: Mapping[str, NDArray[Any]]) -> str:
    """A hash of the arrays' names, types, shapes and values."""
    digest = xxhash.xxh3_128()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.str} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def hash_json(value: object) -> str:
    digest = xxhash.xxh3_128()
    # Piece by piece, since a key may hold a whole corpus.
    for piece in json.JSONEncoder(sort_keys=True).iterencode(value):
        digest.update(piece.encode())
    return digest.hexdigest()


def hash_file(file: IO[bytes]) -> str:
    """Hash a file from its present position to its end."""
    return hashlib.file_digest(cast(BufferedIOBase, file), xxhash.xxh3_128).hexdigest()


def _entry_path(kind: str, key: object) -> Path | None:
    """Where an entry lies. Its kind's folder is closed to other users, if it was open."""
    if (folder := _cache_folder()) is None:
        return None
    with suppress(OSError):  # it may be missing, read-only or another user's
        if (mode := (folder / kind).stat().st_mode) & 0o077:
            (folder / kind).chmod(mode & 0o700)
    return folder / kind / hash_json(key)


def _cache_folder() -> Path | None:
    try:
        if folder := os.environ.get("ONWARD_CACHE"):
            return Path(folder).expanduser()
        return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "onward"
    except RuntimeError:  # a container's user may have no home
        return None


def _make_private_folders(*folders: Path) -> None:
    """Makes each in turn for this user alone. One that exists stays as it is."""
    for folder in folders:
        folder.mkdir(0o700, parents=True, exist_ok=True)


def _create_private(path: Path) -> IO[bytes]:
    """Opens a new file that only this user can read. It replaces a link, and never writes through one."""
    path.unlink(missing_ok=True)
    return open(path, "x+b", opener=lambda name, flags: os.open(name, flags, 0o600))
