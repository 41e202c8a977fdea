"""Saves in the background: training waits for a copy, and a thread writes it.

One save is under way at a time, so the copy's buffers can be reused. A failure surfaces at the next step.
Each process writes a part, and process 0 writes the manifest once all have.
"""

import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

from onward.loop.journal import Journal, explained
from onward.loop.team import divide
from onward.parallel.group import Group
from onward.record.progress import say
from onward.store import writing
from onward.store.division import Written, complete
from onward.store.folder import Folder
from onward.store.manifest import Manifest
from onward.store.snapshot import Camera, Snapshot

T = TypeVar("T")


class Saver:
    def __init__(
        self,
        group: Group,
        folder: Folder,
        require_lock: Callable[[], None],
        journal: Journal,
        camera: Camera,
        keep: int,
        last: Manifest | None,
    ) -> None:
        self._group = group
        self._folder = folder
        self._require_lock = require_lock
        self._journal = journal
        self._camera = camera
        self._keep = keep
        self._done, self._copied = threading.Event(), threading.Event()
        self._done.set()
        self._copied.set()
        self._failure: Exception | None = None
        self.last = last
        """The manifest of the newest checkpoint. Up to date after `wait`, in process 0."""
        self.longest_seconds = self.stalled_seconds = 0.0
        self._names_all_best = False

    def save(self, describe: Callable[[], Manifest], names_all_best: bool) -> None:
        """`describe` is called once the state is known to be storable, so a refusal writes nothing."""
        began = time.monotonic()
        self.wait()
        snapshot = self._group.on_each("a save", self._camera.look)
        self._camera.copy(snapshot, divide(self._group, snapshot))
        self._names_all_best = names_all_best
        arguments = (describe(), snapshot, stall := time.monotonic() - began)
        self.stalled_seconds += stall
        self._done.clear()
        self._copied.clear()
        threading.Thread(target=self._write, args=arguments, name="onward-writer", daemon=True).start()

    def amend_newest(self, names: Iterable[str], ended_for_good: bool) -> None:
        """For what is asked once the loop is over, when the tracked objects may have moved on."""
        self.wait()
        if self._group.is_leader:
            assert self.last is not None
            self.last.kept |= dict.fromkeys(names, self.last.step)
            self.last.progress.ended_for_good = ended_for_good
            with explained(self._folder, "write to"):
                self._require_lock()
                writing.write_manifest(self._folder, self.last)

    def await_copy(self) -> None:
        """Before the objects that the writer copies for itself may change."""
        if not self._copied.is_set():
            began = time.monotonic()
            self._copied.wait()
            self.stalled_seconds += time.monotonic() - began

    def wait(self) -> None:
        self._done.wait()
        self.check()

    def check(self) -> None:
        if self._failure is not None:
            failure, self._failure = self._failure, None
            raise failure

    def close(self) -> None:
        self._camera.close()

    def _write(self, manifest: Manifest, snapshot: Snapshot, stall: float) -> None:
        began, writers, step = time.monotonic(), self._group.writers or self._group, manifest.step

        def saving(work: Callable[[], T]) -> T:
            with explained(self._folder, f"save step {step} in"):
                return work()

        def begin() -> set[str]:
            self._require_lock()
            return writing.begin(self._folder, step)

        try:
            snapshot.finish_copying()
            self._copied.set()
            in_use = writers.on_leader("a save", partial(saving, begin))
            write_part = partial(writing.write_part, self._folder, step, writers.rank, snapshot, in_use)
            part = writers.on_each("a save", partial(saving, write_part))
            reports = writers.collect((part, snapshot.is_finite()))
            commit = partial(self._commit, manifest, snapshot, reports, stall, began)
            writers.on_leader("a save", partial(saving, commit))
            self.longest_seconds = max(self.longest_seconds, time.monotonic() - began)
        except Exception as failure:
            self._failure = failure
            if writers.is_leader:
                writing.abandon(self._folder, step)
        finally:
            snapshot.objects.clear()  # a failure's traceback must not pin a second copy of the state
            self._copied.set()
            self._done.set()

    def _commit(
        self,
        manifest: Manifest,
        snapshot: Snapshot,
        reports: list[tuple[dict[str, Written], bool]],
        stall: float,
        began: float,
    ) -> None:
        complete(manifest, snapshot.objects, [part for part, _ in reports])
        self._carry_over(manifest, all(is_finite for _, is_finite in reports))
        if len(reports) > 1:
            writing.require_files(self._folder, manifest)
            self._note_differences(manifest)
        # The log must be on disk first, or a power cut could leave a checkpoint that points past its end.
        self._journal.sync()
        self._require_lock()
        writing.commit(self._folder, manifest)
        self.last = manifest
        size = sum(file.size for file in manifest.files.values())
        timings = {"stall_seconds": round(stall, 4), "write_seconds": round(time.monotonic() - began, 4)}
        self._journal.event("save", manifest.step, bytes=size, **timings)
        writing.clear_old(self._folder, manifest, self._keep)

    def _carry_over(self, manifest: Manifest, is_finite: bool) -> None:
        """Add the names held so far. Poisoned weights take no name from a good checkpoint."""
        last = self.last
        held = last.kept if last else {}
        if is_finite or last is None:
            held = {
                name: s for name, s in held.items() if not (self._names_all_best and name.startswith("best"))
            }
            manifest.kept = dict(sorted((held | manifest.kept).items()))
            return
        manifest.kept |= held
        manifest.last_finite_step = last.step if last.last_finite_step is None else last.last_finite_step
        if last.last_finite_step is None:
            say(
                f"The weights of step {manifest.step} are not finite. Checkpoints up to {last.step} stay, "
                "and a resume with --accept-changes (accept_changes=True) goes back to them."
            )

    def _note_differences(self, manifest: Manifest) -> None:
        differing = [name for name, stored in manifest.objects.items() if stored.own]
        if differing and not manifest.needs_same_processes:
            manifest.needs_same_processes = True
            if not (self.last and self.last.needs_same_processes):
                say(
                    f"`{differing[0]}` differs between the processes at step {manifest.step}. Each will get "
                    "its own back, so the run is exact only on this number of them. After the slices, use "
                    "no value from inside one."
                )
