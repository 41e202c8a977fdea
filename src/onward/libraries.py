"""Tells the user's own files from those of Python, of installed packages and of Onward."""

import sysconfig
from functools import cache
from pathlib import Path

ONWARD_FOLDER = f"{Path(__file__).parent}/"
_LIBRARY_PREFIXES = (
    *(f"{sysconfig.get_path(name)}/" for name in ("stdlib", "platstdlib", "purelib", "platlib")),
    ONWARD_FOLDER,
    "<frozen",
)
# Of any environment, since a cluster's modules or a layered environment add the packages of others.
_PACKAGE_FOLDERS = frozenset({"site-packages", "dist-packages"})


@cache
def is_users_file(file: str) -> bool:
    """Judge by the path alone, so that a spawned worker finds and seeds the same generators as its parent."""
    return (
        bool(file) and not file.startswith(_LIBRARY_PREFIXES) and _PACKAGE_FOLDERS.isdisjoint(file.split("/"))
    )
