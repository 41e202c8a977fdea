"""The few file operations that a run needs, with what survives a power cut spelt out."""

import errno
import io
import os
import re
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from onward.errors import OnwardError, missing_extra
from onward.storage.log_pieces import BOARD, INDEX, METRICS, PIECES, encode_index, is_log, join, read_index
from onward.storage.pages import write_all
from onward.storage.scratch import make_scratch

Pieces = Iterable[bytes | memoryview]
PARTIAL = ".partial"
CHECKPOINTS = "checkpoints"


class Holder(Protocol):
    """The lock, as its folder sees it."""

    def holds(self) -> bool:
        """Ask the store whether the lease is still this process's."""

    def guard(self) -> None:
        """Raise if the lease is lost. Costs nothing while renewals are on time."""


class Folder:
    """A run folder on a file system. Names are relative to it and use "/"."""

    has_file_locks = True
    holder: Holder | None = None

    def __init__(self, location: str) -> None:
        self.location = location
        self.root = Path(os.path.expanduser(location)).absolute()
        self.local = self.root
        """Where logs are appended to."""
        self.key = os.path.realpath(self.root)
        """Equal for two spellings of one folder."""

    def __str__(self) -> str:
        return self.location

    def where(self, name: str) -> str:
        return f"{self.location.rstrip('/')}/{name}"

    def names(self, directory: str = "") -> list[str]:
        try:
            return sorted(os.listdir(self.root / directory))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def size(self, name: str) -> int | None:
        """None where there is no such file."""
        path = self.root / name
        return path.stat().st_size if path.is_file() else None

    def is_link(self, name: str) -> bool:
        return "://" not in self.location and (self.root / name).is_symlink()

    def bytes_used(self) -> int:
        total = 0
        for directory, _, files in os.walk(self.root):
            for file in files:
                with suppress(OSError):  # a live run may delete it
                    total += os.lstat(f"{directory}/{file}").st_size
        return total

    def open(self, name: str) -> io.BufferedIOBase:
        return open(self.root / name, "rb")

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def read_range(self, name: str, start: int, length: int) -> bytes:
        with self.open(name) as file:
            file.seek(start)
            return file.read(length)

    def read_if_there(self, name: str) -> bytes | None:
        try:
            return self.read(name)
        except FileNotFoundError:
            return None

    def write(self, name: str, pieces: Pieces) -> None:
        """Replace a file. When this returns it is on disk, and at no time is half of it visible."""
        self._guard()
        _replace(self.root / name, pieces)

    def swap(self, name: str, old: bytes | None, new: bytes) -> bool:
        """Replace a small file if it still holds `old`. Here another process may slip in between."""
        if self.read_if_there(name) != old:
            return False
        try:
            _replace(self.root / name, [new])
        except FileNotFoundError:  # a successor has removed the partial file
            return False
        return True

    def remove(self, name: str) -> None:
        """Remove a file or a tree, if it is there."""
        self._guard()
        path = self.root / name
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)

    def move(self, directory: str, to: str) -> None:
        self._guard()
        _make_directory((self.root / to).parent)
        os.rename(self.root / directory, self.root / to)
        _sync_directory((self.root / directory).parent)

    def hold(self, holder: Holder, say: Callable[[str], None]) -> None:
        """This process has become the folder's one writer."""
        self.holder = holder

    def fetch_logs(self) -> None:
        """Bring the logs to `local`. Here there is work only in a copy of a killed run from a bucket."""
        if not (index := read_index(self.open)):
            return
        if self.holder is None:  # a reader changes nothing
            self.local = make_scratch(self)
            for log in filter(is_log, self.names()):
                shutil.copyfile(self.root / log, self.local / log)
        for log, pieces in index.items():
            _replace(self.local / log, join(self.open, pieces))
        if self.holder is not None:
            # Emptied and not removed, so that a copy back to the bucket overwrites the index there.
            self.write(INDEX, [encode_index({})])
            for name in {f"{PIECES}/{name}" for name in self.names(PIECES)} - {INDEX}:
                self.remove(name)

    def sync_logs(self, names: Iterable[str]) -> None:
        """Make what was appended to these logs as safe as a written file."""
        if self.local == self.root:
            for name in names:
                _sync(self.root / name)
            _sync_directory(self.root)

    def share_events(self) -> None:
        """Let other processes see the events so far, without waiting for a checkpoint."""

    def close_logs(self) -> None:
        """Leave each log as one whole file."""

    def seize_logs(self) -> None:
        """Replace the logs with copies, so that a paused writer that has them open appends to nothing."""
        boards = [name for file in self.names(BOARD) if is_log(name := f"{BOARD}/{file}")]
        for log in (METRICS, *boards[-1:]):
            if self.size(log) is not None:
                with self.open(log) as file:
                    self.write(log, file)

    def abandon_logs(self) -> None:
        """The folder has another writer now, so send whatever is still logged nowhere."""
        self.local = make_scratch(self)

    def _guard(self) -> None:
        if self.holder is not None:
            self.holder.guard()


def resolved(location: str) -> str:
    """As it is named from any working directory."""
    return location.rstrip("/") if "://" in location else os.path.abspath(os.path.expanduser(location))


def open_folder(location: str | os.PathLike[str]) -> Folder:
    location = os.fspath(location)
    if match := re.match(r"s3://?", location, re.IGNORECASE):  # pathlib drops the second slash
        try:
            from onward.storage.s3.folder import S3Folder
        except ImportError as error:
            raise missing_extra(location, error.name or "s3fs", "s3") from None
        return S3Folder(f"s3://{location[match.end() :]}")
    if match := re.match(r"[A-Za-z][\w+.-]*://", location):
        raise OnwardError(
            f"{location}: Onward cannot use {match[0]} addresses. Give a path, which may lie in a mounted "
            "bucket, or s3://bucket/path. AWS_ENDPOINT_URL selects any store that speaks S3."
        )
    try:
        os.stat(os.path.expanduser(location))
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) in (None, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP):
            fault = getattr(error, "strerror", error)
            raise OnwardError(
                f"{location[:200]} cannot be a folder ({fault}). Choose another name."
            ) from None
    return Folder(location)


def _replace(path: Path, pieces: Pieces) -> None:
    _make_directory(path.parent)
    partial = path.with_name(f"{path.name}.{os.getpid()}{PARTIAL}")
    try:
        with open(partial, "wb") as file:
            write_all(file, pieces)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError:
        with suppress(OSError):
            partial.unlink()
        raise
    _sync_directory(path.parent)


def _make_directory(path: Path) -> None:
    if not path.is_dir():
        _make_directory(path.parent)
        path.mkdir(exist_ok=True)
        _sync_directory(path.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _sync_directory(path: Path) -> None:
    """A new name is on disk only once its directory is."""
    try:
        _sync(path)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):  # mounted buckets cannot
            raise
