"""The metrics again, as TensorBoard's event files."""

import textwrap
import time
from pathlib import Path
from typing import Any

BOARD = "tensorboard"
_STRING = 7  # DT_STRING, of TensorFlow's types


class Board:
    """Writes on the caller's thread, so that a row is in the file before the checkpoint that follows it."""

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
        # it meets, so the first start writes one too.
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
