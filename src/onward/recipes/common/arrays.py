"""Reads arrays from .npy, .npz and IDX files. Nothing is unpickled."""

import math
import re
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from onward import OnwardError
from onward.recipes.common.files import open_bytes

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_SPLIT_WORDS = {"train": "train|training", "valid": "val|valid|validation|dev", "test": "test"}
_MOST_IN_MEMORY = 2**32  # bytes, of the formats that cannot be mapped
BAD_NPY = (ValueError, EOFError, OverflowError, TokenError)
"""What `np.load` raises for a file that is cut short, or whose header is damaged."""


def read_arrays(path: Path) -> Mapping[str, NDArray[Any]]:
    """By name. The one array of a .npy file is mapped, and like an IDX file's has no name."""
    with open_bytes(path) as file:  # which also tells if there is no such file
        if path.suffix.lower() not in (".npy", ".npz"):
            return {"": _read_idx(path, file)}
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"": loaded}
        with loaded:
            _require_within_limit(path, sum(member.file_size for member in loaded.zip.infolist()))
            return {name: array for name, array in loaded.items() if isinstance(array, np.ndarray)}
    except MemoryError:
        raise _too_large(path, "more than fits in memory") from None
    except (*BAD_NPY, OSError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise not_an_array(path, error) from None


def of_split(arrays: Mapping[str, NDArray[Any]], split: str) -> Mapping[str, NDArray[Any]]:
    """Where images have names such as x_train and x_test, each array belongs to one split."""

    def holds(name: str, words: str) -> bool:
        return bool(re.search(rf"(?<![a-z])({words})(?![a-z])", name, re.IGNORECASE))

    images = [name for name, array in arrays.items() if array.ndim > 2]
    if not any(holds(name, words) for name in images for words in _SPLIT_WORDS.values()):
        return arrays
    own = {name: array for name, array in arrays.items() if holds(name, _SPLIT_WORDS[split])}
    return own if own or len(images) > 1 else arrays


def not_an_array(file: object, error: BaseException) -> OnwardError:
    reason = str(error)
    if isinstance(error, OverflowError | TokenError):
        reason = "its header is damaged"
    elif "ickle" in reason or "Python" in reason:
        reason = "it holds Python objects, or is not NumPy's"
    return OnwardError(f"{file} cannot be read: {reason}. Save plain arrays with np.save or np.savez.")


def _read_idx(path: Path, file: IO[bytes]) -> NDArray[Any]:
    magic = file.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES or not magic[3]:
        raise OnwardError(f"{path} is in no known format. Give a folder, or a .zip, .npy, .npz or IDX file.")
    shape = [int.from_bytes(file.read(4), "big") for _ in range(magic[3])]
    dtype = np.dtype(_IDX_TYPES[magic[2]])
    _require_within_limit(path, size := math.prod(shape) * dtype.itemsize)
    try:
        content = file.read(size + 1)  # and no further: a small gzip file may go on and on
    except MemoryError:
        raise _too_large(path, "more than fits in memory") from None
    if not size or len(content) != size:
        raise OnwardError(
            f"{path} does not hold the array of shape {shape} that it announces. Download it again."
        )
    return np.frombuffer(content, dtype).reshape(shape)


def _require_within_limit(path: Path, size: int) -> None:
    if size > _MOST_IN_MEMORY:
        raise _too_large(path, f"{size:,} bytes, and the limit is {_MOST_IN_MEMORY:,}")


def _too_large(path: Path, amount: str) -> OnwardError:
    return OnwardError(
        f"{path} announces {amount}. Unless it is damaged, save the array as .npy, which is read from disk."
    )
