"""Logs that are stored in pieces, because objects in a bucket cannot be appended to.

A piece never changes, and counts only once the index lists it. So one atomic write decides what every
log holds, and no leftover of a killed run can win. A log that the index does not list is a whole file.
"""

import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import xxhash

METRICS = "metrics.jsonl"
EVENTS = "events.jsonl"
BOARD = "tensorboard"
PIECES = "pieces"
INDEX = f"{PIECES}/index.json"

Opener = Callable[[str], io.BufferedIOBase]
_CHUNK = 2**20


class LogPiece(NamedTuple):
    file: str
    """Under `PIECES`, or the log's own name for the start of the whole file that an earlier run left."""
    length: int
    merges: int
    checksum: str


Index = dict[str, list[LogPiece]]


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
