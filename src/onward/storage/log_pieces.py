"""Logs that are stored in pieces, because objects in a bucket cannot be appended to.

A piece never changes, and counts only once the index lists it. So one atomic write decides what every
log holds, and no leftover of a killed run can win. A log that the index does not list is a whole file.
"""

import io
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import xxhash

METRICS = "metrics.jsonl"
EVENTS = "events.jsonl"
BOARD = "tensorboard"
PIECES = "pieces"
INDEX = f"{PIECES}/index.json"

Opener = Callable[[str], io.BufferedIOBase]
_CHUNK = 2**20


class LogPiece(NamedTuple):
    """Names a stretch of a log, and counts how often it has been merged."""

    file: str
    """Under `PIECES`, or the log's own name for the start of the whole file that an earlier run left."""
    length: int
    merges: int
    checksum: str


Index = dict[str, list[LogPiece]]


class Files(Protocol):
    """Reads the files of a run folder, for its logs."""

    def size(self, name: str) -> int | None: ...

    def open(self, name: str) -> io.BufferedIOBase: ...

    def read_range(self, name: str, start: int, length: int) -> bytes: ...


def is_log(name: str) -> bool:
    return name in (METRICS, EVENTS) or bool(re.fullmatch(rf"{BOARD}/events\.out\.tfevents\.[\w.-]+", name))


def encode_index(index: Index) -> bytes:
    return json.dumps(index).encode() + b"\n"


def read_index(open_file: Opener) -> Index:
    """A damaged index counts as empty. The checkpoint's checksum of the log then reports what is lost."""
    with suppress(FileNotFoundError, NotADirectoryError), open_file(INDEX) as file:
        text = file.read()
        with suppress(ValueError, TypeError, AttributeError, RecursionError):
            index = {log: [LogPiece(*piece) for piece in pieces] for log, pieces in json.loads(text).items()}
            if all(is_log(log) and all(_is_sound(log, piece) for piece in index[log]) for log in index):
                return index
    return {}


def join(open_file: Opener, pieces: list[LogPiece]) -> Iterator[bytes]:
    """A log's contents, up to the first piece that is missing or short."""
    with suppress(FileNotFoundError):
        for piece in pieces:
            with open_file(piece.file) as file:
                left = piece.length
                while chunk := file.read(min(left, _CHUNK)):
                    left -= len(chunk)
                    yield chunk
            if left:
                return


class LogReader(io.RawIOBase):
    """Reads a log as a seekable file, whether in pieces or whole. Only what is asked for is fetched."""

    def __init__(self, files: Files, log: str) -> None:
        self._files = files
        self._log = log
        self._pieces = self._find_pieces()
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, sum(piece.length for piece in self._pieces))[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        # A live run may merge a piece away at any time. Its bytes keep their place in the log.
        while (data := self._read(len(buffer))) is None and (latest := self._find_pieces()) != self._pieces:
            self._pieces = latest
        data = data or b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _read(self, length: int) -> bytes | None:
        """None if the piece is missing."""
        start = self._position
        for piece in self._pieces:
            if start < piece.length:
                try:
                    return self._files.read_range(piece.file, start, min(length, piece.length - start))
                except FileNotFoundError:
                    return None
            start -= piece.length
        return b""

    def _find_pieces(self) -> list[LogPiece]:
        pieces = read_index(self._files.open).get(self._log)
        return [LogPiece(self._log, self._files.size(self._log) or 0, 0, "")] if pieces is None else pieces


def checksum_of(file: io.BufferedIOBase, length: int) -> str:
    """Of the next `length` bytes."""
    running = xxhash.xxh3_128()
    while chunk := file.read(min(length, _CHUNK)):
        running.update(chunk)
        length -= len(chunk)
    return running.hexdigest()


def _is_sound(log: str, piece: LogPiece) -> bool:
    stays_inside = piece.file == log or bool(re.fullmatch(rf"{PIECES}/[0-9a-f]{{32}}", piece.file))
    return stays_inside and all(type(count) is int and count >= 0 for count in (piece.length, piece.merges))
