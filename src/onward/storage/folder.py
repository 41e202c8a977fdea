"""A run folder on top of any storage, and the choice of a storage by the folder's address."""

import errno
import io
import os
import re
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Protocol

from onward.errors import OnwardError, missing_extra
from onward.storage.interface import Pieces, Storage
from onward.storage.local import PARTIAL, LocalStorage, atomic_write, sync_directory, sync_file
from onward.storage.log_pieces import BOARD, INDEX, METRICS, PIECES, encode_index, is_log, join, read_index
from onward.storage.log_uploads import LogUploader
from onward.storage.scratch import make_scratch

__all__ = ["CHECKPOINTS", "PARTIAL", "Folder", "Holder", "open_folder", "resolved"]

CHECKPOINTS = "checkpoints"


class Holder(Protocol):
    """Tells a folder whether this process may still write to it. `Lock` is one."""

    def holds(self) -> bool:
        """Ask the store whether the lease is still this process's."""

    def guard(self) -> None:
        """Raise if the lease is lost. Costs nothing while renewals are on time."""


class Folder:
    """Adds to a storage what a run needs: a check of the lease before each change, and logs to append to.

    Names are relative to the folder and use "/". Without a `storage`, the location is a path. On a file
    system the logs grow in place. Anywhere else they grow in a scratch directory, and go up in pieces.
    """

    def __init__(self, location: str, storage: Storage | None = None) -> None:
        self.location = location
        self.storage = storage = storage or LocalStorage(location)
        self.key = storage.key
        """Equal for two spellings of one folder."""
        self.is_local = self.has_file_locks = isinstance(storage, LocalStorage)
        self.root = storage.root if isinstance(storage, LocalStorage) else make_scratch(self)
        """The folder's own directory if it is local, and otherwise the scratch directory."""
        self.local = self.root
        """Where logs are appended to."""
        self.holder: Holder | None = None
        self._uploader = None if self.is_local else LogUploader(storage, self.local, self._may_write)

    def __str__(self) -> str:
        return self.location

    def where(self, name: str) -> str:
        """Give a file's address, for a message."""
        return f"{self.location.rstrip('/')}/{name}"

    def names(self, directory: str = "") -> list[str]:
        return sorted(self.storage.list(directory))

    def size(self, name: str) -> int | None:
        """Give a file's size, or None where there is no such file."""
        return self.storage.size(name)

    def is_link(self, name: str) -> bool:
        return self.is_local and (self.root / name).is_symlink()

    def bytes_used(self) -> int:
        return sum(self.storage.walk("").values())

    def open(self, name: str) -> io.BufferedIOBase:
        return self.storage.open(name)

    def open_range(self, name: str, start: int, length: int) -> io.BufferedIOBase:
        return self.storage.open_range(name, start, length)

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def read_range(self, name: str, start: int, length: int) -> bytes:
        return self.storage.read_range(name, start, length)

    def read_if_there(self, name: str) -> bytes | None:
        try:
            return self.read(name)
        except FileNotFoundError:
            return None

    def write(self, name: str, pieces: Pieces) -> None:
        """Replace a file. When this returns it is stored, and at no time is half of it visible."""
        self._guard()
        self.storage.put(name, pieces)

    def swap(self, name: str, old: bytes | None, new: bytes) -> bool:
        """Replace a small file if it still holds `old`. That is atomic where `Storage.put_if` is."""
        is_written = self.storage.put_if(name, new, lambda: self.read_if_there(name) == old)
        # A retry fails its condition if the first try arrived and only its answer was lost.
        return is_written or self.read_if_there(name) == new

    def remove(self, name: str) -> None:
        """Remove a file or a tree, if it is there."""
        # Objects are listed before the lease is checked, so that no successor's file can be among them.
        objects = [] if self.is_local else sorted(self.storage.walk(name))
        self._guard()
        for inside in objects:
            self.storage.delete(f"{name}/{inside}")
        self.storage.delete(name)

    def move(self, directory: str, to: str) -> None:
        self._guard()
        self.storage.move(directory, to, self._guard)

    def hold(self, holder: Holder, say: Callable[[str], None]) -> None:
        """Note that this process has become the folder's one writer."""
        self.holder = holder
        self.storage.free_old_versions(say)

    def fetch_logs(self) -> None:
        """Bring the logs to `local` as whole files. The writer also aborts uploads that a kill left open."""
        if self._uploader is None:
            self._join_copied_pieces()
            return
        self._uploader.fetch(to_append=self.holder is not None)
        if self.holder is not None and self.holder.holds():
            with suppress(OSError):  # the credentials may not allow it
                self.storage.abort_uploads(_is_large_and_own)

    def sync_logs(self, names: Iterable[str]) -> None:
        """Make what was appended to these logs as safe as a written file."""
        if self._uploader:
            self._uploader.sync(names)
        elif self.local == self.root:
            for name in names:
                sync_file(self.root / name)
            sync_directory(self.root)

    def share_events(self) -> None:
        """Let other processes see the events so far, without waiting for a checkpoint."""
        if self._uploader:
            self._uploader.share_events()

    def close_logs(self) -> None:
        """Leave each log as one whole file."""
        if self._uploader:
            self._uploader.close()

    def seize_logs(self) -> None:
        """Replace the logs with copies, so that a paused writer that has them open appends to nothing."""
        if self._uploader:  # each writer has copies of its own, and checks the lease before it sends them
            return
        boards = [name for file in self.names(BOARD) if is_log(name := f"{BOARD}/{file}")]
        for log in (METRICS, *boards[-1:]):
            if self.size(log) is not None:
                with self.open(log) as file:
                    self.write(log, file)

    def abandon_logs(self) -> None:
        """Keep whatever is still logged out of the folder, which has another writer now."""
        if self._uploader is None:
            self.local = make_scratch(self)

    def _join_copied_pieces(self) -> None:
        """Join the logs of a killed run that was copied here from an object store."""
        if not (index := read_index(self.open)):
            return
        if self.holder is None:  # a reader changes nothing
            self.local = make_scratch(self)
            for log in filter(is_log, self.names()):
                shutil.copyfile(self.root / log, self.local / log)
        for log, pieces in index.items():
            with atomic_write(self.local / log) as file:
                file.writelines(join(self.open, pieces))
        if self.holder is not None:
            # Emptied and not removed, so that a copy back to the bucket overwrites the index there.
            self.write(INDEX, [encode_index({})])
            for name in {f"{PIECES}/{name}" for name in self.names(PIECES)} - {INDEX}:
                self.remove(name)

    def _guard(self) -> None:
        if self.holder is not None:
            self.holder.guard()

    def _may_write(self) -> bool:
        return self.holder is None or self.holder.holds()


def resolved(location: str) -> str:
    """Spell a location so that it means the same from any working directory."""
    return location.rstrip("/") if "://" in location else os.path.abspath(os.path.expanduser(location))


def open_folder(location: str | os.PathLike[str]) -> Folder:
    """Open the folder at a path or an address, which need not exist yet. Nothing is written."""
    location = os.fspath(location)
    if match := re.match(r"s3://?", location, re.IGNORECASE):  # pathlib drops the second slash
        try:
            from onward.storage.s3.storage import S3Storage
        except ImportError as error:
            raise missing_extra(location, error.name or "s3fs", "s3") from None
        address = f"s3://{location[match.end() :]}"
        return Folder(address, S3Storage(address))
    if match := re.match(r"([A-Za-z][\w+.-]*)://", location):
        return Folder(location, _installed_storage(match[1].lower(), location))
    try:
        os.stat(os.path.expanduser(location))
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) in (None, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP):
            fault = getattr(error, "strerror", error)
            raise OnwardError(
                f"{location[:200]} cannot be a folder ({fault}). Choose another name."
            ) from None
    return Folder(location)


def _installed_storage(scheme: str, address: str) -> Storage:
    """Open an address with the storage that another package has registered for its scheme."""
    from importlib.metadata import entry_points  # slow to load, and a path needs none

    if not (found := entry_points(group="onward.storages", name=scheme)):
        raise OnwardError(
            f"{address}: Onward cannot use {scheme}:// addresses. Give a path, which may lie in a mounted "
            "bucket, or s3://bucket/path. AWS_ENDPOINT_URL selects any store that speaks S3."
        )
    storage: Storage = found[scheme].load()(address)
    return storage


def _is_large_and_own(name: str) -> bool:
    """Whether a run's writer may upload it in parts. Any other upload in the folder is someone else's."""
    directory = name.partition("/")[0]
    return is_log(name) or directory == PIECES or (directory == CHECKPOINTS and name.endswith(".safetensors"))
