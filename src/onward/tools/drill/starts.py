"""One start of the drilled command, and the trace that it leaves."""

import os
import re
import shlex
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from onward.errors import OnwardError
from onward.metrics.jsonl import read_rows
from onward.run.kill_plan import DRILL_VARIABLE, TRACE, KillPlan
from onward.run.replay_plan import ReplayPlan

Row = dict[str, Any]
_OUTPUT = "output.txt"
_SHOWN_LINES = 25
_PATIENCE_SECONDS = 5
# torchrun's account of a failure follows the cause, and is long enough to push it out of sight.
_TORCHRUNS_LOG = re.compile(
    r"^[WE]\d{4} .* torch/distributed/\S+\] (failed \(exitcode(?s:.*)|.*\n)", re.MULTILINE
)


@dataclass
class Start:
    """One start of the drilled command, with what it has traced."""

    directory: Path
    status: int
    seconds: float

    def boundaries(self) -> Iterator[Row]:
        rows = (row for row in read_rows(self.directory / TRACE) if "parts" in row)
        for row, following in pairwise(chain(rows, [{}])):
            # A process that fails, as when its peer is killed, leaves its loop without having ended it.
            if following or not (self.status and row["ended"]):
                yield row

    def rows_of(self, run: str) -> Iterator[Row]:
        return (row for row in self.boundaries() if row["run"] == run)

    @property
    def was_killed(self) -> bool:
        return any("killed" in row for row in read_rows(self.directory / TRACE))

    @property
    def last_words(self) -> str:
        output = (self.directory / _OUTPUT).read_text(errors="replace")
        lines = (_TORCHRUNS_LOG.sub("", output).strip() or output).splitlines()
        return "\n".join(f"  {line}".rstrip() for line in lines[-_SHOWN_LINES:])


def start(command: Sequence[str], directory: Path, order: KillPlan | ReplayPlan) -> Start:
    directory.mkdir(parents=True)
    order.write(directory)
    began = time.monotonic()
    with open(directory / _OUTPUT, "wb") as output:
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | {DRILL_VARIABLE: str(directory)},
                start_new_session=True,  # so that the kill takes the whole command and nothing else
            )
        except OSError as error:
            tool = "drill" if isinstance(order, KillPlan) else "replay RUN --step N"
            raise OnwardError(
                f"Cannot run {shlex.join(command)}: {error.strerror}. Give the whole command, as in "
                f"`onward {tool} -- python train.py`."
            ) from None
    try:
        return Start(directory, process.wait(), time.monotonic() - began)
    finally:
        # torchrun's processes are in groups of their own. It passes this on, and they end without a save.
        with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGHUP)
            process.wait(_PATIENCE_SECONDS)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
