"""What a place must offer so that a run folder can lie in it."""

import io
import os
from abc import abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Protocol

from onward.errors import OnwardError

Pieces = Iterable[bytes | memoryview]


class Storage(Protocol):
    """Stores the files of one folder. Names are relative to it and use "/".

    To add one, subclass this and name the class in the entry point group `onward.storages`, under the
    scheme of its addresses. It is called with the folder's whole address, and must write nothing then.

    What has been written must show at once in listings and reads. A failure is an `OSError`, and several
    threads call at the same time. The last four methods are optional.
    """

    key: str
    """Equal for two spellings of one folder."""

    @abstractmethod
    def list(self, directory: str) -> Iterable[str]:
        """List the files and directories directly in `directory`. One that is missing is empty."""

    @abstractmethod
    def walk(self, directory: str) -> dict[str, int]:
        """Give the size of every file at any depth under `directory`, by its name relative to that."""

    @abstractmethod
    def size(self, name: str) -> int | None:
        """Give a file's size, or None where there is no such file."""

    @abstractmethod
    def open(self, name: str) -> io.BufferedIOBase:
        """Open a file to read and seek in, or raise `FileNotFoundError`."""

    @abstractmethod
    def put(self, name: str, pieces: Pieces) -> None:
        """Replace a file. It survives a power cut once this returns, and half of it is never visible.

        The pieces may be views of memory that changes after the call, so keep no reference to them.
        """

    @abstractmethod
    def put_if(self, name: str, data: bytes, condition: Callable[[], bool]) -> bool:
        """Replace a file if `condition()` is true, and return whether it was replaced.

        A store that has conditional writes also refuses if the file has changed since just before it
        called `condition`, however long this process was paused in between.
        """

    @abstractmethod
    def delete(self, name: str) -> None:
        """Delete a file, if it is there. Where directories are real, delete one with all that it holds."""

    @abstractmethod
    def move(self, directory: str, to: str, guard: Callable[[], None]) -> None:
        """Move a directory. A store that has to copy it calls `guard` before it deletes the original."""

    def open_range(self, name: str, start: int, length: int) -> io.BufferedIOBase:
        """Open a file at `start`, to read the next `length` bytes in order. No others need be fetched."""
        file = self.open(name)
        file.seek(start)
        return file

    def read_range(self, name: str, start: int, length: int) -> bytes:
        """Read a part of a file."""
        with self.open_range(name, start, length) as file:
            return file.read(length)

    def free_old_versions(self, say: Callable[[str], None]) -> None:
        """From now on, free the old versions of what is replaced or deleted, if the store keeps any."""
        return None

    def abort_uploads(self, is_own: Callable[[str], bool]) -> None:
        """Abort the uploads that a kill left open, if the store keeps any and `is_own` accepts the name."""
        return None


def seconds_from(variable: str, default: float) -> float:
    """Read a waiting time that an environment variable may replace."""
    text = os.environ.get(variable, default)
    with suppress(ValueError):
        if 0 < float(text) <= 3600:
            return float(text)
    raise OnwardError(f"{variable} is {text!r}. Set it to a number above 0 and up to 3600.")
