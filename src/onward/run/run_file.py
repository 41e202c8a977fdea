"""run.json: what a person, or a command that does not load torch, wants to know of a run."""

import json
import os
import sys
import uuid
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from onward.checkpoint.layout import RUN_FILE, read_run_file
from onward.checkpoint.manifest import FORMAT
from onward.intervals import Interval
from onward.redaction import redacted_command
from onward.storage.folder import Folder


class RunFile:
    """Writes run.json."""

    def __init__(self, folder: Folder, is_own_loop: bool, save_every: Interval | None) -> None:
        self.is_own_loop = is_own_loop
        self._save_every = save_every and str(save_every)
        self._folder = folder
        self._command = _command() if is_own_loop else None
        self.id = ""
        self.length: dict[str, int | None] = {}
        """The last step, and the epochs where those are all that is known."""

    def write(self, identity: Mapping[str, Any], environment: Mapping[str, Any]) -> None:
        earlier = str(read_run_file(self._folder).get("id", ""))
        self.id = earlier if earlier.isalnum() else uuid.uuid4().hex
        known = {key: identity.get(key) for key in ("seed", "slices", "threads", "data")}
        fields = {"format": FORMAT, "onward": version("onward"), "id": self.id, **known}
        fields |= {"length": self.length, "command": self._command, "environment": environment}
        fields["save_every"] = self._save_every
        self._folder.write(RUN_FILE, [json.dumps(fields, indent=2).encode(), b"\n"])


def _command() -> dict[str, Any] | None:
    """That of a script. A notebook's would start a kernel."""
    main = sys.modules["__main__"]
    if not hasattr(main, "__file__"):
        return None
    module = getattr(main.__spec__, "name", "").removesuffix(".__main__")
    program = ["-m", module] if module else sys.argv[:1]
    return {"in": os.getcwd(), "words": [sys.executable, *program, *redacted_command(sys.argv[1:])]}
