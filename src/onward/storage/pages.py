"""Writes large files past the page cache, which takes a seventh of the processor time."""

import errno
import fcntl
import mmap
import os
from collections.abc import Iterable
from typing import IO

_BLOCK = 2**23
_DIRECT = getattr(os, "O_DIRECT", 0)


def write_all(file: IO[bytes], pieces: Iterable[bytes | memoryview]) -> None:
    """Fill an empty file. A large one bypasses the page cache, so that it pushes no training data out."""
    if not (_DIRECT and isinstance(pieces, list) and sum(map(len, pieces)) > 4 * _BLOCK):
        file.writelines(pieces)
        return
    import numpy as np  # whose copies let go of the GIL

    block, filled = np.frombuffer(mmap.mmap(-1, _BLOCK), np.uint8), 0  # aligned, as a direct write must be
    is_direct = True
    for piece in pieces:
        rest = np.frombuffer(piece, np.uint8)
        while len(rest):
            taken, rest = rest[: _BLOCK - filled], rest[_BLOCK - filled :]
            block[filled : filled + len(taken)] = taken
            if (filled := (filled + len(taken)) % _BLOCK) == 0:
                written = _write_directly(file.fileno(), block.data) if is_direct else 0
                is_direct = written == _BLOCK
                file.write(block.data[written:])
    file.write(block.data[:filled])


def _write_directly(descriptor: int, block: memoryview) -> int:
    """Write a block past the page cache, and return how many bytes went: none where that is not offered."""
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | _DIRECT)
        return os.write(descriptor, block)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
            raise
        return 0
    finally:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
