"""The files of some kinds in a folder or a zip archive, and the classes that its subfolders name."""

import os
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

import xxhash

from onward.errors import OnwardError


class Entry(NamedTuple):
    root: Path
    name: PurePosixPath
    """Under `root`."""
    archive: zipfile.ZipFile | None = None

    def __str__(self) -> str:
        return str(self.root / self.name)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        try:
            with self.archive.open(str(self.name)) if self.archive else open(str(self), "rb") as file:
                yield file
        except (OSError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise OnwardError(f"{self} cannot be read: {error}. Replace the file or remove it.") from None

    def digest(self) -> str:
        digest = xxhash.xxh3_128()
        with self.open() as file:
            while block := file.read(2**20):
                digest.update(block)
        return digest.hexdigest()


def is_folder(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() == ".zip"


def entries_in(path: Path, suffixes: Collection[str]) -> list[Entry]:
    """By name, with 2 before 10. `path` may be one such file. Hidden ones do not count."""
    if not path.exists():
        raise OnwardError(f"{path} does not exist. Check the path: a relative one starts from {Path.cwd()}.")
    if path.is_dir():
        walked = os.walk(path, followlinks=True)
        names = (Path(folder, name).relative_to(path) for folder, _, files in walked for name in files)
        found = [Entry(path, PurePosixPath(name)) for name in names]
    elif is_folder(path):
        try:
            archive = zipfile.ZipFile(path)
        except (OSError, zipfile.BadZipFile) as error:
            raise OnwardError(f"{path} cannot be read: {error}. Download or pack it again.") from None
        found = [
            Entry(path, PurePosixPath(i.filename), archive) for i in archive.infolist() if not i.is_dir()
        ]
    else:
        found = [Entry(path.parent, PurePosixPath(path.name))]
    shown = (e for e in found if not any(part.startswith((".", "__MACOSX")) for part in e.name.parts))
    if not (chosen := [entry for entry in shown if entry.name.suffix.lower() in suffixes]):
        raise OnwardError(
            f"{path} holds no file that ends in {', '.join(suffixes)}. Check that it is the right one."
        )
    return sorted(chosen, key=lambda entry: natural_order(str(entry.name)))


def folder_labels(entries: list[Entry]) -> list[str] | None:
    """The name of the subfolder that each file lies in. None if one lies in none."""
    labels = [entry.name.parent.name for entry in entries]
    return labels if all(labels) else None


def natural_order(name: str) -> tuple[list[int | str], str]:
    parts = re.split(r"([0-9]{1,30})", name.casefold())
    return [int(part) if number % 2 else part for number, part in enumerate(parts)], name
