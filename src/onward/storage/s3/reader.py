"""An object as a seekable file.

A restore reads tensors in the model's order, which runs forward through a few regions of the file at once
(one for each width of type). So several blocks are kept, and those after the one in use are fetched ahead.
"""

import io
import os
from concurrent.futures import Future
from typing import Any

from onward.storage.s3.bucket import Block, Bucket

BLOCK_BYTES = 8 * 2**20
_AHEAD = 2
_KEPT = 8


class ObjectReader(io.RawIOBase):
    def __init__(self, bucket: Bucket, name: str) -> None:
        self._bucket = bucket
        self._name = name
        self._position = 0
        self._blocks: dict[int, Future[Block]] = {0: bucket.start_reading(name, 0, BLOCK_BYTES)}
        self.entry = self._blocks[0].result().of

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.entry.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self.entry.size:
            return 0
        number, start = divmod(self._position, BLOCK_BYTES)
        block = self._fetch(number)
        if number - 1 in self._blocks:
            for ahead in range(number + 1, min(number + _AHEAD, (self.entry.size - 1) // BLOCK_BYTES) + 1):
                self._fetch(ahead)
        data = memoryview(block.result().data)[start : start + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._blocks.clear()
        super().close()

    def _fetch(self, number: int) -> Future[Block]:
        """Also marks the block as the latest used."""
        if number in self._blocks:
            self._blocks[number] = self._blocks.pop(number)
        else:
            start = number * BLOCK_BYTES
            self._blocks[number] = self._bucket.start_reading(
                self._name, start, BLOCK_BYTES, self.entry.version
            )
        if len(self._blocks) > _KEPT:
            del self._blocks[next(iter(self._blocks))]
        return self._blocks[number]
