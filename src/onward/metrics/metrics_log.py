"""Writes metrics.jsonl, and the same rows as TensorBoard's event files.

The log holds no clock values and is truncated on resume, so it equals an undisturbed run's.
"""

import json
import textwrap
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from onward.errors import OnwardError
from onward.metrics.jsonl import METRICS, read_rows, to_line
from onward.metrics.window import IfFinite, Latest
from onward.redaction import redacted

_FLUSH_SECONDS = 1.0
BOARD = "tensorboard"
_STRING = 7  # DT_STRING, of TensorFlow's types


class MetricsLog:
    """Appends rows to the log and to TensorBoard, and keeps the log's length and checksum."""

    def __init__(self, directory: Path, step: int, length: int) -> None:
        """Go on from a checkpoint at `step`, when the log had `length` bytes."""
        self._file = open(directory / METRICS, "a+b")  # noqa: SIM115
        self._running = xxhash.xxh3_128()
        self.length = self._keep_whole_lines(length)
        self.board = Board(directory, step)
        # TensorBoard can forget only whole steps, and this step's rows were logged before the checkpoint.
        for row in read_rows(directory / METRICS, last_bytes=2**16):
            if row.get("step") == step and "split" in row:
                self.board.add(row)
        self.files = [METRICS, self.board.name]
        self._flushed = 0.0

    @property
    def checksum(self) -> str:
        return self._running.hexdigest()

    def write(self, step: int, split: str, values: Mapping[str, Any]) -> None:
        row = {"step": step, "split": split, **values}
        line = to_line(row)
        self._file.write(line)
        self._running.update(line)
        self.length += len(line)
        self.board.add(row)
        if split != "train" or time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        self._file.flush()
        self.board.flush()
        self._flushed = time.monotonic()

    def close(self) -> None:
        try:
            self._file.close()
        finally:
            self.board.close()

    def _keep_whole_lines(self, length: int) -> int:
        self._file.seek(0)
        kept = whole = 0
        while chunk := self._file.read(min(2**20, length - kept)):
            self._running.update(chunk)
            if b"\n" in chunk:
                whole = kept + chunk.rindex(b"\n") + 1
            kept += len(chunk)
        if whole < kept:  # the log was damaged
            self._running.reset()
            return self._keep_whole_lines(whole)
        self._file.truncate(kept)
        return kept


def loggable(name: str, value: Any) -> Any:
    """Copy a value into a form that the log can hold. One on a GPU stays there, to spare a sync."""
    if name == "step":
        raise OnwardError("run.log() adds the step by itself. Leave `step` out, or call it something else.")
    if type(value) in (float, int, Latest, IfFinite):
        return value
    if hasattr(value, "shape") and hasattr(value, "item"):
        if value.shape and any(size != 1 for size in value.shape):
            raise OnwardError(
                f"The logged value `{name}` has shape {list(value.shape)}. Log its .mean(), or its .tolist()."
            )
        if not getattr(value, "is_cpu", True):
            return value.detach().clone()
        value = value.item()
        if type(value) is float:
            return value
    try:
        return redacted(json.loads(json.dumps(value)), name)
    except (TypeError, ValueError):
        raise OnwardError(
            f"The logged value `{name}` has type {type(value).__name__}. Log numbers, text or lists of them."
        ) from None


class Board:
    """Writes TensorBoard's events on the caller's thread, so that a row is stored before the next save."""

    def __init__(self, directory: Path, first_step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        (directory / BOARD).mkdir(exist_ok=True)
        # TensorBoard reads files in the order of their names, which must not depend on a host's clock.
        starts = len(list((directory / BOARD).glob("events.out.tfevents.*")))
        self.name = f"{BOARD}/events.out.tfevents.{starts:06d}.{int(time.time())}"
        self._records = RecordWriter(open(directory / self.name, "wb"))  # noqa: SIM115
        self._event = Event
        self._write(Event(file_version="brain.Event:2"))
        # Hides what an earlier start wrote from this step on. The reader ignores the first marker that
        # it finds, so the first start writes one too.
        self._write(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def add(self, row: dict[str, Any]) -> None:
        event = self._event(step=row["step"])
        for name, value in row.items():
            if name != "step" and isinstance(value, int | float) and abs(value) < 1e38:
                event.summary.value.add(tag=f"{row['split']}/{name}", simple_value=value)
        self._write(event)

    def add_sample(self, name: str, step: int, sample: bytes | str) -> None:
        event = self._event(step=step)
        value = event.summary.value.add(tag=f"samples/{name}")
        if isinstance(sample, bytes):
            value.image.encoded_image_string = sample
        else:
            value.metadata.plugin_data.plugin_name = "text"
            value.tensor.dtype = _STRING
            # TensorBoard reads Markdown, in which what is indented stays text.
            value.tensor.string_val.append(textwrap.indent(sample, "    ").encode(errors="replace"))
        self._write(event)

    def flush(self) -> None:
        self._records.flush()

    def close(self) -> None:
        self._records.close()

    def _write(self, event: Any) -> None:
        event.wall_time = time.time()
        self._records.write(event.SerializeToString())
