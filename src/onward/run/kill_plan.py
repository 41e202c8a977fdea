"""What `onward drill` and the process that it drills tell each other, through files in a scratch folder."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

import xxhash

from onward.storage.folder import resolved

Location = str | os.PathLike[str]

DRILL_VARIABLE = "ONWARD_DRILL"
"""Names a directory for one start of the command. The run folders of all its starts stand beside it."""
ORDER = "order.json"
TRACE = "trace.jsonl"


@dataclass
class KillPlan:
    """What one start has to do, in the `Run` on the folder `run`."""

    run: str = ""
    save_at: int | None = None
    kill_at: int | None = None
    """The boundary after which to die."""
    during_save: bool = False
    fraction: float = 0.0
    """How far into the step, or the save."""

    def write(self, directory: Path) -> None:
        (directory / ORDER).write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, directory: Path) -> "KillPlan":
        path = directory / ORDER
        return cls(**json.loads(path.read_text())) if path.exists() else cls()


def drill_directory() -> Path | None:
    return Path(text) if (text := os.environ.get(DRILL_VARIABLE)) else None


def stand_in(directory: Path, run: str) -> Path:
    """The scratch folder that takes the place of the user's."""
    return directory.parent / f"run-{xxhash.xxh32_hexdigest(run.encode(errors='replace'))}"


def run_name(location: Location) -> str:
    return resolved(os.fspath(location))


def where_to_run(location: Location) -> Location:
    """`location`, unless this process is being drilled."""
    directory = drill_directory()
    return location if directory is None else stand_in(directory, run_name(location))
