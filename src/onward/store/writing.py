"""Writes a checkpoint and clears old ones, in an order that a kill at any point cannot hurt.

Process 0 begins it, every process writes its part, and process 0 then commits or abandons it.
"""

from collections.abc import Collection
from contextlib import suppress
from itertools import count

from onward.errors import RunFailure
from onward.store.checkpoint import UNFINISHED, directory_of, survey
from onward.store.division import Written
from onward.store.folder import Folder
from onward.store.manifest import MANIFEST, Manifest
from onward.store.snapshot import Snapshot
from onward.store.tensor_files import lay_out


def begin(folder: Folder, step: int) -> set[str]:
    """The file names to avoid. Of two saves of a step, the first must stay whole until the second is."""
    in_use = set(folder.names(directory_of(step)))
    folder.write(f"{directory_of(step)}/{UNFINISHED}", [])
    return in_use if MANIFEST in in_use else set()


def write_part(
    folder: Folder, step: int, rank: int, snapshot: Snapshot, in_use: Collection[str]
) -> dict[str, Written]:
    snapshot.await_copies()
    part = {}
    for owner, captured in snapshot.objects.items():
        own = {name for other, name in snapshot.own if other == owner}
        tensors = {} if rank else dict(snapshot.left_out[owner])
        part[owner] = Written({}, tensors, captured.shards, own, captured.state if None in own else None)
        if captured.tensors:
            stem = f"{owner}.p{rank}" if rank else owner
            names = (f"{stem}{f'-{n}' if n else ''}.safetensors" for n in count())
            file = next(name for name in names if name not in in_use)
            pieces, part[owner].files[file], entries = lay_out(file, captured.tensors)
            folder.write(f"{directory_of(step)}/{file}", pieces)
            tensors |= entries
    return part


def require_files(folder: Folder, manifest: Manifest) -> None:
    for file, entry in manifest.files.items():
        if folder.size(f"{directory_of(manifest.step)}/{file}") != entry.size:
            raise RunFailure(
                f"Process 0 cannot see {file}, which another process has written in {folder}. "
                "Put the run folder on a file system that all hosts share, or in a bucket."
            )


def commit(folder: Folder, manifest: Manifest) -> None:
    directory = directory_of(manifest.step)
    write_manifest(folder, manifest)
    for file in set(folder.names(directory)) - {MANIFEST, *manifest.files}:
        folder.remove(f"{directory}/{file}")


def abandon(folder: Folder, step: int) -> None:
    """Give a full disk its room back."""
    with suppress(OSError, RunFailure):
        if MANIFEST not in folder.names(directory_of(step)):
            _empty(folder, directory_of(step))


def write_manifest(folder: Folder, manifest: Manifest) -> None:
    folder.write(f"{directory_of(manifest.step)}/{MANIFEST}", [manifest.to_bytes()])


def clear_old(folder: Folder, newest: Manifest, keep: int) -> None:
    """Leave the newest `keep` checkpoints and the named ones. Poisoned ones displace no others."""
    found = survey(folder)
    saved = [step for step, completed in found.items() if completed]
    wanted = {*saved[-keep:], *newest.kept.values()}
    if newest.last_finite_step is not None:
        wanted |= {step for step in saved if step <= newest.last_finite_step}
    for step, completed in found.items():
        if not completed or step not in wanted:
            if completed:
                folder.write(f"{directory_of(step)}/{UNFINISHED}", [])
            _empty(folder, directory_of(step))


def _empty(folder: Folder, directory: str) -> None:
    """The manifest goes first and the marker last, so what a kill leaves is never taken for damage."""
    for file in sorted(folder.names(directory), key=lambda file: (file != MANIFEST, file == UNFINISHED)):
        folder.remove(f"{directory}/{file}")
    folder.remove(directory)
