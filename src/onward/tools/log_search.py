"""Finds one step's rows in metrics.jsonl by bisection, since the log is in step order and may be huge."""

import json
import os
from bisect import bisect_left
from collections.abc import Iterator
from itertools import islice, takewhile
from typing import IO, Any


def rows_at(log: IO[bytes], step: int) -> list[dict[str, Any]]:
    def is_reached(offset: int) -> bool:
        return all(row["step"] >= step for row in islice(_rows_from(log, offset), 1))

    start = bisect_left(range(log.seek(0, os.SEEK_END)), True, key=is_reached)
    return list(takewhile(lambda row: row["step"] == step, _rows_from(log, start)))


def _rows_from(log: IO[bytes], offset: int) -> Iterator[dict[str, Any]]:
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
