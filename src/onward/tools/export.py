"""Writes a model's weights for use outside Onward, with what is needed to load them."""

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from onward.errors import OnwardError
from onward.store.folder import PARTIAL, Folder, open_folder
from onward.store.layout import ASSETS, EXPORT_NOTE, is_run
from onward.tools.from_export import read_note
from onward.tools.opening import opened
from onward.tools.staging import staged, writing
from onward.tools.trained import SETTINGS, WEIGHTS, Trained, files_under
from onward.tools.weight_files import Weight, write_weights
from onward.training.config import to_yaml
from onward.training.patterns import matching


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
    earlier = _earlier_files(target, trained)
    assets = trained.assets()
    if note.get("only"):  # a warm start reads them, but from_pretrained would make up what the part lacks
        assets = {f"{ASSETS}/{name.removeprefix(f'{ASSETS}/')}": path for name, path in assets.items()}
    assets = {name: path for name, path in assets.items() if name not in (EXPORT_NOTE, SETTINGS, *files)}
    config = trained.config()
    note = note | {"weights": list(files), "assets": list(assets)}

    with writing(out), ExitStack() as pending:
        # The weights come first, since reading them may show damage, and take their names last.
        for name, weights in files.items():
            write_weights(pending.enter_context(staged(target, name)), weights)
        for name in earlier:  # so that a kill leaves no old weights beside a new description
            target.remove(name)
        target.write(EXPORT_NOTE, [json.dumps(note, indent=2).encode(), b"\n"])
        for name, path in assets.items():
            target.write(name, [trained.folder.read(path)])
        if config is not None:
            target.write(SETTINGS, [to_yaml(config).encode()])
    return target.where(WEIGHTS)


def _earlier_files(target: Folder, trained: Trained) -> list[str]:
    """Those of an earlier export. Whatever else the user has put there stays."""
    note = read_note(target)
    is_empty = target.size("") is None and all(name.endswith(PARTIAL) for name in target.names())
    if is_run(target) or (note is None and not is_empty):
        raise OnwardError(
            f"{target} is in use, and not by an earlier export. Give --out a new or empty folder."
        )
    if target.key == trained.folder.key:
        raise OnwardError(f"--out is {target}, the export that is being read. Choose another folder.")
    if note is None:
        return []
    listed = {WEIGHTS, SETTINGS, *note.get("weights", ()), *note.get("assets", trained.assets())}
    return [name for name in files_under(target) if name in listed - {EXPORT_NOTE}]
