"""events.jsonl: what happened to a run and when. Unlike the metrics, it is never cut back."""

import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from onward.record.jsonl import EVENTS, to_line


def write_event(directory: Path, event: str, step: int, **details: Any) -> None:
    time = datetime.now(UTC).isoformat(timespec="milliseconds")
    line = to_line({"time": time, "event": event, "step": step, **details})
    with open(directory / EVENTS, "a+b") as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # torn by a kill or a full disk
                line = b"\n" + line
        file.write(line)
