"""Finding and reading checkpoints. Nothing here needs torch, so `onward status` starts quickly."""

import io
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from typing import Any, Literal, NamedTuple, Self

import xxhash

from onward.checkpoint.manifest import MANIFEST, MAX_MANIFEST_BYTES, Manifest, ObjectEntry, TensorEntry
from onward.errors import DamageError, OnwardError
from onward.storage.folder import CHECKPOINTS, Folder

# Stands in a checkpoint's directory while it is written or deleted. It tells a kill at such a time,
# which is routine, from a lost manifest, which is damage.
UNFINISHED = "unfinished"
REMOVED = "removed"  # stands among the user's own files, where the checkpoint is gone
TENSORS = ".safetensors"
_MAX_OPEN_FILES = 64  # each process of a large job has written some
_CHUNK = 2**20  # small enough to be hashed while still in the processor's cache


def directory_of(step: int) -> str:
    return f"{CHECKPOINTS}/step-{step:08d}"


def files_by_step(folder: Folder) -> dict[int, list[str]]:
    """The files of every step that has a directory, in the order of the steps."""
    matches = (re.fullmatch(r"step-([0-9]{8}|[1-9][0-9]{8,})", name) for name in folder.names(CHECKPOINTS))
    return {step: folder.names(directory_of(step)) for step in sorted(int(m[1]) for m in matches if m)}


def saved_steps(folder: Folder) -> list[int]:
    """Those where a save was completed, also if its manifest has been lost since."""
    return [
        step
        for step, files in files_by_step(folder).items()
        if MANIFEST in files
        or (any(file.endswith(TENSORS) for file in files) and not {UNFINISHED, REMOVED} & set(files))
    ]


class Extent(NamedTuple):
    """Bytes of one file that have a checksum: a header, a tensor or a shard."""

    file: str
    offset: int
    size: int
    checksum: str
    what: str


def extents_of(name: str, entry: TensorEntry) -> list[Extent]:
    return [Extent(p.file, p.offset, p.size, p.checksum, f"the tensor {name}") for p in entry.stored_as]


def extents_in(objects: Iterable[ObjectEntry]) -> list[Extent]:
    return [extent for stored in objects for item in stored.all_tensors() for extent in extents_of(*item)]


class Checkpoint:
    """A checkpoint whose manifest is whole and whose files have the right sizes."""

    def __init__(self, folder: Folder, step: int) -> None:
        self.folder = folder
        self.step = step
        self._open_files: dict[str, io.BufferedIOBase] = {}
        self.manifest = self._open()

    def _open(self) -> Manifest:
        manifest = self._parse(self._read_manifest())
        self._require_sizes(manifest, manifest.files)
        return manifest

    def _read_manifest(self) -> bytes:
        size = self.folder.size(self._name(MANIFEST))
        if size is None or size > MAX_MANIFEST_BYTES:
            raise DamageError(f"{self}/{MANIFEST} is {'missing' if size is None else 'too large'}")
        return self.folder.read(self._name(MANIFEST))

    def _parse(self, text: bytes) -> Manifest:
        manifest = Manifest.from_bytes(text, f"{self}/{MANIFEST}")
        if manifest.step != self.step:
            raise DamageError(f"{self}/{MANIFEST} belongs to step {manifest.step}")
        return manifest

    def _require_sizes(self, manifest: Manifest, files: Iterable[str]) -> None:
        for file in files:
            size, expected = self.folder.size(self._name(file)), manifest.files[file].size
            if size != expected:
                fault = "is missing" if size is None else f"has {size} bytes instead of {expected}"
                raise DamageError(f"{self}/{file} {fault}")

    def __str__(self) -> str:
        return self.folder.where(directory_of(self.step))

    def as_kept(self, name: str | None) -> Self:
        """Show the weights that were kept under this name, where they are not the step's own."""
        self.manifest = self.manifest.as_kept(name)
        return self

    @cached_property
    def frozen_holder(self) -> "Checkpoint | None":
        """The checkpoint that has the tensors which this one leaves out."""
        return None if self.manifest.frozen_in is None else Checkpoint(self.folder, self.manifest.frozen_in)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._open_files:
            self._open_files.popitem()[1].close()

    def receive(self, owner: str, name: str, target: Any) -> bool:
        """Fill a tensor from another process that has read it, and tell whether one has."""
        return False

    def read_into(self, name: str, entry: TensorEntry, target: memoryview, start: int = 0) -> None:
        """Fill `target` with the tensor's bytes from `start` on. Each piece that it needs is read whole."""
        for extent in extents_of(name, entry):
            skipped, wanted = max(0, start), target[max(0, -start) : max(0, extent.size - start)]
            if wanted:
                whole = chain(
                    _scratch(skipped), _chunks(wanted), _scratch(extent.size - skipped - len(wanted))
                )
                self._read(self._file_at(extent), extent, whole)
            start -= extent.size

    def verify(self, only: str | None = None) -> None:
        """Read every byte, or those of one object's tensors."""
        if not only:
            self.verify_headers()
        self._verify(extents_in([self.manifest.objects[only]] if only else self.manifest.all_objects()))

    def verify_headers(self) -> None:
        files = self.manifest.files.items()
        self._verify([Extent(file, 0, e.header_size, e.header_checksum, "the header") for file, e in files])

    def _verify(self, extents: list[Extent]) -> None:
        self._read_all([(extent, None) for extent in extents])

    def _read_all(self, wanted: list[tuple[Extent, memoryview | None]]) -> None:
        """Read and verify each extent, into its target if it has one. Neighbours are read as one range."""
        ranges: list[list[tuple[Extent, memoryview | None]]] = []
        end = None
        for extent, target in sorted(wanted, key=lambda item: item[0]):
            if (extent.file, extent.offset) != end:
                ranges.append([])
            ranges[-1].append((extent, target))
            end = extent.file, extent.offset + extent.size
        for members in ranges:
            first, length = members[0][0], sum(extent.size for extent, _ in members)
            with self.folder.open_range(self._name(first.file), first.offset, length) as source:
                for extent, target in members:
                    self._read(source, extent, _scratch(extent.size) if target is None else _chunks(target))

    def _file_at(self, extent: Extent) -> io.BufferedIOBase:
        if extent.file not in self._open_files:
            if len(self._open_files) == _MAX_OPEN_FILES:
                self._open_files.popitem()[1].close()
            self._open_files[extent.file] = self.folder.open(self._name(extent.file))
        source = self._open_files[extent.file]
        source.seek(extent.offset)
        return source

    def _read(self, source: io.BufferedIOBase, extent: Extent, chunks: Iterator[memoryview]) -> None:
        running = xxhash.xxh3_128()
        for chunk in chunks:
            running.update(chunk[: source.readinto(chunk)])
        if running.hexdigest() != extent.checksum:
            raise DamageError(f"{self}/{extent.file}: {extent.what} does not match its checksum")

    def _name(self, file: str) -> str:
        return f"{directory_of(self.step)}/{file}"


def readable(folder: Folder) -> Iterator[Checkpoint]:
    """The checkpoints that open, newest first."""
    for step in reversed(saved_steps(folder)):
        try:
            yield Checkpoint(folder, step)
        except (DamageError, FileNotFoundError):  # a live run may delete one at any time
            continue


def pick(
    folder: Folder, which: str | None, must_be_finite: Literal["weights", "all"] | None = None
) -> Checkpoint:
    """The checkpoint for "last", a kept name or a step. None means the best, or else the last.

    One that is chosen by its step is given even if it is not finite.
    """
    newest = next(readable(folder), None)
    if newest is None:
        raise OnwardError(f"{folder} holds no whole checkpoint. `onward check` says what is wrong with any.")
    kept = newest.manifest.kept
    which = which or ("best" if "best" in kept else "last")
    number = re.fullmatch(r"(?:step-)?([0-9]{1,18})", which)
    step = newest.step if which == "last" else kept.get(which, int(number[1]) if number else None)
    steps = saved_steps(folder)
    if step is None or (which != "last" and step not in steps):
        choices = ["last", *(name for name in kept if kept[name] in steps), *map(str, steps[-20:])]
        raise OnwardError(f"{folder} has no checkpoint {which!r}. Choose from: {', '.join(choices)}.")
    chosen = (newest if step == newest.step else Checkpoint(folder, step)).as_kept(which)
    manifest = chosen.manifest
    if not number and must_be_finite and manifest.is_poisoned(must_be_finite == "weights"):
        healthy = manifest.last_finite_step
        cure = (
            "No earlier one is healthy, so train again in another folder."
            if healthy is None
            else f"The last healthy checkpoint is {healthy}. Choose it with --checkpoint {healthy}."
        )
        raise OnwardError(f"{chosen} is unhealthy: {manifest.fault}. Nothing was written. {cure}")
    return chosen


def _chunks(target: memoryview) -> Iterator[memoryview]:
    return (target[at : at + _CHUNK] for at in range(0, len(target), _CHUNK))


def _scratch(size: int) -> Iterator[memoryview]:
    buffer = memoryview(bytearray(min(size, _CHUNK)))
    return (buffer[: size - start] for start in range(0, size, _CHUNK))
