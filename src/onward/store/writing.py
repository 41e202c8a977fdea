"""Writes a checkpoint and clears old ones, in an order that a kill at any point cannot hurt."""

from collections.abc import Callable
from contextlib import suppress
from itertools import count

from onward.store.checkpoint import UNFINISHED, directory_of, survey
from onward.store.folder import Folder
from onward.store.manifest import MANIFEST, Manifest, ObjectEntry, state_digest
from onward.store.snapshot import Snapshot
from onward.store.tensor_files import lay_out


def write_checkpoint(
    folder: Folder, manifest: Manifest, snapshot: Snapshot, before_manifest: Callable[[], None]
) -> None:
    """Write the tensors, complete `manifest` with them, and write it last."""
    directory = directory_of(manifest.step)
    # A step can be saved twice, and its first checkpoint must stay whole until the second one is.
    in_use = set(folder.names(directory))
    if MANIFEST not in in_use:
        in_use.clear()
    try:
        folder.write(f"{directory}/{UNFINISHED}", [])
        for owner, captured in snapshot.objects.items():
            entries = snapshot.left_out[owner]
            if captured.tensors:
                names = (f"{owner}{f'-{n}' if n else ''}.safetensors" for n in count())
                file = next(name for name in names if name not in in_use)
                pieces, manifest.files[file], written = lay_out(file, captured.tensors)
                folder.write(f"{directory}/{file}", pieces)
                entries = entries | written
            digest = state_digest(captured.state, entries)
            manifest.objects[owner] = ObjectEntry(
                kind=captured.kind, digest=digest, state=captured.state, tensors=entries
            )
        before_manifest()
    except OSError:
        if not in_use:
            with suppress(OSError):  # give a full disk its room back
                _empty(folder, directory)
        raise
    write_manifest(folder, manifest)
    for file in set(folder.names(directory)) - {MANIFEST, *manifest.files}:
        folder.remove(f"{directory}/{file}")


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
