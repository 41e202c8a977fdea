"""The files of some kinds in a folder or a zip archive, and the classes that its subfolders name."""

import hashlib
import os
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple, cast

import xxhash

from onward.errors import OnwardError
from onward.recipes.settings import listed
from onward.recipes.tables.files import require_file

Files = Path | list[Path]

_LARGEST_MEMBER = 2**30  # bytes, unpacked: a file in an archive cannot be mapped


class Entry(NamedTuple):
    root: Path
    name: PurePosixPath
    """Under `root`."""
    packed: tuple[zipfile.ZipFile, zipfile.ZipInfo] | None = None

    def __str__(self) -> str:
        return str(self.root / self.name)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        try:
            with self._unpacking(*self.packed) if self.packed else open(str(self), "rb") as file:
                yield file
        except MemoryError:
            raise OnwardError(f"{self} does not fit in memory. Remove it, or split it up.") from None
        except (OSError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise OnwardError(f"{self} cannot be read: {error}. Replace the file or remove it.") from None

    def digest(self) -> str:
        with self.open() as file:
            return hashlib.file_digest(cast(BufferedIOBase, file), xxhash.xxh3_128).hexdigest()

    def _unpacking(self, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
        if member.file_size > _LARGEST_MEMBER:
            raise OnwardError(
                f"{self} unpacks to {member.file_size:,} bytes, and the limit in an archive is "
                f"{_LARGEST_MEMBER:,}. Unpack the archive, and give the folder."
            )
        return archive.open(member)


def files_of(settings: object, split: str) -> list[Path]:
    """The paths in a setting of type `Files | None`."""
    return list(map(Path, listed(getattr(settings, split) or None)))


def is_folder(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() == ".zip"


def entries_in(path: Path, suffixes: Collection[str]) -> list[Entry]:
    """By name, with 2 before 10. `path` may be one such file. Hidden ones do not count."""
    if path.is_dir():
        walked = os.walk(path, followlinks=True)
        names = (Path(folder, name).relative_to(path) for folder, _, files in walked for name in files)
        found = [Entry(path, PurePosixPath(name)) for name in names]
    else:
        require_file(path)
        found = _members(path) if is_folder(path) else [Entry(path.parent, PurePosixPath(path.name))]
    shown = (e for e in found if not any(part.startswith((".", "__MACOSX")) for part in e.name.parts))
    if not (chosen := [entry for entry in shown if entry.name.suffix.lower() in suffixes]):
        raise OnwardError(
            f"{path} holds no file that ends in {', '.join(suffixes)}. Check that it is the right one."
        )
    return sorted(chosen, key=lambda entry: natural_order(str(entry.name)))


def _members(path: Path) -> list[Entry]:
    try:
        archive = zipfile.ZipFile(path)
    except (OSError, ValueError, zipfile.BadZipFile, NotImplementedError) as error:
        raise OnwardError(f"{path} cannot be read: {error}. Download or pack it again.") from None
    # Windows PowerShell writes backslashes.
    named = {member.filename.replace("\\", "/").lstrip("/"): member for member in archive.infolist()}
    return [
        Entry(path, PurePosixPath(name), (archive, member))
        for name, member in named.items()
        if not name.endswith("/")
    ]


def folder_labels(entries: list[Entry]) -> list[str] | None:
    """The name of the subfolder that each file lies in. None if one lies in none."""
    labels = [entry.name.parent.name for entry in entries]
    return labels if all(labels) else None


def natural_order(name: str) -> tuple[list[int | str], str]:
    parts = re.split(r"([0-9]{1,30})", name.casefold())
    return [int(part) if number % 2 else part for number, part in enumerate(parts)], name
