"""Checks where `--out` points. A command replaces only its own earlier output, and only if unchanged."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import xxhash

from onward.checkpoint.layout import ASSETS, CONFIG, DAMAGED, SAMPLES, is_run
from onward.errors import OnwardError
from onward.inference.staging import staged, writing
from onward.storage.folder import CHECKPOINTS, Folder, open_folder, resolved
from onward.storage.log_pieces import BOARD, EVENTS, METRICS, PIECES

# A run rewrites, clears or exports whatever lies under these names.
_OF_A_RUN = (CHECKPOINTS, DAMAGED, ASSETS, SAMPLES, BOARD, PIECES, METRICS, EVENTS, CONFIG)
_CHUNK = 2**20


def real_location(location: str | os.PathLike[str]) -> str:
    """Return the absolute path or address, with links followed."""
    location = os.fspath(location)
    return resolved(location) if ":/" in location else os.path.realpath(os.path.expanduser(location))


def require_apart_from_runs(out: str) -> None:
    """Refuse an output under a name that a run manages. Elsewhere in a run folder it is safe."""
    parts = real_location(out).split("/")
    for depth, part in enumerate(parts):
        parent = "/".join(parts[:depth]) or "/"
        if part in _OF_A_RUN and not parent.endswith(":/") and is_run(open_folder(parent)):
            raise OnwardError(
                f"--out is {out}, but {part} belongs to the run {parent}. Nothing was written. "
                "Choose another name."
            )


def checksum_of(file: IO[bytes]) -> str:
    file.seek(0)
    running = xxhash.xxh3_128()
    while chunk := file.read(_CHUNK):
        running.update(chunk)
    return running.hexdigest()


def stored_checksum(folder: Folder, name: str) -> str:
    file: IO[bytes]
    with folder.open(name) as file:  # type: ignore[assignment]
        return checksum_of(file)


class OutputFile:
    """Writes the file that `--out` names, through any link. A checksum beside it marks it as Onward's."""

    def __init__(self, out: str, command: str) -> None:
        self._out = out
        self._command = command
        directory, self.name = os.path.split(real_location(out))
        self.folder = open_folder(directory)

    def require_replaceable(self) -> None:
        require_apart_from_runs(self._out)
        path = self.folder.root / self.name
        if self.folder.is_local and os.path.lexists(path) and not os.path.isfile(path):
            kind = "a folder" if os.path.isdir(path) else "no ordinary file"
            raise OnwardError(f"--out is {self._out}, which is {kind}. Name a file.")
        with writing(self._out):
            is_free = not self.folder.size(self.name) or self._is_own()
        if not is_free:
            raise OnwardError(
                f"--out is {self._out}, which is there already and is not as `onward {self._command}` wrote "
                "it. Nothing was written. Choose another name, or remove the file."
            )

    @contextmanager
    def replacing(self) -> Iterator[IO[bytes]]:
        with staged(self.folder, self.name) as file:
            yield file
            self.require_replaceable()  # again, since the work may have taken hours
            self._record_checksum(file)

    @property
    def _checksum_file(self) -> str:
        return f".{self.name}.onward"

    def _is_own(self) -> bool:
        recorded = (self.folder.read_if_there(self._checksum_file) or b"").split()
        return bool(recorded) and stored_checksum(self.folder, self.name).encode() in recorded

    def _record_checksum(self, file: IO[bytes]) -> None:
        """Store the new file's checksum, and the old one's in case a kill comes before it is replaced."""
        earlier = [stored_checksum(self.folder, self.name)] if self.folder.size(self.name) else []
        lines = (f"{checksum}\n".encode() for checksum in dict.fromkeys([checksum_of(file), *earlier]))
        self.folder.write(self._checksum_file, list(lines))
