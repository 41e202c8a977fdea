"""Writes a checkpoint and clears old ones, in an order that a kill at any point cannot hurt.

Process 0 begins it, every process writes its part, and process 0 then commits or abandons it. Users put
files of their own in a checkpoint's directory, so only Onward's are ever replaced or removed.
"""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from itertools import count

from onward.checkpoint.division import Written
from onward.checkpoint.manifest import MANIFEST, Manifest
from onward.checkpoint.reading import REMOVED, TENSORS, UNFINISHED, directory_of, files_by_step
from onward.checkpoint.staging import Snapshot
from onward.checkpoint.tensor_files import lay_out
from onward.errors import RunFailure
from onward.storage.folder import Folder

_OWN = re.compile(rf"(.*\.safetensors|{MANIFEST}|{UNFINISHED}|{REMOVED})(\.[0-9]+\.partial)?")


def begin(folder: Folder, step: int) -> set[str]:
    """The file names to avoid. Of two saves of a step, the first must stay whole until the second is."""
    directory = directory_of(step)
    files = folder.names(directory)
    users = _mark_unfinished(folder, directory, files)
    return set(files) if MANIFEST in files else users


def write_part(
    folder: Folder, step: int, rank: int, snapshot: Snapshot, in_use: Collection[str]
) -> dict[str, Written]:
    snapshot.await_copies()
    part = {}
    for owner, captured in snapshot.objects.items():
        own = {name for other, name in snapshot.own if other == owner}
        tensors = {} if rank else dict(snapshot.left_out[owner])
        part[owner] = Written({}, tensors, captured.shards, own, captured.state if None in own else None, {})
        if captured.tensors:
            stem = f"{owner}.p{rank}" if rank else owner
            names = (f"{stem}{f'-{n}' if n else ''}{TENSORS}" for n in count())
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
    files = folder.names(directory)
    stale = set(files) - {MANIFEST, *manifest.files, *_users_files(folder, directory, files)}
    for file in sorted(stale, key=UNFINISHED.__eq__):
        folder.remove(f"{directory}/{file}")


def abandon(folder: Folder, step: int) -> None:
    """Give a full disk its room back."""
    with suppress(OSError, RunFailure):
        if MANIFEST not in (files := folder.names(directory_of(step))):
            _empty(folder, directory_of(step), files, _users_files(folder, directory_of(step), files))


def write_manifest(folder: Folder, manifest: Manifest) -> None:
    folder.write(f"{directory_of(manifest.step)}/{MANIFEST}", [manifest.to_bytes()])


def clear_old(folder: Folder, newest: Manifest, keep: int) -> None:
    """Leave the newest `keep` checkpoints and the named ones. Unhealthy ones displace no others."""
    found = files_by_step(folder)
    saved = [step for step, files in found.items() if MANIFEST in files]
    wanted = {*saved[-keep:], *newest.needed_steps}
    if newest.last_finite_step is not None:
        wanted |= {step for step in saved if step <= newest.last_finite_step}
    for step, files in found.items():
        directory = directory_of(step)
        if (MANIFEST in files and step in wanted) or folder.is_link(directory):
            continue
        if MANIFEST in files:
            users = _mark_unfinished(folder, directory, files, newest.files)
            _empty(folder, directory, [*files, UNFINISHED], users)
        elif UNFINISHED in files or all(_OWN.fullmatch(file) and file.endswith("partial") for file in files):
            _empty(folder, directory, files, _users_files(folder, directory, files))


def _mark_unfinished(
    folder: Folder, directory: str, files: list[str], usual: Collection[str] = ()
) -> set[str]:
    """Return the user's files. The marker lists them, since a kill may leave no manifest to tell by."""
    users = _users_files(folder, directory, files, usual)
    folder.write(f"{directory}/{UNFINISHED}", [json.dumps(sorted(users)).encode()] if users else [])
    return users


def _users_files(folder: Folder, directory: str, files: list[str], usual: Collection[str] = ()) -> set[str]:
    """`usual` are the names to take for Onward's where the manifest is damaged."""
    tensor_files = {file for file in files if file.endswith(TENSORS)}
    if tensor_files and UNFINISHED in files:
        tensor_files &= set(_listed(folder, f"{directory}/{UNFINISHED}", None) or ())
    elif tensor_files and MANIFEST in files:
        own = _listed(folder, f"{directory}/{MANIFEST}", "files")
        tensor_files -= set(usual if own is None else own)
    return tensor_files | {file for file in files if not _OWN.fullmatch(file)}


def _listed(folder: Folder, name: str, field: str | None) -> list[str] | None:
    try:
        value = json.loads(folder.read(name))
        return list(map(str, value[field] if field else value))
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


def _empty(folder: Folder, directory: str, files: list[str], users: set[str]) -> None:
    """The manifest goes first and the marker last, so what a kill leaves is never taken for damage."""
    for file in sorted(set(files) - users - {UNFINISHED}, key=MANIFEST.__ne__):
        folder.remove(f"{directory}/{file}")
    if users:
        folder.write(f"{directory}/{REMOVED}", [])
    folder.remove(f"{directory}/{UNFINISHED}")
    if not users and not folder.is_link(directory):
        folder.remove(directory)
