"""Finds a step's rows in metrics.jsonl by bisection, since the log is in step order and may be huge."""

import json
import os
from bisect import bisect_left
from collections.abc import Iterator
from itertools import islice, takewhile
from pathlib import Path
from typing import IO, Any

Row = dict[str, Any]


def rows_at(log: IO[bytes], step: int) -> list[Row]:
    return list(takewhile(lambda row: row["step"] == step, _rows_from(log, _offset_of(log, step))))


def training_rows_around(path: Path, step: int) -> tuple[Row | None, Row | None]:
    """The last training row before the step, and the first at it or after it."""
    if not path.is_file():
        return None, None
    with open(path, "rb") as log:
        offset, reach, before = _offset_of(log, step), 2**12, list[Row]()
        after = next(filter(_is_training, _rows_from(log, offset)), None)
        while not before and reach < 2 * offset + 2**13:
            rows = takewhile(lambda row: row["step"] < step, _rows_from(log, max(0, offset - reach)))
            before, reach = list(filter(_is_training, rows)), 2 * reach
    return before[-1] if before else None, after


def _is_training(row: Row) -> bool:
    return row.get("split") == "train"


def _offset_of(log: IO[bytes], step: int) -> int:
    def is_reached(offset: int) -> bool:
        return all(row["step"] >= step for row in islice(_rows_from(log, offset), 1))

    return bisect_left(range(log.seek(0, os.SEEK_END)), True, key=is_reached)


def _rows_from(log: IO[bytes], offset: int) -> Iterator[Row]:
    """Those that begin at the offset or after it. A kill may have torn a line."""
    log.seek(max(0, offset - 1))
    if offset:
        log.readline()
    for line in log:
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            yield row
