"""Refuses to import code that lies inside a run or an export, since either may come from a stranger."""

import os
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from onward.errors import OnwardError
from onward.storage.folder import Folder
from onward.trainer.config.setting_types import flattened


def require_code_outside(folder: Folder, config: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
    """Check the task and the optimizers that a folder's config names. The user's overrides are trusted."""
    named_by_user = flattened(overrides)
    for key, name in flattened(config).items():
        is_code = key == "task.name" or f".{key}".endswith(".optimizer.name")
        if is_code and isinstance(name, str) and key not in named_by_user:
            _require_outside(folder, key, name)


def _require_outside(folder: Folder, key: str, name: str) -> None:
    source = name.rpartition(":" if ":" in name or key == "task.name" else ".")[0]
    files = [os.path.expanduser(source)] if source.endswith(".py") else _files_of_module(source)
    for file in files:
        # Before and after following links, since one may lead into the folder, or out of it.
        parents = [*Path(os.path.abspath(file)).parents, *Path(os.path.realpath(file)).parents]
        if folder.key in map(os.path.realpath, parents):
            raise OnwardError(
                f"{folder} names {name}, whose code lies inside that folder. It was not run. If you trust "
                f"{file}, name it yourself: {key}={name} (in Python, **{{{key!r}: {name!r}}})."
            )
    # The working directory joins the search path, so the module's own imports could find code there.
    if source and not source.endswith(".py") and Path.cwd().is_relative_to(folder.key):
        raise OnwardError(
            f"The working directory lies inside {folder}, so importing {name} could run code "
            f"from it. Work from another directory, or name it yourself: {key}={name}"
        )


def _files_of_module(name: str) -> Iterator[str]:
    """Yield the files that importing it would run. `importlib.util.find_spec` would import its packages."""
    search = [*sys.path, os.getcwd()]
    for part in name.split("."):
        if not part.isidentifier() or (spec := PathFinder.find_spec(part, search)) is None:
            return
        if spec.origin:
            yield spec.origin
        # A namespace package's own list is searched again on use, as if it were a top-level one.
        inner = spec.submodule_search_locations or []
        search = list(inner) if spec.origin else [os.path.join(place, part) for place in search]
