"""Everything that a run writes besides its checkpoints. The folder is untouched until there is cause."""

import json
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from itertools import count, takewhile
from typing import Any

from onward.checkpoint.identity import as_event, table
from onward.checkpoint.layout import DAMAGED, explained
from onward.checkpoint.manifest import LogMark
from onward.checkpoint.reading import directory_of
from onward.checkpoint.restorer import Restorer
from onward.metrics.account import Account, repeated_failure
from onward.metrics.events import write_event
from onward.metrics.history import Event, sound_events
from onward.metrics.jsonl import EVENTS, METRICS, read_rows
from onward.metrics.metrics_log import MetricsLog
from onward.metrics.progress import say
from onward.redaction import masked, redacted
from onward.run.environment import describe_environment, reasons_for_inexactness
from onward.run.run_file import RunFile
from onward.run.spec import RunSpec
from onward.storage.folder import Folder
from onward.storage.lease import Lease

_HISTORY_BYTES = 2**16
_is_first_run = True


class RunLog:
    """Writes the metrics, the events, run.json and the samples. The first write reports the start."""

    def __init__(
        self, folder: Folder, restorer: Restorer, spec: RunSpec, unlike_machines: list[str], account: Account
    ) -> None:
        self.run_file = RunFile(folder, not spec.task, spec.saving.every)
        self.account = account
        self._account_at_save: dict[str, Any] = {}
        self.earlier_events: list[Event] = []
        self._folder = folder
        self._restorer = restorer
        self._first_step = restorer.newest.step if restorer.newest else 0
        self._log: MetricsLog | None = None
        self._held: list[Callable[[], None]] | None = None
        self.is_open = self.inexact_since_start = False
        self.unlike_machines = unlike_machines
        self._opened_at = time.monotonic()
        self._reached = 0
        self.environment: dict[str, Any] = {}
        self.inexact = list(restorer.newest.inexact) if restorer.newest else []

    def read_history(self, lease: Lease) -> None:
        """Learn how the earlier starts have ended. `lease` is what a killed one has left."""
        self.earlier_events = sound_events(read_rows(self._folder.local / EVENTS, _HISTORY_BYTES))
        self._reached, alive, log = (
            lease.get("step", 0),
            lease.get("renewed", 0.0),
            self._folder.local / METRICS,
        )
        alive = max(alive, log.stat().st_mtime if self._folder.is_local and log.exists() else 0.0)
        self.account.carry_on(self.earlier_events, self._first_step, alive, _began(self.account, alive))

    @property
    def is_held(self) -> bool:
        return self._held is not None

    def hold(self) -> None:
        """Leave all but the events as the last start has left it, until `release`."""
        self._held = []

    def release(self) -> None:
        held, self._held = self._held, None
        if held is not None and self.is_open:
            self._opened()
            for write in held:
                write()

    def start_at(self, step: int) -> None:
        """For a new run that takes over another's step."""
        self._first_step = step

    def open(self) -> None:
        if not self.is_open:
            with explained(self._folder, "write to"):
                self._write_run_file()
                (self._folder.local / EVENTS).touch()  # so that closing cannot fail for the lack of it
                self.is_open = True
                self._report_start()
        if not self.is_held:
            self._opened()

    def begin_training(self) -> None:
        """Record the identity, which is whole and accepted only now."""
        if self.is_open:
            self._write_run_file()
        elif self._restorer.newest:
            self.open()

    def begin_later_loop(self, number: int, step: int) -> None:
        self.run_file.length = {}
        if self.is_open:
            self.event("loop", step, number=number)

    def write_files(self, files: Mapping[str, bytes]) -> None:
        self.open()
        if self._held is not None:
            return self._held.append(partial(self.write_files, files))
        with explained(self._folder, "write to"):
            for name, contents in zip(files, map(masked, files.values()), strict=True):
                if self._folder.size(name) != len(contents) or self._folder.read(name) != contents:
                    self._folder.write(name, [contents])

    def write_sample(self, file: str, name: str, step: int, sample: bytes | str) -> None:
        """A PNG image or a text."""
        if self._held is not None:
            return self._held.append(partial(self.write_sample, file, name, step, sample))
        sample = redacted(sample) if isinstance(sample, str) else sample
        self.write_files({file: sample.encode(errors="replace") if isinstance(sample, str) else sample})
        if self._log:
            with explained(self._folder, "write the log of"):
                self._log.board.add_sample(name, step, sample)

    def write_row(self, step: int, split: str, values: Mapping[str, Any]) -> None:
        if self._held is not None:
            return self._held.append(partial(self.write_row, step, split, values))
        log = self._opened()
        with explained(self._folder, "write the log of"):
            log.write(step, split, values)

    def renumber_rows(self, step: int) -> None:
        """Give `step` to the rows that have a later one, which no checkpoint covers."""
        if self._held is not None:
            return self._held.append(partial(self.renumber_rows, step))
        if self._log:
            with explained(self._folder, "write the log of"):
                self._log.close()
                lines = (self._folder.local / METRICS).read_bytes().splitlines(keepends=True)
                sound = list(takewhile(lambda line: json.loads(line)["step"] <= step, lines))
                self._log = MetricsLog(self._folder.local, step, sum(map(len, sound)))
                for row in map(json.loads, lines[len(sound) :]):
                    del row["step"]
                    self._log.write(step, row.pop("split"), row)

    def mark(self, window: dict[str, list[Any]]) -> LogMark:
        self.release()
        log = self._opened()
        self.flush()
        self._account_at_save = self.account.fields()
        return LogMark(length=log.length, checksum=log.checksum, window=window)

    def sync(self) -> None:
        self._folder.sync_logs([*(self._log.files if self._log else ()), EVENTS])

    def event(self, event: str, step: int, **details: Any) -> None:
        if not self.is_open:
            self.open()
        if event in ("start", "stop", "fail", "hang", "leave", "finish", "save"):
            details |= self._account_at_save if event == "save" else self.account.fields()
        with explained(self._folder, "write the events of"):
            write_event(self._folder.local, event, step, **details)

    def note_inexact(self, step: int, reason: str) -> None:
        if not any(known.endswith(reason) for known in self.inexact):
            say(f"{self._folder} is not bit-exact: {reason}.")
            self._record_inexact(step, reason)

    def pace(self, step: int) -> dict[str, float]:
        seconds = time.monotonic() - self._opened_at
        return {
            "seconds": round(seconds, 3),
            "steps_per_second": round((step - self._first_step) / seconds, 3),
        }

    def flush(self) -> None:
        if self._log:
            with explained(self._folder, "write the log of"):
                self._log.flush()

    def close(self) -> None:
        with explained(self._folder, "write the log of"):
            if self._log:
                self._log.close()
            if self.is_open:
                self.sync()

    def _write_run_file(self) -> None:
        self.environment = describe_environment()
        self.run_file.write(self._restorer.identity, self.environment)

    def _opened(self) -> MetricsLog:
        """Cut the log back to the checkpoint, the first time."""
        if not self.is_open:
            self.open()
        if self._log is None:
            manifest = self._restorer.newest
            with explained(self._folder, "write to"):
                self._log = MetricsLog(
                    self._folder.local, self._first_step, manifest.log.length if manifest else 0
                )
            if manifest and self._log.checksum != manifest.log.checksum:
                self._go_on_inexactly(f"{METRICS} was changed or cut short (training is not affected)")
        return self._log

    def _report_start(self) -> None:
        step, manifest = self._first_step, self._restorer.newest
        logged = (row.get("step") for row in read_rows(self._folder.local / METRICS, 2**13))
        self._reached = max([self._reached, *(each for each in logged if isinstance(each, int))])
        lost = {"reached": self._reached} if self._reached > step else {}
        self.event("start", step, resumed=manifest is not None, processes=self._restorer.processes, **lost)
        if failure := repeated_failure(self.earlier_events, max(step, self._reached)):
            say(_way_on(self._folder, *failure, is_own_loop=self.run_file.is_own_loop))
        for damaged, fault in self._restorer.damaged.items():
            self._set_aside(damaged, fault)
        if manifest and not manifest.progress.ended:
            say(f"{self._folder}: resuming from step {step}.")
        if manifest and (changes := self._restorer.changes):
            say(f"From step {step} on, these changes apply:\n{table(changes)}")
            self.event("change", step, **as_event(changes, manifest.identity, self._restorer.identity))
        reasons = reasons_for_inexactness(manifest.environment, self.environment) if manifest else []
        reasons += self.unlike_machines
        if manifest and manifest.needs_same_processes and manifest.processes != self._restorer.processes:
            reasons.append(f"the processes changed from {manifest.processes} to {self._restorer.processes}")
        for reason in reasons:
            self._go_on_inexactly(reason)

    def _go_on_inexactly(self, reason: str) -> None:
        say(f"{self._folder} goes on from the right state, but is no longer bit-exact: {reason}.")
        self._record_inexact(self._first_step, reason)
        self.inexact_since_start = True

    def _record_inexact(self, step: int, reason: str) -> None:
        self.event("inexact", step, reason=reason)
        self.inexact.append(f"at step {step}, {reason}")

    def _set_aside(self, step: int, fault: str) -> None:
        taken = self._folder.names(DAMAGED)
        stem = directory_of(step).rpartition("/")[2]
        name = next(name for n in count() if (name := f"{stem}-{n}" if n else stem) not in taken)
        self._folder.move(directory_of(step), f"{DAMAGED}/{name}")
        say(f"Damaged checkpoint: {fault}. It is now in {self._folder.where(f'{DAMAGED}/{name}')}.")
        self.event("damage", step, fault=fault, moved_to=f"{DAMAGED}/{name}")


def _began(account: Account, last_alive: float) -> float:
    """Give the time at which this start began. A script's first run begins with its process."""
    import psutil

    global _is_first_run
    is_first, _is_first_run = _is_first_run, False
    opened, born = time.time() - (time.monotonic() - account.since), psutil.Process().create_time()
    if hasattr(time, "CLOCK_BOOTTIME"):  # psutil adds a time of boot in whole seconds
        born += time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - psutil.boot_time()
    is_its_own = is_first and hasattr(sys.modules["__main__"], "__file__") and born > last_alive - 1
    return float(min(born, opened)) if is_its_own else opened


def _way_on(folder: Folder, step: int, cause: str, is_own_loop: bool) -> str:
    skip = "" if is_own_loop else ", or leave that step out with skip_steps"
    return (
        f"{folder}: the last three starts have all failed at step {step} ({cause}), so another is not likely "
        f"to help. Mend the code or the data{skip}, and accept the change. If memory has run out, use more "
        "slices."
    )


class SilentRunLog(RunLog):
    """Writes nothing, for every process but rank 0."""

    def open(self) -> None:
        pass

    def write_files(self, files: Mapping[str, bytes]) -> None:
        pass

    def mark(self, window: dict[str, list[Any]]) -> LogMark:
        return LogMark()

    def event(self, event: str, step: int, **details: Any) -> None:
        pass
