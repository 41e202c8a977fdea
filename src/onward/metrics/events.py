"""Appends to events.jsonl what happened to a run and when. Unlike the metrics, it is never truncated."""

import os
import threading
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from onward.metrics.jsonl import EVENTS, to_line
from onward.redaction import redacted

_one_at_a_time = threading.Lock()  # the writer of checkpoints has events too


def event_line(event: str, step: int, **details: Any) -> bytes:
    time = datetime.now(UTC).isoformat(timespec="milliseconds")
    return to_line({"time": time, "event": event, "step": step, **redacted(details)})


def write_event(directory: Path, event: str, step: int, **details: Any) -> None:
    line = event_line(event, step, **details)
    with _one_at_a_time, open(directory / EVENTS, "a+b") as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # torn by a kill or a full disk, which would trip every JSON reader
                file.seek(0)
                file.truncate(file.read().rfind(b"\n") + 1)
        file.write(line)
