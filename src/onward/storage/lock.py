"""One writer to a folder.

A file lock refuses a second writer at once and dies with its holder, but it may not reach other hosts
and some stores have none. So the holder also keeps renewing a lease, which a newcomer that cannot tell
otherwise watches until it has either changed or run out.
"""

import errno
import fcntl
import json
import os
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from onward.errors import OnwardError, RunFailure
from onward.storage import lease
from onward.storage.folder import PARTIAL, Folder
from onward.storage.interface import seconds_from
from onward.storage.lease import LEASE, LOCK, Lease

_DEFAULT_LEASE_SECONDS = 30.0
_RENEWALS_PER_LEASE = 6
_descriptors: set[int] = set()


class Lock:
    """Makes this process the one writer of a folder until `release`, or raises if another is."""

    def __init__(self, folder: Folder, say: Callable[[str], None]) -> None:
        self._folder = folder
        self._say = say
        self._seconds = seconds_from("ONWARD_LEASE_SECONDS", _DEFAULT_LEASE_SECONDS)
        self._made: list[Path] = []
        self._released = threading.Event()
        # On a mounted bucket a rename is not atomic, so a check must not fall inside a renewal.
        self._turn = threading.Lock()
        self._lost_to: Lease | None = None
        self._renewed_at = 0.0
        self.step: Callable[[], int] = int
        """Each renewal tells it, for `onward status`."""
        self.earlier: Lease = {}
        """What a holder that was killed has left."""
        self._descriptor = self._lock_file()
        self._lease: Lease = {
            **lease.this_process(),
            "since": datetime.now(UTC).isoformat(timespec="seconds"),
            "file_lock": self._descriptor is not None,
            "seconds": self._seconds,
            "token": uuid.uuid4().hex,
            "renewals": 0,
        }
        try:
            may_wake = self._take_lease()
        except BaseException:
            _close(self._descriptor)
            raise
        folder.hold(self, say)
        self._renewer = threading.Thread(target=self._keep_renewing, name="onward-lease", daemon=True)
        self._renewer.start()
        if may_wake:
            try:
                folder.seize_logs()
            except BaseException:
                self.release()
                raise

    def holds(self) -> bool:
        with self._turn:
            return not self._released.is_set() and self._read_own() is not None

    def check(self) -> None:
        if not self.holds():
            raise RunFailure(
                f"{self._folder} now belongs to {lease.describe(self._lost_to)}, so this one stops without "
                "saving. Make sure that only one job uses the folder, and give the same command again."
            )

    def guard(self) -> None:
        # By the wall clock, because the monotonic one stands still while a machine is suspended.
        is_overdue = abs(time.time() - self._renewed_at) > self._seconds / 2
        if self._lost_to is not None or (is_overdue and not self._released.is_set()):
            self.check()

    def release(self) -> None:
        try:
            self._folder.close_logs()
        except OSError as error:
            self._say(f"The logs of {self._folder} are safe, but stay in pieces until its next run: {error}")
        finally:
            self._released.set()
            self._renewer.join()
            with suppress(OSError):
                self._remove_traces()
            _close(self._descriptor)

    def _remove_traces(self) -> None:
        if self._read_own() is not None:
            self._folder.remove(LEASE)
            if self._folder.has_file_locks and set(self._folder.names()) <= {LOCK}:  # the run never began
                self._folder.remove(LOCK)
                for path in self._made:
                    path.rmdir()

    def _lock_file(self) -> int | None:
        """Take the file lock and return its descriptor, or None where the store has no file locks."""
        if not self._folder.has_file_locks:
            return None
        root = self._folder.root
        self._made = [path for path in (root, *root.parents) if not path.exists()]
        root.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(root / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        _descriptors.add(descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            _close(descriptor)
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise self._refusal(self._folder.read_if_there(LEASE)) from None
            return None
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), os.stat(root / LOCK)):
                return descriptor
        _close(descriptor)  # the last holder removed this file on leaving, so its lock keeps nobody out
        return None

    def _take_lease(self) -> bool:
        """Take the lease, and return whether it was taken from a holder that may only be paused."""
        found = self._folder.read_if_there(LEASE)
        holder = self.earlier = lease.parse(found)
        may_wake = bool(holder) and not self._is_surely_dead(holder)
        if may_wake:
            found = self._wait_out(found, holder)
        if found is not None:
            for name in self._folder.names():
                if name.startswith(LEASE) and name.endswith(PARTIAL):  # a renewal that must never land
                    self._folder.remove(name)
        is_taken = self._write_lease(found)
        if is_taken and (self._descriptor is None or may_wake):
            # Where the swap is not atomic, of two that start together the last to write wins.
            time.sleep(min(0.5, self._seconds / _RENEWALS_PER_LEASE))
            is_taken = lease.parse(self._folder.read_if_there(LEASE)).get("token") == self._lease["token"]
        if not is_taken:
            raise self._refusal(self._folder.read_if_there(LEASE))
        return may_wake and found is not None

    def _wait_out(self, found: bytes | None, holder: Lease) -> bytes | None:
        """Return the lease once it has run out, or None if its holder gives it up meanwhile."""
        seconds = holder["seconds"]
        self._say(
            f"{self._folder} was last held by {lease.describe(holder)}. Waiting up to {seconds:g} s for it."
        )
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(seconds / _RENEWALS_PER_LEASE / 5)
            if (latest := self._folder.read_if_there(LEASE)) is None:
                return None
            if latest != found:
                raise self._refusal(latest)
        return found

    def _is_surely_dead(self, holder: Lease) -> bool:
        if holder.get("host") != self._lease["host"]:
            return False
        if holder.get("file_lock") and self._descriptor is not None:
            return True
        return bool(lease.has_ended(holder))

    def _keep_renewing(self) -> None:
        while self._lost_to is None and not self._released.wait(self._seconds / _RENEWALS_PER_LEASE):
            with suppress(OSError):  # the next save will report it, if it lasts
                with self._turn:
                    if (own := self._read_own()) is not None:
                        self._lease["renewals"] += 1
                        self._write_lease(own)
                self._folder.share_events()

    def _read_own(self) -> bytes | None:
        """Read the stored lease, if it is this one. Once lost, it is lost for good."""
        if self._lost_to is None:
            found = self._folder.read_if_there(LEASE)
            if (holder := lease.parse(found)).get("token") == self._lease["token"]:
                return found
            self._lost_to = holder
            self._folder.abandon_logs()
        return None

    def _write_lease(self, over: bytes | None) -> bool:
        began = time.time()
        self._lease |= {"renewed": began, "step": self.step()}
        if is_written := self._folder.swap(LEASE, over, json.dumps(self._lease).encode()):
            self._renewed_at = began
        return is_written

    def _refusal(self, found: bytes | None) -> OnwardError:
        return OnwardError(
            f"{self._folder} is in use by {lease.describe(lease.parse(found))}. "
            "Nothing was written. Stop that process, wait for it, or train in another folder."
        )


def _close(descriptor: int | None) -> None:
    if descriptor in _descriptors:
        _descriptors.remove(descriptor)
        os.close(descriptor)


def _close_inherited() -> None:
    """A forked loader worker would otherwise keep the lock after its parent has died."""
    for descriptor in list(_descriptors):
        _close(descriptor)


os.register_at_fork(after_in_child=_close_inherited)
