"""Flat arrays too large for memory: computed once, piece by piece, and mapped from the cache ever after.

An entry is a folder with a file for each array, and an index of their types and checksums, written last.
"""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import xxhash
from filelock import FileLock
from numpy.typing import NDArray

from onward.errors import OnwardError
from onward.recipes.cache import Arrays, cache_folder, hash_json

_INDEX = "index.json"


class Mapped(NamedTuple):
    arrays: Arrays
    fingerprint: str


def mapped_arrays(kind: str, key: object, compute: Callable[[], Iterable[Arrays]]) -> Mapped:
    """The pieces that `compute` yields, joined by name. `key` must hold all that they depend on."""
    if (folder := cache_folder()) is None:
        raise OnwardError("There is no home folder to cache the data in. Set ONWARD_CACHE to a folder.")
    entry = folder / kind / hash_json(key)
    try:
        if found := _open(entry):
            return found
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_suffix(".lock")):  # of several processes, one computes and the rest wait
            return _open(entry) or _write(entry, compute())
    except OSError as error:
        raise OnwardError(
            f"The prepared data cannot be cached in {folder}: {error.strerror}. "
            "Set ONWARD_CACHE to a folder that you can write to, with room for it."
        ) from None


def _open(entry: Path) -> Mapped | None:
    try:
        index = json.loads((entry / _INDEX).read_bytes())
        files = index["files"]
        is_whole = index["checksum"] == hash_json(files) and all(
            _checksum(entry / name) == checksum for name, (_, checksum) in files.items()
        )
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return _map(entry, files) if is_whole else None


def _write(entry: Path, pieces: Iterable[Arrays]) -> Mapped:
    shutil.rmtree(entry, ignore_errors=True)  # what a kill left, or a damaged entry
    entry.mkdir()
    opened: dict[str, IO[bytes]] = {}
    types = {}
    try:
        with ExitStack() as stack:
            for piece in pieces:
                for name, array in piece.items():
                    if name not in opened:
                        opened[name], types[name] = stack.enter_context(open(entry / name, "wb")), array.dtype
                    opened[name].write(array.astype(types[name], copy=False).tobytes())
    except BaseException:
        shutil.rmtree(entry, ignore_errors=True)
        raise
    files = {name: [dtype.str, _checksum(entry / name)] for name, dtype in types.items()}
    (entry / _INDEX).write_text(json.dumps({"files": files, "checksum": hash_json(files)}))
    return _map(entry, files)


def _map(entry: Path, files: dict[str, list[str]]) -> Mapped:
    arrays = {name: _map_file(entry / name, dtype) for name, (dtype, _) in files.items()}
    return Mapped(arrays, hash_json(files))


def _map_file(path: Path, dtype: str) -> NDArray[Any]:
    if not path.stat().st_size:  # which cannot be mapped
        return np.zeros(0, dtype)
    # As a plain array, since a memmap's slices are several times slower to make.
    return np.asarray(np.memmap(path, dtype, "r"))


def _checksum(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
