"""Writes a model's weights for use outside Onward, with what is needed to load them."""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from onward.checkpoint.layout import ASSETS, EXPORT_NOTE, contents, is_run
from onward.checkpoint.manifest import checksum
from onward.errors import OnwardError
from onward.inference.from_export import read_note
from onward.inference.opening import opened
from onward.inference.outputs import checksum_of, real_location, require_apart_from_runs, stored_checksum
from onward.inference.staging import is_local, staged, writing
from onward.inference.trained import SETTINGS, WEIGHTS, Trained, files_under
from onward.inference.weight_files import Weight, write_weights
from onward.storage.folder import Folder, open_folder
from onward.trainer.config.trees import to_yaml
from onward.trainer.patterns import matching


def export_run(location: str, out: str, which: str | None, only: Sequence[str] = ()) -> str:
    with opened(location, which) as trained:
        files, note, part = trained.weight_files(), trained.note, ""
        if only:
            whole = files[WEIGHTS]
            chosen = matching("--only", only, whole)
            files = {WEIGHTS: {key: weight for key, weight in whole.items() if key in chosen}}
            note, part = note | {"only": list(only)}, f"{len(chosen)} of the {len(whole)} tensors of "
        written = write_export(trained, out, files, note)
        return f"Wrote {part}step {note['step']} of {trained.folder} to {written}."


def write_export(
    trained: Trained, out: str, files: Mapping[str, Mapping[str, Weight]], note: dict[str, Any]
) -> str:
    """Returns where the main weights now are."""
    target = open_folder(out)
    require_apart_from_runs(out)
    assets = trained.assets()
    if note.get("only"):  # a warm start reads them, but from_pretrained would make up what the part lacks
        assets = {f"{ASSETS}/{name.removeprefix(f'{ASSETS}/')}": path for name, path in assets.items()}
    assets = {name: path for name, path in assets.items() if name not in (EXPORT_NOTE, SETTINGS, *files)}
    others = {name: trained.folder.read(path) for name, path in assets.items()}
    if (config := trained.config()) is not None:
        others[SETTINGS] = to_yaml(config).encode()
    checksums = {name: checksum(content) for name, content in others.items()}

    with writing(out), ExitStack() as pending:
        earlier = _earlier_files(target, trained)
        _require_free(target, {*files, *others}, earlier)
        # The weights come first, since reading them may show damage, and take their names last.
        for name, weights in files.items():
            write_weights(file := pending.enter_context(staged(target, name)), weights)
            checksums[name] = checksum_of(file)
        for name in earlier:  # so that a kill leaves no old weights beside a new description
            target.remove(name)
        note = note | {"weights": list(files), "assets": list(assets), "checksums": checksums}
        target.write(EXPORT_NOTE, [json.dumps(note, indent=2).encode(), b"\n"])
        for name, content in others.items():
            target.write(name, [content])
    return target.where(WEIGHTS)


def _earlier_files(target: Folder, trained: Trained) -> list[str]:
    """Those of an earlier export that are still as it wrote them. Whatever else is there stays."""
    note = read_note(target)
    if is_run(target) or (note is None and (target.size("") is not None or contents(target))):
        raise OnwardError(
            f"{target} is in use, and not by an earlier export. Give --out a new or empty folder."
        )
    if target.key == trained.folder.key:
        raise OnwardError(f"--out is {target}, the export that is being read. Choose another folder.")
    if note is None:
        return []
    listed = {WEIGHTS, SETTINGS, *note.get("weights", ()), *note.get("assets", ())} - {EXPORT_NOTE}
    found = [name for name in files_under(target) if name in listed and not _is_linked(target, name)]
    if not isinstance(checksums := note.get("checksums"), dict):  # the first release wrote none
        return found
    return [name for name in found if checksums.get(name) == stored_checksum(target, name)]


def _require_free(target: Folder, names: Collection[str], earlier: Collection[str]) -> None:
    for name in sorted(names):
        directory, _, file = name.rpartition("/")
        if _is_linked(target, name) or (file in target.names(directory) and name not in earlier):
            raise OnwardError(
                f"{target.where(name)} would be replaced, and is not as an earlier export wrote it. Nothing "
                "was written. Move it away, or give --out a new folder."
            )


def _is_linked(target: Folder, name: str) -> bool:
    return is_local(target) and real_location(target.root / name) != os.path.join(target.key, name)
