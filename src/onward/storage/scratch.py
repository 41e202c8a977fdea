"""Private temporary directories that do not pile up, even when their owners are killed.

An owner holds a file lock on its directory, so one that can be locked has been abandoned.
"""

import fcntl
import os
import shutil
import socket
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path


def make_scratch(owner: object) -> Path:
    """A new directory that lasts as long as `owner`, or until the process ends."""
    prefix = f"onward-logs-{socket.gethostname()}-"  # locks may not reach other hosts that share TMPDIR
    for path in Path(tempfile.gettempdir()).glob(f"{prefix}{'?' * 8}"):
        with suppress(OSError):
            _remove_if_abandoned(path)
    while True:  # another process may sweep it away before it is locked
        path = Path(tempfile.mkdtemp(prefix=prefix))
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            continue
        with suppress(OSError):  # without locks nobody sweeps either
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        if path.is_dir():
            weakref.finalize(owner, _remove, path, descriptor, os.getpid())
            return path
        os.close(descriptor)


def _remove_if_abandoned(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(path)
    finally:
        os.close(descriptor)


def _remove(path: Path, descriptor: int, pid: int) -> None:
    if os.getpid() == pid:  # not in a forked child
        shutil.rmtree(path, ignore_errors=True)
        os.close(descriptor)
