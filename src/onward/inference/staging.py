"""Writes a file that may not fit in memory, so that it appears whole or not at all."""

import mmap
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from onward.errors import RunFailure
from onward.storage.folder import Folder
from onward.storage.local import atomic_write


@contextmanager
def staged(folder: Folder, name: str) -> Iterator[IO[bytes]]:
    """The file takes its name when the block ends. After an error, nothing is left of it."""
    with _on_disk(folder, name) if folder.is_local else _uploaded(folder, name) as file:
        yield file


@contextmanager
def writing(target: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunFailure(
            f"Could not write {target}: {error}\nMend the cause, then give the same command again."
        ) from error


@contextmanager
def _on_disk(folder: Folder, name: str) -> Iterator[IO[bytes]]:
    path = folder.root / name
    made = [parent for parent in path.parents if not parent.exists()]
    try:
        with atomic_write(path, "w+b") as file:
            yield file
    except BaseException:
        with suppress(OSError):
            for directory in made:
                directory.rmdir()
        raise


@contextmanager
def _uploaded(folder: Folder, name: str) -> Iterator[IO[bytes]]:
    """A bucket wants all pieces at once, for its retries. Mapped from a file, they need not be in memory."""
    with tempfile.TemporaryFile() as file:
        yield file
        file.flush()
        pieces = [memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))] if file.tell() else []
        folder.write(name, pieces)
