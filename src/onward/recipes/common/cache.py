"""Arrays that are slow to compute, kept on disk so that a restart need not compute them again.

An entry is a checksum followed by a safetensors payload. The cache only ever saves time: an entry that
is missing, damaged or cannot be written is computed as if there were no cache. Entries hold the user's
data, so only that user can read them.
"""

import json
import os
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.numpy
import xxhash
from numpy.typing import NDArray

from onward.toolkit import may_store

Arrays = dict[str, NDArray[Any]]

_CHECKSUM_BYTES = 16


def cached_arrays(kind: str, key: object, compute: Callable[[], Arrays]) -> Arrays:
    """What `compute` returns. `key` is any JSON value, and must hold all that the result depends on."""
    if (path := entry_path(kind, key)) is None:
        return compute()
    arrays = _read(path)
    if arrays is None:
        arrays = compute()
        if may_store():
            _write(path, arrays)
    return arrays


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


def entry_path(kind: str, key: object) -> Path | None:
    """Where an entry lies. Its kind's folder is closed to other users, if it was open."""
    if (folder := cache_folder()) is None:
        return None
    with suppress(OSError):  # it may be missing, read-only or another user's
        if (mode := (folder / kind).stat().st_mode) & 0o077:
            (folder / kind).chmod(mode & 0o700)
    return folder / kind / hash_json(key)


def cache_folder() -> Path | None:
    try:
        if folder := os.environ.get("ONWARD_CACHE"):
            return Path(folder).expanduser()
        return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "onward"
    except RuntimeError:  # a container's user may have no home
        return None


def make_private_folders(*folders: Path) -> None:
    """Makes each in turn for this user alone. One that exists stays as it is."""
    for folder in folders:
        folder.mkdir(0o700, parents=True, exist_ok=True)


def create_private(path: Path) -> IO[bytes]:
    """Opens a new file that only this user can read. It replaces a link, and never writes through one."""
    path.unlink(missing_ok=True)
    return open(path, "x+b", opener=lambda name, flags: os.open(name, flags, 0o600))


def _read(path: Path) -> Arrays | None:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    checksum, payload = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return safetensors.numpy.load(payload) if checksum == xxhash.xxh3_128_digest(payload) else None


def _write(path: Path, arrays: Arrays) -> None:
    payload = safetensors.numpy.save({name: np.asarray(array, order="C") for name, array in arrays.items()})
    # Each writer has its own draft, so processes that race can only replace one whole entry by another.
    draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        make_private_folders(path.parent.parent, path.parent)
        with create_private(draft) as file:
            file.write(xxhash.xxh3_128_digest(payload) + payload)
        draft.replace(path)
    except OSError:
        with suppress(OSError):
            draft.unlink()
