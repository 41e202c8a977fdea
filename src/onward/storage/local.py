"""Files on a file system, and the atomic write that keeps them whole through a kill or a power cut."""

import errno
import io
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from onward.storage.interface import Pieces, Storage
from onward.storage.pages import write_all

PARTIAL = ".partial"


class LocalStorage(Storage):
    """Stores files in a directory, which may be a network mount or a mounted bucket."""

    def __init__(self, location: str | Path) -> None:
        self.root = Path(os.path.expanduser(location)).absolute()
        self.key = os.path.realpath(self.root)

    def list(self, directory: str) -> Iterable[str]:
        try:
            return os.listdir(self.root / directory)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def walk(self, directory: str) -> dict[str, int]:
        top, sizes = self.root / directory, {}
        for parent, _, files in os.walk(top):
            for path in (Path(parent, file) for file in files):
                with suppress(OSError):  # a live run may delete it
                    sizes[path.relative_to(top).as_posix()] = path.lstat().st_size
        return sizes

    def size(self, name: str) -> int | None:
        path = self.root / name
        return path.stat().st_size if path.is_file() else None

    def open(self, name: str) -> io.BufferedIOBase:
        return open(self.root / name, "rb")

    def put(self, name: str, pieces: Pieces) -> None:
        with atomic_write(self.root / name) as file:
            write_all(file, pieces)

    def put_if(self, name: str, data: bytes, condition: Callable[[], bool]) -> bool:
        """A file system has no conditional write, so another process may slip in after the condition."""
        if not condition():
            return False
        try:
            self.put(name, [data])
        except FileNotFoundError:  # a successor has removed the partial file
            return False
        return True

    def delete(self, name: str) -> None:
        path = self.root / name
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)

    def move(self, directory: str, to: str, guard: Callable[[], None]) -> None:
        _make_directory((self.root / to).parent)
        os.rename(self.root / directory, self.root / to)
        sync_directory((self.root / directory).parent)


@contextmanager
def atomic_write(path: Path, mode: str = "wb") -> Iterator[IO[bytes]]:
    """Open a file that replaces `path`, whole and on disk, when the block ends. An error leaves no file."""
    _make_directory(path.parent)
    partial = path.with_name(f"{path.name}.{os.getpid()}{PARTIAL}")
    try:
        with open(partial, mode) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except BaseException:
        with suppress(OSError):
            partial.unlink()
        raise
    sync_directory(path.parent)


def sync_file(path: Path) -> None:
    """Wait until what was written to `path` is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_directory(path: Path) -> None:
    """Wait until a directory is on disk. A new name in it is safe only then."""
    try:
        sync_file(path)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):  # mounted buckets cannot
            raise


def _make_directory(path: Path) -> None:
    if not path.is_dir():
        _make_directory(path.parent)
        path.mkdir(exist_ok=True)
        sync_directory(path.parent)
