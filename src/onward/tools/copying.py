"""Copies files and checkpoints from one run folder to another, on disk or in a bucket."""

import shutil

from onward.store.checkpoint import Checkpoint, directory_of
from onward.store.folder import Folder
from onward.store.manifest import MANIFEST, Manifest
from onward.tools.staging import staged


def copy_file(source: Folder, target: Folder, name: str) -> None:
    with source.open(name) as original, staged(target, name) as copy:
        shutil.copyfileobj(original, copy, 2**20)


def copy_checkpoint(checkpoint: Checkpoint, target: Folder, manifest: Manifest) -> None:
    """`manifest` takes the place of the checkpoint's own. The caller has verified it."""
    directory = directory_of(checkpoint.step)
    for file in manifest.files:
        copy_file(checkpoint.folder, target, f"{directory}/{file}")
    target.write(f"{directory}/{MANIFEST}", [manifest.to_bytes()])
