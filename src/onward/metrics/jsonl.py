"""Writes and reads the lines of JSON that the logs hold."""

import json
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

METRICS = "metrics.jsonl"
EVENTS = "events.jsonl"

_encode = json.JSONEncoder(allow_nan=False).encode


def to_line(row: dict[str, Any]) -> bytes:
    try:
        return _encode(row).encode() + b"\n"
    except ValueError:
        return _encode(spelt_out(row)).encode() + b"\n"


def read_rows(path: Path, last_bytes: int | None = None) -> Iterator[dict[str, Any]]:
    """Yield the whole rows of a log, or of its last bytes."""
    if not path.is_file():
        return
    with open(path, "rb") as file:
        if last_bytes is not None:
            file.seek(max(0, os.fstat(file.fileno()).st_size - last_bytes))
        yield from parse_rows(file)


def parse_rows(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """Yield the lines that are JSON objects, and skip any other, such as one that a kill has torn."""
    for line in lines:
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if isinstance(row, dict):
            yield row


def is_number(value: Any) -> bool:
    """Tell whether a value in a row is a number, which `float` can then read."""
    if type(value) in (int, bool):
        return bool(abs(value) < 1e308)
    return type(value) is float or value in ("NaN", "Infinity", "-Infinity")


def spelt_out(value: Any) -> Any:
    """Turn NaN and infinity, which JSON lacks, into text that float() and JavaScript's Number() read."""
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, dict):
        return {key: spelt_out(item) for key, item in value.items()}
    return [spelt_out(item) for item in value] if isinstance(value, list | tuple) else value
