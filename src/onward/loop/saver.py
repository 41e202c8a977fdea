"""Saves in the background: training waits for a copy, and a thread writes it.

One save is under way at a time, so the copy's buffers can be reused. A failure surfaces at the next step.
"""

import threading
import time
from collections.abc import Callable, Iterable

from onward.loop.journal import Journal, explained
from onward.record.progress import say
from onward.store.folder import Folder
from onward.store.lock import Lock
from onward.store.manifest import Manifest
from onward.store.snapshot import Camera, Snapshot
from onward.store.writing import clear_old, write_checkpoint, write_manifest


class Saver:
    def __init__(
        self, folder: Folder, lock: Lock, journal: Journal, camera: Camera, keep: int, last: Manifest | None
    ) -> None:
        self._folder = folder
        self._lock = lock
        self._journal = journal
        self._camera = camera
        self._keep = keep
        self._done = threading.Event()
        self._done.set()
        self._failure: Exception | None = None
        self.last = last
        """The manifest of the newest checkpoint. Up to date after `wait`."""
        self.longest_seconds = 0.0

    def save(self, describe: Callable[[], Manifest]) -> None:
        """`describe` is called once the state is known to be storable, so a refusal writes nothing."""
        began = time.monotonic()
        self.wait()
        snapshot = self._camera.take()
        arguments = (describe(), snapshot, time.monotonic() - began)
        self._done.clear()
        threading.Thread(target=self._write, args=arguments, name="onward-writer", daemon=True).start()

    def amend_newest(self, names: Iterable[str], ended_for_good: bool) -> None:
        """For what is asked once the loop is over, when the tracked objects may have moved on."""
        self.wait()
        assert self.last is not None
        self.last.kept |= dict.fromkeys(names, self.last.step)
        self.last.progress.ended_for_good = ended_for_good
        with explained(self._folder, "write to"):
            self._lock.check()
            write_manifest(self._folder, self.last)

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
        began = time.monotonic()
        try:
            with explained(self._folder, f"save step {manifest.step} in"):
                self._lock.check()
                self._carry_over(manifest, snapshot.is_finite())
                write_checkpoint(self._folder, manifest, snapshot, self._before_manifest)
                self.last = manifest
                seconds = time.monotonic() - began
                size = sum(file.size for file in manifest.files.values())
                timings = {"stall_seconds": round(stall, 4), "write_seconds": round(seconds, 4)}
                self._journal.event("save", manifest.step, bytes=size, **timings)
                clear_old(self._folder, manifest, self._keep)
            self.longest_seconds = max(self.longest_seconds, time.monotonic() - began)
        except Exception as failure:
            self._failure = failure
        finally:
            snapshot.objects.clear()  # a failure's traceback must not pin a second copy of the state
            self._done.set()

    def _carry_over(self, manifest: Manifest, is_finite: bool) -> None:
        """Add the names held so far. Poisoned weights take no name from a good checkpoint."""
        last = self.last
        held = last.kept if last else {}
        if is_finite or last is None:
            manifest.kept = held | manifest.kept
            return
        manifest.kept |= held
        manifest.last_finite_step = last.step if last.last_finite_step is None else last.last_finite_step
        if last.last_finite_step is None:
            say(f"The weights of step {manifest.step} are not finite. Checkpoints up to {last.step} stay.")

    def _before_manifest(self) -> None:
        # The log must be on disk first, or a power cut could leave a checkpoint that points past its end.
        self._journal.sync()
        self._lock.check()
