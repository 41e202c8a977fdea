"""Copies files and checkpoints from one run folder to another, on disk or in a bucket."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from onward.checkpoint.manifest import MANIFEST, Manifest
from onward.checkpoint.reading import Checkpoint, directory_of, saved_steps
from onward.errors import DamageError, OnwardError
from onward.inference.staging import staged
from onward.storage.folder import Folder


class Cleared(OnwardError):
    """A live run has removed a checkpoint that was being read."""


@contextmanager
def while_kept(checkpoint: Checkpoint) -> Iterator[None]:
    """Raise `Cleared` in place of a read error if a live run has removed the checkpoint meanwhile."""
    try:
        yield
    except (DamageError, FileNotFoundError):
        if checkpoint.step in saved_steps(checkpoint.folder):
            raise
        raise Cleared(
            f"{checkpoint.folder} is live, and cleared checkpoint {checkpoint.step} while it was being "
            "copied. Give the same command again, or choose a checkpoint that the run keeps."
        ) from None


def copy_file(source: Folder, target: Folder, name: str) -> None:
    with source.open(name) as original, staged(target, name) as copy:
        shutil.copyfileobj(original, copy, 2**20)


def copy_checkpoint(checkpoint: Checkpoint, target: Folder, manifest: Manifest) -> None:
    """Copy a checkpoint that the caller has verified, with `manifest` in place of its own."""
    directory = directory_of(checkpoint.step)
    with while_kept(checkpoint):
        for file in manifest.files:
            copy_file(checkpoint.folder, target, f"{directory}/{file}")
    target.write(f"{directory}/{MANIFEST}", [manifest.to_bytes()])
