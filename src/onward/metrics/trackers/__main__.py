"""Follows a run's log and sends its numbers to one tracker: python -m onward.metrics.trackers TRACKER LOG

Standard input gives a line of JSON on the run, and later a word on how it ended. Each connection goes
through the log from its first row, and the tracker's class leaves out what has arrived before.
"""

import json
import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from importlib import import_module
from typing import IO, Any

from onward.metrics.jsonl import is_number, parse_rows
from onward.metrics.progress import printable, say

_POLL_SECONDS, _LONGEST_PAUSE = 1.0, 60.0
_GIVE_UP_SECONDS = 30.0  # seconds without progress, once the run has ended
_BATCH_BYTES = 2**16


class Mirror:
    """Sends the log's rows to one tracker as they are written, and reconnects after any error."""

    def __init__(self, name: str, log: str, run: dict[str, Any]) -> None:
        self._name, self._log, self._run = name, log, run
        self._ending = ""
        self._has_ended = threading.Event()
        self._progressed_at = -math.inf

    def keep_trying(self) -> None:
        threading.Thread(target=self._await_the_end, daemon=True).start()
        pause = _POLL_SECONDS
        while True:
            is_last_try = self._has_ended.is_set()
            try:
                return self._follow()
            except Exception as error:
                reason = printable(str(error) or type(error).__name__)[:300]
                if is_last_try:
                    return self._give_up(reason)
                if pause == _POLL_SECONDS:
                    say(f"{self._name} cannot be reached. Training goes on, and it will catch up: {reason}")
            self._has_ended.wait(pause := min(2 * pause, _LONGEST_PAUSE))

    def _follow(self) -> None:
        tracker = import_module(f"{__package__}.to_{self._name}").Tracker(**self._run)
        with open(self._log, "rb") as log:
            while True:
                is_last = self._has_ended.is_set()
                while lines := _whole_lines(log):
                    tracker.send(list(_numbers_in(lines)))
                    self._progressed_at = time.monotonic()
                if is_last:
                    tracker.end(self._ending)
                    return
                self._has_ended.wait(_POLL_SECONDS)

    def _await_the_end(self) -> None:
        # Unbuffered, since Python aborts at exit if a thread holds the lock of sys.stdin.
        self._ending = _STANDARD_INPUT.readline().decode().strip()
        if not self._ending:  # the run was killed, and its next start may cut the log at any moment
            os._exit(0)
        self._progressed_at = time.monotonic()
        self._has_ended.set()
        while time.monotonic() - self._progressed_at < _GIVE_UP_SECONDS:
            time.sleep(_POLL_SECONDS)
        self._give_up(f"no answer for {_GIVE_UP_SECONDS:.0f} s")
        os._exit(0)

    def _give_up(self, reason: str) -> None:
        say(f"{self._name} has not got the whole log: {reason}\nThe same command sends the rest.")


def _whole_lines(log: IO[bytes]) -> list[bytes]:
    lines = log.readlines(_BATCH_BYTES)
    if lines and not lines[-1].endswith(b"\n"):
        log.seek(-len(lines.pop()), os.SEEK_CUR)
    return lines


def _numbers_in(lines: list[bytes]) -> Iterator[tuple[int, dict[str, float]]]:
    for row in parse_rows(lines):
        if row.keys() >= {"step", "split"}:
            step, split = row.pop("step"), row.pop("split")
            yield step, {f"{split}/{name}": float(value) for name, value in row.items() if is_number(value)}


if __name__ == "__main__":
    _STANDARD_INPUT = open(0, "rb", buffering=0, closefd=False)  # noqa: SIM115
    if first_line := _STANDARD_INPUT.readline():
        Mirror(sys.argv[1], sys.argv[2], json.loads(first_line)).keep_trying()
