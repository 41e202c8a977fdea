"""Finding and reading checkpoints. Nothing here needs torch, so `onward status` starts quickly."""

import io
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from typing import Literal, Self

import xxhash

from onward.checkpoint.manifest import MANIFEST, MAX_MANIFEST_BYTES, Manifest, TensorEntry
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


class Checkpoint:
    """A checkpoint whose manifest is whole and whose files have the right sizes."""

    def __init__(self, folder: Folder, step: int) -> None:
        self.folder = folder
        self.step = step
        self._open_files: dict[str, io.BufferedIOBase] = {}
        size = folder.size(self._name(MANIFEST))
        if size is None or size > MAX_MANIFEST_BYTES:
            raise DamageError(f"{self}/{MANIFEST} is {'missing' if size is None else 'too large'}")
        self.manifest = Manifest.from_bytes(folder.read(self._name(MANIFEST)), f"{self}/{MANIFEST}")
        if self.manifest.step != step:
            raise DamageError(f"{self}/{MANIFEST} belongs to step {self.manifest.step}")
        for file, entry in self.manifest.files.items():
            size = folder.size(self._name(file))
            if size != entry.size:
                fault = "is missing" if size is None else f"has {size} bytes instead of {entry.size}"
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

    def read_into(self, name: str, entry: TensorEntry, target: memoryview, start: int = 0) -> None:
        """Fill `target` with the tensor's bytes from `start` on. Each piece that it needs is read whole."""
        for piece in entry.stored_as:
            skipped, wanted = max(0, start), target[max(0, -start) : max(0, piece.size - start)]
            if wanted:
                chunks = (wanted[at : at + _CHUNK] for at in range(0, len(wanted), _CHUNK))
                whole = chain(_scratch(skipped), chunks, _scratch(piece.size - skipped - len(wanted)))
                self._read(piece.file, piece.offset, whole, piece.checksum, f"the tensor {name}")
            start -= piece.size

    def verify(self, only: str | None = None) -> None:
        """Read every byte, or those of one object's tensors."""
        with self:
            if not only:
                self.verify_headers()
            for stored in [self.manifest.objects[only]] if only else self.manifest.all_objects():
                for name, entry in stored.all_tensors():
                    for piece in entry.stored_as:
                        what = f"the tensor {name}"
                        self._read(piece.file, piece.offset, _scratch(piece.size), piece.checksum, what)

    def verify_headers(self) -> None:
        for file, entry in self.manifest.files.items():
            self._read(file, 0, _scratch(entry.header_size), entry.header_checksum, "the header")

    def _read(self, file: str, offset: int, chunks: Iterator[memoryview], expected: str, what: str) -> None:
        if file not in self._open_files:
            if len(self._open_files) == _MAX_OPEN_FILES:
                self._open_files.popitem()[1].close()
            self._open_files[file] = self.folder.open(self._name(file))
        source = self._open_files[file]
        source.seek(offset)
        running = xxhash.xxh3_128()
        for chunk in chunks:
            running.update(chunk[: source.readinto(chunk)])
        if running.hexdigest() != expected:
            raise DamageError(f"{self}/{file}: {what} does not match its checksum")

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


def _scratch(size: int) -> Iterator[memoryview]:
    buffer = memoryview(bytearray(min(size, _CHUNK)))
    return (buffer[: size - start] for start in range(0, size, _CHUNK))
