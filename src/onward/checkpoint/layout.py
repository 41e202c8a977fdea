"""What makes a folder a run folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from onward.checkpoint.manifest import MANIFEST, require_known_format
from onward.checkpoint.reading import files_by_step
from onward.errors import OnwardError, RunFailure
from onward.storage.folder import CHECKPOINTS, PARTIAL, Folder, open_folder
from onward.storage.lease import LEASE, LOCK

RUN_FILE = "run.json"
CONFIG = "config.yaml"
EXPORT_NOTE = "export.json"
LORA = "lora.json"  # among the assets of a model with an adapter
ASSETS = "assets"
SAMPLES = "samples"
DAMAGED = "damaged"
FORKING = "unfinished-fork"

_HARMLESS = {LOCK, LEASE, "lost+found", ".DS_Store"}


def read_run_file(folder: Folder) -> dict[str, Any]:
    """Empty where it is missing, damaged, or the run.json of another tool."""
    try:
        fields = json.loads(folder.read(RUN_FILE)) if folder.size(RUN_FILE) else None
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) and "onward" in fields else {}


def is_run(folder: Folder) -> bool:
    if fields := read_run_file(folder):
        require_known_format(fields, folder.where(RUN_FILE))
        return True
    return any(MANIFEST in files for files in files_by_step(folder).values())


def require_run(folder: Folder) -> None:
    if not is_run(folder):
        fault = f"it has no {RUN_FILE} or {CHECKPOINTS}" if folder.names() else "it is missing or empty"
        raise OnwardError(f"{folder} is not a run folder: {fault}. Give the `dir` that the run trained in.")


def runs_in(folder: Folder) -> list[Folder]:
    """The folder itself if it is a run, and else those that it holds."""
    if is_run(folder):
        return [folder]
    if not (runs := list(filter(is_run, (open_folder(folder.where(name)) for name in folder.names())))):
        require_run(folder)
    return runs


def contents(folder: Folder) -> list[str]:
    """Without what may lie in a folder that counts as empty."""
    return [name for name in folder.names() if name not in _HARMLESS and not name.endswith(PARTIAL)]


def require_run_or_empty(folder: Folder) -> None:
    if folder.size("") is not None:
        raise OnwardError(f"{folder} is a file, and a run needs a folder. Choose another name.")
    if FORKING in (foreign := contents(folder)):
        raise OnwardError(
            f"{folder} is a fork that was cut short. Give the same `onward fork` command again."
        )
    if foreign and not is_run(folder):
        raise OnwardError(
            f"{folder} is not a run folder and is not empty: it holds {foreign[0]}. "
            "Nothing was written. Choose a new or empty folder."
        )


@contextmanager
def explained(folder: Folder, doing: str) -> Iterator[None]:
    """Turn a failure of the storage into an error that names the folder and the cure."""
    try:
        yield
    except OSError as error:
        raise RunFailure(
            f"Could not {doing} {folder}: {error}\n"
            "Earlier checkpoints are untouched. Mend the cause, then give the same command again."
        ) from error
