"""An object as a seekable file.

A restore reads tensors in the model's order, which runs forward through a few regions of the file at once
(one for each width of type). So several blocks are kept, and those after the one in use are fetched ahead.
"""

import io
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

BLOCK_BYTES = 8 * 2**20
_AHEAD = 2
_KEPT = 8


class Entry(NamedTuple):
    """An object's size, and the ETag that tells its version from others."""

    size: int
    version: str


class Block(NamedTuple):
    """Some bytes of an object, and the version that they are of."""

    data: bytes
    of: Entry


class ObjectReader(io.RawIOBase):
    """Reads one version of an object in blocks, which `start_reading(start, length, version)` fetches.

    Given a range, it shows that as the whole file, and fetches nothing outside it.
    """

    def __init__(
        self,
        start_reading: Callable[[int, int, str | None], Future[Block]],
        start: int = 0,
        length: int = sys.maxsize,
    ) -> None:
        self._start_reading = start_reading
        self._start = start
        self._position = 0
        # HTTP has no empty range.
        self._blocks = {0: start_reading(start, max(1, min(BLOCK_BYTES, length)), None)}
        size, self._version = self._blocks[0].result().of
        self._size = min(length, size - start)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        number, start = divmod(self._position, BLOCK_BYTES)
        block = self._fetch(number)
        if number - 1 in self._blocks:
            for ahead in range(number + 1, min(number + _AHEAD, (self._size - 1) // BLOCK_BYTES) + 1):
                self._fetch(ahead)
        data = memoryview(block.result().data)[start : start + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._blocks.clear()
        super().close()

    def _fetch(self, number: int) -> Future[Block]:
        """Start to fetch a block unless it is kept, and mark it as the latest used."""
        if number in self._blocks:
            self._blocks[number] = self._blocks.pop(number)
        else:
            length = min(BLOCK_BYTES, self._size - number * BLOCK_BYTES)
            self._blocks[number] = self._start_reading(
                self._start + number * BLOCK_BYTES, length, self._version
            )
        if len(self._blocks) > _KEPT:
            del self._blocks[next(iter(self._blocks))]
        return self._blocks[number]
