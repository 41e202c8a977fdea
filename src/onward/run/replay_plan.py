"""What `onward replay` and the user's script tell each other, through files in a drill's directory."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

_PLAN = "replay.json"
OPENED = "opened.jsonl"
"""Names each `Run` that the script has made."""
SEEN = "seen.json"


@dataclass
class ReplayPlan:
    """Names the step to look into, in the `Run` on the folder `run`."""

    run: str
    step: int
    has_row: bool
    """Whether the log goes far enough to be worth computing the rest of the step's row."""
    ends: list[int]
    """The steps at which the run has ended a loop, and a row with it. It may have been lengthened since."""
    processes: int | None
    """None where any number gives the same result."""

    def write(self, directory: Path) -> None:
        (directory / _PLAN).write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, directory: Path) -> "ReplayPlan | None":
        path = directory / _PLAN
        return cls(**json.loads(path.read_text())) if path.exists() else None
