"""What makes a folder a run folder."""

import json

from onward.errors import OnwardError
from onward.store.checkpoint import CHECKPOINTS, directory_of, survey
from onward.store.folder import PARTIAL, Folder
from onward.store.manifest import MANIFEST, require_known_format

RUN_FILE = "run.json"
CONFIG = "config.yaml"
ASSETS = "assets"
DAMAGED = "damaged"
LOCK = ".lock"
LEASE = ".lease"

_HARMLESS = {LOCK, LEASE, "lost+found", ".DS_Store"}


def is_run(folder: Folder) -> bool:
    if folder.size(RUN_FILE):
        try:
            fields = json.loads(folder.read(RUN_FILE))
        except (ValueError, RecursionError):
            fields = None
        if isinstance(fields, dict) and "onward" in fields:  # other tools write a run.json too
            require_known_format(fields, folder.where(RUN_FILE))
            return True
    return any(MANIFEST in folder.names(directory_of(step)) for step in survey(folder))


def require_run(folder: Folder) -> None:
    if not is_run(folder):
        fault = f"it has no {RUN_FILE} or {CHECKPOINTS}" if folder.names() else "it is missing or empty"
        raise OnwardError(f"{folder} is not a run folder: {fault}. Give the `dir` that the run trained in.")


def require_run_or_empty(folder: Folder) -> None:
    if folder.size("") is not None:
        raise OnwardError(f"{folder} is a file, and a run needs a folder. Choose another name.")
    foreign = [name for name in folder.names() if name not in _HARMLESS and not name.endswith(PARTIAL)]
    if foreign and not is_run(folder):
        raise OnwardError(
            f"{folder} is not a run folder and is not empty: it holds {foreign[0]}. "
            "Nothing was written. Choose a new or empty folder."
        )
