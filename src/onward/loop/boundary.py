"""The one place between two steps where a run restores, saves and stops."""

import atexit
import os
import re
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from onward.data.plan import Limits, Position
from onward.errors import OnwardError
from onward.loop.intervals import Interval
from onward.loop.journal import Journal, explained
from onward.loop.orders import Location, drill_directory, run_name, where_to_run
from onward.loop.probe import Probe
from onward.loop.resume import Resume
from onward.loop.saver import Saver
from onward.loop.stops import Stopped, Stops
from onward.record.progress import say
from onward.store.folder import open_folder
from onward.store.layout import require_run_or_empty
from onward.store.lock import Lock
from onward.store.manifest import Manifest, Progress
from onward.store.snapshot import Camera
from onward.store.tracked import Tracked

_open_by_folder: dict[str, "Boundary"] = {}


@dataclass
class Options:
    save_every: Interval
    keep: int
    threads: int | None
    seconds_left: float | None
    accept_changes: bool
    leave_out_frozen: bool
    identity: Mapping[str, Any] = field(default_factory=dict)


class Boundary:
    def __init__(self, location: Location, objects: Mapping[str, Any], options: Options) -> None:
        self.folder = folder = open_folder(where_to_run(location))
        drill = drill_directory()
        self.probe = Probe(drill, run_name(location)) if drill else None
        self.stops = Stops(None if drill else options.seconds_left)
        self._save_every = options.save_every
        self._pid = os.getpid()
        if earlier := _open_by_folder.get(folder.key):  # a notebook cell that is run again
            earlier.close()
        with ExitStack() as held, explained(folder, "open"):
            self.tracked = Tracked(objects)
            held.callback(self.tracked.close)
            camera = Camera(self.tracked, options.leave_out_frozen)
            require_run_or_empty(folder)
            lock = Lock(folder, say)
            held.callback(lock.release)
            folder.fetch_logs()
            self.resume = Resume(folder, self.tracked, options.identity, options.accept_changes)
            threads = options.threads or self.resume.earlier("threads", torch.get_num_threads())
            self.resume.require({"threads": threads})
            torch.set_num_threads(threads)
            self._held = held.pop_all()
        manifest = self.resume.manifest
        self.journal = Journal(folder, self.resume)
        self.saver = Saver(folder, lock, self.journal, camera, options.keep, manifest)
        self.position = _position(manifest.progress) if manifest else Position()
        self.epoch_begun = bool(manifest and manifest.progress.epoch_begun)
        self.ended_for_good = bool(manifest and manifest.progress.ended_for_good)
        self._names_to_keep: set[str] = set()
        self.is_replaying = manifest is not None
        """The code now running ran before the checkpoint was taken, so its effects are dropped."""
        self.is_closed = False
        self._saved = manifest.progress if manifest else None
        self._saved_at = time.monotonic()
        self._is_first = True
        self._has_ended = False
        _open_by_folder[folder.key] = self
        atexit.register(self.close)

    def keep(self, name: str) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"(?!last$|step-)[^\W\d][\w.-]*", name):
            raise OnwardError(
                f"{name!r} cannot name a checkpoint. Use a word other than 'last', such as 'best'."
            )
        if self._has_ended:
            self.saver.amend_newest([name], self.ended_for_good)
        elif not self.is_replaying:
            self._names_to_keep.add(name)

    def finish(self, loop_was_left: bool) -> None:
        self.ended_for_good = True
        if self._has_ended:
            self.saver.amend_newest([], ended_for_good=True)
        elif loop_was_left:
            self.at_end(lambda: None)

    def before_epochs(self) -> None:
        if self.is_replaying:
            self.resume.restore_again()
            self.is_replaying = self.epoch_begun

    def after_epoch(self) -> None:
        self.position = self.position.next_epoch()
        self.epoch_begun = self.is_replaying = False

    def before_step(self, between_steps: Callable[[], None]) -> None:
        self.saver.check()
        self._arrive(between_steps, ended=False)
        position = self.position
        elapsed = time.monotonic() - self._saved_at
        is_due = self._save_every.is_due(position.step, position.epoch, position.batch_index, elapsed)
        is_new = self._saved is None or self._saved.step != position.step
        if self.stops.is_due():
            self._stop()
        if (is_due and is_new) or self._has_news():
            self._save(ended=False)
        self._is_first = False
        if self.probe:
            self.probe.obey(position.step, lambda: self._save(ended=False), self.saver.wait)

    def at_end(self, between_steps: Callable[[], None]) -> None:
        self.journal.end_step(self.position.step, ends_window=True)
        self._arrive(between_steps, ended=True)
        if self.stops.signal:
            self._stop()
        if self._saved != self._progress(ended=True) or self._has_news():
            self._save(ended=True)
        self.saver.wait()
        self._has_ended = True
        self.journal.event("finish", self.position.step, **self.journal.pace(self.position.step))

    def note_failure(self, error: BaseException) -> None:
        if self.journal.is_open and not self.is_closed:
            reason = str(error).partition("\n")[0] if isinstance(error, OnwardError) else type(error).__name__
            with suppress(OnwardError):
                self.journal.event("fail", self.position.step, reason=reason)

    def close(self) -> None:
        if self.is_closed or os.getpid() != self._pid:
            return
        if self.probe and not (self._has_ended or self._is_first):  # the loop was left by `break`
            self.probe.trace(self.position.step, self.tracked, ended=True)
        self.is_closed = True
        del _open_by_folder[self.folder.key]
        atexit.unregister(self.close)
        with self._held:
            self._held.callback(self.stops.stop_listening)
            self._held.callback(self.saver.close)
            if not self.stops.is_urgent:
                self._held.callback(self.journal.close)
                self.saver.wait()

    def _arrive(self, between_steps: Callable[[], None], ended: bool) -> None:
        self.stops.longest_save = self.saver.longest_seconds
        if self.is_replaying:
            self.resume.restore_again()
            self.is_replaying = False
        if self._is_first and self.journal.is_open:  # by a log before the loop, when the data was unknown
            self.journal.write_run_file()
        elif self._is_first and self.resume.manifest:
            self.journal.open()
        between_steps()
        if self.probe:
            self.probe.trace(self.position.step, self.tracked, ended)

    def _has_news(self) -> bool:
        is_unrecorded = self._saved is None or bool(self.resume.changes)
        return bool(self._names_to_keep) or (self._is_first and is_unrecorded)

    def _stop(self) -> None:
        assert self.stops.signal is not None
        step = self.position.step
        self._save(ended=False)
        self.saver.wait()
        self.journal.event("stop", step, reason=self.stops.reason, **self.journal.pace(step))
        self.close()
        say(
            f"{self.folder}: saved step {step} and stopped for {self.stops.reason}. The same command resumes."
        )
        raise Stopped(128 + self.stops.signal)

    def _save(self, ended: bool) -> None:
        progress = self._progress(ended)
        self.saver.save(
            lambda: Manifest(
                log=self.journal.mark(),
                progress=progress,
                kept=dict.fromkeys(sorted(self._names_to_keep), progress.step),
                identity=dict(self.resume.identity),
                hyperparameters=self.resume.hyperparameters.built,
                environment=self.journal.environment,
                inexact=self.journal.inexact,
            )
        )
        self._names_to_keep.clear()
        self._saved, self._saved_at = progress, time.monotonic()

    def _progress(self, ended: bool) -> Progress:
        grouped_by = self.position.grouped_by
        fields: dict[str, Any] = vars(self.position) | {
            "grouped_by": list(grouped_by) if grouped_by else None
        }
        return Progress(
            **fields, epoch_begun=self.epoch_begun, ended=ended, ended_for_good=self.ended_for_good
        )


def _position(progress: Progress) -> Position:
    grouped_by = Limits(*progress.grouped_by) if progress.grouped_by else None
    return Position(
        progress.step, progress.epoch, progress.offset, progress.batch_index, progress.examples, grouped_by
    )
