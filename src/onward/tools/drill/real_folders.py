"""After a real kill the run folder exists, and a script may look for it: to pick a free name, or to clear it.

The drilled runs live elsewhere, so an empty folder stands at the real place while they are restarted.
"""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Self

from onward.checkpoint.layout import RUN_FILE

_MARKER = "made-by-onward-drill.partial"  # such a name leaves a folder free for a run


class RealFolders:
    """Notices a command that removes its own run folder."""

    def __init__(self, runs: Collection[str]) -> None:
        self._local = {run for run in runs if "://" not in run}
        self._marked: list[Path] = []
        self._made: list[Path] = []
        self.removed: list[Path] = []
        """Those that the command has taken away."""

    def stand_for(self, begun: Collection[str]) -> None:
        """Call after each start, with the runs that it has begun."""
        self.removed += [folder for folder in self._marked if not (folder / _MARKER).exists()]
        for folder in map(Path, sorted(self._local.intersection(begun))):
            if (folder / RUN_FILE).exists():  # a real run, which the command has left alone
                continue
            with suppress(OSError):
                missing = [path for path in (folder, *folder.parents) if not path.exists()]
                folder.mkdir(parents=True, exist_ok=True)
                self._made += reversed(missing)
                (folder / _MARKER).touch()
                self._marked.append(folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for folder in self._marked:
            (folder / _MARKER).unlink(missing_ok=True)
        for folder in reversed(self._made):
            with suppress(OSError):  # the script has put files of its own there
                folder.rmdir()
