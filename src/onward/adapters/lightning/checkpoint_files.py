"""Keeps each `ModelCheckpoint` writing the files that it would have written in an undisturbed run.

A resume redoes the work since Onward's checkpoint, and finds the files of that work, perhaps half written.
Lightning would leave them, and add "-v1" to the names. So which names are taken is part of the state.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from fsspec.core import url_to_fs

from onward.adapters.lightning.internals import Internals
from onward.adapters.lightning.overrides import overridden
from onward.toolkit import DrivenRun, is_drill, say


class CheckpointFiles:
    """Holds the state of the trainer's `ModelCheckpoint`s, with paths relative to their folders."""

    def __init__(self, inside: Internals, dir: str | os.PathLike[str]) -> None:
        self._inside = inside
        self._trainer = trainer = inside.trainer
        kind = inside.package.callbacks.ModelCheckpoint
        self._callbacks = [each for each in trainer.callbacks if isinstance(each, kind)]
        self._dir = os.fspath(dir)
        self._taken: set[str] = set()

    def state_dict(self) -> dict[str, Any]:
        states = [self._inside.checkpointing_state(each) for each in self._callbacks]
        files = {"callbacks": states, "taken": sorted(self._taken), "source": self._inside.taken_over_from}
        folders = [None if is_drill() else self._stored(str(each.dirpath)) for each in self._callbacks]
        return {"files": _with_prefixes(files, self._marks()), "folders": folders}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for callback, stored in zip(self._callbacks, state["folders"], strict=False):
            if stored and stored != self._stored(str(callback.dirpath)):  # as with a logger's new version_N
                self._return_to(callback, stored, has_files=bool(state["files"]["taken"]))
        files = _with_prefixes(state["files"], {mark: folder for folder, mark in self._marks().items()})
        self._taken, self._inside.taken_over_from = set(files["taken"]), files["source"]
        for callback, own in zip(self._callbacks, files["callbacks"], strict=False):
            self._inside.load_checkpointing_state(callback, own)

    @contextmanager
    def following(self, run: DrivenRun) -> Iterator[None]:
        """Note the files that Lightning saves and removes, and tell it which names are taken."""
        trainer, strategy = self._trainer, self._trainer.strategy
        save, remove = trainer.save_checkpoint, strategy.remove_checkpoint
        for number, callback in enumerate(self._callbacks if is_drill() else ()):
            callback.dirpath = f"{run.dir}/lightning-{number}"
        at_start = strategy.broadcast(self._listed() if trainer.is_global_zero else None)
        if run.is_new:
            self._taken = set(at_start)

        def saving(filepath: Any, *args: Any, **kwargs: Any) -> None:
            run.wait_for_save()  # or a restart might find only this file, and take over from it
            save(filepath, *args, **kwargs)
            if str(filepath).startswith(tuple(self._marks())):
                self._taken.add(str(filepath))

        def removing(filepath: Any) -> None:
            remove(filepath)
            self._taken.discard(str(filepath))

        def is_taken(exists: Callable[..., bool], filepath: str, trainer: Any) -> bool:
            return filepath in self._taken or (filepath not in at_start and exists(filepath, trainer))

        with ExitStack() as stack:
            stack.enter_context(overridden(trainer, save_checkpoint=saving))
            stack.enter_context(overridden(strategy, remove_checkpoint=removing))
            for each in self._callbacks:
                stack.enter_context(overridden(each, file_exists=partial(is_taken, each.file_exists)))
            yield

    def _stored(self, folder: str) -> str:
        """Give a local folder as seen from the run's, so that the two can be moved together."""
        if "://" in folder:
            return folder
        return os.path.abspath(folder) if "://" in self._dir else os.path.relpath(folder, self._dir)

    def _return_to(self, callback: Any, stored: str, has_files: bool) -> None:
        """Go on in the first folder, which has the best checkpoint, unless its files have been moved."""
        folder = stored if "://" in stored else os.path.abspath(os.path.join(self._dir, stored))
        files, path = url_to_fs(folder)
        if not has_files or files.exists(path):
            say(f"ModelCheckpoint goes on in {folder}, where it began.")
            callback.dirpath = folder

    def _marks(self) -> dict[str, str]:
        return {str(each.dirpath): f"<folder {number}>" for number, each in enumerate(self._callbacks)}

    def _listed(self) -> set[str]:
        found = set()
        for callback in self._callbacks:
            files, folder = url_to_fs(str(callback.dirpath))
            paths = files.find(folder, maxdepth=1 + (callback.filename or "").count("/"))
            names = (path[len(folder) :].lstrip("/") for path in paths)
            found |= {os.path.join(callback.dirpath, n) for n in names if n.endswith(callback.FILE_EXTENSION)}
        return found


def _with_prefixes(value: Any, prefixes: dict[str, str]) -> Any:
    """Replace the longest of the prefixes that fits, in each text and key."""
    if isinstance(value, dict):
        return {_with_prefixes(key, prefixes): _with_prefixes(item, prefixes) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_prefixes(item, prefixes) for item in value]
    if isinstance(value, str) and (old := max(filter(value.startswith, prefixes), key=len, default=None)):
        return prefixes[old] + value.removeprefix(old)
    return value
