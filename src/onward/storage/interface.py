"""What a place must offer so that a run folder can lie in it."""

import io
from collections.abc import Callable, Iterable
from typing import Protocol

Pieces = Iterable[bytes | memoryview]


class Storage(Protocol):
    """Stores the files of one folder. Names are relative to it and use "/".

    What has been written must show at once in listings and reads. A failure is an `OSError`, and several
    threads call at the same time. A subclass inherits the last three methods, and may replace them.
    """

    key: str
    """Equal for two spellings of one folder."""

    def list(self, directory: str) -> Iterable[str]:
        """List the files and directories directly in `directory`. One that is missing is empty."""

    def walk(self, directory: str) -> dict[str, int]:
        """Give the size of every file at any depth under `directory`, by its name relative to that."""

    def size(self, name: str) -> int | None:
        """Give a file's size, or None where there is no such file."""

    def open(self, name: str) -> io.BufferedIOBase:
        """Open a file to read and seek in, or raise `FileNotFoundError`."""

    def put(self, name: str, pieces: Pieces) -> None:
        """Replace a file. It survives a power cut once this returns, and half of it is never visible."""

    def put_if(self, name: str, data: bytes, condition: Callable[[], bool]) -> bool:
        """Replace a file if `condition()` is true, and return whether it was replaced.

        A store that has conditional writes also refuses if the file has changed since just before it
        called `condition`, however long this process was paused in between.
        """

    def delete(self, name: str) -> None:
        """Delete a file, if it is there. Where directories are real, delete one with all that it holds."""

    def move(self, directory: str, to: str, guard: Callable[[], None]) -> None:
        """Move a directory. A store that has to copy it calls `guard` before it deletes the original."""

    def read_range(self, name: str, start: int, length: int) -> bytes:
        """Read a part of a file."""
        with self.open(name) as file:
            file.seek(start)
            return file.read(length)

    def free_old_versions(self, say: Callable[[str], None]) -> None:
        """From now on, free the old versions of what is replaced or deleted, if the store keeps any."""
        return None

    def abort_uploads(self, is_own: Callable[[str], bool]) -> None:
        """Abort the uploads that a kill left open, if the store keeps any and `is_own` accepts the name."""
        return None
