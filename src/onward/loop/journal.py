"""Everything that a run writes besides its checkpoints. The folder is untouched until there is cause."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from itertools import count
from typing import Any

from onward.errors import RunFailure
from onward.loop.environment import describe_environment, reasons_for_inexactness
from onward.loop.identity import table
from onward.loop.resume import Resume
from onward.record.events import write_event
from onward.record.jsonl import EVENTS, METRICS
from onward.record.metrics import MetricsLog, loggable
from onward.record.progress import say
from onward.record.window import Entry, Window
from onward.store.checkpoint import directory_of
from onward.store.folder import Folder
from onward.store.layout import DAMAGED, RUN_FILE
from onward.store.manifest import FORMAT, LogMark


@contextmanager
def explained(folder: Folder, doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunFailure(
            f"Could not {doing} {folder}: {error}\n"
            "Earlier checkpoints are untouched. Mend the cause, then give the same command again."
        ) from error


class Journal:
    def __init__(self, folder: Folder, resume: Resume) -> None:
        self._folder = folder
        self._resume = resume
        self._mark = resume.manifest.log if resume.manifest else LogMark()
        self._first_step = resume.manifest.step if resume.manifest else 0
        self._log: MetricsLog | None = None
        self._train = Window(self._mark.window)
        self._others: dict[str, Window] = {}
        self._opened_at = time.monotonic()
        self.environment: dict[str, Any] = {}
        self.inexact = list(resume.manifest.inexact) if resume.manifest else []
        self.latest: dict[str, dict[str, Any]] = {}
        """The last row of each split."""

    @property
    def is_open(self) -> bool:
        return self._log is not None

    def open(self) -> MetricsLog:
        if self._log is None:
            with explained(self._folder, "write to"):
                self.write_run_file()
                self._log = MetricsLog(self._folder.local, self._first_step, self._mark.length)
                self._report_start(self._log)
        return self._log

    def write_run_file(self) -> None:
        self.environment = describe_environment()
        known = {key: self._resume.identity.get(key) for key in ("seed", "slices", "threads", "data")}
        fields = {"format": FORMAT, "onward": version("onward"), **known, "environment": self.environment}
        self._folder.write(RUN_FILE, [json.dumps(fields, indent=2).encode(), b"\n"])

    def write_files(self, files: Mapping[str, bytes]) -> None:
        self.open()
        with explained(self._folder, "write to"):
            for name, contents in files.items():
                if self._folder.size(name) != len(contents) or self._folder.read(name) != contents:
                    self._folder.write(name, [contents])

    def add(
        self, step: int, place: tuple[int, int], weight: float, split: str, values: Mapping[str, Any]
    ) -> None:
        """Log from inside a step. The row is written once the step, or the window of steps, is over."""
        window = self._train if split == "train" else self._others.setdefault(split, Window())
        window.entries += [Entry(step, place, weight, name, loggable(name, v)) for name, v in values.items()]

    def write(self, step: int, split: str, values: Mapping[str, Any]) -> None:
        """Log from between steps."""
        window = Window()
        window.entries += [Entry(step, (0, 0), 1, name, loggable(name, v)) for name, v in values.items()]
        self._write_row(step, split, window)

    def end_step(self, step: int, ends_window: bool) -> None:
        if ends_window:
            self._write_row(step, "train", self._train)
        while self._others:
            split = next(iter(self._others))
            self._write_row(step, split, self._others.pop(split))

    def mark(self) -> LogMark:
        log = self.open()
        with explained(self._folder, "write the log of"):
            log.flush()
        return LogMark(length=log.length, checksum=log.checksum, window=self._train.totals())

    def sync(self) -> None:
        self._folder.sync_logs([*self.open().files, EVENTS])

    def event(self, event: str, step: int, **details: Any) -> None:
        self.open()
        with explained(self._folder, "write the events of"):
            write_event(self._folder.local, event, step, **details)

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
        if self._log:
            with explained(self._folder, "write the log of"):
                self._log.close()
                self.sync()

    def _write_row(self, step: int, split: str, window: Window) -> None:
        if means := window.take_means():
            self.latest[split] = means
            log = self.open()
            with explained(self._folder, "write the log of"):
                log.write(step, split, means)

    def _report_start(self, log: MetricsLog) -> None:
        step, manifest = self._first_step, self._resume.manifest
        self.event("start", step, resumed=manifest is not None)
        for damaged, fault in self._resume.damaged.items():
            self._set_aside(damaged, fault)
        if manifest and not manifest.progress.ended:
            say(f"{self._folder}: resuming from step {step}.")
        if changes := self._resume.changes:
            say(f"From step {step} on, these changes apply:\n{table(changes)}")
            self.event("change", step, changes={key: {"was": a, "now": b} for key, (a, b) in changes.items()})
        reasons = reasons_for_inexactness(manifest.environment, self.environment) if manifest else []
        if manifest and log.checksum != self._mark.checksum:
            reasons.append(f"{METRICS} was changed or cut short (training is not affected)")
        for reason in reasons:
            say(f"{self._folder} goes on from the right state, but is no longer bit-exact: {reason}.")
            self.event("inexact", step, reason=reason)
            self.inexact.append(f"at step {step}, {reason}")

    def _set_aside(self, step: int, fault: str) -> None:
        taken = self._folder.names(DAMAGED)
        stem = directory_of(step).rpartition("/")[2]
        name = next(name for n in count() if (name := f"{stem}-{n}" if n else stem) not in taken)
        self._folder.move(directory_of(step), f"{DAMAGED}/{name}")
        say(f"Damaged checkpoint: {fault}. It is now in {self._folder.where(f'{DAMAGED}/{name}')}.")
        self.event("damage", step, fault=fault, moved_to=f"{DAMAGED}/{name}")
