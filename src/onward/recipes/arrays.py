"""Reads arrays from .npy, .npz and IDX files. Nothing is unpickled."""

import math
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from onward.errors import OnwardError
from onward.recipes.tables.files import open_bytes

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_DAMAGE = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error, MemoryError)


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
            return {name: array for name, array in loaded.items() if isinstance(array, np.ndarray)}
    except _DAMAGE as error:
        raise not_an_array(path, error) from None


def not_an_array(file: object, error: BaseException) -> OnwardError:
    reason = (
        "it holds Python objects, or is not NumPy's"
        if "ickle" in str(error) or "Python" in str(error)
        else error
    )
    return OnwardError(f"{file} cannot be read: {reason}. Save plain arrays with np.save or np.savez.")


def _read_idx(path: Path, file: IO[bytes]) -> NDArray[Any]:
    magic = file.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES or not magic[3]:
        raise OnwardError(f"{path} is in no known format. Give a folder, or a .zip, .npy, .npz or IDX file.")
    shape = [int.from_bytes(file.read(4), "big") for _ in range(magic[3])]
    dtype, content = np.dtype(_IDX_TYPES[magic[2]]), file.read()
    if len(content) != math.prod(shape) * dtype.itemsize:
        raise OnwardError(
            f"{path} does not hold the array of shape {shape} that it announces. Download it again."
        )
    return np.frombuffer(content, dtype).reshape(shape)
