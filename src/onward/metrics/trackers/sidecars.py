"""Starts the trackers' processes, and tells them how the run has ended. Training never waits for them."""

import json
import subprocess
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from onward.errors import OnwardError, missing_extra, suggestion
from onward.metrics.progress import say

TRACKERS = ("mlflow", "wandb")
Ending = Literal["finished", "stopped", "left", "failed"]
"""A signal stops a run, and a `break` leaves it."""
_SECONDS_WHEN_STOPPED = 5  # a scheduler's SIGKILL is on its way, and the next start sends the rest


def checked_trackers(names: str | Iterable[str]) -> list[str]:
    chosen = list(dict.fromkeys([names] if isinstance(names, str) else names))
    for name in chosen:
        if name not in TRACKERS:
            raise OnwardError(f"There is no tracker {name}. {suggestion(str(name), TRACKERS)}")
        # A folder of that name in the working directory, such as wandb makes, has no origin.
        if not getattr(find_spec(name), "origin", None):
            raise missing_extra(f"The {name} tracker", name, name)
    return chosen


class Sidecars:
    """Runs one process for each tracker."""

    def __init__(self, trackers: list[str], log: Path, run: Mapping[str, Any]) -> None:
        """Start the processes. `run` has the `id`, `name` and `settings` that the trackers show."""
        self._processes = []
        for tracker in trackers:
            command = [sys.executable, "-P", "-m", __package__, tracker, str(log)]
            try:
                # In a session of its own, it outlives the Ctrl-C that asks the run to save and stop.
                process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
                )
            except OSError as error:
                say(f"The {tracker} tracker could not be started, and training goes on: {error}")
                continue
            self._processes.append(process)
            _tell(process, json.dumps(run))

    def close(self, ending: Ending) -> None:
        """Tell the processes how the run ended, and wait. Each gives up once it makes no progress."""
        try:
            for process in self._processes:
                _tell(process, "stopped" if ending == "left" else ending)
            for process in self._processes:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_SECONDS_WHEN_STOPPED if ending == "stopped" else None)
        finally:
            self.kill()

    def kill(self) -> None:
        while self._processes:
            with suppress(OSError), self._processes.pop() as process:
                process.kill()


def _tell(process: subprocess.Popen[bytes], line: str) -> None:
    assert process.stdin
    with suppress(OSError):
        process.stdin.write(f"{line}\n".encode())
        process.stdin.flush()
