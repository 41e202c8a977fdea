"""One writer to a folder.

A file lock refuses a second writer at once and dies with its holder, but it may not reach other hosts
and some stores have none. So the holder also keeps renewing a lease, which a newcomer that cannot tell
otherwise watches until it has either changed or run out.
"""

import errno
import fcntl
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from onward.errors import OnwardError, RunFailure
from onward.store.folder import Folder
from onward.store.layout import LEASE, LOCK

_DEFAULT_LEASE_SECONDS = 30.0
_RENEWALS_PER_LEASE = 6
_descriptors: set[int] = set()


class Lock:
    def __init__(self, folder: Folder, say: Callable[[str], None]) -> None:
        self._folder = folder
        self._made = [path for path in (folder.local, *folder.local.parents) if not path.exists()]
        self._released = threading.Event()
        self._descriptor = self._lock_file()
        self._seconds = _lease_seconds()
        self._lease: dict[str, Any] = {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "since": datetime.now(UTC).isoformat(timespec="seconds"),
            "pid_space": _pid_space(),
            "file_lock": self._descriptor is not None,
            "seconds": self._seconds,
            "token": uuid.uuid4().hex,
            "renewals": 0,
        }
        try:
            self._take_lease(say)
        except BaseException:
            _close(self._descriptor)
            raise
        self._renewer = threading.Thread(target=self._keep_renewing, name="onward-lease", daemon=True)
        self._renewer.start()

    def check(self) -> None:
        holder = _read_lease(self._folder)
        if self._released.is_set() or holder.get("token") != self._lease["token"]:
            raise RunFailure(
                f"{self._folder} now belongs to {_describe(holder)}, so this one stops without saving. "
                "Make sure that only one job uses the folder, and give the same command again."
            )

    def release(self) -> None:
        self._released.set()
        self._renewer.join()
        with suppress(OSError):
            if _read_lease(self._folder).get("token") == self._lease["token"]:
                self._folder.remove(LEASE)
            if set(self._folder.names()) <= {LOCK}:  # a run that never began leaves no trace
                self._folder.remove(LOCK)
                for path in self._made:
                    path.rmdir()
        _close(self._descriptor)

    def _lock_file(self) -> int | None:
        """None where the store has no file locks."""
        if not self._folder.has_file_locks:
            return None
        self._folder.local.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self._folder.local / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        _descriptors.add(descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            _close(descriptor)
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise self._refusal(_read_lease(self._folder)) from None
            return None
        return descriptor

    def _take_lease(self, say: Callable[[str], None]) -> None:
        holder = _read_lease(self._folder)
        if holder and not self._is_surely_dead(holder):
            seconds = holder["seconds"]
            say(f"{self._folder} was last held by {_describe(holder)}. Waiting up to {seconds:g} s for it.")
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline and (latest := _read_lease(self._folder)):
                if latest != holder:
                    raise self._refusal(latest)
                time.sleep(seconds / _RENEWALS_PER_LEASE / 5)
        self._write_lease()
        if self._descriptor is None:  # of two that start together, the last to write wins
            time.sleep(min(0.5, self._seconds / _RENEWALS_PER_LEASE))
            if (latest := _read_lease(self._folder)).get("token") != self._lease["token"]:
                raise self._refusal(latest)

    def _is_surely_dead(self, holder: dict[str, Any]) -> bool:
        if holder.get("host") != self._lease["host"]:
            return False
        if holder.get("file_lock") and self._descriptor is not None:
            return True
        return holder.get("pid_space") == self._lease["pid_space"] and not _is_alive(holder["pid"])

    def _keep_renewing(self) -> None:
        while not self._released.wait(self._seconds / _RENEWALS_PER_LEASE):
            try:
                self.check()
                self._lease["renewals"] += 1
                self._write_lease()
            except RunFailure:
                return
            except OSError:  # the next save will report it, if it lasts
                continue

    def _write_lease(self) -> None:
        self._folder.write(LEASE, [json.dumps(self._lease).encode()])

    def _refusal(self, holder: dict[str, Any]) -> OnwardError:
        return OnwardError(
            f"{self._folder} is in use by {_describe(holder)}. "
            "Nothing was written. Stop that process, wait for it, or train in another folder."
        )


def _read_lease(folder: Folder) -> dict[str, Any]:
    try:
        lease = json.loads(folder.read(LEASE))
        return {**lease, "pid": int(lease["pid"]), "seconds": min(float(lease["seconds"]), 3600.0)}
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return {}


def _describe(holder: dict[str, Any]) -> str:
    if not holder:
        return "another process"
    return f"process {holder['pid']} on {holder.get('host')} (since {holder.get('since')})"


def _lease_seconds() -> float:
    text = os.environ.get("ONWARD_LEASE_SECONDS", _DEFAULT_LEASE_SECONDS)
    with suppress(ValueError):
        if 0 < float(text) <= 3600:
            return float(text)
    raise OnwardError(f"ONWARD_LEASE_SECONDS is {text!r}. Set it to a number above 0 and up to 3600.")


def _pid_space() -> str:
    """Containers can share a host name and yet not see each other's processes."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return ""


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except (ProcessLookupError, OverflowError):
        return False
    except PermissionError:
        pass
    return True


def _close(descriptor: int | None) -> None:
    if descriptor in _descriptors:
        _descriptors.remove(descriptor)
        os.close(descriptor)


def _close_inherited() -> None:
    """A forked loader worker would otherwise keep the lock after its parent has died."""
    for descriptor in list(_descriptors):
        _close(descriptor)


os.register_at_fork(after_in_child=_close_inherited)
