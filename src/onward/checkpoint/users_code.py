"""Tells the user's own code from that of libraries."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import Any

import xxhash

from onward.libraries import ONWARD_FOLDER, is_users_file

_installed: set[str] = set()


def claim(module: str) -> None:
    """Count a module's package as the user's, even if it is installed like a library."""
    _installed.update({package_of(module)} - {"onward", "__main__"})


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


def is_users_code(code: CodeType, namespace: dict[str, Any]) -> bool:
    return package_of(namespace.get("__name__")) in _installed or is_users_file(code.co_filename)


def is_users_module(name: object) -> bool:
    package = package_of(name)
    if package == "__main__" or package in _installed:
        return True
    if file := _file_of(str(name)) or _file_of(package):
        return is_users_file(file)
    return package not in sys.stdlib_module_names


def source_digests(also: Iterable[str]) -> dict[str, str]:
    """Give a digest of each of the user's imported files, and of the files in `also`, by their last names."""
    packages = {name: package_of(name) for name in list(sys.modules)}
    libraries = {each for each in set(packages.values()) if _file_of(each) and not is_users_module(each)}
    names = (name for name, package in packages.items() if package not in libraries)
    files = {file for name in names if (file := _file_of(name)) and is_users_module(name)}
    digests = {}
    for path in map(Path, sorted({*files, *also})):
        with suppress(OSError):
            if path.suffix == ".py" and not str(path).startswith(ONWARD_FOLDER):
                name = path.name if path.name not in digests else f"{path.parent.name}/{path.name}"
                digests[name] = xxhash.xxh3_64_hexdigest(path.read_bytes())
    return digests


def _file_of(module: str) -> str | None:
    # Not by getattr, which makes a lazy module import itself.
    with suppress(AttributeError, KeyError):
        file = object.__getattribute__(sys.modules[module], "__dict__")["__file__"]
        return file if isinstance(file, str) else None
    return None
