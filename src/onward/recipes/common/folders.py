"""The files of some kinds in a folder or a zip archive, and the classes that its subfolders name."""

import os
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from onward import OnwardError
from onward.recipes.common.cache import hash_file
from onward.recipes.common.files import require_file
from onward.recipes.common.settings import listed
from onward.recipes.common.summaries import first_few, if_any
from onward.toolkit import is_run

Files = Path | list[Path]

_SPLIT_NAME = re.compile("train(ing)?|val|valid(ation)?|dev|test(ing)?", re.IGNORECASE)
_LARGEST_MEMBER = 2**30  # bytes, unpacked: a file in an archive cannot be mapped


class Entry(NamedTuple):
    """A file in a folder or in a zip archive."""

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
            return hash_file(file)

    def _unpacking(self, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
        if member.file_size > _LARGEST_MEMBER:
            raise OnwardError(
                f"{self} unpacks to {member.file_size:,} bytes, and the limit in an archive is "
                f"{_LARGEST_MEMBER:,}. Unpack the archive, and give the folder."
            )
        return archive.open(member)


class Listing(NamedTuple):
    """The files that are read, and words on the others."""

    entries: list[Entry]
    passed_over: list[str]


def files_of(settings: object, split: str) -> list[Path]:
    """The paths in a setting of type `Files | None`."""
    return list(map(Path, listed(getattr(settings, split) or None)))


def is_folder(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() == ".zip"


def list_files(paths: Collection[Path], suffixes: Collection[str]) -> Listing:
    """Lists each path's files by name, with 2 before 10. A path may be one such file."""
    entries: list[Entry] = []
    others: Counter[str] = Counter()
    runs: list[str] = []
    for path in paths:
        found = [entry for entry in _all_in(path, runs) if not _is_hidden(entry)]
        if not (chosen := [entry for entry in found if entry.name.suffix.lower() in suffixes]):
            raise OnwardError(
                f"{path} holds no file that ends in {', '.join(suffixes)}. Check that it is the right one."
            )
        entries += sorted(chosen, key=lambda entry: natural_order(str(entry.name)))
        others.update(end or "with none" for e in found if (end := e.name.suffix.lower()) not in suffixes)
    kinds = first_few(f"{count:,} {end}" for end, count in sorted(others.items()))
    passed_over = if_any(others.total(), "file", f"with another suffix ({kinds})")
    return Listing(entries, passed_over + if_any(len(runs), "run folder", f"({first_few(sorted(runs))})"))


def _all_in(path: Path, runs: list[str]) -> Iterator[Entry]:
    """Run folders are not entered, and are added to `runs`."""
    if not path.is_dir():
        require_file(path)
        yield from _members(path) if is_folder(path) else [Entry(path.parent, PurePosixPath(path.name))]
        return
    for folder, subfolders, files in os.walk(path, followlinks=True):
        # A run that lies among its data must not learn from its own samples.
        if Path(folder) != path and is_run(folder):
            subfolders.clear()
            runs.append(os.path.relpath(folder, path))
        else:
            yield from (Entry(path, PurePosixPath(Path(folder, name).relative_to(path))) for name in files)


def _is_hidden(entry: Entry) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in entry.name.parts)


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


def splits_as_classes(classes: Collection[str], source: object) -> list[str]:
    """The fault of giving the folder above a data set's splits, whose names then become the classes."""
    if not classes or not all(map(_SPLIT_NAME.fullmatch, classes)):
        return []
    return [
        f"The classes of {source} would be {first_few(classes)}, which name splits. Give each of those "
        "folders as task.train, task.valid or task.test, with a subfolder for each class."
    ]


def natural_order(name: str) -> tuple[list[int | str], str]:
    parts = re.split(r"([0-9]{1,30})", name.casefold())
    return [int(part) if number % 2 else part for number, part in enumerate(parts)], name
