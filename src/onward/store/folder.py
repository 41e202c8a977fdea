"""The few file operations that a run needs, with what survives a power cut spelt out."""

import errno
import io
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

Pieces = Iterable[bytes | memoryview]
PARTIAL = ".partial"


class Folder:
    """A run folder on a file system. Names are relative to it and use "/"."""

    has_file_locks = True

    def __init__(self, location: str) -> None:
        self.location = location
        self.local = Path(location).expanduser().absolute()
        """Where logs are appended to."""
        self.key = os.path.realpath(self.local)
        """Equal for two spellings of one folder."""

    def __str__(self) -> str:
        return self.location

    def where(self, name: str) -> str:
        return f"{self.location.rstrip('/')}/{name}"

    def names(self, directory: str = "") -> list[str]:
        try:
            return sorted(os.listdir(self.local / directory))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def size(self, name: str) -> int | None:
        """None where there is no such file."""
        path = self.local / name
        return path.stat().st_size if path.is_file() else None

    def open(self, name: str) -> io.BufferedIOBase:
        return open(self.local / name, "rb")

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def write(self, name: str, pieces: Pieces) -> None:
        """Replace a file. When this returns it is on disk, and at no time is half of it visible."""
        path = self.local / name
        _make_directory(path.parent)
        partial = path.with_name(f"{path.name}.{os.getpid()}{PARTIAL}")
        try:
            with open(partial, "wb") as file:
                file.writelines(pieces)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
        except OSError:
            with suppress(OSError):
                partial.unlink()
            raise
        _sync_directory(path.parent)

    def remove(self, name: str) -> None:
        """Remove a file or a tree, if it is there."""
        path = self.local / name
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)

    def move(self, directory: str, to: str) -> None:
        _make_directory((self.local / to).parent)
        os.rename(self.local / directory, self.local / to)
        _sync_directory((self.local / directory).parent)

    def fetch_logs(self) -> None:
        """Bring the logs to `local`."""

    def sync_logs(self, names: Iterable[str]) -> None:
        """Make what was appended to these logs as safe as a written file."""
        for name in names:
            _sync(self.local / name)
        _sync_directory(self.local)


def open_folder(location: str | os.PathLike[str]) -> Folder:
    return Folder(os.fspath(location))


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
