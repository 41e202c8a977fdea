"""Reads parts of a log, which may be huge and in a bucket. metrics.jsonl is in step order."""

import io
import os
from bisect import bisect_left
from collections.abc import Iterator
from itertools import dropwhile, islice, takewhile
from pathlib import Path
from typing import IO, Any

from onward.metrics.jsonl import parse_rows
from onward.storage.folder import Folder
from onward.storage.log_pieces import LogReader

Row = dict[str, Any]
_BUFFER_BYTES = 2**14


def open_log(folder: Folder, name: str) -> IO[bytes]:
    """Open a log for random access. It is empty if there is no such log."""
    return io.BufferedReader(LogReader(folder, name), _BUFFER_BYTES)


def last_rows(log: IO[bytes], length: int) -> list[Row]:
    """Return the rows in the last `length` bytes."""
    log.seek(max(0, log.seek(0, os.SEEK_END) - length))
    return list(_rows_from(io.BytesIO(log.read(length)), 0))


def rows_at(log: IO[bytes], step: int, near: int) -> list[Row]:
    """Return a step's rows. `near` is where to start looking: the log's length when that step was saved."""
    near, reach = min(near, log.seek(0, os.SEEK_END)), 2**12
    while (start := max(0, near - reach)) and _is_reached(log, start, step):
        reach *= 2
    rows = dropwhile(lambda row: row["step"] < step, _rows_from(log, start))
    return list(takewhile(lambda row: row["step"] == step, rows))


def training_rows_around(path: Path, step: int) -> tuple[Row | None, Row | None]:
    """Return the last training row before the step, and the first at it or after it."""
    if not path.is_file():
        return None, None
    with open(path, "rb") as log:
        offset, reach, before = offset_of(log, step), 2**12, list[Row]()
        after = next(filter(_is_training, _rows_from(log, offset)), None)
        while not before and reach < 2 * offset + 2**13:
            rows = takewhile(lambda row: row["step"] < step, _rows_from(log, max(0, offset - reach)))
            before, reach = list(filter(_is_training, rows)), 2 * reach
    return before[-1] if before else None, after


def _is_training(row: Row) -> bool:
    return row.get("split") == "train"


def offset_of(log: IO[bytes], step: int) -> int:
    return bisect_left(range(log.seek(0, os.SEEK_END)), True, key=lambda at: _is_reached(log, at, step))


def _is_reached(log: IO[bytes], offset: int, step: int) -> bool:
    return all(row["step"] >= step for row in islice(_rows_from(log, offset), 1))


def _rows_from(log: IO[bytes], offset: int) -> Iterator[Row]:
    """Yield the whole rows that begin at the offset or after it."""
    log.seek(max(0, offset - 1))
    if offset:
        log.readline()
    yield from (row for row in parse_rows(log) if isinstance(row.get("step"), int))
